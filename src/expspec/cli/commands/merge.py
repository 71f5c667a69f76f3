import os
from pathlib import Path
from typing import Annotated, Any

import typer

from expspec.cli.output import Json, Verbose, finish
from expspec.core.errors import ExpspecError


def command(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN_OR_ADAPTER...",
            help="A LoRA adapter, or a run that saved one. With --method, any runs, models or adapters of one base.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the merged model.")],
    base: Annotated[
        str | None,
        typer.Option(
            metavar="DIR|REPO@REVISION", help="The base model, if the run or adapter does not say where it is."
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="fp32|bf16|fp16", help="The precision to save in; by default the base's.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(metavar="ties|dare-ties|dare-linear", help="Merge several models with this PEFT method."),
    ] = None,
    density: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="With --method, the fraction of each delta to keep. Default: 0.5."),
    ] = None,
    weight: Annotated[
        list[float] | None, typer.Option(metavar="NUMBER", help="With --method, one per model, in order. Default: 1.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The seed for DARE's random drop. Default: 0.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Merge a LoRA adapter into its base model and verify the result, or merge models with TIES or DARE.

    \b
    Examples:
      expspec merge runs/my-experiment --out merged
      expspec merge outputs/checkpoint-500 --base models/base --out merged
      expspec merge runs/desktop runs/mobile --method ties --density 0.5 --out merged
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the work is already spread over threads
    from expspec.merge.adapter import merge
    from expspec.merge.ties_dare import combine
    from expspec.record.purpose import require_real_run

    for path in paths:
        require_real_run(path, "merged")
    options: dict[str, Any] = {"density": density, "weights": weight or None, "seed": seed}
    given = {name: value for name, value in options.items() if value is not None}
    if method is not None:
        finish(combine(paths, out, base, method=method, dtype=dtype, **given), as_json, verbose)
    if given or len(paths) > 1:
        message = "Several models, --density, --weight and --seed need a merge method."
        raise ExpspecError(message, fix="Add --method ties, dare-ties or dare-linear.")
    finish(merge(paths[0], out, base, dtype=dtype, progress=True), as_json, verbose)
