"""Options that cannot be combined with teachers."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.plan.conflicts import MULTI_TURN, conflicts
from expspec.plan.context import ValidationContext, check
from expspec.plan.trl_release import GENERATION_HOOKS, require_trl

_BY_SEQUENCE = "works per sequence, but a teacher gives each token its own advantage"


@check
def options_compose(context: ValidationContext) -> Iterator[Finding]:
    grpo, trl = context.spec.grpo, context.spec.trl
    if grpo and grpo.teachers:
        yield from require_trl(context.spec, GENERATION_HOOKS, "grpo.teachers")
        reasons = {
            MULTI_TURN: grpo.environment is not None,
            f"`loss_type: {grpo.loss_type}` {_BY_SEQUENCE}": grpo.loss_type in ("luspo", "vespo"),
            f"`trl.importance_sampling_level` {_BY_SEQUENCE}": trl.get("importance_sampling_level") == "sequence",
            f"`trl.off_policy_mask_threshold` {_BY_SEQUENCE}": trl.get("off_policy_mask_threshold") is not None,
        }
        yield from conflicts("grpo.teachers", reasons)
    if grpo and grpo.routing:
        dropped = "`trl.remove_unused_columns` drops the routing column"
        yield from conflicts("grpo.routing", {dropped: trl.get("remove_unused_columns")})
