"""Rules on a sampler, such as vLLM, that has its own copy of the weights."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.verify.health.curves import Curves

KEEPS_UP = Rule(
    "sampler-keeps-up",
    reason="A sampler that gets no new weights drifts away from the policy, and the rollouts become off-policy.",
    fix="Look in the sampler's log for weights that were not loaded, and check that an adapter is merged before each "
    "synchronization.",
)
WEIGHTS_NEAR_ONE = Rule(
    "importance-weights-near-one",
    reason="Importance weights average 1 if they only correct for the sampler. Far below that, they scale down or mask "
    "much of the batch, and long completions most of all.",
    fix="Correct each token instead of each sequence (vllm_importance_sampling_mode: token_truncate), and run the "
    "sampler in the trainer's precision.",
)

# Nats per token. Different kernels alone give 0.01 to 0.04, and up to twice that as the completions change.
_WIDE_GAP = 0.1
_GAP_GROWTH = 3
# So wide that it is another model, even if it never grew.
_OTHER_MODEL_GAP = 0.5
# TRL's default, a weight for each sequence, averages 0.7 to 0.9 on a few hundred tokens in runs that learn.
_LOW_WEIGHT = 0.6


def check_logprob_gap(curves: Curves) -> Iterator[Finding]:
    gap = curves["logprob_gap"]
    if not gap.is_long:
        return
    start, end = gap.start, gap.end
    # The first value is from before any update, so it shows what the kernels alone cause.
    limit = min(_OTHER_MODEL_GAP, max(_WIDE_GAP, _GAP_GROWTH * min(start.median, gap.values[0])))
    if end.median > limit:
        first = next(window for window in gap.windows if window.median > limit)
        message = (
            f"The sampler seems stale: its log-probabilities were {end.median:.3g} per token from the trainer's in "
            f"{curves.during(end)}, and {start.median:.3g} in {curves.during(start)}."
        )
        yield KEEPS_UP.warn(message, steps=(first.steps[0], end.steps[1]), expected=limit, observed=end.median)


def check_importance_weights(curves: Curves) -> Iterator[Finding]:
    weights = curves["importance_ratio"]
    if weights.is_long and (late := weights.second_half).mean < _LOW_WEIGHT:
        message = f"The importance sampling weights averaged {late.mean:.2g} instead of 1, in {curves.during(late)}."
        yield WEIGHTS_NEAR_ONE.warn(message, steps=late.steps, expected=_LOW_WEIGHT, observed=late.mean)
