"""The plan: what to launch and what to verify. It is stored in a bundle's `plan.json` and in the run record."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from expspec.core.errors import ExpspecError
from expspec.core.stored import parse_stored
from expspec.core.text import display_path
from expspec.core.version import __version__
from expspec.plan.arguments import attention_kernel, lora_arguments, trainer_arguments
from expspec.plan.batch import Batch
from expspec.plan.bundled_files import Carried
from expspec.plan.context import ValidationContext
from expspec.plan.requirements import Requirements, for_bundle
from expspec.record.purpose import Purpose
from expspec.spec.loader import Contract, load, restored, stored
from expspec.spec.model import Spec

FORMAT = 1
PLAN = "plan.json"


@dataclass(frozen=True)
class Plan:
    """A compiled spec. `steps` is None if only the job can count them. `trainer` and `lora` are for TRL and PEFT."""

    contract: Contract
    batch: Batch
    steps: int | None
    trainer: dict[str, Any]
    lora: dict[str, Any] | None
    requirements: Requirements
    carried: Carried
    version: str = __version__
    renders_rows: bool = True
    """False if it was compiled before validation rendered rows. The job then only warns of what those rules find."""
    purpose: Purpose = "run"
    options: dict[str, Any] = field(default_factory=dict)
    """The settings of a smoke test or a probe."""

    @property
    def spec(self) -> Spec:
        return self.contract.spec

    def to_json(self, folder: Path) -> dict[str, Any]:
        """Serialize the plan for `folder`. `root` is the spec's folder, relative to `folder`."""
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
            "requirements": self.requirements.versions,
            "requirements_for_code": self.requirements.for_code,
            "requirement_urls": self.requirements.urls,
            "carried": asdict(self.carried),
            **({"renders_rows": True} if self.renders_rows else {}),
            **({"purpose": self.purpose, "options": self.options} if self.purpose != "run" else {}),
        }


def make_plan(context: ValidationContext, carried: Carried, earlier: Requirements | None = None) -> Plan:
    """Build the plan of a validated spec. `earlier` gives package versions to use instead of the installed ones."""
    spec, batch = context.spec, context.batch
    assert batch is not None, "a batch that does not split fails a rule"
    lora = lora_arguments(spec.lora) if spec.lora else None
    model, arguments = context.inputs.models.get("model"), trainer_arguments(spec, batch)
    arguments["model_init_kwargs"]["attn_implementation"] = attention_kernel(spec, model.config if model else None)
    if context.purpose != "run":  # it must leave no trace in a tracker or on the Hub
        arguments["report_to"] = []
        arguments.pop("log_completions_hub_repo", None)
    parts = (batch, context.steps, arguments, lora, for_bundle(spec, context.inputs, earlier), carried)
    return Plan(context.contract, *parts, purpose=context.purpose, options=context.options)


@dataclass(frozen=True)
class _Stored:
    """`plan.json`. The spec in it is read by the spec's own models."""

    expspec: str
    digest: str
    root: str
    spec: dict[str, Any]
    folder_in_code: str
    batch: Batch
    steps: int | None
    trainer: dict[str, Any]
    lora: dict[str, Any] | None
    requirements: dict[str, str | None]
    carried: Carried
    requirements_for_code: list[str] = field(default_factory=list)
    requirement_urls: dict[str, str] = field(default_factory=dict)
    renders_rows: bool = False
    purpose: Purpose = "run"
    options: dict[str, Any] = field(default_factory=dict)


def plan_from_json(data: Any, path: Path) -> Plan:
    """Parse a stored plan. `path` is the file that it came from."""
    try:
        if not isinstance(data, Mapping) or data.get("format") != FORMAT:
            raise ValueError("it has a format that this expspec does not know")
        stored = parse_stored(_Stored, data)
        root = Path(os.path.normpath(path.parent.resolve() / stored.root))
        contract = restored(stored.spec, stored.folder_in_code, root, path)
        if contract.digest != stored.digest:
            raise ValueError("its spec does not match its digest")
        if any(size is not None and size < 1 for size in asdict(stored.batch).values()) or "\0" in stored.root:
            raise ValueError("its batch or its root is invalid")
        packages = Requirements(stored.requirements, stored.requirements_for_code, stored.requirement_urls)
        parts = (stored.batch, stored.steps, stored.trainer, stored.lora, packages, stored.carried)
        return Plan(contract, *parts, stored.expspec, stored.renders_rows, stored.purpose, stored.options)
    except ValueError as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            place = ".".join(part for part in error.errors()[0]["loc"] if isinstance(part, str))
            cause = f"`{place}` is missing or has a wrong value"
        fix = "Restore the file, compile the spec again, or upgrade expspec."
        raise ExpspecError(f"The plan cannot be read: {cause}.", fix=fix, file=display_path(path)) from None


def read_plan(bundle: Path) -> Plan:
    path = bundle / PLAN
    try:
        return plan_from_json(json.loads(path.read_bytes()), path)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is not valid JSON"
        raise ExpspecError(
            f"The plan cannot be read: {cause}.", fix="Compile the spec again.", file=display_path(path)
        ) from None


def contract_at(path: Path) -> Contract:
    """Load the spec from a spec file, a bundle, or a run's last launch."""
    if not path.is_dir():
        return load(path)
    from expspec.record.reader import read_record

    record = read_record(path)
    if record and record.segments and (plan := record.segments[-1].start.plan):
        return plan_from_json(plan, record.path).contract
    if (path / PLAN).is_file():
        return read_plan(path).contract
    raise ExpspecError(
        f"{display_path(path)} is neither a bundle nor a run that expspec launched.",
        fix="Give a spec file, or such a folder.",
    )
