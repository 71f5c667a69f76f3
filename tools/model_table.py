"""Write src/expspec/models/model_table.json: what the installed transformers says of each model type.

python tools/model_table.py
"""

import json
import textwrap
from pathlib import Path

from transformers.models.auto import configuration_auto, image_processing_auto, modeling_auto, video_processing_auto

TABLE = Path(__file__).resolve().parents[1] / "src/expspec/models/model_table.json"


def table() -> dict[str, list[str]]:
    classes = {}
    for names, mapping in (
        (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING),
        (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    ):
        classes |= {name: mapping[configuration_auto.CONFIG_MAPPING[name]] for name in names}
    classes = {name: model for name, model in classes.items() if not getattr(model, "is_dummy", False)}
    images = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    videos = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES

    def lacking(kernel: str) -> list[str]:
        """A model that lists its flash kernels is given one from the Hub in place of any other."""
        listed = {name: getattr(model, "_compatible_flash_implementations", None) for name, model in classes.items()}
        return [
            n for n, model in classes.items() if not model._supports_flash_attn or kernel not in (listed[n] or [kernel])
        ]

    found = {
        "known": list(classes),
        "without sdpa": [name for name, model in classes.items() if not model._supports_sdpa],
        "without flash_attention_2": lacking("flash_attention_2"),
        "without flash_attention_3": lacking("flash_attention_3"),
        "needs torchvision": [n for n in classes if n in videos or (n in images and not images[n].get("pil"))],
    }
    return {key: sorted(names) for key, names in found.items()}


def as_text(content: dict[str, list[str]]) -> str:
    lists = {key: textwrap.fill(json.dumps(names), 116, break_on_hyphens=False) for key, names in content.items()}
    return "{\n" + ",\n".join(f' "{key}":\n{textwrap.indent(text, "  ")}' for key, text in lists.items()) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(as_text(table()))
