"""A check that LoRA can teach the special tokens that the rows supervise, such as the end of a turn."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words
from expspec.models.names import head_of, token_embeddings_of
from expspec.plan.context import ValidationContext, check
from expspec.plan.rendering.measuring import measure_training, renderer_of

HEAD_KNOWS_TOKENS = Rule(
    "supervised-tokens-learnable",
    reason="In a base model the output rows of unused special tokens are often zero or all alike. LoRA leaves them "
    "frozen, so the model cannot learn to write such a token, and may never end its turn.",
    fix="Add the embeddings and the output head to `lora.train_fully`, or start from the instruction-tuned model.",
)

_HEAD_OR_EMBEDDING = ("head", "embed", "wte")
_ZERO_SHARE, _ALIKE_COSINE = 1e-3, 0.9995
_COMPARED_ROWS = 256


@check
def supervised_tokens_learnable(context: ValidationContext) -> Iterator[Finding]:
    spec, lora = context.spec, context.spec.lora
    if lora is None or spec.sft is None or not (datasets := measure_training(spec, context.inputs)):
        return
    if any(word in str([lora.targets, lora.train_fully]) for word in _HEAD_OR_EMBEDDING):
        return
    renderer = renderer_of(spec, context.inputs)
    rows = (renderer.truncated(rendered) for measured in datasets.values() for _, rendered in measured.rows)
    supervised = {
        token for row in rows for token, wanted in zip(row.ids[1:], row.supervised[1:], strict=True) if wanted
    }
    added = renderer.tokenizer.added
    if not (special := sorted(supervised & added.keys())):
        return
    try:
        untrained = _untrained(renderer.tokenizer.folder, special, sorted(added))
    except (ExpspecError, OSError):
        message = "The output rows of the supervised special tokens are checked once the weights are downloaded."
        yield HEAD_KNOWS_TOKENS.deferred(message, field="lora")
        return
    if untrained:
        tokens = join_words((f"`{added[number]}`" for number in untrained), "and")
        message = f"The rows supervise {tokens}, for which the output head has zeros or a copy of another token's row."
        yield HEAD_KNOWS_TOKENS.warn(f"{message} LoRA leaves the head frozen.", field="lora", observed=untrained)


def _untrained(folder: Path, tokens: Sequence[int], added: Sequence[int]) -> list[int]:
    """Those of the tokens whose row is nearly zero, or points the same way as that of another added or spare token."""
    import numpy as np

    from expspec.weights import read_headers
    from expspec.weights.dtypes import is_plain_float
    from expspec.weights.stream import read_values

    tensors = read_headers(folder)
    head = tensors.get(head_of(tensors) or token_embeddings_of(tensors) or "")
    if head is None or len(head.shape) != 2 or not is_plain_float(head.dtype):
        return []
    size, width = head.shape

    def read(numbers: Sequence[int]) -> np.ndarray:
        return np.array([read_values(head, n * width, (n + 1) * width) for n in numbers], np.float64)

    tokens = [token for token in tokens if token < size]
    others = sorted({*tokens, *(n for n in added[:_COMPARED_ROWS] if n < size), size - 1})
    rows = read(others)
    norms = np.linalg.norm(rows, axis=1)
    usual = np.median(np.linalg.norm(read(range(0, size, max(1, size // 64))), axis=1))
    directions = rows / np.maximum(norms, np.finfo(np.float64).tiny)[:, None]

    def is_untrained(index: int) -> bool:
        alike = np.count_nonzero(directions @ directions[index] > _ALIKE_COSINE)
        return bool(norms[index] < _ZERO_SHARE * usual or alike > 1)

    return [token for token in tokens if is_untrained(others.index(token))]
