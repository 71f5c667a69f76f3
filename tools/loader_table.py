"""Write src/expspec/weights/loader_table.json: how the installed transformers names each class's tensors as it loads.

python tools/loader_table.py
"""

import json
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import conversion_mapping, core_model_loading
from transformers.models.auto import configuration_auto, modeling_auto

TABLE = Path(__file__).resolve().parents[1] / "src/expspec/weights/loader_table.json"
_BY_PATTERN = ("WeightRenaming", "PrefixChange")
"""The renamings that a regular expression describes in full. A class with any other kind is left out."""


def classes() -> dict[str, str]:
    """The name of each class that generates text, and its model type. For one type, the whole model comes first."""
    found: dict[str, str] = {}
    for names in (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    ):
        for model_type, name in names.items():
            found.setdefault(name, model_type)
    return found


def entry(class_name: str) -> dict[str, Any]:
    kind = getattr(transformers, class_name)
    config = (kind.config_class or configuration_auto.CONFIG_MAPPING[classes()[class_name]])()
    model = _skeleton(kind, config)
    transforms = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    converters = [t for t in transforms if isinstance(t, core_model_loading.WeightConverter)]
    renamings = [t for t in transforms if t not in converters]
    if any(type(renaming).__name__ not in _BY_PATTERN for renaming in renamings):
        raise NotImplementedError("it renames tensors with code of its own")
    head, prefix = model.get_output_embeddings(), model.base_model_prefix
    names = list(model.state_dict())
    found = {
        "type": config.model_type,
        "prefix": prefix,
        "top": sorted({name.split(".")[0] for name in names}),
        "inner": sorted({name.split(".")[1] for name in names if name.startswith(f"{prefix}.")}),
        "head": next((f"{name}.weight" for name, module in model.named_modules() if module is head), None),
        "renames": _patterns(renamings),
        "converts": _patterns(converters),
        "ignored": sorted(model._keys_to_ignore_on_load_unexpected or ()),
        "renames_adapters": conversion_mapping.get_checkpoint_conversion_mapping(config.model_type) is not None,
    }
    return {key: value for key, value in found.items() if value}


def _skeleton(kind: Any, config: Any) -> Any:
    """The model without weights. Few layers are enough, and much faster to build, where the config allows them."""
    shallow = type(config)()
    with torch.device("meta"):
        try:
            for part in (shallow, *(getattr(shallow, name, None) for name in shallow.sub_configs)):
                for depth in {"num_hidden_layers", "depth"} & set(vars(part) if part else ()):
                    setattr(part, depth, min(getattr(part, depth), 4))
            return kind(shallow)
        except Exception:
            return kind(config)


def _patterns(transforms: Iterable[Any]) -> list[list[Any]]:
    """[scope, source, targets] for each source pattern, in the order in which transformers tries them."""
    return [
        [transform.scope_prefix, source[:-1], transform.target_patterns]
        for transform in transforms
        for source in (
            part.removesuffix("|") for part in re.split(r"\(\?P<g\d+>", transform.compiled_sources.pattern)[1:]
        )
    ]


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    lines = []
    for name in classes():
        try:
            lines.append(f"{json.dumps(name)}:{json.dumps(entry(name), separators=(',', ':'))}")
        except Exception as error:
            print(f"Left out {name}: {str(error).strip()[:80]!r}")
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
