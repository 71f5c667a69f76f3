"""Hooks that count, for each step, the tokens with a training signal, and fingerprint the rows they came from."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch

from expspec.runtime.answers import fingerprints
from expspec.runtime.compat.grpo import GrpoMixin, is_grpo, on_rewards, on_rollout
from expspec.runtime.compat.trainer import pending_metrics, tokenizer_of
from expspec.runtime.compat.types import GrpoTrainer, Trainer
from expspec.runtime.wrapping import listen
from expspec.verify.steps.signal import CUT_OFF
from expspec.verify.steps.truncation import explains_equal_rewards

SIGNAL = "expspec_signal"
"""The key in a GRPO rollout of a flag per row: whether it has signal. A mixin that adds other signal sets it itself."""

ROUNDING = 4 * torch.finfo(torch.float32).eps
NEGLIGIBLE = 1e-7


@dataclass
class StepStats:
    """One rank's counts for one step. `cause` explains a step without signal.

    `answers` has a fingerprint of each of the rank's completions. `rewards_tied` is set if equal rewards are the
    only known cause.
    """

    signal: int = 0
    tokens: int = 0
    loss: float = 0.0
    data: int = 0
    cause: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    answers: list[int] = field(default_factory=list)
    rewards_tied: bool = False


class StepHooks:
    """Hooks for SFT, where every supervised token counts as signal."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.stats = StepStats()
        listen(trainer, "training_step", self._on_pass)
        listen(trainer, "compute_loss", self._on_loss)

    def take(self) -> StepStats:
        stats, self.stats = self.stats, StepStats()
        return stats

    def count(self, batch: Any) -> StepStats:
        """What a step on only this batch would count. A probe takes no step."""
        self._count(batch)
        return self.take()

    def _on_pass(self, loss: torch.Tensor, model: Any, batch: Any, *_: Any) -> None:
        self.stats.loss += float(loss)
        content = hashlib.blake2b(self._content(batch), digest_size=8).digest()
        self.stats.data = (self.stats.data + int.from_bytes(content)) % 2**64

    def _content(self, batch: Any) -> bytes:
        return batch["input_ids"].cpu().numpy().tobytes() if "input_ids" in batch else b""

    def _on_loss(self, loss: Any, model: Any, batch: Any, *_: Any) -> None:
        if self.trainer.model.training:
            self._count(batch)

    def _count(self, batch: Any) -> None:
        labels = batch["shift_labels"] if "shift_labels" in batch else batch["labels"][..., 1:]
        supervised = int((labels != -100).sum())
        self.stats.signal += supervised
        self.stats.tokens += supervised
        self.stats.cause = "the batch had no supervised token"


class GrpoStepHooks(StepHooks):
    """Hooks for GRPO, where a token is signal if it is unmasked and its group's raw rewards differ beyond rounding."""

    trainer: GrpoTrainer

    def __init__(self, trainer: GrpoTrainer) -> None:
        super().__init__(trainer)
        self._rewards: torch.Tensor | None = None
        self._cause = "no completion had signal"
        self._metrics: dict[str, Any] = {}
        self._answers: list[int] = []
        self._rewards_tied = False
        on_rewards(trainer, self._on_rewards)
        on_rollout(trainer, self._on_rollout)

    def _content(self, batch: Any) -> bytes:
        return ascii([_stable(row) for row in batch]).encode()

    def _on_rewards(self, rewards: torch.Tensor, *_: Any) -> None:
        self._rewards = rewards

    def _on_rollout(self, rollout: dict[str, Any], *_: Any) -> None:
        trainer, rewards = self.trainer, self._rewards
        if not trainer.model.training or rewards is None:
            return
        spread = groups_with_signal(trainer, rewards)
        totals = weighted(rewards, trainer.reward_weights)
        self._metrics = {
            "reward": float(totals.nanmean()),
            "groups": len(spread),
            "groups_with_signal": int(spread.sum()),
        }
        weights = zip(trainer.reward_func_names, trainer.reward_weights.tolist(), strict=True)
        self._metrics |= {f"rewards/{name}/weight": weight for name, weight in weights if weight <= 0}
        self._answers = fingerprints(rollout["completion_ids"], tokenizer_of(trainer).pad_token_id)
        known_cause = trainer.no_signal_cause if isinstance(trainer, GrpoMixin) else None
        self._rewards_tied = not known_cause and not spread.any() and bool(totals.isfinite().any())
        if self._rewards_tied and self._was_cut_off():
            known_cause = CUT_OFF.text
        self._cause = known_cause or _no_signal(totals, bool(spread.any()))
        if SIGNAL not in rollout:
            rows = len(rollout["advantages"])
            own = spread.repeat_interleave(trainer.num_generations)[trainer.accelerator.process_index * rows :][:rows]
            rollout[SIGNAL] = own.to(rollout["advantages"].device)

    def _was_cut_off(self) -> bool:
        logged = pending_metrics(self.trainer)
        shares, lengths = logged.get("completions/clipped_ratio"), logged.get("completions/mean_length")
        return bool(shares and lengths and explains_equal_rewards(shares[-1], lengths[-1], self._metrics["reward"]))

    def _count(self, batch: Any) -> None:
        mask = batch["completion_mask"] * batch.get("tool_mask", 1)
        self.stats.tokens += int(mask.sum())
        self.stats.signal += int(mask[batch[SIGNAL].bool()].sum())
        self.stats.cause, self.stats.metrics = self._cause, self._metrics
        self.stats.answers, self.stats.rewards_tied = self._answers, self._rewards_tied


def step_hooks(trainer: Trainer) -> StepHooks:
    return GrpoStepHooks(trainer) if is_grpo(trainer) else StepHooks(trainer)


def weighted(rewards: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each completion's summed reward, from one column per function; NaN where every function abstained."""
    parts = rewards.detach().cpu().double() * weights.cpu().double()
    return parts.nansum(dim=1).masked_fill(parts.isnan().all(dim=1), torch.nan)


def groups_with_signal(
    trainer: GrpoTrainer, rewards: torch.Tensor, columns: list[int] | slice = slice(None)
) -> torch.Tensor:
    """For each group, whether the rewards in `columns` differ, as this trainer weighs and combines them."""
    each = trainer.multi_objective_aggregation == "normalize_then_sum"
    return groups_with_spread(rewards[:, columns], trainer.reward_weights[columns], trainer.num_generations, each=each)


def groups_with_spread(rewards: torch.Tensor, weights: torch.Tensor, size: int, *, each: bool = False) -> torch.Tensor:
    """For each group, whether its rewards differ by more than fp32's rounding; with `each`, those of any one function.

    TRL's own test is on the standard deviation, which for a constant such as 0.35 is not 0.
    """
    if each:
        alone = [groups_with_spread(rewards[:, [i]], weights[[i]], size) for i in range(len(weights))]
        return torch.stack(alone).any(dim=0)
    totals = weighted(rewards, weights).view(-1, size)
    scale = weighted(rewards.abs(), weights.abs()).view(-1, size).nan_to_num(0.0).amax(dim=1)
    highest = totals.masked_fill(totals.isnan(), -torch.inf).amax(dim=1)
    lowest = totals.masked_fill(totals.isnan(), torch.inf).amin(dim=1)
    return (highest - lowest > (ROUNDING * scale).clamp(min=NEGLIGIBLE)) & ~totals.isinf().any(dim=1)


def _no_signal(totals: torch.Tensor, any_spread: bool) -> str:
    if any_spread:
        return "the completions whose rewards differed were masked, as truncated ones are, or in another batch"
    scored = totals[totals.isfinite()]
    if not len(scored):
        return "every reward was None, NaN or infinite"
    if float(scored.max() - scored.min()) <= ROUNDING * float(scored.abs().max()):
        return f"every completion got the same reward, {float(scored[0]):.6g}"
    return "the rewards were equal within every group, and differed only between prompts"


def _stable(value: Any) -> Any:
    """A row without objects such as images, whose `repr` contains a memory address."""
    if isinstance(value, dict):
        return {key: _stable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stable(item) for item in value]
    return value if isinstance(value, str | int | float | None) else type(value).__name__
