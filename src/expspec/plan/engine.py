"""The trainer arguments that follow from the target."""

from typing import Any

from expspec.plan.batch import Batch
from expspec.spec.model import Spec


def engine_arguments(spec: Spec, batch: Batch) -> dict[str, Any]:
    return {"use_cpu": spec.target.device == "cpu"}
