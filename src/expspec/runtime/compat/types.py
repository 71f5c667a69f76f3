"""The public attributes of live trainers that expspec uses.

mypy does not analyse the training stack, so these classes stand in for it. They hold annotations only, and define
nothing at run time. Tests compare them with real trainers. Models, tokenizers and datasets stay `Any`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum
from typing import TYPE_CHECKING, Any

import torch

Batch = dict[str, Any]


class State:
    """`transformers.TrainerState`."""

    global_step: int
    max_steps: int
    save_steps: int
    num_train_epochs: int
    is_world_process_zero: bool
    save_to_json: Callable[[str], None]
    compute_steps: Callable[["Arguments", int], None]


class Control:
    """`transformers.TrainerControl`."""

    should_save: bool
    should_evaluate: bool
    should_training_stop: bool


class Arguments:
    """`transformers.TrainingArguments`."""

    output_dir: str
    process_index: int
    seed: int
    max_steps: int
    num_train_epochs: float
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    warmup_steps: float
    max_grad_norm: float
    lr_scheduler_type: Enum
    optim: Enum
    save_strategy: str
    report_to: list[str]
    should_save: bool
    world_size: int
    n_gpu: int
    device: torch.device
    average_tokens_across_devices: bool
    gradient_checkpointing_kwargs: dict[str, Any] | None
    deepspeed: Any
    distributed_state: Any
    parallelism_config: Any


class SftArguments(Arguments):
    max_length: int | None
    truncation_mode: str
    packing: bool
    packing_strategy: str
    completion_only_loss: bool | None
    assistant_only_loss: bool
    loss_type: str
    dataset_kwargs: dict[str, Any] | None


class GrpoArguments(Arguments):
    generation_batch_size: int
    steps_per_generation: int
    vllm_max_model_length: int | None


class Accelerator:
    """`accelerate.Accelerator`."""

    device: torch.device
    process_index: int
    num_processes: int
    is_main_process: bool
    mixed_precision: str
    sync_gradients: bool
    gradient_accumulation_steps: int
    distributed_type: Enum
    scaler: Any
    state: Any
    gradient_state: Any
    torch_device_mesh: Any
    wait_for_everyone: Callable[[], None]
    gather: Callable[[torch.Tensor], torch.Tensor]
    backward: Callable[..., None]
    autocast: Callable[[], Any]
    no_sync: Callable[[Any], AbstractContextManager[None]]
    deepspeed_ulysses_dl_adapter: Callable[[Any, Any], Any]


class Trainer:
    """`transformers.Trainer`."""

    args: Arguments
    state: State
    control: Control
    accelerator: Accelerator
    model: Any
    model_wrapped: Any
    optimizer: Any
    processing_class: Any
    train_dataset: Any
    data_collator: Any
    callback_handler: Any
    is_deepspeed_enabled: bool
    is_fsdp_enabled: bool

    if TYPE_CHECKING:

        def __init__(self, **keywords: Any) -> None: ...
        def train(self, resume_from_checkpoint: str | None = None) -> Any: ...
        def add_callback(self, callback: Any) -> None: ...
        def remove_callback(self, callback: Any) -> None: ...
        def compute_loss(self, model: Any, inputs: Batch, *arguments: Any, **keywords: Any) -> torch.Tensor: ...
        def get_sp_size(self) -> int: ...
        def get_total_train_batch_size(self, args: Arguments) -> int: ...
        def get_train_dataloader(self) -> Any: ...
        def get_batch_samples(self, *arguments: Any) -> tuple[list[Batch], Any]: ...
        def set_initial_training_values(self, args: Arguments, dataloader: Any) -> Any: ...


class SftTrainer(Trainer):
    """`trl.SFTTrainer`."""

    args: SftArguments
    completion_only_loss: bool
    chat_template: str | None


class GrpoTrainer(Trainer):
    """`trl.GRPOTrainer`."""

    args: GrpoArguments
    num_generations: int
    num_iterations: int
    max_completion_length: int
    temperature: float
    beta: float
    epsilon_low: float
    epsilon_high: float
    loss_type: str
    scale_rewards: str
    multi_objective_aggregation: str
    mask_truncated_completions: bool
    reward_funcs: list[Callable[..., Any]]
    reward_func_names: list[str]
    reward_weights: torch.Tensor
    ref_model: Any
    chat_template: str | None
    chat_template_kwargs: dict[str, Any]
    use_vllm: bool
    generation_config: Any
    vllm_generation: Any
    max_tool_calling_iterations: int
    environment_factories: Any
    tools: list[Callable[..., Any]]
    eos_token_ids: list[int]
    aux_loss_enabled: bool
