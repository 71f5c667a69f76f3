"""Choosing the micro-batch."""

import contextlib

from expspec.models.layout import UnknownArchitecture
from expspec.plan.batch import Batch, splits
from expspec.plan.hardware.fitting import best_fit
from expspec.plan.hardware.gpus import gpu_of
from expspec.plan.hardware.lengths import without_tokenizer
from expspec.plan.hardware.workload import models_by_config
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec


def choose_batch(spec: Spec, inputs: Inputs) -> Batch | None:
    """The largest micro-batch that is estimated to fit the GPU, or the largest of all if there is no estimate.

    The micro-batch affects the weights, so it must not depend on whether the tokenizer, the safetensors headers or
    transformers are at hand. Lengths are estimated from bytes here, and models from their configs alone. The memory
    rule checks the choice against all that is known.
    """
    if gpu_of(spec) and "model" in inputs.models:
        with contextlib.suppress(UnknownArchitecture):
            fit = best_fit(spec, without_tokenizer(inputs), models_by_config(inputs))
            return fit.batch if fit else None
    return next(iter(splits(spec)), None)
