"""The model of a probe that samples from a server: the real architecture, on the meta device, and never run."""

import contextlib
from typing import Any

import torch
import transformers
import trl

from expspec.runtime.compat.probe import loading_with
from expspec.runtime.compat.types import GrpoTrainer
from expspec.runtime.job import Build, Feature


class ServedModel(Feature[GrpoTrainer]):
    """TRL reads the stop tokens, the context length and the kind of processor from the model, so it needs one."""

    needs = ("agents", "added_tokens")

    def applies(self) -> bool:
        return "server" in self.job.plan.options

    def configure(self, build: Build) -> None:
        build.patches.enter_context(loading_with(trl.GRPOTrainer, self._model))

    def attach(self, trainer: GrpoTrainer) -> None:
        from expspec.runtime.probe.served import ServerSampler

        self.sampler = ServerSampler(self.job, trainer)

    def _model(self, folder: str, *_: Any, attn_implementation: str | None = None, **__: Any) -> Any:
        trusted = bool(self.spec.trl.get("trust_remote_code"))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        if tokens := self.spec.tokens:
            config.get_text_config().vocab_size += len(tokens.add) + len(tokens.add_special)
        has_vision = getattr(config, "vision_config", None) is not None
        loader = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            model = loader.from_config(
                config, dtype=torch.float32, attn_implementation=attn_implementation, trust_remote_code=trusted
            )
        with contextlib.suppress(OSError):  # without that file, the stop tokens are the config's
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        model.to = lambda *_, **__: model  # the trainer moves it to its device
        return model
