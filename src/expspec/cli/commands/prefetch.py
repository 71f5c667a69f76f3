from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Set, TargetFile, Verbose, finish
from expspec.core.findings import Report, verdict_of
from expspec.core.text import pluralize


def command(
    spec: Annotated[Path, typer.Argument(help="The spec file.")],
    target: TargetFile = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Download everything that a spec pins, weights included, for a job that has no internet.

    It fills the caches that the job will read: HF_HOME and EXPSPEC_CACHE, from `target.env` or else from this shell.

    \b
    Example:
      expspec prefetch spec.yaml --target sites/cluster.yaml
    """
    from expspec import api
    from expspec.bundle.environment import job_caches
    from expspec.sources.inputs import resolve

    contract = api.load(spec, target=target, overrides=overrides or ())
    with job_caches(contract.spec):
        inputs = resolve(contract, weights=True)
        if verdict_of(inputs.findings) == "pass":  # check them again as the offline job will
            inputs = resolve(contract, weights=True, offline=True)
    ready = verdict_of(inputs.findings) == "pass"
    summary = f"{pluralize(len(contract.pinned), 'pin')} can be read without the network." if ready else ""
    paths = {name: str(path) for name, path in inputs.paths.items()}
    report = Report(contract.located(inputs.findings), summary, digest=contract.digest, details={"paths": paths})
    finish(report, as_json, verbose)
