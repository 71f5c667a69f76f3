"""Axolotl's configs, for SFT and for `rl: grpo`."""

import re

from expspec.recipes.inputs import as_list
from expspec.recipes.recipe import Recipe
from expspec.recipes.tools import common
from expspec.recipes.tools.axolotl_data import translate_data
from expspec.recipes.tools.common import NOT_TRAINING, ONLY_REPORTS, SAME_RESULT
from expspec.recipes.translation import Translation

_UNSUPPORTED = {
    "reward modelling": "reward_model process_reward_model",
    "pre-training on a stream": "pretraining_dataset",
    "ReLoRA": "relora relora_steps jagged_restart_steps",
    "LISA": "lisa_n_layers",
    "LoRA+": "loraplus_lr_ratio",
    "LoftQ": "peft",
    "training only some parameters": "unfrozen_parameters",
    "LoRA on only some layers": "peft_layers_to_transform lora_exclude_modules",
    "ranks that differ by module": "lora_rank_pattern lora_alpha_pattern",
    "replicated layers": "peft_layer_replication",
    "training single token embeddings": "peft_trainable_token_indices",
    "several learning rates": "lr_groups embedding_lr embedding_lr_scale",
    "a schedule of Axolotl's own": "cosine_constant_lr_ratio lr_quadratic_warmup",
    "a GPTQ base model": "gptq",
    "quantization-aware training": "qat use_onebitllms",
    "training in FP8": "fp8",
    "training from random weights": "reinit_weights",
    "knowledge distillation": "kd_trainer",
    "a loss other than cross-entropy or DFT": "use_eaft",
    "PoSE": "use_pose",
    "scalable softmax": "scaling_softmax",
    "a changed model config": "overrides_of_model_config model_config rope_scaling",
    "renamed tokens": "added_tokens_overrides",
    "a trainer of its own": "trainer_cls",
    "a rollout function": "rollout_func",
    "asynchronous GRPO": "async_prefetch replay_buffer_size",
}
_USUAL = {"peft_init_lora_weights": (True, "another initialization of the adapter")}
_NAMES = {
    "base_model": "model_name_or_path",
    "revision_of_model": "model_revision",
    "tokenizer_config": "tokenizer_name_or_path",
    "micro_batch_size": "per_device_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size",
    "num_epochs": "num_train_epochs",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
    "sample_packing": "packing",
    "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora",
    "dataset_processes": "dataset_num_proc",
    "wandb_name": "run_name",
    "rl_beta": "beta",
    "ray_num_workers": "num_processes",
}
_DEFAULTS = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "lr_scheduler_type": "cosine", "seed": 42}
_DEFAULTS |= {"activation_checkpointing": False}
_HARMLESS = {
    SAME_RESULT: "dataset_prepared_path skip_prepare_dataset dataset_keep_in_memory pad_to_sequence_len "
    "eval_sample_packing sample_packing_* multipack_* *_attention flash_attn_* flex_attn_* lora_*_kernel liger_* "
    "*cross_entropy* unsloth_* tiled_mlp* gc_*steps low_cpu_mem_usage use_kernels experts_implementation "
    "streaming* *_linearized_experts experimental_skip_* use_s*moe flash_optimum device_map "
    "batch_flattening use_ray dp_*_size heads_k_stride ring_attn_func fused_attn_kernel embeddings_skip_upcast",
    ONLY_REPORTS: "wandb_* mlflow_* hf_mlflow_* comet_* use_comet trackio_* eval_table_* eval_max_new_tokens debug "
    "*swanlab* *otel_* include_t* profiler_* save_first_step do_bench_eval",
    "A spec takes this from the model's own files.": "model_type tokenizer_type processor_type base_model_config "
    "is_*_derived_model tokenizer_use_fast lora_fan_in_fan_out",
    "A run is stopped by `expect`, and resumed by `expspec run --resume`.": "loss_watchdog_* auto_resume_*",
    NOT_TRAINING: "strict hf_use_auth_token vllm_host vllm_port vllm_device saves_per_epoch evals_per_epoch",
}
_FAST_PLUGINS = re.compile(r"liger|cut_cross_entropy|\.kernels\.|swanlab|lm_eval")
_TRACKERS = {"wandb": "use_wandb wandb_project", "mlflow": "use_mlflow mlflow_experiment_name"}
_TRACKERS |= {"tensorboard": "use_tensorboard", "trackio": "use_trackio"}


def translate(draft: Translation, config: Recipe) -> None:
    recipe = draft.recipe
    for name in ("model_config", "overrides_of_model_config"):
        if isinstance(overrides := recipe.peek(name), dict) and overrides.keys() == {"output_router_logits"}:
            recipe.rename(name, "model_init_kwargs")
    common.refuse(recipe, _UNSUPPORTED, _USUAL)
    if plugins := [str(name) for name in as_list(recipe.peek("plugins", [])) if not _FAST_PLUGINS.search(str(name))]:
        raise recipe.pending["plugins"].unsupported(f"the plugin `{plugins[0].rpartition('.')[2]}`")
    recipe.drop("plugins", SAME_RESULT)
    if "learning_rate" not in recipe.pending:
        raise recipe.missing("learning rate", "learning_rate")
    common.restate(recipe, _NAMES, _DEFAULTS)
    sharing = {"context_parallel_size": "cp", "sequence_parallel_degree": "cp", "tensor_parallel_size": "tp"}
    common.share_sequences(recipe, config, sharing)
    _batch(recipe)
    _adapter(draft)
    _schedule(draft)
    _precision(recipe)
    _intervals(recipe)
    translate_data(draft)
    _tokens(draft)
    if recipe.flag("freeze_mm_modules", "vision.tower"):
        draft.set("vision.tower", "frozen")
    _execution(recipe)
    common.drop(recipe, _HARMLESS)


def _batch(recipe: Recipe) -> None:
    """`batch_size` is per device: the micro-batch size times the gradient accumulation."""
    size, micro = recipe.peek("batch_size"), recipe.peek("per_device_train_batch_size")
    if "gradient_accumulation_steps" in recipe.pending:
        recipe.drop("batch_size", "`gradient_accumulation_steps` overrides it.")
    elif size is not None:
        if not (isinstance(size, int) and isinstance(micro, int) and 0 < micro <= size):
            raise recipe.pending["batch_size"].violation("`batch_size` must be a multiple of `micro_batch_size`.")
        recipe.rename("batch_size", "gradient_accumulation_steps", size // micro)


def _adapter(draft: Translation) -> None:
    recipe = draft.recipe
    kind = recipe.peek("adapter")
    if kind not in (None, "lora", "qlora"):
        raise recipe.pending["adapter"].unsupported(f"the adapter `{kind}`", "A spec trains all weights, or LoRA.")
    for name in ("load_in_4bit", "load_in_8bit"):
        if kind is None and recipe.peek(name):
            raise recipe.pending[name].unsupported("training a quantized model without an adapter")
    recipe.rename("adapter", "use_peft", True)
    if kind is not None:
        for name in ("lora_r", "lora_alpha") if "lora_model_dir" not in recipe.pending else ():
            if name not in recipe.pending:
                raise recipe.missing(f"`{name}`", name)
        if recipe.peek("lora_target_linear"):
            if re.search(r"embed|lm_head", str(recipe.peek("lora_target_modules"))):
                fix = "List every module in `lora_target_modules`, and remove `lora_target_linear`."
                raise recipe.pending["lora_target_modules"].unsupported("embeddings beside all linear layers", fix)
            recipe.rename("lora_target_linear", "lora_target_modules", ["all-linear"])
        recipe.imply("lora_dropout", 0)
        if recipe.peek("load_in_4bit"):
            options = recipe.take("bnb_config_kwargs", "lora.quantize", {})
            options = options if isinstance(options, dict) else {}
            recipe.imply("bnb_4bit_quant_type", options.get("bnb_4bit_quant_type", "nf4"))
            recipe.imply("use_bnb_nested_quant", options.get("bnb_4bit_use_double_quant", True))
    common.translate_start(draft, "lora_model_dir")


def _schedule(draft: Translation) -> None:
    recipe = draft.recipe
    if (floor := recipe.peek("cosine_min_lr_ratio")) and recipe.peek("lr_scheduler_type") == "cosine":
        recipe.rename("lr_scheduler_type", "lr_scheduler_type", "cosine_with_min_lr")
        recipe.rename("cosine_min_lr_ratio", "lr_scheduler_kwargs", {"min_lr_rate": floor})
    if not recipe.pending.keys() & {"warmup_steps", "warmup_ratio"} and recipe.peek("lr_scheduler_type") != "constant":
        recipe.imply("warmup_ratio", 0.03)
        message = "Axolotl warms up for 3% of the steps, and for at most 100. The spec has no such limit."
        draft.assume("train.warmup_ratio", message, "For a run of more than 3,333 steps, set `warmup_steps: 100`.")


def _precision(recipe: Recipe) -> None:
    recipe.rename("bfloat16", "bf16")
    recipe.rename("float16", "fp16")
    if recipe.peek("bf16", "auto") == "auto":
        recipe.imply("bf16", True)
        recipe.rename("bf16", "bf16", not recipe.peek("fp16") and not recipe.take("float32", "train.precision"))
    if recipe.peek("bf16"):
        recipe.drop("fp16", "`bf16` overrides it.")
        recipe.imply("dtype", "bfloat16")
    if recipe.peek("tf32") == "auto":
        recipe.drop("tf32", SAME_RESULT)


def _intervals(recipe: Recipe) -> None:
    """A spec counts in steps or whole epochs, so several saves or evaluations in an epoch become one."""
    if "save_steps" not in recipe.pending:
        recipe.imply("save_strategy", "epoch")
    if recipe.peek("evals_per_epoch") and "eval_steps" not in recipe.pending:
        recipe.rename("evals_per_epoch", "eval_strategy", "epoch")


def _tokens(draft: Translation) -> None:
    recipe = draft.recipe
    common.translate_tokens(draft, "add", recipe.words("tokens", "tokens.add"))
    key = recipe.pending.get("special_tokens")
    if key is None or not isinstance(special := key.node.plain(), dict):
        return
    recipe.take("special_tokens", "tokens")
    common.translate_tokens(
        draft, "add_special", list(map(str, as_list(special.get("additional_special_tokens") or [])))
    )
    if special.get("eos_token") and draft.method == "sft":
        draft.set("trl.eos_token", str(special["eos_token"]))
    kept = ("pad_token", "additional_special_tokens", *(["eos_token"] if draft.method == "sft" else []))
    if others := [f"`{name}`" for name, value in special.items() if value and name not in kept]:
        message = f"The recipe sets {' and '.join(others)}, and the spec keeps the tokenizer's own."
        draft.assume("model", message, "If they differ, save a tokenizer that has them beside the model.")


def _execution(recipe: Recipe) -> None:
    if isinstance(recipe.peek("activation_checkpointing"), str):  # `offload` and the like
        recipe.rename("activation_checkpointing", "activation_checkpointing", True)
    if recipe.peek("flash_attention"):
        recipe.rename("flash_attention", "attn_implementation", "flash_attention_2")
    if recipe.peek("attn_implementation") not in ("eager", "sdpa", "flash_attention_2", "flash_attention_3"):
        recipe.drop("attn_implementation", SAME_RESULT)
    if recipe.keys_starting_with("vllm_server_"):
        recipe.imply("vllm_mode", "server")
    if sharding := recipe.peek("fsdp_config"):
        recipe.imply("fsdp", True)
        if isinstance(sharding, dict) and sharding.get("activation_checkpointing"):
            recipe.rename("activation_checkpointing", "activation_checkpointing", True)
    recipe.take("fsdp_version", "target.strategy")
    if recipe.peek("group_by_length"):
        recipe.rename("group_by_length", "train_sampling_strategy", "group_by_length")
    if recipe.peek("shuffle_merged_datasets") is False:
        recipe.drop("shuffle_merged_datasets", "A spec shuffles the rows of all datasets.", affects_training=True)
    recipe.drop("shuffle_merged_datasets", "A spec does the same.")
    trackers = [name for name, keys in _TRACKERS.items() if any(map(recipe.peek, keys.split()))]
    for name in _TRACKERS:
        recipe.take(f"use_{name}", "logging.report_to")
    recipe.imply("report_to", trackers)
    recipe.rename("wandb_project", "project")
    recipe.rename("mlflow_experiment_name", "project")
