"""The `eval` section."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from expspec.spec.base import Count, Interval, Many, Natural, NonNegative, Section, setting
from expspec.spec.pins import FunctionOrBuiltin

MAIN_SET = "data.eval"
"""The field of the held-out set that `expect`, early stopping and the choice of the best checkpoint read."""


def set_field(name: str | None) -> str:
    """The field of a held-out set, by its name in `data.extra_eval`. The main set has no name."""
    return MAIN_SET if name is None else f"data.extra_eval.{name}"


def _set_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise ValueError("must be a name of up to 64 letters, digits, `_` and `-` that starts with a letter")
    return name


SetName = Annotated[str, AfterValidator(_set_name)]
Counts = Annotated[Many[Count], AfterValidator(lambda counts: tuple(sorted(set(counts))))]


class Scorer(FunctionOrBuiltin):
    """A function with a reward's signature, or a built-in scorer."""

    builtin: Literal["exact_match", "contains", "loss", "reward", "environment", "outside"] | None = setting(
        None, doc="A built-in scorer, in place of `function`. `outside` leaves scoring to another program.", pin=True
    )


class EarlyStopping(Section):
    """End the run, and export it, once the score on `data.eval` has stopped improving."""

    patience: Count = setting(doc="Stop after this many evaluations in a row without an improvement.")
    min_delta: NonNegative = setting(0.0, doc="A score is an improvement only if it is better by more than this.")


class Eval(Section):
    """How `data.eval` is scored: at step 0, at the last step, and optionally at an interval."""

    scorer: Scorer | None = setting(
        None,
        doc="What scores a row. Default: `loss` for SFT, `reward` or `environment` for GRPO, and `outside` without "
        "`data.eval`.",
    )
    lower_is_better: bool = setting(False, doc="Lower scores are better. This is always so for `loss`.")
    every: Interval | None = setting(
        None,
        doc="Also evaluate every this many steps, or each `epoch`. With `early_stopping` or `export: best`, it is "
        "part of the digest.",
        kind="execution",
    )
    early_stopping: EarlyStopping | None = setting(None, doc="Stop once the score has stopped improving.")
    export: Literal["last", "best"] = setting("last", doc="Export the last step, or the step with the best score.")
    id: str | None = setting(None, doc="The column with each row's unique id. Default: the row's number, from 1.")
    category: str | None = setting(None, doc="The column by which scores are broken down.")
    group: str | None = setting(
        None,
        doc="The column that identifies related rows, such as frames of one video. No group may be in both the "
        "training and the held-out data, and confidence intervals count groups, not rows.",
    )
    max_completion_tokens: Count | None = setting(
        None, doc="The maximum length of a generated answer. Default: `grpo.max_completion_tokens`, or 256 for SFT."
    )
    temperature: NonNegative = setting(0.0, doc="The sampling temperature; 0 is greedy decoding.")
    samples: Count | None = setting(
        None, doc="The answers to sample for each row, whose scores are averaged. Default: the largest `pass_at`, or 1."
    )
    pass_at: Counts = setting((), doc="Also report pass@k for each of these k.")
    pass_score: float = setting(1.0, doc="For pass@k, an answer is right if its score is this or better.")
    rewards: bool = setting(False, doc="Report each of `grpo.rewards` even if the scorer is not `reward`.")
    batch_size: Count | None = setting(
        None, doc="The generation batch size per device. Default: the micro-batch size.", kind="execution"
    )
    judge: str | None = setting(None, doc="A label for the judge model or rubric. It is stored with the scores.")
    hardware: str | None = setting(
        None, doc="A label for the hardware that scoring depends on. It is stored with the scores.", kind="execution"
    )
    allow_overlap: Natural = setting(
        0,
        doc="Warn instead of failing if at most this many held-out rows are also in the training data.",
        kind="execution",
    )

    @property
    def selects(self) -> bool:
        """Whether the scores decide which weights are exported."""
        return self.early_stopping is not None or self.export == "best"
