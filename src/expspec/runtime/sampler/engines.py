"""The vLLM engine behind a trainer, in the same process or on a server."""

import copy
import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object, set_seed

from expspec.runtime.compat.types import GrpoTrainer
from expspec.runtime.sampler.worker import Checksums, weight_checksums


@dataclass(frozen=True)
class Settings:
    """The settings that the engine itself reports, not those that TRL requested."""

    model: str
    dtype: str
    tensor_parallel: int
    memory_share: float
    has_extension: bool = True
    seed: int | None = None


class Colocated:
    """One engine for each tensor-parallel group of ranks. Every rank is a worker of its group's engine."""

    def __init__(self, trainer: GrpoTrainer) -> None:
        self._trainer, self._llm = trainer, trainer.vllm_generation.llm
        config = self._llm.llm_engine.vllm_config
        self.settings = Settings(
            model=config.model_config.model,
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            tensor_parallel=config.parallel_config.tensor_parallel_size,
            memory_share=config.cache_config.gpu_memory_utilization,
        )

    def checksums(self) -> list[list[Checksums]]:
        """For each engine, the checksums of its workers. Every rank calls this."""
        workers, size = gather_object(self._llm.apply_model(weight_checksums)), self.settings.tensor_parallel
        return [workers[first : first + size] for first in range(0, len(workers), size)]

    def seed(self, resume_from: int) -> None:
        """Give each request a seed of its own, so that sampling neither uses nor depends on the process's generators.

        TRL gives vLLM only the group's number as a seed, and vLLM then reseeds the whole process with that.
        """
        trainer, generate = self._trainer, self._llm.generate
        group = trainer.accelerator.process_index // self.settings.tensor_parallel
        set_seed((trainer.args.seed + group) % 2**32)
        requests: Counter[tuple[int, bool]] = Counter()

        def with_seed(parameters: Any) -> Any:
            phase = (trainer.state.global_step, trainer.model.training)
            requests[phase] += 1
            seeded = copy.deepcopy(parameters)
            seeded.seed = derived_seed(trainer.args.seed, group, *phase, requests[phase])
            return seeded

        def generate_seeded(prompts: Any, sampling_params: Any = None, **keywords: Any) -> Any:
            if isinstance(prompts, list) and getattr(sampling_params, "seed", "no single object") is None:
                sampling_params = [with_seed(sampling_params) for _ in prompts]
            return generate(prompts, sampling_params=sampling_params, **keywords)

        self._llm.generate = generate_seeded


class Served:
    """One engine on a server, which only rank 0 talks to."""

    def __init__(self, trainer: GrpoTrainer) -> None:
        self._trainer = trainer
        self._client = trainer.vllm_generation.vllm_client if trainer.accelerator.is_main_process else None
        self.settings: Settings = _from_rank_0(self._client and self._ask_settings())

    def checksums(self) -> list[list[Checksums]]:
        """The checksums of the one engine's workers. Every rank calls this."""
        return [_from_rank_0(self._client and self._call("expspec_checksums"))]

    def seed(self, resume_from: int) -> None:
        """The server starts from the spec's seed. After a resume, that would replay the first rollouts' draws."""
        if self._client and resume_from and self.settings.has_extension:
            self._call("expspec_reseed", str(derived_seed(self._trainer.args.seed, resume_from) % 2**32))

    def _ask_settings(self) -> Settings:
        assert self._client is not None
        info = self._client.get_server_info()
        return Settings(
            model=info["model_config"]["model"],
            dtype=info["model_config"]["dtype"].removeprefix("torch."),
            tensor_parallel=info["parallel_config"]["tensor_parallel_size"],
            memory_share=info["cache_config"]["gpu_memory_utilization"],
            has_extension=bool(info["parallel_config"].get("worker_extension_cls")),
            seed=info["model_config"]["seed"],
        )

    def _call(self, method: str, *arguments: str) -> Any:
        """Call a method of `WorkerExtension` on every worker."""
        assert self._client is not None
        request = {"method": method, "args": arguments}
        response = self._client.session.post(f"{self._client.base_url}/collective_rpc", json=request)
        response.raise_for_status()
        return response.json()["results"]


def derived_seed(*numbers: int) -> int:
    """A 62-bit seed. Those of different numbers are unrelated, as `seed + step` would not be."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 2


def _from_rank_0(value: Any) -> Any:
    return broadcast_object_list([value])[0]
