"""Every check that can be made before launch."""

from expspec.core.findings import Report
from expspec.core.text import pluralize
from expspec.plan.batch import ranks
from expspec.plan.context import ValidationContext, apply_rules
from expspec.sources.inputs import resolve
from expspec.spec.loader import Contract


def validate(
    contract: Contract, *, offline: bool = False, resume: bool = False, configs_only: bool = False
) -> tuple[ValidationContext, Report]:
    inputs = resolve(contract, offline=offline, configs_only=configs_only)
    context = ValidationContext(contract, inputs, is_under_way=resume)
    findings, tables = apply_rules(context)
    errors = sum(finding.status == "fail" for finding in findings)
    name = contract.spec.name
    summary = f"{name} has {pluralize(errors, 'error')}." if errors else f"{name}: {describe(context)}."
    return context, Report(findings, summary, digest=contract.digest, tables=tables, details={"steps": context.steps})


def describe(context: ValidationContext) -> str:
    spec, epochs = context.spec, context.spec.train.epochs
    length = f"{epochs:g} epoch{'s' * (epochs != 1)}" if context.steps is None else pluralize(context.steps, "step")
    devices = pluralize(ranks(spec), "CPU rank" if spec.target.device == "cpu" else spec.target.device)
    method = ("LoRA " if spec.lora else "") + spec.method.upper()
    if context.purpose == "probe":
        return f"sampling from the starting model, on {devices}"
    return f"{method}, {length} of {pluralize(spec.train.batch_size or 0, 'sequence')}, on {devices}"
