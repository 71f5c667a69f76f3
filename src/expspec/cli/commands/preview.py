import sys
from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Offline, Set, Verbose, finish
from expspec.core.errors import SpecError
from expspec.core.findings import Report


def command(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A spec file.")],
    rows: Annotated[int, typer.Option("--rows", min=0, metavar="N", help="How many rows of each dataset to show.")] = 3,
    offline: Offline = False,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show the first rows as the trainer gets them, and their lengths.

    It runs the data's `filter` and `map` functions, and needs neither torch nor the model's weights.

    \b
    Examples:
      expspec preview spec.yaml
      expspec preview spec.yaml --rows 1 --set sft.loss_on=assistant
    """
    from expspec import api
    from expspec.plan.context import ValidationContext
    from expspec.plan.rendering.preview import preview
    from expspec.report.preview import print_rows
    from expspec.runtime.dataset.for_preview import resolve_with_functions

    try:
        contract = api.load(spec, overrides=overrides or (), offline=offline)
    except SpecError as error:
        finish(Report(error.findings), as_json)
    shown, report = preview(ValidationContext(contract, resolve_with_functions(contract, offline=offline)), rows)
    if not as_json:
        print_rows(shown, sys.stdout)
    finish(report, as_json, verbose)
