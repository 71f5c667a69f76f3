"""The plan: what to launch and what must be observed. A bundle stores it as `plan.json`, and a record repeats it."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.record import read_record
from expspec.core.text import shown
from expspec.core.version import __version__
from expspec.plan.arguments import lora_arguments, trainer_arguments
from expspec.plan.batch import Batch
from expspec.plan.carried import Carried
from expspec.plan.draft import Draft
from expspec.plan.stack import requirements
from expspec.spec.loader import Contract, load, restored, stored
from expspec.spec.model import Spec

FORMAT = 1
PLAN = "plan.json"


@dataclass(frozen=True)
class Plan:
    """`steps` is None where only the job can count them. `trainer` and `lora` are keywords for TRL and PEFT."""

    contract: Contract
    batch: Batch
    steps: int | None
    trainer: dict[str, Any]
    lora: dict[str, Any] | None
    requirements: dict[str, str | None]
    carried: Carried
    version: str = __version__

    @property
    def spec(self) -> Spec:
        return self.contract.spec

    def to_json(self, folder: Path) -> dict[str, Any]:
        """The plan as stored in `folder`, from which `root` leads to the spec's own folder."""
        return {
            "format": FORMAT,
            "expspec": self.version,
            "digest": self.contract.digest,
            "root": os.path.relpath(self.contract.root, folder.resolve()),
            **stored(self.contract),
            "batch": asdict(self.batch),
            "steps": self.steps,
            "trainer": self.trainer,
            "lora": self.lora,
            "requirements": self.requirements,
            "carried": asdict(self.carried),
        }


def make_plan(draft: Draft, carried: Carried) -> Plan:
    """The plan of a draft that has passed the rules."""
    spec, batch = draft.spec, draft.batch
    assert batch is not None, "a batch that does not split fails a rule"
    lora = lora_arguments(spec.lora) if spec.lora else None
    return Plan(draft.contract, batch, draft.steps, trainer_arguments(spec, batch), lora, requirements(spec), carried)


def plan_from_json(data: Any, path: Path) -> Plan:
    """A stored plan; `path` is the file that held it."""
    try:
        if not isinstance(data, Mapping) or data["format"] != FORMAT:
            raise ValueError("it has a format that this expspec does not know")
        root = Path(os.path.normpath(path.parent.resolve() / data["root"]))
        contract = restored(data, root, path)
        if contract.digest != data["digest"]:
            raise ValueError("its spec does not have its digest")
        stored_parts = (data["steps"], data["trainer"], data["lora"], data["requirements"])
        return Plan(contract, Batch(**data["batch"]), *stored_parts, Carried(**data["carried"]), data["expspec"])
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).splitlines()[0]
        fix = "Restore the file, compile the spec again, or upgrade expspec."
        raise ExpspecError(f"The plan cannot be read: {cause}.", fix=fix, file=shown(path)) from None


def read_plan(bundle: Path) -> Plan:
    path = bundle / PLAN
    try:
        return plan_from_json(json.loads(path.read_bytes()), path)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is not valid JSON"
        raise ExpspecError(
            f"The plan cannot be read: {cause}.", fix="Compile the spec again.", file=shown(path)
        ) from None


def contract_at(path: Path) -> Contract:
    """The contract of a spec file, a bundle, or a run, which is that of its last launch."""
    if not path.is_dir():
        return load(path)
    record = read_record(path)
    if record and record.segments and (plan := record.segments[-1].start.get("plan")):
        return plan_from_json(plan, record.path).contract
    if (path / PLAN).is_file():
        return read_plan(path).contract
    raise ExpspecError(
        f"{shown(path)} is neither a bundle nor a run that expspec launched.", fix="Give a spec file, or such a folder."
    )
