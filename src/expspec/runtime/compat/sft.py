"""Hooks into TRL's SFT trainer."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch

from expspec.runtime.compat.releases import TRL
from expspec.runtime.compat.trainer import private
from expspec.runtime.compat.types import Batch, SftArguments, SftTrainer

IGNORED = -100
"""The label of a token that is not in the loss."""


class SftMixin(SftTrainer):
    """The base of mixins for SFT. Tokenized datasets have `labels`, and are truncated, on every TRL release."""

    def on_tokenized(self, rows: int, dataset: Any, processor: Any, args: SftArguments) -> None:
        """Called from the trainer's constructor, with the training data that `rows` rows were tokenized into."""

    def while_tokenizing(self, dataset: Any, args: SftArguments) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def relabeller(self, dataset: Any, processor: Any, args: SftArguments) -> Callable[[Any], Any] | None:
        """A function that changes the `labels` of each tokenized row, before it is truncated or packed."""
        return None

    def _prepare_dataset(self, dataset: Any, processor: Any, args: SftArguments, packing: bool, *rest: Any) -> Any:
        prepare, prepared = private(super())._prepare_dataset, dataset
        with self.while_tokenizing(dataset, args):
            if TRL >= (1, 9) and (relabel := self.relabeller(dataset, processor, args)):
                whole = private(copy.copy(args))
                whole.max_length, whole.shuffle_dataset = None, False
                prepared = prepare(dataset, processor, whole, False, *rest).map(relabel)
            prepared = prepare(prepared, processor, args, packing, *rest)
            if TRL < (1, 9):
                prepared = _labelled(prepared, self.completion_only_loss, args, packing)
        if rest[-1] == "train":
            self.on_tokenized(len(dataset), prepared, processor, args)
        return prepared


def _labelled(dataset: Any, completion_only: bool, args: SftArguments, packing: bool) -> Any:
    """Before 1.7 TRL built labels in the collator, before 1.8 it truncated there, and before 1.9 it kept empty rows."""
    columns = [name for name in ("completion_mask", "assistant_masks") if name in dataset.column_names]
    masks = [name for name in columns if completion_only or name != "completion_mask"]
    limit = None if packing else args.max_length
    kept = slice(-limit, None) if limit and args.truncation_mode == "keep_end" else slice(limit)

    def finished(row: dict[str, Any]) -> dict[str, Any]:
        labels = row.get("labels") or row["input_ids"]
        for name in masks:
            labels = [label if wanted else IGNORED for label, wanted in zip(labels, row[name], strict=False)]
        return {"input_ids": row["input_ids"][kept], "labels": labels[kept]}

    dataset = dataset.map(finished, remove_columns=columns)
    return dataset.filter(lambda row: any(label != IGNORED for label in row["labels"])) if limit else dataset


def has_image_rows(trainer: SftTrainer) -> bool:
    return bool(private(trainer)._is_vision_dataset)


def tokenize_eval_rows(trainer: SftTrainer, dataset: Any) -> Any | None:
    """The rows tokenized and truncated like the training data. None if the collator tokenizes each batch instead."""
    if has_image_rows(trainer) or (trainer.args.dataset_kwargs or {}).get("skip_prepare_dataset"):
        return None
    return private(trainer)._prepare_dataset(dataset, trainer.processing_class, trainer.args, False, None, "eval")


def summed_loss(model: Any, inputs: Batch) -> tuple[float, int]:
    """The cross-entropy summed over a batch's supervised tokens, and their number."""
    inputs = {**inputs, "use_cache": False}
    if TRL >= (1, 15):  # the fused head never holds the logits of all tokens
        output = model(**inputs, fused_lm_head=True)
        return -float(output.log_probs.double().sum()), int(output.label_mask.sum())
    labels = inputs.pop("labels")[:, 1:].flatten()
    logits = model(**inputs).logits[:, :-1].flatten(0, 1)
    supervised = labels != IGNORED
    losses = torch.nn.functional.cross_entropy(logits[supervised].float(), labels[supervised], reduction="none")
    return float(losses.double().sum()), int(supervised.sum())
