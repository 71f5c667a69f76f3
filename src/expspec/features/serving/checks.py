"""Checking a run's last serving gate result, and whether it is stale."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding
from expspec.core.text import display_path, join_words, pluralize
from expspec.features.serving.fingerprint import Serving
from expspec.features.serving.results import GATES_CURRENT, Binding, GateResult, numbered_files, read_result
from expspec.record.names import MODEL
from expspec.spec.serve import Serve
from expspec.verify.context import Result, RunContext, check


@check(order=70, reads_weights=True)
def gates_hold(context: RunContext) -> Iterator[Result]:
    """Report the last gate result. If the spec file has no `serve` section, a bad result is only a warning."""
    is_required = context.spec.serve is not None or context.contract.tree is None
    for result in _last_check(context):
        if isinstance(result, Finding) and result.status in ("fail", "unverified") and not is_required:
            result = replace(result, status="warn", field=None)
        yield result


def _last_check(context: RunContext) -> Iterator[Result]:
    paths = numbered_files(context.run_dir)
    if not paths:
        if context.spec.serve and context.record.finished:
            yield GATES_CURRENT.deferred(
                "The serving gates have not been run. Run them with `expspec serve`.", field="serve"
            )
            yield {"gates": {"status": "not run"}}
        return
    result = read_result(paths[-1])
    serving = _serving(context, result) if result else None
    if result is None or serving is None:
        yield GATES_CURRENT.unverified("The last gate result cannot be read.", file=display_path(paths[-1]))
        yield {"gates": {"status": "unreadable"}}
        return
    changes = list(changes_since(result.binding, serving.binding()))
    device = result.binding.hardware.get("device")
    if changes:
        outcome = "passed" if result.passed else "failed"
        message = f"The serving gates are stale: since they {outcome}, {join_words(changes, 'and', 4)} changed."
        yield GATES_CURRENT.unverified(message, field="serve", observed=changes)
    else:
        yield GATES_CURRENT.ok(f"The gate result matches the current weights and code, on {device}.", field="serve")
        yield from (outcome.finding() for outcome in result.outcomes)
        yield from _earlier_failures(result, paths[:-1])
    title = f"Serving gates, check {paths[-1].stem}, on {device}"
    yield result.table(title, "stale" if changes else "ok")
    yield {"gates": result_json(result, changes)}


def result_json(result: GateResult, changes: list[str]) -> dict[str, Any]:
    return {
        "status": "stale" if changes else "passed" if result.passed else "failed",
        "changed": changes,
        "time": result.time,
        "hardware": result.binding.hardware,
        "digests": result.binding.digests,
        "outcomes": [asdict(outcome) for outcome in result.outcomes],
        "figures": result.figures,
    }


def changes_since(then: Binding, now: Binding) -> Iterator[str]:
    """What changed since a check.

    Hardware is compared only if this machine has the device. A deleted merge does not count, since it can be rebuilt.
    """
    for name in _differing(then.weights, now.weights):
        if name == MODEL or now.weights.get(name) is not None:
            yield f"the weights in {name}"
    yield from (f"the serving code in {name}" for name in _differing(then.code, now.code))
    settings = _differing(then.settings, now.settings)
    if "device" in settings:
        yield f"the hardware ({then.settings.get('device')} to {now.settings['device']})"
    else:
        for name in _differing(then.hardware, now.hardware):
            if name in now.hardware:
                what = "the server" if name == "server" else f"the hardware's {name}"
                yield f"{what} ({then.hardware.get(name)} to {now.hardware[name]})"
    yield from (f"`serve.{name}`" for name in settings if name != "device")


def _differing(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in dict.fromkeys([*then, *now]) if then.get(name) != now.get(name)]


def _serving(context: RunContext, result: GateResult) -> Serving | None:
    """The serving setup to compare with.

    `serve` may be added after the launch, so a spec read from a run or bundle uses the section stored in the result.
    """
    if context.spec.serve and context.contract.tree is not None:
        return Serving(context.spec, context.spec.serve, context.contract.root, context.run_dir)
    try:
        serve = Serve.model_validate({**result.serve, "device": result.binding.settings["device"]})
        root = Path(os.path.normpath(context.run_dir.resolve() / result.root))
    except (ValueError, TypeError, KeyError):
        return None
    return Serving(context.spec, serve, root, context.run_dir)


def _earlier_failures(last: GateResult, paths: list[Path]) -> Iterator[Finding]:
    same = [result for result in map(read_result, paths) if result and result.binding == last.binding]
    if last.passed and (failed := sum(not result.passed for result in same)):
        message = f"With nothing changed, the gates failed in {failed} of {pluralize(len(same) + 1, 'check')}."
        yield GATES_CURRENT.warn(message, fix="Find the cause before relying on the last one.", field="serve")
