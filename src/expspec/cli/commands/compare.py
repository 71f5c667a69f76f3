from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Set, Verbose, finish


def command(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs, folders of runs, specs, and at most one study file.")
    ],
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="A field or section that is meant to differ; may be repeated."),
    ] = None,
    scores: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use these scores, with columns arm, id and score.")
    ] = None,
    scorer: Annotated[str | None, typer.Option(metavar="NAME", help="Use the runs' scores from this scorer.")] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Rank runs by their held-out scores, and list the settings that differ besides the varied ones.

    Exits with 1 if another setting differs (a confound), and with 3 if the scores cannot rank the runs.

    \b
    Examples:
      expspec compare runs/a runs/b --vary train.learning_rate
      expspec compare study.yaml runs/my-study
      expspec compare a.yaml b.yaml --vary data.train --scores published.csv
    """
    from expspec.study.compare import compare

    finish(compare(runs, vary or (), scores=scores, scorer=scorer, flags=overrides or ()), as_json, verbose)
