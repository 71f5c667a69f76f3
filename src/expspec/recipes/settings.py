"""Converting the trainer's settings: first those whose form or default differs from TRL's, then the rest by name."""

import math
from typing import Any

from expspec.core.text import closest, join_words
from expspec.recipes.recipe import TRL, Recipe
from expspec.recipes.translation import Translation
from expspec.spec import trl_keys
from expspec.spec.base import section_in
from expspec.spec.fields import declared
from expspec.spec.suggestions import field_for

# GRPO's defaults: each value with the first release that no longer had it. None stands for a spec's default.
_GRPO_DEFAULTS: dict[str, list[tuple[tuple[int, int] | None, Any]]] = {
    "beta": [((0, 19), 0.04), (None, None)],
    "temperature": [((0, 18), 0.9), (None, None)],
    "loss_type": [((0, 16), "grpo"), ((0, 22), "bnpo"), (None, None)],
    "max_completion_length": [((0, 24), 256), (None, 512)],
}
_LORA_DEFAULTS = {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
_USUAL_ADAPTER: dict[str, tuple[Any, str]] = {
    "bias": ("none", "training biases with the adapter"),
    "lora_bias": ("none", "training biases with the adapter"),
    "lora_task_type": ("CAUSAL_LM", "a task other than language modelling, such as reward modelling"),
    "load_in_8bit": (False, "a base model in 8 bits"),
    "bnb_4bit_quant_type": ("nf4", "a 4-bit format other than NF4"),
    "lora_target_parameters": ([], "LoRA on parameters, such as fused experts"),
}
_QUANTIZATION = ("load_in_", "bnb_", "use_bnb_")
_TRACKERS = ("wandb", "tensorboard", "mlflow", "trackio")
_PUBLISHING = "A run is not published before it is verified. To push as it trains, set this under `trl:`."
_NO_EFFECT = {
    "do_train": "A spec always trains.",
    "env": "Environment variables are not imported. Set these variables where the job is launched.",
    "fsdp_config": "The bundle has an FSDP config of its own.",
    "save_safetensors": "Weights are always saved as safetensors.",
    "logging_dir": "Logs go to the run folder.",
    "dataset_configs": "Current TRL takes one `dataset_config`. For a subset, set `data.train.subset`.",
    "vllm_enforce_eager": "TRL no longer passes it to vLLM.",
    "vllm_dtype": "TRL no longer passes it to vLLM.",
    "vllm_enable_prefix_caching": "TRL no longer passes it to vLLM.",
}


def translate_length(draft: Translation) -> None:
    recipe = draft.recipe
    default_rate = 1e-6 if draft.method == "grpo" else 2e-5
    draft.set("train.learning_rate", recipe.number("learning_rate", "train.learning_rate", default_rate, "float", 0))
    if (steps := recipe.number("max_steps", "train.steps", -1, least=-math.inf)) > 0:
        draft.set("train.steps", steps)
        recipe.drop("num_train_epochs", "`max_steps` overrides it.")
    else:
        epochs = recipe.number("num_train_epochs", "train.epochs", 3.0, "float", 0)
        draft.set("train.epochs", int(epochs) if epochs.is_integer() else epochs)
    draft.copy_key("seed", "seed", 42)
    _warmup(draft)
    _saves(draft, steps)


def translate_precision(draft: Translation, config: Recipe) -> None:
    recipe, to = draft.recipe, "train.precision"
    loading = recipe.peek("model_init_kwargs")
    inner = {name: value for name, value in loading.items() if value} if isinstance(loading, dict) else {}
    dtype = recipe.take("dtype", to) or inner.get("dtype") or inner.get("torch_dtype")
    launched = config.take("mixed_precision", to)
    fp16 = recipe.flag("fp16", to, launched == "fp16")
    bf16 = recipe.flag("bf16", to, not fp16)
    precision = "fp16-mixed" if fp16 else "bf16-mixed" if bf16 or dtype == "bfloat16" else "fp32"
    draft.set(to, draft.get(to) or precision)
    if dtype == "bfloat16" and "lora" not in draft.spec and "strategy" not in draft.spec["target"]:
        message = (
            "The recipe loads bf16 weights. With DeepSpeed or FSDP it trained an fp32 copy, as this spec does. "
            "Without them it trained the bf16 weights, and small updates were lost to rounding."
        )
        draft.assume(to, message, "`precision: bf16` does the latter, in less memory.")


def translate_lora(draft: Translation) -> None:
    recipe = draft.recipe
    if not recipe.flag("use_peft", "lora", not recipe.groups.isdisjoint({"lora", "peft", "peft_config"})):
        is_unsaid = recipe.tool == TRL and not any(key.to == "lora" for key in recipe.keys)
        reason = "`use_peft` is off." if recipe.tool == TRL else "The recipe trains all weights."
        for name in recipe.keys_starting_with("lora_", "use_rslora", "use_dora", *_QUANTIZATION):
            recipe.drop(name, reason, affects_training=is_unsaid and bool(recipe.peek(name)))
        return
    for name, default in _LORA_DEFAULTS.items():
        draft.copy_key(name, field_for(name) or "", default)
    if recipe.peek("lora_target_modules") is None:
        message = "The recipe leaves LoRA's modules to PEFT, which takes `q_proj` and `v_proj` in most models."
        draft.assume("lora.targets", message)
    draft.copy_key("lora_target_modules", "lora.targets", ["q_proj", "v_proj"])
    if recipe.flag("load_in_4bit", "lora.quantize"):
        draft.set("lora.quantize", "nf4")
    for name, (usual, what) in _USUAL_ADAPTER.items():
        if recipe.peek(name, usual) != usual:
            raise recipe.pending[name].unsupported(what)
        recipe.take(name, "lora")
    recipe.drop("bnb_4bit_quant_storage", "It follows from `target.strategy`.")


def translate_sft(draft: Translation) -> None:
    recipe = draft.recipe
    if "max_length" in recipe.pending:
        draft.set("sft.max_tokens", recipe.take("max_length", "sft.max_tokens"))
    completion = recipe.number("completion_only_loss", "sft.loss_on", None, "bool", 0)
    if recipe.flag("assistant_only_loss", "sft.loss_on"):
        draft.set("sft.loss_on", "assistant")
    elif completion is not None:
        draft.set("sft.loss_on", "completion" if completion else "all")
    if recipe.peek("packing_strategy") == "ffd":
        recipe.take("packing_strategy", "trl.packing_strategy")
        draft.set("trl.packing_strategy", "bfd")


def translate_grpo(draft: Translation) -> None:
    recipe = draft.recipe
    unset = [name for name in _GRPO_DEFAULTS if recipe.peek(name) is None]
    if draft.release is None and "vllm_device" in {key.written for key in recipe.keys} and unset:
        draft.release = (0, 15)
        message = f"`vllm_device` last had an effect in TRL 0.15, so {_names(unset)} took that release's default."
        draft.assume("grpo", message, "For another release, pass `--trl-version`.")
    elif draft.release is None and unset:
        message = (
            f"TRL's default has changed for {_names(unset)}, which the recipe leaves out. The spec uses the current "
            "default."
        )
        draft.assume("grpo", message, "For the defaults of the recipe's own release, pass `--trl-version`.")
    for name, history in _GRPO_DEFAULTS.items():
        default = next(value for until, value in history if until is None or draft.before(*until))
        draft.copy_key(name, field_for(name, "grpo") or "", default)
    if isinstance(scale := recipe.peek("scale_rewards"), bool):
        recipe.take("scale_rewards", "grpo.scale_rewards")
        draft.set("grpo.scale_rewards", "group" if scale else "none")
    if recipe.peek("top_k") == -1:
        recipe.take("top_k", "grpo.top_k")
    draft.copy_key("top_k", "grpo.top_k", 50 if draft.release in ((0, 16), (0, 17)) else None)


def translate_logging(draft: Translation) -> None:
    recipe = draft.recipe
    named = recipe.peek("report_to") or []
    trackers = [str(name).lower() for name in (named if isinstance(named, list) else [named])]
    kept = [name for name in trackers if name in _TRACKERS]
    lost = [name for name in trackers if name not in (*_TRACKERS, "none")]
    if lost and not kept:
        recipe.drop("report_to", f"A spec logs to {join_words(_TRACKERS)}, not to {join_words(lost)}.")
    elif lost:
        draft.assume(
            "logging.report_to", f"A spec cannot log to {join_words(lost)}.", "The run record has every metric."
        )
    recipe.take("report_to", "logging.report_to")
    if kept:
        draft.set("logging.report_to", kept)
    for name in recipe.keys_starting_with("push_to_hub", "hub_"):
        recipe.drop(name, _PUBLISHING)


def translate_the_rest(draft: Translation) -> None:
    """Map each remaining key to its spec field or to `trl:`, or drop it with a reason."""
    recipe, known = draft.recipe, trl_keys.table()[draft.method]
    _model_loading(draft)
    reasons = trl_keys.RESERVED | trl_keys.REMOVED | _NO_EFFECT
    for name in list(recipe.pending):
        field = field_for(name, draft.method)
        if name in reasons:
            matters = name in ("max_prompt_length", "load_best_model_at_end", "resume_from_checkpoint")
            recipe.drop(name, reasons[name], affects_training=matters and bool(recipe.peek(name)))
        elif field and not _can_set_directly(draft, field):
            reason = f"It corresponds to `{field}`, which needs more settings than this key gives."
            recipe.drop(name, reason, affects_training=bool(recipe.peek(name)))
        elif field:
            draft.copy_key(name, field)
        elif name in known:
            draft.copy_key(name, f"trl.{name}")
        elif recipe.tool != TRL:
            is_on = recipe.peek(name) not in (None, False)
            reason = f"A spec has no equivalent of this setting of {recipe.tool}." if is_on else "It is off."
            recipe.drop(name, reason, affects_training=is_on)
        else:
            hint = f" Did it mean `{match}`?" if (match := closest(name, known)) and _is_typo(name, match) else ""
            reason = f"{draft.method.upper()}Config has no such argument; only the recipe's own script could read it."
            recipe.drop(name, reason + hint, affects_training=True)


def _can_set_directly(draft: Translation, field: str) -> bool:
    """Whether a field can be set on its own: it is not a section, and would not enable an unused one."""
    if section_in(declared()[field][1].annotation) is not None:
        return False
    parent = field.rpartition(".")[0]
    return parent in ("", "sft", "logging", "vision") or isinstance(draft.get(parent), dict)


def _model_loading(draft: Translation) -> None:
    """Convert `model_init_kwargs`, without the keys that have a spec field."""
    loading = draft.recipe.peek("model_init_kwargs")
    if not isinstance(loading, dict):
        return
    draft.recipe.take("model_init_kwargs", "trl.model_init_kwargs")
    typed = trl_keys.NESTED_SHADOWS["model_init_kwargs"]
    for name, value in loading.items():
        if name not in typed:
            draft.spec.setdefault("trl", {}).setdefault("model_init_kwargs", {})[name] = value
        elif typed[name] != "train.precision":
            draft.assume(typed[name], f"`model_init_kwargs.{name}` is not carried over.", f"Set `{typed[name]}`.")


def _warmup(draft: Translation) -> None:
    recipe = draft.recipe
    if recipe.peek("lr_scheduler_type") == "constant":
        for name in ("warmup_steps", "warmup_ratio"):
            recipe.drop(name, "transformers' `constant` schedule ignores it; a spec's would not.")
        return
    key = recipe.pending.get("warmup_steps")
    steps = recipe.number("warmup_steps", "train.warmup_steps", 0, "float", 0)
    if key and steps:
        recipe.drop("warmup_ratio", "`warmup_steps` overrides it.")
        key.to = "train.warmup_ratio" if steps < 1 else "train.warmup_steps"
        draft.set(key.to, steps if steps < 1 else int(steps))
    draft.copy_key("warmup_ratio", "train.warmup_ratio")


def _saves(draft: Translation, steps: int) -> None:
    recipe, to = draft.recipe, "train.save_every"
    strategy = recipe.peek("save_strategy", "steps")
    key = recipe.pending.get("save_steps")
    if strategy != "steps":
        if strategy == "epoch":
            draft.set(to, "epoch")
        elif strategy not in (False, "no"):
            recipe.drop("save_strategy", f"A spec saves by step count, not by {strategy}. Set `{to}`.")
        recipe.drop("save_steps", "`save_strategy` is not `steps`.")
    elif every := recipe.number("save_steps", to, 500 if "save_strategy" in recipe.pending else 0, "float", 0):
        if every >= 1 or steps > 0:
            draft.set(to, int(every) if every >= 1 else math.ceil(every * steps))
        elif key:
            key.to, key.reason = None, f"It is a fraction of the total steps, which are not known yet. Set `{to}`."
    recipe.take("save_strategy", to)
    if "save_every" not in draft.spec["train"]:
        recipe.drop("save_total_limit", f"It needs `{to}`.")


def _is_typo(name: str, match: str) -> bool:
    return len(set(name) ^ set(match)) <= 1 and abs(len(name) - len(match)) <= 2


def _names(keys: list[str]) -> str:
    return join_words((f"`{key}`" for key in keys), "and")
