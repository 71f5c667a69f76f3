from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Set, finish


def command(
    spec: Annotated[Path, typer.Argument(help="The spec file.")],
    update: Annotated[bool, typer.Option("--update", help="Also update pins that are already set.")] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="Update the pins at and below this field, and no others. Repeatable."),
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Fill in a spec's missing revisions, hashes and sizes, in place.

    \b
    Examples:
      expspec pin spec.yaml
      expspec pin spec.yaml --only grpo.rewards    # after editing a reward
      expspec pin spec.yaml --update               # move every pin
    """
    from expspec import api

    finish(api.pin(spec, update=update, only=only or (), overrides=overrides or ()), as_json)
