"""The `data.sampling` section."""

from expspec.spec.base import Many, NonNegative, Positive, Section, Share, setting


class Sampling(Section):
    """Draw the task of each GRPO group, instead of going through the rows in shuffled order.

    The category is always drawn by `prior`. Replay and UCB choose among that category's tasks.
    """

    by: Many[str] = setting(
        (),
        doc="The column that holds a row's category. One column is flat: a category, then one of its rows. Several "
        "are hierarchical: `[category, app]` draws a category, one of its apps, then one of that app's rows.",
    )
    prior: dict[str, NonNegative] = setting(
        {}, doc="Each category's weight; they need not add up to 1. Default: equal weights."
    )
    replay_probability: Share = setting(
        0.0, doc="The chance that a group repeats a task whose last group had rewards that differed."
    )
    adaptive_replay: bool = setting(
        False, doc="Scale `replay_probability` by the share of recent fresh groups whose rewards were all equal."
    )
    ucb: bool = setting(
        False, doc="Below the category, choose by the upper confidence bound (UCB1) of how often rewards differed."
    )
    ucb_exploration: Positive = setting(1.0, doc="With `ucb`, c in mean + c·√(ln N / n).")
