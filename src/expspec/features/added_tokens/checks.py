"""Checking that the exported tokenizer has the tokens that the run added."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.record.events import Export
from expspec.record.names import MODEL
from expspec.sources.added_tokens import added_tokens
from expspec.verify.context import RunContext, check

TOKENS_EXPORTED = Rule(
    "added-tokens-exported",
    reason="Without the new tokens in its tokenizer, the model's new rows are never read, and cannot be decoded.",
    fix="If the trainer overrides how it saves, make it save its `processing_class` too.",
)


@check(order=17, reads_weights=True)
def added_tokens_exported(context: RunContext) -> Iterator[Finding]:
    section, folder = context.launched.spec.tokens, context.run_dir / MODEL
    if section is None or context.record.last(Export) is None or not folder.is_dir():
        return
    saved = added_tokens(folder) or []
    tokens = (*section.add, *section.add_special)
    if missing := [f"`{token}`" for token in tokens if token not in saved]:
        yield TOKENS_EXPORTED.fail(f"The exported tokenizer lacks {join_words(missing, 'and')}.", field="tokens")
    else:
        yield TOKENS_EXPORTED.ok(f"The exported tokenizer has the {pluralize(len(tokens), 'token')}.", field="tokens")
