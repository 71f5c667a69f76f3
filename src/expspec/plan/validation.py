"""Every check that can be made before launch."""

from expspec.core.findings import Report
from expspec.core.text import count
from expspec.plan.batch import ranks
from expspec.plan.draft import Draft, apply_rules
from expspec.sources.inputs import resolve
from expspec.spec.loader import Contract


def validate(contract: Contract, *, offline: bool = False) -> tuple[Draft, Report]:
    draft = Draft(contract, resolve(contract, offline=offline))
    findings, tables = apply_rules(draft)
    errors = sum(finding.status == "fail" for finding in findings)
    name = contract.spec.name
    summary = f"{name} has {count(errors, 'error')}." if errors else f"{name}: {describe(draft)}."
    return draft, Report(findings, summary, digest=contract.digest, tables=tables, details={"steps": draft.steps})


def describe(draft: Draft) -> str:
    spec, epochs = draft.spec, draft.spec.train.epochs
    length = f"{epochs:g} epoch{'s' * (epochs != 1)}" if draft.steps is None else count(draft.steps, "step")
    devices = count(ranks(spec), "CPU rank" if spec.target.device == "cpu" else spec.target.device)
    method = ("LoRA " if spec.lora else "") + spec.method.upper()
    return f"{method}, {length} of {count(spec.train.batch_size or 0, 'sequence')}, on {devices}"
