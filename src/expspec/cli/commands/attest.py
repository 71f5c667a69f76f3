from typing import Annotated

import typer

from expspec.cli.output import Json, Verbose, finish
from expspec.cli.publishing import BaseCopy, RunDir, SpecToVerify


def command(
    run_dir: RunDir,
    check: Annotated[bool, typer.Option("--check", help="Write nothing; check the existing attestation.")] = False,
    spec: SpecToVerify = None,
    base: BaseCopy = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write an in-toto attestation of a run's spec, inputs and weights, and SHA256SUMS, into its folder.

    \b
    Examples:
      expspec attest runs/first
      expspec attest runs/first --check
    """
    from expspec.report.attestation import attest, check_attestation
    from expspec.report.run_summary import RunSummary

    if check:
        finish(check_attestation(run_dir, spec, base=base, progress=True), as_json, verbose)
    finish(attest(RunSummary.of(run_dir, spec, base=base, progress=True)), as_json, verbose)
