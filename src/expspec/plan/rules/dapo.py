"""The overlong penalty and dynamic sampling, and what they and teachers cannot be combined with."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.draft import Draft, check
from expspec.plan.teachers import COMPOSES, RETRIES_FILL

PENALTY_APPLIES = Rule(
    "overlong-penalty-applies",
    reason="The penalty is 0 up to `max_completion_tokens` less `buffer_tokens`, and reaches −1 at the limit.",
    fix="Make `buffer_tokens` a part of `max_completion_tokens`; DAPO uses a fifth.",
)

_BY_SEQUENCE = "weighs whole sequences, and a teacher gives each token an advantage of its own"


@check
def options_compose(draft: Draft) -> Iterator[Finding]:
    spec, grpo, trl = draft.spec, draft.spec.grpo, draft.spec.trl
    if grpo is None:
        return
    episodes = ("`grpo.environment` plays episodes of several turns", grpo.environment is not None)
    conflicts: dict[str, list[tuple[str, object]]] = {
        "teachers": [
            episodes,
            (f"`loss_type: {grpo.loss_type}` {_BY_SEQUENCE}", grpo.loss_type in ("luspo", "vespo")),
            (f"`trl.importance_sampling_level` {_BY_SEQUENCE}", trl.get("importance_sampling_level") == "sequence"),
            (f"`trl.off_policy_mask_threshold` {_BY_SEQUENCE}", trl.get("off_policy_mask_threshold") is not None),
        ],
        "routing": [("`trl.remove_unused_columns` drops the routing column", trl.get("remove_unused_columns"))],
        "overlong": [
            episodes,
            (
                "`get_soft_overlong_punishment` in `grpo.rewards` is the same penalty",
                any(reward.builtin == "get_soft_overlong_punishment" for reward in grpo.rewards),
            ),
        ],
        "dynamic_sampling": [
            episodes,
            ("`data.sampling` draws tasks to a prior, which replacing some would undo", spec.data.sampling is not None),
        ],
    }
    for name, reasons in conflicts.items():
        for reason in (reason for reason, holds in reasons if holds and getattr(grpo, name)):
            yield COMPOSES.fail(f"`grpo.{name}` cannot be carried out: {reason}.", field=f"grpo.{name}")


@check
def penalty_applies(draft: Draft) -> Iterator[Finding]:
    if (grpo := draft.spec.grpo) is None or grpo.overlong is None:
        return
    buffer, limit, field = grpo.overlong.buffer_tokens, grpo.max_completion_tokens, "grpo.overlong.buffer_tokens"
    if buffer > limit:
        message = f"A buffer of {buffer:,} tokens is longer than the longest completion, {limit:,}."
        yield PENALTY_APPLIES.fail(message, field=field, expected=limit, observed=buffer)


@check
def something_to_resample_by(draft: Draft) -> Iterator[Finding]:
    grpo = draft.spec.grpo
    if grpo and grpo.dynamic_sampling and not grpo.environment and not any(reward.weight for reward in grpo.rewards):
        message = "Dynamic sampling judges groups by their rewards, and there is none with a weight."
        yield RETRIES_FILL.fail(message, fix="Add a reward, or remove it.", field="grpo.dynamic_sampling")
