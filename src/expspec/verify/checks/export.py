"""The saved weights against their starting values."""

import json
from collections.abc import Iterator
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.findings import Table
from expspec.core.rules import Rule
from expspec.core.text import shown
from expspec.record.events import Checkpoint, Export
from expspec.record.names import MODEL, UPLOAD, checkpoint_name
from expspec.sources.fetch import fetch
from expspec.sources.inputs import content_hash
from expspec.sources.problems import PIN_HOLDS
from expspec.verify.case import Case, Result, check
from expspec.verify.weights import check_export, judge_weights

UPLOADED = Rule(
    "model-uploaded",
    reason="With `trl.push_to_hub`, the model and its card are uploaded once the run has passed, and never before.",
    fix="Upload it with `expspec push RUN_DIR`.",
)


@check(order=90)
def model_uploaded(case: Case) -> Iterator[Result]:
    """A failed upload takes nothing from the verdict."""
    if not (case.launched.spec.trl.get("push_to_hub") and case.record.finished) or case.begin is None:
        return
    if case.begin.declared is None:  # the trainer of an earlier release uploaded by itself
        return
    try:
        outcome = dict(json.loads((case.run_dir / UPLOAD).read_bytes()))
    except (OSError, ValueError, TypeError):
        outcome = {"error": "No upload has ended."}
    if "url" in outcome:
        yield UPLOADED.ok(f"The model is at {outcome['url']}.")
        yield Table("Uploaded", ("", ""), [("private" if outcome.get("private") else "public", outcome["url"])])
    else:
        yield UPLOADED.warn(f"The model is not on the Hub. {outcome.get('error')}", field="trl.push_to_hub")


@check(order=15, reads_weights=True)
def weights_changed(case: Case) -> Iterator[Result]:
    """A run that the job stopped has no export, so its last checkpoint shows what happened to the weights."""
    export, checkpoint = case.record.last(Export), case.record.last(Checkpoint)
    if export:
        folder = case.run_dir / MODEL
        yield from check_export(folder, export.files, is_whole_list=True)
    elif checkpoint and case.stop:
        folder = case.run_dir / checkpoint_name(checkpoint.step)
    else:
        return
    if not folder.is_dir():
        return
    base, altered = starting_model(case)
    if base is None and altered:
        message = f"{shown(altered)} is no longer the model that the run started from."
        yield PIN_HOLDS.unverified(message, fix="Restore it, or name a true copy with `--base`.", field="model")
    evidence = judge_weights(folder, base, progress=case.progress)
    yield from evidence.findings
    yield from evidence.tables
    yield evidence.details
    if evidence.totals:
        yield evidence.totals


def starting_model(case: Case) -> tuple[Path | None, Path | None]:
    """A folder that still has the hash which the job saw or, failing that, one that should have and has not."""
    inputs = case.record.inputs
    candidates = [case.base] if case.base else _usual_places(case, inputs.paths.get("model"))
    present = [folder for folder in dict.fromkeys(candidates) if folder.is_dir()]
    for folder in present:
        if content_hash(case.launched.spec.model, folder, held_out=False) == inputs.hashes.get("model"):
            return folder, None
    return None, next(iter(present), None)


def _usual_places(case: Case, recorded: str | None) -> list[Path]:
    places = [Path(recorded)] if recorded else []
    for contract in (case.contract, case.launched.contract):
        try:
            places.append(fetch(contract.spec.model, contract.root, offline=True))
        except ExpspecError:
            continue
    return places
