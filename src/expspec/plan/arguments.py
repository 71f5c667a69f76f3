"""The final arguments of TRL's and PEFT's config classes. Every value that matters is passed, default or not."""

import re
from typing import Any

from expspec.plan.batch import Batch
from expspec.plan.engine import engine_arguments
from expspec.plan.vllm import vllm_arguments
from expspec.spec.grpo import Grpo
from expspec.spec.model import Spec
from expspec.spec.train import Lora, Sft


def trainer_arguments(spec: Spec, batch: Batch) -> dict[str, Any]:
    """The keywords of SFTConfig or GRPOConfig, but for `output_dir`."""
    train = spec.train
    warms_up = bool(train.warmup_steps or train.warmup_ratio)
    arguments: dict[str, Any] = {
        "seed": spec.seed,
        "learning_rate": train.learning_rate,
        **({"num_train_epochs": train.epochs} if train.steps is None else {"max_steps": train.steps}),
        "per_device_train_batch_size": batch.micro,
        "gradient_accumulation_steps": batch.accumulation,
        # transformers' `constant` ignores a warm-up.
        "lr_scheduler_type": "constant_with_warmup" if train.schedule == "constant" and warms_up else train.schedule,
        "warmup_steps": train.warmup_steps or train.warmup_ratio,
        "optim": train.optimizer,
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.max_grad_norm,
        "bf16": train.precision in ("bf16", "bf16-mixed"),
        "fp16": train.precision == "fp16-mixed",
        "activation_checkpointing": train.activation_checkpointing,
        **({"save_strategy": "steps", "save_steps": train.save_every} if train.save_every else {"save_strategy": "no"}),
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": list(spec.logging.report_to),
        "run_name": spec.logging.run_name or spec.name,
        **(_grpo(spec.grpo, batch) if spec.grpo else _sft(spec.sft or Sft())),
        **engine_arguments(spec, batch),
        **vllm_arguments(spec),
        **spec.trl,
    }
    loading = {"dtype": load_dtype(spec), "attn_implementation": spec.target.attention}
    return arguments | {"model_init_kwargs": loading | (spec.trl.get("model_init_kwargs") or {})}


def load_dtype(spec: Spec) -> str:
    """Trainable weights are fp32 unless the precision is `bf16`; frozen ones are 16 bits unless it is `fp32`."""
    precision = spec.train.precision
    if precision == "fp32" or (spec.lora is None and precision != "bf16"):
        return "float32"
    return "float16" if precision == "fp16-mixed" else "bfloat16"


def lora_arguments(lora: Lora) -> dict[str, Any]:
    """The keywords of PEFT's LoraConfig."""
    return {
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": lora_targets(lora),
        "modules_to_save": list(lora.train_fully) or None,
        "use_rslora": lora.rslora,
    }


def lora_targets(lora: Lora) -> str | list[str]:
    """PEFT reads a string as `all-linear` or a regular expression, and a list as ends of module names."""
    first = lora.targets[0]
    return first if len(lora.targets) == 1 and not re.fullmatch(r"[\w.]+", first) else list(lora.targets)


def _sft(sft: Sft) -> dict[str, Any]:
    return {
        "max_length": sft.max_tokens,
        "completion_only_loss": {"auto": None, "completion": True}.get(sft.loss_on, False),
        "assistant_only_loss": sft.loss_on == "assistant",
        "loss_type": sft.loss_type,
        "packing": sft.packing,
    }


def _grpo(grpo: Grpo, batch: Batch) -> dict[str, Any]:
    return {
        "num_generations": grpo.group_size,
        "generation_batch_size": batch.rollout,
        "max_completion_length": grpo.max_completion_tokens,
        "reward_weights": [reward.weight for reward in grpo.rewards],
        "beta": grpo.kl_beta,
        "temperature": grpo.temperature,
        "top_p": grpo.top_p,
        "top_k": grpo.top_k,
        "loss_type": grpo.loss_type,
        "epsilon": grpo.clip_low,
        "epsilon_high": grpo.clip_high,
        "num_iterations": grpo.iterations,
        "scale_rewards": grpo.scale_rewards,
        "mask_truncated_completions": grpo.mask_truncated,
    }
