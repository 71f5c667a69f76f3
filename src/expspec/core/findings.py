"""The result of a check (`Finding`) and of a command (`Report`)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from dataclasses import field as dataclass_field
from typing import Any, Literal

from expspec.core.jsonio import to_jsonable

Status = Literal["pass", "warn", "fail", "unverified", "deferred"]
Verdict = Literal["pass", "fail", "unverified"]

EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "unverified": 3}


@dataclass(frozen=True)
class Finding:
    """The result of applying one rule. `field` is a dotted path into the spec, such as `grpo.rewards.0.weight`."""

    rule: str
    status: Status
    message: str
    field: str | None = None
    file: str | None = None
    line: int | None = None
    column: int | None = None
    expected: Any = None
    observed: Any = None
    fix: str | None = None
    snippet: str | None = None
    width: int = 1
    steps: tuple[int, int] | None = None
    """The first and the last training step that the finding is about."""
    reward: str | None = None
    """The reward function that it is about."""
    accepted: str | None = None
    """The reason that `expect.accept` gives. The finding was a warning, and now passes."""

    def to_json(self) -> dict[str, Any]:
        keys = ("rule", "status", "message", "field", "file", "line", "column", "expected", "observed", "fix")
        optional = (key for key in ("steps", "reward", "accepted") if getattr(self, key) is not None)
        return {key: to_jsonable(getattr(self, key)) for key in (*keys, *optional)}


@dataclass(frozen=True)
class Updates:
    """Step counts: training steps, applied optimizer updates, and updates with a learning signal. None if unknown."""

    steps: int
    applied: int | None
    effective: int | None


@dataclass(frozen=True)
class WeightTotals:
    """How much the saved weights differ from the starting weights."""

    tensors: int
    elements: int
    changed_tensors: int
    changed_elements: int
    max_abs: float
    l2: float
    nonfinite: int


@dataclass(frozen=True)
class Table:
    """A table for terminal output. Anything that a program needs must also be in `Report.details`."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Report:
    """The result of a command. `summary` is the sentence after the verdict; `details` holds further JSON keys."""

    findings: Sequence[Finding]
    summary: str = ""
    updates: Updates | None = None
    weights: WeightTotals | None = None
    digest: str | None = None
    tables: Sequence[Table] = ()
    details: Mapping[str, Any] = dataclass_field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def to_json(self) -> dict[str, Any]:
        result: dict[str, Any] = {
            "verdict": self.verdict,
            "summary": self.summary,
            "findings": [finding.to_json() for finding in self.findings],
        }
        if self.digest is not None:
            result["digest"] = self.digest
        if self.updates is not None:
            result["updates"] = asdict(self.updates)
        if self.weights is not None:
            result["weights"] = asdict(self.weights)
        return to_jsonable({**result, **self.details})


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    statuses = {finding.status for finding in findings}
    if "fail" in statuses:
        return "fail"
    return "unverified" if "unverified" in statuses else "pass"


def first_problem(findings: Sequence[Finding]) -> Finding | None:
    """The finding that explains a verdict other than a pass."""
    return next((f for status in ("fail", "unverified") for f in findings if f.status == status), None)
