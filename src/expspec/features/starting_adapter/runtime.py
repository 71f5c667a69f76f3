"""`lora.start_from`: loading the pinned adapter into the trainer, and making it GRPO's KL reference."""

import functools
from typing import Any

import torch

from expspec.core.errors import RuleViolation
from expspec.features.starting_adapter.rules import FIELD, START_MATCHES
from expspec.runtime.compat.types import Trainer
from expspec.runtime.job import Feature

REFERENCE = "ref"
"""GRPOTrainer takes the reference from the adapter of this name. Without one, it would use the bare base."""


class StartingAdapter(Feature[Trainer]):
    """It attaches before any engine has sharded the model. On a resume, the checkpoint then replaces the weights."""

    def applies(self) -> bool:
        return self.spec.lora is not None and self.spec.lora.start_from is not None

    def attach(self, trainer: Trainer) -> None:
        model = trainer.model
        with self.job.pinned.loading_models():
            _load(model, str(self.job.path(FIELD)))
        if self.spec.grpo and self.spec.grpo.kl_beta:
            _add_reference(model)


def _load(model: Any, folder: str) -> None:
    try:
        loaded = model.load_adapter(folder, "default", is_trainable=True, torch_device="cpu")
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        cause = str(error).splitlines()[1].strip().replace("base_model.model.", "").replace(".default", "")
        fix = "Use the model that it was trained on, and list under `tokens` those that were added to it."
        message = f"The starting adapter does not fit the model: {cause}"
        raise RuleViolation(START_MATCHES.fail(message, fix=fix, field=FIELD)) from None
    # With resized embeddings, PEFT saves further copies of them that it does not load.
    unused = [key for key in loaded.unexpected_keys if not key.endswith("modules_to_save.weight")]
    for keys, problem in ((loaded.missing_keys, "lacks"), (unused, "has a tensor without a module:")):
        if keys:
            name = keys[0].removeprefix("base_model.model.").replace(".default", "")
            raise RuleViolation(START_MATCHES.fail(f"The starting adapter {problem} {name}.", field=FIELD))


def _add_reference(model: Any) -> None:
    """Add a frozen copy of the adapter, as TRL does when it is given a trained one. The copy is never saved."""
    devices = {parameter.device for parameter in model.parameters() if parameter.device.type == "cuda"}
    with torch.random.fork_rng(devices=list(devices)):
        model.add_adapter(REFERENCE, model.peft_config["default"])
    for name, parameter in model.named_parameters():
        if ".default." in name:
            copy = model.get_parameter(name.replace(".default.", f".{REFERENCE}."))
            copy.data, copy.requires_grad = parameter.detach().clone(), False
    model.save_pretrained = functools.partial(model.save_pretrained, selected_adapters=["default"])
