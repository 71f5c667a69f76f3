"""Making one spec mean one experiment on every supported TRL release. The newest release's behaviour is the norm."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import trl
from transformers import set_seed

from expspec.core.findings import Finding
from expspec.models.layout import text_config
from expspec.plan.rules.settings import STACK_SUPPORTED
from expspec.runtime.compat.trainer import tokenizer_of
from expspec.runtime.compat.types import GrpoTrainer
from expspec.sources.model import read_config
from expspec.spec.trl_keys import minor_release

TRL = minor_release(trl.__version__)
"""The installed TRL's major and minor version."""


def changed_defaults(config_class: type, arguments: dict[str, Any], model: Path) -> dict[str, Any]:
    """The arguments to add on an older TRL, so that it has the newest one's defaults."""
    fields = config_class.__dataclass_fields__  # type: ignore[attr-defined]
    added: dict[str, Any] = {}
    if TRL < (1, 20):  # the deprecated name of `activation_checkpointing` defaulted to True
        added["gradient_checkpointing"] = None
    if TRL < (1, 16) and arguments.get("pad_to_multiple_of", "auto") == "auto":
        uses_sdpa = arguments["model_init_kwargs"].get("attn_implementation") in (None, "sdpa")
        added["pad_to_multiple_of"] = 128 if uses_sdpa else None
    if TRL < (1, 14) and "router_aux_loss_coef" in fields and arguments.get("router_aux_loss_coef") is None:
        config = read_config(model / "config.json")  # the default was 0.001, not the model's own
        added["router_aux_loss_coef"] = text_config(config).get("router_aux_loss_coef") or 0.0
    if TRL < (1, 10) and "use_bias_correction_kl" in fields and "use_bias_correction_kl" not in arguments:
        added["use_bias_correction_kl"] = True
    return added


def seed_model_init(seed: int) -> None:
    """Call just before the trainer is built. Before 1.15, TRL initialised LoRA weights before it set the seed."""
    if TRL < (1, 15):
        set_seed(seed)


def remaining_differences(trainer: GrpoTrainer) -> Iterator[Finding]:
    """Warn where an older TRL trains this GRPO run differently, and no argument can change that."""
    args, fix = trainer.args, "Upgrade TRL to get the same result as with the newest release."
    tokenizer = tokenizer_of(trainer)
    stop_tokens = set(np.atleast_1d(trainer.model.generation_config.eos_token_id).tolist())
    if TRL < (1, 14) and stop_tokens - {None, tokenizer.eos_token_id}:
        message = (
            f"TRL {trl.__version__} ends a completion only at the tokenizer's EOS token, and ignores the other stop "
            "tokens in the model's generation config."
        )
        yield STACK_SUPPORTED.warn(message, fix=fix)
    updates = args.steps_per_generation / args.gradient_accumulation_steps
    if TRL < (1, 9) and trainer.loss_type in ("dapo", "cispo", "vespo") and updates != 1:
        message = (
            f"TRL {trl.__version__} divides the `{trainer.loss_type}` loss by the tokens of a whole rollout, so with "
            f"{updates:g} updates per rollout the gradients are {updates:g} times smaller."
        )
        yield STACK_SUPPORTED.warn(message, fix=fix)
