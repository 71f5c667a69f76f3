"""Checks that the vision tower and the projector were trained or frozen, as the spec says."""

from collections.abc import Iterator
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.text import pluralize
from expspec.plan.vision import PARTS_AS_ASKED, asked_of, field_of, part_of
from expspec.record.names import MODEL
from expspec.verify.checks.export import starting_model
from expspec.verify.context import Result, RunContext, check
from expspec.weights.change import compare
from expspec.weights.folder import is_adapter, read_headers
from expspec.weights.lora import module_changes, read_adapter
from expspec.weights.pairing import counterparts


@check(order=52, reads_weights=True)
def vision_parts_as_asked(context: RunContext) -> Iterator[Result]:
    """Compare the exported vision weights with the base. `weights_changed` reports a missing or damaged file."""
    vision, folder = context.launched.spec.vision, context.run_dir / MODEL
    if not asked_of(vision) or not context.record.finished or not folder.is_dir():
        return
    try:
        changed = _changed(folder, context)
    except (RuleViolation, OSError):
        return
    for part, choice in asked_of(vision).items() if changed is not None else ():
        field, names = field_of(vision, part), [name for name in changed or () if part_of(name) == part]
        if choice == "frozen" and names:
            message = f"The {part} is frozen, and {pluralize(len(names), 'tensor')} of it changed, such as {names[0]}."
            yield PARTS_AS_ASKED.fail(message, fix="Launch the run again.", field=field, observed=len(names))
        elif choice == "frozen":
            yield PARTS_AS_ASKED.ok(f"The {part} kept its weights.", field=field)
        elif names:
            yield PARTS_AS_ASKED.ok(f"{pluralize(len(names), 'tensor')} of the {part} changed.", field=field)
        elif field == f"vision.{part}":
            message = f"The {part} was to be trained, and none of its weights changed."
            yield PARTS_AS_ASKED.fail(message, fix="Check that the batches hold images.", field=field, observed=0)


def _changed(folder: Path, context: RunContext) -> list[str] | None:
    """The names of the vision tensors that changed, or None if that needs the base and it is missing."""
    changed = []
    if is_adapter(folder):
        adapter = read_adapter(folder)
        modules = [module for name, module in adapter.modules.items() if part_of(name)]
        changes = module_changes([(module, None) for module in modules])
        changed = [module.weight for module, change in zip(modules, changes, strict=True) if change.changed]
        saved = adapter.whole
    else:
        saved = read_headers(folder)
    if not (names := [name for name in saved if part_of(name)]):
        return changed
    base, _ = starting_model(context)
    if base is None:
        return None
    before = counterparts(names, read_headers(base))
    changes = compare([(saved[name], old) for name, old in before.items()])
    return changed + [name for name, change in zip(before, changes, strict=True) if change.updated]
