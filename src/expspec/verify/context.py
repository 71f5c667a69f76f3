"""What the checks of a recorded run look at, and the list of checks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from expspec.core.discovery import modules_of
from expspec.core.findings import Finding, Table, WeightTotals
from expspec.features import FEATURES, import_used, used_features
from expspec.plan.plan import Plan
from expspec.record.events import Begin, Step, Stop
from expspec.record.reader import Record
from expspec.spec.loader import Contract
from expspec.spec.model import Spec


@dataclass(frozen=True)
class RunContext:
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
    def stop(self) -> Stop | None:
        """Why the last launch was stopped, if it was."""
        return self.record.segments[-1].last(Stop)

    @cached_property
    def begin(self) -> Begin | None:
        """What the job recorded as its last stretch of training began."""
        return next(filter(None, (segment.last(Begin) for segment in reversed(self.record.segments))), None)


Result = Finding | Table | WeightTotals | dict[str, Any]
Check = Callable[[RunContext], Iterable[Result]]
_CHECKS: list[tuple[int, bool, Check]] = []


def check(order: int = 50, *, reads_weights: bool = False) -> Callable[[Check], Check]:
    """Enlist a check. It yields findings, tables to print, and mappings of keys for the JSON report.

    Findings keep this order, and the first failure is the verdict's headline.
    """

    def enlist(function: Check) -> Check:
        _CHECKS.append((order, reads_weights, function))
        return function

    return enlist


def apply_checks(context: RunContext, *, weights: bool = True) -> list[Result]:
    modules_of("expspec.verify.checks")
    used = used_features(context.launched.spec) | {feature.name for feature in FEATURES if feature.checks_every_run}
    import_used((f"features.{feature.name}.checks" for feature in FEATURES), used)
    ordered = sorted(_CHECKS, key=lambda item: (item[0], item[2].__module__))
    return [result for _, reads, function in ordered if weights or not reads for result in function(context)]
