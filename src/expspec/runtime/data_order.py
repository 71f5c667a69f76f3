"""Keeping the order of the data the same across a resume."""

from typing import Any

import torch

from expspec.core.jsonio import digest_of
from expspec.runtime.compat.helpers import shuffles_by_epoch, shuffles_with_own_generator
from expspec.runtime.compat.types import Trainer

MOST_EPOCHS = 1000


def live_sampler(trainer: Trainer) -> Any:
    """The sampler inside accelerate's wrappers."""
    holder = trainer.callback_handler.train_dataloader
    while hasattr(holder, "batch_sampler") and holder.batch_sampler is not None:
        holder = holder.batch_sampler
    return getattr(holder, "sampler", None)


def skip_epochs(sampler: Any, epochs: int) -> None:
    """Advance GRPO's sampler by this many epochs. It has no `set_epoch`, so a resume would repeat the first order."""
    if shuffles_with_own_generator(sampler):
        for _ in range(epochs):
            torch.randperm(sampler.num_samples, generator=sampler.generator)


def coming_orders(sampler: Any, first: int, last: int) -> dict[int, str]:
    """A fingerprint of the order that the sampler will produce in each epoch from `first` to `last`."""
    generator, orders = torch.Generator(), {}
    repeats = shuffles_with_own_generator(sampler)
    if repeats:
        generator.set_state(sampler.generator.get_state())
    elif not shuffles_by_epoch(sampler):
        return {}
    for epoch in range(first, min(last, first + MOST_EPOCHS)):
        if not repeats:
            generator.manual_seed(sampler.initial_seed + epoch)
        orders[epoch] = digest_of(torch.randperm(sampler.num_samples, generator=generator)[:256].tolist())[:12]
    return orders
