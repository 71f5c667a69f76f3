"""Checking, before a model is loaded, that the installed libraries have what the adapter uses."""

import importlib
import inspect
import re
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.text import join_words
from expspec.plan.rules.settings import STACK_SUPPORTED
from expspec.plan.stack import NEWEST

# Each entry names what one part of the adapter needs. `name(a, b)` is a function whose first parameters are these.
# `.name` is an instance attribute that the class assigns.
NEEDS: dict[str, dict[str, tuple[str, ...]]] = {
    "recorder": {
        "transformers:Trainer": (
            "_get_grad_norm(model)",
            "training_step(model, inputs)",
            "compute_loss(model, inputs)",
        ),
    },
    "job": {
        "transformers:Trainer": (
            "_init_training_state(max_steps)",
            "_run_epoch()",
            "_save(output_dir, state_dict)",
            "_prepare_inputs(inputs)",
            "_set_signature_columns_if_needed()",
            "save_model(output_dir, _internal_call)",
            "._signature_columns",
        ),
        "transformers:TrainingArguments": ("._n_gpu",),
        "accelerate.data_loader": ("SeedableRandomSampler",),
        "trl.trainer.utils": ("RepeatSampler",),
        "trl.data_utils": ("prepare_multimodal_messages(messages, images)",),
    },
    "sft": {
        "trl:SFTTrainer": (
            "_prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)",
            "._is_vision_dataset",
            "._metrics",
        ),
    },
    "grpo": {
        "trl:GRPOTrainer": (
            "_generate_and_score_completions(inputs)",
            "_calculate_rewards(inputs, prompts, completions, completion_ids_list)",
            "_get_per_token_logps_and_entropies(model)",
            "_generate(prompts)",
            "_log_metric(name, value)",
            "._metrics",
        ),
    },
    "agents": {
        "trl:GRPOTrainer": (
            "_generate_single_turn(prompt_ids, images, multimodal_fields, num_generations)",
            "_tool_call_loop(prompts)",
            "._sync_tool_dicts",
            "._async_tool_dicts",
        ),
        "trl.chat_template_utils": ("parse_response(tokenizer, ids, prefix, tools)",),
        "trl.trainer.utils": ("pad(tensors, padding_value, padding_side)", "nanstd(tensor, dim, keepdim)"),
        "accelerate.state:GradientState": ("_set_sync_gradients(sync_gradients)",),
    },
    "distillation": {
        "trl.trainer.utils": (
            "add_fused_lm_head(model, temperature)",
            "create_model_from_path(model_id)",
            "split_pixel_values_by_grid(batch)",
            "unsplit_pixel_values_by_grid(batch)",
        ),
    },
    "added_tokens": {
        "trl.trainer.sft_trainer": ("create_model_from_path(model_id)",),
        "trl.trainer.grpo_trainer": ("create_model_from_path(model_id)",),
    },
    "generation": {"trl:GRPOTrainer": ("_tokenize_prompts(prompts)", "._pending_extra_logs")},
    "vllm_names": {"trl.generation.vllm_generation:VLLMGeneration": ("_iter_named_params()",)},
    "fsdp2": {"accelerate:Accelerator": ("_prepare_fsdp2()",), "trl.trainer.grpo_trainer": ("prepare_fsdp(model)",)},
}


def require(parts: Iterable[str]) -> None:
    """Raise RuleViolation unless the installed libraries have everything that these entries of NEEDS name."""
    problems = [(owner, problem) for part in parts for owner, problem in _problems(NEEDS[part])]
    if problems:
        packages = sorted({re.split(r"[.:]", owner)[0] for owner, _ in problems})
        installed = join_words((f"{package} {version(package)}" for package in packages), "and")
        tested = " ".join(f"{package}=={NEWEST[package]}" for package in packages)
        message = f"expspec cannot work with {installed}: {join_words((text for _, text in problems), 'and', 3)}."
        raise RuleViolation(STACK_SUPPORTED.fail(message, fix=f"Upgrade expspec, or run `pip install {tested}`."))


def require_arguments(config_class: Any, arguments: Iterable[str]) -> None:
    """Raise RuleViolation if the installed TRL's config class lacks one of these arguments."""
    for name in arguments:
        if name not in config_class.__dataclass_fields__:
            installed = f"TRL {version('trl')} with transformers {version('transformers')}"
            message = f"{config_class.__name__} has no argument `{name}` in {installed}."
            fix = "Run the bundle's install.sh. If the key is in the spec's `trl` section, correct or remove it."
            raise RuleViolation(STACK_SUPPORTED.fail(message, fix=fix))


def _problems(needs: dict[str, tuple[str, ...]]) -> Iterator[tuple[str, str]]:
    for place, names in needs.items():
        module, _, class_name = place.partition(":")
        try:
            owner = importlib.import_module(module)
            owner = getattr(owner, class_name) if class_name else owner
        except (ImportError, AttributeError, RuntimeError) as error:  # TRL's lazy imports raise RuntimeError
            yield place, f"`{class_name or module}` cannot be imported ({str(error).splitlines()[-1]})"
            continue
        for name in names:
            if problem := _problem(owner, name):
                yield place, f"`{class_name or module}.{name.lstrip('.').partition('(')[0]}` {problem}"


def _problem(owner: Any, need: str) -> str | None:
    if need.startswith("."):
        return None if _assigns(owner, need[1:]) else "is missing"
    name, _, wanted = need.rstrip(")").partition("(")
    if not hasattr(owner, name):
        return "is missing"
    if not wanted:
        return None
    found = [parameter for parameter in inspect.signature(getattr(owner, name)).parameters if parameter != "self"]
    if found[: wanted.count(",") + 1] == wanted.split(", ") or found[:1] in (["args"], ["arguments"]):
        return None  # a wrapper that passes `*args` on hides the signature
    return f"takes ({', '.join(found)}), not ({wanted}, ...)"


def _assigns(owner: type, attribute: str) -> bool:
    """Whether any method or property of the class names the attribute.

    It reads bytecode, so no source files are needed.
    """
    members = (getattr(member, "fget", member) for base in owner.__mro__ for member in vars(base).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return any(attribute in function.__code__.co_names for function in functions if inspect.isfunction(function))
