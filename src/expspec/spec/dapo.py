"""The fields of the `grpo` section that come from DAPO."""

from expspec.spec.base import Count, Positive, Section, setting


class Overlong(Section):
    """DAPO's soft overlong penalty, added as another reward."""

    buffer_tokens: Count = setting(
        doc="The penalty falls from 0 to −1 over this many tokens, ending at `max_completion_tokens`."
    )
    weight: Positive = setting(1.0, doc="The penalty's weight in the sum of rewards.")


class DynamicSampling(Section):
    """DAPO's dynamic sampling: a group whose rewards are all equal is replaced by a group for another prompt."""

    max_retries: Count = setting(
        3,
        doc="The maximum number of extra rollouts sampled to fill a batch. After that, the remaining groups are kept.",
    )
