"""Writing a loaded spec back as one YAML file, which loads to the same digest from any folder."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

import yaml

from expspec.spec.base import Section, rebase
from expspec.spec.loader import Contract, stored
from expspec.spec.pins import Function, Source, clone_top, is_url


class _Dumper(yaml.SafeDumper):
    """Quotes all text but plain words, since an unquoted `1e5` in a function's `args` would become a number."""

    def text(self, value: str) -> yaml.ScalarNode:
        is_word = re.fullmatch(r"[A-Za-z_][\w./-]*", value) and value.lower() not in ("true", "false", "none", "null")
        return self.represent_scalar("tag:yaml.org,2002:str", value, style=None if is_word else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.text)


def as_yaml(fields: Mapping[str, Any]) -> str:
    return yaml.dump(dict(fields), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def fields_from(contract: Contract, folder: Path, copies: Mapping[str, str]) -> dict[str, Any]:
    """The fields of a spec in `folder` that describes the same experiment.

    `copies` has, by field, the path from `folder` of a file to use in place of a local prompt or function file.
    """
    fields = stored(contract)["spec"]
    copy_of = {id(contract.pinned[name]): path for name, path in copies.items()}
    code = contract.spec.code
    clone = _clone_to_read_commit_from(contract, folder)

    def moved(path: str) -> str:
        if os.path.isabs(path) or path.startswith("~"):
            return path
        found = contract.local(path)
        return os.path.relpath(found, folder) if os.path.commonpath([found, folder]) != found.anchor else str(found)

    def function_file(function: Function) -> str:
        if code is None or function.sha256 is not None:
            return copy_of.get(id(function)) or moved(function.source_file)
        if is_url(code.git):
            return function.source_file
        return os.path.relpath(contract.local(function.source_file), clone or folder)

    def relocate(section: Section, own: dict[str, Any]) -> None:
        for name, info in type(section).model_fields.items():
            if own.get(name) is None:
                continue
            if name == "function" and isinstance(section, Function):
                own[name] = f"{function_file(section)}:{section.symbol}"
            elif name == "path" and isinstance(section, Source) and id(section) in copy_of:
                own[name] = copy_of[id(section)]
            elif (name == "git" and not is_url(own[name])) or _holds_paths([info.annotation, *info.metadata]):
                own[name] = list(map(moved, own[name])) if isinstance(own[name], list) else moved(own[name])
            else:
                _each_section(getattr(section, name), own[name], relocate)

    relocate(contract.spec, fields)
    if clone:
        fields["code"]["git"] = clone.as_uri()
        if prefix := _digest_prefix(contract, clone):
            fields["code"]["digest_prefix"] = prefix
    if len(fields["data"]["train"]) == 1:
        fields["data"]["train"] = fields["data"]["train"][0]
    return fields


def _clone_to_read_commit_from(contract: Contract, folder: Path) -> Path | None:
    """The local clone that `code` pins, if it should be named by a `file://` URL.

    A URL's files come from the commit, so the spec still runs once the working tree has moved on. But a submodule's
    relative address does not resolve against it, so such a clone keeps its path where that keeps the digest.
    """
    code = contract.spec.code
    if code is None or is_url(code.git):
        return None
    top = clone_top(contract.local(code.git))
    keeps_digest = folder.is_relative_to(top) and not _digest_prefix(contract, top)
    return None if keeps_digest and (top / ".gitmodules").exists() else top


def _digest_prefix(contract: Contract, top: Path) -> str:
    """What the digest has before a function's path in the clone. It is empty for a spec inside the clone."""
    for function in contract.pinned.values():
        if isinstance(function, Function) and function.function and function.sha256 is None:
            inside = os.path.relpath(contract.local(function.source_file), top)
            return contract.context.in_repository(function.source_file).removesuffix(inside).rstrip("/")
    return ""


def _each_section(value: Any, own: Any, visit: Callable[[Section, dict[str, Any]], None]) -> None:
    if isinstance(value, Section):
        visit(value, own)
    elif isinstance(value, tuple):
        for item, inner in zip(value, own, strict=True):
            _each_section(item, inner, visit)
    elif isinstance(value, dict):
        for key in value.keys() & own.keys():
            _each_section(value[key], own[key], visit)


def _holds_paths(annotations: Any) -> bool:
    """Whether a field's type is `LocalPath`, alone, optional or in a list."""
    return any(getattr(part, "func", None) is rebase or _holds_paths(get_args(part)) for part in annotations)
