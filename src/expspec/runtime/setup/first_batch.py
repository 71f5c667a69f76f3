"""Holding the first batch of each launch to what `expspec preview` shows: its text, its mask and its counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import transformers

from expspec.core.findings import Finding
from expspec.core.text import pluralize
from expspec.plan.rendering.errors import CannotRender, RenderFailed
from expspec.plan.rendering.losses import divergence
from expspec.plan.rendering.renderer import Renderer
from expspec.plan.rules.tokens import FIRST_BATCH
from expspec.plan.stack import NEWEST
from expspec.runtime.compat.grpo import on_rewards, on_rollout
from expspec.runtime.compat.releases import TRL
from expspec.runtime.compat.trainer import tokenizer_of
from expspec.runtime.compat.types import GrpoTrainer, SftTrainer, Trainer
from expspec.runtime.dataset.lookup import Tokens, look_up, sequences_of
from expspec.runtime.job import Build, Feature, Job
from expspec.runtime.wrapping import listen
from expspec.sources.rows import Row
from expspec.sources.turn_weights import IGNORED
from expspec.spec.trl_keys import minor_release

RENDERED_ROWS = 16


class FirstBatch(Feature[SftTrainer]):
    """The batch must have the tokenized rows' ids and labels, and those must be what the source rows render to."""

    def applies(self) -> bool:
        return self.spec.sft is not None and self.job.writer.is_main

    def configure(self, build: Build) -> None:
        self._source, self._has_images = build.keywords["train_dataset"], build.has_images

    def attach(self, trainer: SftTrainer) -> None:
        self._trainer, self._is_done = trainer, False
        self._in_loss: int | None = None
        # A compiled model would keep calling the hook after it is removed.
        self._hook = None if self.spec.trl.get("torch_compile") else trainer.model.register_forward_hook(self._on_pass)
        listen(trainer, "compute_loss", self._on_loss)

    def _on_pass(self, model: Any, arguments: Any, output: Any) -> None:
        if model.training and (mask := getattr(output, "label_mask", None)) is not None:
            self._in_loss = int(mask.sum())

    def _on_loss(self, loss: Any, model: Any, batch: Any, *_: Any) -> None:
        if self._is_done or not self._trainer.model.training:
            return
        self._is_done = True
        if self._hook:
            self._hook.remove()
        _report(self.job, self._compared(batch))

    def _compared(self, batch: Any) -> Finding:
        dataset = self._trainer.train_dataset
        if self._has_images:
            return _not_compared("rows with images are tokenized in the collator")
        if self.spec.target.sequence_parallel > 1:
            return _not_compared("each GPU has only a part of each row")
        has_bounds = any(getattr(batch.get(name), "ndim", 0) == 2 for name in ("attention_mask", "position_ids"))
        has_labels = {"input_ids", "labels"} <= {*batch} & {*getattr(dataset, "column_names", ())}
        if not (has_bounds and has_labels and getattr(batch.get("attention_mask"), "ndim", 2) == 2):
            return _not_compared("TRL did not prepare its labels")
        got = sequences_of(batch, tokenizer_of(self._trainer).pad_token_id)
        rows = look_up(dataset, got, unpack="attention_mask" not in batch)
        found = [row for row in rows if row]
        if len(found) < len(got):
            absent = f"{len(got) - len(found):,} of the {pluralize(len(got), 'sequence')} in the first batch"
            return FIRST_BATCH.fail(f"The tokenized data has no row with the tokens of {absent}.")
        supervised, expected = sum(tokens.supervised for tokens in got), sum(row.supervised for _, row in found)
        if not all(tokens.has_labels_of(row) for tokens, (_, row) in zip(got, found, strict=True)):
            message = f"The first batch has other labels than its rows: {supervised:,} supervised tokens"
            message += "." if supervised == expected else f", where they have {expected:,}."
            return FIRST_BATCH.fail(message, field="sft.loss_on", expected=expected, observed=supervised)
        if self._in_loss not in (None, supervised):
            message = f"The loss covers {self._in_loss:,} tokens, and the first batch has {supervised:,} supervised."
            return FIRST_BATCH.fail(message, field="sft.loss_on", expected=supervised, observed=self._in_loss)
        counts = f"{supervised:,} of {pluralize(sum(len(tokens.ids) for tokens in got), 'token')} are supervised"
        try:
            difference = self._from_preview(found[:RENDERED_ROWS])
        except (CannotRender, RenderFailed):
            return FIRST_BATCH.ok(f"The first batch has the ids and labels of its tokenized rows; {counts}.")
        return difference or FIRST_BATCH.ok(f"The first batch is as `preview` shows it; {counts}.")

    def _from_preview(self, rows: list[tuple[int, Tokens]]) -> Finding | None:
        assert self.spec.sft is not None
        renderer, dataset, options = _renderer(self.job), self._trainer.train_dataset, self.spec.trl

        def expected(row: Row) -> Tokens:
            rendered = renderer.truncated(renderer.tokens(row))
            return Tokens.of(rendered.ids, np.where(rendered.supervised, rendered.ids, IGNORED))

        if not self.spec.sft.packing:
            if len(dataset.data) != len(self._source) or (options.get("shuffle_dataset") and TRL < (1, 9)):
                raise CannotRender("the rows are in another order")
            pairs = [(expected(self._source[number]), tokens) for number, tokens in rows]
        elif options.get("packing_strategy", "bfd") == "bfd":  # a packed row does not say which rows it came from
            first = [expected(self._source[number]) for number in range(min(RENDERED_ROWS, len(self._source)))]
            first = [tokens for tokens in first if len(tokens.ids)]
            packed = look_up(dataset, first, unpack=True)
            if not all(packed):
                return FIRST_BATCH.warn("The packed data lacks the tokens that `preview` shows for the first rows.")
            pairs = [(tokens, row[1]) for tokens, row in zip(first, packed, strict=True) if row]
        else:
            raise CannotRender("rows are split between sequences")
        for wanted, tokens in pairs:
            if not np.array_equal(wanted.ids, tokens.ids):
                return _other_ids(self._trainer, wanted.ids.tolist(), tokens.ids.tolist())
            if not wanted.has_labels_of(tokens):
                message = f"A row has another mask than `preview` shows, with {tokens.supervised:,} supervised tokens"
                message += f" instead of {wanted.supervised:,}."
                return _difference(message, field="sft.loss_on", expected=wanted.supervised, observed=tokens.supervised)
        return None


class FirstPrompts(Feature[GrpoTrainer]):
    def applies(self) -> bool:
        return self.spec.grpo is not None and self.job.writer.is_main

    def configure(self, build: Build) -> None:
        self._has_images = build.has_images

    def attach(self, trainer: GrpoTrainer) -> None:
        self._trainer, self._is_done = trainer, False
        self._rows: list[Row] = []
        on_rewards(trainer, self._on_rewards)
        on_rollout(trainer, self._on_rollout)

    def _on_rewards(self, rewards: Any, rows: list[Row]) -> None:
        self._rows = [] if self._is_done else rows

    def _on_rollout(self, rollout: Any) -> None:
        if not self._is_done and self._trainer.model.training:
            self._is_done = True
            _report(self.job, self._compared(rollout))

    def _compared(self, rollout: Any) -> Finding:
        grpo = self.spec.grpo
        assert grpo is not None
        if self._has_images or grpo.environment or grpo.tools:
            return _not_compared("its prompts have images, tools or observations")
        if grpo.dynamic_sampling or len(self._rows) != len(rollout.get("prompt_ids", ())):
            return _not_compared("its groups come from several rollouts")
        try:
            renderer, chosen = _renderer(self.job), range(0, len(self._rows), grpo.group_size)[:RENDERED_ROWS]
            expected = {index: renderer.tokens(self._rows[index]).ids for index in chosen}
        except (CannotRender, RenderFailed) as cause:
            return _not_compared(str(cause).rstrip("."))
        for index, wanted in expected.items():
            if (ids := rollout["prompt_ids"][index][rollout["prompt_mask"][index].bool()].tolist()) != wanted:
                return _other_ids(self._trainer, wanted, ids)
        return FIRST_BATCH.ok("The prompts of the first rollout are as `preview` shows them.")


def _renderer(job: Job) -> Renderer:
    texts = {name: job.pinned.text(name) for name in ("prompt", "chat_template") if getattr(job.spec, name)}
    renderer = Renderer(job.spec, job.path("model"), texts)
    if any("strftime_now" in template for template in renderer.templates.values()):
        raise CannotRender("the chat template prints the date")
    return renderer


def _other_ids(trainer: Trainer, wanted: Sequence[int], got: Sequence[int]) -> Finding:
    """Other ids for the same text mean only that `preview` did not reproduce the tokenizer."""
    shown, text = (tokenizer_of(trainer).decode(ids) for ids in (wanted, got))
    limit = getattr(trainer.args, "max_length", None)
    ours, theirs = ("".join(each.split()).strip("\ufffd") for each in (shown, text))
    is_cut_elsewhere = limit in (len(wanted), len(got)) and (ours in theirs or theirs in ours)
    if ours == theirs or is_cut_elsewhere:
        message = "The trainer divides a row's text into other tokens than `preview` and `validate` do."
        return FIRST_BATCH.warn(message, fix="Take their token counts as estimates for this tokenizer.")
    shared, in_batch, in_preview = divergence(text, shown)
    return _difference(f"After {shared}, a row of the first batch has {in_batch} and `preview` shows {in_preview}.")


def _difference(message: str, **details: Any) -> Finding:
    """`preview` follows the newest tested releases. Others may rightly differ from it, which is only a warning."""
    releases = (TRL[:2], minor_release(transformers.__version__))
    is_tested = releases == (minor_release(NEWEST["trl"]), minor_release(NEWEST["transformers"]))
    return FIRST_BATCH.finding("fail" if is_tested else "warn", message, **details)


def _not_compared(cause: str) -> Finding:
    return FIRST_BATCH.ok(f"The first batch was not compared with `preview`, since {cause}.")


def _report(job: Job, finding: Finding) -> None:
    if finding.status != "pass" and job.spec.trainer is not None:
        finding = _not_compared("`trainer` makes its own batches")
        job.writer.say(finding.message)
    job.writer.report(finding)
