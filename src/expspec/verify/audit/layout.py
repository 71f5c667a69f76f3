"""Finding the weights and the matching log in a trainer's output folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from expspec.core.errors import ExpspecError
from expspec.core.text import display_path, join_words
from expspec.record.names import MODEL, RECORD
from expspec.verify.logs.tensorboard import event_files
from expspec.weights.folder import ADAPTER_CONFIG, CONFIG, INDEX, holds_weights, is_adapter

if TYPE_CHECKING:
    from expspec.record.reader import Record

# The trainer's own log first, then those of ms-swift and LLaMA-Factory.
LOG_NAMES = ("trainer_state.json", "logging.jsonl", "trainer_log.jsonl")

_EXPORTS = (MODEL, "final", "final_model", "final-model", "final_checkpoint", "final-checkpoint")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


@dataclass(frozen=True)
class Layout:
    """The parts of an audited folder. `step` is set if the weights are a checkpoint."""

    root: Path
    weights: Path | None = None
    log: Path | None = None
    record: "Record | None" = None
    step: int | None = None


def locate(path: Path) -> Layout:
    """Find the weights, log and record for a run folder, model, adapter, checkpoint or log file."""
    if not path.exists():
        raise ExpspecError(f"There is no file or folder {display_path(path)}.", fix="Check the path.")
    if not path.is_dir():
        if not (path.suffix in _WEIGHT_SUFFIXES or path.name in (RECORD, INDEX, CONFIG, ADAPTER_CONFIG)):
            return Layout(path.parent, log=path)
        path = path.parent
    path = path.resolve()
    step = _step_of(path)
    above = path.parents[: 2 if step is not None else int(path.name in _EXPORTS)]
    record = next((_read(folder) for folder in (path, *above) if (folder / RECORD).is_file()), None)
    if record and was_launched(record) and record.path.parent == path:
        export = path / MODEL
        return Layout(path, export if record.finished or holds_weights(export) else None, record=record)
    weights = path if record and record.path.parent != path else _weights_in(path)
    if record:
        return Layout(path, weights, record=record, step=_step_of(weights) if weights else None)
    inside_run = weights is not None and (_step_of(weights) is not None or weights.name in _EXPORTS)
    run = weights.parent if weights and inside_run else path
    places = [weights or path, run]
    if weights is None or _step_of(weights) is None:
        places += reversed(_checkpoints(run))
    log = next((folder / name for folder in places for name in LOG_NAMES if (folder / name).is_file()), None)
    return Layout(path, weights, log or _events_in(run), step=_step_of(weights) if weights else None)


def _events_in(run: Path) -> Path | None:
    """The one TensorBoard event file of a run, or the folder that has all of them."""
    files = event_files(run)
    return Path(os.path.commonpath(files)) if files else None


def find_adapter(path: Path) -> Layout:
    layout = locate(path)
    if layout.weights is None or not is_adapter(layout.weights):
        raise ExpspecError(
            f"{display_path(path)} holds no LoRA adapter.", fix="Name the folder with adapter_config.json."
        )
    return layout


def _read(run_dir: Path) -> "Record | None":
    """Read a record. The import is local because it is slow, and most audited folders have no record."""
    from expspec.record.reader import read_record

    return read_record(run_dir)


def was_launched(record: "Record") -> bool:
    """Whether expspec launched the job, as opposed to a user's script that has `ExpspecCallback`."""
    return any(segment.start.plan is not None for segment in record.segments)


def _weights_in(path: Path) -> Path | None:
    folders = [path, *(path / name for name in _EXPORTS), *reversed(_checkpoints(path))]
    return next((folder for folder in folders if holds_weights(folder)), None)


def _checkpoints(run: Path) -> list[Path]:
    """The checkpoint folders, sorted by step. ms-swift puts them in a subfolder for each run."""
    for pattern in ("checkpoint-*", "*/checkpoint-*"):
        found = [folder for folder in run.glob(pattern) if _step_of(folder) is not None and folder.is_dir()]
        if len(runs := sorted({folder.parent.name for folder in found})) > 1:
            raise ExpspecError(
                f"{display_path(run)} holds several runs: {join_words(runs, 'and')}.", fix="Name one of them."
            )
        if found:
            return sorted(found, key=lambda folder: _step_of(folder) or 0)
    return []


def _step_of(folder: Path) -> int | None:
    found = _CHECKPOINT.fullmatch(folder.name)
    return int(found[1]) if found else None
