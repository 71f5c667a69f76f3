"""Checks of a full model's weights against its base."""

from collections.abc import Iterator
from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.verify.weights.evidence import (
    BASE_MATCHES,
    CHANGED,
    Changes,
    WeightEvidence,
    by_component,
    evidence_of,
    finite_finding,
    read_base,
    share,
)
from expspec.verify.weights.loading import check_loads
from expspec.verify.weights.movement import norms_moved
from expspec.weights.change import compare, total
from expspec.weights.classes import component_of
from expspec.weights.dtypes import HALVES, NAMES
from expspec.weights.folder import read_headers, ties_head
from expspec.weights.lora import is_lora_tensor
from expspec.weights.pairing import Pairing, Tensors, pair_up, reject_zeroed_tails
from expspec.weights.stream import Progress

TENSORS_KEPT = Rule(
    "tensors-kept",
    reason="Saving keeps only the tensors that the loaded class has, so a vision tower or an MTP head can be dropped "
    "silently.",
    fix="Load the base with the class that it was saved from, or copy the missing tensors back from it.",
)
KEEPS_UPDATE = Rule(
    "export-keeps-update",
    reason="A 16-bit weight has 8 to 11 significant bits, so a step much smaller than the weight rounds back to it.",
    fix="Keep the trainable weights in fp32 (mixed precision) and save them so, or raise the learning rate.",
)

# After 100 steps at a learning rate of 2e-7, pure bf16 changes 0.3% of the weights; fp32 saved as bf16, 2 to 13%.
_ROUNDED_AWAY_BELOW = 0.018


def check_model(folder: Path, base: Path | None, progress: Progress | None, *, guess: bool = False) -> WeightEvidence:
    """With `guess`, also warn of tensors that were probably trainable and never moved."""
    saved = read_headers(folder)
    start, problems = read_base(base) if base else ({}, [])
    if not start:
        no_base = CHANGED.unverified(
            "There is no base to compare the weights with.", fix="Pass the model that training started from as --base."
        )
        finite, loads = (
            finite_finding(measure(saved, Pairing(), progress)),
            check_loads(folder, saved, None, {}, Pairing()),
        )
        return WeightEvidence([finite, *loads, *(problems or [no_base])])
    pairing = pair_up(saved, start, tied=ties_head(folder) is not False)
    changes = measure(saved, pairing, progress)
    findings = [finite_finding(changes), *mismatches(saved, pairing)]
    if not any(finding.rule == BASE_MATCHES.id and finding.status == "fail" for finding in findings):
        findings += [_changed(pairing, changes), *check_loads(folder, saved, base, start, pairing)]
        findings += [*_kept(start, pairing), *rounding(pairing, changes)]
        findings += norms_moved(pairing, changes) if guess else []
    return evidence_of(findings, changes, "Change from the base", **unpaired(pairing))


def measure(saved: Tensors, pairing: Pairing, progress: Progress | None) -> Changes:
    """Measure the change of every saved tensor. One that is not in the base is only checked for NaN and infinity."""
    reject_zeroed_tails(saved, pairing.pairs)
    partners = {new.name: old for new, old in pairing.pairs}
    results = compare([(tensor, partners.get(name)) for name, tensor in saved.items()], progress)
    return dict(zip(saved, results, strict=True))


def unpaired(pairing: Pairing) -> dict[str, list[str]]:
    return {
        "missing_tensors": [tensor.name for tensor in pairing.missing],
        "extra_tensors": [tensor.name for tensor in pairing.extra],
    }


def mismatches(saved: Tensors, pairing: Pairing) -> Iterator[Finding]:
    if pairing.misshapen:
        new, old = pairing.misshapen[0]
        if not new.elements:
            yield BASE_MATCHES.fail(
                f"{new.name} is empty and the base's is {list(old.shape)}: a placeholder of ZeRO-3 was saved.",
                fix="Gather the weights before saving, or recover them with zero_to_fp32.py.",
            )
        else:
            yield BASE_MATCHES.fail(
                f"This is not the model's base: the shapes of {pluralize(len(pairing.misshapen), 'tensor')} differ. "
                f"{new.name} is {list(new.shape)}, and {list(old.shape)} in the base.",
                expected=old.shape,
                observed=new.shape,
            )
    elif not pairing.pairs and not pairing.quantised:
        yield BASE_MATCHES.fail(
            f"None of the model's {pluralize(len(saved), 'tensor')} is in the base under any known name."
        )
    elif resized := [(new, old) for new, old in pairing.pairs if new.shape != old.shape]:
        new, old = resized[0]
        message = (
            f"{new.name} was resized from {old.shape[0]:,} to {new.shape[0]:,} rows; those in common are compared."
        )
        yield BASE_MATCHES.warn(message, fix="This is expected if tokens were added.")
    else:
        yield BASE_MATCHES.ok(f"{pluralize(len(pairing.pairs), 'tensor')} match the base by name and shape.")


def rounding(pairing: Pairing, changes: Changes) -> Iterator[Finding]:
    """Warn if 16-bit rounding lost most of the update.

    Frozen tensors are left out, and so are embeddings, where only the rows of the tokens in the data change.
    """
    moved = [new for new, _ in pairing.pairs if new.dtype in HALVES and changes[new.name].updated]
    moved = [new for new in moved if component_of(new.name) != "embeddings"]
    if not moved:
        return
    summed = total(changes[new.name] for new in moved)
    precision, changed = NAMES[moved[0].dtype], share(summed.updated, summed.elements)
    if summed.updated < _ROUNDED_AWAY_BELOW * summed.elements:
        yield KEEPS_UPDATE.warn(
            f"{precision} rounding lost nearly all of the update: only {changed} of the trained weights changed.",
            observed=summed.updated / summed.elements,
        )
    else:
        yield KEEPS_UPDATE.ok(f"{changed} of the trained weights changed in {precision}.")


def _changed(pairing: Pairing, changes: Changes) -> Finding:
    compared = [changes[new.name] for new, _ in pairing.pairs if new.is_float]
    summed = total(compared)
    if summed.updated:
        tensors = f"{sum(change.updated > 0 for change in compared):,} of {pluralize(len(compared), 'tensor')}"
        return CHANGED.ok(f"{tensors} differ from the base.", observed=summed.changed)
    if pairing.quantised:
        return CHANGED.unverified(
            f"{pluralize(len(pairing.quantised), 'tensor')} cannot be compared: only one side is quantised.",
            fix="Audit the weights from before quantisation, against a base that is not quantised.",
        )
    codes = [new for new, _ in pairing.pairs if not new.is_float and changes[new.name].changed]
    if others := [new.name for new in (*codes, *pairing.extra) if new.is_float or new.name.endswith("weight")]:
        return CHANGED.unverified(
            f"Every tensor that can be compared equals the base; only {join_words(others, 'and', 2)} may have trained.",
            fix="Audit the adapter that PEFT saved."
            if any(map(is_lora_tensor, others))
            else "Compare with a save of the model from before its first step.",
        )
    what = f"All {pluralize(len(compared), 'tensor')} ({pluralize(summed.elements, 'element')})"
    if summed.changed:
        return CHANGED.fail(f"{what} equal the base, apart from rounding to another precision.", observed=0)
    return CHANGED.fail(f"{what} equal the base.", observed=0)


def _kept(base: Tensors, pairing: Pairing) -> Iterator[Finding]:
    # The scales of a quantised tensor exist on one side only, and are neither missing nor extra.
    companions = tuple(tensor.name for pair in pairing.quantised for tensor in pair)
    missing = [tensor for tensor in pairing.missing if not tensor.name.startswith(companions)]
    extra = [tensor.name for tensor in pairing.extra if not tensor.name.startswith(companions)]
    if missing:
        yield TENSORS_KEPT.warn(
            f"The model dropped {len(missing):,} of the base's {pluralize(len(base), 'tensor')} "
            f"({by_component(missing)}): "
            f"{join_words((tensor.name for tensor in missing), 'and', 2)}."
        )
    if extra:
        yield TENSORS_KEPT.warn(
            f"The model has {pluralize(len(extra), 'tensor')} that the base lacks: {join_words(extra, 'and', 2)}.",
            fix="This is expected for a new head. LoRA tensors belong in an adapter, or merged.",
        )
    if not (missing or extra):
        yield TENSORS_KEPT.ok("The model has every tensor of the base.")
