"""Write src/expspec/plan/rendering/tokenizer_table.json: the tokenizer class of each model type in transformers.

python tools/tokenizer_table.py
"""

import json
import textwrap
from pathlib import Path

from transformers.models.auto import modeling_auto, tokenization_auto

TABLE = Path(__file__).resolve().parents[1] / "src/expspec/plan/rendering/tokenizer_table.json"


def table() -> dict[str, list[str]]:
    """The causal model types by class, and under `overridden` those for which the config's class is ignored."""
    overridden = tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    found = {"overridden": sorted(overridden)}
    for model_type in sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *overridden}):
        if name := tokenization_auto.TOKENIZER_MAPPING_NAMES.get(model_type):
            name = "TokenizersBackend" if name == "MistralCommonBackend" else name.removesuffix("Fast")
            found.setdefault(name, []).append(model_type)
    return found


if __name__ == "__main__":
    lines = (
        textwrap.fill(f" {json.dumps(key)}: {json.dumps(types)}", 118, subsequent_indent="  ", break_on_hyphens=False)
        for key, types in table().items()
    )
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
