"""Finding confounds: differences between runs other than the fields that are meant to vary."""

import re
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
    reason="A difference in scores can be attributed to the varied field only if nothing else differs. That includes "
    "the teacher that labelled the data, and the judge and hardware of the evaluation.",
    fix="Make the arms agree in that field, or claim only that the whole recipes differ.",
)

LABELLER = "data.train.labeller"
_SCALE = ("data.eval", "eval.scorer", "eval.id", "eval.lower_is_better")
_MAX_CHARACTERS = 200
_OF_TRAINING = ("sft.", "grpo.")
_DATA_METADATA = ("labeller", "origin", "licence")


@dataclass(frozen=True)
class Side:
    """One side of a comparison: a spec and the evaluation setup of its scores.

    Without scores, the spec's own is used.
    """

    name: str
    contract: Contract
    setup: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Confound:
    field: str
    values: Mapping[str, Any]

    @property
    def title(self) -> str:
        return f"the data's teacher (`{LABELLER}`)" if self.field == LABELLER else f"`{self.field}`"

    @property
    def training_fields(self) -> list[str]:
        """The training fields through which one built-in scorer differs, such as the weight of a reward."""
        scorers = list(self.values.values())
        if self.field != "eval.scorer" or not all(isinstance(scorer, dict) for scorer in scorers):
            return []
        keys = dict.fromkeys(key for scorer in scorers for key in scorer)
        differing = [key for key in keys if len({canonical(scorer.get(key)) for scorer in scorers}) > 1]
        return differing if all(key.startswith(_OF_TRAINING) for key in differing) else []

    @property
    def own_fix(self) -> str | None:
        """The fix, where making the arms agree in the field is not it."""
        if not self.training_fields:
            return None
        return (
            'Give every arm the same scorer, in the base spec: `eval: {scorer: {function: "FILE.py:NAME"}}`, which '
            "may be one of the rewards, or a built-in one such as `exact_match`."
        )

    @property
    def message(self) -> str:
        if fields := self.training_fields:
            return (
                f"The held-out `{next(iter(self.values.values()))['builtin']}` score is computed with "
                f"{join_words((f'`{field}`' for field in fields), 'and', most=3)}, in which the arms differ. Their "
                "scores would be on different scales."
            )
        names_by_value: dict[str, list[str]] = {}
        for name, value in self.values.items():
            names_by_value.setdefault(canonical(value), []).append(name)
        groups = names_by_value.values()
        parts = (f"{format_value(self.values[names[0]])} in {join_words(names, 'and', most=4)}" for names in groups)
        return f"{self.title[0].upper()}{self.title[1:]} differs: {'; '.join(parts)}."


def covers(names: Sequence[str], field: str) -> bool:
    """Whether a field is one of `names`, or inside one. Varying the data does not cover its labeller."""
    if field == LABELLER:
        return any(name.endswith(".labeller") for name in names)
    return any(field == name or field.startswith(f"{name}.") for name in names)


def confounds(sides: Sequence[Side], vary: Sequence[str]) -> list[Confound]:
    """Every difference in the experiment outside `vary`. The seed is not a confound."""
    first = sides[0].contract
    changes = [change for side in sides[1:] for change in diff(first, side.contract, texts=False).changes]
    changed = [change.field for change in changes if change.kind == "experiment"]
    unpinned = [field for side in sides for field in side.contract.pinned]
    fields = [field for field in dict.fromkeys([*changed, *unpinned]) if _affects_training(field)]
    found = [Confound(field, {side.name: _field_value(side.contract, field) for side in sides}) for field in fields]
    found.append(Confound(LABELLER, {side.name: _labellers(side.contract) for side in sides}))
    scored = {side.name: table for side in sides if (table := _evaluation_setup(side))}
    for field in dict.fromkeys(field for table in scored.values() for field in table):
        found.append(Confound(field, {name: table.get(field) for name, table in scored.items()}))
    found = [c for c in found if len(set(map(canonical, c.values.values()))) > 1 and not covers(vary, c.field)]
    sections = tuple(f"{c.field}." for c in found if set(map(canonical, c.values.values())) == {"true", "null"})
    return [c for c in found if not c.field.startswith(sections)]  # a section that one side lacks is named once


def varied_values(side: Side, vary: Sequence[str]) -> dict[str, Any]:
    """The values of the varied fields, which decide a run's arm."""
    contract = side.contract
    kept = (path for path, entry in contract.entries.items() if entry.kind != "label" and covers(vary, path))
    values = {path: _field_value(contract, path) for path in kept if not path.endswith(_DATA_METADATA)}
    values |= {path: value for path, value in _evaluation_setup(side).items() if covers(vary, path)}
    return values | ({LABELLER: _labellers(contract)} if covers(vary, LABELLER) else {})


def _field_value(contract: Contract, field: str) -> Any:
    """A field's value for comparison. A source that is not pinned yet is identified by its path."""
    entry, pinned = contract.entries.get(field), contract.pinned.get(field)
    if entry and isinstance(pinned, Source | Function) and entry.value.get("sha256", "") is None:
        return {
            "path": display_path(
                contract.local(pinned.location if isinstance(pinned, Source) else pinned.function or "")
            )
        }
    return entry.value if entry else None


def _labellers(contract: Contract) -> list[str] | None:
    return sorted({source.labeller for source in contract.spec.data.train if source.labeller}) or None


def _evaluation_setup(side: Side) -> dict[str, Any]:
    """The evaluation setup by field. Training settings that the scorer uses, such as rewards, count as part of it."""
    spec, setup = side.contract.spec, side.setup
    if setup is None:
        setup = Scoring.of(side.contract).setup if spec.eval or spec.data.held_out_fields() else {}
    table = {path: value for path, value in setup.items() if path.startswith(("eval.", "data.eval"))}
    if from_training := {path: value for path, value in setup.items() if path.startswith(_OF_TRAINING)}:
        table["eval.scorer"] = {**table["eval.scorer"], **from_training}
    return table


def score_scale(side: Side) -> dict[str, Any]:
    """The settings that must be equal for two scores to be comparable."""
    return {field: value for field, value in _evaluation_setup(side).items() if covers(_SCALE, field)}


def consequences(sides: Sequence[Side]) -> Iterator[tuple[str, list[Any]]]:
    """Derived values that differ, such as the number of steps, with each side's value."""
    diffs = [{c.name: c for c in diff(sides[0].contract, side.contract, texts=False).consequences} for side in sides]
    for name, seen in {name: c for table in diffs for name, c in table.items()}.items():
        if name in ("steps", "epochs", "rows", "adapter scale"):
            yield name, [table[name].after if name in table else seen.before for table in diffs]


def format_value(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return " + ".join(value)
    if isinstance(value, dict) and all(isinstance(item, str) for item in value.values()):
        return " ".join(item[:12] if key in ("sha256", "revision") else item for key, item in value.items()) or "{}"
    if value is None or isinstance(value, str):
        return "not set" if value is None else value
    text = re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28,52}\b", r"\1", dumps(value))
    return text if len(text) <= _MAX_CHARACTERS else f"{text[: _MAX_CHARACTERS - 1]}…"


def _affects_training(field: str) -> bool:
    describes_data = field.startswith("data.") and field.endswith(_DATA_METADATA)
    if covers(("eval.early_stopping", "eval.export", "eval.every"), field):  # they choose the exported step
        return True
    return field != "seed" and not describes_data and not covers(("eval", "data.eval", "data.extra_eval"), field)
