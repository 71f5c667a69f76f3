"""Checks that the dataset format suits the method, the system prompt and the model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words
from expspec.plan.context import ValidationContext, check
from expspec.sources.datasets import training_fields

DATA_FORMAT = Rule(
    "rows-suit-method",
    reason="GRPO rows have a `prompt`, unless an environment takes them as tasks. SFT rows have `messages`, `prompt` "
    "and `completion`, or `text`. TRL detects the format of all rows from the first one.",
    fix="Use one format for all rows. To rename a column: `columns: {prompt: question}`.",
)
PROMPT_APPLIES = Rule(
    "prompt-applies",
    reason="The spec's `prompt` must be the only system message of every conversation.",
    fix="Remove the system messages from the data, or remove `prompt`.",
)
HAS_TEMPLATE = Rule(
    "chat-template-present",
    reason="Conversations need a chat template to be tokenized.",
    fix="Add `chat_template: {path: …}`, start from an instruction-tuned model, or use plain-text rows.",
)

RowFormat = tuple[str, bool]


@check
def data_format(context: ValidationContext) -> Iterator[Finding]:
    spec = context.spec
    forms: dict[RowFormat, dict[str, Any]] = {}
    for field in training_fields(spec):
        if (facts := context.inputs.data.get(field)) is None:
            continue
        for (columns, conversational), place in facts.shapes.items():
            form = context.method.row_format(columns)
            if form is None:
                needed = context.method.required_columns
                message = f"This row lacks {needed}. The data's columns: {join_words(facts.columns, 'and') or 'none'}."
                yield DATA_FORMAT.fail(message, **_at(field, place))
                return
            forms.setdefault((form, conversational or form == "task"), _at(field, place))
        if spec.prompt and facts.first_system_message:
            message = "This row has a system message of its own, and the spec pins a `prompt`."
            yield PROMPT_APPLIES.fail(message, **_at("prompt", facts.first_system_message))
    if len(forms) > 1:
        (first, _), (second, here) = list(forms.items())[:2]
        yield DATA_FORMAT.fail(f"This row is {_describe(second)}, and the first is {_describe(first)}.", **here)
    elif forms:
        yield from _check_settings(context, next(iter(forms)))


def _check_settings(context: ValidationContext, form: RowFormat) -> Iterator[Finding]:
    spec, (name, conversational) = context.spec, form
    yield DATA_FORMAT.ok(f"Each row is {_describe(form)}.", field="data.train")
    if spec.prompt and name in ("text", "input_ids"):
        message = f"Each row is {_describe(form)}, which has no place for a system prompt."
        yield PROMPT_APPLIES.fail(message, fix="Use conversations or prompt-completion rows.", field="prompt")
    chat = conversational or spec.prompt is not None
    model = context.inputs.models.get("model")
    if chat and spec.chat_template is None and model and model.has_chat_template is False:
        yield HAS_TEMPLATE.fail("The rows are conversations, and the model has no chat template.", field="model")
    if spec.chat_template and not chat:
        message = f"Each row is {_describe(form)}, so the chat template is only saved with the model."
        yield HAS_TEMPLATE.warn(message, fix="Write the rows as conversations to train with it.", field="chat_template")
    yield from context.method.check_row_format(name, chat, _describe(form))


def _describe(form: RowFormat) -> str:
    name, conversational = form
    if name == "messages":
        return "a conversation"
    plain = {"text": "plain text", "input_ids": "a list of tokens", "task": "a task of the environment"}
    return plain.get(name) or f"a {name}{' pair' if '-' in name else ''} of {'messages' if conversational else 'text'}"


def _at(field: str, place: tuple[Path, int]) -> dict[str, Any]:
    return {"field": field, "file": display_path(place[0]), "line": place[1]}
