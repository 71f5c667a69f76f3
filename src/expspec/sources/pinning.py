"""`expspec pin`: choosing the pins to set, and writing them into a spec's files."""

from collections.abc import Sequence
from dataclasses import replace

from expspec.core.errors import ExpspecError, SpecError
from expspec.core.findings import Report
from expspec.core.text import join_words
from expspec.sources.changed_files import once_per_file
from expspec.sources.pin_report import pin_report, written
from expspec.sources.pinner import Pinner, compute_pins
from expspec.spec.editing import inherits_pins, node_of, set_pins
from expspec.spec.loader import Contract, field_parts, load, with_flags
from expspec.spec.overrides import as_flags, is_chosen_by_flag
from expspec.spec.pins import Function, Pinned, is_url


def pin(contract: Contract, *, update: bool = False, only: Sequence[str] = ()) -> Report:
    """Fill in missing pins; with `update`, also refresh existing ones. A pin that fails does not stop the others.

    With `only`, refresh the pins at and below those fields, and leave the others alone.
    """
    require_known(only, [contract])
    names = selected(contract, only)
    report = pin_fields(contract, names, update=update or bool(only))
    functions = [function for name in names if isinstance(function := contract.pinned[name], Function)]
    if only and "code" not in names and any(map(Pinner(contract, False).by_commit, functions)):
        return replace(report, summary=f"{report.summary} A function without `sha256` moves with `--only code`.")
    return report


def pin_fields(contract: Contract, names: Sequence[str], *, update: bool) -> Report:
    """Pin these sources and functions in the spec's files. Those that `--set` chose have no file to write to."""
    names = [name for name in names if name not in _chosen_by_flags(contract)]
    pinner = compute_pins(contract, names, update)
    files = set_pins(contract.tree, pinner.pins) if contract.tree else []
    if files and update and contract.tree and inherits_pins(contract.tree, contract.pinned):
        # A source that took a pin from another through a merge key may need one of its own now.
        reloaded = load(contract.path, flags=contract.flags)
        again = compute_pins(reloaded, [name for name in names if name in reloaded.pinned], update)
        files += set_pins(reloaded.tree or contract.tree, again.pins)
        pinner.pins = {name: pinner.pins.get(name, {}) | again.pins.get(name, {}) for name in pinner.pins | again.pins}
    problems = contract.located(once_per_file(pinner.findings, contract))
    return pin_report([*problems, *written(contract, pinner.pins)], files, forced=update)


def selected(contract: Contract, fields: Sequence[str]) -> list[str]:
    """The sources and functions at and below these fields; all of them if no field is given."""
    wanted = [field_parts(field) if field != "data.train" else ["data", "train"] for field in fields] or [[]]
    return [name for name in contract.pinned if any(field_parts(name)[: len(parts)] == parts for parts in wanted)]


def require_known(fields: Sequence[str], contracts: Sequence[Contract]) -> None:
    """Raise ExpspecError for a field with no pin at or below it in any of these specs."""
    for name in fields:
        if not any(selected(contract, [name]) for contract in contracts):
            known = dict.fromkeys(f"`{pinned}`" for contract in contracts for pinned in contract.pinned)
            fix = f"Name {join_words(known, most=20)}, or a section that contains one."
            raise ExpspecError(f"There is no source or function at or below `{name}`.", fix=fix)


def changed_local_code(contract: Contract) -> list[str]:
    """The fields that `run --repin` refreshes: the functions, and a local `code` pin that no longer holds."""
    names = [name for name, pinned in contract.pinned.items() if isinstance(pinned, Function)]
    if contract.spec.code and not is_url(contract.spec.code.git):
        checked = compute_pins(contract, ["code"], update=False)
        names += ["code"] if checked.findings or checked.pins else []
    return names


def with_flag_pins(contract: Contract, *, offline: bool = False) -> Contract:
    """Pin, for this command only, the sources that `--set` chose. Raises SpecError if one cannot be pinned."""
    names = [name for name in _chosen_by_flags(contract) if not offline or _is_local(contract.pinned[name])]
    pinner = compute_pins(contract, names, update=False)
    if failures := [finding for finding in pinner.findings if finding.status == "fail"]:
        raise SpecError(*contract.located(once_per_file(failures, contract)))
    pins = {f"{name}.{key}": value for name, values in pinner.pins.items() for key, value in values.items()}
    return replace(with_flags(contract, as_flags(pins)), flags=contract.flags) if pins else contract


def _chosen_by_flags(contract: Contract) -> list[str]:
    tree = contract.tree if contract.flags else None
    return [name for name in contract.pinned if tree and is_chosen_by_flag(node_of(tree, name))]


def _is_local(pinned: Pinned) -> bool:
    return not getattr(pinned, "repo", None) and not is_url(getattr(pinned, "git", None) or "")
