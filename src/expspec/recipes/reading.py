"""Reading a recipe or a launch script into a flat set of keys, and telling which tool it is for."""

import os
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.text import display_path
from expspec.recipes import tools
from expspec.recipes.commands import is_script, read_command
from expspec.recipes.recipe import IMPORTABLE, TRL, Key, Recipe
from expspec.spec.tree import MAX_FILES, Budget, Node, read_tree

# Sections in which some projects group the trainer's own arguments.
_GROUPS = ("sft", "grpo", "training", "training_args", "trainer")
_LORA_GROUPS = ("lora", "peft", "peft_config")
_LORA_KEYS = {"enabled": "use_peft", "use_rslora": "use_rslora", "use_dora": "use_dora", "bias": "bias"}
RENAMED = {
    "torch_dtype": "dtype",
    "max_seq_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "use_liger": "use_liger_kernel",
    "use_liger_loss": "use_liger_kernel",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "vllm_max_model_len": "vllm_max_model_length",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "preprocessing_num_workers": "dataset_num_proc",
    "dataset_id_or_path": "dataset_name",
    "train_dataset": "dataset_name",
    "train_split": "dataset_train_split",
    "dataset_config_name": "dataset_config",
    "rewards": "reward_funcs",
}
# Names that TRL does not have, and that people's own scripts use.
_SCRIPT_NAMES = {
    "model_name": "model_name_or_path",
    "model_id": "model_name_or_path",
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "num_epochs": "num_train_epochs",
    "use_lora": "use_peft",
    "lora_rank": "lora_r",
    "target_modules": "lora_target_modules",
}


def read_recipe(path: Path, method: str | None) -> Recipe:
    """Read a YAML or JSON recipe, or the training command of a shell script with the config file that it names."""
    recipe = Recipe(path)
    if not is_script(path):
        nodes = _inherited(path, Budget())
        recipe.tool = tools.recognise(nodes)
        _add_all(recipe, nodes, method)
        return recipe
    recipe.command = command = read_command(path)
    recipe.tool = command.tool
    if command.config:
        _add_all(recipe, _inherited(recipe.locate(command.config), Budget()), method)
    _add_all(recipe, command.arguments, method)
    return recipe


def _add_all(recipe: Recipe, nodes: dict[str, Node], method: str | None) -> None:
    if recipe.tool != TRL:
        for name, node in nodes.items():
            if isinstance(node.value, dict) and name in ("trl", "vllm"):
                for inner, child in node.value.items():
                    flat = inner if name == "trl" else f"vllm_{inner}"
                    recipe.add(RENAMED.get(flat, flat), f"{name}.{inner}", child)
            else:
                recipe.add(RENAMED.get(name, name), name, node)
        return
    if method is None and {"sft", "grpo"} <= nodes.keys():
        raise Key("grpo", nodes["grpo"]).violation(
            "The recipe has both an `sft` and a `grpo` section.", "Pass `--method`."
        )
    for name, node in nodes.items():
        if name in ("sft", "grpo") and method not in (None, name):
            recipe.add(name, name, node)
            recipe.drop(name, f"The method is {method}.")
        elif isinstance(node.value, dict) and name in (*_GROUPS, *_LORA_GROUPS, "dataset_mixture"):
            recipe.groups.add(name)
            for inner, child in node.value.items():
                recipe.add(_flat_name(name, inner), f"{name}.{inner}", child)
        else:
            recipe.add(RENAMED.get(name, name), name, node)
    recipe.drop("extends", "The parent's keys are merged in.")
    for_own_script = not recipe.pending.keys().isdisjoint(_SCRIPT_NAMES) and "model_name_or_path" not in recipe.pending
    if "lora_rank" in recipe.pending or (for_own_script and "lora_r" in recipe.pending):
        recipe.groups.add("lora")  # such a script has no `use_peft` to leave off
    for theirs, ours in _SCRIPT_NAMES.items():
        if ours not in recipe.pending:
            recipe.rename(theirs, ours)


def read_accelerate(path: Path) -> Recipe:
    """Read an accelerate config. Its sections are flattened, since their keys have distinct names."""
    config = Recipe(path)
    for name, node in _mapping(path, Budget()).items():
        if isinstance(node.value, dict):
            for inner, child in node.value.items():
                config.add(inner, f"{name}.{inner}", child)
        else:
            config.add(name, name, node)
    return config


def _flat_name(group: str, name: str) -> str:
    if group in _LORA_GROUPS:
        return _LORA_KEYS.get(name) or f"lora_{name.removeprefix('lora_')}"
    if group == "dataset_mixture":
        return "mixture_seed" if name == "seed" else name
    return RENAMED.get(name, name)


def _mapping(path: Path, budget: Budget) -> dict[str, Node]:
    tree = read_tree(path, budget=budget)
    if not isinstance(tree.value, dict):
        raise RuleViolation(IMPORTABLE.fail("The file is not a mapping of keys to values.", file=display_path(path)))
    return tree.value


def _inherited(path: Path, budget: Budget) -> dict[str, Node]:
    own = _mapping(path, budget)
    link = own.get("extends")
    if link is None or link.value is None:
        return own
    if not isinstance(link.value, str) or budget.files >= MAX_FILES:
        raise Key("extends", link).violation("`extends` must name one file, and the chain must end.")
    parent = path.parent / link.value
    if not os.path.isfile(parent):
        message = f"The recipe extends {link.value}, which is missing, so some of its settings are unknown."
        raise ExpspecError(
            message, fix=f"Put it at {display_path(parent)}.", file=display_path(path), line=link.place.line + 1
        )
    return _merged(_inherited(parent, budget), own)


def _merged(parent: dict[str, Node], child: dict[str, Node]) -> dict[str, Node]:
    merged = {name: node for name, node in parent.items() if name not in child}
    for name, node in child.items():
        above = parent[name].value if name in parent else None
        if isinstance(above, dict) and isinstance(node.value, dict):
            node = replace(node, value=_merged(above, node.value))
        merged[name] = node
    return merged
