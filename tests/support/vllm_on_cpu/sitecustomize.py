"""Patches with which TRL and expspec can drive a vLLM on a CPU. `scripts/test-vllm` loads them into every process.

Each is applied once its module has been imported. vLLM's scheduler, models, weight loaders and server stay its own.
"""

import importlib.util
import os
import sys

PATCHES = {}


def after_import(name):
    return lambda patch: PATCHES.setdefault(name, patch)


class PatchingFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if (patch := PATCHES.pop(name, None)) is None:
            return None
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, PatchingFinder)


@after_import("expspec.plan.rules.vllm")
def allow_a_cpu_target(module):
    module._obstacle = lambda spec: None


@after_import("expspec.runtime.packages")
def allow_this_stack(module):
    module.check_packages = lambda *_: []


@after_import("expspec.runtime.server")
def give_out_no_gpus(module):
    module.split_devices = lambda spec: ("", "")


@after_import("torchvision.extension")
def declare_missing_operators(module):
    """PyPI's torchvision cannot load its operators beside a CPU-only torch. Image processors use none of them."""
    import torch

    for name in () if module._has_ops() else ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


@after_import("vllm.engine.arg_utils")
def configure_for_tests(module):
    create = module.EngineArgs.create_engine_config

    def create_eager(self, *arguments, **keywords):
        import torch

        self.enforce_eager = True
        torch.compiler.set_stance("force_eager")
        # On a CPU, vLLM overwrites the launcher's count of this node's ranks with its tensor-parallel size.
        launcher = {name: value for name, value in os.environ.items() if name == "LOCAL_WORLD_SIZE"}
        config = create(self, *arguments, **keywords)
        os.environ.update(launcher)
        return config

    module.EngineArgs.create_engine_config = create_eager


@after_import("vllm.model_executor.layers.utils")
def keep_linear_weights(module):
    """On a CPU, vLLM repacks each matrix and drops the parameter, which leaves nothing to load an update into."""
    import torch

    def use_torch(layer, remove_weight):
        layer.cpu_linear = torch.nn.functional.linear

    module.dispatch_cpu_unquantized_gemm = use_torch


@after_import("vllm.utils.system_utils")
def fork_the_engine(module):
    """Saves a second import of vLLM."""
    module._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")


class StoreGroup:
    """In place of the NCCL group between the trainer and a server. Tensors go through the group's TCP store."""

    def __init__(self, address, port, rank, world_size):
        from vllm.distributed.utils import StatelessProcessGroup

        self.group = StatelessProcessGroup.create(host=address, port=port, rank=rank, world_size=world_size)

    def destroy(self):
        pass


@after_import("vllm.distributed.weight_transfer.nccl_engine")
def receive_without_nccl(module):
    def join(info, parallel):
        return StoreGroup(info.master_address, info.master_port, parallel.rank + info.rank_offset, info.world_size)

    def receive(iterator, group, post_unpack_func, **_):
        for name, _ in iterator:
            post_unpack_func([(name, group.group.broadcast_obj(None, src=0))])

    module.worker_init_process_group, module.packed_nccl_broadcast_consumer = join, receive


@after_import("trl.generation.vllm_client")
def send_without_nccl(module):
    def join(info):
        return StoreGroup(info["master_address"], info["master_port"], 0, info["world_size"])

    def send(iterator, group, **_):
        for _, tensor in iterator:
            group.group.broadcast_obj(tensor.detach().clone(), src=0)

    module.open_trainer_endpoint, module.packed_nccl_broadcast_producer = join, send
    connect = module.VLLMClient.init_communicator
    # TRL accepts only a CUDA device, and does not touch one that has no index.
    module.VLLMClient.init_communicator = lambda self, device: connect(self, "cuda")
