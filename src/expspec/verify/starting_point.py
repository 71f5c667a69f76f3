"""Checking a launched run's weights against what its spec says that training started from."""

from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding
from expspec.sources.fetch import fetch
from expspec.sources.inputs import content_hash
from expspec.spec.pins import AdapterSource
from expspec.verify.context import RunContext
from expspec.verify.weights import WeightEvidence, check_weights
from expspec.verify.weights.adapter import TRAINED
from expspec.verify.weights.evidence import BASE_MATCHES, CHANGED

FIELD = "lora.start_from"


def check_against_start(context: RunContext, folder: Path, base: Path | None) -> WeightEvidence:
    """Check the weights in `folder`. An adapter that training continued from does not count as an update."""
    spec = context.launched.spec
    source = spec.lora.start_from if spec.lora else None
    start = _starting_adapter(context, source) if source else None
    evidence = check_weights(folder, base, start_adapter=start, progress=context.progress)
    if source and start is None:
        lost = CHANGED.unverified(
            f"The adapter that the run started from, {source.location}, is missing or has changed since.",
            fix="Restore it, or give `expspec audit` an unchanged copy as --adapter.",
            field=FIELD,
        )
        kept = [f for f in evidence.findings if f.rule not in (CHANGED.id, TRAINED.id) or f.status == "fail"]
        return WeightEvidence([*kept, lost])
    if spec.tokens:
        return replace(evidence, findings=list(map(_allow_resize, evidence.findings)))
    return evidence


def _starting_adapter(context: RunContext, source: AdapterSource) -> Path | None:
    """A folder with the recorded hash: where the job found the adapter, or where one of the two specs has it now."""
    inputs = context.record.inputs
    places = [Path(inputs.paths[FIELD])] if FIELD in inputs.paths else []
    for contract in (context.contract, context.launched.contract):
        if isinstance(named := contract.pinned.get(FIELD), AdapterSource):
            try:
                places.append(fetch(named, contract.root, offline=True))
            except ExpspecError:
                continue
    present = (place for place in dict.fromkeys(places) if place.is_dir())
    return next((place for place in present if content_hash(source, place, False) == inputs.hashes.get(FIELD)), None)


def _allow_resize(finding: Finding) -> Finding:
    """The spec adds tokens, so larger embeddings are no cause for a warning."""
    if (finding.rule, finding.status) == (BASE_MATCHES.id, "warn") and " was resized " in finding.message:
        return BASE_MATCHES.ok(finding.message, field="tokens")
    return finding
