from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Offline, Set, TargetFile, Verbose, finish


def command(
    spec: Annotated[Path, typer.Argument(help="The spec file.")],
    on_target: Annotated[
        bool, typer.Option("--on-target", help="Use the spec's scheduler, engine and GPUs instead of this CPU.")
    ] = False,
    run_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Work here, and keep the random weights. Default: runs/.smoke/NAME."),
    ] = None,
    offline: Offline = False,
    target: TargetFile = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run the whole job for two steps on a shrunken random copy of the model, to see that it runs.

    It tries your code, the data, a save and a resume, evaluation, export and merge, and downloads no weights.

    \b
    Examples:
      expspec smoke spec.yaml
      expspec smoke spec.yaml --target sites/cluster.yaml --on-target
    """
    from expspec import api

    report = api.smoke(
        spec, on_target=on_target, run_dir=run_dir, offline=offline, target=target, overrides=overrides or ()
    )
    finish(report, as_json, verbose)
