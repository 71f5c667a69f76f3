"""Reading and writing a model's lineage, which is stored in a run's record and in the model's folder."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from expspec.core.errors import RuleViolation
from expspec.core.hashing import sha256_file
from expspec.core.jsonio import digest_of, dumps, write_atomic
from expspec.core.rules import Rule
from expspec.core.stored import parse_stored
from expspec.core.text import decode, display_path
from expspec.record.names import LINEAGE, MODEL, RECORD

if TYPE_CHECKING:
    from expspec.record.events import Lineage

FORMAT = 1
VERDICT = ".verdict.json"
"""Written by `verify`, after the export. It is hidden so that it is no part of the folder's pin."""

ANCESTORS_VERIFIED = Rule(
    "ancestors-verified",
    reason="A run that starts from another run, or uses it as a teacher, inherits whatever went wrong there.",
    fix="Use a run that passed `expspec verify`.",
)
LINEAGE_INTACT = Rule(
    "lineage-intact",
    reason="A model's lineage.json has the hashes of its weights, and is not valid for any other weights.",
    fix=f"Restore the folder. If the weights were changed on purpose, delete {LINEAGE} and declare their `lineage`.",
)


@dataclass(frozen=True)
class Data:
    """Data that a model was trained on."""

    name: str
    revision: str | None = None
    file: str | None = None
    sha256: str | None = None
    origin: str | None = None
    licence: str | None = None
    labeller: str | None = None


class Parent(NamedTuple):
    relation: Literal["base", "adapter", "teacher", "merged", "declared"]
    model: "Model"


@dataclass(frozen=True, eq=False)
class Model:
    """A model, and through `parents` all that it descends from.

    An `outside` model is one that expspec did not make. `repo`, `revision` and `sha256` are how its child found it.
    `digest` and `verdict` are a run's; `settings` are a merge's. Where `ancestors_declared` or `data_declared`, a
    spec's author has declared the ancestors or data that are not recorded, for this model and all its ancestors.
    """

    name: str
    kind: Literal["run", "merge", "outside"]
    role: str | None = None
    method: str | None = None
    repo: str | None = None
    revision: str | None = None
    sha256: str | None = None
    digest: str | None = None
    verdict: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    data: tuple[Data, ...] = ()
    parents: tuple[Parent, ...] = ()
    ancestors_declared: bool = False
    data_declared: bool = False
    purpose: str | None = None
    """`smoke` for the random model of a smoke test."""

    @cached_property
    def id(self) -> str:
        return digest_of(self._own_json())[:16]

    def descents(self) -> Iterator[tuple[Parent, ...]]:
        """For each ancestor, once and depth first, the links that lead from this model to it."""
        seen = set()
        pending: list[tuple[Parent, ...]] = [(parent,) for parent in reversed(self.parents)]
        while pending:
            links = pending.pop()
            if links[-1].model.id not in seen:
                seen.add(links[-1].model.id)
                yield links
                pending += [(*links, parent) for parent in reversed(links[-1].model.parents)]

    @property
    def ancestors(self) -> list["Model"]:
        return [links[-1].model for links in self.descents()]

    def to_json(self) -> dict[str, Any]:
        """This model first, then each ancestor once; parents are named by `id`."""
        return {"models": [{"id": model.id, **model._own_json()} for model in (self, *self.ancestors)]}

    def _own_json(self) -> dict[str, Any]:
        own = {f.name: getattr(self, f.name) for f in fields(self)}
        own["data"] = [{key: value for key, value in asdict(data).items() if value} for data in self.data]
        own["parents"] = [{"relation": relation, "id": model.id} for relation, model in self.parents]
        return {key: value for key, value in own.items() if value}


def read_lineage(folder: Path) -> Model | None:
    """Read the lineage of a run folder, an exported model or a merge. None if it has none.

    Raises `RuleViolation` if it is damaged.
    """
    if event := _recorded_lineage(folder):
        return replace(_parsed(event.models, folder / RECORD), verdict=stored_verdict(folder / MODEL))
    if not (folder / LINEAGE).is_file():
        return None
    model = _parsed(_read(folder / LINEAGE).get("models"), folder / LINEAGE)
    return replace(model, verdict=stored_verdict(folder)) if model.kind == "run" else model


def write_lineage(folder: Path, model: Model, hashes: Mapping[str, str]) -> None:
    """Store the lineage in a model's folder, with the hashes of the weight files among `hashes`."""
    weights = {name: digest for name, digest in hashes.items() if name.endswith(".safetensors")}
    write_atomic(folder / LINEAGE, dumps({"format": FORMAT, "weights": weights, **model.to_json()}, indent=2) + "\n")


def weights_described(folder: Path) -> Any:
    """The SHA-256 of each weight file, according to the folder's lineage."""
    return _read(folder / LINEAGE).get("weights")


def keep_verdict(folder: Path, verdict: str) -> None:
    """Store a run's verdict with its model, for runs that start from it. A read-only folder is skipped."""
    with contextlib.suppress(OSError):
        known = stored_verdict(folder)
        # `unverified`, as when the base was deleted since, does not replace an earlier verdict.
        if known is None or verdict not in (known, "unverified"):
            write_atomic(folder / VERDICT, dumps({"verdict": verdict, "lineage": sha256_file(folder / LINEAGE)}) + "\n")


def stored_verdict(folder: Path) -> str | None:
    with contextlib.suppress(RuleViolation, OSError):
        kept = _read(folder / VERDICT)
        if kept.get("lineage") == sha256_file(folder / LINEAGE):
            return str(kept.get("verdict"))
    return None


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(decode(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise _damaged(path, "it is not valid JSON", getattr(error, "lineno", None)) from None
    if not isinstance(content, dict) or content.get("format", FORMAT) != FORMAT:
        raise _damaged(path, "it has a format that this expspec does not know")
    return content


@dataclass(frozen=True)
class _Link:
    relation: Literal["base", "adapter", "teacher", "merged", "declared"]
    id: str


@dataclass(frozen=True)
class _Node:
    """A stored model's place in the graph."""

    id: str
    parents: tuple[_Link, ...] = ()


def _parsed(entries: Any, path: Path) -> Model:
    @functools.cache
    def model(key: str) -> Model:
        node, entry = stored[key]
        parents = tuple(Parent(link.relation, model(link.id)) for link in node.parents)
        return replace(parse_stored(Model, entry | {"parents": ()}), parents=parents)

    try:
        nodes = parse_stored(list[_Node], entries)
        stored = {node.id: (node, entry) for node, entry in zip(nodes, entries, strict=True)}
        return model(nodes[0].id)
    except (ValueError, LookupError, RecursionError):
        raise _damaged(path, "it is not as expspec writes it") from None


def _damaged(path: Path, cause: str, line: int | None = None) -> RuleViolation:
    return RuleViolation(
        LINEAGE_INTACT.fail(f"The lineage cannot be read: {cause}.", file=display_path(path), line=line)
    )


def _recorded_lineage(folder: Path) -> "Lineage | None":
    """The event models are slow to import, so a folder without a record does not load them."""
    if not (folder / RECORD).is_file():
        return None
    from expspec.record.events import Lineage
    from expspec.record.reader import read_record

    record = read_record(folder)
    return record.last(Lineage) if record else None
