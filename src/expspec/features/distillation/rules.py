"""Validation of teachers: routing, vocabulary and image preprocessing, and that they differ from the student."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.text import closest, display_path, join_words, pluralize
from expspec.features.distillation.teachers import (
    READS_STUDENT,
    ROUTED,
    TEACHES,
    field_of,
    is_the_student,
    routes,
    vocabulary_fault,
)
from expspec.plan.context import ValidationContext, check
from expspec.sources.datasets import training_fields
from expspec.sources.model import read_config
from expspec.sources.rows import label
from expspec.spec.grpo import Grpo

_GEOMETRY = ("patch_size", "temporal_patch_size", "spatial_merge_size", "image_size", "scale_factor", "image_token_id")
_COLOURS = ("image_mean", "image_std", "rescale_factor")


@check
def every_row_has_a_teacher(context: ValidationContext) -> Iterator[Finding]:
    if (grpo := context.spec.grpo) is None:
        return
    if grpo.routing is None:
        fix = "Set `grpo.routing.column` to the column that picks a row's teacher."
        if len(grpo.teachers) > 1 or any(teacher.serves for teacher in grpo.teachers.values()):
            yield ROUTED.fail("The spec does not say which teacher scores which row.", fix=fix, field="grpo.teachers")
    elif not grpo.teachers:
        yield ROUTED.fail("There is no teacher to route to.", fix="Add `grpo.teachers`.", field="grpo.routing")
    elif clashes := list(_duplicate_routes(grpo)):
        yield from clashes
    elif all(field in context.inputs.data for field in training_fields(context.spec)):
        yield from _routed(context, grpo, grpo.routing.column)
    else:
        yield ROUTED.deferred("The job routes every row at its start, once it has the data.", field="grpo.routing")


def _duplicate_routes(grpo: Grpo) -> Iterator[Finding]:
    owners = routes(grpo)
    for name, teacher in grpo.teachers.items():
        for value in teacher.serves or (name,):
            if owners[value] != name:
                yield ROUTED.fail(f"Both `{name}` and `{owners[value]}` serve `{value}`.", field=field_of(name))


def _routed(context: ValidationContext, grpo: Grpo, column: str) -> Iterator[Finding]:
    owners, rows, first = routes(grpo), Counter[str | None](), dict[str | None, tuple[Path, int]]()
    for field in training_fields(context.spec):
        for file, line, row in context.inputs.data[field].read():
            value = label(row.get(column))
            rows[value] += 1
            first.setdefault(value, (file, line))
    served = [value for value in owners if value is not None]
    unrouted = [value for value in rows if value not in owners]
    for value in unrouted[:5]:
        what = f"no `{column}`" if value is None else f"`{column}` {value[:80]!r}, which no teacher serves"
        match = value and closest(value, served)
        fix = f"Did you mean `{match}`?" if match else f"The teachers serve {join_words(served, 'and')}."
        file, line = first[value]
        message = f"{pluralize(rows[value], 'row has', 'rows have')} {what}."
        yield ROUTED.fail(
            message, fix=fix, field="grpo.routing.column", file=display_path(file), line=line, observed=value
        )
    if unrouted:
        return
    shares = {name: sum(rows[value] for value in rows if owners[value] == name) for name in grpo.teachers}
    for name in (name for name in shares if not shares[name]):
        message = f"No row has a `{column}` that `{name}` serves."
        yield ROUTED.fail(message, fix="Remove the teacher, or correct its `serves`.", field=field_of(name))
    if all(shares.values()):
        parts = join_words((f"{number:,} to `{name}`" for name, number in shares.items()), "and")
        yield ROUTED.ok(f"Every row has one teacher: {parts}.", field="grpo.routing")


@check
def teachers_match_student(context: ValidationContext) -> Iterator[Finding]:
    inputs = context.inputs
    parts = [inputs.data[field] for field in training_fields(context.spec) if field in inputs.data]
    has_images = any(part.image_parts or {"image", "images"} & set(part.columns) for part in parts)
    for name in context.spec.grpo.teachers if context.spec.grpo else ():
        field = field_of(name)
        folders = [inputs.paths.get("model"), inputs.paths.get(field)]
        try:
            ours, theirs = map(_vocabulary, folders)
            problems = [vocabulary_fault(ours, theirs)] if ours and theirs else []
            if has_images and "model" in inputs.models and field in inputs.models:
                problems.append(_image_mismatch(inputs.models["model"].config, inputs.models[field].config, folders))
        except RuleViolation as violation:
            yield from violation.findings
            continue
        if problem := next(filter(None, problems), None):
            yield READS_STUDENT.fail(f"The teacher `{name}` {problem}.", field=field)
        elif ours and theirs:
            yield READS_STUDENT.ok(f"`{name}` uses the same vocabulary as the student.", field=field)
        else:
            yield READS_STUDENT.deferred(f"The job compares the tokenizer of `{name}` with the student's.", field=field)


def _vocabulary(folder: Path | None) -> dict[str, int] | None:
    """Read the vocabulary from tokenizer.json. None if that needs transformers; the job then checks it."""
    if folder is None or not (folder / "tokenizer.json").is_file():
        return None
    content = read_config(folder / "tokenizer.json")
    try:
        listing = content["model"]["vocab"]
        tokens = listing if isinstance(listing, dict) else {piece: index for index, (piece, _) in enumerate(listing)}
        return {**tokens, **{token["content"]: token["id"] for token in content.get("added_tokens", ())}}
    except (KeyError, TypeError, ValueError):
        return None


def _image_mismatch(student: Mapping[str, Any], teacher: Mapping[str, Any], folders: list[Path | None]) -> str | None:
    if not teacher.get("vision_config"):
        return "has no vision tower, and the rows have images"
    ours, theirs = map(_image_settings, (student, teacher), folders)
    different = [f"{key} {theirs[key]}, not {ours[key]}" for key in ours if theirs.get(key, ours[key]) != ours[key]]
    if not different:
        return None
    return f"uses different image preprocessing from the student: it has {'; '.join(different)}"


def _image_settings(config: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """The settings that determine how a model interprets preprocessed images."""
    tower = config.get("vision_config")
    settings = {**(tower if isinstance(tower, dict) else {}), **config}
    found = {"model_type": str(config.get("model_type")).removesuffix("_moe")}
    found |= {key: settings[key] for key in _GEOMETRY if key in settings}
    for file in (folder / name for name in ("preprocessor_config.json", "processor_config.json") if folder):
        content = read_config(file) if file.is_file() else {}
        content = inner if isinstance(inner := content.get("image_processor"), dict) else content
        found |= {key: content[key] for key in _COLOURS if key in content}
    return found


@check
def teachers_differ(context: ValidationContext) -> Iterator[Finding]:
    if (grpo := context.spec.grpo) is None:
        return
    copies = [name for name in grpo.teachers if _is_copy(context, field_of(name))]
    alone = len(copies) == len(grpo.teachers) and not any(reward.weight for reward in grpo.rewards)
    for name in copies:
        message = f"The teacher `{name}` has the weights that the student starts from, so it teaches nothing."
        yield TEACHES.finding("fail" if alone else "warn", message, field=field_of(name))


def _is_copy(context: ValidationContext, field: str) -> bool:
    spec, inputs = context.spec, context.inputs
    if all(name in inputs.hashes and name in inputs.models for name in ("model", field)):
        try:
            return is_the_student(spec, inputs.paths["model"], inputs.paths[field])
        except RuleViolation:  # damaged weights have a finding of their own
            return False
    ours, theirs = (context.contract.entries[name].value for name in ("model", field))
    pinned = ours.get("revision") or ours.get("sha256")
    return bool(pinned) and ours == theirs and not (spec.lora and spec.lora.quantize)
