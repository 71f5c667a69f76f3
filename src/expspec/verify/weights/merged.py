"""Checks that a merged model, made by any tool, equals its base plus its adapter."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.models.names import head_of, token_embeddings_of
from expspec.verify.weights.adapter import fit_finding
from expspec.verify.weights.evidence import (
    BASE_MATCHES,
    CHANGED,
    Changes,
    WeightEvidence,
    by_component,
    evidence_of,
    finite_finding,
    progress_bar,
    read_base,
)
from expspec.verify.weights.loading import check_loads
from expspec.verify.weights.merged_config import check_config, config_differences
from expspec.verify.weights.model import TENSORS_KEPT, measure, mismatches, rounding, unpaired
from expspec.verify.weights.stopping import check_stop_tokens
from expspec.weights.folder import ADAPTER, config_of, is_adapter, read_headers, ties_head
from expspec.weights.header import TensorInfo
from expspec.weights.lora import Adapter, is_lora_tensor, read_adapter
from expspec.weights.merge import TOKENIZER_FILES, chat_template
from expspec.weights.merge_check import count_wrong
from expspec.weights.merge_plan import MERGEABLE, TensorPlan, plan_merge
from expspec.weights.pairing import Pairing, Tensors, counterparts, pair_up
from expspec.weights.stream import Progress, in_threads

_AGAIN = "Merge again with `expspec merge`."
TARGETS = Rule(
    "merge-adds-adapter",
    reason="A merge that matched no module, or used the wrong scale, still loads and runs without an error.",
    fix=_AGAIN,
)
REST = Rule(
    "merge-keeps-rest",
    reason="If a weight outside the adapter's targets differs from the base, the merge probably used a different base.",
    fix="Check --base. A base that was quantised for training must be merged in its original precision.",
)
NO_LORA = Rule(
    "merge-leaves-no-lora",
    reason="LoRA tensors in a full model were saved, not merged, and a server ignores them.",
    fix=_AGAIN,
)
TOKENIZER = Rule(
    "merge-keeps-tokenizer",
    reason="A model served without the tokenizer and chat template of its training gets prompts that it never saw.",
    fix="Copy the tokenizer's files and the chat template beside the merged weights.",
)


@dataclass(frozen=True)
class Parts:
    """The inputs of a merge, and the plan for each of its tensors. `untied`: the merge unties the output head."""

    base: Tensors
    adapter: Adapter
    plans: Mapping[str, TensorPlan]
    tied: bool
    untied: bool
    fit: Finding


def read_parts(base: Path, adapter_folder: Path) -> Parts:
    """Read a base and an adapter. Raises `RuleViolation` if one is damaged or they cannot be merged."""
    tensors, problems = read_base(base)
    if problems:
        raise RuleViolation(*problems)
    adapter = read_adapter(adapter_folder)
    fit = fit_finding(adapter, tensors)
    if fit.status != "pass":
        raise RuleViolation(fit)
    says = ties_head(base)
    was_tied = head_of(tensors) is None if says is None else says
    plans, tied = plan_merge(adapter, tensors, tied=was_tied)
    return Parts(tensors, adapter, plans, tied, not tied and (was_tied or head_of(tensors) != head_of(plans)), fit)


def check_merge(merged: Path, base: Path, adapter: Path, *, progress: bool = False) -> WeightEvidence:
    """Check that each target is base + scale·B·A within rounding, and that every other tensor equals the base."""
    try:
        with progress_bar("Checking the merge", progress) as bar:
            return _check_merge(merged, base, read_parts(base, adapter), bar)
    except RuleViolation as violation:
        # Another tool may have correctly merged a LoRA variant that expspec cannot merge.
        return WeightEvidence(
            [replace(f, status="unverified") if f.rule == MERGEABLE.id else f for f in violation.findings]
        )


def _check_merge(merged: Path, base: Path, parts: Parts, progress: Progress | None) -> WeightEvidence:
    saved, tied = read_headers(merged, adapter=False), ties_head(merged)
    pairing = pair_up(saved, parts.base, tied=tied is not False)
    changes = measure(saved, pairing, progress)
    findings = [parts.fit, finite_finding(changes), *_no_lora(merged, saved)]
    if wrong_base := [f for f in mismatches(saved, pairing) if (f.rule, f.status) == (BASE_MATCHES.id, "fail")]:
        return evidence_of([*findings, *wrong_base], changes, "Change from the base")
    found = counterparts(parts.plans, saved)
    head, tokens = head_of(parts.plans), token_embeddings_of(saved)
    if tied and head and tokens:
        found[head] = saved[tokens]  # what a server uses, whether or not a head was saved
    findings += [
        _targets(parts, found, changes, progress),
        _rest(parts, found, pairing, changes),
        _kept(parts, pairing),
    ]
    if not any(change.updated for change in changes.values()):
        findings.append(CHANGED.fail("The merged model equals the base.", observed=0, fix=None))
    if not any(finding.status == "fail" for finding in findings):
        findings += check_loads(merged, saved, base, parts.base, pairing)
    findings += [*rounding(pairing, changes), *_tokenizer(merged, base, parts.adapter.folder)]
    findings += check_stop_tokens(merged, None)
    differences = config_differences(merged, base)
    if config_of(merged) and config_of(base):
        findings.append(check_config(differences, _changed_by_adapter(parts)))
    return evidence_of(findings, changes, "Change from the base", **unpaired(pairing), config_differences=differences)


def _changed_by_adapter(parts: Parts) -> set[str]:
    """The keys of the config that a right merge changes."""
    tokens = token_embeddings_of(parts.base)
    is_resized = tokens is not None and parts.plans[tokens].source.shape != parts.base[tokens].shape
    return {key for key, needed in {"vocab_size": is_resized, "tie_word_embeddings": parts.untied}.items() if needed}


def _targets(parts: Parts, found: Tensors, changes: Changes, progress: Progress | None) -> Finding:
    untied = {head_of(parts.plans), token_embeddings_of(parts.plans)} if parts.untied else set()
    targets = [plan for plan in parts.plans.values() if plan.touched or plan.name in untied]

    def is_wrong(plan: TensorPlan) -> bool:
        saved = found.get(plan.name)
        return saved is None or saved.shape != plan.source.shape or count_wrong(plan, saved) > 0

    verdicts = in_threads(is_wrong, targets, [plan.source.elements for plan in targets], progress)
    wrong = [plan.name for plan, verdict in zip(targets, verdicts, strict=True) if verdict]
    if not wrong:
        return TARGETS.ok(f"All {pluralize(len(targets), 'target')} equal base + scale·B·A within rounding.")
    right = len(targets) - len(wrong)
    if all(name in found and not changes[found[name].name].updated for name in wrong):
        cause = f"{len(wrong):,} still equal the base, as when the adapter's names match no module"
    elif set(wrong) <= untied:
        cause = "the adapter changes the embeddings and the head differently, but they were merged as one"
    else:
        cause = f"{wrong[0]} is {'something else' if wrong[0] in found else 'missing'}"
    message = f"The adapter is merged into {right:,} of {pluralize(len(targets), 'target')}: {cause}."
    return TARGETS.fail(message, expected=len(targets), observed=right)


def _rest(parts: Parts, found: Tensors, pairing: Pairing, changes: Changes) -> Finding:
    targets = {found[name] for name, plan in parts.plans.items() if plan.touched and name in found}
    if parts.tied and (tokens := token_embeddings_of(parts.plans)) and parts.plans[tokens].touched:
        targets |= {new for new, _ in pairing.pairs if head_of([new.name])}
    rest: list[TensorInfo] = [new for new, _ in pairing.pairs if new not in targets]
    differing = [new.name for new in rest if changes[new.name].updated]
    differing += [new.name for new, old in pairing.pairs if new not in targets and new.shape != old.shape]
    differing += [new.name for new, _ in pairing.quantised]
    if differing:
        names = join_words(dict.fromkeys(differing), "and", 2)
        return REST.fail(f"{pluralize(len(set(differing)), 'tensor')} outside the adapter's targets changed: {names}.")
    return REST.ok(f"The other {pluralize(len(rest), 'tensor')} equal the base.")


def _kept(parts: Parts, pairing: Pairing) -> Finding:
    if missing := pairing.missing:
        return TENSORS_KEPT.fail(
            f"The merge dropped {len(missing):,} of the base's {pluralize(len(parts.base), 'tensor')} "
            f"({by_component(missing)}): {join_words((tensor.name for tensor in missing), 'and', 2)}.",
            fix=_AGAIN,
        )
    expected = counterparts((new.name for new in pairing.extra), {n: r.source for n, r in parts.plans.items()})
    if extra := [new.name for new in pairing.extra if new.name not in expected and not is_lora_tensor(new.name)]:
        message = (
            f"The merge has {pluralize(len(extra), 'tensor')} from neither base nor adapter: "
            f"{join_words(extra, 'and', 2)}."
        )
        return TENSORS_KEPT.fail(message, fix=_AGAIN)
    return TENSORS_KEPT.ok("The merge has every tensor of the base.")


def _no_lora(merged: Path, saved: Tensors) -> Iterator[Finding]:
    if left := [name for name in saved if is_lora_tensor(name) or ".base_layer." in name]:
        yield NO_LORA.fail(f"The model still has {pluralize(len(left), 'tensor')} of LoRA layers, such as {left[0]}.")
    elif is_adapter(merged):
        message = f"{ADAPTER} is in the merged model's folder, so transformers would load the folder as an adapter."
        yield NO_LORA.fail(message, fix="Keep the merged model in a folder of its own.")
    else:
        yield NO_LORA.ok("No LoRA tensor is left.")


def _tokenizer(merged: Path, base: Path, adapter: Path) -> Iterator[Finding]:
    def has_tokenizer(folder: Path) -> bool:
        return any((folder / name).is_file() for name in TOKENIZER_FILES)

    wanted, template = chat_template(adapter) or chat_template(base), chat_template(merged)
    if (has_tokenizer(base) or has_tokenizer(adapter)) and not has_tokenizer(merged):
        yield TOKENIZER.warn(
            f"The merged model has no tokenizer{'' if template or not wanted else ' or chat template'}."
        )
    elif wanted and template != wanted:
        yield TOKENIZER.warn(f"The merged model has {'another' if template else 'no'} chat template.")
    elif has_tokenizer(merged):
        yield TOKENIZER.ok("The tokenizer and the chat template were kept.")
