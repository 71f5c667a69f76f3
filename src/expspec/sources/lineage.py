"""Building a run's lineage from the lineage files in its models' folders and from the spec's declarations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.hashing import hash_files
from expspec.core.text import display_path
from expspec.record.lineage import LINEAGE_INTACT, Data, Model, Parent, read_lineage, weights_described
from expspec.record.names import LINEAGE, MODEL, RECORD
from expspec.sources.datasets import is_held_out
from expspec.sources.inputs import Inputs
from expspec.spec.data import DataSource
from expspec.spec.lineage import Declared
from expspec.spec.loader import Contract
from expspec.spec.pins import ModelSource

_RELATIONS: dict[str, Literal["base", "adapter"]] = {"model": "base", "lora.start_from": "adapter"}


@dataclass
class Trace:
    """The lineage of the run that a spec describes.

    `parents` and `data` have its direct sources by field. `unread` are the models whose folders could not be read.
    """

    run: Model
    parents: dict[str, Parent]
    data: dict[str, Data]
    unread: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def trace(contract: Contract, inputs: Inputs) -> Trace:
    spec, parents, unread, findings = contract.spec, {}, [], list[Finding]()
    for name, source in model_sources(contract).items():
        recorded = None
        try:
            if name in inputs.paths:
                recorded = on_record(inputs.paths[name], weights=name in inputs.hashes)
            else:
                unread.append(name)
        except RuleViolation as violation:
            findings += [replace(finding, field=name) for finding in violation.findings]
            unread.append(name)
        found: dict[str, Any] = {"repo": source.repo, "revision": source.revision}
        found["sha256"] = source.sha256 or inputs.hashes.get(name)
        model = replace(recorded or Model(_name(source), "outside"), **found)
        parents[name] = Parent(_RELATIONS.get(name, "teacher"), _declared(model, source.lineage))
    data = data_of(contract, inputs.hashes)
    method = f"lora {spec.method}" if spec.lora else spec.method
    run = Model(spec.name, "run", spec.role, method, digest=contract.digest, data=tuple(data.values()))
    return Trace(replace(run, parents=tuple(parents.values())), parents, data, unread, findings)


def model_sources(contract: Contract) -> dict[str, ModelSource]:
    """The starting model, the starting adapter and the teachers, by field."""
    spec = contract.spec
    sources = {"model": spec.model}
    if spec.lora and spec.lora.start_from:
        sources["lora.start_from"] = spec.lora.start_from
    teachers = spec.grpo.teachers if spec.grpo else {}
    return sources | {f"grpo.teachers.{name}": source for name, source in teachers.items()}


def data_of(contract: Contract, hashes: Mapping[str, str]) -> dict[str, Data]:
    """All training data, by field. Held-out data is not part of a lineage."""
    return {
        name: Data(
            _name(source),
            source.revision,
            source.file,
            source.sha256 or hashes.get(name),
            source.origin,
            source.licence,
            source.labeller,
        )
        for name, source in contract.pinned.items()
        if isinstance(source, DataSource) and not (is_held_out(name) or name.startswith("eval."))
    }


def on_record(folder: Path, *, weights: bool = True) -> Model | None:
    """The recorded lineage of the model in a folder. With `weights`, also check that it matches the weights.

    For a checkpoint, or an exported model without a lineage file, the enclosing run's lineage is used.
    """
    folder = folder.resolve()
    if not (folder / LINEAGE).is_file():
        in_run = re.fullmatch(rf"{MODEL}|checkpoint-\d+", folder.name) and (folder.parent / RECORD).is_file()
        return read_lineage(folder.parent) if in_run else None
    model = read_lineage(folder)
    if weights and weights_described(folder) != weight_hashes(folder):
        message = f"The weights in {display_path(folder)} are not those that its {LINEAGE} describes."
        raise RuleViolation(LINEAGE_INTACT.fail(message))
    return model


def weight_hashes(folder: Path) -> dict[str, str]:
    return hash_files(folder, sorted(file.name for file in folder.glob("[!.]*.safetensors")))


def _declared(model: Model, declared: Declared | None) -> Model:
    """Add the spec's declared lineage to the recorded one. A declaration never removes anything."""
    if declared is None:
        return model
    ancestors = [Parent("declared", Model(item.name, "outside", item.role)) for item in declared.ancestors]
    data = [Data(**item.model_dump()) for item in declared.data or ()]
    return replace(
        model,
        role=model.role or declared.role,
        parents=(*model.parents, *ancestors),
        data=(*model.data, *data),
        ancestors_declared=True,
        data_declared=declared.data is not None,
    )


def _name(source: ModelSource | DataSource) -> str:
    """A source's name without its parent folders, which are machine-specific and would be published with the model."""
    return source.repo or Path(source.file or source.location).name or source.location
