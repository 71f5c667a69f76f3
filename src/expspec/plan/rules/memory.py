"""Checks that the run fits in GPU memory, and in its nodes' RAM."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from expspec.core.findings import Finding, Table
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.models.layout import UnknownArchitecture
from expspec.plan.allocation import checkpoint_minutes
from expspec.plan.context import ValidationContext, apply_rules, check
from expspec.plan.hardware.fitting import Fit, fit_with
from expspec.plan.hardware.gpus import Gpu, gpu_of
from expspec.plan.hardware.host import HostEstimate, host_estimate, judge_request
from expspec.plan.hardware.memory import OVERLAP, disk, gib, loading_peak, vllm_needs
from expspec.plan.hardware.speed import judge_speed
from expspec.plan.hardware.suggestions import Search
from expspec.plan.hardware.workload import Models, Workload, models_of
from expspec.plan.rules.optimizer_size import OPTIMIZER_TAKES_TENSORS
from expspec.spec.model import Spec

MEMORY_FITS = Rule(
    "memory-fits",
    reason="A run that needs more memory than the GPU has runs out of memory at its first step, or at its first long "
    "batch.",
    fix="Use a smaller micro-batch, activation checkpointing, a sharded strategy, more GPUs or LoRA.",
)


class _Trial(ValidationContext):
    """The context of a candidate change, which is checked by every rule except this one."""


def search_for(context: ValidationContext, models: Models, gpu: Gpu) -> Search:
    """Set up the search for changes that make the spec fit in memory without failing another rule."""
    # No suggestion changes the rows, so the trials get the statistics of the data and no files to read. Rules that
    # read rows then give the same findings for every trial, and those cancel out in the comparison.
    data = {name: replace(facts, parts=[]) for name, facts in context.inputs.data.items()}
    inputs = replace(context.inputs, data=data)

    def failures(spec: Spec) -> set[tuple[str, str | None]]:
        findings, _ = apply_rules(_Trial(replace(context.contract, spec=spec), inputs))
        return {(finding.rule, finding.field) for finding in findings if finding.status == "fail"}

    # This failure depends on the strategy and the number of GPUs, so a suggestion that keeps it is of no use.
    before = {failure for failure in failures(context.spec) if failure[0] != OPTIMIZER_TAKES_TENSORS.id}
    return Search(context.spec, context.inputs, models, gpu, allowed=lambda spec: failures(spec) <= before)


@check
def memory_fits(context: ValidationContext) -> Iterator[Finding | Table]:
    spec, gpu, field = context.spec, gpu_of(context.spec), "target.device"
    if isinstance(context, _Trial) or context.batch is None or (gpu is None and spec.target.device != "cpu"):
        return
    if "model" not in context.inputs.models:
        if gpu:
            message = "Memory is not estimated without the model's config.json; `model.config` can name a copy."
            yield MEMORY_FITS.deferred(message, field="model")
        return
    try:
        fit = fit_with(spec, context.inputs, models_of(context.inputs), context.batch)
    except UnknownArchitecture as cause:
        message = f"Memory is not estimated: {cause}."
        fix = "Try a few steps first, and set `target.micro_batch_size` to what fits."
        yield MEMORY_FITS.warn(message, fix=fix, field="model") if gpu else MEMORY_FITS.ok(message, field="model")
        return
    if gpu is None:
        message = f"The model has {_counts(fit.work)}. A CPU's memory is not checked."
        yield MEMORY_FITS.ok(message, field=field, observed=_figures(fit))
        return
    host = host_estimate(spec, fit.work, context.inputs.models["model"].config)
    yield _table(context, fit, gpu, host)
    findings = [_check_trainer(fit, gpu, host), *_check_vllm(fit, gpu)]
    if any(finding.status != "pass" for finding in findings):
        advice = search_for(context, fit.work.models, gpu).advice()
        findings = [f if f.status == "pass" else replace(f, fix=advice) for f in findings]
    yield from findings
    if fit.can_start and (left_out := fit.work.not_estimated):
        fix = "Try a few steps first, and set `target.micro_batch_size` to what fits."
        yield MEMORY_FITS.warn(f"The peak will be higher, since {left_out} are not estimated.", fix=fix, field="model")
    yield judge_request(spec, host)
    yield from judge_speed(spec, fit.work, gpu) if fit.can_start else ()
    if unsized := fit.work.models.unsized:
        message = (
            f"Memory is not estimated for {join_words((f'`{n}`' for n in unsized), 'and')}: the architecture is "
            "unknown."
        )
        yield MEMORY_FITS.warn(message, fix="Leave room for 2 bytes per parameter on each GPU.", field=unsized[0])


def _counts(work: Workload) -> str:
    return f"{pluralize(work.model.tensors, 'tensor')} and {pluralize(work.model.elements, 'element')}"


def _figures(fit: Fit) -> dict[str, Any]:
    work, estimate = fit.work, fit.estimate
    counts = {"tensors": work.model.tensors, "elements": work.model.elements, "trainable": work.trainable}
    return counts | asdict(estimate) | {"peak": estimate.peak}


def _check_trainer(fit: Fit, gpu: Gpu, host: HostEstimate) -> Finding:
    estimate, has = fit.estimate, f"the {gpu.name} has {gib(gpu.memory)}"
    figures = _figures(fit) | {"host_certain": host.certain, "host_peak": host.peak}
    details = {"field": "target.device", "expected": gpu.memory, "observed": figures}
    whole = "Each GPU loads the whole 4-bit model before it is sharded or offloaded. That takes"
    if estimate.loading > gpu.memory:
        return MEMORY_FITS.fail(f"{whole} {gib(estimate.loading)}, and {has}.", **details)
    if not fit.can_start:
        message = f"Each GPU must hold {gib(estimate.certain)} before any activations, and {has}."
        return MEMORY_FITS.fail(message, **details)
    if fit.trainer_fits and loading_peak(fit.work) > gpu.memory:
        return MEMORY_FITS.warn(f"{whole} about {gib(loading_peak(fit.work))}, and {has}.", **details)
    message = f"The estimated peak is {gib(estimate.peak)} on each GPU, and {has}."
    return MEMORY_FITS.finding("pass" if fit.trainer_fits else "warn", message, **details)


def _check_vllm(fit: Fit, gpu: Gpu) -> Iterator[Finding]:
    sampler = fit.work.sampler
    if sampler is None or fit.sampler_fits:
        return
    weights, needed = vllm_needs(fit.work)
    has = f"its memory budget on the {gpu.name} is {gib(sampler.budget)}"
    details = {"field": "target.vllm", "expected": sampler.budget}
    if weights > sampler.budget:
        message = f"vLLM needs {gib(weights)} on each of its GPUs for the weights alone, and {has}."
        yield MEMORY_FITS.fail(message, observed=weights, **details)
        return
    message = f"vLLM needs about {gib(needed)} to start with a context of {sampler.context:,} tokens, and {has}."
    message += " `trl.vllm_max_model_length` shortens the context."
    yield MEMORY_FITS.warn(message, observed=needed, **details)


def _table(context: ValidationContext, fit: Fit, gpu: Gpu, host: HostEstimate) -> Table:
    work, estimate, train = fit.work, fit.estimate, context.spec.train
    tokens = f"{pluralize(work.micro, 'sequence')} of {pluralize(work.length, 'token')}"
    notes = {"weights": _counts(work), "gradients": f"{work.trainable:,} trainable", "activations": tokens}
    notes |= {"optimizer": work.optimizer, "sampling": pluralize(work.sampled, "sequence") + " at once"}
    rows = [(name, size, notes.get(name, "")) for name, size in estimate.parts.items() if name != OVERLAP]
    if OVERLAP in estimate.parts:
        rows.append(("overlap", estimate.parts[OVERLAP], "these do not peak together"))
    rows.append(("estimated peak", estimate.peak, f"of {gib(gpu.memory)}; at least {gib(estimate.certain)}"))
    if estimate.loading:
        rows.append(("while loading", estimate.loading, "the whole 4-bit model"))
    if work.sampler and not work.sampler.colocated:
        rows.append(("vLLM server", work.sampler.budget, "on each of its own GPUs"))
    rows.append(("host RAM", host.peak, f"on a node, while the job {host.phase}"))
    model, checkpoint = disk(work)
    every, keeps_best = (
        context.steps_in(train.save_every),
        bool(context.spec.eval and context.spec.eval.export == "best"),
    )
    saves = -(-context.steps // every) if every and context.steps else 0
    saves = min(saves, train.keep_checkpoints or saves) if context.steps else train.keep_checkpoints or 0
    if checkpoint_minutes(context.spec):  # the older one is deleted once the newer is whole
        saves = saves + 2 if train.save_every else (train.keep_checkpoints or 1) + 1
    saves += keeps_best
    note = "the final " + ("adapter" if work.adapter else "model")
    if train.save_every or keeps_best or checkpoint_minutes(context.spec):
        note += (
            f" and {pluralize(saves, 'checkpoint')} of {gib(checkpoint)}"
            if saves
            else f"; {gib(checkpoint)} per checkpoint"
        )
    rows.append(("disk", model + saves * checkpoint, note))
    width = max(len(gib(size)) for _, size, _ in rows)
    return Table(f"Memory on each {gpu.name}", ("", "", ""), [(n, gib(size).rjust(width), t) for n, size, t in rows])
