"""What TRL's config classes accept, known without importing them. `tools/trl_table.py` writes the table."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from expspec.core.text import join_words
from expspec.spec.base import free_value, whole_number
from expspec.spec.tree import Scalar

EXECUTION_KEYS = frozenset(
    """
    activation_checkpointing_kwargs activation_offloading cache_implementation dataloader_multiprocessing_context
    dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor
    dataset_num_proc ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout
    ds3_gather_for_generation gradient_checkpointing_kwargs hub_always_push hub_model_id hub_private_repo hub_revision
    hub_strategy include_num_input_tokens_seen log_completions log_completions_hub_repo log_level log_level_replica
    log_multimodal log_on_each_node log_unique_prompts logging_first_step logging_steps logging_strategy
    num_completions_to_print per_device_eval_batch_size push_to_hub save_on_each_node save_only_model
    skip_memory_metrics torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps
    vllm_enable_sleep_mode vllm_group_port vllm_max_model_length vllm_server_timeout
    """.split()  # noqa: SIM905
)

RESERVED = {
    "output_dir": "The run folder is chosen at launch, with `expspec run --run-dir`.",
    "resume_from_checkpoint": "Use `expspec run --resume`.",
    "hub_token": "A spec never holds a secret. Set HF_TOKEN in the job's environment.",
    "auto_find_batch_size": "It would change the global batch size that the spec pins. Set `target.micro_batch_size`.",
    "load_best_model_at_end": "Use `eval.export: best`.",
    "ignore_data_skip": "A resume must continue with the data where it stopped.",
    "logging_nan_inf_filter": "It stays off, since it logs a NaN loss as 0.",
    "enable_jit_checkpoint": "The job already saves on SIGTERM.",
    "disable_tqdm": "The job draws its own progress bar.",
    "ddp_backend": "It follows from `target.device`.",
    "local_rank": "The launcher sets it.",
    "vllm_server_base_url": "The launcher starts the server and sets its address.",
    "vllm_server_host": "The launcher starts the server and sets its address.",
    "vllm_server_port": "The launcher starts the server and sets its address.",
}

REMOVED = {
    "max_prompt_length": "TRL no longer truncates prompts. Filter long ones out of the data.",
    "overwrite_output_dir": "A run never overwrites another. Choose a new `--run-dir`.",
    "evaluation_strategy": "It is now `eval_strategy`.",
    "model_revision": "Use `model.revision`.",
}

NESTED_SHADOWS = {
    "model_init_kwargs": {
        "dtype": "train.precision",
        "torch_dtype": "train.precision",
        "revision": "model.revision",
        "subfolder": "model.file",
        "attn_implementation": "target.attention",
        "quantization_config": "lora.quantize",
        "device_map": "target",
    },
    "generation_kwargs": {
        "temperature": "grpo.temperature",
        "top_p": "grpo.top_p",
        "top_k": "grpo.top_k",
        "max_new_tokens": "grpo.max_completion_tokens",
        "max_tokens": "grpo.max_completion_tokens",
    },
    "accelerator_config": {"split_batches": "train.batch_size", "gradient_accumulation_kwargs": "train.batch_size"},
}

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_WORDS = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "text", "null": "null"}
_WORDS |= {"dict": "a mapping", "list": "a list"}


@functools.cache
def table() -> dict[str, Any]:
    """`versions`; `sft` and `grpo`, each key with its `types` and `choices`; and `rewards`, with their arguments."""
    return dict(json.loads(Path(__file__).with_name("trl_table.json").read_text()))


def minor_release(version: str) -> tuple[int, int]:
    """(1, 20) for `1.20.0`; (0, 0) for text that is no version."""
    found = re.match(r"v?(\d{1,9})(?:\.(\d{1,9}))?", version)
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def is_newer_than_table(version: str) -> bool:
    """Whether a TRL version is a later minor release than the one that the table describes and the tests use."""
    return minor_release(version) > minor_release(table()["versions"]["trl"])


def typed(entry: dict[str, Any], value: Any, *, numbers: bool = False) -> Any:
    """Convert `value` to one of the entry's types. Raises ValueError, which says what was expected.

    With `numbers`, every value in a mapping that looks like a number becomes one, even if it is quoted.
    """
    types, choices = entry["types"], entry.get("choices")
    if value is None or isinstance(value, dict | list):
        if ("null" if value is None else type(value).__name__) in types:
            return as_trl_reads(value, numbers)
    elif "null" in types and "str" not in types and str(value).lower() == "none":
        return None
    elif choices and str(value).lower() in choices:
        return str(value).lower()
    else:
        for name in ("int", "float", "bool"):
            if name in types and (result := _scalar(name, value)) is not None:
                return result
        if "str" in types and not choices and "dict" not in types:
            return str(value)
    words = [_WORDS[name] for name in types if name != "str" or not (choices or "dict" in types)]
    raise ValueError(join_words([*(choices or []), *words], most=50))


def as_trl_reads(value: Any, numbers: bool = False) -> Any:
    """Convert a value that no field describes as TRL's YAML files would: in YAML 1.1 a bare `no` or `off` is false."""
    if isinstance(value, dict):
        return {str(key): as_trl_reads(item, numbers) for key, item in value.items()}
    if isinstance(value, list):
        return [as_trl_reads(item, numbers) for item in value]
    if not isinstance(value, Scalar) or (value.quoted and not numbers):
        return free_value(value)
    return _SWITCHES.get(value.lower(), free_value(Scalar(value)))


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, bool) or (name == "bool" and str(value).isdecimal()):
        return value if isinstance(value, bool) and name == "bool" else None
    try:
        result = _adapter(name).validate_python(whole_number(value) if name == "int" else value)
    except ValueError:
        return None
    return result if result - result == 0 else None


@functools.cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter({"int": int, "float": float, "bool": bool}[name])
