"""Reporting a malformed spec, with a position and a fix for each error."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.secrets import redact_text
from expspec.core.text import closest
from expspec.spec import trl_keys
from expspec.spec.base import Section
from expspec.spec.fields import declared
from expspec.spec.model import METHOD_SECTIONS, Spec
from expspec.spec.suggestions import field_for, other_methods, suggestion
from expspec.spec.tree import MAX_FAULTS, Node, Place

KEY_KNOWN = Rule(
    "key-known",
    reason="An unknown key would be silently ignored.",
    fix="Correct or remove the key. `expspec schema` lists every field.",
)
FIELD_PRESENT = Rule("field-present", reason="The field has no safe default.", fix="Add it.")
VALUE_VALID = Rule(
    "value-valid",
    reason="Each field has one type and range. TRL accepts many wrong values and fails, or does nothing, much later.",
    fix="Change the value.",
)
TRL_KEY_FREE = Rule(
    "trl-key-not-shadowing",
    reason="A `trl:` key must not silently override a value that a typed field or the launcher sets.",
    fix="Use the typed field.",
)

_EXPECTED = {
    "int_parsing": "must be a whole number",
    "int_type": "must be a whole number",
    "int_from_float": "must be a whole number",
    "float_parsing": "must be a number",
    "float_type": "must be a number",
    "finite_number": "must be a finite number",
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "string_type": "must be text",
    "model_type": "must be a mapping of keys to values",
    "dict_type": "must be a mapping of keys to values",
    "too_short": "must not be empty",
    "string_too_short": "must not be empty",
    "greater_than": "must be above {gt:g}",
    "greater_than_equal": "must be at least {ge:g}",
    "less_than": "must be below {lt:g}",
    "less_than_equal": "must be at most {le:g}",
    "literal_error": "must be {expected}",
    "value_error": "{error}",
}


def place_of(root: Node, path: Sequence[str | int], *, key: bool = False) -> Place:
    """The source position of a field or, if it is absent, of the nearest enclosing section."""
    node = root
    for part in path:
        child = node.child(part)
        if child is None:
            return node.key or node.place
        node = child
    one_line = node.value is not None and node.place.line == node.place.end_line
    return node.place if one_line and not key else node.key or node.place


def at(root: Node, path: Sequence[str | int], *, key: bool = False) -> dict[str, Any]:
    field = ".".join(map(str, path))
    if _has_single_dataset(root):
        field = re.sub(r"^data\.train\.0", "data.train", field)
    return {"field": redact_text(field)[:200] or None, **place_of(root, path, key=key).details()}


def validation_faults(root: Node, error: ValidationError, top: type[Section] = Spec) -> Iterator[Finding]:
    """Convert pydantic's errors to findings. A misspelled key is not also reported as missing."""
    problems = error.errors(include_url=False)[:MAX_FAULTS]
    unknown = [_unknown_key(root, p["loc"], top) for p in problems if p["type"] == "extra_forbidden"]
    yield from unknown
    for problem in problems:
        path, kind = problem["loc"], problem["type"]
        if kind == "missing" and not any(f.expected == _without_indices(path) for f in unknown):
            info = declared(top).get(_without_indices(path))
            fix = f"Add it: {_lower(info[1].description or '')}" if info else "Add it."
            yield FIELD_PRESENT.fail(f"`{at(root, path)['field']}` is required.", fix=fix, **at(root, path))
        elif kind == "too_short" and problem["input"]:
            continue
        elif kind not in ("missing", "extra_forbidden"):
            yield _bad_value(root, problem, top)


def section_faults(root: Node, data: dict[str, Any]) -> Iterator[Finding]:
    """Check that the spec has its method's section and no other's, and exactly one of `steps` and `epochs`."""
    method = str(data.get("method")).lower()
    for other in other_methods(method):
        if data.get(other) is not None:
            message = f"The method is {method}, so the `{other}` section would do nothing."
            yield KEY_KNOWN.fail(message, fix="Remove the section, or change `method`.", **at(root, [other], key=True))
    if method in METHOD_SECTIONS and data.get(method) is None and (needs := METHOD_SECTIONS[method].needs):
        message, details = f"{method.upper()} needs a `{method}` section.", at(root, ["method"]) | {"field": method}
        yield FIELD_PRESENT.fail(message, fix=f"Add it, with {needs}.", **details)
    if isinstance(train := data.get("train"), dict):
        lengths = [key for key in ("steps", "epochs") if str(train.get(key)).lower() != "none"]
        if len(lengths) == 2:
            message = "Both `steps` and `epochs` are set."
            yield VALUE_VALID.fail(message, fix="Keep one.", **at(root, ["train", "epochs"]))
        unknown = [key for key in train if f"train.{key}" not in declared()][:MAX_FAULTS]
        misspelt = any(closest(key, ["steps", "epochs", "num_train_epochs"]) for key in unknown)
        if not lengths and not misspelt:
            fix = "Add `steps` or `epochs`."
            yield FIELD_PRESENT.fail("`train` does not say how long to train.", fix=fix, **at(root, ["train", "steps"]))


def _pinned_trl(root: Node) -> str:
    version = (stack := root.child("stack")) and stack.child("trl")
    return str(version.plain()) if version else ""


def checked_trl(root: Node, method: str, values: dict[str, Any]) -> tuple[dict[str, Any], list[Finding]]:
    """Convert the values of the `trl:` section to their types. Also returns the errors."""
    known = trl_keys.table()[method]
    result: dict[str, Any] = {}
    faults: list[Finding] = []
    for key, value in values.items():
        if len(faults) >= MAX_FAULTS:
            break
        here = at(root, ["trl", key], key=True)
        if key in trl_keys.RESERVED:
            faults.append(TRL_KEY_FREE.fail(f"`trl.{key}` cannot be set.", fix=trl_keys.RESERVED[key], **here))
        elif ours := field_for(key, method):
            faults.append(_shadow(f"trl.{key}", ours, here))
        elif key not in known and trl_keys.is_newer_than_table(_pinned_trl(root)):
            result[key] = trl_keys.as_trl_reads(value)  # the job checks it against the installed config class
        elif key not in known:
            match = closest(key, known)
            hint = match and f"Did you mean `{field_for(match, method) or match}`?"
            fix = trl_keys.REMOVED.get(key) or hint or "Remove it."
            message = f"TRL {trl_keys.table()['versions']['trl']}'s {method.upper()}Config has no `{key}`."
            faults.append(KEY_KNOWN.fail(message, fix=fix, **here))
        elif value is not None or "null" in known[key]["types"]:
            try:
                result[key] = trl_keys.typed(known[key], value, numbers=key == "lr_scheduler_kwargs")
            except ValueError as expected:
                message = f"`trl.{key}` must be {expected}{_not(value)}."
                faults.append(VALUE_VALID.fail(message, **at(root, ["trl", key])))
            for inner, field in trl_keys.NESTED_SHADOWS.get(key, {}).items():
                if isinstance(value, dict) and inner in value:
                    faults.append(_shadow(f"trl.{key}.{inner}", field, at(root, ["trl", key, inner], key=True)))
    return result, faults


def _shadow(name: str, ours: str, here: dict[str, Any]) -> Finding:
    return TRL_KEY_FREE.fail(f"`{name}` would override the typed field `{ours}`.", fix=f"Use `{ours}`.", **here)


def _unknown_key(root: Node, path: Sequence[str | int], top: type[Section]) -> Finding:
    key, parent = redact_text(str(path[-1]))[:80], _without_indices(path[:-1])
    meant, fix = suggestion(root, key, parent, top)
    where = f"in `{parent}`" if parent else "at the top level"
    return KEY_KNOWN.fail(f"There is no key `{key}` {where}.", fix=fix, expected=meant, **at(root, path, key=True))


def _bad_value(root: Node, problem: Any, top: type[Section]) -> Finding:
    path, kind, value = problem["loc"], problem["type"], problem["input"]
    try:
        expected = _EXPECTED[kind].format(**problem.get("ctx", {})).replace("'", "" if kind == "literal_error" else "'")
    except (KeyError, ValueError):
        expected = f"is not valid: {_lower(problem['msg'])}"
    info = declared(top).get(_without_indices(path))
    fix = f"What it sets: {_lower(info[1].description or '')}" if info else VALUE_VALID.fix
    if kind == "literal_error" and (match := closest(str(value), re.findall(r"'([^']+)'", problem["ctx"]["expected"]))):
        fix = f"Did you mean `{match}`?"
    elif kind == "model_type" and isinstance(value, str) and f"{_without_indices(path)}.repo" in declared(top):
        fix = (
            f"Write `{{path: {value}}}` for a local source or `{{repo: {value}}}` for the Hub, then run `expspec pin`."
        )
    elif kind == "model_type" and isinstance(value, str) and f"{_without_indices(path)}.function" in declared(top):
        fix = f'Write `{{function: "{value}"}}`, then run `expspec pin`.'
    elif kind == "float_parsing" and re.fullmatch(r"\d+,\d+([eE][-+]?\d+)?", str(value)):
        fix = "Write a decimal point, and no separator between thousands."
    elif kind == "float_parsing" and re.fullmatch(r"[\d.]+ ?%", str(value)):
        fix = "Write a fraction, such as 0.05 for 5%."
    elif path == ("expspec",):
        fix = "Write `expspec: 1`. A higher number needs a newer expspec."
    details = at(root, path)
    return VALUE_VALID.fail(
        f"`{details['field'] or 'The spec'}` {expected}{_not(value)}.", fix=redact_text(fix), **details
    )


def _not(value: Any) -> str:
    return f", not `{redact_text(value)[:60]}`" if isinstance(value, str) and value else ""


def _has_single_dataset(root: Node) -> bool:
    train = (data := root.child("data")) and data.child("train")
    return not (train and isinstance(train.value, list) and len(train.value) > 1)


def _without_indices(path: Sequence[str | int]) -> str:
    return ".".join(part for part in path if isinstance(part, str))


def _lower(sentence: str) -> str:
    return sentence if sentence[1:2].isupper() else sentence[:1].lower() + sentence[1:]
