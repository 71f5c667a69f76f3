"""What the rules look at, and the list of rules."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from expspec.core.discovery import modules_of
from expspec.core.findings import Finding, Table
from expspec.plan import sizing
from expspec.plan.batch import Batch
from expspec.plan.steps import count_steps, training_rows
from expspec.sources.inputs import Inputs
from expspec.spec.loader import Contract
from expspec.spec.model import Spec


@dataclass(frozen=True)
class Draft:
    """A contract with all that could be learnt of its inputs. Each derived value is None where it cannot be known.

    `compiled_batch` is a bundle's, which the job's start must judge instead of choosing anew.
    """

    contract: Contract
    inputs: Inputs
    compiled_batch: Batch | None = None

    @property
    def spec(self) -> Spec:
        return self.contract.spec

    @cached_property
    def batch(self) -> Batch | None:
        return self.compiled_batch or sizing.choose_batch(self.spec, self.inputs)

    @cached_property
    def rows(self) -> int | None:
        return training_rows(self.spec, self.inputs)

    @cached_property
    def steps(self) -> int | None:
        """The step count. For SFT by epochs it holds if tokenizing drops no row, and packing leaves it open."""
        if self.batch is None:
            return self.spec.train.steps
        return count_steps(self.spec, self.batch, None if self.spec.sft and self.spec.sft.packing else self.rows)


Check = Callable[[Draft], Iterable[Finding | Table]]
_CHECKS: list[Check] = []


def check(function: Check) -> Check:
    """Enlist a rule. It yields findings, and may yield a table for `validate` and `compile` to print."""
    _CHECKS.append(function)
    return function


def apply_rules(draft: Draft) -> tuple[list[Finding], list[Table]]:
    """The findings on the inputs and of every rule, each with its place in the spec."""
    modules_of("expspec.plan.rules")
    results = [result for rule in sorted(_CHECKS, key=lambda rule: rule.__module__) for result in rule(draft)]
    findings = [*draft.inputs.findings, *(result for result in results if isinstance(result, Finding))]
    return draft.contract.located(findings), [result for result in results if isinstance(result, Table)]
