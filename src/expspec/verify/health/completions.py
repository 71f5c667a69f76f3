"""Rules on the sampled completions: whether they end, and whether they differ."""

from collections import Counter
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.verify.health.curves import MIN_VALUES, Curve, Curves
from expspec.verify.health.groups import MOST_GROUPS
from expspec.verify.health.progress import task_solved
from expspec.verify.steps.truncation import FIX, SHORT_COMPLETION, length_limit

FINISH = Rule(
    "completions-finish",
    reason="A truncated completion is scored without its answer, and never teaches the model to stop.",
    fix=FIX,
)
DIFFER = Rule(
    "completions-differ",
    reason="GRPO learns from the differences within a group, and copies of one completion have none.",
    fix="Raise the temperature, loosen top-k and top-p, and check that requests do not share a fixed sampling seed.",
)
DEPEND_ON_PROMPT = Rule(
    "answers-depend-on-prompt",
    reason="A model that gives one answer to every prompt has found a shortcut in the reward, and ignores its input.",
    fix="Read that answer, and change the reward so that it does not pay. Balance the labels if it is the commonest.",
)

# Healthy runs on long answers lose up to about a third of their completions.
_MOSTLY_TRUNCATED = 0.5
# A limit of a few tokens is how a short answer is cut out, so it is a fault only if practically nothing ends.
_NONE_END = 0.98
# If the completions that end have 80% of the limit or less, a mean length of 90% means that half were truncated.
_MEAN_NEAR_LIMIT = 0.9
# Above the share of the commonest label in all but very unbalanced data.
_ONE_ANSWER = 0.9


def check_truncation(curves: Curves) -> Iterator[Finding]:
    truncated, length = curves["truncated"], curves["length"]
    if truncated.is_long:
        is_short = bool(length) and length.second_half.mean <= SHORT_COMPLETION
        limit = _NONE_END if is_short else _MOSTLY_TRUNCATED
        if cut := curves.still_above(truncated, limit, _last(truncated)):
            message = f"{cut.mean:.0%} of the completions were truncated at the length limit, in {curves.during(cut)}."
            yield FINISH.warn(message, steps=cut.steps, expected=limit, observed=cut.mean)
    elif length.is_long and (tokens := length_limit(length.values)):
        least = _MEAN_NEAR_LIMIT * tokens
        if cut := length.still_above(least, _last(length)):
            message = (
                f"Most completions were truncated: their mean length was {cut.mean:,.0f} tokens in "
                f"{curves.during(cut)}, and the length limit seems to be {tokens:,}."
            )
            yield FINISH.warn(message, steps=cut.steps, expected=least, observed=cut.mean)


def check_copies(curves: Curves) -> Iterator[Finding]:
    copied = curves["copied_groups"]
    if not copied.is_long or not (late := curves.still_above(copied, MOST_GROUPS)):
        return
    has_converged = copied.start.mean < MOST_GROUPS and task_solved(curves)
    if not has_converged:
        message = f"{late.mean:.0%} of the groups were identical copies of one completion, in {curves.during(late)}."
        yield DIFFER.warn(message, steps=late.steps, expected=MOST_GROUPS, observed=late.mean)


def check_one_answer(curves: Curves) -> Iterator[Finding]:
    if not curves["same_answer"].is_long:
        return
    last = curves["same_answer"] if curves.is_sample else _last(curves["same_answer"])
    shares: Counter[float | None] = Counter()
    for entry, share in zip(last.entries, last.values, strict=True):
        shares[entry.answer_id] += share  # type: ignore[assignment]
    if (share := max(shares.values()) / len(last)) >= _ONE_ANSWER:
        message = (
            f"The model gave the same answer to every prompt: {share:.0%} of all completions in "
            f"{curves.during(last)} were identical."
        )
        yield DEPEND_ON_PROMPT.warn(message, steps=last.steps, expected=_ONE_ANSWER, observed=share)


def _last(curve: Curve) -> Curve:
    """The end of a curve, with enough batches that a few odd prompts do not decide."""
    return curve[-max(MIN_VALUES, len(curve.end)) :]
