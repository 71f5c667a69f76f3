"""The names under which transformers saves a model's tensors."""

from typing import Any


def keep_base_names(model: Any) -> None:
    """Call before saving, so that the tensors have the names that they have in the base model.

    Saving undoes the renamings of loading. Under ZeRO-3, transformers 5.27 also undoes those that did not apply, and
    so saves Qwen3.5 as `model.language_model.model.language_model.*`.
    """
    if conversions := vars(model).get("_weight_conversions"):
        model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
