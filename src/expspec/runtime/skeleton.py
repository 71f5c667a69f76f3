"""Builds a model on the meta device, without weights, and prints its modules. `sources/skeleton.py` starts it.

It reads a config as JSON from stdin. Only classes of transformers itself are built, never a model's own code.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

# These would load code or kernels from elsewhere, or need a quantization library. None changes a shape.
_LEFT_OUT = ("auto_map", "quantization_config", "attn_implementation", "experts_implementation")
_KINDS = {
    "linear": torch.nn.Linear,
    "transposed": transformers.Conv1D,
    "embedding": torch.nn.Embedding,
    "convolution": (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d),
}


def build(settings: dict[str, Any]) -> Any:
    """The class that TRL would load: the one that `architectures` names, or else the one for the model type."""
    with tempfile.TemporaryDirectory() as folder:  # a file may spell infinity in a way that only this reader knows
        Path(folder, "config.json").write_text(json.dumps(_plain(settings)))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, attn_implementation="eager")
    kind: Any = getattr(transformers, config.architectures[0], None) if config.architectures else None
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        if config.architectures and settings.get("auto_map"):
            raise ValueError(f"{config.architectures[0]} is custom code, which is not run before the job")
        with_images, text_only = (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        )
        kind = (with_images if type(config) in with_images else text_only)[type(config)]
    if kind.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    with torch.device("meta"):
        return kind(config)


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if not key.lstrip("_").startswith(_LEFT_OUT)}
    return {key: _plain(value) if isinstance(value, dict) else value for key, value in kept.items()}


def describe(model: Any) -> dict[str, Any]:
    """Each module that has parameters, as [name, kind, shapes, tied], and the config with its defaults filled in."""
    head, seen, modules = model.get_output_embeddings(), set(), []
    for name, module in sorted(model.named_modules(), key=lambda named: named[1] is head):
        own = dict(module.named_parameters(recurse=False))
        shared = {part for part, tensor in own.items() if id(tensor) in seen}
        seen |= set(map(id, own.values()))
        shapes = {part: list(tensor.shape) for part, tensor in own.items() if part == "weight" or part not in shared}
        if shapes:
            kind = next((kind for kind, classes in _KINDS.items() if isinstance(module, classes)), "other")
            kind = "other" if "weight" not in shapes else "head" if module is head else kind
            modules.append([name, kind, shapes, "weight" in shared])
    return {"modules": modules, "config": json.loads(model.config.to_json_string(use_diff=False))}


def answer(settings: dict[str, Any]) -> dict[str, Any]:
    """The model's description, or the `error` with which transformers refuses the config."""
    try:
        return describe(build(settings))
    except (ImportError, OSError, MemoryError):  # faults of this machine, and so not an answer to keep
        raise
    except Exception as error:
        return {"error": " ".join(f"{type(error).__name__}: {error}".split())[:200]}


def main() -> None:
    with contextlib.redirect_stdout(sys.stderr):
        found = answer(json.load(sys.stdin))
    print(f"\n{json.dumps(found)}")


if __name__ == "__main__":
    main()
