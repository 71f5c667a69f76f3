"""Private parts of accelerate, torch and DeepSpeed that sharded training needs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from expspec.runtime.compat.trainer import private
from expspec.runtime.compat.types import Accelerator, Arguments
from expspec.runtime.wrapping import overridden


def uncompiled(model: Any) -> Any:
    """The model inside the wrapper that `torch.compile` puts around it."""
    return getattr(model, "_orig_mod", model)


def layer_class_names(model: Any) -> list[str]:
    """The classes of the modules that transformers says must not be split across devices."""
    return list(model._no_split_modules or ())


def fsdp_arguments(args: Arguments) -> dict[str, Any]:
    """The keywords from which the trainer will build accelerate's FSDP plugin."""
    return private(args).fsdp_plugin_args or {}


def _parameter_groups(module: Any) -> list[Any]:
    """What FSDP2 gathers together for this module. Older releases of torch have a single group, or None."""
    state = module._get_fsdp_state()
    return list(
        state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else filter(None, [state._fsdp_param_group])
    )


def reshards_after_forward(module: Any) -> bool:
    """FSDP2 has a public method to set this, and none to read it."""
    return any(group.post_forward_mesh_info is not None for group in _parameter_groups(module))


def offload_policies(module: Any) -> list[Any]:
    return [group.offload_policy for group in _parameter_groups(module)]


def shard_without_fp32_copy(accelerator: Accelerator) -> None:
    """Under mixed precision, accelerate casts the weights to fp32 before FSDP2 shards them. Pure bf16 must not."""
    shard = private(accelerator)._prepare_fsdp2

    def as_loaded(*arguments: Any) -> Any:
        with overridden(accelerator.state, _mixed_precision="no"):
            return shard(*arguments)

    private(accelerator)._prepare_fsdp2 = as_loaded


def shard_head_with_root(accelerator: Accelerator, model: Any) -> None:
    """Keep an untied output head in FSDP2's root unit, which is gathered in every pass.

    accelerate 1.16 can make the head a unit of its own. TRL's fused head, from 1.15, never calls it, and gathers
    its weight with `full_tensor()`. That leaves an offloaded weight on the CPU, and does not average its gradient.
    """
    head, shard = model.get_output_embeddings(), private(accelerator)._prepare_fsdp2
    if head is None or head.weight is model.get_input_embeddings().weight:
        return

    def without_head(*arguments: Any) -> Any:
        vars(model)["get_output_embeddings"] = lambda: None
        try:
            return shard(*arguments)
        finally:
            del vars(model)["get_output_embeddings"]

    private(accelerator)._prepare_fsdp2 = without_head


def is_sharded_alone(module: Any) -> bool:
    """Whether FSDP2 gathers this module only when the module itself is called."""
    return hasattr(module, "_get_fsdp_state") and len(module._get_fsdp_state()._modules) == 1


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
