"""Sampling settings that TRL or vLLM would reject once the model is loaded, or that bias the importance weights."""

from collections.abc import Iterator
from typing import Any

from expspec.core.findings import Finding
from expspec.core.text import closest
from expspec.plan.context import ValidationContext, check
from expspec.plan.methods.grpo import SAMPLING_VARIES
from expspec.plan.rules.vllm import VLLM_APPLIES, samples_with_vllm
from expspec.plan.vllm import measures_gap, sampling_filters
from expspec.spec.model import Spec

_KWARGS = "trl.generation_kwargs"
_UNCORRECTED = "set `trl.vllm_importance_sampling_correction: false` and `target.vllm.max_logprob_gap: null`"
# The fields of `SamplingParams` in vLLM 0.35.
_PARAMETERS = """
    allowed_token_ids bad_words detokenize extra_args flat_logprobs frequency_penalty ignore_eos
    include_stop_str_in_output logit_bias logprob_token_ids logprobs max_tokens min_p min_tokens n output_kind
    output_text_buffer_length presence_penalty prompt_logprob_start prompt_logprob_token_ids prompt_logprobs
    repetition_detection repetition_penalty routed_experts_prompt_start seed skip_clone skip_reading_prefix_cache
    skip_special_tokens spaces_between_special_tokens stop stop_token_ids stream_interval structured_outputs temperature
    thinking_token_budget top_k top_p trace_decode_token_ids watermarking
    """.split()  # noqa: SIM905
_TRANSFORMERS_NAMES = {"min_new_tokens": "min_tokens", "stop_strings": "stop", "eos_token_id": "stop_token_ids"}
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_COLDEST, _HOTTEST = 0.01, 2


@check
def filters_can_be_replayed(context: ValidationContext) -> Iterator[Finding]:
    """The trainer must give each token the probability that vLLM sampled it with."""
    spec = context.spec
    if not samples_with_vllm(spec) or not measures_gap(spec) or spec.grpo is None:
        return
    filters = sampling_filters(spec)
    for field in filters if "grpo.top_k" not in filters else ():
        message = (
            f"With vLLM, `{field.rpartition('.')[2]}` needs `grpo.top_k`: TRL's importance sampling correction uses "
            "the candidates for each token, and vLLM returns them only up to that limit."
        )
        yield VLLM_APPLIES.fail(message, fix=f"Set `grpo.top_k`, such as to 512, or {_UNCORRECTED}.", field=field)
    biased = "vLLM applies `{}` to its log-probabilities and the trainer does not, which biases the importance weights."
    if spec.trl.get("repetition_penalty") not in (None, 1):
        message = biased.format("repetition_penalty") + " TRL refuses that."
        yield VLLM_APPLIES.fail(message, fix=f"Remove it, or {_UNCORRECTED}.", field="trl.repetition_penalty")
    neutral = _PENALTIES | ({} if spec.grpo.top_k else {"min_p": 0})
    for key, value in _kwargs(spec).items():
        if key in neutral and value not in (None, neutral[key]):
            yield VLLM_APPLIES.warn(biased.format(key), fix=f"Remove it, or {_UNCORRECTED}.", field=f"{_KWARGS}.{key}")


@check
def vllm_takes_the_keys(context: ValidationContext) -> Iterator[Finding]:
    spec, vllm = context.spec, context.spec.target.vllm
    if not samples_with_vllm(spec) or vllm is None or spec.grpo is None:
        return
    for key, value in _kwargs(spec).items():
        field = f"{_KWARGS}.{key}"
        if key not in _PARAMETERS:
            likely = _TRANSFORMERS_NAMES.get(key) or closest(key, _PARAMETERS)
            fix = f"Did you mean `{likely}`?" if likely else "Remove it."
            message = f"With vLLM these keys are its sampling parameters, and `{key}` is not one."
            if vllm.mode == "colocate":
                yield VLLM_APPLIES.fail(message, fix=fix, field=field)
            else:
                yield VLLM_APPLIES.warn(f"{message} The server may ignore it.", fix=fix, field=field)
        elif key == "n" and value != (1 if vllm.mode == "colocate" else spec.grpo.group_size):
            yield VLLM_APPLIES.fail("`grpo.group_size` sets the number of completions.", fix="Remove it.", field=field)
        elif key == "logprobs" and value != 0:
            message = "TRL needs the log-probability of the sampled token alone, which is `logprobs: 0`."
            yield VLLM_APPLIES.fail(message, fix="Remove it.", field=field)
        elif key == "seed" and value not in (None, -1):
            fix = "Remove it. The spec's own `seed` reaches vLLM."
            if vllm.mode == "colocate" or spec.grpo.environment:
                message = "With one seed for every request, all completions of a prompt are equal."
                yield SAMPLING_VARIES.fail(message, fix=fix, field=field)
            else:
                message = "With one seed for every request, every rollout repeats the same random draws."
                yield SAMPLING_VARIES.warn(message, fix=fix, field=field)


@check
def vllm_takes_the_values(context: ValidationContext) -> Iterator[Finding]:
    spec, vllm = context.spec, context.spec.target.vllm
    if not samples_with_vllm(spec) or vllm is None or spec.grpo is None:
        return
    ranges = {"min_p": (0, 1), "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}
    ranges["min_tokens"] = (0, spec.grpo.max_completion_tokens)
    values = {f"trl.{key}": spec.trl[key] for key in ("min_p", "repetition_penalty") if spec.trl.get(key) is not None}
    values |= {f"{_KWARGS}.{key}": value for key, value in _kwargs(spec).items()}
    for field, value in values.items():
        key, is_number = field.rpartition(".")[2], isinstance(value, int | float)
        if value is None and vllm.mode == "server":  # its requests take a null for the default
            continue
        if key in ranges and not (is_number and ranges[key][0] <= value <= ranges[key][1]):
            message = "vLLM takes a `{}` from {:,} to {:,}.".format(key, *ranges[key])
            yield VLLM_APPLIES.fail(message, fix="Use a number in that range.", field=field, observed=value)
        elif key == "repetition_penalty" and not (is_number and value > 0):
            message = "vLLM takes a `repetition_penalty` above 0."
            yield VLLM_APPLIES.fail(message, fix="Remove it, or use 1 for no penalty.", field=field, observed=value)
    if (temperature := spec.grpo.temperature) > _HOTTEST:
        message = f"vLLM takes a temperature of at most {_HOTTEST}."
        yield VLLM_APPLIES.fail(message, fix="Lower it.", field="grpo.temperature", observed=temperature)
    elif temperature < _COLDEST:
        message = f"vLLM would sample at {_COLDEST}, its lowest temperature, while the loss uses {temperature:g}."
        yield VLLM_APPLIES.warn(message, fix="Raise it.", field="grpo.temperature", observed=temperature)


@check
def importance_weights_have_bounds(context: ValidationContext) -> Iterator[Finding]:
    """TRL checks these on any target, with or without vLLM."""
    trl, prefix = context.spec.trl, "vllm_importance_sampling_"
    upper = f"{prefix}cap" if trl.get(f"{prefix}cap") is not None else f"{prefix}clip_max"
    low, high = trl.get(f"{prefix}clip_min"), trl.get(upper, 3.0)
    truncates = measures_gap(context.spec) and str(trl.get(f"{prefix}mode")).endswith("truncate")
    if isinstance(low, int | float) and isinstance(high, int | float) and low >= high:
        message = f"The importance weights' lower bound, {low:g}, is not below their upper bound, {high:g}."
        yield VLLM_APPLIES.fail(message, fix=f"Lower it, or raise `trl.{upper}`.", field=f"trl.{prefix}clip_min")
    elif truncates and low is None and high is None:
        fix = f"Set it or `trl.{prefix}clip_min`."
        yield VLLM_APPLIES.fail("Truncating the importance weights needs a bound.", fix=fix, field=f"trl.{upper}")


def _kwargs(spec: Spec) -> dict[str, Any]:
    named = spec.trl.get("generation_kwargs")
    return named if isinstance(named, dict) else {}
