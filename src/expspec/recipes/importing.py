"""`expspec import`: converting a recipe to a spec, and reporting assumptions, dropped keys and next steps."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from expspec.core.errors import ExpspecError, RuleViolation, SpecError
from expspec.core.findings import Finding, Report, Table
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words, pluralize
from expspec.plan import validation
from expspec.recipes import inputs, methods, rewards, settings, target, tools
from expspec.recipes.reading import read_accelerate, read_recipe
from expspec.recipes.recipe import IMPORTABLE, TRL, Key, Recipe
from expspec.recipes.translation import Translation
from expspec.spec import loader
from expspec.spec.model import Spec
from expspec.spec.pins import Function, Source
from expspec.spec.tree import parse_tree

KEY_KEPT = Rule(
    "recipe-key-kept",
    reason="A spec has no equivalent of this recipe key, so it may train differently from the recipe.",
    fix="Check whether the run depends on it.",
)

_ESSENTIAL = (
    *("model", "data", "tokens", "lora.rank", "lora.targets", "lora.start_from"),
    *("train.learning_rate", "train.batch_size", "grpo.group_size", "grpo.rewards"),
)


def import_recipe(
    path: Path,
    out: Path,
    *,
    accelerate: Path | None = None,
    gpus: int | None = None,
    device: str | None = None,
    method: str | None = None,
    trl_version: str | None = None,
) -> Report:
    """Write the spec to `out`, and inline prompts beside it.

    Raises ExpspecError for a missing input or existing output.
    """
    if os.path.lexists(out):
        raise _already_exists(out)
    release = _release(trl_version)
    try:
        recipe = read_recipe(path, method)
        config = read_accelerate(accelerate) if accelerate else Recipe(path)
        draft = Translation(recipe, out, methods.method_of(recipe, method), release)
        _translate(draft, config, gpus, device)
        keys = [*recipe.keys, *config.keys]
        _make_well_formed(draft, keys)
        keys = [key for key in keys if not key.implied]
    except RuleViolation as violation:
        return Report(violation.findings, f"{display_path(path)} cannot be imported; nothing was written.")
    _write(draft.files | {out: (_text(draft) + _left_out(keys)).encode()})
    return _report(draft, keys)


def _translate(draft: Translation, config: Recipe, gpus: int | None, device: str | None) -> None:
    name = re.sub(r"[^\w.-]+", "-", draft.out.stem if draft.out.stem != "spec" else draft.recipe.path.stem)
    description = f"Imported from {draft.recipe.path.name}"
    description += "." if draft.recipe.tool == TRL else f", a recipe for {draft.recipe.tool}."
    draft.spec |= {"expspec": 1, "name": name[:200], "description": description, "method": draft.method}
    tools.translate(draft, config, gpus)
    methods.require_trainable(draft)
    target.translate_device(draft, config, device)
    inputs.translate_model(draft)
    if draft.recipe.tool == TRL:
        inputs.translate_data(draft)
    inputs.translate_texts(draft)
    settings.translate_length(draft)
    target.translate_layout(draft, config, gpus)
    settings.translate_lora(draft)
    settings.translate_precision(draft, config)
    if draft.method == "sft":
        settings.translate_sft(draft)
    elif draft.method == "grpo":
        settings.translate_grpo(draft)
        rewards.translate_rewards(draft)
        target.translate_vllm(draft)
    settings.translate_logging(draft)
    settings.translate_the_rest(draft)
    target.drop_the_rest(config)


def _release(version: str | None) -> tuple[int, ...] | None:
    if version is None:
        return None
    if (match := re.match(r"v?(\d+)\.(\d+)", version)) is None:
        raise ExpspecError(f"`{version}` is not a release of TRL.", fix="Write it like `--trl-version 0.15`.")
    return int(match[1]), int(match[2])


def _make_well_formed(draft: Translation, keys: list[Key]) -> None:
    """Drop each value that is invalid in a spec. Raises RuleViolation if it is essential to the experiment."""
    while True:
        try:
            loader.spec_of(parse_tree(_text(draft), draft.out))
            return
        except SpecError as error:
            problem = error.findings[0]
        field = f"{problem.field}."
        origins = [key for key in keys if key.to and field.startswith(f"{key.to}.")]
        key = max(origins, key=lambda key: len(key.to or ""), default=None)
        if key is None or key.to is None:
            raise RuleViolation(IMPORTABLE.fail(problem.message, file=display_path(draft.recipe.path)))
        if field.startswith(tuple(f"{name}." for name in _ESSENTIAL)):
            raise key.violation(f"`{key.written}` cannot be kept: {problem.message}")
        draft.unset(key.to)
        key.to, key.reason, key.affects_training = None, problem.message, True


def _text(draft: Translation) -> str:
    order = list(Spec.model_fields)
    content = {name: draft.spec[name] for name in sorted(draft.spec, key=order.index)}
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Dumper(yaml.SafeDumper):
    """Writes every value out, and quotes text that a spec would read as a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quoted YAML doubles each line end, so text of several lines is a block."""
        style = "|" if text.count("\n") > 1 else '"' if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?$"), list("-+.0123456789")
)


def _left_out(keys: list[Key]) -> str:
    """A YAML comment that lists the dropped keys, with the reasons."""
    lines = [f"{', '.join(names)}: {reason}" for reason, names in _by_reason(keys).items()]
    safe = ("".join(char if char.isprintable() else " " for char in line) for line in lines)
    return (
        "\n# Keys of the recipe that are not carried over\n" + "".join(f"#   {line}\n" for line in safe)
        if lines
        else ""
    )


def _by_reason(keys: list[Key]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for key in keys:
        if key.reason:
            names[key.reason].append(key.written)
    return names


def _write(files: dict[Path, bytes]) -> None:
    """Write all of the files or none. An existing file with the same content is accepted."""
    made = []
    try:
        for path, content in files.items():
            if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                made.append(path)
                file.write(content)
    except OSError as error:
        for path in made:
            path.unlink()
        if isinstance(error, FileExistsError):
            raise _already_exists(Path(error.filename)) from None
        raise


def _already_exists(path: Path) -> ExpspecError:
    return ExpspecError(f"{display_path(path)} exists, and is never overwritten.", fix="Choose another `--out`.")


def _report(draft: Translation, keys: list[Key]) -> Report:
    contract = loader.load(draft.out)
    context, checked = validation.validate(contract, offline=True)
    waiting = ("source-pinned", "source-available")
    broken = [replace(f, status="warn") for f in checked.findings if f.status == "fail" and f.rule not in waiting]
    lost = [
        KEY_KEPT.warn(f"`{key.written}` is left out.", fix=key.reason, **key.position)
        for key in keys
        if key.affects_training
    ]
    to_do = list(_to_do(contract))
    renamed = [(key.written, key.to) for key in keys if key.to and key.to.rpartition(".")[2] != key.written]
    harmless = _by_reason([key for key in keys if not key.affects_training])
    tables = [
        Table("Renamed", ("", ""), renamed),
        Table(f"Defaults of {draft.recipe.tool}", ("", ""), list(_defaults(draft))),
        Table("Not needed", ("", ""), [(name, reason) for reason, names in harmless.items() for name in names]),
        Table("Left to do", ("",), [(step,) for step in to_do]),
    ]
    mapped = sum(key.to is not None for key in keys)
    summary = (
        f"Wrote {display_path(draft.out)}: {validation.describe(context)}. {mapped} of "
        f"{pluralize(len(keys), 'key')} "
        "mapped."
    )
    details = {
        "tool": draft.recipe.tool,
        "files": [display_path(path) for path in (draft.out, *draft.files)],
        "keys": [{"key": key.written, "field": key.to, "reason": key.reason} for key in keys],
        "to_do": to_do,
    }
    findings: list[Finding] = [*contract.located(draft.findings), *lost, *broken]
    return Report(findings, summary, tables=[table for table in tables if table.rows], details=details)


def _defaults(draft: Translation) -> Iterator[tuple[str, str]]:
    """The fields that the recipe leaves to its tool's defaults, with their values."""
    written = {key.to for key in draft.recipe.keys if not key.implied}
    for field in dict.fromkeys(key.to for key in draft.recipe.keys if key.implied and key.to not in written):
        value = draft.get(field) if field else None
        if field and value is not None and not isinstance(value, dict):
            yield field, join_words(value, "and") if isinstance(value, list) else str(value)


def _to_do(contract: loader.Contract) -> Iterator[str]:
    functions = defaultdict(list)
    for name, pinned in contract.pinned.items():
        if isinstance(pinned, Source) and pinned.path and not contract.local(pinned.path).exists():
            yield f"Supply {display_path(contract.local(pinned.path))}, or correct `{name}`."
        elif isinstance(pinned, Function) and pinned.function and not contract.local(pinned.source_file).exists():
            functions[display_path(contract.local(pinned.source_file))].append(f"`{pinned.symbol}`")
    for file, names in functions.items():
        yield f"Supply {file}, with {join_words(names, 'and')}."
    yield f"Run `expspec pin {display_path(contract.path)}`, then `expspec validate {display_path(contract.path)}`."
