"""Extending a run to more steps: when that is refused, and what happens to the shorter run's results."""

from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.text import display_path
from expspec.plan.batch import Batch
from expspec.plan.extension import EXTENSION, first_other_rate
from expspec.plan.steps import count_steps, warmup_steps
from expspec.record.events import Begin, Checkpoint, Export
from expspec.record.names import MODEL, UPLOAD
from expspec.record.reader import Record
from expspec.spec.model import Spec

# The final model, and the files that describe only that model.
_OF_THE_FINAL_MODEL = (MODEL, UPLOAD, "gates", "attestation.intoto.json", "SHA256SUMS")


def planned_steps(record: Record, spec: Spec, batch: Batch) -> int:
    """The steps that a spec takes on the data that this run counted. 0 if that is not known."""
    begin = record.last(Begin)
    return count_steps(spec, batch, begin.sequences if begin else None) or 0


def obstacle(record: Record, spec: Spec, shorter: int, longer: int, checkpoint: int) -> Finding | None:
    """Why a run cannot go on from `checkpoint` (0 if it has none) to `longer` steps, if there is a reason."""
    export, field = record.last(Export), "train.epochs" if spec.train.steps is None else "train.steps"
    ways_out = "Leave out `--resume` to train the longer run from its start, in a new folder."
    if export:
        start = "lora.start_from.path" if spec.lora else "model.path"
        model = display_path(record.path.parent / MODEL)
        ways_out += f" Or start a new run from these weights, with `--set {start}={model}`."
    done = record.steps[-1].step if export and record.steps else 0
    if export and done < shorter and spec.eval and spec.eval.early_stopping:
        message = f"The run cannot be extended: early stopping ended it at step {done:,}, and would do so again."
        fix = "Start a new run with a higher `eval.early_stopping.patience`."
        return EXTENSION.fail(message, fix=fix, field=field)
    begin = record.last(Begin)
    every = begin.interval("eval.every") if begin else None
    if spec.eval and spec.eval.selects and shorter in (done, checkpoint) and (not every or shorter % every):
        message = (
            f"The run cannot be extended: its score at step {shorter:,} counted for early stopping or the best "
            "checkpoint, and the longer run would not evaluate that step."
        )
        fix = f"{ways_out} A run that may be extended needs steps that are a multiple of `eval.every`."
        return EXTENSION.fail(message, fix=fix, field=field)
    # A checkpoint's optimizer state already has the learning rate of the next step.
    if step := first_other_rate(spec, shorter, longer, max(checkpoint + 1, done)):
        if warmup_steps(spec, shorter) != warmup_steps(spec, longer):
            cause, remedy = "`train.warmup_ratio` makes the warm-up depend", "`warmup_steps`, and `schedule: constant`"
        else:
            cause, remedy = f"the {spec.train.schedule} schedule depends", "`schedule: constant`"
        message = (
            f"The run cannot be extended from {shorter:,} to {longer:,} steps: {cause} on the number of steps, so the "
            f"longer run has another learning rate from step {step:,}."
        )
        return EXTENSION.fail(message, fix=f"{ways_out} A run that may be extended needs {remedy}.", field=field)
    if not checkpoint:
        cause, remedy = "it saved no checkpoint", "`train.save_every`"
        if any(not event.temporary for event in record.events(Checkpoint)):
            cause = "none of its checkpoints is left intact" + (" at the end of a rollout" if spec.grpo else "")
            remedy = "its last checkpoint" + (", and steps that fill whole rollouts" if spec.grpo else "")
        message = f"The run cannot be extended: {cause}, so the optimizer's state is lost."
        return EXTENSION.fail(message, fix=f"{ways_out} A run that may be extended needs {remedy}.", field=field)
    return None


def set_results_aside(record: Record) -> Path | None:
    """Move a finished run's model into `finished-N/`, since the extension will write another. Returns that folder."""
    if not record.finished or not record.steps:
        return None
    run_dir = record.path.parent
    folder = run_dir / f"finished-{record.steps[-1].step}"
    folder.mkdir(exist_ok=True)
    for name in _OF_THE_FINAL_MODEL:
        if (run_dir / name).exists():
            (run_dir / name).rename(folder / name)
    return folder
