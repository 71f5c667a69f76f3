from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Verbose, finish


def command(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs, folders of runs, specs, and at most one study file.")
    ],
    vary: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="A field or section under study; may be repeated.")
    ] = None,
    scores: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use these scores, with columns arm, id and score.")
    ] = None,
    scorer: Annotated[str | None, typer.Option(metavar="NAME", help="Which of the runs' own scores to use.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Name what else differs between runs, and rank them where their held-out scores can.

    Exits with 1 for a confound, and with 3 where the order is unresolved.

    \b
    Examples:
      expspec compare runs/a runs/b --vary train.learning_rate
      expspec compare study.yaml runs/my-study
      expspec compare a.yaml b.yaml --vary data.train --scores published.csv
    """
    from expspec.study.compare import compare

    finish(compare(runs, vary or (), scores=scores, scorer=scorer), as_json, verbose)
