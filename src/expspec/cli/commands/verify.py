from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Set, Verbose, finish


def command(
    spec: Annotated[Path, typer.Argument(help="The spec file, or a bundle.")],
    run_dir: Annotated[Path, typer.Argument(help="The run's folder.")],
    base: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A copy of the starting model, if the original has moved.")
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check a run against its spec: each setting, the optimizer updates, and the weights.

    \b
    Example:
      expspec verify spec.yaml runs/first
    """
    from expspec import api

    finish(api.verify(spec, run_dir, base=base, progress=True, overrides=overrides or ()), as_json, verbose)
