"""Changing each experiment field of a run's spec in turn, to see that `diff` and `verify` both notice."""

import re
import typing
from dataclasses import replace

from expspec import api
from expspec.spec.base import Section, choices_in, marker
from expspec.spec.fields import declared
from expspec.spec.pins import Pinned

OWN_PARTS = ("trainer", "callbacks", "tokens", "lora.start_from", "grpo.rewards.model", "grpo.tools")


def fields_below(*sections):
    """The experiment fields at and below these sections of the format."""
    settings = (path for path, (kind, info) in declared().items() if kind == "experiment" and not marker(info, "pin"))
    return {path for path in settings if any(f"{path}.".startswith(f"{section}.") for section in sections)}


def general(path):
    """A field's path without list indices, and without the names of teachers and of an environment's data."""
    path = re.sub(r"^(data\.extra_eval|grpo\.teachers|grpo\.environment\.data|trainer\.functions)\.[^.]+", r"\1", path)
    return re.sub(r"\.\d+(?=\.|$)", "", path)


def assert_every_field_is_noticed(run):
    """Returns the fields that the run covers. Each must also have been observed by the job itself."""
    contract = api.load(run.spec)
    observed = run.record.last("begin")["observed"]
    paths = [path for path, entry in contract.entries.items() if entry.kind == "experiment"]
    assert [path for path in paths if path not in observed] == []
    for path in paths:
        other = replace(contract, spec=_with_method_section(_changed(contract.spec, path.split("."))))
        assert other.digest != contract.digest, path
        changes = {change.field: change.kind for change in api.diff(contract, other).changes}
        assert changes.get(path) == "experiment", path
        report = api.verify(other, run.folder)
        assert path in {finding.field for finding in report.findings if finding.status == "fail"}, path
    return {general(path) for path in paths}


def _with_method_section(spec):
    if getattr(spec, spec.method) is not None:
        return spec
    section, _ = typing.get_args(type(spec).model_fields[spec.method].annotation)
    required = {name: 2 for name, info in section.model_fields.items() if info.is_required()}
    return spec.model_copy(update={spec.method: section.model_construct(**required)})


def _changed(value, parts, annotation=None):
    if isinstance(value, tuple) and value and isinstance(value[0], Section):
        index = int(parts.pop(0)) if parts and parts[0].isdecimal() else 0
        return (*value[:index], _changed(value[index], parts), *value[index + 1 :])
    if not parts:
        return _another(value, annotation)
    if isinstance(value, dict):
        return value | {parts[0]: _changed(value[parts[0]], parts[1:])}
    inner = _changed(getattr(value, parts[0]), parts[1:], type(value).model_fields[parts[0]].annotation)
    return value.model_copy(update={parts[0]: inner})


def _another(value, annotation):
    if isinstance(value, Pinned) and getattr(value, "model", None):  # a reward model
        return value.model_copy(update={"model": _another(value.model, None)})
    if isinstance(value, Pinned):
        key = next((name for name in ("revision", "builtin") if getattr(value, name, None)), "sha256")
        return value.model_copy(update={key: "f" * len(getattr(value, key) or "f" * 64)})
    if isinstance(value, Section):
        return None
    if others := [choice for choice in choices_in(annotation) if choice != value]:
        return others[0]
    if isinstance(value, bool):
        return not value
    if isinstance(value, dict):
        return value | {"other": next(iter(value.values()), 1)}
    if isinstance(value, tuple | list):
        return (*value, value[-1] if value else 2 if "int" in str(annotation) else "other")
    if isinstance(value, str) or (value is None and "str" in str(annotation)):
        return f"{value}-other"
    return (value or 0) + (0.125 if isinstance(value, float) else 1)
