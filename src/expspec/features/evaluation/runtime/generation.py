"""Completions and losses on held-out rows, computed without affecting training.

Every rank makes the same calls to the model in the same order, as sharded engines require.
"""

import contextlib
import copy
import json
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed.fsdp
from transformers import GenerationConfig, set_seed

from expspec.runtime.compat.helpers import unwrapped_for_generation, with_images
from expspec.runtime.compat.sft import has_image_rows, summed_loss, tokenize_eval_rows
from expspec.runtime.compat.trainer import prepare_inputs
from expspec.runtime.compat.types import SftTrainer, Trainer
from expspec.runtime.dataset.columns import as_dataset
from expspec.sources.rows import Row

_INDEX = "expspec_row"
# A base's own generation_config.json fills in whatever is left unset here.
_PLAIN_DECODING = {"num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "use_cache": True}
_PLAIN_SAMPLING = {"do_sample": True, "top_k": 0, "top_p": 1.0, "typical_p": 1.0, "min_p": 0.0}


@contextlib.contextmanager
def isolated_eval(trainer: Trainer, seed: int) -> Iterator[None]:
    """Switch to eval mode with a separate random state, and restore all modes and random generators afterwards."""
    modules = list(trainer.model_wrapped.modules())
    modes = [module.training for module in modules]
    offsets = {module: module.rope_deltas for module in modules if "rope_deltas" in vars(module)}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    device = trainer.accelerator.device
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.no_grad():
            set_seed(seed + trainer.accelerator.process_index)
            trainer.model_wrapped.eval()
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
            if isinstance(module, torch.distributed.fsdp.FSDPModule):
                module.reshard()  # otherwise the root's weights stay gathered until a backward pass
        for module, offset in offsets.items():
            module.rope_deltas = offset


def own_batches(trainer: Trainer, kinds: Sequence[Any], size: int) -> Iterator[tuple[list[int], int]]:
    """This rank's row indices by batch, each with the number that count. A rank with no rows left repeats one.

    All ranks work on the same kind of row at a time, so that either all of them run the vision tower or none does.
    """
    rank, ranks = trainer.accelerator.process_index, trainer.accelerator.num_processes
    for kind in dict.fromkeys(kinds):
        numbers = [number for number, own in enumerate(kinds) if own == kind]
        for start in range(0, len(numbers), size * ranks):
            share = numbers[start : start + size * ranks][rank::ranks]
            yield share or numbers[:1], len(share)


def images_of(row: Row) -> list[Any]:
    return list(row.get("images") or ())


def row_kinds(rows: Sequence[Row]) -> list[bool]:
    return [bool(images_of(row)) for row in rows]


class HeldOutGenerator:
    """Generates with transformers even if vLLM samples the rollouts, so that all runs are scored the same way."""

    def __init__(self, trainer: Trainer, max_tokens: int, temperature: float) -> None:
        self.trainer = trainer
        self.processor = copy.deepcopy(trainer.processing_class)  # padding changes a tokenizer's saved config
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.tokenizer.padding_side = "left"
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        ends = trainer.model.generation_config.eos_token_id
        self.ends = sorted({*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None})
        self.config = GenerationConfig(
            max_new_tokens=max_tokens,
            eos_token_id=self.ends or None,
            pad_token_id=self.tokenizer.pad_token_id,
            **_PLAIN_DECODING,
            **({"temperature": temperature, **_PLAIN_SAMPLING} if temperature else {"do_sample": False}),
        )

    def answer(self, dataset: Any, kinds: Sequence[Any], size: int) -> dict[int, list[int]]:
        """The tokens of the answer to each of this rank's rows."""
        trainer, answers = self.trainer, dict[int, list[int]]()
        with self.model() as (model, synced), trainer.accelerator.autocast():
            for numbers, counted in own_batches(trainer, kinds, size):
                inputs = self._encoded([dataset[number] for number in numbers]).to(trainer.accelerator.device)
                output = model.generate(**inputs, generation_config=self.config, synced_gpus=synced)
                new = output[:counted, inputs["input_ids"].shape[1] :].tolist()
                answers |= {number: self._cut(tokens) for number, tokens in zip(numbers, new, strict=False)}
        return answers

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    @contextlib.contextmanager
    def model(self) -> Iterator[tuple[Any, bool]]:
        """The model to generate with, and the value for `synced_gpus`."""
        trainer, args = self.trainer, self.trainer.args
        if not trainer.is_deepspeed_enabled:
            yield trainer.model, bool(trainer.is_fsdp_enabled) and trainer.accelerator.num_processes > 1
            return
        gather = getattr(args, "ds3_gather_for_generation", True)
        with unwrapped_for_generation(trainer, gather) as model:
            yield model, not gather

    def _encoded(self, rows: list[Row]) -> Any:
        images = [images_of(row) for row in rows]
        is_text = isinstance(rows[0]["prompt"], str)
        texts = [row["prompt"] if is_text else self._rendered(row, own) for row, own in zip(rows, images, strict=True)]
        pictures = {"images": images} if any(images) else {}
        inputs = self.processor(text=texts, **pictures, padding=True, add_special_tokens=is_text, return_tensors="pt")
        if self.processor is self.tokenizer:
            inputs.pop("token_type_ids", None)
        return inputs

    def _rendered(self, row: Row, images: list[Any]) -> str:
        messages = row["prompt"]
        if self.processor is not self.tokenizer:
            messages = with_images(messages, images)
        options = {**getattr(self.trainer, "chat_template_kwargs", {}), **(row.get("chat_template_kwargs") or {})}
        tools = row.get("tools")
        return self.processor.apply_chat_template(
            messages,
            tools=(json.loads(tools) if isinstance(tools, str) else tools) or None,
            chat_template=getattr(self.trainer, "chat_template", None),
            add_generation_prompt=True,
            tokenize=False,
            **options,
        )

    def _cut(self, tokens: list[int]) -> list[int]:
        return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in self.ends), len(tokens))]


class Losses:
    """Each row's mean cross-entropy over its supervised tokens, tokenized and truncated like the training rows."""

    def __init__(self, trainer: SftTrainer, rows: list[Row]) -> None:
        self.trainer = trainer
        unused = () if rows[0].get("completion") is not None else ("prompt",)  # TRL treats it as prompt-completion
        rows = [{name: row[name] for name in row if name not in unused} | {_INDEX: i} for i, row in enumerate(rows)]
        if has_image_rows(trainer):
            rows = [{"images": [], **row} for row in rows]
        self.dataset, self.kinds = as_dataset(rows), row_kinds(rows)
        if (tokenized := tokenize_eval_rows(trainer, self.dataset)) is not None:
            self.dataset, self.kinds = tokenized, [False] * len(tokenized)

    def measure(self) -> dict[int, float]:
        """The loss of each of this rank's rows that has a supervised token."""
        trainer, losses = self.trainer, {}
        model = trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model
        for (position,), counted in own_batches(trainer, self.kinds, 1):
            row = self.dataset[position]
            number = row.pop(_INDEX)
            with trainer.accelerator.autocast():
                loss, tokens = summed_loss(model, prepare_inputs(trainer, trainer.data_collator([row])))
            if counted and tokens:
                losses[number] = loss / tokens
        return losses
