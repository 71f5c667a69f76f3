"""ms-swift's arguments, for `swift sft` and `swift rlhf --rlhf_type grpo`."""

import math
import re

from expspec.recipes.recipe import Recipe
from expspec.recipes.tools import common
from expspec.recipes.tools.common import NOT_TRAINING, ONLY_REPORTS, SAME_RESULT
from expspec.recipes.tools.swift_data import translate_data
from expspec.recipes.translation import Translation

_UNSUPPORTED = {
    "GaLore": "use_galore",
    "LISA": "lisa_activated_layers",
    "LoRA+": "lorap_lr_ratio",
    "an optimizer plugin": "optimizer",
    "several learning rates": "vit_lr aligner_lr",
    "training only some parameters": "freeze_parameters* trainable_parameters*",
    "a frozen language model": "freeze_llm",
    "LoRA on parameters, such as fused experts": "target_parameters",
    "RoPE scaling": "rope_scaling",
    "training from random weights": "init_strategy",
    "starting from a checkpoint's weights": "resume_only_model",
    "interleaving datasets": "interleave_prob",
    "datasets that ms-swift has tokenized": "cached_dataset",
    "datasets and models that a plugin registers": "custom_register_path custom_dataset_info",
    "callbacks of ms-swift": "callbacks",
    "distillation from a teacher": "teacher_model teacher_model_server",
    "a reference model other than the start": "ref_model",
    "reward models with plugins or adapters": "reward_model_plugin reward_adapters",
    "multi-turn rollouts": "multi_turn_scheduler multi_turn_func gym_env use_gym_env",
    "CHORD": "chord_sft_dataset",
    "the KL penalty inside the reward": "kl_in_reward",
    "reweighted advantages": "advantage_reweight sdar_loss_coef",
    "asynchronous rollouts": "async_generate",
    "a stop before the schedule ends": "max_epochs",
    "a prefilled answer": "response_prefix",
}
_USUAL = {
    "task_type": ("causal_lm", "a task other than language modelling"),
    "init_weights": (True, "another initialization of the adapter"),
    "advantage_estimator": ("grpo", "advantages other than GRPO's"),
    "use_chat_template": (True, "rows without the chat template"),
}
_OTHER_PROGRAMS = {
    "ms-swift 2": "sft_type model_id_or_path",
    "Megatron-SWIFT": "global_batch_size micro_batch_size tensor_model_parallel_size",
}
_NAMES = {
    "model": "model_name_or_path",
    "train_type": "tuner_type",
    "lora_rank": "lora_r",
    "target_modules": "lora_target_modules",
    "target_regex": "lora_target_modules",
    "modules_to_save": "lora_modules_to_save",
    "early_stop_interval": "early_stopping_patience",
}
_DEFAULTS = {"per_device_train_batch_size": 1, "num_train_epochs": 3, "lr_scheduler_type": "cosine", "seed": 42}
_DEFAULTS |= {"weight_decay": 0.1, "adam_beta2": 0.95, "save_strategy": "steps", "report_to": "tensorboard"}
_LORA_DEFAULTS = {"lora_r": 8, "lora_alpha": 32, "lora_dropout": 0.05, "lora_target_modules": "all-linear"}
_GRPO_NAMES = {
    "overlong_filter": "mask_truncated_completions",
    "tau_pos": "sapo_temperature_pos",
    "tau_neg": "sapo_temperature_neg",
    "max_new_tokens": "max_completion_length",
    "max_length": "max_prompt_length",
    "rollout_importance_sampling_mode": "vllm_importance_sampling_mode",
}
_GRPO_DEFAULTS = {"num_generations": 8, "beta": 0.04, "temperature": 0.9, "loss_type": "grpo"}
_GRPO_DEFAULTS |= {"max_completion_length": 512, "gradient_accumulation_steps": 1}
_HARMLESS = {
    SAME_RESULT: "load_from_cache_file lazy_tokenize streaming shuffle_* padding_free packing_num_proc sleep_level "
    "offload_* move_model_batches gc_collect_after_offload vit_gradient_checkpointing use_logits_to_keep *_impl "
    "vllm_max_num_seqs vllm_limit_mm_per_prompt vllm_*_lora* vllm_mm_* vllm_server_* num_infer_workers tuner_backend "
    "bnb_4bit_compute_dtype zero_hpz_partition_size device_map max_memory use_ray device_groups",
    ONLY_REPORTS: "swanlab_* log_entropy log_rollout_* wandb_log_* acc_strategy enable_channel_loss add_version "
    "create_checkpoint_symlink eval_use_evalscope",
    "A spec takes this from the model's own files.": "model_type check_model",
    NOT_TRAINING: "use_hf model_name model_author remove_unused_columns strict ENV quant_method galore_* "
    "predict_with_generate",
}


def translate(draft: Translation, config: Recipe, gpus: int | None) -> None:
    recipe = draft.recipe
    for program, names in _OTHER_PROGRAMS.items():
        for name in (name for name in names.split() if name in recipe.pending):
            fix = "Import a recipe for `swift sft` or `swift rlhf` of ms-swift 3 or later."
            raise recipe.pending[name].violation(
                f"`{name}` is an argument of {program}, whose recipes are not read.", fix
            )
    common.refuse(recipe, _UNSUPPORTED, _USUAL)
    if "model" not in recipe.pending:
        raise recipe.missing("model", "model")
    is_version_3 = "train_type" in recipe.pending
    common.restate(recipe, _NAMES, _DEFAULTS)
    environment = _environment(recipe)
    on_hub = bool(recipe.peek("use_hf", environment.get("USE_HF", "").lower() in ("1", "true")))
    if not on_hub:
        draft.set("model", common.from_modelscope(draft, str(recipe.peek("model_name_or_path")), "model"))
    _adapter(draft)
    has_images = translate_data(draft, on_hub)
    _system_prompt(draft)
    common.translate_chat_template(draft, "template")
    pixels = recipe.peek("max_pixels", environment.get("MAX_PIXELS"))
    common.translate_vision(draft, {"freeze_vit": "tower", "freeze_aligner": "projector"}, has_images, pixels)
    if str(recipe.peek("new_special_tokens")).endswith(".txt"):
        raise recipe.pending["new_special_tokens"].unsupported("tokens from a file", "Write the tokens themselves.")
    common.translate_tokens(draft, "add_special", recipe.words("new_special_tokens", "tokens.add_special"))
    if draft.method == "grpo":
        _grpo(draft, is_version_3)
    else:
        _sft(draft, gpus or config.peek("num_processes") or recipe.peek("num_processes", 1))
    common.share_sequences(recipe, config, {"sequence_parallel_size": "cp", "deepspeed_autotp_size": "tp"})
    _execution(recipe)
    common.drop(recipe, _HARMLESS)


def _environment(recipe: Recipe) -> dict[str, str]:
    """The variables that the YAML's `ENV` and the script set."""
    inline = recipe.peek("ENV")
    variables = (inline if isinstance(inline, dict) else {}) | (recipe.command.variables if recipe.command else {})
    environment = {name: str(value) for name, value in variables.items() if value is not None}
    counts = [environment.get("NPROC_PER_NODE", ""), environment.get("NNODES", "1")]
    if inline and all(count.isdecimal() for count in counts):
        recipe.drop("num_processes", "`ENV` overrides it.")
        recipe.imply("num_processes", math.prod(map(int, counts)))
    return environment


def _adapter(draft: Translation) -> None:
    recipe = draft.recipe
    recipe.imply("tuner_type", "lora")
    kind = recipe.peek("tuner_type")
    if kind not in ("lora", "full"):
        raise recipe.pending["tuner_type"].unsupported(f"the tuner `{kind}`", "A spec trains all weights, or LoRA.")
    recipe.rename("tuner_type", "use_peft", kind == "lora")
    common.restate(recipe, {}, {"learning_rate": 1e-4, **_LORA_DEFAULTS} if kind == "lora" else {"learning_rate": 1e-5})
    targets = recipe.peek("lora_target_modules")
    if kind == "lora" and "all-" in str(targets) and targets not in ("all-linear", ["all-linear"]):
        raise recipe.pending["lora_target_modules"].unsupported("other modules beside `all-linear`", "Name each one.")
    if bits := recipe.peek("quant_bits"):
        method = recipe.peek("quant_method", "bnb")
        if bits != 4 or method != "bnb" or kind != "lora":
            raise recipe.pending["quant_bits"].unsupported(f"{kind} training in {bits} bits with {method}")
        recipe.rename("quant_bits", "load_in_4bit", True)
        recipe.imply("bnb_4bit_use_double_quant", True)
    adapters = recipe.peek("adapters")
    if adapters and draft.method == "grpo" and recipe.peek("beta", 0.04) and recipe.peek("ref_adapters") != adapters:
        fix = "A spec's reference is the starting adapter. For that, set `ref_adapters` to the same."
        raise recipe.pending["adapters"].unsupported("a KL penalty toward the model without that adapter", fix)
    recipe.take("ref_adapters", "lora.start_from")
    common.translate_start(draft, "adapters")


def _system_prompt(draft: Translation) -> None:
    """`system` is a text, in which a backslash and `n` end a line, or the path of a `.txt` file."""
    recipe = draft.recipe
    key = recipe.pending.get("system")
    if key is None or not isinstance(text := key.node.value, str):
        return
    if not text.endswith(".txt"):
        recipe.rename("system", "system_prompt", text.replace("\\n", "\n"))
    else:
        draft.set("prompt", {"path": draft.relative_to_spec(recipe.take("system", "prompt"))})


def _sft(draft: Translation, processes: object) -> None:
    recipe, micro = draft.recipe, draft.recipe.peek("per_device_train_batch_size")
    if "loss_type" in recipe.pending:
        raise recipe.pending["loss_type"].unsupported("a loss of ms-swift's own")
    if isinstance(micro, int) and isinstance(processes, int) and micro * processes > 0:
        recipe.imply("gradient_accumulation_steps", math.ceil(16 / (micro * processes)))
    scale = str(recipe.peek("loss_scale", "default"))
    if not re.fullmatch(r"(default|all)?\+?(ignore_empty_think)?", scale):
        raise recipe.pending["loss_scale"].unsupported(f"the token weights `{scale}`")
    recipe.take("loss_scale", "sft.loss_on")
    if "ignore_empty_think" in scale:
        draft.assume("sft.loss_on", "The recipe leaves empty thinking tags out of the loss, and the spec does not.")
    common.set_loss(draft, "all" if scale.startswith("all") else "assistant")
    if recipe.peek("enable_dft_loss"):
        recipe.rename("enable_dft_loss", "loss_type", "dft")
    if recipe.peek("packing"):
        recipe.rename("packing_length", "max_length")
    if "max_length" not in recipe.pending:
        draft.set("sft.max_tokens", None)
    elif (strategy := recipe.take("truncation_strategy", "sft.max_tokens", "delete")) == "left":
        draft.set("trl.truncation_mode", "keep_end")
    elif strategy != "right":
        common.say_long_rows_are_kept(draft)
    common.drop(recipe, {NOT_TRAINING: "max_new_tokens temperature top_k top_p", SAME_RESULT: "packing_strategy"})


def _grpo(draft: Translation, is_version_3: bool) -> None:
    recipe = draft.recipe
    common.restate(recipe, _GRPO_NAMES, _GRPO_DEFAULTS | ({"top_k": 50, "top_p": 0.9} if is_version_3 else {}))
    if recipe.flag("dynamic_sample", "grpo.dynamic_sampling"):
        retries = recipe.number("max_resample_times", "grpo.dynamic_sampling.max_retries", 3)
        draft.set("grpo.dynamic_sampling.max_retries", retries)
    names: list[object] = [*recipe.words("reward_funcs", "grpo.rewards")]
    names += [{"model": name} for name in recipe.words("reward_model", "grpo.rewards")]
    if not names:
        raise recipe.missing("reward", "reward_funcs")
    weights, longest = recipe.peek("reward_weights", [1] * len(names)), recipe.peek("max_completion_length")
    is_dapo = "soft_cache_length" in recipe.pending and recipe.peek("soft_max_length", longest) == longest
    if "soft_overlong" in names and is_dapo and isinstance(weights, list) and 1 < len(weights) == len(names):
        draft.set("grpo.overlong.buffer_tokens", recipe.number("soft_cache_length", "grpo.overlong", None))
        draft.set("grpo.overlong.weight", weights.pop(names.index("soft_overlong")))
        recipe.take("soft_max_length", "grpo.overlong")
        recipe.rename("reward_weights", "reward_weights", weights)
        names.remove("soft_overlong")
    recipe.imply("reward_funcs", names)
    recipe.drop("external_plugins", "Its rewards are classes for ms-swift. See `grpo.rewards`.")
    common.drop(recipe, {NOT_TRAINING: "truncation_strategy loss_scale max_resample_times dataset_num_proc"})


def _execution(recipe: Recipe) -> None:
    recipe.imply("dtype", "bfloat16")
    if "bf16" not in recipe.pending:
        recipe.imply("fp16", recipe.peek("dtype") != "bfloat16")
    if stage := re.fullmatch(r"zero(\d)(_offload)?", str(recipe.peek("deepspeed"))):
        recipe.rename("deepspeed", "deepspeed", {"zero_optimization": {"stage": int(stage[1])}})
    if str(recipe.peek("attn_impl")).startswith("flash"):
        recipe.rename(
            "attn_impl", "attn_implementation", f"flash_attention_{3 if '3' in recipe.peek('attn_impl') else 2}"
        )
    if recipe.peek("group_by_length"):
        recipe.rename("group_by_length", "train_sampling_strategy", "group_by_length")
    for name in ("dataset_shuffle", "train_dataloader_shuffle"):
        recipe.drop(name, "A spec shuffles the rows.", affects_training=recipe.peek(name) is False)
