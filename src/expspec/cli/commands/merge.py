import os
from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Verbose, finish


def command(
    path: Annotated[Path, typer.Argument(metavar="RUN_OR_ADAPTER", help="A LoRA adapter, or a run that saved one.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the merged model.")],
    base: Annotated[
        str | None,
        typer.Option(
            metavar="DIR|REPO@REVISION", help="The adapter's base, where the run or adapter does not locate it."
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="fp32|bf16|fp16", help="The precision to save in; by default the base's.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Merge a LoRA adapter into its base, keeping every tensor, and prove the result.

    \b
    Examples:
      expspec merge runs/my-experiment --out merged
      expspec merge outputs/checkpoint-500 --base models/base --out merged
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the work is already spread over threads
    from expspec.verify.audit import merge

    finish(merge(path, out, base, dtype=dtype, progress=True), as_json, verbose)
