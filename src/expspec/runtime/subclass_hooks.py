"""Counting the training signal under the user's own trainer class, which may replace the loss, rollout or step."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import gather_object

from expspec.core.findings import Finding
from expspec.plan.expectations import SIGNAL_SEEN
from expspec.runtime.compat.grpo import is_grpo, on_rewards, on_rollout, overrides_rollout
from expspec.runtime.compat.trainer import on_prepared_batch, own_classes
from expspec.runtime.compat.types import GrpoTrainer, Trainer
from expspec.runtime.hooks import SIGNAL, GrpoStepHooks, StepHooks, groups_with_signal

Report = Callable[[Finding], None]

NOISE = 0.01
"""For rewards near 1, the largest advantage that TRL makes of rounding errors in a group of equal rewards."""
_RELATIVE_SPREAD = 1e-3


def subclass_hooks(trainer: Trainer, report: Report) -> StepHooks | None:
    """The hooks for a trainer of the user's own class. None for one of TRL's."""
    if not own_classes(type(trainer)):
        return None
    if not is_grpo(trainer):
        return _SftHooks(trainer, report)
    if overrides_rollout(trainer):
        _AdvantageJudge(trainer, report)  # first, so that the usual hooks find the flags that it sets
    return _GrpoHooks(trainer, report)


class _SftHooks(StepHooks):
    """Counts each batch once, whether a pass calls `compute_loss` on it once, twice or never."""

    def __init__(self, trainer: Any, report: Report) -> None:
        self._report, self._reported = report, False
        self._counted: list[Any] = []
        self._prepared: Mapping[str, Any] | None = None
        self._loss_keeps_batch(trainer)
        super().__init__(trainer)
        on_prepared_batch(trainer, self._on_prepared)

    @staticmethod
    def _loss_keeps_batch(trainer: Any) -> None:
        """Put back what the loss pops from the batch, usually the labels, before the batch is counted."""
        compute_loss = trainer.compute_loss

        @functools.wraps(compute_loss)
        def keeping(model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
            before = dict(inputs) if isinstance(inputs, Mapping) else {}
            loss = compute_loss(model, inputs, *arguments, **keywords)
            for name, value in before.items():
                inputs.setdefault(name, value)
            return loss

        trainer.compute_loss = keeping

    def _on_prepared(self, batch: Any) -> None:
        self._prepared = dict(batch) if isinstance(batch, Mapping) else None

    def _on_loss(self, loss: Any, model: Any, batch: Any = None, *_: Any) -> None:
        if self.trainer.model.training and self._is_readable(batch):
            self._count_once(batch)

    def _on_pass(self, loss: torch.Tensor, model: Any = None, batch: Any = (), *_: Any) -> None:
        if not self._counted:
            readable = next(filter(self._is_readable, (self._prepared, batch)), None)
            if readable is None:
                self._cannot_count()
            else:
                self._count_once(readable)
        self._counted.clear()
        self._prepared = None
        super()._on_pass(loss, model, batch)

    def _count_once(self, batch: Any) -> None:
        tokens = batch.get("input_ids", batch.get("completion_ids"))
        if not any(tokens is earlier for earlier in self._counted):
            self._counted.append(tokens)
            self._count(batch)

    def _is_readable(self, batch: Any) -> bool:
        return isinstance(batch, Mapping) and any(torch.is_tensor(batch.get(key)) for key in ("labels", "shift_labels"))

    def _cannot_count(self) -> None:
        self.stats.signal += 1
        if not self._reported:
            self._reported = True
            self._report(self._blind_finding())

    def _blind_finding(self) -> Finding:
        message = (
            "The trainer's batches have no `labels`, so supervised tokens are not counted. A step is taken as "
            "effective if it had a gradient and moved the weights."
        )
        return SIGNAL_SEEN.warn(message, field="trainer")


class _GrpoHooks(_SftHooks, GrpoStepHooks):
    def _is_readable(self, batch: Any) -> bool:
        return isinstance(batch, Mapping) and "completion_mask" in batch and (SIGNAL in batch or "advantages" in batch)

    def _on_rollout(self, rollout: Any, *rest: Any) -> None:
        if isinstance(rollout, dict) and {"advantages", "completion_ids"} <= rollout.keys():
            super()._on_rollout(rollout, *rest)
            judged = overrides_rollout(self.trainer) and SIGNAL in rollout and not rollout[SIGNAL].any()
            if judged and (self._rewards is None or groups_with_signal(self.trainer, self._rewards).any()):
                self._cause = "the trainer class gave no group advantages that differ"

    def _count(self, batch: Any) -> None:
        if SIGNAL not in batch:  # the subclass makes its rollouts elsewhere, or builds new batches from them
            batch = {**batch, SIGNAL: _per_row(batch["advantages"]).abs() > NOISE}
        super()._count(batch)

    def _blind_finding(self) -> Finding:
        """A GRPO gradient can come from the KL term or from rounding, so it is no evidence of a signal."""
        message = "The trainer's batches show no `advantages`, so nothing shows that any step had a reward signal."
        return SIGNAL_SEEN.unverified(message, field="trainer")


class _AdvantageJudge:
    """Flags the rows of a rollout that have signal, from the advantages that the subclass returned.

    A group has signal if its advantages differ. Rewards that differ are not enough, since the subclass may have
    zeroed the advantages, and they are not needed, since it may add a signal of its own.
    """

    def __init__(self, trainer: GrpoTrainer, report: Report) -> None:
        self.trainer, self._report, self._reported = trainer, report, False
        self._rewards: torch.Tensor | None = None
        on_rewards(trainer, self._on_rewards)
        on_rollout(trainer, self._on_rollout)

    def _on_rewards(self, rewards: torch.Tensor, *_: Any) -> None:
        self._rewards = rewards

    def _on_rollout(self, rollout: Any) -> None:
        trainer, rewards, self._rewards = self.trainer, self._rewards, None
        if not (trainer.model.training and isinstance(rollout, dict) and "advantages" in rollout) or SIGNAL in rollout:
            return
        own = _per_row(rollout["advantages"])
        shares = gather_object([own.tolist()])
        advantages = torch.tensor([value for share in shares for value in share], dtype=torch.float64)
        start = sum(map(len, shares[: trainer.accelerator.process_index]))
        signal = self._signal(advantages, None if rewards is None else rewards.detach())
        rollout[SIGNAL] = signal[start : start + len(own)].to(own.device)

    def _signal(self, advantages: torch.Tensor, rewards: torch.Tensor | None) -> torch.Tensor:
        trainer, size = self.trainer, self.trainer.num_generations
        scale = 1.0 if rewards is None else max(1.0, float(rewards.nan_to_num(0.0, 0.0, 0.0).abs().max()))
        large = advantages.abs() > NOISE * scale
        rewarded = None if rewards is None else groups_with_signal(trainer, rewards)
        if len(advantages) != trainer.args.generation_batch_size:  # rows were dropped or added, so groups are unknown
            return advantages.abs() > NOISE if rewarded is not None and rewarded.any() else large
        groups = advantages.view(-1, size)
        spread, largest = groups.amax(dim=1) - groups.amin(dim=1), groups.abs().amax(dim=1)
        differs = spread > _RELATIVE_SPREAD * largest
        if rewarded is not None and len(rewarded) == len(groups):
            # Sums of rewards that differ only by rounding give small advantages that differ too.
            differs = torch.where(rewarded, largest > 0, differs & (spread > NOISE * scale))
        uniform = ~differs & large.view(-1, size).any(dim=1)
        if uniform.any() and not differs.any() and not self._reported:
            self._reported = True
            message = (
                "The trainer gives all completions of a group the same advantage, and it is not 0. That is counted as "
                "signal, but the recorder cannot tell a baseline of its own from amplified rounding errors."
            )
            self._report(SIGNAL_SEEN.warn(message, fix="Check that the rewards vary.", field="trainer"))
        return (differs | uniform).repeat_interleave(size)


def _per_row(advantages: torch.Tensor) -> torch.Tensor:
    """One advantage for each row. Of advantages per token, the one that is largest in size."""
    rows = advantages.detach().reshape(len(advantages), -1).nan_to_num(0.0)
    return rows.gather(1, rows.abs().argmax(dim=1, keepdim=True)).squeeze(1)
