"""The fields that differ between two specs, after defaults and `extends`, and the derived values that change."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from expspec.core.jsonio import canonical
from expspec.core.secrets import redact
from expspec.diff.texts import TextDiffs
from expspec.plan.batch import splits
from expspec.plan.expectations import inside_missing_section
from expspec.plan.methods import method_of
from expspec.plan.steps import count_steps, steps_per_epoch, training_rows, warmup_steps
from expspec.record.versions import VersionChange
from expspec.sources.inputs import Inputs
from expspec.spec.base import Kind
from expspec.spec.credentials import stored_secrets
from expspec.spec.loader import Contract

KINDS: tuple[Kind, ...] = ("experiment", "execution", "label")


@dataclass(frozen=True)
class Change:
    """One field that differs. None means not set. `text` is a unified diff, if a prompt or code can be found."""

    field: str
    kind: Kind
    before: Any
    after: Any
    text: str | None = None


@dataclass(frozen=True)
class Consequence:
    """A derived value, such as the number of steps, that differs as a result of the changes."""

    name: str
    before: Any
    after: Any


@dataclass(frozen=True)
class Diff:
    """How two specs, bundles or runs differ. `packages` is for two runs, and does not affect the exit code."""

    changes: Sequence[Change]
    consequences: Sequence[Consequence]
    digests: tuple[str, str]
    packages: Sequence[VersionChange] = ()

    @property
    def exit_code(self) -> int:
        return 1 if self.changes else 0

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": "fail" if self.changes else "pass",
            "findings": [],
            "changes": [{k: v for k, v in asdict(c).items() if k != "text" or v} for c in self.changes],
            "consequences": [asdict(consequence) for consequence in self.consequences],
            "digests": list(self.digests),
            "packages": [asdict(change) for change in self.packages],
        }


def diff(a: Contract, b: Contract, *, texts: bool = True) -> Diff:
    """Compare two specs. Without `texts`, no prompt or code is looked for."""
    changes = sorted(_changes(a, b, TextDiffs(a, b) if texts else None), key=lambda change: KINDS.index(change.kind))
    before, after = _derived(a), _derived(b)
    shared = [name for name in before if before[name] is not None and after.get(name) is not None]
    consequences = [Consequence(name, before[name], after[name]) for name in shared if before[name] != after[name]]
    if hidden := stored_secrets(a.spec, b.spec):
        changes = redact(changes, hidden)
    return Diff(changes, consequences, (a.digest, b.digest))


def _changes(a: Contract, b: Contract, texts: TextDiffs | None) -> Iterator[Change]:
    for path in dict.fromkeys([*a.entries, *b.entries]):
        old, new = a.entries.get(path), b.entries.get(path)
        entry = old or b.entries[path]
        if entry.is_default and inside_missing_section(path, a.entries, b.entries):
            continue
        before, after = (side.value if side else None for side in (old, new))
        if canonical(before) != canonical(after):
            yield Change(path, entry.kind, before, after, texts.of(path) if texts else None)


def _derived(contract: Contract) -> dict[str, Any]:
    """Values derived from the spec alone, so that a diff needs neither the data nor a valid spec."""
    spec = contract.spec
    batch, rows = next(iter(splits(spec)), None), training_rows(spec, Inputs())
    if batch is None:
        return {"steps": spec.train.steps}
    method = method_of(spec)
    packed = method.packs_rows
    steps = count_steps(spec, batch, None if packed else rows)
    per_epoch = steps_per_epoch(spec, batch, rows) if rows and not packed else 0
    return {
        "steps": steps,
        "epochs": round(steps / per_epoch, 2) if steps and per_epoch else None,
        "rows": rows,
        "sequences trained on": steps and steps * batch.size,
        "warm-up steps": steps and warmup_steps(spec, steps),
        "updates per rollout": method.steps_per_rollout(batch) if method.samples_rollouts else None,
        "adapter scale": spec.lora and spec.lora.alpha / spec.lora.rank ** (0.5 if spec.lora.rslora else 1),
        "sequences per device and update": batch.size // batch.replicas,
    }
