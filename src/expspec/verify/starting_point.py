"""What a launched run's spec says about the weights that it started from, beyond the base model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding
from expspec.verify.weights.adapter import TRAINED
from expspec.verify.weights.evidence import BASE_MATCHES, CHANGED, WeightEvidence

if TYPE_CHECKING:  # slow to import, and `audit` needs them only for a run that expspec launched
    from expspec.record.reader import Record
    from expspec.verify.context import RunContext

FIELD = "lora.start_from"


@dataclass(frozen=True)
class StartingPoint:
    """`adapter` is the adapter that training continued from, and `lost` names one that is no longer to be found."""

    adapter: Path | None = None
    lost: str | None = None
    adds_tokens: bool = False

    @classmethod
    def of(cls, context: "RunContext") -> "StartingPoint":
        spec = context.launched.spec
        source = spec.lora.start_from if spec.lora else None
        adapter = _find_adapter(context) if source else None
        return cls(adapter, source.location if source and not adapter else None, spec.tokens is not None)

    @classmethod
    def for_audit(cls, record: "Record | None", adapter: Path | None) -> "StartingPoint":
        """The starting point of any run. `adapter` is one that the user named, or that ExpspecCallback saved."""
        if record is None or not record.has_plan:
            return cls(adapter)
        from expspec.verify.launched import own_context

        try:
            point = cls.of(own_context(record))
        except ExpspecError:  # the audit of the record reports it
            return cls(adapter)
        return replace(point, adapter=adapter, lost=None) if adapter else point

    def applied_to(self, evidence: WeightEvidence) -> WeightEvidence:
        """The result of comparing the weights with the base and with `adapter`, corrected for what the spec says."""
        findings = list(map(_allow_resize, evidence.findings)) if self.adds_tokens else evidence.findings
        if self.lost is None:
            return replace(evidence, findings=findings)
        unknown = CHANGED.unverified(
            f"The adapter that the run started from, {self.lost}, is missing or has changed since.",
            fix="Restore it, or give `expspec audit` an unchanged copy as --adapter.",
            field=FIELD,
        )
        kept = [f for f in findings if f.rule not in (CHANGED.id, TRAINED.id) or f.status == "fail"]
        return WeightEvidence([*kept, unknown])


def _find_adapter(context: "RunContext") -> Path | None:
    """A folder with the recorded hash: where the job found the adapter, or where one of the two specs has it now."""
    from expspec.sources.fetch import fetch
    from expspec.sources.inputs import content_hash
    from expspec.spec.pins import AdapterSource

    inputs, source = context.record.inputs, context.launched.contract.pinned[FIELD]
    assert isinstance(source, AdapterSource)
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
    if (finding.rule, finding.status) == (BASE_MATCHES.id, "warn") and " was resized " in finding.message:
        return BASE_MATCHES.ok(finding.message, field="tokens")
    return finding
