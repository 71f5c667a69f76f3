"""What a log or a run record says about the course of training."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from expspec.core.findings import Finding, Table, Updates
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words, pluralize
from expspec.verify.audit.entries import Log
from expspec.verify.audit.logs import LOG_READABLE
from expspec.verify.audit.signal import NOT_FINITE, Signal, read_signal
from expspec.verify.audit.statistics import Logged, log_statistics, loss_findings

HAS_SIGNAL = Rule(
    "log-shows-signal",
    reason="A trainer exits with 0 after steps that could teach nothing: equal rewards, masked labels, a rate of 0.",
    fix="Mend the cause that the message names, and train again.",
)
MOSTLY_SIGNAL = Rule(
    "log-shows-steady-signal",
    reason="Momentum moves the weights on every step, so a run with signal on few steps looks like a whole one.",
    fix="Mend the cause that the message names, or count the run as the shorter one that it is.",
)
ENDS_FINITE = Rule(
    "log-ends-finite",
    reason="A few skipped fp16 steps are normal. Gradients that never recover are not; the loss is then logged as 0.",
    fix="Go back to the last finite checkpoint; lower the learning rate, or use bf16 in place of fp16.",
)
RAN_THROUGH = Rule(
    "record-shows-end",
    reason="A run that was stopped or crashed left a part of its work, however healthy that part is.",
    fix="Mend the cause, or continue the run with `expspec run --resume`.",
)


@dataclass(frozen=True)
class Course:
    """`phrase` sums up a healthy course, as in '18 of 20 steps had signal'."""

    findings: list[Finding]
    phrase: str = ""
    updates: Updates | None = None
    tables: list[Table] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)


def judge_log(log: Log, *, moved: bool, max_grad_norm: float | None) -> Course:
    """`moved`: the saved weights are known to differ from the base."""
    signal = read_signal(log)
    if moved:
        signal.effective, signal.plausible = signal.effective + signal.plausible, 0
    every_step = log.numbered and len(log.entries) == log.steps
    phrase = f"{signal.effective:,} of {pluralize(signal.steps, 'step' if log.numbered else 'logged step')} had signal"
    if signal.causes and not every_step and log.numbered:
        phrase = f"about {phrase}"
    elif not every_step:
        phrase = f"all {pluralize(len(log.entries), 'logged step')} had signal" if not signal.causes else phrase
    if log.planned and log.numbered and log.steps < log.planned:
        phrase += f" (the log ends at step {log.steps:,} of {log.planned:,})"
    file = display_path(log.path)
    findings = [*signal_findings(signal, log.steps, phrase, file), *ending_findings(log.entries, log.has_rewards, file)]
    findings += loss_findings(log.entries)
    if log.damaged:
        message = f"{pluralize(len(log.damaged), 'line')} of the log cannot be read: {join_words(log.damaged, 'and')}."
        findings.append(LOG_READABLE.warn(message, file=file, line=log.damaged[0], fix="The rest was judged."))
    certain = not (signal.plausible or signal.doubt) and (every_step or (signal.causes and not signal.effective))
    table, details = log_statistics(log.entries, max_grad_norm)
    updates = Updates(log.steps, None if log.steps else 0, signal.effective if certain else None)
    return Course(findings, phrase, updates if log.numbered else None, [table] if table.rows else [], details)


def signal_findings(signal: Signal, steps: int, phrase: str, file: str) -> Iterator[Finding]:
    if not steps:
        fix = "Check that the data holds at least one whole batch (for GRPO, one rollout of prompts)."
        yield HAS_SIGNAL.fail("The run took 0 steps.", file=file, fix=fix, observed=0)
    elif not signal.steps:
        message = f"None of the {pluralize(steps, 'step')} was logged, so nothing shows whether they had signal."
        yield HAS_SIGNAL.unverified(message, file=file, fix="Set logging_steps below the number of steps; 1 is best.")
    elif not signal.effective and not signal.plausible:
        reason, fix = _main_cause(signal)
        yield HAS_SIGNAL.fail(
            f"No effective update in {pluralize(signal.steps, 'step')}: {reason}.", file=file, fix=fix, observed=0
        )
    elif not signal.effective:
        message = "The log shows no step with both a gradient and a learning rate, and no clear fall of the loss."
        yield HAS_SIGNAL.unverified(message, file=file, fix="Audit the weights too, against --base.")
    elif signal.doubt:
        fix = "Check that completions of one prompt get different rewards. `expspec run` records that for each group."
        yield HAS_SIGNAL.unverified(signal.doubt, file=file, fix=fix)
    else:
        yield HAS_SIGNAL.ok(f"{sentence(phrase)}.", file=file, observed=signal.effective)
        if 2 * (signal.effective + signal.plausible) < signal.steps:
            reason, fix = _main_cause(signal)
            message = f"Only {phrase}. On the others, {reason}."
            yield MOSTLY_SIGNAL.warn(message, file=file, fix=fix, observed=signal.effective / signal.steps)


def sentence(phrase: str) -> str:
    return phrase[:1].upper() + phrase[1:]


def _main_cause(signal: Signal) -> tuple[str, str]:
    (first, most), *others = signal.causes.most_common(2)
    reason = first.text
    if others:
        reason += f" ({pluralize(most, 'step')}), or {others[0][0].text} ({others[0][1]:,})"
    return reason, first.fix or HAS_SIGNAL.fix


def ending_findings(steps: Sequence[Logged], zero_loss_is_normal: bool, file: str) -> Iterator[Finding]:
    def is_broken(step: Logged) -> bool:
        return not math.isfinite((step.loss or 0.0) if step.grad_norm is None else step.grad_norm)

    broken = list(itertools.takewhile(is_broken, reversed(steps)))
    loss = broken[0].loss if broken else None
    lost = loss is not None and (math.isnan(loss) or (loss == 0 and not zero_loss_is_normal))
    if len(broken) >= 3 or lost:
        message = f"From step {broken[-1].step:,} to the end, {NOT_FINITE.text}."
        yield ENDS_FINITE.fail(message, file=file)
    elif broken and steps[-1].step - (steps[-len(broken) - 1].step if len(broken) < len(steps) else 0) > len(broken):
        yield ENDS_FINITE.warn(f"At the last logged step, {NOT_FINITE.text}.", file=file, fix="Audit the weights.")
    elif steps:
        yield ENDS_FINITE.ok("The gradient did not stay non-finite.")
