"""Held-out scores as a run stores them: one JSON file per evaluation, in `RUN_DIR/evaluations/`.

The record lists the job's own files with their hashes. A file added later has the hash of the weights it scored.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from expspec.core.findings import Finding
from expspec.core.hashing import files_below, hash_files, sha256_file, sha256_listing
from expspec.core.jsonio import digest_of, dumps, to_jsonable, write_atomic
from expspec.core.rules import Rule
from expspec.core.secrets import environment_secrets, redact_text
from expspec.core.stored import parse_stored
from expspec.core.text import display_path, pluralize
from expspec.record.events import Begin, Evaluated, Export
from expspec.record.names import MODEL, checkpoint_name
from expspec.record.reader import Record

FORMAT = 1
FOLDER = "evaluations"

SCORES_BOUND = Rule(
    "scores-match-weights",
    reason="A score applies only to the weights that it was measured on, so each file has their hash or is listed in "
    "the record.",
    fix="Score the current weights with `expspec eval`, and delete the stale file.",
)


@dataclass(frozen=True)
class Item:
    """One held-out row's result. A score of None is counted as left out, never as 0."""

    id: str
    score: float | None
    category: str | None = None
    group: str | None = None
    completion: str | None = None
    extra: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    """One pass over the held-out rows.

    `setup` has, by the spec's dotted paths, all that must agree before two scores can be compared: the data, scorer,
    decoding, judge and declared hardware. `device` is what the model was seen to run on. `source` is the training
    `job`, `expspec eval`, or an `outside` program; the last two name the `weights`.
    """

    step: int
    scorer: str
    items: Sequence[Item]
    setup: Mapping[str, Any] = field(default_factory=dict)
    lower_is_better: bool = False
    source: Literal["job", "eval", "outside"] = "job"
    device: str | None = None
    weights: str | None = None

    def to_json(self) -> dict[str, Any]:
        items = [{k: v for k, v in asdict(item).items() if k == "score" or v not in (None, {})} for item in self.items]
        return to_jsonable({"format": FORMAT, **vars(self), "items": items})

    @classmethod
    def from_json(cls, data: Any) -> "Evaluation":
        """Raises ValueError on anything that `to_json` did not write."""
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ValueError("unknown format")
        return parse_stored(cls, data)


def as_score(value: Any) -> float | None:
    """Convert a scorer's output to a number, or to None if it is missing or not finite."""
    number = math.nan if value is None else float(value)
    return number if math.isfinite(number) else None


def write_evaluation(run_dir: Path, evaluation: Evaluation) -> Path:
    """Store an evaluation. One added after the job is named by its content, so it never replaces or repeats another."""
    hidden = environment_secrets()
    items = [replace(i, completion=i.completion and redact_text(i.completion, hidden)) for i in evaluation.items]
    content = replace(evaluation, items=items).to_json()
    suffix = "" if evaluation.source == "job" else f"-{evaluation.source}-{digest_of(content)[:12]}"
    path = run_dir / FOLDER / f"step-{evaluation.step}{suffix}.json"
    path.parent.mkdir(exist_ok=True)
    write_atomic(path, dumps(content) + "\n")
    return path


def read_evaluations(record: Record) -> tuple[list[Evaluation], list[Finding]]:
    """The run's valid evaluations, by step, and a warning for each stale or damaged file."""
    folder = record.path.parent / FOLDER
    listed = {f"step-{event.step}.json": event.sha256 for event in record.events(Evaluated)}
    rows = _externally_scored_rows(record)
    added = sorted(path.name for path in folder.glob("step-*-*.json"))
    evaluations, findings = [], []
    for name in (*listed, *added):
        try:
            evaluation = Evaluation.from_json(json.loads((folder / name).read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            cause = "is missing" if isinstance(error, FileNotFoundError) else "cannot be read"
        else:
            if name in listed:
                is_valid, cause = sha256_file(folder / name) == listed[name], "changed after the job wrote it"
            else:
                is_valid = evaluation.weights is not None and evaluation.weights == weights_at(record, evaluation.step)
                cause = f"scored other weights than the run now has at step {evaluation.step}"
            if is_valid and evaluation.source == "outside" and rows not in (None, len(evaluation.items)):
                is_valid, cause = (
                    False,
                    f"scores {pluralize(len(evaluation.items), 'item')}, where {rows:,} are held out",
                )
            if is_valid:
                evaluations.append(evaluation)
                continue
        findings.append(SCORES_BOUND.warn(f"{name} {cause}, so it is ignored.", file=display_path(folder / name)))
    return sorted(evaluations, key=lambda evaluation: evaluation.step), findings


def _externally_scored_rows(record: Record) -> int | None:
    """The number of held-out rows, where the job left their scoring to another program."""
    begin = record.last(Begin)
    is_outside = begin is not None and begin.observed.get("eval.scorer") == {"builtin": "outside"}
    return record.inputs.rows.get("data.eval") if is_outside else None


def folder_at(record: Record, step: int) -> Path:
    """Where the run saved the weights of a step after 0, if it did."""
    export = record.last(Export)
    return record.path.parent / (MODEL if export and export.step == step else checkpoint_name(step))


def weights_at(record: Record, step: int) -> str | None:
    """The digest of the run's weights at a step. Step 0 has that of the starting model, as the job found it."""
    if step == 0:
        return record.inputs.hashes.get("model")
    return weights_digest(folder_at(record, step))


def weights_digest(folder: Path) -> str | None:
    """The digest of a folder's safetensors files, or None where it has none."""
    names = [name for name in files_below(folder) if name.endswith(".safetensors")] if folder.is_dir() else []
    return sha256_listing(hash_files(folder, names)) if names else None
