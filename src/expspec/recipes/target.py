"""Converting a recipe's devices and distributed strategy, from the flags, an accelerate config or the recipe."""

import json
import re
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.text import decode, display_path
from expspec.recipes.batch import translate_batch
from expspec.recipes.recipe import IMPORTABLE, Recipe
from expspec.recipes.translation import Translation

ASSUMED_DEVICE = "H100"
_GPUS_PER_NODE = 8
_STRATEGIES = {"0": "ddp", "1": "zero2", "2": "zero2", "3": "zero3"}
_GPU_ONLY = ("tf32", "use_liger_kernel", "liger_kernel_config", "attn_implementation", "use_vllm")


def translate_device(draft: Translation, config: Recipe, device: str | None) -> None:
    asks_for_cpu = [source.flag("use_cpu", "target.device") for source in (draft.recipe, config)]
    draft.set("target.device", device or ("cpu" if any(asks_for_cpu) else ASSUMED_DEVICE))
    if device is None and not draft.on_cpu:
        draft.assume("target.device", f"Assumed {ASSUMED_DEVICE} GPUs.", "Pass `--device`, or edit `target.device`.")
    if draft.on_cpu:
        for name in _GPU_ONLY:
            draft.recipe.drop(name, "It needs a GPU, and the target is a CPU.")


def translate_layout(draft: Translation, config: Recipe, gpus: int | None) -> None:
    """Set the devices and the batch sizes. Sequence-parallel devices do not add to the global batch size."""
    counts = [source.number("num_processes", "target.devices_per_node", None) for source in (config, draft.recipe)]
    processes = gpus or counts[0] or counts[1]
    ulysses = config.number("parallelism_config_sp_size", "target.sequence_parallel", 1)
    parallel_size = ulysses * _unsupported_parallelism(config)
    if processes and processes % parallel_size:
        message = f"{processes} devices do not divide into the groups of {parallel_size} that share a sequence."
        raise RuleViolation(IMPORTABLE.fail(message, fix="Pass another `--gpus`.", file=display_path(config.path)))
    devices = translate_batch(draft, processes and processes // parallel_size) * ulysses
    nodes = config.number("num_machines", "target.nodes", 1)
    if devices % nodes or (gpus and gpus != counts[0]):
        nodes = devices // _GPUS_PER_NODE if devices % _GPUS_PER_NODE == 0 and not draft.on_cpu else 1
    for name, value in (("nodes", nodes), ("devices_per_node", devices // nodes), ("sequence_parallel", ulysses)):
        if value > 1:
            draft.set(f"target.{name}", value)
    if (strategy := _strategy(draft, config)) != "ddp":
        draft.set("target.strategy", strategy)


def translate_vllm(draft: Translation) -> None:
    recipe = draft.recipe
    if not recipe.flag("use_vllm", "target.vllm"):
        for name in recipe.keys_starting_with("vllm_"):
            recipe.drop(name, "vLLM is off.")
        return
    had_own_gpu = "vllm_mode" not in recipe.pending and ("vllm_device" in recipe.pending or draft.before(0, 18))
    draft.copy_key("vllm_mode", "target.vllm.mode", "colocate")
    recipe.drop("vllm_device", "vLLM shares the trainer's GPUs. `target.vllm.mode: server` gives it its own.")
    if had_own_gpu:
        recipe.drop("vllm_gpu_memory_utilization", "It applied to a GPU that only ran vLLM.")


def drop_the_rest(config: Recipe) -> None:
    for name in list(config.pending):
        if "offload" in name and config.peek(name) not in (None, False, "none"):
            config.drop(
                name,
                "Offloading is not carried over. If the job does not fit, set `target.cpu_offload`.",
                affects_training=True,
            )
        else:
            config.drop(name, "The bundle has an accelerate config of its own.")


def _unsupported_parallelism(config: Recipe) -> int:
    parallel_size = 1
    for name in ("parallelism_config_cp_size", "parallelism_config_tp_size"):
        key = config.pending.get(name)
        size = config.number(name, "train.batch_size", 1)
        if key and size > 1:
            key.to, key.affects_training = None, True
            key.reason = (
                f"A spec has no such parallelism. It keeps the global batch size, with one GPU for every {size}."
            )
        parallel_size *= size
    return parallel_size


def _strategy(draft: Translation, config: Recipe) -> str:
    recipe = draft.recipe
    kind = str(config.take("distributed_type", "target.strategy")).upper()
    stage = config.take("zero_stage", "target.strategy", 2) if kind == "DEEPSPEED" else None
    for source, name in ((config, "deepspeed_config_file"), (recipe, "deepspeed")):
        if (named := _zero_stage(source, name)) is not None:
            stage = named
    if stage is not None:
        return _STRATEGIES.get(str(stage), "zero2")
    if recipe.take("fsdp", "target.strategy") or kind == "FSDP":
        config.take("fsdp_version", "target.strategy")
        return "fsdp2"
    return "ddp"


def _zero_stage(source: Recipe, name: str) -> Any:
    """The stage of a DeepSpeed config, which is inline or in a JSON file."""
    settings = source.peek(name)
    if not settings:
        return None
    try:
        if isinstance(settings, str):
            settings = json.loads(decode(source.locate(settings).read_bytes()))
        stage = settings.get("zero_optimization", {}).get("stage", 0)
    except (OSError, ValueError, AttributeError, RecursionError):
        # LLaMA-Factory and Axolotl ship these configs, and recipes name them in the tool's own folder.
        if shipped := re.search(r"(?:ds_z(\d)_\w*config|deepspeed_configs/zero(\d)\w*)\.json$", str(source.peek(name))):
            source.take(name, "target.strategy")
            return shipped[1] or shipped[2]
        source.drop(name, "That DeepSpeed config could not be read. Set `target.strategy`.", affects_training=True)
        return None
    source.take(name, "target.strategy")
    return stage
