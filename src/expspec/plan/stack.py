"""The package versions that a bundle asks for."""

from expspec.plan.engine import engine_requirements
from expspec.spec.model import Spec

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
    "torch": ">=2.13,<2.15",
    "transformers": ">=5.24,<5.28,!=5.25.0",
    "trl": "==1.20.0",
}
# vLLM is built for one torch, and trails transformers. TRL's client for its server needs the last two.
WITH_VLLM = {"vllm": "0.35.0", "torch": "2.14.0", "transformers": "5.25.1", "aiohttp": None, "requests": None}
VLLM_ACCEPTS = {"vllm": "==0.35.0", "torch": "==2.14.0", "transformers": "<5.26"}
# Built against the installed torch, so no requirements file can bring them: each one's module, and how to get it.
ATTENTION_BUILDS = {
    "flash_attention_2": ("flash_attn", "Run `pip install --no-build-isolation flash-attn` after install.sh."),
    "flash_attention_3": ("flash_attn_interface", "Build the `hopper` folder of Dao-AILab/flash-attention."),
}
EXTRAS = {"bitsandbytes": "qlora", "deepspeed": "deepspeed", "vllm": "vllm"}
_MATH_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "get_cosine_scaled_reward")


def requirements(spec: Spec) -> dict[str, str | None]:
    """Each package that the job imports, with its exact version, or None where any will do."""
    packages: dict[str, str | None] = dict(NEWEST)
    packages |= dict.fromkeys(spec.logging.report_to)
    packages |= engine_requirements(spec)
    if spec.target.vllm:
        packages |= WITH_VLLM
    if spec.grpo and any(reward.builtin in _MATH_REWARDS for reward in spec.grpo.rewards):
        packages["math-verify"] = None
    return dict(sorted((packages | spec.stack).items()))
