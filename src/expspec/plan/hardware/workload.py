"""The parameters of a spec that determine its memory use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from expspec.models.adapters import Adapter, adapter_of
from expspec.models.architectures import architecture_of, context_length, quantization
from expspec.models.layout import Architecture, UnknownArchitecture
from expspec.models.quantized import DEQUANTIZED_BY_TRL, stays_packed
from expspec.plan.arguments import attention_kernel, trainer_arguments
from expspec.plan.batch import Batch, ranks
from expspec.plan.hardware.gpus import gpu_of
from expspec.plan.hardware.lengths import has_images, image_tokens, planned_tokens
from expspec.plan.methods import method_of
from expspec.plan.rendering.measuring import longest_tokens
from expspec.plan.vllm import memory_share
from expspec.sources.inputs import Inputs
from expspec.sources.model import ModelFacts
from expspec.spec.model import Spec


@dataclass(frozen=True)
class Models:
    """The trained model and the frozen ones. `unsized` names the frozen models of unknown architecture."""

    trained: Architecture
    teachers: tuple[Architecture, ...] = ()
    unsized: tuple[str, ...] = ()
    reward_models: tuple[Architecture, ...] = ()

    @property
    def sizes_batch(self) -> bool:
        """Whether the automatic micro-batch is one that fits them, which it is if their configs alone describe them."""
        models = (self.trained, *self.teachers, *self.reward_models)
        return all(model.origin == "config" and model.packed is None for model in models)


@dataclass(frozen=True)
class Sampler:
    """vLLM on one GPU. `budget` is its memory in bytes, and `context` the context length that its KV cache must fit."""

    colocated: bool
    sleeps: bool
    budget: int
    tensor_parallel: int
    context: int
    bytes_per_weight: float


@dataclass(frozen=True)
class Workload:
    """The work of one GPU.

    These are bytes per element: `compute` for activations, `trained` for trainable weights, `frozen` for the other
    weights, and `linear` for frozen linear layers, which may be quantized.

    A micro-batch has `micro` sequences, with `tokens` of each on this GPU. `sampled` is the number of sequences that
    the GPU generates at once with transformers.
    """

    models: Models
    adapter: Adapter | None
    compute: int
    trained: int
    frozen: int
    linear: float
    optimizer: str
    strategy: str
    ranks: int
    micro: int
    accumulation: int
    prompt_tokens: int
    completion_tokens: int
    image_tokens: int
    sequence_parallel: int
    images: bool
    tower_frozen: bool
    checkpointing: bool
    offloading: bool
    attention: str
    padded: bool
    lora_dropout: bool
    full_logits: bool
    reference: bool
    sampled: int
    gathers_to_sample: bool
    sampler: Sampler | None
    cpu_offload: str = "none"
    scored_padding: int = 0
    """The padding of a completion, or else of a row. On a GPU, TRL's fused head skips it."""

    @property
    def model(self) -> Architecture:
        return self.models.trained

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def tokens(self) -> int:
        return -(-self.length // self.sequence_parallel)

    @property
    def deepspeed(self) -> bool:
        return self.strategy in ("zero2", "zero3")

    @property
    def shards(self) -> int:
        """The number of devices that one copy of the weights is spread over."""
        return self.ranks if self.strategy in ("fsdp2", "zero3") else 1

    @property
    def trainable(self) -> int:
        learner = self.adapter or self.model
        return learner.elements - (learner.vision_elements if self.tower_frozen else 0)

    @property
    def trainable_in_tower(self) -> int:
        return 0 if self.tower_frozen else (self.adapter or self.model).vision_elements

    @property
    def not_estimated(self) -> str | None:
        """The activations that the estimate leaves out, if any."""
        if not self.model.decoder.has_usual_layers:
            return f"the activations of `{self.model.model_type}` layers"
        if self.model.tower and not self.model.tower.layers and self.image_tokens:
            return "the activations of the vision tower"
        return None

    @property
    def autocasts(self) -> bool:
        """Whether the layers hold fp32 weights and cast them as they go. FSDP2 and DeepSpeed cast them beforehand."""
        return self.adapter is None and self.strategy == "ddp" and self.trained > self.compute


def models_of(inputs: Inputs) -> Models:
    """The architectures of the models. Raises UnknownArchitecture for the trained one, which must be in `inputs`."""
    return _models(inputs, _from_any_source)


def models_by_config(inputs: Inputs) -> Models:
    """As `models_of`, but only what is the same on every machine: unquantized models of the built-in types."""
    return _models(inputs, _from_config)


def _models(inputs: Inputs, architecture: Callable[[ModelFacts], Architecture]) -> Models:
    trained = architecture(inputs.models["model"])
    teachers: list[Architecture] = []
    reward_models: list[Architecture] = []
    unsized = []
    for name, facts in inputs.models.items():
        if name != "model":
            try:
                (reward_models if name.startswith("grpo.rewards.") else teachers).append(architecture(facts))
            except UnknownArchitecture:
                unsized.append(name)
    return Models(trained, tuple(teachers), tuple(unsized), tuple(reward_models))


def _from_any_source(facts: ModelFacts) -> Architecture:
    if facts.architecture is None:
        raise UnknownArchitecture(facts.why_unknown)
    return facts.architecture


def _from_config(facts: ModelFacts) -> Architecture:
    if method := stays_packed(facts.config):
        raise UnknownArchitecture(f"its weights are already quantized, by {method}")
    return architecture_of(facts.config)


def workload_of(spec: Spec, inputs: Inputs, models: Models, batch: Batch) -> Workload:
    train, target, lora, method = spec.train, spec.target, spec.lora, method_of(spec)
    arguments = trainer_arguments(spec, batch)
    compute = 4 if train.precision == "fp32" else 2
    for_images = image_tokens(spec, inputs, models.trained.tower)
    attention = attention_kernel(spec, model.config if (model := inputs.models.get("model")) else None)
    # Estimated lengths choose the micro-batch, which must not change, so only counted ones are padded.
    multiple = _padding_multiple(spec, attention) if longest_tokens(spec, inputs) else 1
    lengths = planned_tokens(spec, inputs, for_images)
    prompt, completion = (-(-tokens // multiple) * multiple for tokens in lengths)
    return Workload(
        models=models,
        adapter=adapter_of(models.trained, lora) if lora else None,
        compute=compute,
        trained=2 if train.precision == "bf16" else 4,
        frozen=compute,
        linear=_linear_bytes(spec, models.trained) or compute,
        optimizer=train.optimizer,
        strategy=target.strategy,
        ranks=ranks(spec),
        micro=batch.micro,
        accumulation=batch.accumulation,
        prompt_tokens=prompt,
        completion_tokens=completion,
        image_tokens=min(for_images, prompt),
        sequence_parallel=target.sequence_parallel,
        images=bool(has_images(spec, inputs)),
        tower_frozen=bool(spec.vision and spec.vision.tower == "frozen"),
        checkpointing=train.activation_checkpointing,
        offloading=bool(arguments.get("activation_offloading")),
        attention=attention,
        padded=batch.micro > 1 or method.samples_rollouts,
        lora_dropout=bool(lora and lora.dropout),
        full_logits=method.keeps_full_logits,
        reference=method.loads_reference_model,
        sampled=(batch.rollout or 0) // batch.replicas if target.vllm is None else 0,
        gathers_to_sample=target.strategy == "zero3" and arguments.get("ds3_gather_for_generation") is not False,
        sampler=_sampler(spec, inputs, arguments, models.trained),
        cpu_offload=target.cpu_offload,
        scored_padding=-(lengths[1] or lengths[0]) % multiple // target.sequence_parallel,
    )


def _padding_multiple(spec: Spec, attention: str) -> int:
    """TRL pads rows, prompts and completions for cuDNN's attention, which keeps a graph for each shape."""
    asked, gpu = spec.trl.get("pad_to_multiple_of", "auto"), gpu_of(spec)
    if asked == "auto":
        return 128 if attention == "sdpa" and gpu and gpu.capability[0] in (9, 10) else 1
    return asked if isinstance(asked, int) and asked > 0 else 1


def _linear_bytes(spec: Spec, model: Architecture) -> float | None:
    """Bytes per quantized weight. A checkpoint's own quantization overrides the spec's."""
    if model.packed and model.packed.elements:
        return model.packed.nbytes / model.packed.elements
    return _nf4_bytes(spec.lora.double_quantize) if spec.lora and spec.lora.quantize else None


def _nf4_bytes(double: bool) -> float:
    """Bytes per NF4 weight: 4 bits, plus a scale per 64 weights.

    The scale is fp32, or with double quantization 8 bits plus an fp32 scale per 256 of those.
    """
    return 0.5 + ((1 + 4 / 256) if double else 4) / 64


def _sampler(spec: Spec, inputs: Inputs, arguments: Mapping[str, Any], model: Architecture) -> Sampler | None:
    vllm, gpu = spec.target.vllm, gpu_of(spec)
    if vllm is None or gpu is None or not method_of(spec).samples_rollouts:
        return None
    colocated, config = vllm.mode == "colocate", inputs.models["model"].config
    return Sampler(
        colocated=colocated,
        sleeps=colocated and bool(arguments.get("vllm_enable_sleep_mode")),
        budget=int(gpu.memory * memory_share(vllm)),
        tensor_parallel=vllm.tensor_parallel,
        context=max(0, arguments.get("vllm_max_model_length") or context_length(config) or 0),
        bytes_per_weight=DEQUANTIZED_BY_TRL.get(quantization(config) or "", model.frozen_bytes(2) / model.elements),
    )
