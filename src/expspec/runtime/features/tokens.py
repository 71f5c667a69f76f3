"""The data after tokenizing: rows dropped or cut, supervised tokens, and the end-of-turn token."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from expspec.core.findings import Finding
from expspec.core.text import count
from expspec.plan.expectations import SUPERVISED, TOKENS_KEPT, TURN_ENDS
from expspec.runtime.features.model import tokenizer_of
from expspec.runtime.job import Build, Feature

LONGEST_PROMPTS = 64


@dataclass
class TokenCounts:
    """`rows` went in, and `kept` came out, in `sequences`; `ended` of them have a supervised end-of-turn token."""

    rows: int
    kept: int = 0
    sequences: int = 0
    truncated: int = 0
    ended: int = 0
    tokens: int = 0
    supervised: int = 0


class SftTokens(Feature):
    order = 30

    def applies(self) -> bool:
        return self.spec.sft is not None

    def configure(self, build: Build) -> None:
        """The check sits inside the trainer's constructor, which goes on to crash on a dataset with no row left."""
        feature = self

        class Checked(build.trainer_class):  # type: ignore[name-defined]
            def _prepare_dataset(self, dataset: Any, *arguments: Any) -> Any:
                prepared = super()._prepare_dataset(dataset, *arguments)
                if arguments[-1] == "train":
                    feature.check(len(dataset), prepared, arguments[0], arguments[1].max_length)
                return prepared

        build.trainer_class = Checked

    def check(self, rows: int, dataset: Any, processor: Any, limit: int | None) -> None:
        counts = count_tokens(rows, dataset, _end_tokens(processor), limit)
        self.job.journal.write("tokens", **asdict(counts))
        self.job.journal.report(*token_findings(counts, limit))


class PromptTokens(Feature):
    def applies(self) -> bool:
        return self.spec.grpo is not None

    def attach(self, trainer: Any) -> None:
        """TRL cuts no prompt, so one that overruns the model's positions would give noise, or a crash."""
        dataset, tokenizer = trainer.train_dataset, tokenizer_of(trainer)
        positions = getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None)
        if "prompt" not in dataset.column_names or tokenizer is not trainer.processing_class:
            return
        prompts = sorted(dataset["prompt"], key=lambda prompt: len(str(prompt)))[-LONGEST_PROMPTS:]
        texts = [
            p if isinstance(p, str) else tokenizer.apply_chat_template(p, tokenize=False, add_generation_prompt=True)
            for p in prompts
        ]
        longest = max(map(len, tokenizer(texts, add_special_tokens=False)["input_ids"]))
        self.job.journal.write("tokens", rows=len(dataset), longest_prompt=longest)
        if positions and longest + trainer.max_completion_length > positions:
            message = (
                f"The longest prompt has {longest:,} tokens; with a completion of {trainer.max_completion_length:,} "
                f"it passes the model's {positions:,} positions."
            )
            fix = "Filter out long prompts, or lower `grpo.max_completion_tokens`."
            self.job.journal.report(TOKENS_KEPT.warn(message, fix=fix, field="grpo.max_completion_tokens"))


def count_tokens(rows: int, dataset: Any, end_tokens: list[int], limit: int | None) -> TokenCounts:
    counts = TokenCounts(rows, sequences=len(dataset))
    columns = [name for name in ("input_ids", "labels", "seq_lengths") if name in dataset.column_names]
    for table in dataset.select_columns(columns).with_format("arrow").iter(batch_size=1024):
        ids, labels = (table[name].combine_chunks().flatten().to_numpy() for name in ("input_ids", "labels"))
        packed = table["seq_lengths"].combine_chunks().flatten() if "seq_lengths" in columns else None
        lengths = (table["labels"].combine_chunks().value_lengths() if packed is None else packed).to_numpy()
        lengths = lengths[lengths > 0]
        ends = np.cumsum(lengths)
        starts = ends - lengths
        taught = labels != -100
        taught[starts] = False  # nothing predicts a row's first token
        is_end = np.isin(ids, end_tokens)
        closes = is_end[ends - 1] | is_end[np.maximum(ends - 2, starts)]  # a newline may follow the token
        counts.kept += len(lengths)
        counts.tokens += len(ids)
        counts.supervised += int(taught.sum())
        counts.ended += int(np.count_nonzero(np.logical_or.reduceat(taught & is_end, starts)))
        counts.truncated += int(np.count_nonzero((lengths == limit) & ~closes))
    return counts


def token_findings(counts: TokenCounts, limit: int | None) -> Iterator[Finding]:
    field, rows = "sft.max_tokens", count(counts.rows, "row")
    if not counts.supervised:
        cause = f": each was cut to {limit} tokens before its answer began" if limit else ""
        yield SUPERVISED.fail(f"None of the {rows} has a supervised token{cause}.", field=field, observed=0)
        return
    yield SUPERVISED.ok(f"{counts.supervised:,} of {counts.tokens:,} tokens are supervised.", field="sft.loss_on")
    dropped = counts.rows - counts.kept if counts.kept == counts.sequences else 0
    if dropped > 0:
        message = f"{dropped:,} of {rows} were dropped: no supervised token was left within {limit} tokens."
        yield TOKENS_KEPT.warn(message, field=field, expected=counts.rows, observed=counts.kept)
    if counts.truncated:
        yield TOKENS_KEPT.warn(f"{counts.truncated:,} of {rows} were cut to {limit} tokens.", field=field)
    if not counts.ended and counts.truncated < counts.kept:
        yield TURN_ENDS.warn("No row has an end-of-turn token among its supervised tokens.", field="sft.loss_on")


def _end_tokens(processor: Any) -> list[int]:
    from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

    tokens = [getattr(processor, "tokenizer", processor).eos_token_id]
    if processor.chat_template:
        tokens.append(get_chat_template_end_of_turn_token_id(processor))
    return [token for token in tokens if token is not None]
