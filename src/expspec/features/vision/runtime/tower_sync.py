"""Running the vision tower on every rank, or on none, when only some rows have images.

A sharded engine gathers each layer that runs, and reduces each gradient that is computed. So a rank whose micro-batch
has no image would leave the others waiting in the tower. It runs the tower on a blank image instead, and discards the
result in a way that gives the tower's weights a gradient of 0.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import PIL.Image
import torch

from expspec.core.errors import RuleViolation
from expspec.features.vision.runtime.mixed_rows import has_rows_without_images
from expspec.plan.batch import ranks
from expspec.plan.rules.settings import SETTINGS_AGREE
from expspec.plan.vision import part_of
from expspec.runtime.compat.types import Trainer
from expspec.runtime.job import Feature


class TowerOnEveryRank(Feature[Trainer]):
    def applies(self) -> bool:
        return self.spec.target.strategy != "ddp" and ranks(self.spec) > 1

    def attach(self, trainer: Trainer) -> None:
        if not has_rows_without_images(trainer):
            return
        models = [trainer.model, getattr(trainer, "ref_model", None)]
        if self.spec.target.strategy == "zero2":  # it shards only the gradients
            learns = any(part_of(name) and weight.requires_grad for name, weight in trainer.model.named_parameters())
            models = [trainer.model] if learns else []
        blank = PIL.Image.new("RGB", (64, 64), "white")
        for model in filter(None, models):
            owners = [module for module in model.modules() if hasattr(type(module), "get_image_features")]
            if not owners or owners[-1].get_decoder() is owners[-1]:
                message = "Only some rows have images, and this model's vision tower cannot be run on its own."
                fix = "Use `strategy: ddp`, or give every row an image."
                raise RuleViolation(SETTINGS_AGREE.fail(message, fix=fix, field="target.strategy"))
            pixels = trainer.processing_class.image_processor(images=[[blank]], return_tensors="pt")
            _TowerSync(owners, pixels, trainer.accelerator)


class _TowerSync:
    """A rank that is about to run the tower says so. The others listen wherever a model may have just run it.

    That is before the model's forward pass, since `generate` runs the tower first, before the embeddings, and before
    the language model. So the tower runs at the same point on all ranks, as the engine's collectives require.
    """

    def __init__(self, owners: list[Any], pixels: Mapping[str, Any], accelerator: Any) -> None:
        """`owners` are the nested modules that have `get_image_features`. The last one runs the tower."""
        model = owners[-1]
        self.model, self.accelerator, self.tower = model, accelerator, model.get_image_features
        accepted = inspect.signature(self.tower).parameters
        self.pixels = {name: value for name, value in pixels.items() if name in accepted}
        self.zeros: list[torch.Tensor] = []
        self.listens = self.has_inner_hooks = False

        @functools.wraps(self.tower)
        def announced(*arguments: Any, **keywords: Any) -> Any:
            self._any_rank(True)
            return self.tower(*arguments, **keywords)

        model.get_image_features = announced
        for owner in owners:  # ZeRO-3 begins a forward pass with a collective, in a hook on the outermost
            owner.register_forward_pre_hook(self._before_model, with_kwargs=True)

    def _before_model(self, _: Any, __: Any, keywords: dict[str, Any]) -> None:
        if not self.has_inner_hooks:  # by now the engine has added its own hooks, and these must come before them
            self.has_inner_hooks = True
            self.model.get_input_embeddings().register_forward_pre_hook(lambda *_: self._follow(), prepend=True)
            self.model.get_decoder().register_forward_pre_hook(self._before_decoder, prepend=True, with_kwargs=True)
        cache = keywords.get("cache", keywords.get("past_key_values"))
        self.listens = cache is None or cache.get_seq_length() == 0  # images come with the prompt
        self._follow()

    def _before_decoder(self, _: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._follow()
        zeros, self.zeros, self.listens = self.zeros, [], False
        if zeros:
            embeddings = keywords["inputs_embeds"]
            keywords = keywords | {"inputs_embeds": embeddings + torch.stack(zeros).sum().to(embeddings.dtype)}
        return arguments, keywords

    def _follow(self) -> None:
        """Run the tower on the blank image, as often as another rank runs it here."""
        while self.listens and self._any_rank(False):
            features = self.tower(**{name: value.to(self.accelerator.device) for name, value in self.pixels.items()})
            # The sum of no elements is 0 even if the tower overflows.
            self.zeros += [part.flatten()[:0].float().sum() for part in _tensors(features) if part.requires_grad]

    def _any_rank(self, runs_tower: bool) -> bool:
        return bool(self.accelerator.gather(torch.tensor([int(runs_tower)], device=self.accelerator.device)).any())


def _tensors(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(part)
