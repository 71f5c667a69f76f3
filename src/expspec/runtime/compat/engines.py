"""Private parts of accelerate, torch and DeepSpeed that sharded training needs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from expspec.runtime.compat.trainer import private
from expspec.runtime.compat.types import Accelerator
from expspec.runtime.wrapping import overridden


def uncompiled(model: Any) -> Any:
    """The model inside the wrapper that `torch.compile` puts around it."""
    return getattr(model, "_orig_mod", model)


def layer_class_names(model: Any) -> list[str]:
    """The classes of the modules that transformers says must not be split across devices."""
    return list(model._no_split_modules or ())


def shard_without_fp32_copy(accelerator: Accelerator) -> None:
    """Under mixed precision, accelerate casts the weights to fp32 before FSDP2 shards them. Pure bf16 must not."""
    shard = private(accelerator)._prepare_fsdp2

    def as_loaded(*arguments: Any) -> Any:
        with overridden(accelerator.state, _mixed_precision="no"):
            return shard(*arguments)

    private(accelerator)._prepare_fsdp2 = as_loaded


@contextlib.contextmanager
def before_sharding_reference(prepare: Callable[[Any, Accelerator], None]) -> Iterator[None]:
    """While a GRPO trainer is built, call `prepare` on its reference model, which TRL shards as one FSDP unit."""
    from trl.trainer import grpo_trainer

    original = grpo_trainer.prepare_fsdp

    def prepare_fsdp(model: Any, accelerator: Accelerator) -> Any:
        prepare(model, accelerator)
        return original(model, accelerator)

    with overridden(grpo_trainer, prepare_fsdp=prepare_fsdp):
        yield


@contextlib.contextmanager
def not_last_backward(accelerator: Accelerator) -> Iterator[None]:
    """Mark backward passes as gradient accumulation, so that DeepSpeed does not step inside them."""
    syncs = accelerator.sync_gradients
    accelerator.gradient_state._set_sync_gradients(False)
    try:
        yield
    finally:
        accelerator.gradient_state._set_sync_gradients(syncs)


def skip_deepspeed_cpu_kernel() -> None:
    """DeepSpeed would compile a faster all-reduce on first use, which needs a C++ compiler and takes a minute."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
