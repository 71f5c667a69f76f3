"""The fields that differ between two specs, after defaults and `extends`, and the derived values that change."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.hashing import sha256_file
from expspec.core.jsonio import canonical
from expspec.core.secrets import redact
from expspec.core.text import decode
from expspec.plan.batch import splits
from expspec.plan.expectations import inside_missing_section
from expspec.plan.methods import method_of
from expspec.plan.steps import count_steps, steps_per_epoch, training_rows, warmup_steps
from expspec.record.names import BUNDLE
from expspec.record.versions import VersionChange
from expspec.sources.fetch import fetch
from expspec.sources.inputs import Inputs
from expspec.spec.base import Kind
from expspec.spec.credentials import stored_secrets
from expspec.spec.loader import Contract
from expspec.spec.pins import TextSource

KINDS: tuple[Kind, ...] = ("experiment", "execution", "label")


@dataclass(frozen=True)
class Change:
    """One field that differs. None means not set. `text` is a unified diff, for an available prompt or template."""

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


def diff(a: Contract, b: Contract) -> Diff:
    changes = sorted(_changes(a, b), key=lambda change: KINDS.index(change.kind))
    before, after = _derived(a), _derived(b)
    shared = [name for name in before if before[name] is not None and after.get(name) is not None]
    consequences = [Consequence(name, before[name], after[name]) for name in shared if before[name] != after[name]]
    if hidden := stored_secrets(a.spec, b.spec):
        changes = redact(changes, hidden)
    return Diff(changes, consequences, (a.digest, b.digest))


def _changes(a: Contract, b: Contract) -> Iterator[Change]:
    for path in dict.fromkeys([*a.entries, *b.entries]):
        old, new = a.entries.get(path), b.entries.get(path)
        entry = old or b.entries[path]
        if entry.is_default and inside_missing_section(path, a.entries, b.entries):
            continue
        before, after = (side.value if side else None for side in (old, new))
        if canonical(before) != canonical(after):
            yield Change(path, entry.kind, before, after, _text_diff(path, a, b))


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


def _text_diff(path: str, a: Contract, b: Contract) -> str | None:
    if not any(isinstance(side.pinned.get(path), TextSource) for side in (a, b)):
        return None
    old, new = _text(path, a), _text(path, b)
    if old is None or new is None:
        return None
    lines = difflib.unified_diff(old.split("\n"), new.split("\n"), "before", "after", lineterm="")
    return "\n".join(list(lines)[2:]) or None


def _text(path: str, contract: Contract) -> str | None:
    """Read a pinned text from a bundle's copy or the original. Returns None if it is missing or has changed."""
    source = contract.pinned.get(path)
    if not isinstance(source, TextSource):
        return ""
    folder = contract.path.parent
    copies: list[Path] = (
        [] if contract.tree else [*folder.glob(f"inputs/{path}*"), *folder.glob(f"{BUNDLE}/inputs/{path}*")]
    )
    try:
        file = copies[0] if copies else fetch(source, contract.root, offline=True)
        return decode(file.read_bytes()) if source.sha256 in (None, sha256_file(file)) else None
    except (ExpspecError, OSError, UnicodeError):
        return None
