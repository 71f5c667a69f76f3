"""Checks for vLLM settings that would be rejected or ignored only after the model is loaded."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.plan.batch import ranks
from expspec.plan.context import ValidationContext, check
from expspec.plan.methods import method_of
from expspec.plan.rules.settings import STACK_SUPPORTED
from expspec.plan.stack import VLLM_ACCEPTS, WITH_VLLM
from expspec.plan.vllm import measures_gap
from expspec.spec.model import Spec

VLLM_APPLIES = Rule(
    "vllm-settings-apply",
    reason="vLLM generates GRPO's rollouts on GPUs. Some of its settings apply only in colocate or server mode, or "
    "conflict with others, and TRL or vLLM would refuse them only once the model is loaded.",
    fix="Change or remove the setting that the message names.",
)


@check
def vllm_settings_apply(context: ValidationContext) -> Iterator[Finding]:
    spec, vllm, trl = context.spec, context.spec.target.vllm, context.spec.trl
    if vllm is None:
        for key in (key for key in trl if key.startswith("vllm_")):
            message = f"`{key}` does nothing on this target, which samples without vLLM."
            yield VLLM_APPLIES.warn(message, fix="Set `target.vllm`, or remove the key.", field=f"trl.{key}")
        return
    if obstacle := _obstacle(spec):
        yield VLLM_APPLIES.fail(
            obstacle, fix="Remove `target.vllm`; `null` removes an inherited one.", field="target.vllm"
        )
        return
    if vllm.mode == "colocate" and ranks(spec) % vllm.tensor_parallel:
        message = f"{pluralize(ranks(spec), 'GPU')} cannot be split into groups of {vllm.tensor_parallel}."
        divisors = [n for n in range(1, spec.target.devices_per_node + 1) if ranks(spec) % n == 0]
        yield VLLM_APPLIES.fail(message, fix=f"Use {join_words(divisors)}.", field="target.vllm.tensor_parallel")
    if vllm.mode == "colocate" and vllm.own_node:
        yield VLLM_APPLIES.fail("`own_node` needs `mode: server`.", field="target.vllm.own_node")
    if vllm.mode == "server" and trl.get("vllm_enable_sleep_mode"):
        yield VLLM_APPLIES.fail("Sleep mode needs `mode: colocate`.", field="trl.vllm_enable_sleep_mode")
    if trl.get("use_transformers_continuous_batching"):
        message = "Continuous batching in transformers has no effect with vLLM."
        yield VLLM_APPLIES.fail(message, field="trl.use_transformers_continuous_batching")
    if vllm.max_logprob_gap is not None and not measures_gap(spec):
        message = "Without the correction TRL does not measure the gap that `target.vllm.max_logprob_gap` bounds."
        fix = "Keep the correction, or set `max_logprob_gap: null`."
        yield VLLM_APPLIES.fail(message, fix=fix, field="trl.vllm_importance_sampling_correction")
    by_token = str(trl.get("vllm_importance_sampling_mode")).startswith("token")
    if spec.grpo and spec.grpo.loss_type == "vespo" and measures_gap(spec) and not by_token:
        fix = "Set `trl.vllm_importance_sampling_mode` to `token_truncate` or `token_mask`."
        yield VLLM_APPLIES.fail("`vespo` needs token-level importance sampling.", fix=fix, field="grpo.loss_type")


@check
def stack_resolves_with_vllm(context: ValidationContext) -> Iterator[Finding]:
    for package, accepted in VLLM_ACCEPTS.items():
        if context.spec.target.vllm and (version := context.spec.stack.get(package)):
            from packaging.specifiers import SpecifierSet

            if not any(SpecifierSet(accepted).filter([version])):
                message = f"vLLM needs {package}{accepted}, not {version}."
                fix = f"Remove the entry, to get {WITH_VLLM[package]}."
                yield STACK_SUPPORTED.fail(message, fix=fix, field=f"stack.{package}", observed=version)


def samples_with_vllm(spec: Spec) -> bool:
    """Whether the spec asks for vLLM where it can be used. Otherwise its other settings are not worth a finding."""
    return spec.target.vllm is not None and _obstacle(spec) is None


def _obstacle(spec: Spec) -> str | None:
    if not method_of(spec).samples_rollouts:
        return f"{spec.method.upper()} generates no rollouts, so vLLM would do nothing."
    return "vLLM needs a GPU, and the target is a CPU." if spec.target.device == "cpu" else None
