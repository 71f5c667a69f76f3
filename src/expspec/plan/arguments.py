"""The arguments of TRL's and PEFT's config classes. Every value that matters is passed, even a default."""

from typing import Any

from expspec.models.adapters import lora_targets
from expspec.models.support import Config, supports
from expspec.plan.batch import Batch
from expspec.plan.engine import engine_arguments
from expspec.plan.methods import method_of
from expspec.plan.vllm import vllm_arguments
from expspec.spec.model import Spec
from expspec.spec.train import Lora


def trainer_arguments(spec: Spec, batch: Batch) -> dict[str, Any]:
    """The keyword arguments of the method's TRL config class, except `output_dir`."""
    train = spec.train
    warms_up = bool(train.warmup_steps or train.warmup_ratio)
    save_steps = None if train.save_every == "epoch" else train.save_every  # the job knows where an epoch ends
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
        **({"save_strategy": "steps", "save_steps": save_steps} if save_steps else {"save_strategy": "no"}),
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": list(spec.logging.report_to),
        "run_name": spec.logging.run_name or spec.name,
        **method_of(spec).arguments(batch),
        **engine_arguments(spec, batch),
        **vllm_arguments(spec),
        **spec.trl,
    }
    loading = {"dtype": load_dtype(spec), "attn_implementation": spec.target.attention}
    return arguments | {"model_init_kwargs": loading | (spec.trl.get("model_init_kwargs") or {})}


def load_dtype(spec: Spec) -> str:
    """The dtype to load the model in.

    Trainable weights are fp32 unless the precision is `bf16`; frozen ones are 16 bits unless it is `fp32`.
    """
    precision = spec.train.precision
    if precision == "fp32" or (spec.lora is None and precision != "bf16"):
        return "float32"
    return "float16" if precision == "fp16-mixed" else "bfloat16"


def attention_kernel(spec: Spec, config: Config | None) -> str:
    """The `attn_implementation` to load with. Unless the spec sets it, `sdpa`, or `eager` if the model lacks that."""
    if spec.target.chooses_attention or config is None or supports(config, "sdpa"):
        return spec.target.attention
    return "eager"


def lora_arguments(lora: Lora) -> dict[str, Any]:
    """The keyword arguments of PEFT's LoraConfig."""
    return {
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": lora_targets(lora),
        "modules_to_save": list(lora.train_fully) or None,
        "use_rslora": lora.rslora,
        **({"use_dora": True} if lora.dora else {}),
    }
