from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Offline, TargetFile, Verbose, finish
from expspec.core.errors import RuleViolation
from expspec.core.findings import Report


def command(
    spec: Annotated[Path, typer.Argument(help="The spec file.")],
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the run goes. Default: runs/NAME, then runs/NAME-2, ...")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last whole checkpoint.")] = False,
    offline: Offline = False,
    target: TargetFile = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compile a spec, train, and verify. The final model or adapter is in RUN_DIR/model.

    With `launcher: slurm` this submits the job and follows its log; `--resume` takes up a job that is still queued.

    \b
    Examples:
      expspec run spec.yaml
      expspec run spec.yaml --run-dir runs/first --resume
      expspec run spec.yaml --target sites/cluster.yaml
    """
    from expspec import api
    from expspec.cli import caches, launching
    from expspec.plan.validation import validate

    try:
        contract = api.load(spec, target=target)
        launching.require_launchable(contract.spec)
        caches.use_caches_of(contract.spec)
        context, report = validate(contract, offline=offline)
        if report.verdict == "fail" or context.batch is None:
            finish(report, as_json, verbose)
        caches.require_prefetched(contract)
        run_dir, outcome = launching.run(context, report, run_dir, resume=resume, offline=offline)
    except launching.JobRefused:
        raise
    except RuleViolation as violation:
        finish(Report(violation.findings), as_json)
    finish(outcome or api.verify(contract, run_dir, progress=True), as_json, verbose)
