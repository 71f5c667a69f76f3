"""Checks that vLLM, which has its own copy of the weights, sampled from the policy being trained."""

from collections.abc import Iterator
from statistics import median

from expspec.core.text import pluralize
from expspec.plan.vllm import GAP_WINDOW, SAMPLER_AGREES, gaps, too_far_apart
from expspec.verify.context import Result, RunContext, check

_FIELD = "target.vllm.max_logprob_gap"


@check(order=18)
def sampler_matches_trainer(context: RunContext) -> Iterator[Result]:
    """Check the log-probability gap against this spec's limit or, if it has no vLLM, the launched spec's."""
    launched = context.launched.spec.target.vllm
    if launched is None or not context.steps:
        return
    bound, measured = (context.spec.target.vllm or launched).max_logprob_gap, gaps(context.steps)
    if not measured:
        if bound is not None:
            message = "The record does not compare the trainer's and vLLM's log-probabilities."
            yield SAMPLER_AGREES.unverified(
                message, fix="Launch it again with TRL's vLLM importance sampling correction on.", field=_FIELD
            )
        return
    typical, (worst_step, worst) = median(gap for _, gap in measured), max(measured, key=lambda item: item[1])
    yield {"logprob_gap": {"median": typical, "max": worst, "steps": len(measured)}}
    if bound is None or (context.stop and context.stop.rule == SAMPLER_AGREES.id):
        return
    windows = (measured[first : first + GAP_WINDOW] for first in range(max(1, len(measured) - GAP_WINDOW + 1)))
    details = {"field": _FIELD, "expected": bound}
    if failure := next(filter(None, (too_far_apart(window, bound) for window in windows)), None):
        yield failure
    elif worst > bound:
        message = f"At step {worst_step:,} the log-probabilities were {worst:.3g} apart; the median is {typical:.3g}."
        yield SAMPLER_AGREES.warn(message, observed=worst, **details)
    else:
        message = f"Over {pluralize(len(measured), 'step')} the log-probabilities were at most {worst:.3g} apart."
        yield SAMPLER_AGREES.ok(message, observed=worst, **details)
