"""The events of a probe's record. It has these in place of steps."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from expspec.record.events import Event, Finite, Flag, Natural, Number, Part
from expspec.record.samples import Completion

TrialKind = Literal["empty", "repeated", "overlong"]
Scores = list[Number | None]
"""One unweighted score for each reward function, or None where it abstained."""


class Group(Part):
    """The completions of one prompt. The lists of `scores`, `tokens`, `truncated` and `answers` have one item for each.

    `signal` says whether training on the group would have a signal, and `rewards_differ` whether its total rewards
    differ. `each_differs` says that of each reward function alone. `answers` are fingerprints of the completions.
    """

    signal: Flag
    rewards_differ: Flag
    each_differs: list[Flag]
    scores: Annotated[list[Scores], Field(min_length=1)]
    tokens: list[Natural]
    truncated: list[Flag]
    answers: list[Natural]


class ProbeRollout(Event, kind="probe_rollout"):
    """One rollout that was not trained on. `cause` says why its groups without signal have none.

    `weights` and `reward_seconds` are by the name of the reward function. `completions` are the best and the worst.
    """

    weights: dict[str, Finite]
    groups: Annotated[list[Group], Field(min_length=1)]
    cause: str | None = None
    seconds: Finite
    reward_seconds: dict[str, Finite]
    completions: list[Completion]

    @model_validator(mode="after")
    def _is_rectangular(self) -> Self:
        for group in self.groups:
            sizes = {len(group.scores), len(group.tokens), len(group.truncated), len(group.answers)}
            if len(sizes) > 1 or {len(group.each_differs), *map(len, group.scores)} != {len(self.weights)}:
                raise ValueError("the lists of a group differ in length")
        return self


class Trial(Part):
    """The scores of a made-up answer to the prompt of one `group`, which is counted over all rollouts from 0."""

    kind: TrialKind
    group: Natural
    scores: Scores


class TrialError(Part):
    kind: TrialKind
    reward: str
    message: str


class ProbeEnd(Event, kind="probe_end"):
    """The probe is complete. `normalizes_each` is true if the trainer normalizes each reward before it sums them."""

    trials: list[Trial]
    errors: list[TrialError]
    normalizes_each: Flag = False
