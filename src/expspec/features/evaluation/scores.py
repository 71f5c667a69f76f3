"""Held-out scores as a run stores them: one JSON file per evaluation, in `RUN_DIR/evaluations/`.

The record lists the job's own files with their hashes. A file added later has the hash of the weights it scored.
"""

import json
import math
import re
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
from expspec.features.evaluation.settings import DATASET_KEY
from expspec.record.events import Begin, Evaluated, Export
from expspec.record.names import MODEL, checkpoint_name
from expspec.record.reader import Record

FORMAT = 1
FOLDER = "evaluations"
_REWARD_FIELD = re.compile(r"grpo\.(rewards\.\d+|environment)")

SCORES_BOUND = Rule(
    "scores-match-weights",
    reason="A score applies only to the weights that it was measured on, so each file has their hash or is listed in "
    "the record.",
    fix="Score the current weights with `expspec eval`, and delete the stale file.",
)


@dataclass(frozen=True)
class Item:
    """One held-out row's result. A score of None is counted as left out, never as 0.

    Where several answers were sampled, `samples` has the score of each, `completion` is the first, and the other
    figures are means. `rewards` has each reward function's own score, before its weight.
    """

    id: str
    score: float | None
    category: str | None = None
    group: str | None = None
    completion: str | None = None
    extra: Mapping[str, float] = field(default_factory=dict)
    samples: Sequence[float | None] = ()
    rewards: Mapping[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Role:
    """What a score has to do with its run. It follows from the record, and is not stored with the scores."""

    exported: bool = False
    """It is the score of the weights in `model/`."""
    selected: bool = False
    """It chose the exported step from among several."""
    training_reward: bool = False
    """It is what the run was trained to raise."""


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
    role: Role = Role()

    @property
    def dataset(self) -> str | None:
        """The set's name in `data.extra_eval`, or None for the main held-out set."""
        return str(self.setup[DATASET_KEY]) if DATASET_KEY in self.setup else None

    def to_json(self) -> dict[str, Any]:
        empty: tuple[Any, ...] = (None, {}, (), [])
        items = [{k: v for k, v in asdict(item).items() if k == "score" or v not in empty} for item in self.items]
        stored = {name: value for name, value in vars(self).items() if name != "role"}
        return to_jsonable({"format": FORMAT, **stored, "items": items})

    @classmethod
    def from_json(cls, data: Any) -> "Evaluation":
        """Raises ValueError on anything that `to_json` did not write."""
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ValueError("unknown format")
        evaluation = parse_stored(cls, data)
        counts, pass_score = evaluation.setup.get("eval.pass_at", []), evaluation.setup.get("eval.pass_score", 1)
        are_counts = isinstance(counts, list) and all(isinstance(k, int) and k > 0 for k in counts)
        if not are_counts or not isinstance(pass_score, int | float):
            raise ValueError("malformed settings of pass@k")
        return evaluation


def as_score(value: Any) -> float | None:
    """Convert a scorer's output to a number, or to None if it is missing or not finite."""
    number = math.nan if value is None else float(value)
    return number if math.isfinite(number) else None


def write_evaluation(run_dir: Path, evaluation: Evaluation) -> Path:
    """Store an evaluation. One added after the job is named by its content, so it never replaces or repeats another."""
    hidden = environment_secrets()
    items = [replace(i, completion=i.completion and redact_text(i.completion, hidden)) for i in evaluation.items]
    content = replace(evaluation, items=items).to_json()
    name = _job_file(evaluation.step, evaluation.dataset)
    if evaluation.source != "job":
        name = f"step-{evaluation.step}-{evaluation.source}-{digest_of(content)[:12]}.json"
    path = run_dir / FOLDER / name
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, dumps(content) + "\n")
    return path


def _job_file(step: int, dataset: str | None) -> str:
    return f"{dataset}/step-{step}.json" if dataset else f"step-{step}.json"


def read_evaluations(record: Record) -> tuple[list[Evaluation], list[Finding]]:
    """The run's valid evaluations, by step, and a warning for each stale or damaged file."""
    folder = record.path.parent / FOLDER
    listed = {_job_file(event.step, event.dataset): event.sha256 for event in record.events(Evaluated)}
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
    return _with_roles(sorted(evaluations, key=lambda evaluation: evaluation.step), record), findings


def _with_roles(evaluations: Sequence[Evaluation], record: Record) -> list[Evaluation]:
    export, begin = record.last(Export), record.last(Begin)
    observed = begin.observed if begin else {}
    in_job = [own for own in evaluations if own.source == "job" and own.dataset is None and own.step]
    chose = observed.get("eval.export") == "best" and len(in_job) > 1
    described = []
    for evaluation in evaluations:
        exported = export is not None and evaluation.step == export.step
        selected = exported and chose and evaluation.setup == in_job[0].setup
        role = Role(exported, selected, _is_training_reward(evaluation.setup, observed))
        described.append(replace(evaluation, role=role))
    return described


def _is_training_reward(setup: Mapping[str, Any], launched: Mapping[str, Any]) -> bool:
    """Whether the scorer is, or includes, a reward or the environment that the run trained on.

    Functions are compared by name, so that an edit elsewhere in their file does not make one look independent.
    """
    scorer = setup.get("eval.scorer")
    if scorer in ({"builtin": "reward"}, {"builtin": "environment"}):
        scorers = _reward_names(setup)
    else:
        scorers = {str(scorer["name"])} if isinstance(scorer, Mapping) and "name" in scorer else set()
    return not scorers.isdisjoint(_reward_names(launched))


def _reward_names(fields: Mapping[str, Any]) -> set[str]:
    """The names of the rewards and the environment among a spec's fields, except those of weight 0."""
    return {
        str(identity.get("name") or identity.get("builtin") or identity)
        for path, identity in fields.items()
        if _REWARD_FIELD.fullmatch(path) and isinstance(identity, Mapping) and fields.get(f"{path}.weight") != 0
    }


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
