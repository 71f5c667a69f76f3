"""Write docs/spec.md and docs/rules.md from the code. With --check, fail if they are out of date."""

import json
import sys
import typing
from pathlib import Path

from expspec.report.catalogue import all_rules
from expspec.spec import trl_keys
from expspec.spec.base import Section, alternatives, choices_in, marker, section_in
from expspec.spec.fields import declared
from expspec.spec.model import Spec
from expspec.spec.pins import Function, Source

DOCS = Path(__file__).resolve().parents[1] / "docs"
NOTE = "<!-- Written by tools/reference.py. -->"
WORDS = {bool: "true or false", int: "integer", float: "number", str: "text"}

SPEC_INTRODUCTION = """\
A spec is one YAML file. Each field has a kind:

| kind | meaning | in the digest |
|---|---|---|
| experiment | can change the result | yes |
| execution | where and how the job runs, and what is expected of it | no |
| label | names and descriptions | no |
| pin | locates or fingerprints a source | through the source's content |

No default of an experiment field depends on the target. With `extends`, mappings merge, while lists and sources that
name a new location replace the parent's; `null` restores a default. Top-level keys that start with `x-` are ignored,
as a place for anchors. [Pins](pins.md) says how files and folders are hashed and which spellings are accepted."""


def type_of(annotation: typing.Any) -> str:
    if choices := choices_in(annotation):
        return ("integer, or " if int in alternatives(annotation) else "") + ", ".join(f"`{c}`" for c in choices)
    for option in alternatives(annotation):
        origin = typing.get_origin(option)
        if origin is tuple:
            return f"list of {type_of(typing.get_args(option)[0])}"
        if origin is dict:
            return "mapping"
        if isinstance(option, type) and issubclass(option, Section):
            shared = next((base for base in (Source, Function) if issubclass(option, base)), None)
            return f"[{shared.__name__.lower()}](#every-{shared.__name__.lower()})" if shared else "section"
        if option in WORDS:
            return WORDS[option]
    return "any"


def row(name: str, kind: str, info: typing.Any, also: str = "") -> str:
    if info.is_required():
        default = "required"
    elif info.default in (None, (), {}, "") or isinstance(info.default, Section):
        default = ""
    else:
        default = f"`{json.dumps(info.default).replace(chr(34), '')}`"
    kind = "pin" if marker(info, "pin") else kind
    cells = (f"`{name}`", type_of(info.annotation), default, kind, info.description + also)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def table(title: str, text: str, rows: list[str]) -> str:
    head = ["| field | type | default | kind | meaning |", "|---|---|---|---|---|"]
    return "\n\n".join(filter(None, [f"## {title}", text, "\n".join([*head, *rows])]))


def distinct_fields() -> tuple[list[str], dict[str, str]]:
    """The paths to describe, each declaration once, and for a section that shares fields, where those are."""
    fields, first, paths, shared = declared(), {}, [], {}
    for path in fields:
        parent, _, name = path.rpartition(".")
        owner = section_in(fields[parent][1].annotation) if parent else Spec
        declarer = next(base for base in owner.__mro__ if name in vars(base).get("__annotations__", ()))
        if declarer in (Source, Function):
            continue
        if first.setdefault((declarer, name), parent) == parent:
            paths.append(path)
        else:
            shared[parent] = first[declarer, name]
    return paths, shared


def spec_reference() -> str:
    paths, shared = distinct_fields()
    groups: dict[str, list[str]] = {"": []}
    for path in paths:
        top = path.partition(".")[0] if "." in path else ""
        also = f" See also the fields of `{shared[path]}`." if path in shared else ""
        groups.setdefault(top, []).append(row(path, *declared()[path], also))
    parts = [table(f"`{top}`" if top else "Top level", "", rows) for top, rows in groups.items()]
    for base in (Source, Function):
        rows = [row(name, "experiment", info) for name, info in base.model_fields.items()]
        parts.append(table(f"Every {base.__name__.lower()}", base.__doc__ or "", rows))
    return "\n\n".join([NOTE, "# Spec reference", SPEC_INTRODUCTION, *parts, trl_reference()]) + "\n"


def trl_reference() -> str:
    known = trl_keys.table()
    names = [(theirs, path) for path, (_, info) in declared().items() for theirs in marker(info, "trl") or ()]
    rewards = [(name, ", ".join(f"`{arg}`" for arg in entry["args"])) for name, entry in known["rewards"].items()]
    return "\n".join(
        [
            "## `trl`\n",
            f"Any argument of TRL {known['versions']['trl']}'s `SFTConfig` or `GRPOConfig` that no field covers. It is",
            "of kind experiment, unless it concerns only logging, loading, compiling or publishing. These names are",
            "refused there in favour of a field:\n",
            "| TRL's name | field |\n|---|---|",
            *(f"| `{theirs}` | `{ours}` |" for theirs, ours in sorted(names)),
            "\nThe job sets these itself: " + ", ".join(f"`{key}`" for key in sorted(trl_keys.RESERVED)) + ".\n",
            "## Built-in rewards\n",
            "| `builtin` | `args` |\n|---|---|",
            *(f"| `{name}` | {arguments} |" for name, arguments in rewards),
        ]
    )


def rule_reference() -> str:
    introduction = "An id states what holds on a healthy input. `expspec explain RULE` prints one entry."
    cells = ((f"`{rule.id}`", rule.reason, rule.fix) for rule in all_rules().values())
    rows = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells]
    return (
        "\n\n".join(
            [NOTE, "# Rule reference", introduction, "\n".join(["| rule | why | fix |", "|---|---|---|", *rows])]
        )
        + "\n"
    )


def main() -> int:
    pages = {DOCS / "spec.md": spec_reference(), DOCS / "rules.md": rule_reference()}
    stale = [path for path, text in pages.items() if not path.exists() or path.read_text() != text]
    for path in stale:
        if "--check" in sys.argv:
            print(f"docs/{path.name} is out of date; run `python tools/reference.py`.")
        else:
            path.write_text(pages[path])
    return 1 if stale and "--check" in sys.argv else 0


if __name__ == "__main__":
    sys.exit(main())
