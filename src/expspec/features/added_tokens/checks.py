"""Checking that the exported tokenizer has the tokens that the run added."""

from collections.abc import Iterator

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.record.events import Export
from expspec.record.names import MODEL
from expspec.verify.context import RunContext, check
from expspec.weights.folder import read_json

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
    saved: set[str] = set()
    try:
        if (file := folder / "tokenizer.json").is_file():
            saved |= {token["content"] for token in read_json(file)["added_tokens"]}
        elif (file := folder / "tokenizer_config.json").is_file():
            saved |= {token["content"] for token in read_json(file)["added_tokens_decoder"].values()}
    except (RuleViolation, OSError, LookupError, TypeError, AttributeError):
        yield TOKENS_EXPORTED.unverified(f"The added tokens cannot be read from {file.name}.", fix="Restore the file.")
        return
    tokens = (*section.add, *section.add_special)
    if missing := [f"`{token}`" for token in tokens if token not in saved]:
        yield TOKENS_EXPORTED.fail(f"The exported tokenizer lacks {join_words(missing, 'and')}.", field="tokens")
    else:
        yield TOKENS_EXPORTED.ok(f"The exported tokenizer has the {pluralize(len(tokens), 'token')}.", field="tokens")
