"""The input of the checks on a recorded run, and their registry."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from expspec.core.discovery import modules_of
from expspec.core.findings import Finding, Table, WeightTotals
from expspec.features import FEATURES, FeaturePackage, import_used, used_features
from expspec.plan.plan import Plan
from expspec.record.events import Begin, Step, Stop
from expspec.record.reader import Record
from expspec.record.series import Series
from expspec.spec.loader import Contract
from expspec.spec.model import Spec
from expspec.verify.health.policy import judged, repeated
from expspec.verify.steps.from_record import recorded_series


@dataclass(frozen=True)
class RunContext:
    """What a check of a run can read.

    `contract` is the spec to check against, `launched` is the plan of the last launch, and `base` is `--base`.
    """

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
    def series(self) -> Series:
        return replace(recorded_series(self.record), max_grad_norm=self.launched.spec.train.max_grad_norm)

    @cached_property
    def stop(self) -> Stop | None:
        """Why the last launch was stopped, if it was."""
        return self.record.segments[-1].last(Stop)

    @cached_property
    def begin(self) -> Begin | None:
        """The `begin` event of the last launch that reached training."""
        return next(filter(None, (segment.last(Begin) for segment in reversed(self.record.since_extension))), None)


Result = Finding | Table | WeightTotals | dict[str, Any]
CheckFunction = Callable[[RunContext], Iterable[Result]]


@dataclass(frozen=True)
class Check:
    """A registered check. `feature` is the package that it belongs to, if any."""

    function: CheckFunction
    order: int
    reads_weights: bool
    feature: FeaturePackage | None

    @property
    def about_training(self) -> bool:
        return self.feature is None or self.feature.about_training


_CHECKS: list[Check] = []


def check(order: int = 50, *, reads_weights: bool = False) -> Callable[[CheckFunction], CheckFunction]:
    """Register a check of a run. It yields findings, tables to print, and mappings to add to the JSON report.

    Checks run by `order`, and the first failure becomes the report's summary.
    """

    def register(function: CheckFunction) -> CheckFunction:
        owners = (
            feature for feature in FEATURES if function.__module__.startswith(f"expspec.features.{feature.name}.")
        )
        _CHECKS.append(Check(function, order, reads_weights, next(owners, None)))
        return function

    return register


def run_checks(context: RunContext, *, weights: bool = True) -> list[tuple[Check, Result]]:
    """Run the general checks and those of the run's features. Each result comes with the check that gave it."""
    modules_of("expspec.verify.checks")
    used = used_features(context.launched.spec) | {feature.name for feature in FEATURES if feature.checks_every_run}
    import_used((f"features.{feature.name}.checks" for feature in FEATURES if feature.has_checks), used)
    checks = [c for c in _CHECKS if (c.feature is None or c.feature.name in used) and (weights or not c.reads_weights)]
    checks.sort(key=lambda c: (c.order, c.function.__module__))
    results = [(c, result) for c in checks for result in c.function(context)]
    dropped = set(map(id, repeated([result for _, result in results if isinstance(result, Finding)])))
    policy = context.spec.expect.health_policy
    return [(c, judged(r, policy) if isinstance(r, Finding) else r) for c, r in results if id(r) not in dropped]
