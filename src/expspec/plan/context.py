"""The input of the validation rules, and the order in which they run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from expspec.core.findings import Finding, Table
from expspec.features import import_used, used_features
from expspec.plan import sizing
from expspec.plan.batch import Batch
from expspec.plan.methods import Method, method_of
from expspec.plan.steps import count_steps, steps_per_epoch, training_rows
from expspec.sources.changed_files import once_per_file
from expspec.sources.inputs import Inputs
from expspec.spec.loader import Contract
from expspec.spec.model import Spec

if TYPE_CHECKING:
    from expspec.record.purpose import Purpose


@dataclass(frozen=True)
class ValidationContext:
    """A spec with its resolved inputs. Each derived value is None if it cannot be determined.

    `compiled_batch` is the split that a bundle was compiled with. The job checks that one instead of choosing again.
    `is_under_way` is true for a resumed run, and for a bundle from before rows were rendered.
    `purpose` and `options` go into the plan.
    """

    contract: Contract
    inputs: Inputs
    compiled_batch: Batch | None = None
    is_under_way: bool = False
    purpose: "Purpose" = "run"
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def spec(self) -> Spec:
        return self.contract.spec

    @cached_property
    def method(self) -> Method:
        return method_of(self.spec)

    @cached_property
    def batch(self) -> Batch | None:
        return self.compiled_batch or sizing.choose_batch(self.spec, self.inputs)

    @cached_property
    def rows(self) -> int | None:
        return training_rows(self.spec, self.inputs)

    @cached_property
    def steps(self) -> int | None:
        """The step count. For SFT by epochs, it assumes that tokenization drops no row, and is None with packing."""
        if self.batch is None:
            return self.spec.train.steps
        return count_steps(self.spec, self.batch, None if self.method.packs_rows else self.rows)

    def steps_in(self, interval: int | str | None) -> int | None:
        """The steps in an interval such as `train.save_every`. None for an `epoch` that cannot be counted yet."""
        if not isinstance(interval, str):
            return interval
        if self.batch is None or self.rows is None or self.method.packs_rows:
            return None
        return steps_per_epoch(self.spec, self.batch, self.rows)


Check = Callable[[ValidationContext], Iterable[Finding | Table]]
_CHECKS: dict[str, list[Check]] = {}

RULE_MODULES = (
    "plan.rules.arithmetic",
    "plan.rules.data_files",
    "features.distillation.conflicts",
    "features.dapo.rules",
    "plan.rules.sequence_parallel",
    "plan.rules.engine",
    "plan.rules.offload",
    "plan.rules.optimizer_size",
    "features.agents.rules",
    "features.agents.tool_rules",
    "features.evaluation.rules",
    "plan.rules.formats",
    "plan.rules.rows",
    "plan.rules.templates",
    "plan.rules.tokens",
    "plan.rules.head_rows",
    "plan.rules.hardware",
    "plan.rules.gpu_software",
    "plan.rules.launch",
    "plan.rules.slurm",
    "plan.rules.kubernetes",
    "plan.rules.skypilot",
    "plan.rules.install",
    "features.lineage.rules",
    "plan.rules.lora_targets",
    "features.starting_adapter.rules",
    "features.added_tokens.rules",
    "plan.rules.memory",
    "plan.rules.model_support",
    "plan.rules.requirements",
    "plan.rules.linear_attention",
    "plan.rules.rewards",
    "features.own_code.rules",
    "features.mixture.rules",
    "features.task_sampling.rules",
    "features.serving.rules",
    "plan.rules.settings",
    "features.distillation.rules",
    "plan.rules.updates",
    "features.vision.rules",
    "plan.rules.vllm",
    "plan.rules.vllm_sampling",
    "plan.rules.vllm_model",
)
"""Every module with `@check` functions, in the order in which their findings are reported."""


def check(function: Check) -> Check:
    """Register a validation check. It yields findings, and may yield a table for `validate` and `compile` to print."""
    _CHECKS.setdefault(function.__module__, []).append(function)
    return function


def apply_rules(context: ValidationContext, only: Iterable[str] = RULE_MODULES) -> tuple[list[Finding], list[Table]]:
    """Run every check. Returns the findings, including those on the inputs, with their positions, and the tables."""
    images = any(facts.columns["image"] or facts.columns["images"] for facts in context.inputs.data.values())
    modules = import_used(only, used_features(context.spec, images=images))
    results = [result for module in modules for rule in _CHECKS[module.__name__] for result in rule(context)]
    of_inputs = once_per_file(context.inputs.findings, context.contract)
    findings = [*of_inputs, *(result for result in results if isinstance(result, Finding))]
    return context.contract.located(findings), [result for result in results if isinstance(result, Table)]
