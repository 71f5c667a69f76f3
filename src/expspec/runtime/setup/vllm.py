"""Sampling with vLLM: the server's address, what it really loaded, and whether its weights follow the trainer's."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlparse

from accelerate.utils import broadcast_object_list

from expspec.core.findings import Finding
from expspec.plan.vllm import GAP_WINDOW, SERVER_URL, gaps, too_far_apart
from expspec.record.events import Step
from expspec.runtime.compat.types import GrpoTrainer
from expspec.runtime.job import Build, Feature
from expspec.runtime.processes import free_port


class VllmSampler(Feature[GrpoTrainer]):
    def applies(self) -> bool:
        return self.spec.target.vllm is not None

    def configure(self, build: Build) -> None:
        """Pass the server's address. Only node 0 has it, since only rank 0 talks to the server."""
        if url := os.environ.get(SERVER_URL):
            build.arguments["vllm_server_base_url"] = url
            build.arguments.setdefault("vllm_group_port", free_port(""))
            for name in ("no_proxy", "NO_PROXY"):
                os.environ[name] = ",".join(filter(None, [os.environ.get(name), urlparse(url).hostname]))

    def attach(self, trainer: GrpoTrainer) -> None:
        self._gaps: list[tuple[int, float]] = []
        self.job.recorder.listeners.append(self._watch)

    def observe(self, trainer: GrpoTrainer) -> Mapping[str, Any]:
        if not trainer.use_vllm:
            return {"target.vllm": None}
        generation = trainer.vllm_generation
        [live] = broadcast_object_list([_live(generation) if trainer.accelerator.is_main_process else None])
        observed = {
            "target.vllm": True,
            "target.vllm.mode": generation.mode,
            "target.vllm.tensor_parallel": live["tensor_parallel"],
            "target.vllm.memory_share": live["memory_share"],
        }
        if os.path.realpath(live["model"]) != os.path.realpath(self.job.path("model")):
            observed["model"] = {"vLLM loaded": live["model"]}
        return observed

    def _watch(self, step: Step) -> Finding | None:
        bound = self.spec.target.vllm and self.spec.target.vllm.max_logprob_gap
        self._gaps = [*self._gaps, *gaps([step])][-GAP_WINDOW:]
        return too_far_apart(self._gaps, bound) if bound and len(self._gaps) == GAP_WINDOW else None


def _live(generation: Any) -> dict[str, Any]:
    """The settings that the vLLM engine itself reports, not those that TRL requested."""
    if generation.mode == "server":
        info = generation.vllm_client.get_server_info()
        return {
            "model": info["model_config"]["model"],
            "tensor_parallel": info["parallel_config"]["tensor_parallel_size"],
            "memory_share": info["cache_config"]["gpu_memory_utilization"],
        }
    config = generation.llm.llm_engine.vllm_config
    return {
        "model": config.model_config.model,
        "tensor_parallel": config.parallel_config.tensor_parallel_size,
        "memory_share": config.cache_config.gpu_memory_utilization,
    }
