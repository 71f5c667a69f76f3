"""The completions that a report shows: a run's own samples, or the tables that TRL's `log_completions` writes."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from expspec.core.secrets import environment_secrets, redact_text
from expspec.record.samples import (
    MAX_COMPLETION_CHARACTERS,
    MAX_PROMPT_CHARACTERS,
    Completion,
    RolloutSample,
    as_text,
    choose_ends,
    read_samples,
    stored_text,
)
from expspec.record.series import Series

_TRL_TABLE = re.compile(r"completions_(\d+)\.parquet")


def own_samples(run_dir: Path, series: Series) -> list[RolloutSample]:
    """The samples of the steps in `series`. A credential that the job did not know is masked now."""
    hidden, last = environment_secrets(), series.steps[-1].step if series.steps else 0

    def masked(completion: Completion) -> Completion:
        texts = {key: redact_text(getattr(completion, key), hidden) for key in ("prompt", "completion")}
        return completion.model_copy(update=texts)

    samples = (sample for sample in read_samples(run_dir) if sample.step <= last)
    return [sample.model_copy(update={"completions": list(map(masked, sample.completions))}) for sample in samples]


def trl_samples(output_dir: Path, series: Series) -> list[RolloutSample]:
    """The ends of TRL's first and last table. It does not store the rewards' weights, so they count as 1."""
    matches = ((_TRL_TABLE.fullmatch(path.name), path) for path in (output_dir / "completions").glob("*.parquet"))
    tables = {int(match[1]): path for match, path in matches if match}
    steps = sorted(step for step in tables if not series.numbered or step <= series.steps_taken)
    samples = (_trl_sample(step, tables[step], series.reward_names) for step in dict.fromkeys(steps[:1] + steps[-1:]))
    return [sample for sample in samples if sample]


def _trl_sample(step: int, path: Path, names: Sequence[str]) -> RolloutSample | None:
    import pyarrow
    from pyarrow import parquet

    try:
        rows = parquet.read_table(path).to_pylist()
    except (OSError, ValueError, pyarrow.ArrowException):
        return None
    scores = [{name: _score(row[name]) for name in names if name in row} for row in rows]
    if not rows or not scores[0] or not {"prompt", "completion"} <= rows[0].keys():
        return None
    given = [[score for score in own.values() if score is not None] for own in scores]
    totals = [sum(own) if own else math.nan for own in given]
    hidden = environment_secrets()
    completions = [
        Completion(
            end=end,
            prompt=stored_text(rows[index]["prompt"], MAX_PROMPT_CHARACTERS, hidden),
            completion=stored_text(rows[index]["completion"], MAX_COMPLETION_CHARACTERS, hidden),
            reward=_score(totals[index]),
            rewards=scores[index],
        )
        for index, end in choose_ends(totals, [as_text(row["prompt"]) for row in rows]).items()
    ]
    return RolloutSample(step=step, size=len(rows), completions=completions)


def _score(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and not math.isnan(value) else None
