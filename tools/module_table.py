"""Write src/expspec/models/module_table.json: what the safetensors headers of a model do not say.

python tools/module_table.py

For each class of transformers, it has the buffers that are saved beside the parameters, the modules whose kind does not
follow from their name and shape, and the tie between the head and the embeddings. A class is marked
`approximate` if its headers and these facts still do not give the model. For each model type, it has the names
under which PEFT adapts stacked experts.
"""

import contextlib
import json
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from peft.utils import transformers_weight_conversion as peft_names
from transformers.core_model_loading import revert_weight_conversion

from expspec.models.kinds import guessed_kind, numberless, refined_kind
from expspec.models.layout import Architecture
from expspec.models.quantized import Saved
from expspec.runtime.skeleton import describe
from expspec.sources.skeleton import from_answer
from expspec.weights.saved_model import saved_architecture

TABLE = Path(__file__).resolve().parents[1] / "src/expspec/models/module_table.json"
LOADER_TABLE = TABLE.parents[1] / "weights/loader_table.json"
LAYERS = 6


def skeleton(class_name: str) -> Any:
    """The model without weights: with few layers and all its optional towers, where the config allows that."""
    kind = getattr(transformers, class_name)
    config_class = (
        kind.config_class or transformers.CONFIG_MAPPING[json.loads(LOADER_TABLE.read_text())[class_name]["type"]]
    )
    with torch.device("meta"):
        with contextlib.suppress(Exception):
            config = config_class()
            for name, part_class in config.sub_configs.items():
                if getattr(config, name, None) is None and part_class is not transformers.AutoConfig:
                    setattr(config, name, part_class())
            for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
                for depth in {"num_hidden_layers", "depth"} & set(vars(part) if part else ()):
                    setattr(part, depth, min(getattr(part, depth), LAYERS))
            return kind(config)
        return kind(config_class())


def facts(model: Any) -> dict[str, Any]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    embeddings = None
    with contextlib.suppress(NotImplementedError, AttributeError):
        wanted = model.get_input_embeddings()
        embeddings = next((name for name, module in model.named_modules() if module is wanted), None)
    buffers = [name for name in model.state_dict() if name not in parameters]
    kept = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    saved = {name: [str(t.dtype), list(t.shape)] for name, t in revert_weight_conversion(model, kept).items()}
    return describe(model) | {
        "class": type(model).__name__,
        "buffers": buffers,
        "embeddings": embeddings,
        "saved": saved,
    }


def entry(found: dict[str, Any]) -> dict[str, Any]:
    modules = found["modules"]
    kinds = {
        numberless(name): real
        for name, kind, shapes, _ in modules
        if kind != "head" and (real := refined_kind(name, kind, shapes)) != guessed_kind(name, shapes)
    }
    content = {
        "buffers": sorted({".".join(numberless(name).split(".")[-2:]) for name in found["buffers"]}),
        "kinds": kinds,
        "embeddings": None if found["embeddings"] == "model.embed_tokens" else found["embeddings"],
        "tied": any(tied for _, kind, _, tied in modules if kind == "head"),
    }
    content["approximate"] = bool(differences(found, content))
    return {key: value for key, value in content.items() if value}


def differences(found: dict[str, Any], content: dict[str, Any]) -> set[Any]:
    """How the model differs from what expspec makes of the headers that saving it would write."""

    def layout(architecture: Architecture) -> set[Any]:
        """Stacked experts may be saved transposed, which changes no count."""
        return {
            (module.name, module.kind, module.tied, part, tuple(sorted(shape)) if module.kind == "experts" else shape)
            for module in architecture.modules
            for part, shape in module.shapes.items()
        }

    tensors = {
        n: Saved("F32" if "float" in dtype else "I64", tuple(shape), 0) for n, (dtype, shape) in found["saved"].items()
    }
    config = found["config"] | {"architectures": [found["class"]]}
    return layout(saved_architecture(config, tensors, content)) ^ layout(from_answer(found))


def experts() -> dict[str, list[str]]:
    """The names of the gate, up and down projections."""
    found = {}
    for model_type, pattern in sorted(peft_names._MODEL_TO_CONVERSION_PATTERN.items()):
        if (fused := peft_names._MOE_FUSED_TARGETS.get(pattern)) and model_type.islower():
            old_names = {new: old for old, new in peft_names._MOE_TARGET_MODULE_MAPPING[pattern].items()}
            found[model_type] = [*fused["gate_up_proj"], old_names["down_proj"]]
    return found


def write(sections: dict[str, dict[str, Any]]) -> None:
    def lines(section: dict[str, Any]) -> str:
        return ",\n".join(
            f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in section.items() if value
        )

    TABLE.write_text(
        "{" + ",\n".join(f'"{name}":{{\n{lines(section)}\n}}' for name, section in sections.items()) + "}\n"
    )


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    classes = {name: entry(facts(skeleton(name))) for name in json.loads(LOADER_TABLE.read_text())}
    write({"experts": experts(), "classes": classes})


if __name__ == "__main__":
    main()
