"""`tokens`: adding tokens to the tokenizer, and rows for them to the embeddings and the output head."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import trl

from expspec.core.text import join_words
from expspec.features.added_tokens.rules import TOKENS_TRAINED, frozen_rows
from expspec.plan.methods import method_of
from expspec.runtime.compat.trainer import after_model_load, tokenizer_of
from expspec.runtime.compat.types import Trainer
from expspec.runtime.job import Build, Feature


class AddedTokens(Feature[Trainer]):
    needs = ("added_tokens",)

    def applies(self) -> bool:
        return self.spec.tokens is not None

    def configure(self, build: Build) -> None:
        assert self.spec.tokens is not None
        self.tokens, processor = self.spec.tokens, build.keywords["processing_class"]
        tokenizer = getattr(processor, "tokenizer", processor)
        vocabulary = tokenizer.get_vocab()
        if known := [f"`{token}`" for token in (*self.tokens.add, *self.tokens.add_special) if token in vocabulary]:
            message = f"The tokenizer already has {join_words(known, 'and')}, so no row is added for that."
            self.job.writer.report(TOKENS_TRAINED.warn(message, fix="List only new tokens.", field="tokens"))
        tokenizer.add_tokens(list(self.tokens.add))
        tokenizer.add_tokens(list(self.tokens.add_special), special_tokens=True)
        self.rows = max(tokenizer.get_vocab().values()) + 1
        build.patches.enter_context(after_model_load(getattr(trl, method_of(self.spec).trainer_class), self._resize))

    def _resize(self, model: Any) -> None:
        """Grow the model. Embeddings that have spare rows are left as they are.

        The new rows have a seed of their own, so that all ranks and GRPO's reference model get the same ones.
        """
        if model.get_input_embeddings().num_embeddings >= self.rows:
            return
        with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(self.spec.seed)
            model.resize_token_embeddings(self.rows)

    def attach(self, trainer: Trainer) -> None:
        if self.spec.lora is None:
            return
        model = trainer.model
        by_token = (model.get_input_embeddings(), model.get_output_embeddings())
        frozen = [
            name
            for name, module in model.named_modules()
            if module in by_token
            and not any(p.requires_grad and "lora_" not in n for n, p in module.named_parameters())
        ]
        if frozen:
            self.job.writer.report(frozen_rows(frozen, self.spec.lora.train_fully))
        # They are saved as `modules_to_save`. PEFT would add two more copies of each, because they were resized.
        model.save_pretrained = functools.partial(model.save_pretrained, save_embedding_layers=False)

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        """A token counts if the live tokenizer has it, and the model has a row for it."""
        tokenizer, rows = tokenizer_of(trainer), trainer.model.config.get_text_config().vocab_size
        ids = {token: number for token, number in tokenizer.get_added_vocab().items() if number < rows}
        live = [token for token in (*self.tokens.add, *self.tokens.add_special) if token in ids]
        special = [token for token in live if tokenizer.added_tokens_decoder[ids[token]].special]
        return {
            "tokens": True,
            "tokens.add": [token for token in self.tokens.add if token in live],
            "tokens.add_special": [token for token in self.tokens.add_special if token in special],
        }
