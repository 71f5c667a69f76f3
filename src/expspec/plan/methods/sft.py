"""Supervised fine-tuning."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.methods.base import CONTEXT_HOLDS, Method, Scorer
from expspec.sources.data import DataFacts
from expspec.spec.model import Spec

if TYPE_CHECKING:
    from expspec.plan.batch import Batch

LOSS_APPLIES = Rule(
    "loss-on-applies",
    reason="If the rows do not have the part that `sft.loss_on` names, TRL silently trains on every token.",
    fix="Use `completion` with prompt-completion rows, and `assistant` with conversations.",
)


class SftMethod(Method):
    config_class = "SFTConfig"
    trainer_class = "SFTTrainer"
    samples_rollouts = False
    required_columns = "`messages`, `prompt` and `completion`, or `text`"
    default_scorer: Scorer = "loss"
    assumed_input_tokens = 2048

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        assert spec.sft is not None, "the loader fills it in"
        self.sft = spec.sft

    def arguments(self, batch: "Batch") -> dict[str, Any]:
        return {
            "max_length": self.sft.max_tokens,
            "completion_only_loss": {"auto": None, "completion": True}.get(self.sft.loss_on, False),
            "assistant_only_loss": self.sft.loss_on == "assistant",
            "loss_type": self.sft.loss_type,
            "packing": self.sft.packing,
        }

    def steps_per_epoch(self, batch: "Batch", rows: int) -> int:
        per_pass = batch.micro * batch.replicas
        passes = rows // per_pass if self.spec.trl.get("dataloader_drop_last") else -(-rows // per_pass)
        return -(-passes // batch.accumulation)

    @property
    def packs_rows(self) -> bool:
        return self.sft.packing

    @property
    def may_drop_rows(self) -> bool:
        return self.sft.max_tokens is not None and self.sft.loss_on != "all"

    def row_format(self, columns: tuple[str, ...]) -> str | None:
        if "input_ids" in columns:
            return "input_ids"
        if "prompt" in columns and "completion" in columns:
            return "prompt-completion"
        return next((name for name in ("messages", "text") if name in columns), None)

    @property
    def length_limit(self) -> tuple[str, int | None]:
        return "sft.max_tokens", self.sft.max_tokens

    def longest_input(self, data: DataFacts) -> int:
        return data.longest_row

    @property
    def max_input_tokens(self) -> int | None:
        return self.sft.max_tokens

    @property
    def keeps_full_logits(self) -> bool:
        return bool(self.spec.trl.get("label_smoothing_factor"))

    def check_context_length(
        self, tokens: int | None, context_length: int, limit: str, is_counted: bool = False
    ) -> Finding | None:
        field, max_tokens = self.length_limit
        if (max_tokens or math.inf) <= context_length:
            return None
        details = {"fix": f"Set `{field}` to {context_length} or less.", "field": field, "expected": context_length}
        if self.sft.packing and max_tokens:
            message = f"Rows are packed to {max_tokens:,} tokens, beyond {limit}."
            return CONTEXT_HOLDS.fail(message, observed=max_tokens, **details)
        if tokens and tokens > context_length:
            message = f"The longest row, of {'' if is_counted else 'about '}{tokens:,} tokens, exceeds {limit}."
            return CONTEXT_HOLDS.warn(message, observed=tokens, **details)
        if tokens is None and max_tokens:
            message = f"Rows may have {max_tokens:,} tokens, beyond {limit}."
            return CONTEXT_HOLDS.warn(message, observed=max_tokens, **details)
        return None

    def check_row_format(self, row_format: str, conversational: bool, description: str) -> Iterator[Finding]:
        loss_on = self.sft.loss_on
        has_part = {"completion": row_format == "prompt-completion", "assistant": conversational}.get(loss_on, True)
        if not has_part and row_format != "input_ids":
            message = f"`loss_on` is `{loss_on}`, and each row is {description}, which has no such part."
            yield LOSS_APPLIES.fail(message, field="sft.loss_on")
