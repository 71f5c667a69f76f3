"""The recorder and early stopping, as a callback for the user's own training script."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.plan.expectations import EarlyStopping
from expspec.record.events import Begin, EvalLoss, InputsFound
from expspec.record.reader import read_record
from expspec.runtime.compat import check
from expspec.runtime.compat.grpo import is_grpo
from expspec.runtime.compat.trainer import loaded_from
from expspec.runtime.compat.types import Arguments, Control, State
from expspec.runtime.provenance import start_event
from expspec.runtime.recorder import Recorder
from expspec.runtime.writer import RankWriter
from expspec.spec.expect import Expect

STARTING_ADAPTER = ".starting-adapter"


class ExpspecCallback(Recorder):
    """Add it with `trainer.add_callback(ExpspecCallback(trainer))`, to a TRL SFT or GRPO trainer.

    It writes `record.jsonl` into the trainer's `output_dir`, for `expspec audit`. When it stops a dead run,
    `trainer.train()` raises ExpspecError with the cause, so that the script does not exit with 0.

    It prints each health warning once. `fail_on` and `accept` are as under `expect` in a spec.
    """

    def __init__(
        self,
        trainer: Any,
        *,
        patience: int = 20,
        max_stall: int | None = None,
        fail_on: Sequence[str] = (),
        accept: Mapping[str, str] | None = None,
    ) -> None:
        expect = _expect(patience=patience, max_stall=max_stall, fail_on=fail_on, accept=accept)
        check.require(["recorder", *(["grpo"] if is_grpo(trainer) else [])])
        run_dir = Path(trainer.args.output_dir)
        super().__init__(trainer, RankWriter(run_dir, is_main=False), expect)

    def on_train_begin(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        run_dir = self.writer.run_dir
        run_dir.mkdir(parents=True, exist_ok=True)
        self.earlier = record.steps if (record := read_record(run_dir)) else []
        self.early_stopping, self.stopped = EarlyStopping(self.early_stopping.expect), None
        self.writer.close()
        self.writer = RankWriter(run_dir, is_main=state.is_world_process_zero)
        self.writer.write(start_event())
        base = Path(loaded_from(self.trainer.model))
        paths = {"model": base.resolve()} if base.name and base.is_dir() else {}
        paths |= self._starting_adapter(resumed=state.global_step > 0)
        self.writer.write(InputsFound(paths={name: str(path) for name, path in paths.items()}))
        expect = self.early_stopping.expect
        policy = {"expect.fail_on": list(expect.fail_on), "expect.accept": expect.accept}
        self.writer.write(Begin(resumed_from=state.global_step, steps=state.max_steps, observed=policy))
        super().on_train_begin(args, state, control)

    def on_evaluate(
        self, args: Arguments, state: State, control: Control, metrics: Mapping[str, Any], **_: Any
    ) -> None:
        if (loss := metrics.get("eval_loss")) is not None:
            self.writer.write(EvalLoss(step=state.global_step, loss=float(loss)))

    def _starting_adapter(self, resumed: bool) -> dict[str, Path]:
        """Save the starting adapter if it is already trained, since this run's changes are measured against it."""
        folder, model = self.writer.run_dir.resolve() / STARTING_ADAPTER, self.trainer.model
        if resumed:
            return {"adapter": folder} if folder.is_dir() else {}
        if not any("lora_B" in name and bool(weight.any()) for name, weight in model.named_parameters()):
            return {}
        model.save_pretrained(folder, selected_adapters=[model.active_adapter], is_main_process=self.writer.is_main)
        return {"adapter": folder}

    def on_train_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        self.stopped = self.stopped or self.health.finish()
        self.writer.close()
        if self.stopped:
            raise RuleViolation(self.stopped)


def _expect(**arguments: Any) -> Expect:
    try:
        return Expect(**arguments)
    except ValidationError as error:
        problem = error.errors()[0]
        argument = f"`{problem['loc'][0]}`" if problem["loc"] else "its arguments"
        message = f"ExpspecCallback cannot use {argument}: {problem['msg'].removeprefix('Value error, ')}."
        raise ExpspecError(message) from None
