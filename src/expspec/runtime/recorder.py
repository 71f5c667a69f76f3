"""The callback that counts a live trainer's updates, step by step, applies the health rules and stops a dead run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.core.findings import Finding
from expspec.plan.expectations import FINITE, TRAINS_SOMETHING, EarlyStopping
from expspec.record.events import Step, Stop
from expspec.runtime.answers import repetition
from expspec.runtime.compat.grpo import is_grpo, on_reward_metric
from expspec.runtime.compat.trainer import pending_metrics
from expspec.runtime.compat.types import Arguments, Control, State, Trainer
from expspec.runtime.engine import Engine, engine_of
from expspec.runtime.health import LiveHealth
from expspec.runtime.hooks import StepStats, step_hooks
from expspec.runtime.subclass_hooks import subclass_hooks
from expspec.runtime.weight_probe import WeightProbe
from expspec.runtime.writer import RankWriter
from expspec.spec.expect import Expect
from expspec.verify.steps.metrics import COPIED_GROUPS

_KEPT_METRICS: tuple[str, ...] = ("rewards/", "sampling/sampling_logp", "tools/", "expspec/")
_KEPT_METRICS += ("completions/mean_length", "completions/clipped_ratio", "entropy", "kl", "mean_token_accuracy")
_KEPT_METRICS += ("reward_std", "sampling/importance_sampling_ratio/mean")
_COPIES = "the completions of each group were identical copies, so they got the same reward"


class Recorder(TrainerCallback):
    """Records every step. All ranks compute the same counts, and so stop together.

    `listeners` are called with each step after it is written. One that returns a finding stops the run, and the finding
    is kept in `stopped`. Trainer metrics named `expspec/...` are recorded with the step.
    """

    def __init__(self, trainer: Trainer, writer: RankWriter, expect: Expect, earlier: Sequence[Step] = ()) -> None:
        self.trainer, self.writer, self.earlier = trainer, writer, earlier
        self.early_stopping = EarlyStopping(expect)
        self.listeners: list[Callable[[Step], Finding | None]] = []
        self.stopped: Finding | None = None
        self.hooks = subclass_hooks(trainer, lambda finding: self.writer.report(finding)) or step_hooks(trainer)
        self._rate = 0.0
        self._logged_by_rewards: set[str] = set()
        self._recorded: dict[str, tuple[list[float], int]] = {}
        if is_grpo(trainer):
            on_reward_metric(trainer, self._logged_by_rewards.add)

    def on_train_begin(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        self.engine: Engine = engine_of(self.trainer)
        trainable, held = len(self.engine.trainable), len(self.engine.held)
        if not trainable:
            self.writer.report(TRAINS_SOMETHING.fail("Every parameter of the model is frozen."))
        message = f"The optimizer holds {held:,} of the model's {trainable:,} trainable tensors."
        status = "fail" if not held else "warn" if held < trainable else "pass"
        self.writer.report(TRAINS_SOMETHING.finding(status, message))  # type: ignore[arg-type]
        for step in self.earlier:
            if step.step <= state.global_step:
                self.early_stopping.see(step)
        self.health = LiveHealth(self.writer, self.early_stopping.expect, state.global_step)
        self._probe = WeightProbe(self.engine.weights)
        self._probe.start()

    def on_step_begin(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        self.engine.begin_step()
        self._rate = max(float(group["lr"]) for group in self.trainer.optimizer.param_groups)

    def on_step_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        own = (
            self.hooks.take(),
            self.engine.applied(),
            self._probe.moved(),
            self._probe.finite,
            self._logged_by_rewards,
        )
        rank_stats, applied, moved, finite, logged = zip(*gather_object([own]), strict=True)
        self._logged_by_rewards.update(*logged)
        step = self._step(state.global_step, rank_stats, any(applied), any(moved))
        self.writer.write(step)
        verdicts = [self.early_stopping.see(step), *(listener(step) for listener in self.listeners)]
        verdicts.insert(0, self.health.see(step))  # the last verdict counts, and a dead run says more than a symptom
        if not all(finite):
            verdicts.append(FINITE.fail(f"Weights became NaN or infinite at step {step.step}."))
        if stopped := next((verdict for verdict in reversed(verdicts) if verdict), None):
            self.stopped = stopped
            self.writer.write(Stop.of(stopped, step=step.step))
            control.should_training_stop, control.should_evaluate = True, False
            # Finite weights are saved for inspection. Non-finite ones must not replace the last good checkpoint.
            control.should_save = all(finite)

    def _step(self, number: int, rank_stats: Sequence[StepStats], applied: bool, moved: bool) -> Step:
        signal, norm = sum(stats.signal for stats in rank_stats), self.engine.grad_norm
        first = rank_stats[0]
        answers = [answer for stats in rank_stats for answer in stats.answers]
        metrics = self._trainer_metrics() | first.metrics | repetition(answers, first.metrics.get("groups", 0))
        no_signal = _COPIES if first.rewards_tied and metrics.get(COPIED_GROUPS) == 1 else first.cause
        reasons = {
            "the gradient was not finite": norm is not None and not math.isfinite(norm),
            no_signal or "the batch had no signal": not signal,
            "the optimizer did not step over any of the model's parameters": not applied,
            "the gradient was zero": norm == 0,
            "the learning rate was 0": self._rate <= 0,
            "no trainable weight moved, as when bf16 rounds the update away": not moved,
        }
        cause = next((reason for reason, holds in reasons.items() if holds), None)
        return Step(
            step=number,
            applied=applied,
            effective=cause is None,
            moved=moved,
            signal=signal,
            tokens=sum(stats.tokens for stats in rank_stats),
            learning_rate=self._rate,
            grad_norm=norm,
            loss=sum(stats.loss for stats in rank_stats) / len(rank_stats),
            cause=cause,
            data=f"{sum(stats.data for stats in rank_stats) % 2**64:016x}",
            metrics=metrics,
        )

    def _trainer_metrics(self) -> dict[str, float]:
        """The means of the values that the trainer has collected in this step. It keeps them until it next logs."""
        metrics = {}
        for name, values in pending_metrics(self.trainer).items():
            earlier, count = self._recorded.get(name, (None, 0))
            new = values[count:] if earlier is values else values
            self._recorded[name] = values, len(values)
            if new and (name.startswith(_KEPT_METRICS) or name in self._logged_by_rewards):
                metrics[name.removeprefix("expspec/")] = float(sum(new) / len(new))
        return metrics
