"""LLaMA-Factory's recipes. It passes most keys to transformers, so its defaults are those of `TrainingArguments`."""

from expspec.recipes.recipe import Recipe
from expspec.recipes.tools import common
from expspec.recipes.tools.common import NOT_TRAINING, ONLY_REPORTS, SAME_RESULT
from expspec.recipes.tools.llama_factory_data import translate_data
from expspec.recipes.translation import Translation

_UNSUPPORTED = {
    "GaLore": "use_galore",
    "APOLLO": "use_apollo",
    "BAdam": "use_badam",
    "Adam-mini": "use_adam_mini",
    "Muon": "use_muon",
    "LoRA+": "loraplus_lr_ratio",
    "PiSSA": "pissa_init",
    "LLaMA Pro": "use_llama_pro",
    "LongLoRA's shifted attention": "shift_attn",
    "mixture-of-depths": "mixture_of_depths",
    "RoPE scaling": "rope_scaling",
    "training from random weights": "train_from_scratch",
    "training in FP8": "fp8",
    "a loss other than cross-entropy or DFT": "use_asft_loss use_eaft_loss",
    "Megatron": "use_mca use_megatron_bridge *_model_parallel_size",
    "KTransformers": "use_kt",
    "a frozen language model": "freeze_language_model",
    "training on the last turn alone": "mask_history",
    "tokens that start from descriptions": "new_special_tokens_config",
    "splitting special tokens": "split_special_tokens",
}
_USUAL = {
    "mix_strategy": ("concat", "interleaving datasets"),
    "quantization_type": ("nf4", "a 4-bit format other than NF4"),
}
_NAMES = {
    "cutoff_len": "max_length",
    "lora_rank": "lora_r",
    "enable_liger_kernel": "use_liger_kernel",
    "moe_aux_loss_coef": "router_aux_loss_coef",
    "default_system": "system_prompt",
    "early_stopping_steps": "early_stopping_patience",
    "image_max_pixels": "max_pixels",
    "image_min_pixels": "min_pixels",
    "new_special_tokens": "add_special_tokens",
    "ray_num_workers": "num_processes",
}
_DEFAULTS = {"learning_rate": 5e-5, "max_length": 2048, "bf16": False, "save_strategy": "steps"}
_DEFAULTS |= {"per_device_train_batch_size": 8, "num_train_epochs": 3, "seed": 42}
_HARMLESS = {
    SAME_RESULT: "overwrite_cache cache_dir preprocessing_batch_size use_unsloth* use_reentrant_gc low_cpu_mem_usage "
    "use_fast_tokenizer streaming buffer_size tokenized_path data_shared_file_system use_v1_kernels upcast_* "
    "ray_* resources_per_worker placement_strategy",
    ONLY_REPORTS: "plot_loss *swanlab* compute_accuracy include_effective_tokens_per_second print_param_status "
    "eval_on_each_dataset *profile*",
    NOT_TRAINING: "do_sample temperature top_p top_k num_beams max_new_tokens repetition_penalty length_penalty "
    "infer_* vllm_* video_* audio_* predict_with_generate do_predict create_new_adapter pref_* galore_* apollo_* "
    "badam_* freeze_trainable_* pissa_* quantization_method double_quantization",
    "The embeddings grow when `tokens` needs it.": "resize_vocab",
}
_ATTENTION = {"fa2": "flash_attention_2", "fa3": "flash_attention_3", "disabled": "eager"}


def translate(draft: Translation, config: Recipe) -> None:
    recipe = draft.recipe
    if recipe.peek("do_train") is False or (recipe.peek("do_train") is None and recipe.peek("do_predict")):
        key = recipe.pending.get("do_train") or recipe.pending["do_predict"]
        raise key.violation("The recipe does not train.", "Import the recipe that has `do_train: true`.")
    common.refuse(recipe, _UNSUPPORTED, _USUAL)
    recipe.drop("max_length", "It limits generation. `cutoff_len` limits the training rows.")
    common.restate(recipe, _NAMES, _DEFAULTS)
    common.share_sequences(recipe, config, {"hyper_parallel_cp_size": "cp", "sequence_parallel_size": "cp"})
    _adapter(draft)
    has_images = translate_data(draft)
    common.translate_chat_template(draft, "template")
    if recipe.peek("enable_thinking") is False:
        reason = "The chat template decides on thinking tags. `expspec preview` shows what is trained on."
        recipe.drop("enable_thinking", reason, affects_training=True)
    recipe.drop("enable_thinking", "It is the default.")
    frozen = {"freeze_vision_tower": "tower", "freeze_multi_modal_projector": "projector"}
    common.translate_vision(draft, frozen, has_images, recipe.peek("max_pixels", 768 * 768 if has_images else None))
    common.translate_tokens(draft, "add", recipe.words("add_tokens", "tokens.add", ","))
    common.translate_tokens(draft, "add_special", recipe.words("add_special_tokens", "tokens.add_special", ","))
    _trainer(draft)
    common.drop(recipe, _HARMLESS)


def _adapter(draft: Translation) -> None:
    recipe = draft.recipe
    recipe.imply("finetuning_type", "lora")
    kind = recipe.peek("finetuning_type")
    if kind not in ("lora", "full"):
        what = {"freeze": "training only some layers", "oft": "OFT"}.get(str(kind), f"`{kind}`")
        raise recipe.pending["finetuning_type"].unsupported(what, "A spec trains all weights, or a LoRA adapter.")
    recipe.rename("finetuning_type", "use_peft", kind == "lora")
    if bits := recipe.peek("quantization_bit"):
        method = recipe.peek("quantization_method", "bnb")
        if bits != 4 or method not in ("bnb", "bitsandbytes") or kind != "lora":
            raise recipe.pending["quantization_bit"].unsupported(f"{kind} training in {bits} bits with {method}")
        recipe.rename("quantization_bit", "load_in_4bit", True)
        common.restate(recipe, {"double_quantization": "use_bnb_nested_quant"}, {"use_bnb_nested_quant": True})
    for theirs, ours in (("lora_target", "lora_target_modules"), ("additional_target", "lora_modules_to_save")):
        value = recipe.peek(theirs)
        names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
        recipe.rename(theirs, ours, ["all-linear"] if names == ["all"] else names)
    if kind == "lora":
        rank = recipe.peek("lora_r", 8)
        alpha = 2 * rank if isinstance(rank, int) else None
        defaults = {"lora_r": 8, "lora_alpha": alpha, "lora_dropout": 0, "lora_target_modules": ["all-linear"]}
        common.restate(recipe, {}, defaults)
    common.translate_start(draft, "adapter_name_or_path", ",")


def _trainer(draft: Translation) -> None:
    recipe = draft.recipe
    if recipe.flag("pure_bf16", "train.precision"):
        draft.set("train.precision", "bf16")
    if recipe.peek("neat_packing"):
        recipe.rename("neat_packing", "packing")
    elif recipe.peek("packing"):
        message = "LLaMA-Factory's packed rows attend to each other, and a spec's do not, as with `neat_packing`."
        draft.assume("sft.packing", message)
    if recipe.peek("use_dft_loss"):
        recipe.rename("use_dft_loss", "loss_type", "dft")
    if recipe.peek("disable_shuffling"):
        recipe.rename("disable_shuffling", "train_sampling_strategy", "sequential")
    if recipe.peek("disable_gradient_checkpointing"):
        recipe.rename("disable_gradient_checkpointing", "activation_checkpointing", False)
    if attention := _ATTENTION.get(str(recipe.peek("flash_attn"))):
        recipe.rename("flash_attn", "attn_implementation", attention)
    recipe.drop("flash_attn", SAME_RESULT)
