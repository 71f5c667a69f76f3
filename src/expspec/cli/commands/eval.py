from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Set, Verbose, finish


def command(
    run_dir: Annotated[Path, typer.Argument(help="A run or, with --spec, any model or adapter folder.")],
    spec: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use this spec's evaluation settings. Default: the run's own.")
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="A checkpoint's step, or 0 for the base. Default: the final model."),
    ] = None,
    scores: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Import these per-item scores, with columns id and score.")
    ] = None,
    judge: Annotated[str | None, typer.Option(metavar="NAME", help="The judge that produced the scores.")] = None,
    hardware: Annotated[str | None, typer.Option(metavar="NAME", help="The machine that scoring ran on.")] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score saved weights on held-out data, or import an external judge's scores. The run stores the result.

    \b
    Examples:
      expspec eval runs/first --step 100
      expspec eval runs/first --spec with-eval.yaml
      expspec eval runs/first --scores judged.jsonl --judge rubric-v2
    """
    from expspec.cli.overriding import overridden
    from expspec.core.errors import RuleViolation, SpecError
    from expspec.core.findings import Report
    from expspec.features.evaluation.command import evaluate

    try:
        with overridden(spec, run_dir, overrides or ()) as file:
            report = evaluate(run_dir, spec=file, step=step, scores=scores, judge=judge, hardware=hardware)
    except SpecError:
        raise
    except RuleViolation as violation:
        report = Report(violation.findings)
    finish(report, as_json, verbose)
