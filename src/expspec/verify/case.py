"""What the checks of a recorded run look at, and the list of checks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from expspec.core.discovery import modules_of
from expspec.core.findings import Finding, Table, WeightTotals
from expspec.core.record import Event, Record, Step
from expspec.plan.plan import Plan
from expspec.spec.loader import Contract
from expspec.spec.model import Spec


@dataclass(frozen=True)
class Case:
    """`contract` is what the run is held to; `launched` is the plan of its last launch. `base` is the user's choice."""

    contract: Contract
    launched: Plan
    record: Record
    base: Path | None = None
    progress: bool = False

    @property
    def spec(self) -> Spec:
        return self.contract.spec

    @property
    def run_dir(self) -> Path:
        return self.record.path.parent

    @cached_property
    def steps(self) -> list[Step]:
        return self.record.steps

    @cached_property
    def begin(self) -> Event | None:
        """What the job recorded as its last stretch of training began."""
        return next(filter(None, (segment.last("begin") for segment in reversed(self.record.segments))), None)


Result = Finding | Table | WeightTotals | dict[str, Any]
Check = Callable[[Case], Iterable[Result]]
_CHECKS: list[tuple[int, Check]] = []


def check(order: int = 50) -> Callable[[Check], Check]:
    """Enlist a check. It yields findings, tables to print, and mappings of keys for the JSON report.

    Findings keep this order, and the first failure is the verdict's headline.
    """

    def enlist(function: Check) -> Check:
        _CHECKS.append((order, function))
        return function

    return enlist


def apply_checks(case: Case) -> list[Result]:
    modules_of("expspec.verify.checks")
    return [result for _, function in sorted(_CHECKS, key=lambda item: item[0]) for result in function(case)]


def recorded(event: Event) -> Finding:
    """A finding that the job wrote into its record."""
    keys = ("rule", "status", "message", "field", "file", "line", "expected", "observed", "fix")
    return Finding(**{key: event["finding"].get(key) for key in keys})
