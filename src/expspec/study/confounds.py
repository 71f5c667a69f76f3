"""What differs between runs other than the fields under study."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from expspec.core.jsonio import canonical, dumps
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words
from expspec.diff.changes import diff
from expspec.features.evaluation.settings import Scoring
from expspec.spec.loader import Contract
from expspec.spec.pins import Function, Source

UNCONFOUNDED = Rule(
    "arms-unconfounded",
    reason="A difference in scores belongs to the varied field only if nothing else differs. The data's teacher, and "
    "the judge and hardware of an evaluation, count too.",
    fix="Make the arms agree in that field, or claim only that the whole recipes differ.",
)

TEACHER = "data.train.labeller"
_SCALE = ("data.eval", "eval.scorer", "eval.id", "eval.lower_is_better")
_DESCRIBE_THE_DATA = ("labeller", "origin", "licence")


@dataclass(frozen=True)
class Side:
    """A contract, and the setup of its scores; None where it has none, and the contract's own stands in."""

    name: str
    contract: Contract
    setup: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Confound:
    field: str
    values: Mapping[str, Any]

    @property
    def title(self) -> str:
        return f"the data's teacher (`{TEACHER}`)" if self.field == TEACHER else f"`{self.field}`"

    @property
    def message(self) -> str:
        holders: dict[str, list[str]] = {}
        for name, value in self.values.items():
            holders.setdefault(said(value), []).append(name)
        parts = (f"{value} in {join_words(names, 'and', most=4)}" for value, names in holders.items())
        return f"{self.title[0].upper()}{self.title[1:]} differs: {'; '.join(parts)}."


def covers(names: Sequence[str], field: str) -> bool:
    """Whether a field is one of these, or inside one. A corpus may vary while its teacher may not."""
    if field == TEACHER:
        return any(name.endswith(".labeller") for name in names)
    return any(field == name or field.startswith(f"{name}.") for name in names)


def confounds(sides: Sequence[Side], vary: Sequence[str]) -> list[Confound]:
    """Every experiment difference outside `vary`. Seeds are replicates, and no confound."""
    first = sides[0].contract
    changed = [c.field for side in sides[1:] for c in diff(first, side.contract).changes if c.kind == "experiment"]
    unpinned = [field for side in sides for field in side.contract.pinned]
    fields = [field for field in dict.fromkeys([*changed, *unpinned]) if _is_of_training(field)]
    found = [Confound(field, {side.name: value_of(side.contract, field) for side in sides}) for field in fields]
    found.append(Confound(TEACHER, {side.name: teachers_of(side.contract) for side in sides}))
    scored = {side.name: table for side in sides if (table := evaluation_of(side))}
    for field in dict.fromkeys(field for table in scored.values() for field in table):
        found.append(Confound(field, {name: table.get(field) for name, table in scored.items()}))
    found = [c for c in found if len(set(map(canonical, c.values.values()))) > 1 and not covers(vary, c.field)]
    sections = tuple(f"{c.field}." for c in found if set(map(canonical, c.values.values())) == {"true", "null"})
    return [c for c in found if not c.field.startswith(sections)]  # a section that one side lacks is named once


def varied(side: Side, vary: Sequence[str]) -> dict[str, Any]:
    """The values that make a run one of its arm."""
    contract = side.contract
    kept = (path for path, entry in contract.entries.items() if entry.kind != "label" and covers(vary, path))
    values = {path: value_of(contract, path) for path in kept if not path.endswith(_DESCRIBE_THE_DATA)}
    values |= {path: value for path, value in evaluation_of(side).items() if covers(vary, path)}
    return values | ({TEACHER: teachers_of(contract)} if covers(vary, TEACHER) else {})


def value_of(contract: Contract, field: str) -> Any:
    """A source that is not pinned yet is told from another by where it lies."""
    entry, pinned = contract.entries.get(field), contract.pinned.get(field)
    if entry and isinstance(pinned, Source | Function) and entry.value.get("sha256", "") is None:
        return {
            "path": display_path(
                contract.local(pinned.location if isinstance(pinned, Source) else pinned.function or "")
            )
        }
    return entry.value if entry else None


def teachers_of(contract: Contract) -> list[str] | None:
    return sorted({source.labeller for source in contract.spec.data.train if source.labeller}) or None


def evaluation_of(side: Side) -> dict[str, Any]:
    """The setup by field. What a scorer borrows from training, such as the rewards, is part of the scorer."""
    spec, setup = side.contract.spec, side.setup
    if setup is None:
        setup = Scoring.of(side.contract).setup if spec.eval or spec.data.eval else {}
    table = {path: value for path, value in setup.items() if path.startswith(("eval.", "data.eval"))}
    if borrowed := {path: value for path, value in setup.items() if path.startswith(("sft.", "grpo."))}:
        table["eval.scorer"] = {**table["eval.scorer"], **borrowed}
    return table


def scale_of(side: Side) -> dict[str, Any]:
    """Where this differs, two scores are not of the same thing."""
    return {field: value for field, value in evaluation_of(side).items() if covers(_SCALE, field)}


def consequences(sides: Sequence[Side]) -> Iterator[tuple[str, list[Any]]]:
    """Quantities that no field states and that differ, such as the steps of one epoch, with each side's value."""
    diffs = [{c.name: c for c in diff(sides[0].contract, side.contract).consequences} for side in sides]
    for name, seen in {name: c for table in diffs for name, c in table.items()}.items():
        if name in ("steps", "epochs", "rows", "adapter scale"):
            yield name, [table[name].after if name in table else seen.before for table in diffs]


def said(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return " + ".join(value)
    if isinstance(value, dict) and all(isinstance(item, str) for item in value.values()):
        return " ".join(item[:12] if key in ("sha256", "revision") else item for key, item in value.items()) or "{}"
    return "not set" if value is None else value if isinstance(value, str) else dumps(value)


def _is_of_training(field: str) -> bool:
    of_the_data = field.startswith("data.") and field.endswith(_DESCRIBE_THE_DATA)
    return field != "seed" and not of_the_data and not covers(("eval", "data.eval"), field)
