"""Extending a run: what may differ between the shorter and the longer experiment."""

from expspec.core.jsonio import canonical
from expspec.core.rules import Rule
from expspec.plan.steps import learning_rate, warmup_steps
from expspec.spec.loader import Contract
from expspec.spec.model import Spec

LENGTH = frozenset({"train.steps", "train.epochs"})

EXTENSION = Rule(
    "extension-equals-longer-run",
    reason="An extended run gets the digest of the longer experiment, so it must have the weights that the longer run "
    "would have. That needs a checkpoint with the optimizer's state, and the same learning rate at every step so far.",
    fix="Train the longer run from its start, in a new folder.",
)


def changed_fields(before: Contract, after: Contract) -> dict[str, tuple[object, object]]:
    """The experiment fields that differ, each with its two values."""
    old, new = before.entries, after.entries
    changed: dict[str, tuple[object, object]] = {}
    for path in dict.fromkeys([*new, *old]):
        was, now = (table[path].value if path in table else None for table in (old, new))
        if (old.get(path) or new[path]).kind == "experiment" and canonical(was) != canonical(now):
            changed[path] = (was, now)
    return changed


def first_other_rate(spec: Spec, shorter: int, longer: int, through: int) -> int | None:
    """The first step, up to `through`, whose learning rate depends on which of the two lengths the run has."""
    if spec.train.schedule != "warmup_stable_decay":
        steps = range(1, through + 1)
        return next((s for s in steps if learning_rate(spec, s, shorter) != learning_rate(spec, s, longer)), None)
    if warmup_steps(spec, shorter) != warmup_steps(spec, longer):
        return 2  # the first step's rate is the lowest in both
    options = spec.trl.get("lr_scheduler_kwargs") or {}
    decay_starts = shorter - int(options.get("num_decay_steps") or 0) + 1
    return decay_starts if options.get("num_stable_steps") is None and decay_starts <= through else None
