"""Optional features. Each is a package that is imported only for a spec that uses it.

`rules.py` validates a spec and `checks.py` checks a finished run, both without torch. `runtime` runs inside the job.
"""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType

from expspec.spec.model import Spec


@dataclass(frozen=True)
class FeaturePackage:
    """A package below `expspec.features`, and when to load it."""

    name: str
    used_by: Callable[[Spec], object]
    checks_every_run: bool = False
    """Its results can be added to any finished run, so `verify` looks for them whatever the spec says."""
    has_checks: bool = True
    """False if it has no `checks.py`, because the general checks cover it."""
    about_training: bool = True
    """False if its checks say nothing about how the weights were trained. They do not affect the stored verdict."""
    filters_rows: Callable[[Spec], object] = lambda spec: False
    """Whether it chooses the rows to train on, so that dataset weights no longer predict the batches."""


def _evaluates(spec: Spec) -> object:
    expect = spec.expect
    has_threshold = any(value is not None for value in (expect.min_score, expect.max_score, expect.min_gain))
    return spec.eval or spec.data.held_out_fields() or has_threshold or expect.gain_resolved


def _mixes(spec: Spec) -> bool:
    first, *others = spec.data.train
    return bool(others) or first.weight is not None or first.fraction < 1


def _acts(spec: Spec) -> object:
    grpo = spec.grpo
    return grpo and (grpo.environment or grpo.shaping or grpo.tools or grpo.max_tool_rounds)


FEATURES = (
    FeaturePackage("added_tokens", lambda spec: spec.tokens),
    FeaturePackage("agents", _acts),
    FeaturePackage(
        "dapo",
        lambda spec: spec.grpo and (spec.grpo.overlong or spec.grpo.dynamic_sampling),
        filters_rows=lambda spec: spec.grpo and spec.grpo.dynamic_sampling,
    ),
    FeaturePackage("distillation", lambda spec: spec.grpo and (spec.grpo.teachers or spec.grpo.routing)),
    FeaturePackage("evaluation", _evaluates, checks_every_run=True),
    FeaturePackage("lineage", lambda spec: True),  # any model folder can carry a lineage
    FeaturePackage("mixture", _mixes),
    FeaturePackage("own_code", lambda spec: spec.trainer or spec.callbacks, has_checks=False),
    FeaturePackage("serving", lambda spec: spec.serve, checks_every_run=True, about_training=False),
    FeaturePackage("starting_adapter", lambda spec: spec.lora and spec.lora.start_from, has_checks=False),
    FeaturePackage("task_sampling", lambda spec: spec.data.sampling),
    FeaturePackage("vision", lambda spec: spec.vision),
)


def used_features(spec: Spec, *, images: bool = False) -> set[str]:
    """The names of the features that a spec uses. Data with `images` uses `vision` without a section for it."""
    names = {feature.name for feature in FEATURES if feature.used_by(spec)}
    return names | {"vision"} if images else names


def import_used(modules: Iterable[str], used: set[str]) -> list[ModuleType]:
    """Import modules, given by their names below `expspec`, and skip those of features that are not `used`."""
    wanted = [name for name in modules if not name.startswith("features.") or name.split(".")[1] in used]
    return [importlib.import_module(f"expspec.{name}") for name in wanted]
