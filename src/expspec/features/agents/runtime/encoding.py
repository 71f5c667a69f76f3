"""Encoding conversations as model inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from expspec.features.agents.runtime.episode import Message, images_of, parts_of
from expspec.runtime.compat.helpers import pad

_PER_TOKEN = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Prompts:
    """Tokenized prompts as TRL's sampler takes them: unpadded ids, images, and other processor outputs."""

    ids: list[list[int]]
    images: list[Any] | None
    fields: dict[str, Any]


@dataclass(frozen=True)
class Encoder:
    """Applies the chat template, with `options` as its keywords."""

    processor: Any
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @property
    def sees_images(self) -> bool:
        return self.tokenizer is not self.processor

    def encode(self, conversations: Sequence[list[Message]]) -> Prompts:
        if self.sees_images:
            conversations = [[self._in_parts(message) for message in messages] for messages in conversations]
        encoded = self.processor.apply_chat_template(
            list(conversations), add_generation_prompt=True, tokenize=True, return_dict=True, **self.options
        )
        images = [images_of(messages) or None for messages in conversations]
        skipped = ("input_ids", "attention_mask")
        fields = {name: value for name, value in encoded.items() if self.sees_images and name not in skipped}
        return Prompts([list(map(int, ids)) for ids in encoded["input_ids"]], images if any(images) else None, fields)

    def tensors(
        self,
        prompts: Prompts,
        sequences: Sequence[list[int]],
        side: Literal["left", "right"],
        device: Any,
        multiple: int = 1,
    ) -> dict[str, torch.Tensor]:
        """The keywords of a forward pass over `sequences`, each of which starts with its prompt.

        Their length is padded to a multiple of `multiple`.
        """

        def padded(rows: Sequence[Sequence[int]], value: int = 0) -> torch.Tensor:
            batch = pad([torch.tensor(row) for row in rows], value, side)
            more = -batch.size(1) % multiple
            return torch.nn.functional.pad(batch, (more, 0) if side == "left" else (0, more), value=value)

        inputs = {
            "input_ids": padded(sequences, self.tokenizer.pad_token_id or 0),
            "attention_mask": padded([[1] * len(ids) for ids in sequences]),
        }
        for name, value in prompts.fields.items():
            if name in _PER_TOKEN:
                rows = zip(value, sequences, strict=True)
                inputs[name] = padded([[*map(int, row), *[0] * (len(ids) - len(row))] for row, ids in rows])
            else:
                inputs[name] = value if isinstance(value, torch.Tensor) else torch.as_tensor(np.asarray(value))
        return {name: tensor.to(device) for name, tensor in inputs.items()}

    def _in_parts(self, message: Message) -> Message:
        parts = [
            {**part, "text": self._inert(part["text"])} if part["type"] == "text" else part
            for part in parts_of(message)
        ]
        return {**message, "content": parts}

    def _inert(self, text: str) -> str:
        """Escape image tokens in an observation or action, which the processor would take for missing images."""
        for name in ("image_token", "video_token"):
            if token := str(getattr(self.processor, name, None) or ""):
                text = text.replace(token, f"{token[0]} {token[1:]}")
        return text


def filler(with_image: bool) -> list[Message]:
    """A dummy conversation for a rank that has none, or none with an image, while another rank has one.

    A sharded model gathers each layer that it runs, so all ranks must run the same layers equally often.
    """
    if not with_image:
        return [{"role": "user", "content": "."}]
    from PIL import Image

    return [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (64, 64), "white")}]}]


def synced(conversations: Sequence[list[Message]], gather: Any) -> list[list[Message]]:
    """The conversations, plus a dummy one if this rank needs it to stay in sync. Empty once no rank has any."""
    own = (bool(conversations), any(images_of(messages) for messages in conversations))
    anything, any_image = map(any, zip(*gather([own]), strict=True))
    return [*conversations, filler(any_image)] if own != (anything, any_image) else list(conversations)


def length_multiple(trainer: Any) -> int:
    """What to pad lengths to. cuDNN's attention keeps a graph in RAM for each shape, so TRL pads on H100s and B200s."""
    uses_cudnn = trainer.accelerator.device.type == "cuda" and torch.backends.cuda.cudnn_sdp_enabled()
    return (uses_cudnn and getattr(trainer, "pad_to_multiple_of", None)) or 1
