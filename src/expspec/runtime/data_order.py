"""The order of the data across a resume."""

from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from trl.trainer.utils import RepeatSampler

from expspec.core.jsonio import digest_of

MOST_EPOCHS = 1000


def live_sampler(trainer: Any) -> Any:
    """The sampler inside accelerate's wrappers."""
    holder = trainer.callback_handler.train_dataloader
    while hasattr(holder, "batch_sampler") and holder.batch_sampler is not None:
        holder = holder.batch_sampler
    return getattr(holder, "sampler", None)


def skip_epochs(sampler: Any, epochs: int) -> None:
    """GRPO's sampler has no `set_epoch`: left alone, a resume would take the first epoch's order again."""
    if type(sampler) is RepeatSampler and sampler.shuffle:
        for _ in range(epochs):
            torch.randperm(sampler.num_samples, generator=sampler.generator)


def coming_orders(sampler: Any, first: int, last: int) -> dict[int, str]:
    """A fingerprint of the order in which the sampler, as it stands, will give each of these epochs."""
    generator, orders = torch.Generator(), {}
    repeats = type(sampler) is RepeatSampler and sampler.shuffle
    if repeats:
        generator.set_state(sampler.generator.get_state())
    elif not isinstance(sampler, SeedableRandomSampler):
        return {}
    for epoch in range(first, min(last, first + MOST_EPOCHS)):
        if not repeats:
            generator.manual_seed(sampler.initial_seed + epoch)
        orders[epoch] = digest_of(torch.randperm(sampler.num_samples, generator=generator)[:256].tolist())[:12]
    return orders
