"""Several fine-tunes of one base, tensor by tensor: where each differs from it, and how to combine the changes."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from expspec.core.errors import RuleViolation
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words
from expspec.models.names import component, head_of
from expspec.weights.dtypes import is_plain_float, rounded
from expspec.weights.folder import is_adapter, read_headers, ties_head
from expspec.weights.lora import read_adapter
from expspec.weights.merge_plan import Recipe, recipes_of, rows_of
from expspec.weights.pairing import Tensors, is_quantised, pair_up
from expspec.weights.stream import read_values

METHODS = ("ties", "dare-ties", "dare-linear")
COMBINABLE = Rule(
    "models-combinable",
    reason="TIES and DARE combine each model's difference from one base, so all must have that base's tensors.",
    fix="Merge unquantised fine-tunes of one base, with its vocabulary, and name that base with --base.",
)

_BLOCK = 1 << 20


@dataclass(frozen=True)
class Combination:
    """`density` is the share of each change that is kept; `weights` has one for each model."""

    method: str
    density: float
    weights: tuple[float, ...]
    seed: int

    def settings(self) -> dict[str, Any]:
        """Those that bear on the result."""
        unused = ("method", "seed") if self.method == "ties" else ("method",)
        return {name: value for name, value in asdict(self).items() if name not in unused}


def recipes_on(base_folder: Path, folder: Path) -> dict[str, Recipe]:
    """How a model or adapter makes each of the base's tensors that it may have changed, by the base's names."""
    base = read_headers(base_folder, adapter=False)
    tied = _is_tied(base_folder, base)
    if is_adapter(folder):
        recipes, still_tied = recipes_of(read_adapter(folder), base, tied=tied)
        made = [recipe for recipe in recipes.values() if recipe.touched]
        odd = [r.name for r in made if r.name not in base or r.source.shape != base[r.name].shape]
        if tied and not still_tied:
            raise _refusal(folder, "changes the head and the embeddings apart, which the base ties")
    else:
        saved = read_headers(folder)
        pairing = pair_up(saved, base, tied=_is_tied(folder, saved))
        # Saving drops the layers for multi-token prediction, which training leaves alone.
        lacking = [old for old in pairing.missing if component(old.name) != "mtp"]
        unlike = [new for new, old in (*pairing.pairs, *pairing.misshapen) if new.shape != old.shape]
        coded = [new for new, old in (*pairing.pairs, *pairing.quantised) if is_quantised(new, saved)]
        coded += [old for old in base.values() if is_quantised(old, base)]
        odd = [tensor.name for tensor in (*lacking, *pairing.extra, *unlike, *coded)]
        made = [Recipe(old.name, old.dtype, new, replaced=True) for new, old in pairing.pairs]
        if tied and ties_head(folder) is False:
            raise _refusal(folder, "has a head of its own, which the base ties to the embeddings")
    if odd:
        raise _refusal(folder, f"does not match the base in {join_words(dict.fromkeys(odd), 'and', 3)}")
    return {recipe.name: recipe for recipe in made if is_plain_float(recipe.dtype)}


def values_of(recipe: Recipe) -> np.ndarray:
    """The whole tensor, flat."""
    if recipe.module is None:
        return read_values(recipe.source)
    return np.concatenate([rows.merged().reshape(-1) for rows in rows_of(recipe)])


def same_values(a: Path, b: Path, dtype: str) -> bool:
    """Whether two models are one once rounded to `dtype`. Reading ends at the first block that differs."""
    first = read_headers(a)
    pairing = pair_up(first, read_headers(b), tied=_is_tied(a, first))
    unpaired = [tensor for tensor in (*pairing.extra, *pairing.missing) if component(tensor.name) != "mtp"]
    if unpaired or pairing.misshapen or pairing.quantised or any(x.shape != y.shape for x, y in pairing.pairs):
        return False
    longest = max(new.elements for new, _ in pairing.pairs)
    for start in range(0, longest, _BLOCK):  # across the tensors first, since a fine-tune leaves many of them alone
        for pair in (pair for pair in pairing.pairs if start < pair[0].elements):
            ours, theirs = (read_values(tensor, start, min(start + _BLOCK, tensor.elements)) for tensor in pair)
            if not np.array_equal(rounded(ours, dtype), rounded(theirs, dtype), equal_nan=True):
                return False
    return True


def _is_tied(folder: Path, tensors: Tensors) -> bool:
    says = ties_head(folder)
    return head_of(tensors) is None if says is None else says


def _refusal(folder: Path, fault: str) -> RuleViolation:
    return RuleViolation(COMBINABLE.fail(f"{display_path(folder)} {fault}."))
