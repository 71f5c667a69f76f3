"""`expspec import`: translate a recipe, write the spec, and say what was assumed, left out and is left to do."""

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
from expspec.recipes import inputs, settings, target
from expspec.recipes.recipe import IMPORTABLE, Key, Recipe, read_accelerate, read_recipe
from expspec.recipes.translation import Translation
from expspec.spec import loader
from expspec.spec.model import Spec
from expspec.spec.pins import Function, Source
from expspec.spec.tree import parse_tree

KEY_KEPT = Rule(
    "recipe-key-kept",
    reason="The spec has no place for this key of the recipe, so it may train otherwise than the recipe did.",
    fix="Check whether the run depends on it.",
)

_GRPO_SIGNS = ("num_generations", "reward_funcs", "reward_weights", "use_vllm", "num_iterations", "scale_rewards")
_OTHER_SIGNS = (
    *("beta", "max_prompt_length", "max_completion_length", "label_smoothing", "rpo_alpha", "kl_coef"),
    *("teacher_model_name_or_path", "reward_model_path", "center_rewards_coefficient", "desirable_weight"),
)
_ESSENTIAL = ("model", "data", "train.learning_rate", "train.batch_size", "grpo.group_size", "grpo.rewards")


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
    """Write `out`, and beside it the recipe's inline texts. Raises ExpspecError for a file absent or in the way."""
    if os.path.lexists(out):
        raise _in_the_way(out)
    release = _release(trl_version)
    try:
        recipe = read_recipe(path, method)
        config = read_accelerate(accelerate) if accelerate else Recipe(path)
        work = Translation(recipe, out, method or _method(recipe), release)
        _translate(work, config, gpus, device)
        keys = [*recipe.keys, *config.keys]
        _make_well_formed(work, keys)
    except RuleViolation as violation:
        return Report(violation.findings, f"{display_path(path)} cannot be imported; nothing was written.")
    _write(work.files | {out: (_text(work) + _left_out(keys)).encode()})
    return _report(work, keys)


def _translate(work: Translation, config: Recipe, gpus: int | None, device: str | None) -> None:
    name = re.sub(r"[^\w.-]+", "-", work.out.stem if work.out.stem != "spec" else work.recipe.path.stem)
    description = f"Imported from {work.recipe.path.name}."
    work.spec |= {"expspec": 1, "name": name[:200], "description": description, "method": work.method}
    target.translate_device(work, config, device)
    inputs.translate_model(work)
    inputs.translate_texts(work)
    inputs.translate_data(work)
    settings.translate_length(work)
    target.translate_layout(work, config, gpus)
    settings.translate_lora(work)
    settings.translate_precision(work, config)
    if work.method == "grpo":
        settings.translate_grpo(work)
        inputs.translate_rewards(work)
        target.translate_vllm(work)
    else:
        settings.translate_sft(work)
    settings.translate_logging(work)
    settings.translate_the_rest(work)
    target.leave_the_rest(config)


def _method(recipe: Recipe) -> str:
    if "expspec" in recipe.open:
        raise recipe.open["expspec"].violation("This is a spec already.", "Run `expspec validate` on it.")
    if "grpo" in recipe.groups or any(name in recipe.open for name in _GRPO_SIGNS):
        return "grpo"
    for name in _OTHER_SIGNS:
        if name in recipe.open:
            message = (
                f"`{name}` is no argument of SFT, and nothing marks this recipe as GRPO. It may be DPO or the like."
            )
            raise recipe.open[name].violation(
                message, "A spec is SFT or GRPO. If this is one of them, pass `--method`."
            )
    return "sft"


def _release(version: str | None) -> tuple[int, ...] | None:
    if version is None:
        return None
    if (match := re.match(r"v?(\d+)\.(\d+)", version)) is None:
        raise ExpspecError(f"`{version}` is not a release of TRL.", fix="Write it like `--trl-version 0.15`.")
    return int(match[1]), int(match[2])


def _make_well_formed(work: Translation, keys: list[Key]) -> None:
    """Leave out each value that a spec cannot hold. Raises Refusal where the experiment could not do without it."""
    while True:
        try:
            loader.spec_of(parse_tree(_text(work), work.out))
            return
        except SpecError as error:
            fault = error.findings[0]
        field = f"{fault.field}."
        origins = [key for key in keys if key.to and field.startswith(f"{key.to}.")]
        key = max(origins, key=lambda key: len(key.to or ""), default=None)
        if key is None or key.to is None:
            raise RuleViolation(IMPORTABLE.fail(fault.message, file=display_path(work.recipe.path)))
        if field.startswith(tuple(f"{name}." for name in _ESSENTIAL)):
            raise key.violation(f"`{key.written}` cannot be kept: {fault.message}")
        work.unset(key.to)
        key.to, key.reason, key.matters = None, fault.message, True


def _text(work: Translation) -> str:
    order = list(Spec.model_fields)
    content = {name: work.spec[name] for name in sorted(work.spec, key=order.index)}
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Dumper(yaml.SafeDumper):
    """Writes every value out, and quotes text that a spec would read as a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?$"), list("-+.0123456789")
)


def _left_out(keys: list[Key]) -> str:
    """A comment that keeps the reasons with the spec."""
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
    """All of the files or none. One that is there already, with this very content, is left as it is."""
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
            raise _in_the_way(Path(error.filename)) from None
        raise


def _in_the_way(path: Path) -> ExpspecError:
    return ExpspecError(f"{display_path(path)} exists, and is never overwritten.", fix="Choose another `--out`.")


def _report(work: Translation, keys: list[Key]) -> Report:
    contract = loader.load(work.out)
    context, checked = validation.validate(contract, offline=True)
    waiting = ("source-pinned", "source-available")
    broken = [replace(f, status="warn") for f in checked.findings if f.status == "fail" and f.rule not in waiting]
    lost = [KEY_KEPT.warn(f"`{key.written}` is left out.", fix=key.reason, **key.here) for key in keys if key.matters]
    to_do = list(_to_do(contract))
    renamed = [(key.written, key.to) for key in keys if key.to and key.to.rpartition(".")[2] != key.written]
    harmless = _by_reason([key for key in keys if not key.matters])
    tables = [
        Table("Renamed", ("", ""), renamed),
        Table("Not needed", ("", ""), [(name, reason) for reason, names in harmless.items() for name in names]),
        Table("Left to do", ("",), [(step,) for step in to_do]),
    ]
    mapped = sum(key.to is not None for key in keys)
    summary = (
        f"Wrote {display_path(work.out)}: {validation.describe(context)}. {mapped} of {pluralize(len(keys), 'key')} "
        "mapped."
    )
    details = {
        "files": [display_path(path) for path in (work.out, *work.files)],
        "keys": [{"key": key.written, "field": key.to, "reason": key.reason} for key in keys],
        "to_do": to_do,
    }
    findings: list[Finding] = [*contract.located(work.findings), *lost, *broken]
    return Report(findings, summary, tables=[table for table in tables if table.rows], details=details)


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
