"""The `expect` section."""

from expspec.spec.base import Count, Positive, Section, Share, setting


class Expect(Section):
    """What the run must show, and when to give up on it."""

    min_updates: Count = setting(1, doc="The run fails with fewer effective updates.")
    patience: Count = setting(
        20, doc="Stop if the first this many steps bring no effective update, or this many in a row are not finite."
    )
    max_stall: Count | None = setting(None, doc="Stop after this many steps in a row without an effective update.")
    max_step_seconds: Positive | None = setting(
        None, doc="Stop and fail if a step, evaluation or save takes longer. Default: only say where each rank is."
    )
    min_effective_share: Share | None = setting(
        None, doc="The run fails if a smaller share of its steps is effective. Under a half always warns."
    )
    min_score: float | None = setting(None, doc="The run fails with a lower held-out score at its last step.")
    max_score: float | None = setting(None, doc="The run fails with a higher one, as for a loss.")
    min_gain: float | None = setting(None, doc="The run fails if its held-out score improves on step 0 by less.")
    gain_resolved: bool = setting(False, doc="The run fails unless the gain's 95% interval lies above 0.")
