"""Health rules on which weights moved, and how far: from a run's record, or from the saved weights alone."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.verify.weights.evidence import CHANGED, Changes, WeightEvidence
from expspec.weights.classes import class_of, component_of, is_norm
from expspec.weights.dtypes import HALVES, NAMES
from expspec.weights.pairing import Pairing

if TYPE_CHECKING:
    from expspec.record.events import WeightState

LARGE_ENOUGH = Rule(
    "update-large-enough",
    reason="A far too low learning rate still changes the last bits of some weights, so the run looks trained while "
    "the model answers as its base does.",
    fix="Raise the learning rate. Usual values are 1e-6 to 2e-5 for all weights, and ten times that for LoRA.",
)
TRAINABLE_MOVE = Rule(
    "trainable-tensors-move",
    reason="One class of tensors can stay at its starting values while the rest trains: bf16 rounds every update of a "
    "norm weight away, and no gradient reaches a vision tower under text data.",
    fix="Freeze those tensors, train on data that reaches them, or raise the learning rate.",
)
FROZEN_STAY = Rule(
    "frozen-weights-unchanged",
    reason="An adapter that trained on a drifting base is saved without that base, so it is not the model that was "
    "trained.",
    fix="Find the code that writes to the model. Merging and unmerging an adapter for each rollout does so in bf16, as "
    "older TRL releases do for vLLM: upgrade TRL.",
)

# Adam moves a weight by about the learning rate in a step, and the lowest rates in use are 1e-7 and above.
NEGLIGIBLE_BELOW = 1e-7
_KEEP_FP32 = "Keep the trainable weights in fp32, as `train.precision: bf16-mixed` does, and save them so."
_TOWERS = {"vision": "the vision encoder", "audio": "the audio encoder", "mtp": "the multi-token prediction layers"}


def update_size(evidence: WeightEvidence) -> Iterator[Finding]:
    """Warn if the weights changed, but none by as much as one step at the lowest usual learning rate."""
    if evidence.totals is None or (CHANGED.id, "pass") not in {(f.rule, f.status) for f in evidence.findings}:
        return
    largest = evidence.totals.max_abs
    if 0 < largest < NEGLIGIBLE_BELOW and not evidence.totals.nonfinite:
        yield LARGE_ENOUGH.warn(
            f"The update is negligible: no weight changed by more than {largest:.2g}, which is less than one step at a "
            "learning rate of 1e-7.",
            observed=largest,
        )


def norms_moved(pairing: Pairing, changes: Changes) -> list[Finding]:
    """Warn if 16-bit norm weights equal the base's although every kind of matrix beside them was trained.

    Other unchanged tensors may have been frozen on purpose, which only a record can tell.
    """
    halves = [new for new, _ in pairing.pairs if new.dtype in HALVES and len(new.shape) == 1 and is_norm(new.name)]
    norms = [new for new in halves if component_of(new.name) == "language"]
    if not norms or any(changes[new.name].updated for new in norms):
        return []
    matrices = [new.name for new, _ in pairing.pairs if len(new.shape) > 1 and component_of(new.name) == "language"]
    moved = {class_of(name) for name in matrices if changes[name].updated}
    tables = [new.name for new, _ in pairing.pairs if component_of(new.name) == "embeddings"]
    # A merged adapter changes the matrices too, but not the embeddings.
    if moved != set(map(class_of, matrices)) or not any(changes[name].updated for name in tables):
        return []
    message = (
        f"None of the {pluralize(len(norms), 'norm weight')} moved, while the other layers trained: "
        f"{NAMES[norms[0].dtype]} is too coarse for a small update of a value near 1."
    )
    return [TRAINABLE_MOVE.warn(message, fix=f"{_KEEP_FP32} Ignore this if they were frozen.")]


def recorded_movement(states: Sequence["WeightState"], *, trained: bool) -> Iterator[Finding]:
    """What the job saw of its weights. `trained`: the run has finished, with some effective update."""
    if not states:
        return
    last = states[-1]
    if drift := next(filter(None, map(frozen_drift, states)), None):
        yield drift
    elif last.frozen or last.unchecked:
        unchecked = f" {last.unchecked:,} more could not be checked." if last.unchecked else ""
        same = f"{pluralize(last.frozen, 'frozen tensor')} had the same values at step {last.step} as at the start."
        yield FROZEN_STAY.ok(same + unchecked)
    if not trained or last.unmoved is None:
        return
    in_16_bits = [name for name, dtype in last.unmoved.items() if dtype != "fp32" and name not in _TOWERS]
    if in_16_bits:
        yield TRAINABLE_MOVE.warn(
            f"{_never_moved(in_16_bits, last.step)} {last.unmoved[in_16_bits[0]]} rounds their small updates away.",
            fix=_KEEP_FP32,
        )
    if others := [name for name in last.unmoved if name not in in_16_bits]:
        cause = "No gradient reached them, or the learning rate is too low for their size."
        yield TRAINABLE_MOVE.warn(f"{_never_moved(others, last.step)} {cause}")
    if not last.unmoved:
        yield TRAINABLE_MOVE.ok("Every class of trainable tensors moved.")


def frozen_drift(state: "WeightState") -> Finding | None:
    if not state.drifted:
        return None
    return FROZEN_STAY.warn(
        f"{state.drifted:,} of {pluralize(state.frozen, 'frozen tensor')} had changed by step {state.step}, such as "
        f"{state.first_drifted}.",
        expected=0,
        observed=state.drifted,
        steps=(state.step, state.step),
    )


def _never_moved(classes: list[str], steps: int) -> str:
    names = join_words((_TOWERS.get(name, name) for name in classes), "and", 5)
    return f"These are trainable, and did not move in {pluralize(steps, 'step')}: {names}."
