"""Token counts of rows with images. An image's token count depends only on its size, so each size is processed once."""

import functools
from collections.abc import Iterator
from typing import Any

import PIL.Image
from datasets import Dataset, Image, List

from expspec.runtime.images import size_of

_ONE_IMAGE = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "."}]}]


def row_lengths(dataset: Dataset, processor: Any, *, prompts_only: bool = False) -> Iterator[int]:
    """Each row's length before truncation. With `prompts_only`, the length of its generation prompt."""
    tokenizer = processor.tokenizer

    def length(text: str) -> int:
        return len(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    @functools.cache
    def growth(size: tuple[int, int]) -> int:
        text = processor.apply_chat_template(_ONE_IMAGE, tokenize=False)
        expanded = processor(images=[[PIL.Image.new("RGB", size)]], text=[text], add_special_tokens=False)
        return len(expanded["input_ids"][0]) - length(text)

    for row in dataset.cast_column("images", List(Image(decode=False))):
        messages = row["prompt"] if prompts_only else row.get("messages") or row.get("prompt")
        if messages is None:
            text = row["text"]
        else:
            messages = messages if prompts_only else messages + (row.get("completion") or [])
            text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompts_only)
        yield length(text) + sum(growth(size_of(image)) for image in row["images"])
