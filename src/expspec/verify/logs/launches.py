"""Joining the entries of a log into one run, although the trainer may have been launched several times."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.secrets import redact_text
from expspec.core.text import display_path, pluralize
from expspec.verify.logs.entries import Crash, Entry, LogFile, Start
from expspec.verify.steps.metrics import Row, is_training, positive_int

NO_CRASH = Rule(
    "log-shows-no-crash",
    reason="The steps before a crash can be healthy, although the run never finished or never saved its model.",
    fix="Remove the cause of the error, and resume from the last checkpoint.",
)
ONE_LAUNCH = Rule(
    "log-holds-one-launch",
    reason="A log that was appended to mixes several attempts, and the saved model comes from only one of them.",
    fix="Audit the trainer_state.json of the checkpoint that you use, or a log of one launch.",
)

# A launch resumed another if its first entry comes this many logging intervals into training.
_RESUMED_AFTER_INTERVALS = 1.5
# Older Trainers print the epoch with two decimals.
_EPOCH_ROUNDING = 0.005
_LONGEST_ERROR = 240


@dataclass
class Launch:
    """The rows that one start of a trainer logged. `last` is its latest training row."""

    rows: list[Row] = field(default_factory=list)
    last: Row | None = None
    summary: Row | None = None
    planned: int | None = None


@dataclass
class Run:
    """The last launch of a log, with the rows of the `joined` launches that it continued. Every row has a step."""

    rows: list[Row]
    summary: Row | None
    planned: int | None
    numbered: bool
    launches: int
    joined: int
    crash: Crash | None


def last_run(entries: list[Entry], until: int | None) -> Run:
    """The run with which a log ends, up to step `until`. A step that a resume repeated counts once."""
    numbered, entries = _one_kind(entries)
    key = "step" if numbered else "epoch"
    launches, crash = _split(entries, key, until)
    rows: list[Row] = []
    joined = 0
    for launch in launches:
        start = _resumed_at(launch, rows, key) if rows else None
        if start is None:
            rows, joined = launch.rows, 1
        else:
            while rows and rows[-1].get(key, start) >= start:
                rows.pop()
            rows += launch.rows
            joined += 1
    if not numbered:
        for step, row in enumerate(rows, 1):
            row.pop("epoch", None)
            row["step"] = step
    return Run(rows, launches[-1].summary, launches[-1].planned, numbered, len(launches), joined, crash)


def _one_kind(entries: list[Entry]) -> tuple[bool, list[Entry]]:
    """Whether the training rows have step numbers, and the entries without what a script printed among them."""
    training = [row for row in entries if isinstance(row, Row) and _is_step(row)]
    numbered = [row for row in training if "step" in row]
    if len(numbered) == len(training):
        is_descending = len(numbered) > 2 and all(a["step"] > b["step"] for a, b in itertools.pairwise(numbered))
        return True, entries[::-1] if is_descending and all(isinstance(row, Row) for row in entries) else entries
    unnumbered = [row for row in training if "step" not in row]
    unnumbered = [row for row in unnumbered if "loss" in row or "grad_norm" in row] or unnumbered
    kept = max(numbered, unnumbered, key=lambda rows: sum(len(row) - ("epoch" in row) for row in rows))
    dropped = set(map(id, training)) - set(map(id, kept))
    return kept is numbered, [entry for entry in entries if id(entry) not in dropped]


def _is_step(row: Row) -> bool:
    return is_training(row) and "runtime" not in row


def _split(entries: list[Entry], key: str, until: int | None) -> tuple[list[Launch], Crash | None]:
    """The launches that logged something, and the first crash since the last of them began."""
    launch, crash, has_ended = Launch(), None, False
    launches = [launch]
    for row in entries:
        if not isinstance(row, Row):
            has_ended |= isinstance(row, Start)
            crash = crash or (row if isinstance(row, Crash) else None)
            continue
        if until is not None and row.get("step", 0) > until:
            continue
        if _is_step(row):
            if launch.last is not None and (has_ended or _starts_over(row, launch.last, launch, key)):
                launch = Launch()
                launches.append(launch)
            if launch.last is None:
                crash = None
            launch.last, has_ended = row, False
        if "total" in row:
            launch.planned = positive_int(row.pop("total")) or launch.planned
        if row.pop("runtime", None) is not None:
            launch.summary = row
        else:
            _add(row, launch.rows, numbered=key == "step")
    return launches, crash


def _starts_over(row: Row, last: Row, launch: Launch, key: str) -> bool:
    if launch.summary is None:
        return key in row and key in last and row[key] < last[key]
    # Some scripts call `train` again and again, and the steps count on.
    return not (key in row and key in last and row[key] > last[key])


def _add(row: Row, rows: list[Row], *, numbered: bool) -> None:
    """Add a row to a launch. An evaluation, or a second part of a step's metrics, joins the row of its step."""
    if not numbered and is_training(row):
        rows.append(row)
    elif not numbered or "step" not in row:
        if rows and "held_out_loss" in row:
            rows[-1]["held_out_loss"] = row["held_out_loss"]
    elif rows and rows[-1]["step"] == row["step"]:
        rows[-1].update(row)
    elif is_training(row) or (len(row) > 1 and (not rows or rows[-1]["step"] < row["step"])):
        # What a new launch logged before its first step was taken for a part of the launch before it.
        while rows and rows[-1]["step"] > row["step"]:
            rows.pop()
        rows.append(row)


def _resumed_at(launch: Launch, earlier: list[Row], key: str) -> float | None:
    """The step or epoch from which a launch replaces the earlier rows. None if it started from the beginning."""
    own = [row[key] for row in launch.rows if key in row and is_training(row)]
    spaced = own if len(own) > 1 else [row[key] for row in earlier[-10:] if key in row]
    if not own or len(spaced) < 2 or not math.isfinite(own[0]):
        return None
    interval = (spaced[-1] - spaced[0]) / (len(spaced) - 1)
    return own[0] if own[0] > _RESUMED_AFTER_INTERVALS * interval + _EPOCH_ROUNDING else None


def check_launches(run: Run, log: LogFile) -> Iterator[Finding]:
    """Warn of a crash, and of launches that were left out. In console output a resume is reported too."""
    file = display_path(log.path)
    steps = [row for row in run.rows if is_training(row)]
    count = pluralize(len(steps), "logged step")
    if run.crash:
        when = f"after step {steps[-1]['step']:,}" if run.numbered and steps else f"after {count}"
        if run.summary is not None:
            when = "after training had finished"
        message = f"The log ends in a crash, {when}: {error_text(run.crash)}"
        yield NO_CRASH.warn(message, file=file, line=run.crash.line)
    if run.launches > run.joined or (run.launches > 1 and log.is_console):
        if run.joined == 1:
            checked = f"Only the last one was checked ({count})."
        else:
            which = "They" if run.joined == run.launches else f"The last {run.joined:,}"
            checked = f"{which} continue one another, and were checked as one resumed run ({count})."
        yield ONE_LAUNCH.warn(f"The log holds {run.launches:,} launches. {checked}", file=file, observed=run.launches)


def error_text(crash: Crash) -> str:
    """The error on one short line, without secrets or control characters."""
    text = " ".join(redact_text(crash.text[:20_000]).split())
    text = "".join(filter(str.isprintable, text))
    return text if len(text) <= _LONGEST_ERROR else text[:_LONGEST_ERROR] + "…"
