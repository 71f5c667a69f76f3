"""The inputs of a TIES or DARE merge: its settings, and each fine-tune's tensors matched to the base."""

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
from expspec.weights.merge_plan import TensorPlan, plan_merge, rows_of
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
    """The settings of a merge. `density` is the share of each delta that is kept; `weights` has one per model."""

    method: str
    density: float
    weights: tuple[float, ...]
    seed: int

    def settings(self) -> dict[str, Any]:
        """The settings that affect the result."""
        unused = ("method", "seed") if self.method == "ties" else ("method",)
        return {name: value for name, value in asdict(self).items() if name not in unused}


def recipes_on(base_folder: Path, folder: Path) -> dict[str, TensorPlan]:
    """A plan for each base tensor that the model or adapter in `folder` may have changed, by its name in the base."""
    base = read_headers(base_folder, adapter=False)
    tied = _is_tied(base_folder, base)
    if is_adapter(folder):
        plans, still_tied = plan_merge(read_adapter(folder), base, tied=tied)
        made = [plan for plan in plans.values() if plan.touched]
        odd = [r.name for r in made if r.name not in base or r.source.shape != base[r.name].shape]
        if tied and not still_tied:
            raise _violation(folder, "changes the head and the embeddings differently, but the base ties them")
    else:
        saved = read_headers(folder)
        pairing = pair_up(saved, base, tied=_is_tied(folder, saved))
        # Saving drops the layers for multi-token prediction, which training leaves alone.
        lacking = [old for old in pairing.missing if component(old.name) != "mtp"]
        unlike = [new for new, old in (*pairing.pairs, *pairing.misshapen) if new.shape != old.shape]
        coded = [new for new, old in (*pairing.pairs, *pairing.quantised) if is_quantised(new, saved)]
        coded += [old for old in base.values() if is_quantised(old, base)]
        odd = [tensor.name for tensor in (*lacking, *pairing.extra, *unlike, *coded)]
        made = [TensorPlan(old.name, old.dtype, new, replaced=True) for new, old in pairing.pairs]
        if tied and ties_head(folder) is False:
            raise _violation(folder, "has a head of its own, which the base ties to the embeddings")
    if odd:
        raise _violation(folder, f"does not match the base in {join_words(dict.fromkeys(odd), 'and', 3)}")
    return {plan.name: plan for plan in made if is_plain_float(plan.dtype)}


def values_of(plan: TensorPlan) -> np.ndarray:
    """The planned tensor's values, flattened."""
    if plan.module is None:
        return read_values(plan.source)
    return np.concatenate([rows.merged().reshape(-1) for rows in rows_of(plan)])


def same_values(a: Path, b: Path, dtype: str) -> bool:
    """Whether two models are equal after rounding to `dtype`. Stops reading at the first block that differs."""
    first = read_headers(a)
    pairing = pair_up(first, read_headers(b), tied=_is_tied(a, first))
    unpaired = [tensor for tensor in (*pairing.extra, *pairing.missing) if component(tensor.name) != "mtp"]
    if unpaired or pairing.misshapen or pairing.quantised or any(x.shape != y.shape for x, y in pairing.pairs):
        return False
    longest = max(new.elements for new, _ in pairing.pairs)
    for start in range(0, longest, _BLOCK):  # the first block of every tensor first, since many may be unchanged
        for pair in (pair for pair in pairing.pairs if start < pair[0].elements):
            ours, theirs = (read_values(tensor, start, min(start + _BLOCK, tensor.elements)) for tensor in pair)
            if not np.array_equal(rounded(ours, dtype), rounded(theirs, dtype), equal_nan=True):
                return False
    return True


def _is_tied(folder: Path, tensors: Tensors) -> bool:
    says = ties_head(folder)
    return head_of(tensors) is None if says is None else says


def _violation(folder: Path, problem: str) -> RuleViolation:
    return RuleViolation(COMBINABLE.fail(f"{display_path(folder)} {problem}."))
