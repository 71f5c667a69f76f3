"""Checks on the tokenized rows: what is supervised, what is truncated, and whether the model has the tokens."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from expspec.core.cache import remembered
from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path, pluralize
from expspec.models.architectures import dimension
from expspec.plan.context import ValidationContext, check
from expspec.plan.expectations import SUPERVISED, TOKENS_KEPT
from expspec.plan.rendering.errors import CannotRender, RenderFailed
from expspec.plan.rendering.measuring import Measured, at, measure_training, renderer_of
from expspec.plan.rendering.strictness import softened
from expspec.plan.rules.templates import PROMPT_IS_PREFIX
from expspec.sources.data import DataFacts
from expspec.sources.datasets import training_fields
from expspec.sources.row_formats import TRAINED_ON

if TYPE_CHECKING:
    from expspec.plan.rendering.renderer import Renderer

HAS_EMBEDDING = Rule(
    "tokens-have-embeddings",
    reason="A token whose id lies beyond the model's embedding crashes the job at the first batch that has it. On a "
    "GPU the error is a device-side assert that names no token.",
    fix="List the token in `tokens.add` or `tokens.add_special`, which resizes the embedding, or remove it.",
)
ONE_BOS = Rule(
    "one-bos-token",
    reason="The tokenizer adds a BOS token to plain text. Text that a chat template has already formatted then "
    "starts with two, which the model never sees at inference.",
    fix="Remove the token from the text, or give the rows as `messages`.",
)
ANSWERS_HAVE_TEXT = Rule(
    "answers-not-empty",
    reason="An empty answer trains the model to end its turn at once. It usually comes from a wrong column name.",
    fix="Check which column the answers come from, or remove these rows with a `filter`.",
)
PACKED_APART = Rule(
    "packed-rows-separate",
    reason="`wrapped` packing joins rows without marking where each starts, so a row attends to those before it, and "
    "is cut wherever a sequence ends.",
    fix="Remove `trl.packing_strategy`. The default, `bfd`, keeps rows apart.",
)
FIRST_BATCH = Rule(
    "first-batch-matches",
    reason="A collator, a kernel or a release of TRL can lose the loss mask or change the text, and the run still "
    "looks healthy. So the job compares its first batch with the rows as `expspec preview` shows them.",
    fix="Look for code that patches the tokenizer, the collator or the loss, and try the tested releases of TRL and "
    "transformers.",
)

HEAVY_TRUNCATION = 0.1


@check
def tokenized_rows(context: ValidationContext) -> Iterator[Finding]:
    if not (datasets := measure_training(context.spec, context.inputs)):
        return
    renderer = renderer_of(context.spec, context.inputs)
    findings = []
    for name, measured in datasets.items():
        findings += [*_have_embeddings(renderer, name, measured), *_one_bos(renderer, name, measured)]
        findings += _split_prompts(renderer, name, measured)
    if context.spec.sft and context.compiled_batch is None:  # the job counts these over all rows
        findings += _supervised(renderer, datasets)
    yield from (softened(context, finding) for finding in findings)


@check
def answers_not_empty(context: ValidationContext) -> Iterator[Finding]:
    for name in training_fields(context.spec) if context.spec.sft else ():
        facts = context.inputs.data.get(name)
        if facts and (first := facts.sample.first_empty_answer):
            count = facts.sample.empty_answers
            message = f"The answer is empty in {count:,} of {pluralize(facts.rows, 'row')}, first in this one."
            yield ANSWERS_HAVE_TEXT.warn(
                message, field=name, file=display_path(first[0]), line=first[1], observed=count
            )


@check
def packed_rows_separate(context: ValidationContext) -> Iterator[Finding]:
    """Wrapping plain text is the usual way to pre-train, so only examples with an answer are warned of."""
    spec = context.spec
    if not (spec.sft and spec.sft.packing and spec.trl.get("packing_strategy") == "wrapped"):
        return
    datasets = [context.inputs.data[name] for name in training_fields(spec) if name in context.inputs.data]
    if any(facts.columns["messages"] or facts.columns["completion"] for facts in datasets):
        message = "With `wrapped` packing, each row sees the questions and answers of the rows packed before it."
        yield PACKED_APART.warn(message, field="trl.packing_strategy")


def _supervised(renderer: "Renderer", datasets: dict[str, Measured]) -> Iterator[Finding]:
    spec, field = renderer.spec, "sft.max_tokens"
    limit = spec.sft and spec.sft.max_tokens
    rows = [rendered for measured in datasets.values() for _, rendered in measured.rows]
    if len(datasets) == len(spec.data.train) and not any(any(renderer.truncated(row).supervised[1:]) for row in rows):
        which = "row" if all(measured.is_whole for measured in datasets.values()) else "sampled row, nor the shortest,"
        if not any(any(row.supervised[1:]) for row in rows):
            fix = "Check `sft.loss_on` against the rows; `expspec preview` shows them."
            yield SUPERVISED.fail(f"No {which} has a supervised token.", fix=fix, field="sft.loss_on", observed=0)
            return
        message = f"No {which} has a supervised token left after truncation to {limit:,} tokens."
        fix = f"Raise `{field}`. The longest row has {max(len(row.ids) for row in rows):,} tokens."
        yield SUPERVISED.fail(message, fix=fix, field=field, observed=0)
        return
    for name, measured in datasets.items():
        cut = [kept for row in measured.drawn if len((kept := renderer.truncated(row)).ids) < len(row.ids)]
        if len(cut) >= HEAVY_TRUNCATION * len(measured.drawn):
            whose = f" of `{name}`" if len(spec.data.train) > 1 else ""
            message = f"{measured.share(len(cut))}{whose} exceed {limit:,} tokens, and are truncated."
            if emptied := sum(not any(row.supervised) for row in cut):
                message += f" {emptied:,} of these keep no supervised token."
            fix = f"Raise `{field}`: 99% of the rows fit in {measured.percentile(99):,} tokens."
            yield TOKENS_KEPT.warn(message, fix=fix, field=field, observed=len(cut) / len(measured.drawn))


def _one_bos(renderer: "Renderer", name: str, measured: Measured) -> Iterator[Finding]:
    token = renderer.special.get("bos_token")
    number = renderer.tokenizer.backend.token_to_id(token) if token else None
    for located, rendered in measured.rows:
        if len(rendered.ids) > 2 and rendered.ids[:2] == [number, number]:
            is_chat = renderer.conversation(renderer.prepared(located[2])) is not None
            fix = "Remove the token from the message or from the chat template." if is_chat else ONE_BOS.fix
            yield ONE_BOS.warn(f"This row starts with two BOS tokens, `{token}`.", fix=fix, **at(name, located))
            return


def _split_prompts(renderer: "Renderer", name: str, measured: Measured) -> Iterator[Finding]:
    """In plain text, the end of the prompt can merge with the start of the completion."""
    split = sum(rendered.splits_prompt for rendered in measured.drawn)
    if 2 * split > len(measured.drawn) and renderer.prompt is None:
        located = next(located for located, rendered in measured.rows if rendered.splits_prompt)
        if isinstance(located[2]["prompt"], str):
            message = f"{measured.share(split)} have a prompt that ends in other tokens once the completion follows it."
            fix = "End the prompt between two tokens: move a trailing space to the start of the completion."
            yield PROMPT_IS_PREFIX.warn(message, fix=fix, **at(name, located))


def _have_embeddings(renderer: "Renderer", name: str, measured: Measured) -> Iterator[Finding]:
    tokenizer, size = renderer.tokenizer, dimension(renderer.tokenizer.config, "vocab_size")
    if size is None or tokenizer.config.get("auto_map"):
        return
    if renderer.spec.tokens:  # the embedding grows to hold the whole vocabulary
        size = max(size, tokenizer.backend.get_vocab_size())

    def failure(number: int, place: dict[str, Any]) -> Finding:
        token = tokenizer.backend.id_to_token(number)
        what = f"the token `{token}`, with the id {number:,}" if token else f"the token id {number:,}"
        message = f"This row has {what}, and the model's embedding has only {pluralize(size, 'row')}."
        fix = HAS_EMBEDDING.fix if token else "Tokenize the rows with this model's tokenizer."
        return HAS_EMBEDDING.fail(message, fix=fix, expected=size, observed=number, **place)

    for located, rendered in measured.rows:
        if (highest := max(renderer.truncated(rendered).ids, default=0)) >= size:
            yield failure(highest, at(name, located))
            return
    beyond = sorted(token for number, token in tokenizer.added.items() if number >= size)
    if beyond and not measured.is_whole and (found := _first_beyond(renderer, measured.facts, beyond, size)):
        yield failure(found[0], {"field": name, "file": display_path(found[1]), "line": found[2]})


def _first_beyond(renderer: "Renderer", facts: DataFacts, tokens: list[str], size: int) -> Any:
    """Search all rows for these added tokens. Returns the id, file and line of the first that the trainer would get."""

    def search() -> list[Any] | None:
        for file, line, row in facts.read():
            text = repr([row.get(column) for column in (*TRAINED_ON, "tools")])
            if any(token in text for token in written):
                try:
                    highest = max(renderer.truncated(renderer.tokens(renderer.prepared(row))).ids, default=0)
                except (CannotRender, RenderFailed):
                    continue
                if highest >= size:
                    return [highest, str(file), line]
        return None

    spec, written = renderer.spec, [repr(token)[1:-1] for token in tokens]
    what = ["beyond", [part.identity for part in facts.parts], tokens, size, renderer.templates, spec.sft, spec.trl]
    return remembered(what, facts.files, search, keep=lambda _: True)
