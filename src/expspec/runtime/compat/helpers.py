"""Functions from the helper modules of TRL, transformers and accelerate.

Each is imported when it is called, so that a job does not fail on a helper that only another feature needs.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from expspec.runtime.compat.releases import TRL
from expspec.runtime.compat.types import Batch, Trainer


def with_images(messages: list[Any], images: Sequence[Any] | None = None) -> list[Any]:
    """A conversation with its content in typed parts and its images in place, as TRL gives it to a processor."""
    from trl.data_utils import prepare_multimodal_messages

    return list(prepare_multimodal_messages(messages, images=images))


def parse_tool_calls(tokenizer: Any, ids: list[int], prompt: list[int], tools: list[Any]) -> dict[str, Any]:
    """A completion as an assistant message, with its `tool_calls` if it has any."""
    from trl.chat_template_utils import parse_response

    return dict(parse_response(tokenizer, ids, prefix=prompt, tools=tools))


def end_of_turn_token(processor: Any) -> int | None:
    """The added token with which the chat template closes an assistant's turn."""
    if TRL >= (1, 20):
        from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

        return get_chat_template_end_of_turn_token_id(processor)  # type: ignore[no-any-return]
    tokenizer, marker = getattr(processor, "tokenizer", processor), "expspec-answer"
    content = marker if tokenizer is processor else [{"type": "text", "text": marker}]
    chat = [{"role": role, "content": content} for role in ("user", "assistant")]
    closing = processor.apply_chat_template(chat, tokenize=False).rpartition(marker)[2].rstrip()
    added = tokenizer.get_added_vocab()
    return added.get(max((token for token in added if closing.endswith(token)), key=len, default=""))


def pad(rows: list[torch.Tensor], value: int, side: str) -> torch.Tensor:
    from trl.trainer.utils import pad

    return pad(rows, padding_value=value, padding_side=side)


def nanstd(values: torch.Tensor, dim: int, *, keepdim: bool = False) -> torch.Tensor:
    """The standard deviation without NaNs, as TRL computes it for advantages."""
    from trl.trainer.utils import nanstd

    return nanstd(values, dim=dim, keepdim=keepdim)


def load_model(folder: str, **keywords: Any) -> Any:
    """Load a model of the class that its config names, as TRL loads the policy."""
    from trl.trainer.utils import create_model_from_path

    return create_model_from_path(folder, **keywords)


def add_fused_head(model: Any, temperature: float) -> None:
    """Let the model return log-probabilities without logits, as the trainer expects of each model that it scores."""
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model, temperature=temperature)


def select_rows(batch: Mapping[str, Any], rows: Sequence[int], *, split_images: bool) -> Batch:
    """These rows of a batch. With `split_images`, its pixels are one sequence, which is first split by row."""
    from trl.trainer.utils import split_pixel_values_by_grid, unsplit_pixel_values_by_grid

    columns = split_pixel_values_by_grid(dict(batch)) if split_images else batch
    chosen = {
        name: column[list(rows)] if isinstance(column, torch.Tensor) else [column[row] for row in rows]
        for name, column in columns.items()
    }
    return dict(unsplit_pixel_values_by_grid(chosen))


def unwrapped_for_generation(trainer: Trainer, gather: bool) -> AbstractContextManager[Any]:
    """The model inside DeepSpeed's engine, with all its weights on this rank if `gather`."""
    from trl.models import unwrap_model_for_generation

    keywords: dict[str, Any] = {"gather_deepspeed3_params": gather}
    if TRL >= (1, 16):
        keywords["gradient_checkpointing_kwargs"] = trainer.args.gradient_checkpointing_kwargs
    return unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator, **keywords)  # type: ignore[no-any-return]


def shuffles_with_own_generator(sampler: Any) -> bool:
    """Whether this is GRPO's sampler, which draws each epoch's order from one generator and has no `set_epoch`."""
    from trl.trainer.utils import RepeatSampler

    return type(sampler) is RepeatSampler and bool(sampler.shuffle)


def shuffles_by_epoch(sampler: Any) -> bool:
    """Whether this is accelerate's sampler, which seeds each epoch's order with `initial_seed + epoch`."""
    from accelerate.data_loader import SeedableRandomSampler

    return isinstance(sampler, SeedableRandomSampler)


def qwen_image_size(height: int, width: int, factor: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
    """The height and width to which Qwen-VL's processors resize an image."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    return smart_resize(height, width, factor, min_pixels, max_pixels)  # type: ignore[no-any-return]


def end_tokens(processor: Any) -> list[int]:
    """The EOS token, and the token with which the chat template ends a turn."""
    tokens = [getattr(processor, "tokenizer", processor).eos_token_id]
    if processor.chat_template:
        tokens.append(end_of_turn_token(processor))
    return [token for token in tokens if token is not None]
