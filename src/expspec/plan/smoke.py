"""What the plan of a smoke test knows of the job that it stands for."""

from dataclasses import asdict, replace
from typing import Any

from expspec.core.rules import Rule
from expspec.plan.batch import Batch
from expspec.plan.plan import Plan
from expspec.spec.loader import Contract, restored, stored

STEPS = 2
HELD_OUT_ROWS = 4
COPIES = "copies"
"""The folder, in that of a smoke test, with the random copy of each model."""

MODEL_SHRINKS = Rule(
    "model-can-be-shrunk",
    reason="A smoke test builds a narrow random model from the config. Some architectures tie their sizes together in "
    "ways that it does not know.",
    fix="This says nothing against the job. Try it with a small model of the family: `--set model.repo=OWNER/NAME`.",
)
EXPORT_MERGES = Rule(
    "export-merges",
    reason="A smoke test merges the adapter that it exported, as `expspec merge` would after the real run.",
    fix="Change `lora.targets`, or plan to serve the adapter unmerged.",
)


def options_for(contract: Contract, batch: Batch, *, on_target: bool) -> dict[str, Any]:
    """`Plan.options` of a smoke test of this spec."""
    return {"on_target": on_target, "real": stored(contract), "batch": asdict(batch)}


def is_on_target(plan: Plan) -> bool:
    return bool(plan.options.get("on_target"))


def real_job(plan: Plan) -> Plan:
    """The plan with the user's own spec and batch, to which the rules apply. Any other plan is returned as it is."""
    if plan.purpose != "smoke":
        return plan
    real, own = plan.options["real"], plan.contract
    contract = restored(real["spec"], real["folder_in_code"], own.root, own.path)
    return replace(plan, contract=contract, batch=Batch(**plan.options["batch"]))
