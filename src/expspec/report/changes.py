"""A diff as text."""

from typing import TextIO

from rich.text import Text

from expspec.core.findings import Table
from expspec.diff.changes import KINDS, Diff
from expspec.report.text import cell, make_console, safe, table_text

_TITLES = {
    "experiment": "Experiment: can change the result",
    "execution": "Execution: where and how it runs",
    "label": "Labels",
}


def print_diff(diff: Diff, file: TextIO | None = None) -> None:
    console = make_console(file)
    if not diff.changes and not diff.packages:
        console.print("No difference.")
        return
    same = diff.digests[0] == diff.digests[1]
    digests = cell(diff.digests[0]) + ("" if same else f" → {cell(diff.digests[1])}")
    console.print(f"{'The same experiment' if same else 'Different experiments'} ({digests}).")
    for kind in KINDS:
        if rows := [(c.field, f"{cell(c.before)} → {cell(c.after)}") for c in diff.changes if c.kind == kind]:
            console.print(Text("\n") + table_text(Table(_TITLES[kind], ("", ""), rows)))
    if rows := [(change.name, f"{change.before} → {change.after}") for change in diff.packages]:
        console.print(Text("\n") + table_text(Table("Package versions: can change the result", ("", ""), rows)))
    if diff.consequences:
        console.print(Text("\nConsequences", "bold"))
        for consequence in diff.consequences:
            console.print(f"  {consequence.name} {cell(consequence.before)} → {cell(consequence.after)}")
    for change in diff.changes:
        if change.text:
            console.print(Text(f"\n{change.field}", "bold"))
            for line in change.text.split("\n"):
                console.print(Text(f"  {safe(line)}", {"+": "green", "-": "red", "@": "cyan"}.get(line[:1], "")))
