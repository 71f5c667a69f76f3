"""Checks that vLLM, which has its own copy of the weights, sampled from the policy being trained."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from expspec.core.text import pluralize
from expspec.plan.methods import method_of
from expspec.plan.vllm import (
    CLEAR_UPDATE,
    GAP_WINDOW,
    SAMPLER_AGREES,
    SAMPLER_UPDATED,
    gaps,
    missed_update,
    too_far_apart,
)
from expspec.record.events import SamplerWatched, WeightSync
from expspec.verify.context import Result, RunContext, check

_FIELD = "target.vllm.max_logprob_gap"


@check(order=17)
def sampler_gets_updates(context: RunContext) -> Iterator[Result]:
    """Judge the recorded comparisons of vLLM's weights with the trainer's. Earlier releases recorded none."""
    vllm, watched = context.spec.target.vllm or context.launched.spec.target.vllm, context.record.last(SamplerWatched)
    if vllm is None or watched is None or not context.steps:
        return
    syncs = context.record.events(WeightSync)
    stale = [sync for sync in syncs if missed_update(sync)]
    arrived = [sync for sync in syncs if sync.changed >= CLEAR_UPDATE and not missed_update(sync)]
    yield {"weight_sync": {"checked": len(syncs), "arrived": len(arrived), "missed": len(stale)}}
    if not vllm.check_sync or (context.stop and context.stop.rule == SAMPLER_UPDATED.id):
        return
    if failure := stale and missed_update(stale[-1]):
        if arrived and arrived[-1].step > stale[-1].step:
            message = f"{failure.message} Later updates arrived."
            yield replace(
                failure, status="warn", message=message, fix="To train without that rollout, start a new run."
            )
        else:
            yield failure
    elif _has_unchecked_launch(context):
        message = (
            "A launch sampled several rollouts, and the record does not compare vLLM's weights with the trainer's."
        )
        fix = "Sample through the trainer's `vllm_generation.generate`, or set `target.vllm.check_sync: false`."
        yield SAMPLER_UPDATED.unverified(message, fix=fix, field="target.vllm")
    elif arrived:
        message = f"vLLM's weights changed with the trainer's before {pluralize(len(arrived), 'rollout')}."
        yield SAMPLER_UPDATED.ok(message, field="target.vllm", observed=len(arrived))
    elif syncs:
        message = f"No update between rollouts was large enough to show in vLLM's {watched.dtype} weights."
        yield SAMPLER_UPDATED.ok(message, field="target.vllm", observed=0)


def _has_unchecked_launch(context: RunContext) -> bool:
    rollout = method_of(context.launched.spec).steps_per_rollout(context.launched.batch)
    launches = (segment for segment in context.record.segments if segment.last(SamplerWatched))
    return any(len(launch.steps) > rollout and not launch.last(WeightSync) for launch in launches)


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
