"""Checks on what the spec does with its rows: the holdout, columns that are left out, and untrained turns."""

import re
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path
from expspec.plan.context import ValidationContext, check
from expspec.plan.trl_release import require_trl
from expspec.sources.datasets import training_fields
from expspec.sources.holdout import HOLDOUT_SPLITS
from expspec.sources.unused_text import INPUT_COLUMNS
from expspec.spec.data import DataSource

TEXT_USED = Rule(
    "text-columns-used",
    reason="Only `messages`, `prompt`, `completion` and `text` reach the model. A dataset that keeps part of the "
    "question in another column, as Alpaca does in `input`, trains without it and looks healthy.",
    fix="Add the column with a `template`, or list it in `unused_columns`.",
)
WEIGHTS_APPLY = Rule(
    "turn-weights-apply",
    reason="An assistant turn with `weight: 0` is left out of the loss. That needs rows that are tokenized before "
    "training.",
    fix="End each row's prompt after the last such turn, and train on the completion only.",
)


@check
def holdout_or_eval(context: ValidationContext) -> Iterator[Finding]:
    data = context.spec.data
    if data.holdout is not None and data.eval is not None:
        message = "`data.holdout` and `data.eval` both say which rows are held out."
        yield HOLDOUT_SPLITS.fail(message, fix="Remove one of them.", field="data.holdout")


@check
def text_columns_used(context: ValidationContext) -> Iterator[Finding]:
    if context.method.environment is not None:  # it gets every column
        return
    for field, source in zip(training_fields(context.spec), context.spec.data.train, strict=True):
        facts = context.inputs.data.get(field)
        if facts is None or source.map:  # a function may have read any column
            continue
        for column, (file, line) in facts.unused.items():
            if not _is_used(context, source, column):
                message = f"The column `{column}` has text that does not reach the model."
                yield TEXT_USED.warn(message, field=field, file=display_path(file), line=line, observed=column)


def _is_used(context: ValidationContext, source: DataSource, column: str) -> bool:
    spec = context.spec
    named = [*source.unused_columns, spec.trl.get("dataset_text_field")]
    named += [spec.eval.id, spec.eval.category, spec.eval.group] if spec.eval else []
    if column in named or (source.template and re.search(rf"\b{re.escape(column)}\b", str(source.template))):
        return True
    if not context.method.samples_rollouts:
        return False
    # Rewards get every column, so in GRPO only a part of the prompt that no function asks for is suspect.
    functions = context.inputs.functions.values()
    is_parameter = any(facts.signature and column in facts.signature.names for facts in functions)
    quoted = re.compile(rf"""["']{re.escape(column)}["']""")
    is_key = column in INPUT_COLUMNS and any(
        quoted.search(facts.file.read_text(errors="replace")) for facts in functions
    )
    return column not in INPUT_COLUMNS or is_parameter or is_key


@check
def turn_weights_apply(context: ValidationContext) -> Iterator[Finding]:
    for field in training_fields(context.spec) if context.spec.sft else ():
        facts = context.inputs.data.get(field)
        if facts is None or facts.first_untrained_turn is None:
            continue
        file, line = facts.first_untrained_turn
        if facts.columns["image"] or facts.columns["images"]:
            message = "This row has a turn with `weight: 0`. In data with images, such turns are still trained on."
            yield WEIGHTS_APPLY.warn(message, field=field, file=display_path(file), line=line)
        else:
            yield WEIGHTS_APPLY.ok("Turns with `weight: 0` are left out of the loss.", field=field)
            yield from require_trl(context.spec, (1, 9), field, "A turn with `weight: 0`")
