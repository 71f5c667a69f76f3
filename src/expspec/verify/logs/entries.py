"""What the readers of logs produce."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path
from expspec.verify.steps.metrics import Row

LOG_READABLE = Rule(
    "log-readable",
    reason="Weights can move without learning anything. Only the log shows whether the steps had a signal.",
    fix="Keep trainer_state.json beside the weights: it is in every checkpoint, and trainer.save_state() writes it.",
)


@dataclass(frozen=True)
class Start:
    """A sign that a trainer was launched. The rows after it belong to another launch than those before it."""


@dataclass(frozen=True)
class Crash:
    """An error that ended the process. `text` is the log's own, and may hold secrets."""

    text: str
    line: int | None = None


Entry = Row | Start | Crash


@dataclass
class LogFile:
    """What is found in a log besides its entries. `state` has the top-level keys of a trainer_state.json."""

    path: Path
    state: dict[str, Any] = field(default_factory=dict)
    damaged: list[int] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    is_console: bool = False


def unreadable(path: Path, problem: str, fix: str = LOG_READABLE.fix, line: int | None = None) -> RuleViolation:
    return RuleViolation(LOG_READABLE.fail(f"{path.name} {problem}.", file=display_path(path), line=line, fix=fix))
