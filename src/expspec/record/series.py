"""The steps of a run in one form, whether they were read from a run record or from another trainer's log."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from expspec.core.findings import Finding
from expspec.core.health_policy import HealthPolicy


class RewardStats(NamedTuple):
    """One reward function's unweighted scores in a rollout. `mean` is NaN if it scored no completion."""

    mean: float
    std: float | None = None
    weight: float = 1.0
    """Only a run record has it."""


class HeldOutLoss(NamedTuple):
    step: int
    loss: float


class SeriesStep(NamedTuple):
    """The metrics at one logged step. None means that the value was not logged.

    With `logging_steps` above 1, an entry covers `span` steps: `grad_norm` and `learning_rate` are those of the last
    one, and the other metrics are means. `flat_groups` is TRL's `frac_reward_zero_std`.

    This is a tuple because a log can have a million entries, and a frozen dataclass is slow to create.
    """

    step: int
    span: int = 1
    loss: float | None = None
    grad_norm: float | None = None
    learning_rate: float | None = None
    reward: float | None = None
    reward_std: float | None = None
    flat_groups: float | None = None
    truncated: float | None = None
    tool_failures: float | None = None
    kl: float | None = None
    entropy: float | None = None
    accuracy: float | None = None
    rewards: Mapping[str, RewardStats] = MappingProxyType({})
    """By the name of the reward function."""
    length: float | None = None
    """The mean number of tokens in a completion."""
    sequence_kl: float | None = None
    """The KL to the reference summed over a completion, as PPO logs it. `kl` is per token."""
    logprob_gap: float | None = None
    """The mean absolute difference between the sampler's and the trainer's log-probability of a token."""
    importance_ratio: float | None = None
    """The mean weight that corrects for that difference."""
    margin: float | None = None
    """The implicit reward of the chosen answer minus that of the rejected one, in DPO and its relatives."""
    copied_groups: float | None = None
    """The share of groups whose completions are all the same."""
    same_answer: float | None = None
    """The share of a rollout's completions that equal its most common one."""
    answer_id: float | None = None
    """A fingerprint of that most common completion."""
    # Only a run record has these. For a log, they are estimated from the metrics.
    applied: bool | None = None
    effective: bool | None = None
    cause: str | None = None

    @property
    def has_rewards(self) -> bool:
        return self.reward is not None or self.reward_std is not None or self.flat_groups is not None


@dataclass(frozen=True)
class Series:
    """The training steps of one run, in order, and what their file says about the run."""

    path: Path
    steps: tuple[SeriesStep, ...]
    steps_taken: int
    """Includes the steps that were not logged."""
    is_record: bool = False
    expected_steps: range | None = None
    """The step numbers that the file must contain. None for a log, which may skip steps."""
    planned_steps: int | None = None
    numbered: bool = True
    """False if the file has no step numbers, as in console output."""
    damaged_lines: tuple[int, ...] = ()
    summary: SeriesStep | None = None
    """The entry that a trainer logs at the end of training, with `train_runtime`."""
    max_grad_norm: float | None = None
    epochs: float | None = None
    save_steps: int | None = None
    held_out: tuple[HeldOutLoss, ...] = ()
    warnings: tuple[Finding, ...] = ()
    """What is wrong with a log apart from its steps, such as a crash at its end."""
    exports_best: bool = False
    """Whether the run exports the step with the best held-out score, and not its last."""
    resumed_at: tuple[int, ...] = ()
    """The steps from which a script with the callback resumed. A job checks its own resumes."""
    policy: HealthPolicy = field(default_factory=HealthPolicy)
    """What the run was launched to fail on and to accept."""

    @cached_property
    def reward_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for step in self.steps for name in step.rewards))

    @cached_property
    def has_rewards(self) -> bool:
        return any(step.has_rewards for step in self.steps) or bool(self.summary and self.summary.has_rewards)

    @property
    def has_every_step(self) -> bool:
        return self.numbered and len(self.steps) == self.steps_taken
