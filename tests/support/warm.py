"""What the server that forks the tests' ranks does once, so that no rank has to."""

import gc

import peft  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401
import trl.trainer.grpo_trainer
import trl.trainer.sft_trainer  # noqa: F401
from pydantic import BaseModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import expspec.runtime.training  # noqa: F401


def _build_validators(model):
    for subclass in model.__subclasses__():
        if subclass.__module__.startswith("expspec."):
            subclass.model_rebuild(raise_errors=False)
        _build_validators(subclass)


_build_validators(BaseModel)
get_checkpoint_conversion_mapping("llama")  # compiles a thousand patterns
gc.freeze()  # as a bundle's train.py does
