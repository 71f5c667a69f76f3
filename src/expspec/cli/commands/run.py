from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Offline, Set, TargetFile, Verbose, finish


def command(
    spec: Annotated[Path, typer.Argument(help="The spec file.")],
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the run goes. Default: runs/NAME, then runs/NAME-2, ...")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last intact checkpoint.")] = False,
    offline: Offline = False,
    target: TargetFile = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compile a spec, train, and verify. The final model or adapter is in RUN_DIR/model.

    With `launcher: slurm` this submits the job and follows its log; `--resume` reattaches to a job that has not ended.

    \b
    Examples:
      expspec run spec.yaml
      expspec run spec.yaml --run-dir runs/first --resume
      expspec run spec.yaml --target sites/cluster.yaml
    """
    from expspec import api

    report = api.run(
        spec, run_dir=run_dir, resume=resume, offline=offline, target=target, progress=True, overrides=overrides or ()
    )
    finish(report, as_json, verbose)
