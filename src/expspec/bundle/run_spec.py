"""The files that say which experiment a run is: its `spec.yaml`, and a label in each checkpoint."""

from pathlib import Path

from expspec.core.jsonio import dumps, write_atomic
from expspec.core.secrets import redact
from expspec.plan.plan import Plan
from expspec.record.names import BUNDLE, RECORD
from expspec.spec.credentials import stored_secrets
from expspec.spec.loader import Contract
from expspec.spec.writing import as_yaml, fields_from

RUN_SPEC = "spec.yaml"
CHECKPOINT_LABEL = "experiment.json"
_HEADER = "# The spec of this run, written by expspec at each launch."


def write_run_spec(plan: Plan, run_dir: Path) -> None:
    """Write a spec that runs from the run folder, with the bundle's code and prompt. The user's own file is kept."""
    path = run_dir / RUN_SPEC
    if plan.purpose != "run":
        return
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_HEADER.encode())):
        return
    copies = {field: f"{BUNDLE}/{file}" for field, file in plan.carried.paths.items()}
    fields = fields_from(plan.contract, run_dir.resolve(), copies)
    if hidden := stored_secrets(plan.spec):  # of a bundle from a release that did not reject them
        fields = redact(fields, hidden)
    write_atomic(path, f"{_HEADER}\n# Digest: {plan.contract.digest}\n{as_yaml(fields)}")


def run_of(contract: Contract) -> Path | None:
    """The run folder whose own spec this is, if it is one."""
    folder = contract.path.parent
    return folder if contract.path.name == RUN_SPEC and (folder / RECORD).is_file() else None


def label_checkpoint(folder: Path, contract: Contract, step: int) -> None:
    """Note the experiment in a checkpoint, so that a copy of it can be traced."""
    label = {"name": contract.spec.name, "digest": contract.digest, "step": step}
    (folder / CHECKPOINT_LABEL).write_text(dumps(label, indent=2) + "\n")
