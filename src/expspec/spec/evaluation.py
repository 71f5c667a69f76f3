"""The `eval` section."""

from typing import Literal

from expspec.spec.base import Count, Natural, NonNegative, Section, setting
from expspec.spec.pins import FunctionOrBuiltin


class Scorer(FunctionOrBuiltin):
    """A function with a reward's signature, or a built-in scorer."""

    builtin: Literal["exact_match", "contains", "loss", "reward", "environment", "outside"] | None = setting(
        None, doc="A built-in scorer, in place of `function`. `outside` leaves scoring to another program.", pin=True
    )


class Eval(Section):
    """How the held-out rows of `data.eval` are scored: at step 0, at the last step, and on an interval."""

    scorer: Scorer | None = setting(
        None,
        doc="What scores a row. Default: `loss` for SFT, `reward` or `environment` for GRPO, and `outside` without "
        "`data.eval`.",
    )
    lower_is_better: bool = setting(False, doc="The score counts errors. `loss` always does.")
    every: Count | None = setting(None, doc="Also evaluate every this many updates.", kind="execution")
    id: str | None = setting(None, doc="The column that names each row. Default: the row's number, from 1.")
    category: str | None = setting(None, doc="The column by which scores are broken down.")
    group: str | None = setting(
        None,
        doc="The column that rows of one origin share, such as a video. No group may be in both the training and the "
        "held-out data, and intervals count groups, not rows.",
    )
    max_completion_tokens: Count | None = setting(
        None, doc="The longest answer. Default: `grpo.max_completion_tokens`, or 256 for SFT."
    )
    temperature: NonNegative = setting(0.0, doc="The sampling temperature; 0 takes the likeliest token.")
    batch_size: Count | None = setting(
        None, doc="Answers generated at once on each device. Default: the micro-batch.", kind="execution"
    )
    judge: str | None = setting(
        None, doc="The model or rubric that judges answers, as you declare it. Scores carry it."
    )
    hardware: str | None = setting(
        None, doc="The machine that scoring depends on, as you declare it. Scores carry it.", kind="execution"
    )
    allow_overlap: Natural = setting(
        0, doc="Only warn while at most this many held-out rows are also in the training data.", kind="execution"
    )
