"""The callback that counts a live trainer's updates, step by step, and stops a dead run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.core.findings import Finding
from expspec.plan.expectations import FINITE, TRAINS_SOMETHING, EarlyStopping
from expspec.record.events import Step, Stop
from expspec.runtime.engine import Engine, engine_of
from expspec.runtime.hooks import Tally, tap_of
from expspec.runtime.journal import Journal
from expspec.runtime.weight_probe import Movement
from expspec.runtime.wrapping import listen
from expspec.spec.expect import Expect

_KEPT_METRICS: tuple[str, ...] = ("rewards/", "sampling/sampling_logp", "tools/", "expspec/")
_KEPT_METRICS += ("completions/mean_length", "completions/clipped_ratio", "entropy", "kl", "mean_token_accuracy")


class Recorder(TrainerCallback):
    """All ranks reach the same counts, and so stop together.

    `listeners` see each step after it is written; one that returns a finding stops the run, as `stopped` then says.
    A trainer's own metrics are kept with the step where their names start with `expspec/`.
    """

    def __init__(self, trainer: Any, journal: Journal, expect: Expect, earlier: Sequence[Step] = ()) -> None:
        self.trainer, self.journal, self.earlier = trainer, journal, earlier
        self.watch = EarlyStopping(expect)
        self.listeners: list[Callable[[Step], Finding | None]] = []
        self.stopped: Finding | None = None
        self._tap = tap_of(trainer)
        self._rate = 0.0
        self._logged_by_rewards: set[str] = set()
        if hasattr(trainer, "_log_metric"):
            listen(trainer, "_log_metric", self._on_logged, with_keywords=True)

    def _on_logged(self, _: None, name: str, value: float) -> None:
        self._logged_by_rewards.add(name)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.engine: Engine = engine_of(self.trainer)
        trainable, held = len(self.engine.trainable), len(self.engine.held)
        if not trainable:
            self.journal.report(TRAINS_SOMETHING.fail("Every parameter of the model is frozen."))
        message = f"The optimizer holds {held:,} of the model's {trainable:,} trainable tensors."
        status = "fail" if not held else "warn" if held < trainable else "pass"
        self.journal.report(TRAINS_SOMETHING.finding(status, message))  # type: ignore[arg-type]
        for step in self.earlier:
            if step.step <= state.global_step:
                self.watch.see(step)
        self._movement = Movement(self.engine.weights)
        self._movement.start()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.engine.begin_step()
        self._rate = max(float(group["lr"]) for group in self.trainer.optimizer.param_groups)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        own = (self._tap.take(), self.engine.applied(), self._movement.moved(), self._movement.finite)
        tallies, applied, moved, finite = zip(*gather_object([own]), strict=True)
        step = self._step(state.global_step, tallies, any(applied), any(moved))
        self.journal.write(step)
        verdicts = [self.watch.see(step), *(listener(step) for listener in self.listeners)]
        if not all(finite):
            verdicts.append(FINITE.fail(f"Weights became NaN or infinite at step {step.step}."))
        if stopped := next((verdict for verdict in reversed(verdicts) if verdict), None):
            self.stopped = stopped
            self.journal.write(Stop.of(stopped, step=step.step))
            control.should_training_stop, control.should_evaluate = True, False
            # Finite weights are saved as evidence. Lost ones must not push out the last good checkpoint.
            control.should_save = all(finite)

    def _step(self, number: int, tallies: Sequence[Tally], applied: bool, moved: bool) -> Step:
        signal, norm = sum(tally.signal for tally in tallies), self.engine.grad_norm
        reasons = {
            "the gradient was not finite": norm is not None and not math.isfinite(norm),
            tallies[0].cause or "the batch had no signal": not signal,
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
            tokens=sum(tally.tokens for tally in tallies),
            learning_rate=self._rate,
            grad_norm=norm,
            loss=sum(tally.loss for tally in tallies) / len(tallies),
            cause=cause,
            data=f"{sum(tally.data for tally in tallies) % 2**64:016x}",
            metrics=self._trainer_metrics() | tallies[0].metrics,
        )

    def _trainer_metrics(self) -> dict[str, float]:
        """Means of what the trainer has gathered since it last logged, which a bundle has it do at every step."""
        gathered = getattr(self.trainer, "_metrics", {}).get("train", {})
        return {
            name.removeprefix("expspec/"): float(sum(values) / len(values))
            for name, values in gathered.items()
            if values and (name.startswith(_KEPT_METRICS) or name in self._logged_by_rewards)
        }
