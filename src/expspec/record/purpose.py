"""What a job was launched for. A smoke test and a probe go through a run's launcher, and are not runs."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.text import display_path
from expspec.record.names import LINEAGE, MODEL, RECORD

if TYPE_CHECKING:
    from expspec.record.reader import Record

Purpose = Literal["run", "smoke", "probe"]
NOUNS: dict[str, str] = {"run": "a run", "smoke": "a smoke test", "probe": "a probe"}
_WHY = {"smoke": "It trained a random copy of the model.", "probe": "It trained nothing."}


def purpose_in(plan: Mapping[str, Any] | None) -> Purpose:
    """The purpose in a stored plan. A plan without one, and a script with the callback, is a run."""
    stored = (plan or {}).get("purpose")
    return "smoke" if stored == "smoke" else "probe" if stored == "probe" else "run"


def purpose_of(record: "Record | None") -> Purpose:
    return purpose_in(record.segments[-1].start.plan if record and record.segments else None)


def not_a_run(folder: Path, purpose: str, verb: str) -> ExpspecError:
    message = f"{display_path(folder)} is from {NOUNS[purpose]}, not a run, and cannot be {verb}. {_WHY[purpose]}"
    return ExpspecError(message, fix="Train with `expspec run`, and give the folder that it writes.")


def require_real_run(path: Path, verb: str) -> None:
    """Raise ExpspecError for the folder of a smoke test or a probe, and for a model that came out of one."""
    folder = Path(os.path.realpath(path.parent if os.path.isfile(path) else path))
    is_saved_model = re.fullmatch(rf"{MODEL}|checkpoint-\d+", folder.name)
    for run_dir in (folder, folder.parent) if is_saved_model else (folder,):
        if os.path.isfile(run_dir / RECORD) and (purpose := _first_purpose(run_dir / RECORD)) != "run":
            raise not_a_run(path, purpose, verb)
    if os.path.isfile(folder / LINEAGE):
        from expspec.record.lineage import read_lineage  # `audit` starts without pydantic

        try:
            model = read_lineage(folder)
        except RuleViolation:  # `lineage-intact` reports it
            return
        if model and any(each.purpose for each in (model, *model.ancestors)):
            raise not_a_run(path, "smoke", verb)


def require_same_purpose(record: "Record | None", purpose: Purpose) -> None:
    """Raise ExpspecError if a launch would continue the record of another kind of job."""
    if record and record.segments and (earlier := purpose_of(record)) != purpose:
        message = f"{display_path(record.path.parent)} is from {NOUNS[earlier]}, and this is {NOUNS[purpose]}."
        raise ExpspecError(message, fix="Choose a new run folder.")


def _first_purpose(record: Path) -> Purpose:
    """All launches in a record have one purpose, so its first line is enough."""
    from expspec.record.reader import json_object

    with record.open("rb") as file:
        plan = (json_object(file.readline()) or {}).get("plan")
    return purpose_in(plan if isinstance(plan, dict) else None)
