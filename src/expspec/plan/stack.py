"""The versions of the training stack that expspec is tested on, and those that it supports."""

import re

from expspec.spec.trl_keys import minor_release

NEWEST = {
    "accelerate": "1.16.0",
    "datasets": "5.2.0",
    "peft": "0.22.0",
    "torch": "2.13.0",
    "transformers": "5.27.1",
    "trl": "1.20.0",
}
SUPPORTED = {
    "accelerate": ">=1.16,<1.17",
    "peft": ">=0.22,<0.23",
    "torch": ">=2.11",
    "transformers": ">=5.24,<5.28,!=5.25.0",
    "trl": ">=1.0",
}
# The first TRL release with each key of its config classes and each built-in reward that 1.0 lacks.
TRL_KEYS_SINCE = {
    "entropy_coef": (1, 8),
    "entropy_coef_delta": (1, 8),
    "entropy_coef_max": (1, 8),
    "entropy_coef_min": (1, 8),
    "entropy_target": (1, 8),
    "log_multimodal": (1, 9),
    "router_aux_loss_coef": (1, 7),
    "transformers_continuous_batching_config": (1, 7),
    "trust_remote_code": (1, 7),
    "use_adaptive_entropy": (1, 8),
    "use_transformers_continuous_batching": (1, 7),
    "vllm_importance_sampling_clip_max": (1, 6),
    "vllm_importance_sampling_clip_min": (1, 6),
}
TRL_REWARDS_SINCE = {"get_cosine_scaled_reward": (1, 7), "get_repetition_penalty_reward": (1, 7)}
# vLLM is built for one torch version, and lags behind transformers. TRL's vLLM client needs aiohttp and requests.
WITH_VLLM = {
    "vllm": "0.35.0",
    "trl": "1.20.0",
    "torch": "2.14.0",
    "transformers": "5.25.1",
    "aiohttp": None,
    "requests": None,
}
VLLM_ACCEPTS = {"vllm": "==0.35.0", "trl": ">=1.20", "torch": "==2.14.0", "transformers": "<5.26"}
# Compiled against the installed torch, so a requirements file cannot install them. Each has its module and a fix.
ATTENTION_BUILDS = {
    "flash_attention_2": ("flash_attn", "Run `pip install --no-build-isolation flash-attn` after install.sh."),
    "flash_attention_3": ("flash_attn_interface", "Build the `hopper` folder of Dao-AILab/flash-attention."),
}
EXTRAS = {"bitsandbytes": "qlora", "deepspeed": "deepspeed", "torchvision": "vision", "vllm": "vllm"}
KERNELS = "0.19.3"
"""transformers accepts only one minor release of it."""


def undeclared_by(trl: str | None) -> list[str]:
    """The packages that a TRL release imports without requiring them."""
    return ["requests"] if trl and minor_release(trl) < (1, 14) else []


def same_version(wanted: str, found: str) -> bool:
    """Whether a version satisfies a pin. `2.13.0+cpu` satisfies `2.13.0`."""
    from packaging.specifiers import InvalidSpecifier, Specifier

    try:
        return Specifier(f"=={wanted}").contains(found, prereleases=True)
    except InvalidSpecifier:
        return wanted == found


def torchvision_for(torch: str) -> str | None:
    """Each torchvision is built for one torch: 0.28.0 for 2.13.0, 0.29.1 for 2.14.1."""
    found = re.match(r"2\.(\d+)(?:\.(\d+))?", torch)
    return found and f"0.{int(found[1]) + 15}.{found[2] or 0}"
