"""Checks that the chat template renders the rows, and leaves nothing out of them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path
from expspec.plan.context import ValidationContext, check
from expspec.plan.expectations import SUPERVISED
from expspec.plan.rendering.errors import CannotRender, NoAssistantTokens, RenderFailed
from expspec.plan.rendering.losses import Text, divergence, ignores_tools, left_out, tool_name
from expspec.plan.rendering.measuring import Measured, at, measure, renderer_of
from expspec.plan.rendering.strictness import softened
from expspec.sources.datasets import HOLDOUT_FIELD, training_fields
from expspec.sources.row_formats import Message, is_untrained
from expspec.sources.rows import Row

if TYPE_CHECKING:
    from expspec.plan.rendering.renderer import Renderer

RENDERS = Rule(
    "rows-render",
    reason="If the chat template does not parse, or it or the tokenizer raises an error on a row, the job crashes "
    "when it reaches that row.",
    fix="Change the row, or give a `chat_template` that accepts it.",
)
KEEPS_MESSAGES = Rule(
    "template-keeps-messages",
    reason="A chat template skips the roles and kinds of content that it does not know, without an error. The run "
    "then looks healthy, and the model never sees that text.",
    fix="Use the roles `system`, `user`, `assistant` and `tool` with text content, or give a `chat_template` that "
    "renders the message.",
)
KEEPS_REASONING = Rule(
    "template-keeps-reasoning",
    reason="Many chat templates remove an assistant's reasoning, from every turn or from all but the last. What is "
    "removed is not trained on.",
    fix="Give a `chat_template` that keeps it. If only earlier turns lose it, make a row of each turn.",
)
SHOWS_TOOLS = Rule(
    "template-shows-tools",
    reason="A chat template without tool support ignores `tools` and `tool_calls`, so the model learns neither which "
    "tools there are nor how to call them.",
    fix="Give a `chat_template` with tool support, or start from a model that has one.",
)
PROMPT_IS_PREFIX = Rule(
    "generation-prompt-matches",
    reason="At inference the model continues the generation prompt. If the trained rows do not begin with the same "
    "text, it is used in a context that it was not trained on.",
    fix="Make the answers begin as the generation prompt ends, or give a `chat_template` that renders both alike.",
)

_QUESTION = {"role": "user", "content": "What is the time?"}


@check
def rows_render(context: ValidationContext) -> Iterator[Finding]:
    spec, inputs = context.spec, context.inputs
    try:
        renderer = renderer_of(spec, inputs)
    except CannotRender as cause:
        if "model" in inputs.paths:  # otherwise the model itself is reported
            yield _deferred(str(cause))
        return
    names = [*training_fields(spec), *([HOLDOUT_FIELD] if spec.data.holdout else [])]
    datasets = {name: measured for name in names if (measured := measure(spec, inputs, name))}
    findings = [finding for name, measured in datasets.items() for finding in _of_dataset(renderer, name, measured)]
    with contextlib.suppress(CannotRender):
        findings += _without_rows(renderer) if not datasets else []
        findings += _tool_loop(renderer)
    first: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first.setdefault((finding.rule, finding.status), softened(context, finding))
    yield from first.values()


def _deferred(cause: str) -> Finding:
    return RENDERS.deferred(f"The rows are not tokenized before the job, since {cause}.", field="model")


def _of_dataset(renderer: "Renderer", name: str, measured: Measured) -> Iterator[Finding]:
    if measured.failure:
        located, failure = measured.failure
        yield _failed(renderer, failure, at(name, located), located[2])
        return
    if measured.unknown:
        yield _deferred(measured.unknown)
    else:
        rendered = len({located[:2] for located, _ in measured.rows})
        message = f"{rendered:,} of {measured.facts.rows:,} rows were tokenized, with every shape of conversation."
        yield RENDERS.ok(message, field=name)
    for located in measured.facts.sample.shapes:
        with contextlib.suppress(CannotRender, RenderFailed):
            yield from _of_row(renderer, renderer.prepared(located[2]), at(name, located))


def _without_rows(renderer: "Renderer") -> Iterator[Finding]:
    """A pinned prompt is checked even where the rows come from a function, a download or an environment."""
    if renderer.prompt is not None:
        answer = {"completion": [{"role": "assistant", "content": "Noon."}]} if renderer.spec.sft else {}
        row, place = {"prompt": [_QUESTION]} | answer, {"field": "prompt"}
        try:
            yield from (f for f in _of_row(renderer, renderer.prepared(row), place) if f.status == "fail")
        except RenderFailed as failure:
            yield _failed(renderer, failure, place, row)


def _failed(renderer: "Renderer", failure: RenderFailed, place: dict[str, Any], row: Row) -> Finding:
    rule, fix, spec = RENDERS, failure.fix or RENDERS.fix, renderer.spec
    if isinstance(failure, NoAssistantTokens):
        rule, place = SUPERVISED, (place if failure.is_about_row else {}) | {"field": "sft.loss_on"}
    elif failure.line is not None:
        file = renderer.tokenizer.folder / "chat_template.jinja"
        place = {"field": "chat_template" if spec.chat_template else "model"}
        place |= {"file": display_path(file), "line": failure.line} if file.is_file() and not spec.chat_template else {}
    elif renderer.prompt is not None and failure.fix is None and _renders_alone(renderer, row):
        message = f"{failure}\nIt accepts the same conversation without the spec's system prompt."
        fix = "Put the prompt's text into the user's message with a `template`, or give a `chat_template`."
        return RENDERS.fail(message, fix=fix, field="prompt")
    return rule.fail(str(failure), fix=fix, **place)


def _renders_alone(renderer: "Renderer", row: Row) -> bool:
    with contextlib.suppress(RenderFailed):
        return bool(renderer.chat((renderer.conversation(renderer.prepared(row)) or [])[1:], renderer.options(row)))
    return False


def _of_row(renderer: "Renderer", row: Row, place: dict[str, Any]) -> Iterator[Finding]:
    def render(messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        return renderer.chat(messages, options)[0]

    if not (messages := renderer.conversation(row)):
        return
    options, is_pair = renderer.options(row), isinstance(row.get("prompt"), list) and bool(row.get("completion"))
    first_trained = len(messages) if renderer.spec.sft is None else len(row["prompt"]) if is_pair else 0
    text = render(messages, options)
    for lost in left_out(render, messages, options):
        message = messages[lost.index]
        is_trained = lost.index >= first_trained and not is_untrained(message)
        if renderer.prompt is not None and lost.index == 0:
            fix = "Put its text into the user's message with a `template`, or give a `chat_template` that renders it."
            yield KEEPS_MESSAGES.fail("The chat template drops the spec's system prompt.", fix=fix, field="prompt")
        else:
            yield from _lost(lost, message, lost.index + (renderer.prompt is None), is_trained, place)
    if any(isinstance(m.get("content"), list) and m["content"] and str(m["content"]) in text for m in messages):
        problem = "The chat template prints a message's list of parts as Python code, with its brackets and keys."
        yield KEEPS_MESSAGES.warn(problem, fix="Make `content` a string.", **place)
    if options.get("tools") and ignores_tools(render, messages, options):
        described = " ".join(str(m.get("content")) for m in messages if m["role"] in ("system", "developer", "user"))
        if not all(tool_name(tool) in described for tool in options["tools"]):
            yield SHOWS_TOOLS.fail("This row has `tools`, and the chat template does not show them.", **place)
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if renderer.spec.sft and (start := first_trained or max(answers, default=0)) in answers and start:
        prompt = render(messages[:start], options | {"add_generation_prompt": True})
        if not text.startswith(prompt):
            shared, at_inference, trained = divergence(prompt, text)
            problem = f"After {shared}, the generation prompt has {at_inference} and the trained row has {trained}."
            yield PROMPT_IS_PREFIX.warn(problem, **place)


def _lost(lost: Text, message: Message, number: int, is_trained: bool, place: dict[str, Any]) -> Iterator[Finding]:
    if lost.kind == "call":
        yield SHOWS_TOOLS.warn(f"The chat template drops a tool call of message {number}.", **place)
    elif lost.kind == "reasoning":
        if is_trained:
            yield KEEPS_REASONING.warn(f"The chat template removes the reasoning of message {number}.", **place)
    elif message.get("tool_calls"):  # templates treat this text as reasoning
        if is_trained:
            problem = f"The chat template removes the text beside the tool call of message {number}."
            yield KEEPS_REASONING.warn(problem, **place)
    else:
        form = " and a list of parts as its content" if len(lost.path) > 1 else ""
        problem = f"The chat template drops message {number}, which has the role `{message['role']}`{form}."
        yield KEEPS_MESSAGES.fail(problem, **place)


def _tool_loop(renderer: "Renderer") -> Iterator[Finding]:
    """TRL's tool loop refuses a template that cannot render a call and its result."""
    grpo = renderer.spec.grpo
    if grpo is None or not (grpo.tools or (grpo.environment and grpo.environment.protocol == "tools")):
        return
    field = "grpo.tools" if grpo.tools else "grpo.environment.protocol"
    for arguments in ({"zone": "UTC"}, '{"zone": "UTC"}'):
        call = {"type": "function", "function": {"name": "clock", "arguments": arguments}}
        answer: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        with contextlib.suppress(RenderFailed):
            text = renderer.chat([_QUESTION, answer, {"role": "tool", "name": "clock", "content": "noon"}], {})[0]
            if all(word in text for word in ("clock", "zone", "UTC", "noon")):
                return
    yield SHOWS_TOOLS.fail("The chat template cannot render a tool call and its result.", field=field)
