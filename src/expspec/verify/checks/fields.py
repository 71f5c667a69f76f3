"""Comparing each field of the spec with the value that the job observed."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from expspec.core.findings import Finding, Table
from expspec.core.jsonio import canonical
from expspec.core.text import join_words
from expspec.plan.expectations import AS_ASKED, agrees, inside_missing_section, mismatch
from expspec.record.events import Stop
from expspec.spec.fields import Entry
from expspec.verify.context import Result, RunContext, check

# A change to an execution field normally warns. These affect the run's result, so a change fails.
_FAIL_IF_CHANGED = ("train.save_every", "stack.")
_MARKS = {"pass": "ok", "fail": "DIFFERS", "warn": "differs", "unverified": "no evidence"}
# The fields that were only copied from the spec, in older records that have no `declared` list.
_COPIED_FROM_SPEC = re.compile(
    r"expect\..*|.*\.(args|split|subset|columns)|data\.sampling\..*|grpo\.(routing\..*|teachers\..*\.(weight|serves))"
    r"|grpo\.(shaping\.(?!weight).*|dynamic_sampling\..*|environment\.(history|order|coordinates|prompt_profile))"
    r"|eval\.(id|category|group|judge|hardware|every|batch_size|allow_overlap|lower_is_better)|train\.keep_checkpoints"
)
_ALWAYS_SHOWN = ("seed", "train.precision", "train.optimizer", "train.schedule", "grpo.temperature", "grpo.kl_beta")


@check(order=30)
def settings_took_effect(context: RunContext) -> Iterator[Result]:
    asked, launched = context.contract.entries, context.launched.contract.entries
    observed = context.begin.observed if context.begin else {}
    findings, rows, unobserved = [], [], []
    for path in dict.fromkeys([*asked, *launched]):
        entry = asked.get(path) or replace(launched[path], value=None, is_default=False)
        if entry.kind == "label" or inside_missing_section(path, asked, launched):
            continue
        if path.split(".")[0] == "serve":  # not part of training; the serving checks cover it
            continue
        if path == "expect.accept":  # usually written after the run, and the verdict shows each reason anyway
            continue
        finding = _compare(context, path, entry, launched.get(path), observed)
        if finding is None:
            continue
        is_declared = finding.status == "pass" and _is_declared(context, path)
        if is_declared:
            finding = replace(finding, message=f"`{path}` is declared: the job cannot observe it.", observed=None)
        if finding.status == "unverified":
            unobserved.append(path)
        else:
            findings.append(finding)
        is_notable = not entry.is_default or path in _ALWAYS_SHOWN or finding.observed in entry.alternatives
        if finding.status in ("fail", "warn") or (context.begin and is_notable):
            rows.append(
                (path, finding.expected, finding.observed, "declared" if is_declared else _MARKS[finding.status])
            )
    stopped_for = {event.message for event in context.record.events(Stop)}
    yield from (finding for finding in findings if finding.message not in stopped_for)
    if unobserved and (context.begin or not stopped_for):
        message = f"The record says nothing of {join_words(unobserved, 'and')}."
        yield AS_ASKED.unverified(
            message, fix="Launch the run again.", field=unobserved[0] if len(unobserved) == 1 else None
        )
    if rows:
        rest = len(findings) + len(unobserved) - len(rows)
        yield Table(f"Contract (and {rest} fields at their defaults)", ("field", "asked", "observed", ""), rows)


def _is_declared(context: RunContext, path: str) -> bool:
    declared = context.begin.declared if context.begin else []
    return bool(_COPIED_FROM_SPEC.fullmatch(path)) if declared is None else path in declared


def _compare(
    context: RunContext, path: str, entry: Entry, at_launch: Entry | None, observed: dict[str, Any]
) -> Finding | None:
    was = at_launch.value if at_launch else None
    if path in observed and at_launch and not agrees(at_launch, observed[path]):
        return mismatch(path, was, observed[path])
    if canonical(entry.value) != canonical(was):
        return _changed_since(path, entry, was, observed)
    if path in observed:
        return AS_ASKED.ok(f"`{path}` is as asked.", field=path, expected=entry.value, observed=observed[path])
    newer_than_the_run = entry.is_default and context.begin is not None and path not in context.begin.fields
    if entry.kind == "execution" or newer_than_the_run:
        return None
    return AS_ASKED.unverified("", expected=entry.value)


def _changed_since(path: str, entry: Entry, was: Any, observed: dict[str, Any]) -> Finding:
    """The finding for a field that differs between this spec and the launched one."""
    seen = observed.get(path, was) if was is not None else None
    finding = mismatch(path, entry.value, seen)
    if entry.kind == "experiment" or (path.startswith(_FAIL_IF_CHANGED) and entry.value is not None):
        return finding
    used = "in this spec" if path.startswith("expect.") else "that it was launched with"
    return replace(finding, status="warn", fix=f"The run is checked with the value {used}.")
