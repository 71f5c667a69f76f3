"""Whether a spec fits in its target's memory, and with which micro-batch size."""

from dataclasses import dataclass

from expspec.plan.batch import Batch, splits
from expspec.plan.hardware.gpus import Gpu, gpu_of
from expspec.plan.hardware.memory import Estimate, estimate, vllm_needs
from expspec.plan.hardware.workload import Models, Workload, workload_of
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec


@dataclass(frozen=True)
class Fit:
    """The memory estimate for one split of the batch. `gpu` is None on a CPU, whose memory is unknown."""

    gpu: Gpu | None
    batch: Batch
    work: Workload
    estimate: Estimate

    @property
    def can_start(self) -> bool:
        return self.gpu is None or self.estimate.certain <= self.gpu.memory

    @property
    def trainer_fits(self) -> bool:
        return self.gpu is None or self.estimate.peak <= self.gpu.memory

    @property
    def sampler_fits(self) -> bool:
        return self.work.sampler is None or vllm_needs(self.work)[1] <= self.work.sampler.budget


def fit_with(spec: Spec, inputs: Inputs, models: Models, batch: Batch) -> Fit:
    work = workload_of(spec, inputs, models, batch)
    return Fit(gpu_of(spec), batch, work, estimate(work))


def best_fit(spec: Spec, inputs: Inputs, models: Models) -> Fit | None:
    """The largest micro-batch that fits, or else the one that comes closest. None if the batch does not split."""
    too_large = []
    for batch in splits(spec):
        fit = fit_with(spec, inputs, models, batch)
        if fit.trainer_fits:
            return fit
        too_large.append(fit)
    return min(reversed(too_large), key=lambda fit: fit.estimate.peak, default=None)
