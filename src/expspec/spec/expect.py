"""The `expect` section."""

from expspec.spec.base import Count, Positive, Section, Share, setting


class Expect(Section):
    """Pass conditions and early stopping. An update is effective if it was applied and had a learning signal."""

    min_updates: Count = setting(1, doc="The run fails with fewer effective updates.")
    patience: Count = setting(
        20,
        doc="Stop early if none of the first this many steps is effective, or after this many non-finite steps in a "
        "row.",
    )
    max_stall: Count | None = setting(None, doc="Stop after this many steps in a row without an effective update.")
    max_step_seconds: Positive | None = setting(
        None,
        doc="Stop and fail if a step, evaluation or save takes longer. Default: only report where each rank is "
        "waiting.",
    )
    min_effective_share: Share | None = setting(
        None,
        doc="The run fails if a smaller fraction of its steps is effective. Less than half always gives a warning.",
    )
    min_score: float | None = setting(None, doc="The run fails with a lower held-out score at its exported step.")
    max_score: float | None = setting(
        None, doc="The run fails with a higher held-out score at its exported step. Use it for a loss."
    )
    min_gain: float | None = setting(
        None, doc="The run fails if its held-out score improves by less than this from step 0."
    )
    gain_resolved: bool = setting(
        False, doc="The run fails unless the 95% confidence interval of the improvement is above 0."
    )
