"""The `data.sampling` section."""

from expspec.spec.base import Many, NonNegative, Positive, Section, Share, setting


class Sampling(Section):
    """Sample the task of each GRPO group, instead of iterating over the shuffled rows.

    The category is always sampled from `prior`. Replay and UCB choose among that category's tasks.
    """

    by: Many[str] = setting(
        (),
        doc="The column with each row's category. With one column, a category is sampled and then one of its rows. "
        "Several columns form a hierarchy: `[category, app]` samples a category, then an app, then a row.",
    )
    prior: dict[str, NonNegative] = setting(
        {}, doc="Each category's weight; they need not add up to 1. Default: equal weights."
    )
    replay_probability: Share = setting(
        0.0, doc="The probability of replaying a task whose last group had unequal rewards."
    )
    adaptive_replay: bool = setting(
        False, doc="Scale `replay_probability` by the fraction of recent new groups whose rewards were all equal."
    )
    ucb: bool = setting(
        False, doc="Within a category, choose by the upper confidence bound (UCB1) on how often rewards were unequal."
    )
    ucb_exploration: Positive = setting(1.0, doc="With `ucb`, c in mean + c·√(ln N / n).")
