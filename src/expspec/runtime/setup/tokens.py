"""Checks on the tokenized data: dropped and truncated rows, supervised tokens, and the end-of-turn token."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from expspec.core.findings import Finding
from expspec.core.text import pluralize
from expspec.plan.expectations import SUPERVISED, TOKENS_KEPT, TURN_ENDS
from expspec.record.events import Tokens
from expspec.runtime.compat.helpers import end_tokens, with_images
from expspec.runtime.compat.sft import SftMixin
from expspec.runtime.compat.trainer import tokenizer_of
from expspec.runtime.compat.types import GrpoTrainer, SftArguments, SftTrainer, Trainer
from expspec.runtime.dataset.store import derived
from expspec.runtime.images import PLACE
from expspec.runtime.job import Build, Feature
from expspec.runtime.lengths import row_lengths

LONGEST_PROMPTS = 64
SAMPLED_ROWS = 16


@dataclass
class TokenCounts:
    """Counts after tokenizing `rows` rows.

    `kept` remain, in `sequences`; `ended` have a supervised end-of-turn token.
    """

    rows: int
    kept: int = 0
    sequences: int = 0
    truncated: int = 0
    ended: int = 0
    tokens: int = 0
    supervised: int = 0


class TokenCheckMixin(SftMixin):
    """Checks the tokenized data inside the trainer's constructor, which would go on to crash if no row is left."""

    def __init__(self, *, token_check: "SftTokens", **keywords: Any) -> None:
        self.token_check = token_check
        super().__init__(**keywords)

    def on_tokenized(self, rows: int, dataset: Any, processor: Any, args: SftArguments) -> None:
        self.token_check.check(rows, dataset, processor, args)


class SftTokens(Feature[SftTrainer]):
    def applies(self) -> bool:
        return self.spec.sft is not None

    def configure(self, build: Build) -> None:
        build.mixins.append(TokenCheckMixin)
        build.keywords["token_check"] = self

    def check(self, rows: int, dataset: Any, processor: Any, args: SftArguments) -> None:
        limit = args.max_length
        ends = end_tokens(processor)
        what = ["tokens", rows, ends, limit]
        counts = TokenCounts(**derived(dataset, what, lambda: asdict(count_tokens(rows, dataset, ends, limit))))
        if args.packing and args.packing_strategy != "bfd":  # a long row continues in the next sequence
            counts = replace(counts, kept=rows, truncated=0)
        self.job.writer.write(Tokens(**asdict(counts)))
        self.job.writer.report(*token_findings(counts, limit))


class ImageTokens(Feature[SftTrainer]):
    """Checks the lengths of SFT rows with images up front. TRL tokenizes them per batch, and would fail mid-run.

    Every row's length is computed. Rows that are too long, and a sample of the rest, go through the real collator.
    """

    def applies(self) -> bool:
        return self.spec.sft is not None

    def attach(self, trainer: SftTrainer) -> None:
        dataset, limit, writer = trainer.train_dataset, trainer.args.max_length, self.job.writer
        if PLACE not in dataset.column_names:
            return
        places = dataset[PLACE][:]
        dataset = dataset.select({place: index for index, place in enumerate(places)}.values())
        lengths = list(row_lengths(dataset, trainer.processing_class))
        too_long = [index for index, length in enumerate(lengths) if limit and length > limit]
        whole = replace(trainer.data_collator, max_length=None, pad_to_multiple_of=None)
        image_token = getattr(trainer.model.config, "image_token_id", -1)
        ends = end_tokens(trainer.processing_class)
        counts = TokenCounts(len(dataset), kept=len(dataset), sequences=len(dataset), truncated=len(too_long))
        taught_images = 0
        sample = range(0, len(dataset), -(-len(dataset) // SAMPLED_ROWS))
        for index in dict.fromkeys([*too_long, *sample]):
            batch = whole([dataset[index]])
            ids, taught = batch["input_ids"][0].numpy(), batch["labels"][0].numpy() != -100
            taught[0] = False
            if limit and (loss := _lost(ids == image_token, taught, limit)):
                writer.report(_too_long(loss, dataset[index][PLACE], len(too_long), lengths, limit))
            ids, taught = ids[:limit], taught[:limit]
            counts.tokens += len(ids)
            counts.supervised += int(taught.sum())
            counts.ended += bool(np.isin(ids[taught], ends).any())
            taught_images += int((ids[taught] == image_token).sum())
        looked_at = len({*too_long, *sample})
        writer.write(Tokens(**asdict(counts), looked_at=looked_at, longest=max(lengths)))
        writer.report(*token_findings(counts, limit, looked_at))
        if taught_images:
            message = f"{taught_images / counts.supervised:.0%} of the tokens in the loss are image placeholders."
            fix = "Set `sft.loss_on` to `assistant`, or to `completion` for prompt-completion rows."
            writer.report(SUPERVISED.warn(message, fix=fix, field="sft.loss_on"))


def _lost(is_image: np.ndarray, taught: np.ndarray, limit: int) -> str | None:
    if is_image[limit:].any():
        return "cut an image"
    return "leave nothing of the answer" if taught.any() and not taught[:limit].any() else None


def _too_long(loss: str, place: str, too_long: int, lengths: list[int], limit: int) -> Finding:
    file, _, line = place.rpartition(":")
    message = (
        f"Truncating this row to {limit:,} tokens would {loss}. {too_long:,} of {pluralize(len(lengths), 'row')} "
        "exceed "
        "it."
    )
    fix = f"Raise `sft.max_tokens` to {max(lengths)}, the longest row's length, or lower `vision.max_pixels`."
    return TOKENS_KEPT.fail(message, fix=fix, field="sft.max_tokens", file=file, line=int(line), observed=max(lengths))


class PromptTokens(Feature[GrpoTrainer]):
    def applies(self) -> bool:
        return self.spec.grpo is not None

    def attach(self, trainer: GrpoTrainer) -> None:
        """Warn if a prompt plus its completion exceeds the context length. TRL does not truncate prompts."""
        dataset = trainer.train_dataset
        positions = getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None)
        prompts = derived(dataset, "longest prompts", lambda: _longest_prompts(dataset))
        if not all(prompts):  # an environment supplies the prompts
            return
        if "images" in dataset.column_names:
            longest = max(row_lengths(dataset, trainer.processing_class, prompts_only=True))
        else:
            longest = _longest_text(prompts, trainer)
        self.job.writer.write(Tokens(rows=len(dataset), longest_prompt=longest))
        if positions and longest + trainer.max_completion_length > positions:
            message = (
                f"The longest prompt has {longest:,} tokens; with a completion of {trainer.max_completion_length:,} "
                f"it exceeds the model's context length of {positions:,}."
            )
            fix = "Filter out long prompts, or lower `grpo.max_completion_tokens`."
            self.job.writer.report(TOKENS_KEPT.warn(message, fix=fix, field="grpo.max_completion_tokens"))


def _longest_prompts(dataset: Any) -> list[Any]:
    """The prompts with the most text, or [None] if any row has none."""
    if "prompt" not in dataset.column_names:
        return [None]
    longest: list[Any] = []
    for batch in dataset.select_columns("prompt").iter(batch_size=1024):
        if not all(batch["prompt"]):
            return [None]
        longest = sorted([*longest, *batch["prompt"]], key=lambda prompt: len(str(prompt)))[-LONGEST_PROMPTS:]
    return longest


def _longest_text(prompts: list[Any], trainer: Trainer) -> int:
    processor, tokenizer, texts = trainer.processing_class, tokenizer_of(trainer), []
    for prompt in prompts:
        if not isinstance(prompt, str):
            messages = prompt if processor is tokenizer else with_images(prompt)
            prompt = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        texts.append(prompt)
    return max(map(len, tokenizer(texts, add_special_tokens=False)["input_ids"]))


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


def token_findings(counts: TokenCounts, limit: int | None, looked_at: int | None = None) -> Iterator[Finding]:
    """Findings on the counts. `looked_at` is the number of rows that were counted, if not all were."""
    field, rows = "sft.max_tokens", pluralize(counts.rows, "row")
    if not counts.supervised:
        cause = f": each was truncated to {limit} tokens before its answer began" if limit else ""
        yield SUPERVISED.fail(f"None of the {rows} has a supervised token{cause}.", field=field, observed=0)
        return
    among = f" in {looked_at} of the {rows}" if looked_at and looked_at < counts.rows else ""
    message = f"{counts.supervised:,} of {counts.tokens:,} tokens{among} are supervised."
    yield SUPERVISED.ok(message, field="sft.loss_on")
    dropped = counts.rows - counts.kept
    if dropped > 0:
        message = f"{dropped:,} of {rows} were dropped: no supervised token was left within {limit} tokens."
        yield TOKENS_KEPT.warn(message, field=field, expected=counts.rows, observed=counts.kept)
    if counts.truncated:
        yield TOKENS_KEPT.warn(f"{counts.truncated:,} of {rows} were truncated to {limit} tokens.", field=field)
    if not counts.ended and counts.truncated < counts.kept:
        yield TURN_ENDS.warn("No row has an end-of-turn token among its supervised tokens.", field="sft.loss_on")
