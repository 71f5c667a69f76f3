"""Generating rollouts with vLLM: the trainer's and the server's arguments, and the signs of a stale sampler."""

import json
from collections.abc import Sequence
from math import isnan
from statistics import median
from typing import TYPE_CHECKING, Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words
from expspec.plan.methods import method_of
from expspec.spec.model import Spec
from expspec.spec.vllm import Vllm

if TYPE_CHECKING:  # the event models are slow to import, and `validate` does not need them
    from expspec.record.events import Step, WeightSync

SAMPLER_AGREES = Rule(
    "sampler-matches-trainer",
    reason="vLLM samples from its own copy of the weights. If that copy is another model, or weight synchronization "
    "stops, the rollouts are off-policy while the log still looks healthy.",
    fix="Look in vLLM's log for weights that were not loaded. If the gap is only numerical, as it can be with "
    "mixtures of experts, raise `target.vllm.max_logprob_gap` and resume.",
)
SAMPLER_UPDATED = Rule(
    "sampler-gets-updates",
    reason="If the trainer's weights do not reach vLLM, it keeps sampling from an old policy. At usual learning rates "
    "neither the rewards nor the log-probabilities show that.",
    fix="Look in vLLM's log for weights that were not loaded, and in your own trainer for code that replaces TRL's "
    "weight synchronization. Then resume.",
)
SERVER_RUNS = Rule(
    "vllm-server-runs",
    reason="In server mode no rollout can be sampled without the server that the launcher starts.",
    fix="Read vllm.log in the run folder, fix the error that it shows, and launch again with `--resume`.",
)

GAP = "sampling/sampling_logp_difference/mean"
GAP_WINDOW = 5
CLEAR_UPDATE = 8
"""So many sampled weights cannot differ only because expspec and TRL round a merged adapter differently."""
SERVER_URL = "EXPSPEC_VLLM_URL"
_SHARES = {"colocate": 0.3, "server": 0.9}


def memory_share(vllm: Vllm) -> float:
    return vllm.memory_share or _SHARES[vllm.mode]


def server_devices(spec: Spec) -> int:
    """The number of GPUs that the vLLM server needs, in addition to the training GPUs."""
    vllm = spec.target.vllm
    return vllm.tensor_parallel if vllm and vllm.mode == "server" else 0


def server_has_own_node(spec: Spec) -> bool:
    vllm = spec.target.vllm
    if vllm is None or vllm.mode != "server":
        return False
    return spec.target.nodes > 1 if vllm.own_node is None else vllm.own_node


def measures_gap(spec: Spec) -> bool:
    """Whether TRL logs the log-probability mismatch, which it does only with importance sampling correction."""
    return bool(spec.trl.get("vllm_importance_sampling_correction", True))


def sampling_filters(spec: Spec) -> list[str]:
    """The fields that restrict which tokens can be sampled, as TRL counts them."""
    assert spec.grpo is not None
    trl = spec.trl
    used = {
        "grpo.top_k": spec.grpo.top_k,
        "grpo.top_p": spec.grpo.top_p < 1,
        "trl.min_p": trl.get("min_p"),
        "trl.vllm_structured_outputs_regex": trl.get("vllm_structured_outputs_regex") is not None,
        "trl.generation_kwargs.structured_outputs": "structured_outputs" in (trl.get("generation_kwargs") or {}),
    }
    return [field for field, is_set in used.items() if is_set]


def vllm_arguments(spec: Spec) -> dict[str, Any]:
    """The trainer's vLLM arguments, except the server's address, which only the job knows."""
    vllm = spec.target.vllm
    if vllm is None or not method_of(spec).samples_rollouts:
        return {}
    arguments = {"use_vllm": True, "vllm_mode": vllm.mode, "vllm_importance_sampling_correction": True}
    if vllm.mode == "server":
        return arguments
    return arguments | {
        "vllm_tensor_parallel_size": vllm.tensor_parallel,
        "vllm_gpu_memory_utilization": memory_share(vllm),
    }


def server_options(spec: Spec) -> dict[str, Any]:
    """The options of `vllm serve`, except the model and the address. None marks a flag without a value."""
    vllm, trl = spec.target.vllm, spec.trl
    assert vllm
    options: dict[str, Any] = {
        "tensor-parallel-size": vllm.tensor_parallel,
        "gpu-memory-utilization": memory_share(vllm),
        "dtype": "float16" if spec.train.precision == "fp16-mixed" else "auto",
        "seed": spec.seed,
        "model-impl": trl.get("vllm_model_impl", "vllm"),
        # The model's own generation config would override the spec's sampling settings.
        "generation-config": "vllm",
        "logprobs-mode": "processed_logprobs",
        "weight-transfer-config": json.dumps({"backend": "nccl"}),
        "worker-extension-cls": "expspec.runtime.sampler.worker.WorkerExtension",
        "enable-scale-out": None,
        "uvicorn-log-level": "warning",
    }
    if length := trl.get("vllm_max_model_length"):
        options["max-model-len"] = length
    if trl.get("trust_remote_code"):
        options["trust-remote-code"] = None
    if measures_gap(spec) and sampling_filters(spec):
        options["return-sampling-mask"] = None
    return options


def gaps(steps: Sequence["Step"]) -> list[tuple[int, float]]:
    """The mean log-probability difference per token, for each step at which TRL measured it."""
    measured = ((step.step, float(step.metrics[GAP])) for step in steps if step.metrics.get(GAP) is not None)
    return [(number, gap) for number, gap in measured if not isnan(gap)]


def too_far_apart(window: Sequence[tuple[int, float]], bound: float) -> Finding | None:
    """A failure if the median difference over a few steps exceeds `bound`. A single outlier does not fail a run."""
    typical = median(gap for _, gap in window)
    if typical <= bound:
        return None
    message = (
        f"Over steps {window[0][0]:,} to {window[-1][0]:,} the trainer's and vLLM's log-probabilities were "
        f"{typical:.3g} apart per token, and the bound is {bound:g}."
    )
    return SAMPLER_AGREES.fail(message, field="target.vllm.max_logprob_gap", expected=bound, observed=typical)


def missed_update(sync: "WeightSync") -> Finding | None:
    """A failure if the policy's weights had changed, as vLLM would hold them, and vLLM's had not."""
    missed = sum(sync.missed.values())
    if missed < CLEAR_UPDATE:
        return None
    message = (
        f"vLLM generated the rollout of step {sync.step:,} with old weights: its copy of "
        f"{join_words(sync.missed, 'and')} had not changed. In the trainer at least {missed:,} of those weights had, "
        "even after rounding to vLLM's dtype."
    )
    return SAMPLER_UPDATED.fail(message, field="target.vllm", observed=missed, steps=(sync.step, sync.step))
