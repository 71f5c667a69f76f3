from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Offline, Set, TargetFile, Verbose, finish


def command(
    spec: Annotated[Path, typer.Argument(help="The spec file, or a study.")],
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the run goes. Default: runs/NAME, then runs/NAME-2, ...")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last intact checkpoint.")] = False,
    repin: Annotated[bool, typer.Option("--repin", help="First update the pins of local code in the spec.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Queue the Slurm job, and do not follow it.")] = False,
    no_code_check: Annotated[
        bool, typer.Option("--no-code-check", help="Queue the job without first trying its code on this machine.")
    ] = False,
    offline: Offline = False,
    target: TargetFile = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compile a spec, train, and verify. The final model or adapter is in RUN_DIR/model.

    With `launcher: slurm` this tries the code here, submits the job and follows its log; `--resume` reattaches to a
    job that has not ended. A study's runs go to RUN_DIR/NAME.

    \b
    Examples:
      expspec run spec.yaml
      expspec run spec.yaml --repin --set train.learning_rate=1e-5
      expspec run spec.yaml --run-dir runs/first --resume
      expspec run runs/first/spec.yaml --resume --set train.steps=2000    # extend it
      expspec run study.yaml
      expspec run spec.yaml --target sites/cluster.yaml
    """
    from expspec import api

    report = api.run(
        spec,
        run_dir=run_dir,
        resume=resume,
        offline=offline,
        target=target,
        progress=True,
        repin=repin,
        detach=detach,
        code_check=not no_code_check,
        overrides=overrides or (),
    )
    finish(report, as_json, verbose)
