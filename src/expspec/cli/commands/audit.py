import os
from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Verbose, finish


def command(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A run, checkpoint, model or adapter folder, or a log.")],
    base: Annotated[
        str | None,
        typer.Option(
            metavar="DIR|REPO[@REVISION]",
            help="The model that training started from. Default: the one that the run names.",
        ),
    ] = None,
    adapter: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Check that PATH is this adapter merged into the base. If PATH is an adapter: its starting point.",
        ),
    ] = None,
    log_only: Annotated[
        bool, typer.Option("--log-only", help="Check only the log; a pass then needs no weights.")
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check whether any run really trained, from its log and weights. Needs no spec.

    \b
    Examples:
      expspec audit outputs/checkpoint-500 --base models/base
      expspec audit trainer_state.json --log-only
      expspec audit slurm-1234.out --log-only
      expspec audit outputs --base Qwen/Qwen3-0.6B
      expspec audit merged --base models/base --adapter outputs/checkpoint-500
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the work is already spread over threads
    from expspec.verify.audit import audit

    finish(audit(path, base, adapter=adapter, log_only=log_only, progress=True), as_json, verbose)
