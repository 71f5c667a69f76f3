"""The package versions that a bundle asks for."""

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
_MATH_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "get_cosine_scaled_reward")


def requirements(spec: Spec) -> dict[str, str | None]:
    """Each package that the job imports, with its exact version, or None where any will do."""
    packages: dict[str, str | None] = dict(NEWEST)
    packages |= dict.fromkeys(spec.logging.report_to)
    if "8bit" in spec.train.optimizer or "32bit" in spec.train.optimizer:
        packages["bitsandbytes"] = None
    if spec.grpo and any(reward.builtin in _MATH_REWARDS for reward in spec.grpo.rewards):
        packages["math-verify"] = None
    return dict(sorted((packages | spec.stack).items()))
