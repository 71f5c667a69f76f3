"""Choosing the micro-batch."""

from expspec.plan.batch import Batch, splits
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec


def choose_batch(spec: Spec, inputs: Inputs) -> Batch | None:
    return next(iter(splits(spec)), None)
