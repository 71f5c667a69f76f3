"""Checks of the exported model: whether its weights changed, and whether it was uploaded."""

import json
from collections.abc import Iterator
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.findings import Table
from expspec.core.rules import Rule
from expspec.core.text import display_path
from expspec.record.events import Checkpoint, Export
from expspec.record.names import MODEL, UPLOAD, checkpoint_name
from expspec.sources.content import content_hash
from expspec.sources.fetch import fetch
from expspec.sources.rules import PIN_HOLDS
from expspec.verify.context import Result, RunContext, check
from expspec.verify.starting_point import StartingPoint
from expspec.verify.weights import check_export, check_weights

UPLOADED = Rule(
    "model-uploaded",
    reason="With `trl.push_to_hub`, the model and its card are uploaded once the run has passed, and never before.",
    fix="Upload it with `expspec push RUN_DIR`.",
)


@check(order=90)
def model_uploaded(context: RunContext) -> Iterator[Result]:
    """Report the upload to the Hub. A failed upload only warns."""
    if not (context.launched.spec.trl.get("push_to_hub") and context.record.finished) or context.begin is None:
        return
    if context.begin.declared is None:  # in earlier expspec releases the trainer did the upload
        return
    try:
        outcome = json.loads((context.run_dir / UPLOAD).read_bytes())
    except (OSError, ValueError):
        outcome = None
    if not isinstance(outcome, dict):
        outcome = {"error": "No upload has finished."}
    if "url" in outcome:
        yield UPLOADED.ok(f"The model is at {outcome['url']}.")
        yield Table("Uploaded", ("", ""), [("private" if outcome.get("private") else "public", outcome["url"])])
    else:
        yield UPLOADED.warn(f"The model is not on the Hub. {outcome.get('error')}", field="trl.push_to_hub")


@check(order=15, reads_weights=True)
def weights_changed(context: RunContext) -> Iterator[Result]:
    """Compare the export with the starting model. For a run that was stopped early, use its last checkpoint."""
    export, checkpoint = context.record.last(Export), context.record.last(Checkpoint)
    if export:
        folder = context.run_dir / MODEL
        yield from check_export(folder, export.files, is_whole_list=True)
    elif checkpoint and context.stop:
        folder = context.run_dir / checkpoint_name(checkpoint.step)
    else:
        return
    if not folder.is_dir():
        return
    base, altered = starting_model(context)
    if base is None and altered:
        message = f"{display_path(altered)} is no longer the model that the run started from."
        yield PIN_HOLDS.unverified(message, fix="Restore it, or pass an unchanged copy as `--base`.", field="model")
    start = StartingPoint.of(context)
    evidence = start.applied_to(check_weights(folder, base, start_adapter=start.adapter, progress=context.progress))
    yield from evidence.findings
    yield from evidence.tables
    yield evidence.details
    if evidence.totals:
        yield evidence.totals


def starting_model(context: RunContext) -> tuple[Path | None, Path | None]:
    """Find the model that the run started from.

    Returns (folder, None) if a folder has the recorded hash, (None, folder) if one exists but was changed, and (None,
    None) if there is none.
    """
    inputs = context.record.inputs
    candidates = [context.base] if context.base else _usual_places(context, inputs.paths.get("model"))
    present = [folder for folder in dict.fromkeys(candidates) if folder.is_dir()]
    for folder in present:
        if content_hash(context.launched.spec.model, folder, held_out=False) == inputs.hashes.get("model"):
            return folder, None
    return None, next(iter(present), None)


def _usual_places(context: RunContext, recorded: str | None) -> list[Path]:
    places = [Path(recorded)] if recorded else []
    for contract in (context.contract, context.launched.contract):
        try:
            places.append(fetch(contract.spec.model, contract.root, offline=True))
        except ExpspecError:
            continue
    return places
