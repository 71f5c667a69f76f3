"""The saved weights against their starting values."""

from collections.abc import Iterator
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.record import MODEL
from expspec.core.text import shown
from expspec.sources.fetch import fetch
from expspec.sources.inputs import content_hash
from expspec.sources.problems import PIN_HOLDS
from expspec.verify.case import Case, Result, check
from expspec.verify.weights import check_export, judge_weights


@check(order=15)
def weights_changed(case: Case) -> Iterator[Result]:
    """A run that the job stopped has no export, so its last checkpoint shows what happened to the weights."""
    export, checkpoint = case.record.last("export"), case.record.last("checkpoint")
    if export:
        folder = case.run_dir / MODEL
        yield from check_export(folder, export["files"])
    elif checkpoint and case.record.segments[-1].last("stop"):
        folder = case.run_dir / f"checkpoint-{checkpoint['step']}"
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
    inputs = case.record.last("inputs") or {}
    candidates = [case.base] if case.base else _usual_places(case, inputs.get("paths", {}).get("model"))
    present = [folder for folder in dict.fromkeys(candidates) if folder.is_dir()]
    for folder in present:
        if content_hash(case.launched.spec.model, folder, held_out=False) == inputs.get("hashes", {}).get("model"):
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
