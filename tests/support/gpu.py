"""Runs on this machine's GPUs, or on the stand-in for CUDA."""

import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from expspec.plan.hardware.gpus import GIB, gpu_named
from support import fake_cuda, runs
from support.engines import require


@dataclass(frozen=True)
class Machine:
    name: str
    memory: int
    capability: tuple[int, int]
    count: int
    is_real: bool

    @classmethod
    def stand_in(cls):
        return cls(fake_cuda.NAME, fake_cuda.MEMORY, fake_cuda.CAPABILITY, count=1, is_real=False)

    @classmethod
    def here(cls):
        """The stand-in if FAKE_CUDA is 1; else this machine, or None if it has no GPU."""
        if fake_cuda.is_requested():
            return cls.stand_in()
        import torch

        if not torch.cuda.is_available():
            return None
        card = torch.cuda.get_device_properties(0)
        return cls(card.name, card.total_memory, (card.major, card.minor), torch.cuda.device_count(), is_real=True)

    @property
    def target(self):
        """The changes to a spec that make it train on one of these GPUs, in its usual precision."""
        precision = "bf16-mixed" if self.capability >= (8, 0) else "fp16-mixed"
        changes = {"target.device": self.name, "train.precision": precision, "train.activation_checkpointing": True}
        if gpu_named(self.name) is None:
            capability = float("{}.{}".format(*self.capability))
            changes["target.gpu"] = {"memory_gib": round(self.memory / GIB, 1), "compute_capability": capability}
        return changes

    def spec(self, project, method, changes=None, *, name="spec.yaml"):
        """A pinned spec for up to two GPUs. Skips the test if it needs a package or a GPU that is absent."""
        # The loss scaler skips the first steps of fp16, so a card without bf16 uses fp32 where updates are counted.
        exact = {} if self.capability >= (8, 0) else {"train.precision": "fp32"}
        changes = self.target | exact | {"target.devices_per_node": min(2, self.count)} | (changes or {})
        if changes.get("target.sequence_parallel", 1) > self.count:
            pytest.skip("needs two GPUs")
        if changes.get("target.strategy", "").startswith("zero"):
            require("deepspeed")
        if changes.get("lora", {}).get("quantize") or changes.get("train.optimizer", "").endswith("bit"):
            require("bitsandbytes")
        return project.spec(method, changes, name=name)

    def train(self, spec, folder=None, *, before="", **options):
        """Train in forked ranks. On the stand-in, it fails if they mixed tensors of the host and the GPU."""
        run = runs.train(spec, folder, before=("" if self.is_real else fake_cuda.INSTALL) + before, **options)
        assert not (faults := fake_cuda.faults(run.log)), faults
        return run

    def launch(self, spec):
        """Train through `expspec run`, launch.sh and all."""
        folder = spec.with_name("run")
        environment = os.environ | ({} if self.is_real else fake_cuda.environment())
        command = [sys.executable, "-m", "expspec", "run", spec, "--run-dir", folder]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert not (faults := fake_cuda.faults(done.stderr)), faults
        return runs.Run(spec, folder, [done.returncode], done.stdout + done.stderr)
