"""What the HTML report, the model card and the attestation say about a run."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from expspec.core.errors import RuleViolation
from expspec.core.findings import Report, Table, first_problem
from expspec.core.secrets import redact
from expspec.core.text import pluralize
from expspec.features.evaluation.scores import read_evaluations
from expspec.features.evaluation.summaries import Summary, summarise
from expspec.features.serving.results import about_training
from expspec.plan.expectations import main_cause
from expspec.plan.plan import contract_at
from expspec.record.events import Export
from expspec.record.lineage import Model, read_lineage
from expspec.record.reader import Record
from expspec.record.versions import launch_versions
from expspec.report.publishing import without_paths
from expspec.spec.credentials import stored_secrets
from expspec.spec.loader import Contract
from expspec.spec.pins import Code, Function, Pinned, Source, is_url
from expspec.verify.launched import launched_run
from expspec.verify.run import verify

T = TypeVar("T")
_GATES = {
    "failed": "It failed its serving gates.",
    "stale": "The result of its serving gates is stale.",
    "unreadable": "The result of its serving gates cannot be read.",
}


@dataclass(frozen=True)
class Claim:
    """The conclusion that the evidence supports: a headline, and the reasons for it."""

    headline: str
    grounds: str
    updated: bool
    improved: bool


@dataclass(frozen=True)
class RunSummary:
    """A verified run.

    `contract` is the spec that it was verified against, and `launched` the one that it ran. The text of `report` has no
    local paths.
    """

    contract: Contract
    launched: Contract
    record: Record
    report: Report
    folders: list[Path]

    @classmethod
    def of(
        cls, run_dir: Path, spec: Path | None = None, *, base: Path | None = None, progress: bool = False
    ) -> "RunSummary":
        """Verify a run against a spec or, by default, against the one that it was launched with."""
        record, plan = launched_run(run_dir)
        contract = contract_at(spec) if spec else plan.contract
        report = verify(contract, run_dir, base=base, progress=progress)
        inputs = record.inputs.paths.values()
        folders = [run_dir, contract.root, *(Path(path).parent for path in inputs), *([base] if base else [])]
        return cls(contract, plan.contract, record, without_paths(report, folders), folders)

    def portable(self, table: Table) -> Table:
        return self.masked(without_paths(Report([], tables=[table]), self.folders).tables[0])

    def masked(self, value: T) -> T:
        """Mask any credentials that an earlier release stored in the spec."""
        hidden = stored_secrets(self.contract.spec, self.launched.spec)
        return redact(value, hidden) if hidden else value

    @property
    def run_dir(self) -> Path:
        return self.record.path.parent

    @cached_property
    def series(self) -> list[list[Summary]]:
        return self.masked(summarise(read_evaluations(self.record)[0]))

    @cached_property
    def finals(self) -> list[Summary]:
        """The scores of the exported weights, one for each way of scoring."""
        export = self.record.last(Export)
        return [series[-1] for series in self.series if export and series[-1].step == export.step]

    @cached_property
    def lineage(self) -> Model | None:
        with contextlib.suppress(RuleViolation):  # verify has reported it
            return read_lineage(self.run_dir)
        return None

    @property
    def software(self) -> dict[str, str]:
        return launch_versions(self.record.segments[-1].start)

    @property
    def inputs(self) -> list[dict[str, Any]]:
        """Each source and function, with its public name, its pins and its declared metadata."""
        seen = self.record.inputs
        described = []
        for field, pinned in self.launched.pinned.items():
            facts = {key: getattr(pinned, key, None) for key in ("revision", "file", "origin", "licence", "labeller")}
            facts["sha256"] = seen.hashes.get(field) or getattr(pinned, "sha256", None)
            facts["rows"] = seen.rows.get(field)
            described.append({"field": field, "name": _public_name(pinned), **{k: v for k, v in facts.items() if v}})
        return self.masked(described)

    @cached_property
    def claim(self) -> Claim:
        weights, effective = self.report.weights, self.record.updates.effective
        problem = first_problem(about_training(self.report.findings))
        gains = [final.gain.sign for final in self.finals if final.gain]
        updated = bool(effective and weights and weights.changed_elements)
        improved = updated and problem is None and bool(gains) and min(gains) > 0
        grounds = [*self._updates(), *self._scores()]
        if not effective or (weights and not weights.changed_elements):
            headline = "This model was not updated: do not read it as an improvement."
        elif problem:
            outcome = "failed verification" if problem.status == "fail" else "could not be verified"
            headline = f"This run {outcome}, and is not shown to improve on its base."
        elif improved:
            headline = "This model was updated, and improved on held-out data."
        elif gains and max(gains) < 0:
            headline = "This model was updated, and got worse on held-out data."
        else:
            headline = "This model was updated, but is not shown to improve on its base."
        if problem and (effective or not self.record.steps):
            grounds.insert(0, problem.message.splitlines()[0])
        if gates := _GATES.get(self.report.details.get("gates", {}).get("status")):
            grounds.append(gates)
        return Claim(headline, " ".join(grounds), updated, improved)

    def _updates(self) -> Iterator[str]:
        steps, weights, effective = self.record.steps, self.report.weights, self.record.updates.effective
        if effective:
            yield f"{effective:,} of {pluralize(len(steps), 'step')} made an effective update."
        elif steps:
            yield f"Of {pluralize(len(steps), 'step')}, none was effective: {main_cause(step.cause for step in steps)}."
        if weights and not weights.changed_elements:
            yield f"All {pluralize(weights.tensors, 'tensor')} ({weights.elements:,} elements) equal the base."
        elif weights and not effective:
            yield "The weights differ from the base, but no training signal moved them."
        if not self.record.finished:
            yield "The run saved no final model."

    def _scores(self) -> Iterator[str]:
        if not any(final.gain for final in self.finals):
            yield "No held-out scores compare a final model with the base."
        for final in self.finals:
            if final.gain:
                doubt = "" if final.gain.sign else ", which could be noise"
                score = (
                    f"Held-out {final.scorer} is {final.pooled.mean or 0:.3f} on "
                    f"{pluralize(final.pooled.items, 'item')}"
                )
                yield f"{score}; the gain, with its 95% interval, is {final.gain.text(signed=True)}{doubt}."


def _public_name(pinned: Pinned) -> str:
    """A name that is safe to publish: a repository, a URL, or the last part of a local path."""
    if model := getattr(pinned, "model", None):  # a reward model
        return _public_name(model)
    if isinstance(pinned, Function):
        return getattr(pinned, "builtin", None) or f"{Path(pinned.source_file).name}:{pinned.symbol}"
    if isinstance(pinned, Source) and pinned.repo:
        return pinned.repo
    location = pinned.git if isinstance(pinned, Code) else getattr(pinned, "location", "")
    if is_url(location) and not location.startswith("file:"):
        return location
    return Path(location).name.strip(".") or "local"
