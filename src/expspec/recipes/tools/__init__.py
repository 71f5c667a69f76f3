"""Recipes of tools other than TRL. Each tool's module restates them in TRL's keys, with that tool's defaults."""

from collections.abc import Mapping

from expspec.recipes.commands import world_size
from expspec.recipes.recipe import AXOLOTL, LLAMA_FACTORY, SWIFT, TRL, Key, Recipe
from expspec.recipes.tools import axolotl, llama_factory, swift
from expspec.recipes.translation import Translation
from expspec.spec.tree import Node

_AXOLOTL_KEYS = ("datasets", "pretraining_dataset", "sequence_len", "micro_batch_size", "adapter", "rl")
_LLAMA_FACTORY_KEYS = ("finetuning_type", "cutoff_len", "lora_target", "dataset_dir")
_SWIFT_KEYS = ("tuner_type", "train_type", "rlhf_type", "sft_type", "model_id_or_path", "split_dataset_ratio")


def recognise(nodes: Mapping[str, Node]) -> str:
    """The tool that a recipe is for, by the keys that only that tool has."""
    names = nodes.keys()
    if "base_model" in names and not names.isdisjoint(_AXOLOTL_KEYS):
        return AXOLOTL
    if not names.isdisjoint(_SWIFT_KEYS):
        return SWIFT
    if "model" in names and "train_dataset" in names and not names.isdisjoint(("cutoff_len", "dist_config")):
        fix = "Import a recipe in its usual format, which has `model_name_or_path` and `stage`."
        raise Key("model", nodes["model"]).violation("This recipe is for LLaMA-Factory's v1 trainer.", fix)
    if not names.isdisjoint(_LLAMA_FACTORY_KEYS) or (
        "dataset" in names and not names.isdisjoint(("stage", "template")) and "model" not in names
    ):
        return LLAMA_FACTORY
    if "model" in names and "dataset" in names and isinstance(nodes["model"].value, str):
        return SWIFT
    return TRL


def translate(draft: Translation, config: Recipe, gpus: int | None) -> None:
    """Convert the data of a recipe for another tool, and leave its other keys as TRL would have them."""
    recipe = draft.recipe
    if recipe.tool != TRL:
        for name in [name for name in recipe.pending if recipe.peek(name) in (None, "", [], {})]:
            recipe.drop(name, "It is empty.")
    if processes := world_size(recipe):
        recipe.imply("num_processes", processes)
    if recipe.tool == LLAMA_FACTORY:
        llama_factory.translate(draft, config)
    elif recipe.tool == AXOLOTL:
        axolotl.translate(draft, config)
    elif recipe.tool == SWIFT:
        swift.translate(draft, config, gpus)
