"""The command lines for a `serve` section, shared by the bundle's serve.sh and `expspec serve`."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from expspec.plan.hardware.gpus import Gpu, gpu_named, gpu_of
from expspec.spec.model import Spec
from expspec.spec.serve import Serve

HOST = "127.0.0.1"
PORT = 8000
PLACEHOLDER = re.compile(r"\{(model|base|name|host|port|upstream)\}")
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def device_of(spec: Spec, serve: Serve) -> str:
    return serve.device or spec.target.device


def serving_gpu(spec: Spec, serve: Serve) -> Gpu | None:
    device = device_of(spec, serve)
    return gpu_of(spec) if device == spec.target.device else gpu_named(device)


def is_separate(spec: Spec, serve: Serve) -> bool:
    """Whether the server loads the base and the adapter, not one model."""
    return spec.lora is not None and serve.adapter == "separate"


def served_name(spec: Spec) -> str:
    """The spec's name, without what vLLM would take for an option or for the `=` of `--lora-modules`."""
    return re.sub(r"[^A-Za-z0-9._/-]+", "-", spec.name).strip("-") or "model"


def server_lines(spec: Spec, serve: Serve) -> list[Sequence[str]]:
    """The server's arguments with their placeholders, grouped into the lines of a script."""
    if serve.command:
        return [serve.command]
    lines: list[Sequence[str]] = [("vllm", "serve", "{model}"), ("--served-model-name", "{name}")]
    if spec.lora and is_separate(spec, serve):
        rank = next((rank for rank in VLLM_RANKS if rank >= spec.lora.rank), spec.lora.rank)
        lines = [
            ("vllm", "serve", "{base}"),
            ("--served-model-name", "{name}-base"),  # so that a request for the run's name gets the adapter
            ("--tokenizer", "{model}"),
            ("--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", "{name}={model}"),
        ]
    options = {
        "--tensor-parallel-size": serve.tensor_parallel,
        "--quantization": serve.quantize,
        "--max-model-len": serve.max_tokens,
        "--gpu-memory-utilization": serve.memory_share,
        "--limit-mm-per-prompt": serve.max_images and json.dumps({"image": serve.max_images}),
    }
    lines += [(name, str(value)) for name, value in options.items() if value]
    if serve.scheduling:
        lines.append(("--async-scheduling" if serve.scheduling == "async" else "--no-async-scheduling",))
    return [*lines, *filter(None, [serve.args]), ("--host", "{host}", "--port", "{port}")]


def server_words(spec: Spec, serve: Serve) -> list[str]:
    return [word for line in server_lines(spec, serve) for word in line]


def requested_model(serve: Serve) -> str:
    named = not serve.command or "name" in placeholders(serve.command)
    return serve.model_name or ("{name}" if named else "{model}")


def server_environment(spec: Spec, serve: Serve) -> dict[str, str]:
    values = {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    values |= {"VLLM_HOST_IP": HOST, "VLLM_NO_USAGE_STATS": "1"}
    if serve.offline:
        values["HF_HUB_OFFLINE"] = "1"
    if device_of(spec, serve) == "cpu":
        values["CUDA_VISIBLE_DEVICES"] = ""
    return values | serve.env


def placeholders(words: Iterable[str]) -> set[str]:
    return {name for word in words for name in PLACEHOLDER.findall(word)}


def filled(word: str, values: Mapping[str, object]) -> str:
    """Fill in the placeholders. Other braces, such as JSON's, are left alone."""
    return PLACEHOLDER.sub(lambda match: str(values[match[1]]), word)
