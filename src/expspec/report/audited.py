"""What the HTML report says about a run that expspec did not launch, or about a bare log."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Report
from expspec.core.secrets import redact
from expspec.plan.plan import contract_at
from expspec.record.reader import Record
from expspec.record.samples import RolloutSample
from expspec.record.series import Series
from expspec.report.completions import own_samples, trl_samples
from expspec.report.publishing import without_paths
from expspec.verify.audit import audit
from expspec.verify.audit.layout import Layout, locate
from expspec.verify.run import verify
from expspec.verify.steps.from_log import read_log
from expspec.verify.steps.from_record import recorded_series


@dataclass(frozen=True)
class AuditedRun:
    """Anything that `audit` reads. `series` is None without a readable log. `report` has no local paths."""

    name: str
    report: Report
    series: Series | None
    record: Record | None
    samples: list[RolloutSample]

    @classmethod
    def of(cls, path: Path, spec: Path | None = None, *, base: Path | None = None) -> "AuditedRun":
        """Audit a path, and only its log if it has no weights. With `spec`, verify the folder against it."""
        layout = locate(path)
        if base and layout.weights is None:
            raise ExpspecError("There are no weights to compare with `--base`.", fix="Name the model's folder.")
        if spec:
            report = verify(contract_at(spec), path, base=base, progress=True)
        else:
            report = audit(path, base, log_only=layout.weights is None, progress=True)
        series, samples = _series(layout), []
        if series and layout.record:
            samples = own_samples(series.path.parent, series)
        if series and not samples:  # the log may be in a checkpoint of the output folder
            samples = trl_samples(series.path.parent, series) or trl_samples(series.path.parent.parent, series)
        report = without_paths(redact(report), [layout.root, *([base] if base else [])])
        return cls(path.resolve().name, report, series, layout.record, samples)


def _series(layout: Layout) -> Series | None:
    if layout.record:
        return recorded_series(layout.record, layout.step)
    with contextlib.suppress(RuleViolation):  # the audit has reported it
        return read_log(layout.log, layout.step) if layout.log else None
    return None
