"""Loading a spec: parsing, `extends`, overlays and validation."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from expspec.core.errors import ExpspecError, SpecError
from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path
from expspec.spec import errors, fields
from expspec.spec.base import Section
from expspec.spec.credentials import secret_findings
from expspec.spec.merging import merge
from expspec.spec.model import METHOD_SECTIONS, Spec, with_defaults
from expspec.spec.overrides import apply_flags
from expspec.spec.pins import Context, Pinned, is_url, locate
from expspec.spec.tree import MAX_FILES, WITHIN_LIMITS, Budget, Node, Scalar, parse_tree, read_tree

S = TypeVar("S", bound=Section)

EXTENDS_RESOLVES = Rule(
    "extends-resolves",
    reason="`extends` names one other spec file, and the chain must not have a cycle.",
    fix="Give the path of the parent, relative to this file.",
)


@dataclass(frozen=True)
class Contract:
    """A loaded spec. Its paths are relative to `root`. `tree` is None for one read back from a bundle or run.

    `flags` are the values of `--set` that were applied to it.
    """

    spec: Spec
    root: Path
    context: Context
    path: Path
    tree: Node | None = None
    flags: tuple[str, ...] = ()

    @cached_property
    def entries(self) -> dict[str, fields.Entry]:
        return fields.entries(self.spec, self.context)

    @cached_property
    def pinned(self) -> dict[str, Pinned]:
        return fields.pinned(self.spec)

    @cached_property
    def digest(self) -> str:
        return fields.digest(self.entries)

    def local(self, path: str) -> Path:
        return locate(self.root, path)

    def located(self, findings: Iterable[Finding]) -> list[Finding]:
        """The findings, each with the position of its `field`."""
        return [self._located(finding) for finding in findings]

    def _located(self, finding: Finding) -> Finding:
        if self.tree is None or finding.field is None or finding.file is not None or finding.status == "pass":
            return finding
        return replace(finding, **errors.place_of(self.tree, field_parts(finding.field)).details())


def load(
    path: Path | str, *, target: Path | None = None, overlay: Node | None = None, flags: Sequence[str] = ()
) -> Contract:
    """Load a spec and its parents, and override its fields with `overlay`, the site file `target`, and `flags`.

    Raises ExpspecError if a file cannot be read, and SpecError, with every error, if the spec is malformed.
    """
    path = Path(path)
    root = Path(os.path.realpath(path.parent))
    tree = _inherited(path, root, (), Budget())
    if overlay is not None:
        tree = merge(tree, overlay)
    if target is not None:
        site = _mapping(read_tree(target, _folder(target, root)))
        tree = merge(tree, Node({"target": site.child("target") or site}, tree.place))
    tree = apply_flags(tree, flags, root)
    spec = spec_of(tree)
    return Contract(spec, root, Context.of(spec.code, root), path, tree, tuple(flags))


def with_flags(contract: Contract, flags: Sequence[str]) -> Contract:
    """Apply further values of `--set` to a loaded spec, or to one that was read back from a bundle or run."""
    tree = contract.tree or parse_tree(json.dumps(stored(contract)["spec"], ensure_ascii=False), contract.path)
    tree = apply_flags(tree, flags, contract.root)
    spec = spec_of(tree)
    keeps_code = (spec.code and spec.code.git) == (contract.spec.code and contract.spec.code.git)
    context = contract.context if keeps_code else Context.of(spec.code, contract.root)
    return Contract(spec, contract.root, context, contract.path, tree, (*contract.flags, *flags))


def parse_section(section: type[S], tree: Node) -> S:
    """Validate another kind of file, with the same error messages as a spec."""
    try:
        return section.model_validate(_mapping(tree).plain())
    except ValidationError as error:
        raise SpecError(*_in_order(errors.validation_faults(tree, error, section))) from None


def stored(contract: Contract) -> dict[str, Any]:
    """Serialize a contract for a bundle."""
    spec = contract.spec.model_dump(mode="json", exclude_defaults=True)
    if contract.spec.target.chooses_attention:  # also where it is `sdpa`, the default
        spec["target"]["attention"] = contract.spec.target.attention
    return {"spec": spec, "folder_in_code": contract.context.folder}


def restored(fields: Mapping[str, Any], folder_in_code: str, root: Path, path: Path) -> Contract:
    """Rebuild a contract from the output of `stored`. Raises ValueError on any other input."""
    spec = with_defaults(Spec.model_validate(fields))
    return Contract(spec, root, Context(spec.code is not None, folder_in_code), path)


def _inherited(path: Path, root: Path, children: tuple[Path, ...], budget: Budget) -> Node:
    tree = _mapping(read_tree(path, _folder(path, root), budget))
    link = tree.child("extends")
    if link is None or link.value is None:
        return tree
    here = {"field": "extends", **link.place.details()}
    if not isinstance(link.value, str) or "\0" in link.value:
        raise SpecError(EXTENDS_RESOLVES.fail("`extends` must be one path.", **here))
    parent, chain = locate(path.parent.resolve(), link.value.replace("\\", "/")), (*children, path.resolve())
    if Path(os.path.realpath(parent)) in chain:
        cycle = " → ".join(display_path(file) for file in (*chain, parent))
        raise SpecError(EXTENDS_RESOLVES.fail(f"`extends` has a cycle: {cycle}.", fix="Remove one link.", **here))
    if len(chain) >= MAX_FILES:
        message = f"The chain of `extends` has more than {MAX_FILES} files."
        raise SpecError(WITHIN_LIMITS.fail(message, fix="Merge some of them.", **here))
    try:
        return merge(_inherited(parent, root, chain, budget), tree)
    except SpecError:
        raise
    except ExpspecError as error:
        raise SpecError(EXTENDS_RESOLVES.fail(str(error), **here)) from None


def _folder(path: Path, root: Path) -> str:
    return os.path.relpath(os.path.realpath(path.parent), root)


def _mapping(tree: Node) -> Node:
    if not isinstance(tree.value, dict):
        message = "The file is empty." if tree.value is None else "The file must be a mapping of keys to values."
        raise SpecError(
            errors.VALUE_VALID.fail(message, fix="`expspec init` writes a spec to start from.", **tree.place.details())
        )
    return tree


def spec_of(tree: Node) -> Spec:
    """Validate a merged tree as a spec. Raises SpecError, with every error, if it is malformed."""
    data = {key: value for key, value in tree.plain().items() if not key.startswith("x-")}
    if isinstance(code := data.get("code"), dict) and is_url(str(code.get("git"))):
        _keep_function_paths(data)
    secrets = secret_findings(tree)
    found = list(errors.section_faults(tree, data))
    method = str(data.get("method")).lower()
    if isinstance(data.get("trl"), dict) and method in METHOD_SECTIONS:
        data["trl"], wrong = errors.checked_trl(tree, method, data["trl"])
        found += wrong
    try:
        spec = Spec.model_validate(data)
    except ValidationError as error:
        found += errors.validation_faults(tree, error)
    if found or secrets:
        hidden = {(secret.file, secret.line) for secret in secrets}
        found = [
            replace(finding, snippet=None) if (finding.file, finding.line) in hidden else finding for finding in found
        ]
        raise SpecError(*_in_order([*secrets, *found]))
    return with_defaults(spec)


def _keep_function_paths(value: Any) -> None:
    """With a `code` URL, keep function paths relative to the repository root, not to the spec that wrote them."""
    if isinstance(value, dict):
        if isinstance(value.get("function"), str) and value.get("sha256") is None:
            value["function"] = Scalar(value["function"])
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        _keep_function_paths(item)


def _in_order(found: Iterable[Finding]) -> list[Finding]:
    return sorted(found, key=lambda finding: (finding.file or "", finding.line or 0, finding.column or 0))


def field_parts(field: str) -> list[str]:
    """Split a dotted field into a path through the tree. A single training dataset gets the index 0."""
    parts = field.split(".")
    if parts[:2] == ["data", "train"] and not "".join(parts[2:3]).isdecimal():
        parts.insert(2, "0")
    return parts
