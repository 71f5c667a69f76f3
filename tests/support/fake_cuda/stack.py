"""Making transformers, accelerate and TRL treat the stand-in as they treat a GPU."""

import os

import accelerate
import torch
import transformers
import trl.trainer.utils

from expspec.runtime.setup.target import OneDeviceMixin
from support.fake_cuda import card, placement


def _train_on_the_stand_in():
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(card.GPU)
    arguments, post_init = transformers.TrainingArguments, transformers.TrainingArguments.__post_init__

    def on_cpu(self):
        self.use_cpu = True
        post_init(self)

    def device(self):
        _ = self._setup_devices  # starts the process group
        return card.device()

    arguments.__post_init__, arguments.device = on_cpu, property(device)
    accelerate.Accelerator.device = property(lambda _: card.device())

    start = OneDeviceMixin.__init__

    def allow_sharding(self, *, args, emulate_gpus, **keywords):
        is_sharded = bool(args.fsdp or args.deepspeed)
        placement.is_checked = not is_sharded  # FSDP2 and DeepSpeed choose their own device, which is the host here
        if args.deepspeed:
            from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

            CPU_Accelerator.is_fp16_supported = lambda _: True
        start(self, args=args, emulate_gpus=is_sharded, **keywords)

    OneDeviceMixin.__init__ = allow_sharding


def _scale_the_loss():
    """accelerate uses a loss scaler only on GPUs."""
    start = accelerate.Accelerator.__init__

    def with_scaler(self, *args, **kwargs):
        start(self, *args, **kwargs)
        if self.mixed_precision == "fp16" and self.distributed_type != "DEEPSPEED":
            self.native_amp, self.scaler = True, torch.amp.GradScaler("cpu")

    accelerate.Accelerator.__init__ = with_scaler


def _place_loaded_models():
    """A model is loaded on the host, except that bitsandbytes quantizes on the GPU."""
    load = transformers.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls, *args, **kwargs):
        model = load(cls, *args, **kwargs)
        is_on_gpu = getattr(model, "is_quantized", False) or kwargs.get("device_map") not in (None, "cpu")
        placement.put([*model.parameters(), *model.buffers()], "gpu" if is_on_gpu else "host")
        return model

    transformers.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def install():
    _train_on_the_stand_in()
    _scale_the_loss()
    _place_loaded_models()
    trl.trainer.utils._use_triton = lambda device: True  # the fused head then scores only unmasked tokens
