"""The recorder and early stopping, as a callback for the user's own training script."""

from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.plan.expectations import EarlyStopping
from expspec.record.events import Begin, InputsFound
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
    """

    def __init__(self, trainer: Any, *, patience: int = 20, max_stall: int | None = None) -> None:
        check.require(["recorder", *(["grpo"] if is_grpo(trainer) else [])])
        run_dir = Path(trainer.args.output_dir)
        super().__init__(trainer, RankWriter(run_dir, is_main=False), Expect(patience=patience, max_stall=max_stall))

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
        self.writer.write(Begin(resumed_from=state.global_step, steps=state.max_steps))
        super().on_train_begin(args, state, control)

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
        self.writer.close()
        if self.stopped:
            raise RuleViolation(self.stopped)
