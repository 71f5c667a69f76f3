"""Exceptions that the command line prints as a message, without a traceback."""

from collections.abc import Sequence
from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.rules import Rule

CAN_START = Rule(
    "command-can-start",
    reason="The command could not start: an argument is wrong, or an input is missing or unreadable.",
    fix="Check the path or argument that the message names.",
)


class ExpspecError(Exception):
    """The work could not start. `findings` says why; the command line exits with 2."""

    def __init__(
        self, message: str, *, fix: str | None = None, file: Path | str | None = None, line: int | None = None
    ) -> None:
        super().__init__(message)
        self.fix = fix
        self.findings: Sequence[Finding] = [
            CAN_START.fail(message, fix=fix, file=None if file is None else str(file), line=line)
        ]


def as_own_error(error: ExpspecError | OSError) -> ExpspecError:
    if isinstance(error, ExpspecError):
        return error
    return ExpspecError(f"{error.strerror or error}.", file=error.filename)


class RuleViolation(ExpspecError):
    """One or more rules failed."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(finding.message for finding in findings), fix=findings[0].fix)
        self.findings = findings


class SpecError(RuleViolation):
    """A spec is malformed. `findings` lists every error with its position."""
