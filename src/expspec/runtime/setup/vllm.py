"""Sampling with vLLM: the server's address, what it really loaded, and whether its weights follow the trainer's."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlparse

import torch
from accelerate.utils import broadcast_object_list

from expspec.core.findings import Finding
from expspec.plan.vllm import GAP_WINDOW, SAMPLER_UPDATED, SERVER_URL, gaps, missed_update, too_far_apart
from expspec.record.events import SamplerWatched, Step
from expspec.runtime.compat.trainer import sees_images
from expspec.runtime.compat.types import GrpoTrainer
from expspec.runtime.compat.vllm_names import send_names_that_vllm_loads
from expspec.runtime.job import Build, Feature
from expspec.runtime.processes import free_port
from expspec.runtime.sampler.engines import Colocated, Served
from expspec.runtime.sampler.image_prompts import send_placeholders
from expspec.runtime.sampler.policy_weights import sample_weights
from expspec.runtime.sampler.sync import SyncWatch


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
        assert self.spec.target.vllm is not None
        if not trainer.use_vllm:
            return
        self._gaps: list[tuple[int, float]] = []
        self._stale: Finding | None = None
        self.job.recorder.listeners.append(self._watch)
        self._engine = Served(trainer) if trainer.vllm_generation.mode == "server" else Colocated(trainer)
        self._engine.seed(self.job.resume_from)
        send_names_that_vllm_loads(trainer)
        if isinstance(self._engine, Colocated) and sees_images(trainer):
            llm, image_id = trainer.vllm_generation.llm, trainer.model.config.image_token_id
            send_placeholders(llm, trainer.processing_class, image_id, self.job.writer.report)
        if not self._engine.settings.has_extension:
            message = "This bundle's vllm.sh is from an earlier release, so the server's weights cannot be read."
            self.job.writer.report(SAMPLER_UPDATED.warn(message, fix="Compile the spec again.", field="target.vllm"))
        elif self.spec.target.vllm.check_sync:
            self._check_each_rollout(trainer)

    def observe(self, trainer: GrpoTrainer) -> Mapping[str, Any]:
        if not trainer.use_vllm:
            return {"target.vllm": None}
        live = self._engine.settings
        observed = {
            "target.vllm": True,
            "target.vllm.mode": trainer.vllm_generation.mode,
            "target.vllm.tensor_parallel": live.tensor_parallel,
            "target.vllm.memory_share": live.memory_share,
        }
        if os.path.realpath(live.model) != os.path.realpath(self.job.path("model")):
            observed["model"] = {"vLLM loaded": live.model}
        if live.seed not in (None, self.spec.seed):
            observed["seed"] = {"vLLM has": live.seed}
        return observed

    def _check_each_rollout(self, trainer: GrpoTrainer) -> None:
        """Read both copies of the weights before a step's first generation.

        TRL has just synchronized them then, so every rank is there and a sleeping vLLM has its weights.
        """
        dtype, generate = self._engine.settings.dtype, trainer.vllm_generation.generate
        watch, checked = SyncWatch(), -1
        self.job.writer.write(SamplerWatched(dtype=dtype))

        def check_and_generate(*arguments: Any, **keywords: Any) -> Any:
            nonlocal checked
            if checked != trainer.state.global_step:
                checked = trainer.state.global_step
                sample = sample_weights(trainer.model, getattr(torch, dtype), trainer.accelerator.device)
                [sync] = broadcast_object_list([watch.see(checked + 1, sample, self._engine.checksums())])
                if sync:
                    self.job.writer.write(sync)
                    self._stale = missed_update(sync)
            return generate(*arguments, **keywords)

        trainer.vllm_generation.generate = check_and_generate

    def _watch(self, step: Step) -> Finding | None:
        bound = self.spec.target.vllm and self.spec.target.vllm.max_logprob_gap
        self._gaps = [*self._gaps, *gaps([step])][-GAP_WINDOW:]
        return self._stale or (too_far_apart(self._gaps, bound) if bound and len(self._gaps) == GAP_WINDOW else None)
