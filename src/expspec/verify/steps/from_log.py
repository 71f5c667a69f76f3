"""Reading another program's training log into a series of steps. The formats are in `verify.logs`."""

import itertools
from contextlib import suppress
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.record.series import HeldOutLoss, Series
from expspec.verify.logs.entries import LOG_READABLE, LogFile, unreadable
from expspec.verify.logs.formats import read_entries
from expspec.verify.logs.launches import NO_CRASH, check_launches, error_text, last_run
from expspec.verify.steps.metrics import MAX_STEP, is_training, number, positive_int, step_of
from expspec.weights.folder import read_json

__all__ = ["LOG_READABLE", "read_log"]

# The default of transformers and of every trainer built on it.
DEFAULT_MAX_GRAD_NORM = 1.0


def read_log(path: Path, until: int | None = None) -> Series:
    """Read a log, or a folder of TensorBoard event files, up to step `until`. Raises `RuleViolation`."""
    log = LogFile(path)
    run = last_run(read_entries(log), until)
    held_out = tuple(HeldOutLoss(int(row["step"]), row["held_out_loss"]) for row in run.rows if "held_out_loss" in row)
    rows = [row for row in run.rows if is_training(row)]
    if not (rows or run.summary is not None or "log_history" in log.state):
        if run.crash:
            problem = f"ends in a crash before the first logged step: {error_text(run.crash).rstrip('.')}"
            raise unreadable(path, problem, NO_CRASH.fix, run.crash.line)
        raise unreadable(path, "contains no training log")
    spans = _spans([int(row["step"]) for row in rows], positive_int(log.state.get("logging_steps")))
    steps = tuple(map(step_of, rows, spans))
    summary = None if run.summary is None else step_of(run.summary)
    last_logged = max((step.step for step in (*steps[-1:], summary) if step), default=0)
    global_step = min(positive_int(log.state.get("global_step")) or 0, until or MAX_STEP)
    return Series(
        path,
        steps,
        steps_taken=max(last_logged, global_step),
        planned_steps=positive_int(log.state.get("max_steps")) or run.planned,
        numbered=run.numbered,
        damaged_lines=tuple(log.damaged),
        summary=summary,
        max_grad_norm=_max_grad_norm(log),
        epochs=number(log.state.get("epoch")),
        save_steps=positive_int(log.state.get("save_steps")),
        held_out=held_out,
        warnings=(*check_launches(run, log), *log.warnings),
    )


def _spans(numbers: list[int], logging_steps: int | None) -> list[int]:
    """How many steps each entry covers. The first covers at most one logging interval, as a log may start late."""
    later = [after - before for before, after in itertools.pairwise(numbers)]
    first = [max(1, min(step, logging_steps or (later[0] if later else step))) for step in numbers[:1]]
    return first + later


def _max_grad_norm(log: LogFile) -> float:
    """The norm at which gradients were clipped. Only TensorBoard's events and ms-swift's args.json hold it."""
    norm = number(log.state.get("max_grad_norm"))
    if norm is None:
        with suppress(RuleViolation):
            norm = number(read_json(log.path.parent / "args.json").get("max_grad_norm"))
    return DEFAULT_MAX_GRAD_NORM if norm is None else norm
