"""The rules on a series of steps. `verify` and `audit` apply the same ones, some under different ids."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words, pluralize
from expspec.record.series import Series, SeriesStep
from expspec.verify.health.curves import Curves
from expspec.verify.health.groups import learnt_despite_idle_steps
from expspec.verify.steps.signal import NOT_FINITE, Signal

if TYPE_CHECKING:
    from expspec.spec.expect import Expect

ENDS_FINITE = Rule(
    "log-ends-finite",
    reason="A few skipped fp16 steps are normal, but a gradient that stays NaN is not. The loss is then logged as 0.",
    fix="Go back to the last finite checkpoint; lower the learning rate, or use bf16 instead of fp16.",
)

_LOW_EFFECTIVE_SHARE = 0.5
_NON_FINITE_ENTRIES = 3


@dataclass(frozen=True)
class RuleNames:
    """The rules under which a command reports the checks that have two ids, and its words for a run without updates."""

    has_updates: Rule
    enough_updates: Rule
    complete: Rule
    no_update: str


def check_updates(
    series: Series, signal: Signal, names: RuleNames, expect: "Expect | None" = None, *, finished: bool = True
) -> Iterator[Finding]:
    """Check that enough steps were effective: one, unless `expect` asks for more. Only a `finished` run can fail."""
    rule, effective, summary = names.has_updates, signal.effective, describe(series, signal)
    min_updates, min_share = (expect.min_updates, expect.min_effective_share) if expect else (1, None)
    file = None if expect else display_path(series.path)
    where: dict[str, Any] = {"field": "expect.min_updates", "expected": min_updates} if expect else {"file": file}
    if not series.steps_taken:
        fix = "Check that the data has at least one full batch (for GRPO, one rollout of prompts)."
        yield rule.fail("The run took 0 steps.", fix=fix, observed=0, **where)
    elif not signal.steps:
        message = f"None of the {pluralize(series.steps_taken, 'step')} was logged, so they cannot be checked."
        yield rule.unverified(message, fix="Set logging_steps below the number of steps; 1 is best.", **where)
    elif not effective and signal.plausible:
        message = "The log shows no step with both a gradient and a learning rate, and no clear fall of the loss."
        yield rule.unverified(message, fix="Audit the weights too, against --base.", **where)
    elif effective and signal.doubt:
        fix = "Check that completions of one prompt get different rewards. `expspec run` records that for each group."
        yield rule.unverified(signal.doubt, fix=fix, **where)
    else:
        cause, cause_fix = _main_causes(signal)
        if effective >= min_updates:
            yield rule.ok(f"{capitalized(summary)}.", observed=effective, **where)
        elif finished and effective:
            yield rule.fail(f"{summary}, and the contract asks for {min_updates:,}.", observed=effective, **where)
        elif finished:
            message = f"{names.no_update} in {pluralize(signal.steps, 'step')}: {cause}."
            yield rule.fail(message, fix=cause_fix or rule.fix, observed=0, **where)
        rule, share = names.enough_updates, effective / signal.steps
        if finished and effective and min_share and share < min_share:
            message = f"{summary}, under the {min_share:.0%} that the contract asks for. On the others, {cause}."
            yield rule.fail(message, field="expect.min_effective_share", expected=min_share, observed=share)
        elif effective and effective + signal.plausible < _LOW_EFFECTIVE_SHARE * signal.steps:
            if learnt_despite_idle_steps(Curves(series), effective, signal.steps):
                return
            message = f"Only {summary}. On the others, {cause}."
            yield rule.warn(message, file=file, fix=cause_fix or rule.fix, observed=share)


def check_ends_finite(series: Series) -> Iterator[Finding]:
    """Check that the gradient did not stay NaN or infinite up to the last step."""

    def is_non_finite(step: SeriesStep) -> bool:
        return not math.isfinite((step.loss or 0.0) if step.grad_norm is None else step.grad_norm)

    steps, file = series.steps, display_path(series.path)
    tail = list(itertools.takewhile(is_non_finite, reversed(steps)))
    if tail:
        # transformers logs a NaN loss as 0. A record has the real loss, and in GRPO a loss of 0 is normal.
        loss, zero_means_nan = tail[0].loss, not (series.is_record or series.has_rewards)
        if (
            len(tail) >= _NON_FINITE_ENTRIES
            or (loss is not None and math.isnan(loss))
            or (loss == 0 and zero_means_nan)
        ):
            yield ENDS_FINITE.fail(f"From step {tail[-1].step:,} to the end, {NOT_FINITE.text}.", file=file)
            return
        last_finite = steps[-len(tail) - 1].step if len(tail) < len(steps) else 0
        if steps[-1].step - last_finite > len(tail):
            yield ENDS_FINITE.warn(f"At the last logged step, {NOT_FINITE.text}.", file=file, fix="Audit the weights.")
            return
    if steps:
        yield ENDS_FINITE.ok("The gradient did not stay non-finite.")


def check_complete(series: Series, names: RuleNames) -> Iterator[Finding]:
    """Check for unreadable lines and missing steps. They make a record unverified; in a log they only warn."""
    rule, file, damaged = names.complete, display_path(series.path), series.damaged_lines
    restore = "Restore record.jsonl from where the job wrote it."
    numbers, expected = [step.step for step in series.steps], series.expected_steps
    if damaged:
        source = "record" if series.is_record else "log"
        message = f"{pluralize(len(damaged), 'line')} of the {source} cannot be read: {join_words(damaged, 'and')}."
        if series.is_record:
            yield rule.unverified(message, file=file, line=damaged[0], fix=restore)
        else:
            yield rule.warn(message, file=file, line=damaged[0], fix="The other lines were checked.")
    elif expected is not None and numbers != list(expected[: len(numbers) + 1]):
        # A damaged step number can be huge, so the search for gaps is bounded.
        span = range(expected.start, max(expected.stop, *numbers))[: 2 * len(numbers) + 10]
        missing = sorted(set(span) - set(numbers))
        problem = f"lacks step {join_words(missing, 'and')}" if missing else "has steps twice or out of order"
        yield rule.unverified(f"The record {problem}.", file=file, fix=restore)


def describe(series: Series, signal: Signal) -> str:
    """The count of effective steps as a clause, such as '18 of 20 steps had signal'."""
    counts = f"{signal.effective:,} of {pluralize(signal.steps, 'step' if series.numbered else 'logged step')}"
    if series.is_record:
        return f"{counts} {'was' if signal.effective == 1 else 'were'} effective"
    if not series.has_every_step and not signal.causes:
        counts = f"all {pluralize(len(series.steps), 'logged step')}"
    elif not series.has_every_step and series.numbered:
        counts = f"about {counts}"
    if series.planned_steps and series.numbered and series.steps_taken < series.planned_steps:
        return f"{counts} had signal (the log ends at step {series.steps_taken:,} of {series.planned_steps:,})"
    return f"{counts} had signal"


def capitalized(clause: str) -> str:
    return clause[:1].upper() + clause[1:]


def _main_causes(signal: Signal) -> tuple[str, str | None]:
    """The one or two most common reasons why steps were not effective, and the fix for the first."""
    match signal.causes.most_common(2):
        case [(first, count), (second, second_count)]:
            return f"{first.text} ({pluralize(count, 'step')}), or {second.text} ({second_count:,})", first.fix
        case [(only, _)]:
            return only.text, only.fix
    return "", None
