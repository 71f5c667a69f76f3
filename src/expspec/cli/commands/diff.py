import sys
from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Set
from expspec.core.jsonio import dumps


def command(
    a: Annotated[Path, typer.Argument(help="A spec, a bundle or a run.")],
    b: Annotated[Path, typer.Argument(help="The spec, bundle or run to compare it with.")],
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Show which settings differ between two specs or runs. Exits with 1 if any do.

    For two runs it also shows the package versions that differ. These do not change the exit code.
    `--set` applies to the second one.

    \b
    Examples:
      expspec diff old.yaml new.yaml
      expspec diff runs/first spec.yaml --set train.steps=200
    """
    from expspec import api
    from expspec.report.changes import print_diff

    result = api.diff(a, b, overrides=overrides or ())
    if as_json:
        print(dumps(result.to_json(), indent=2))
    else:
        print_diff(result, sys.stdout)
    raise typer.Exit(result.exit_code)
