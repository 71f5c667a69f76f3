"""Watching the live weights: frozen ones must stay as they are, trainable ones move, and a resume restores them."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.core.findings import Finding
from expspec.plan.carried_over import RESUME_EXACT
from expspec.record.events import Step, WeightState
from expspec.record.names import checkpoint_name
from expspec.runtime.checksums import checksum, combined
from expspec.runtime.compat.types import Arguments, Control, State, Trainer
from expspec.runtime.engine import Engine, engine_of
from expspec.runtime.job import Feature, Job
from expspec.verify.health.policy import judged
from expspec.verify.weights.movement import frozen_drift
from expspec.weights.classes import class_of

EARLY_CHECK = 4
"""Frozen weights are also checked so many steps into a launch, by when an adapter has been through a rollout."""

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_LORA_PAIRS = ("lora_A", "lora_B", "lora_embedding_")  # `adapter-modules-trained` checks their product


class WeightWatch(Feature[Trainer]):
    def attach(self, trainer: Trainer) -> None:
        """Put the callback first, so that a checkpoint is recorded only after what it must restore."""
        trainer.callback_handler.callbacks.insert(0, _Watch(self.job, trainer))


class _Watch(TrainerCallback):
    """Records a `WeightState` with each checkpoint and at the end. Every rank makes the same collective calls."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job, self.trainer = job, trainer
        self.saved_step: int | None = None
        self.drift: Finding | None = None
        job.recorder.listeners.append(self._on_step)

    def on_train_begin(self, args: Arguments, state: State, control: Control, **live: Any) -> None:
        self.engine: Engine = engine_of(self.trainer)
        self.scheduler, self.first_step = live.get("lr_scheduler"), state.global_step
        parameters = self.engine.parameters()
        self.frozen = {name: self._frozen_sum(p) for name, p in parameters.items() if not p.requires_grad}
        self.unmoved: dict[str, dict[str, int]] = {}
        self.dtypes: dict[str, str] = {}
        saved = next(
            (s for s in reversed(self.job.record.events(WeightState)) if 0 < s.step == state.global_step), None
        )
        # After a checkpoint without that list, it is not known which classes moved before it.
        self.knows_unmoved = not state.global_step or (saved is not None and saved.unmoved is not None)
        for name, parameter in parameters.items() if self.knows_unmoved else ():
            kind = class_of(name)
            is_watched = parameter.requires_grad and not any(part in name for part in _LORA_PAIRS)
            if is_watched and (saved is None or kind in (saved.unmoved or ())):
                master = self.engine.master(parameter)
                self.unmoved.setdefault(kind, {})[name] = checksum(master)
                self.dtypes[kind] = _DTYPES.get(master.dtype, "fp32")
        if saved:
            self.saved_step = saved.step
            self.job.writer.report(_resumed(saved, self._state(state.global_step)))
        elif state.global_step:
            self.job.writer.report(_not_checked(state.global_step, "its record has no checksums"))

    def on_save(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        self.saved_step = state.global_step
        self._write(self._state(state.global_step))

    def on_train_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        if self.saved_step != state.global_step:
            self._write(self._state(state.global_step, restorable=False))

    def _on_step(self, step: Step) -> Finding | None:
        """The failure that stops the run, once frozen weights have drifted and `expect.fail_on` names that."""
        if self.frozen and step.step == self.first_step + EARLY_CHECK:
            state = self._state(step.step, restorable=False)
            if state.drifted:
                self._write(state)
        return self.drift if self.drift and self.drift.status == "fail" else None

    def _write(self, state: WeightState) -> None:
        self.job.writer.write(state)
        if self.drift is None and (drift := frozen_drift(state)):
            self.drift = judged(drift, self.job.spec.expect.health_policy)
            if self.drift.status == "warn":
                self.job.writer.say(f"warning  {drift.rule}: {drift.message} {drift.fix}")

    def _state(self, step: int, *, restorable: bool = True) -> WeightState:
        """The state over all ranks. With `restorable`, it includes what a resume from this step must load."""
        parameters = self.engine.parameters()
        still_frozen = [name for name in self.frozen if name in parameters and not parameters[name].requires_grad]
        sums = {name: (self.frozen[name], self._frozen_sum(parameters[name])) for name in still_frozen}
        unchecked = [name for name, pair in sums.items() if None in pair]
        drifted = [name for name, (old, new) in sums.items() if old != new and None not in (old, new)]
        moved = [kind for kind, tensors in self.unmoved.items() if self._any_moved(tensors, parameters)]
        ranks = gather_object([(drifted, moved, self._trained_state() if restorable else {})])
        drifted = list(dict.fromkeys(name for names, _, _ in ranks for name in names))
        for kind in {kind for _, kinds, _ in ranks for kind in kinds}:
            del self.unmoved[kind]
        own = [values for _, _, values in ranks][: None if self.engine.is_sharded else 1]
        restored: dict[str, Any] = {}
        if restorable:
            restored = {key: f"{combined(enumerate(v[key] for v in own)):016x}" for key in ("trainable", "optimizer")}
            restored["optimizer_step"] = max(values["step"] for values in own)
            restored["scheduler_step"] = self._scheduler_step()
            restored["layout"] = f"{self.engine.name} on {len(own)} ranks" if self.engine.is_sharded else "unsharded"
        return WeightState(
            step=step,
            frozen=len(sums) - len(unchecked),
            unchecked=len(unchecked),
            drifted=len(drifted),
            first_drifted=drifted[0].removeprefix("base_model.model.") if drifted else None,
            unmoved={kind: self.dtypes[kind] for kind in self.unmoved} if self.knows_unmoved else None,
            **restored,
        )

    def _any_moved(self, tensors: dict[str, int], parameters: dict[str, torch.Tensor]) -> bool:
        """It does not stop at the first that moved, because DeepSpeed gathers each tensor from all ranks."""
        moved = [
            name not in parameters or checksum(self.engine.master(parameters[name])) != old
            for name, old in tensors.items()
        ]
        return any(moved)

    def _frozen_sum(self, parameter: Any) -> int | None:
        """The checksum of this rank's part, with its quantisation scales. None if the values are not at hand."""
        shard, packing = self.engine.shard(parameter), getattr(parameter, "quant_state", None)
        # On some CPUs bitsandbytes rearranges its weights for inference, without changing what they stand for.
        if shard is None or shard.is_meta or getattr(packing, "packing_format_for_cpu", False):
            return None
        scales = [packing.absmax] if packing else []
        return combined(enumerate(map(checksum, [shard, *scales])))

    def _trained_state(self) -> dict[str, int]:
        optimizer = self.engine.optimizer
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        states = [optimizer.state.get(parameter, {}) for parameter in held]
        return {
            "trainable": combined(enumerate(map(checksum, self.engine.weights()))),
            "optimizer": combined(self._moments(states)),
            "step": max((int(state.get("step", 0)) for state in states), default=0),
        }

    def _moments(self, states: list[dict[str, Any]]) -> Iterator[tuple[object, int]]:
        for index, state in enumerate(states):
            for key, value in state.items():
                if torch.is_tensor(value) and key != "step" and (shard := self.engine.shard(value)) is not None:
                    yield (index, key), checksum(shard)

    def _scheduler_step(self) -> int | None:
        step = self.scheduler.state_dict().get("last_epoch") if self.scheduler else None
        return step if type(step) is int and step >= 0 else None


def _resumed(saved: WeightState, live: WeightState) -> Finding:
    """Compare what was loaded with what the record says was saved."""
    name = checkpoint_name(saved.step)
    if saved.layout != live.layout:
        return _not_checked(saved.step, f"it was saved {saved.layout or 'without checksums'}, and is now {live.layout}")
    if saved.trainable != live.trainable:
        return RESUME_EXACT.fail(f"The weights that were loaded from {name} are not those that were saved.")
    counters = {"optimizer": (saved.optimizer_step, live.optimizer_step)}
    counters["learning rate scheduler"] = (saved.scheduler_step, live.scheduler_step)
    for part, (expected, observed) in counters.items():
        if expected != observed:
            message = f"The {part} was saved in {name} at step {expected}, and is at step {observed} after loading it."
            return RESUME_EXACT.fail(message, expected=expected, observed=observed)
    if saved.optimizer != live.optimizer:
        return RESUME_EXACT.warn(
            f"The optimizer's moments differ from those that were saved in {name}, so the run will not be the same as "
            "one that was never interrupted.",
            fix="If the checkpoint is intact, torch has cast them to the dtype of the weights: use mixed precision.",
        )
    return RESUME_EXACT.ok(f"The weights, the optimizer and the scheduler are as they were saved in {name}.")


def _not_checked(step: int, why: str) -> Finding:
    return RESUME_EXACT.ok(f"What was loaded from {checkpoint_name(step)} was not checked: {why}.")
