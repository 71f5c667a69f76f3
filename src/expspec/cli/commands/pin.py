from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, finish


def command(
    spec: Annotated[Path, typer.Argument(help="The spec file.")],
    update: Annotated[bool, typer.Option("--update", help="Also update pins that are already set.")] = False,
    as_json: Json = False,
) -> None:
    """Fill in a spec's missing revisions, hashes and sizes, in place.

    \b
    Examples:
      expspec pin spec.yaml
      expspec pin spec.yaml --update    # after changing the data or a reward
    """
    from expspec import api

    finish(api.pin(spec, update=update), as_json)
