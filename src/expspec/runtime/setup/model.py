"""The model: its snapshot, tokenizer, chat template, precision and adapter."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, BitsAndBytesConfig

from expspec.models.support import is_known
from expspec.plan.arguments import attention_kernel, load_dtype, lora_targets
from expspec.plan.methods import method_of
from expspec.runtime.compat.trainer import attention_of, loaded_from
from expspec.runtime.compat.types import Trainer
from expspec.runtime.engine import engine_of
from expspec.runtime.job import Build, Feature
from expspec.sources.model import read_config
from expspec.spec.model import Spec
from expspec.spec.train import Lora

_PRECISIONS = {(torch.float32, "no"): "fp32", (torch.float32, "bf16"): "bf16-mixed"}
_PRECISIONS |= {(torch.float32, "fp16"): "fp16-mixed", (torch.bfloat16, "bf16"): "bf16"}


def load_processor(folder: Path, *, for_generation: bool, trust_remote_code: bool = False) -> Any:
    """The tokenizer, or the processor of a model with a vision tower, as TRL would load it."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    loader = AutoProcessor if getattr(config, "vision_config", None) is not None else AutoTokenizer
    sides = {"truncation_side": "left", "padding_side": "left"} if for_generation else {}
    return loader.from_pretrained(folder, trust_remote_code=trust_remote_code, **sides)


def attention_for(spec: Spec, folder: Path) -> str | None:
    """The attention kernel.

    None, for a model that expspec does not know, lets transformers choose `sdpa` or `eager`.
    """
    config = read_config(folder / "config.json")
    return attention_kernel(spec, config) if is_known(config) or spec.target.chooses_attention else None


class Model(Feature[Trainer]):
    def configure(self, build: Build) -> None:
        folder, spec = self.job.path("model"), self.spec
        build.keywords["model"] = str(folder)
        if spec.chat_template or spec.tokens:
            trusted = bool(spec.trl.get("trust_remote_code"))
            processor = load_processor(
                folder, for_generation=method_of(spec).samples_rollouts, trust_remote_code=trusted
            )
            if spec.chat_template:
                processor.chat_template = self.job.pinned.text("chat_template")
            build.keywords["processing_class"] = processor
        if self.job.plan.lora:
            build.keywords["peft_config"] = LoraConfig(**self.job.plan.lora)
        if spec.lora and spec.lora.quantize:
            build.keywords["quantization_config"] = self._quantization(spec.lora)
        build.arguments["model_init_kwargs"]["attn_implementation"] = attention_for(spec, folder)
        # TRL's default would spread a single process's model over every visible GPU.
        build.arguments["model_init_kwargs"]["device_map"] = None

    def _quantization(self, lora: Lora) -> BitsAndBytesConfig:
        """The 4-bit config. For sharding, the packed weights must be stored in the same dtype as the other weights."""
        dtype = load_dtype(self.spec)
        trained_whole = [rf"(.*\.)?{re.escape(name)}\b" for name in lora.train_fully]
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=lora.quantize,
            bnb_4bit_use_double_quant=lora.double_quantize,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage="uint8" if self.spec.target.strategy == "ddp" else dtype,
            llm_int8_skip_modules=["lm_head", *trained_whole] if trained_whole else None,
        )

    def attach(self, trainer: Trainer) -> None:
        """Set the dtype of trainable weights.

        PEFT leaves `modules_to_save` in 16 bits, and TRL casts a QLoRA adapter to bf16.
        """
        wanted = torch.bfloat16 if self.spec.train.precision == "bf16" else torch.float32
        for parameter in trainer.model.parameters():
            if parameter.requires_grad and parameter.dtype != wanted and not trainer.is_deepspeed_enabled:
                parameter.data = parameter.data.to(wanted)
        if self.spec.lora and self.spec.lora.train_fully and self.spec.target.strategy == "fsdp2":
            _untie_frozen_head(trainer.model)
        if self.spec.lora:  # on a resume, PEFT would put the adapter into fp32 whatever the precision
            trainer.model.load_adapter = functools.partial(trainer.model.load_adapter, autocast_adapter_dtype=False)
        if method_of(self.spec).samples_rollouts and self.spec.lora and self.spec.lora.train_fully:
            # PEFT's `generate` bypasses the trainer's autocast, and these modules are now fp32 among 16-bit ones.
            trainer.model.generate = trainer.accelerator.autocast()(trainer.model.generate)

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        dtypes, mixed = engine_of(trainer).dtypes(), trainer.accelerator.mixed_precision
        precisions = {_PRECISIONS.get((dtype, mixed), f"{dtype} with {mixed} autocast") for dtype in dtypes}
        observed = {
            "train.precision": " and ".join(sorted(precisions)) or self.spec.train.precision,
            "train.activation_checkpointing": _recomputes(trainer.model),
            "target.attention": attention_of(trainer.model),
        }
        if os.path.realpath(loaded_from(trainer.model)) != os.path.realpath(self.job.path("model")):
            observed["model"] = {"loaded from": loaded_from(trainer.model)}
        if self.spec.chat_template and trainer.processing_class.chat_template != self.job.pinned.text("chat_template"):
            observed["chat_template"] = "another template"
        return observed | self._adapter(trainer.model)

    def _adapter(self, model: Any) -> dict[str, Any]:
        adapter = getattr(model, "peft_config", {}).get("default")
        if adapter is None:
            return {"lora": None} if self.spec.lora else {}
        layers = [module for module in model.modules() if isinstance(module, LoraLayer) and "default" in module.r]
        fused = [(layer, _projections_in(layer, adapter)) for layer in layers]
        asked = self.spec.lora and lora_targets(self.spec.lora)
        targets = adapter.target_modules
        if asked == "all-linear" and layers:  # PEFT has replaced the word with the modules that it found
            targets = asked
        packed = next((module.quant_state for module in model.modules() if getattr(module, "quant_state", None)), None)
        return {
            "lora": bool(layers),
            "lora.rank": max((layer.r["default"] // n for layer, n in fused), default=adapter.r),
            "lora.alpha": max((layer.lora_alpha["default"] / n for layer, n in fused), default=adapter.lora_alpha),
            "lora.dropout": adapter.lora_dropout,
            "lora.targets": [targets] if isinstance(targets, str) else self._target_list(targets),
            "lora.train_fully": sorted(adapter.modules_to_save or ()),
            "lora.rslora": adapter.use_rslora,
            "lora.dora": any(layer.use_dora.get("default") for layer in layers),
            "lora.quantize": packed.quant_type if packed else None,
            "lora.double_quantize": bool(packed and packed.nested),
        }

    def _target_list(self, live: Any) -> list[str]:
        """The observed targets.

        PEFT shortens a long list to common suffixes, and moves fused experts to `target_parameters`.
        """
        asked = list(self.spec.lora.targets) if self.spec.lora else []
        return asked if all(any(name.endswith(end) for name in asked) for end in live) else sorted(live)


def _untie_frozen_head(model: Any) -> None:
    """Give the frozen head a copy of the weight that it shares with the embeddings, if either is trained in full.

    PEFT trains a copy, so accelerate sees no tie and shards the two apart. FSDP2 then refuses their shared original.
    """
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    embeddings, head = (getattr(module, "original_module", module) for module in modules)
    if (embeddings, head) != modules and head.weight is embeddings.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)


def _projections_in(layer: Any, adapter: Any) -> int:
    """How many projections a tensor fuses, such as the experts' gate and up. PEFT multiplies rank and alpha by this."""
    name = f"experts.{getattr(layer, 'parameter_name', '')}"
    return next((rank // adapter.r for pattern, rank in adapter.rank_pattern.items() if re.fullmatch(pattern, name)), 1)


def _recomputes(model: Any) -> bool:
    """Whether activation checkpointing is on. The flag has two names, and FSDP wraps layers instead of setting it."""
    flags = ("activation_checkpointing", "gradient_checkpointing")
    return any(
        type(module).__name__ == "CheckpointWrapper" or any(vars(module).get(flag) for flag in flags)
        for module in model.modules()
    )
