"""What the HTML report, the model card and the attestation say about a run."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from expspec.core.errors import RuleViolation
from expspec.core.findings import Report, Table
from expspec.core.secrets import redact
from expspec.features.evaluation.scores import read_evaluations
from expspec.features.evaluation.summaries import Summary, finals, summarise
from expspec.plan.plan import contract_at
from expspec.record.lineage import Model, read_lineage
from expspec.record.reader import Record
from expspec.record.versions import launch_versions
from expspec.report.claim import Claim, claim_of
from expspec.report.publishing import without_paths
from expspec.spec.credentials import stored_secrets
from expspec.spec.loader import Contract
from expspec.spec.pins import Code, Function, Pinned, Source, is_url
from expspec.verify.launched import launched_run
from expspec.verify.run import verify

T = TypeVar("T")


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
        return finals(self.series)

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
        return claim_of(self.record, self.report, self.finals)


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
