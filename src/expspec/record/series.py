"""The steps of a run in one form, whether they were read from a run record or from another trainer's log."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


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
    # Only a run record has these. For a log, they are estimated from the metrics.
    applied: bool | None = None
    effective: bool | None = None
    cause: str | None = None

    @property
    def has_rewards(self) -> bool:
        return self.reward_std is not None or self.flat_groups is not None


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

    @property
    def has_rewards(self) -> bool:
        return any(step.has_rewards for step in self.steps) or bool(self.summary and self.summary.has_rewards)

    @property
    def has_every_step(self) -> bool:
        return self.numbered and len(self.steps) == self.steps_taken
