"""Telling a recipe's training method, and refusing by name what expspec cannot train."""

import re
from typing import get_args

from expspec.core.errors import RuleViolation
from expspec.core.text import display_path, join_words
from expspec.recipes.recipe import AXOLOTL, IMPORTABLE, LLAMA_FACTORY, SWIFT, TRL, Key, Recipe
from expspec.recipes.translation import Translation
from expspec.spec.grpo import Grpo
from expspec.spec.train import Optimizer, Schedule

_ONLY = "A spec is SFT or GRPO."
_OTHER_METHODS = {
    **{name: name.upper() for name in ("dpo", "kto", "ppo", "orpo", "cpo", "ipo", "bco", "xpo", "gkd", "gdpo", "rloo")},
    "simpo": "SimPO",
    "online_dpo": "online DPO",
    "ebft": "EBFT",
    "prm": "process reward modelling",
    **dict.fromkeys(("rm", "reward", "reward_modeling"), "reward modelling"),
    **dict.fromkeys(("pt", "pretrain"), "pre-training"),
}
_METHOD_KEYS = ("stage", "rl", "rlhf_type", "method", "task", "trainer", "trainer_type", "training_type", "algorithm")
_GRPO_KEYS = ("num_generations", "reward_funcs", "reward_weights", "use_vllm", "num_iterations", "scale_rewards")
_NOT_SFT_KEYS = ("beta", "max_prompt_length", "max_completion_length", "label_smoothing", "kl_coef")
_KEYS_OF = {
    "DPO": ("pref_beta", "pref_loss", "dpo_beta", "rpo_alpha", "precompute_ref_log_probs", "f_divergence_type"),
    "KTO": ("desirable_weight", "undesirable_weight"),
    "PPO": ("num_ppo_epochs", "vf_coef", "cliprange_value", "sft_model_path"),
    "CPO or SimPO": ("cpo_alpha", "simpo_gamma"),
    "RLOO": ("rloo_k", "normalize_advantages"),
    "GKD": ("lmbda", "seq_kd"),
    "online DPO": ("reward_model_path", "judge"),
    "distillation": ("teacher_model_name_or_path",),
    "reward modelling": ("center_rewards_coefficient", "num_labels"),
}
_DPO_LOSSES = ("sigmoid", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "sppo_hard", "apo_zero", "apo_down")
_GRPO_LOSSES = get_args(Grpo.model_fields["loss_type"].annotation)
_UNKNOWN_BATCH = ("batch_size", "micro_batch_size", "train_batch_size", "global_batch_size")
_OPTIMIZER_NAMES = {"galore": "GaLore", "apollo": "APOLLO", "lomo": "LOMO", "muon": "Muon", "badam": "BAdam"}
# The same algorithm in another implementation.
_NEAREST_OPTIMIZERS = {
    **dict.fromkeys(("adamw", "adamw_hf", "adamw_apex_fused", "adamw_anyprecision", "optimi_adamw"), "adamw_torch"),
    **dict.fromkeys(("adamw_torch_8bit", "adamw_torch_4bit", "ao_adamw_8bit", "ao_adamw_4bit"), "adamw_8bit"),
    "paged_lion_8bit": "lion_8bit",
    "paged_lion_32bit": "lion_32bit",
}


def method_of(recipe: Recipe, given: str | None) -> str:
    """`sft` or `grpo`. Raises RuleViolation for any other method. `given` settles only what the recipe leaves open."""
    if "expspec" in recipe.pending:
        raise recipe.pending["expspec"].violation("This is a spec already.", "Run `expspec validate` on it.")
    stated = _stated(recipe)
    if stated and given and stated != given:
        raise _refusal(recipe, f"The recipe is for {stated.upper()}, and `--method` says {given}.", "Leave it out.")
    method = stated or given
    if method is None or (recipe.tool == SWIFT and recipe.command is None and method == "sft"):
        _refuse_signs_of_others(recipe)
    if method is None and ("grpo" in recipe.groups or any(name in recipe.pending for name in _GRPO_KEYS)):
        return "grpo"
    if method is None and (name := next((name for name in _NOT_SFT_KEYS if name in recipe.pending), None)):
        message = (
            f"`{name}` is not an SFT argument, and nothing marks this recipe as GRPO. It may be for another "
            "method, such as DPO."
        )
        raise recipe.pending[name].violation(message, f"{_ONLY} If this is one of them, pass `--method`.")
    return method or "sft"


def _stated(recipe: Recipe) -> str | None:
    """The method that a key or the command names, or else the tool's default."""
    stated = None
    for name in _METHOD_KEYS:
        value = str(recipe.peek(name, "")).lower()
        is_own_key = (recipe.tool, name) in ((LLAMA_FACTORY, "stage"), (AXOLOTL, "rl"), (SWIFT, "rlhf_type"))
        if value in ("sft", "grpo"):
            recipe.take(name, "method")
            stated = value
        elif value in _OTHER_METHODS or (is_own_key and value not in ("", "false")):
            raise _other_method(recipe.pending[name], value)
    action = recipe.command and recipe.command.action
    if action == "rlhf" and stated is None:
        raise _refusal(recipe, "`swift rlhf` without `--rlhf_type` trains by DPO, which expspec does not support.")
    if action in _OTHER_METHODS:
        raise _refusal(recipe, f"The command trains by {_OTHER_METHODS[action]}, which expspec does not support.")
    if action in ("sft", "grpo"):
        return action
    return stated or (None if recipe.tool in (TRL, SWIFT) else "sft")


def _other_method(key: Key, value: str) -> RuleViolation:
    fix = _ONLY
    if value in ("pt", "pretrain"):
        fix += " To train on plain text, write an SFT spec with `sft.packing`, on rows that have a `text` column."
    return key.unsupported(_OTHER_METHODS.get(value, f"the method `{value}`"), fix)


def _refuse_signs_of_others(recipe: Recipe) -> None:
    """A recipe for TRL does not name its trainer, so its keys and its own name have to tell."""
    fix = f"{_ONLY} If this is one of them, pass `--method`."
    for method, names in _KEYS_OF.items():
        for name in names:
            if recipe.peek(name) is not None:
                raise recipe.pending[name].unsupported(method, fix)
    for name, method in _OTHER_METHODS.items():
        if isinstance(recipe.peek(name), dict) and name != "reward":
            raise recipe.pending[name].unsupported(method, fix)
    if any(loss in _DPO_LOSSES for loss in re.findall(r"\w+", str(recipe.peek("loss_type")))):
        raise recipe.pending["loss_type"].unsupported("a preference loss such as DPO", fix)
    has_rewards = any(name in recipe.pending for name in _GRPO_KEYS)
    for text in (recipe.path.stem, recipe.path.parent.name, str(recipe.peek("output_dir", "")).rpartition("/")[2]):
        words = re.findall(r"[a-z]+", text.lower())
        if {"sft", "grpo"} & set(words):
            return
        unclear = {"pt", "pretrain", "rm", "ipo", "cpo", *(["reward"] if has_rewards else [])}
        if named := [word for word in words if word in _OTHER_METHODS and word not in unclear]:
            message = (
                f"By its name, `{text}`, the recipe is for {_OTHER_METHODS[named[0]]}, which expspec does not support."
            )
            raise _refusal(recipe, message, fix)


def _refusal(recipe: Recipe, message: str, fix: str = _ONLY) -> RuleViolation:
    return RuleViolation(IMPORTABLE.fail(message, fix=fix, file=display_path(recipe.path)))


def require_trainable(draft: Translation) -> None:
    """Refuse an optimizer, a schedule, a loss or a batch size that the spec would replace with its default."""
    recipe = draft.recipe
    optimizer, schedule = recipe.peek("optim"), recipe.peek("lr_scheduler_type")
    if isinstance(optimizer, str) and (nearest := _NEAREST_OPTIMIZERS.get(optimizer.lower())):
        recipe.rename("optim", "optim", nearest)
        draft.assume("train.optimizer", f"`{nearest}` replaces `{optimizer}`: the same algorithm, stored differently.")
    elif isinstance(optimizer, str) and optimizer.lower() not in get_args(Optimizer):
        known = (name for word, name in _OPTIMIZER_NAMES.items() if word in optimizer.lower())
        raise recipe.pending["optim"].unsupported(next(known, f"the optimizer `{optimizer}`"))
    if isinstance(schedule, str) and schedule.lower() not in get_args(Schedule):
        fix = f"The schedules are {join_words(get_args(Schedule), 'and', most=20)}."
        raise recipe.pending["lr_scheduler_type"].unsupported(f"the schedule `{schedule}`", fix)
    for word, what in _OPTIMIZER_NAMES.items():
        if recipe.peek(f"use_{word}"):
            raise recipe.pending[f"use_{word}"].unsupported(what)
    loss = recipe.peek("loss_type")
    if draft.method == "grpo" and isinstance(loss, str) and loss.lower() not in _GRPO_LOSSES:
        raise recipe.pending["loss_type"].unsupported(
            f"the loss `{loss}`", f"The losses are {join_words(_GRPO_LOSSES, 'and')}."
        )
    for name in _UNKNOWN_BATCH:
        if name in recipe.pending and "per_device_train_batch_size" not in recipe.pending:
            message = f"TRL has no `{name}`, and it may count the rows of one device or of one update."
            raise recipe.pending[name].violation(message, "Write it as `per_device_train_batch_size`.")
