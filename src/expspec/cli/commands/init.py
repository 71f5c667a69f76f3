import enum
import shlex
from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, finish
from expspec.core.findings import Report
from expspec.core.text import display_path, join_words

_NEXT = {
    "preview": "what the model is fed",
    "smoke": "whether the job runs",
    "probe": "whether the reward has signal",
    "run": "train, and verify",
}


class Method(enum.StrEnum):
    grpo = "grpo"
    sft = "sft"


def command(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write. Default: here.")] = Path(),
    method: Annotated[Method, typer.Option(case_sensitive=False, help="The training method.")] = Method.grpo,
    as_json: Json = False,
) -> None:
    """Write a small, pinned example experiment that runs on a CPU, as a starting point.

    \b
    Example:
      expspec init sums
      expspec smoke sums/spec.yaml
      expspec run sums/spec.yaml
    """
    from expspec.cli.starter import SPEC, write_starter

    files = write_starter(folder, method.value)
    spec = display_path(folder / SPEC)
    steps = {name: what for name, what in _NEXT.items() if name != "probe" or method is Method.grpo}
    lines = [f"  expspec {name:<7} {shlex.quote(spec)}    # {what}" for name, what in steps.items()]
    summary = "\n".join([f"Wrote {join_words(files, 'and')}.", "Next:", *lines])
    finish(Report([], summary, details={"spec": spec, "files": files}), as_json)
