"""DAPO's dynamic sampling. Completions are sampled and scored here, and TRL builds its rollout from those kept.

So TRL itself computes the advantages, the padding and the loss's token count, over exactly what is trained on.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import gather_object

from expspec.record.events import Resampling
from expspec.runtime.compat.grpo import Generation, GrpoMixin, set_logged_column, take_logged_columns, tokenize_prompts
from expspec.runtime.compat.helpers import with_images
from expspec.runtime.hooks import groups_with_signal, weighted
from expspec.sources.rows import Row


@dataclass(frozen=True)
class Sample:
    """A completion and its rewards.

    `row` is its prompt's index in the dataset, or None for the data loader's own row.
    """

    row: int | None
    ids: list[int]
    completion: Any
    logprobs: Any
    sampling_mask: Any
    logged: dict[str, Any]
    rewards: list[float]


def retry_rows(seed: int, step: int, rows: int, wanted: int) -> list[int]:
    """Rows for a step's retries, without repeats until the data runs out.

    It is stateless, so a resume draws the same.
    """
    generator, drawn = random.Random(f"{seed} {step}"), list[int]()
    while len(drawn) < wanted:
        drawn += generator.sample(range(rows), min(rows, wanted - len(drawn)))
    return drawn


class DynamicSamplingMixin(GrpoMixin):
    """Samples until every group has differing rewards. Set the public attributes once the trainer is built."""

    max_retries: int
    reward_columns: list[int]
    """The columns of the rewards that decide whether a group is kept."""
    on_resampling: Callable[[Resampling], None]
    _chosen: list[Sample] | None = None

    def make_rollout(self, inputs: list[Row]) -> Any:
        if not self.model.training:
            return super().make_rollout(inputs)
        chosen = self._fill(inputs)
        own = self._own(chosen)
        rows = [row if s.row is None else self.train_dataset[s.row] for row, s in zip(inputs, own, strict=True)]
        self._chosen = chosen
        try:
            return super().make_rollout(rows)
        finally:
            self._chosen = None

    def _fill(self, inputs: list[Row]) -> list[Sample]:
        """The samples of all ranks. Each rank sees them all, and so makes the same choices and retries."""
        size, samples = self.num_generations, self._sample(inputs)
        kept, sampled = self._have_spread(samples), list(samples)
        groups, at_first, retries = len(kept), sum(kept), 0
        step = self.state.global_step + 1
        drawn = retry_rows(self.args.seed, step, len(self.train_dataset), groups * self.max_retries)
        while not all(kept) and retries < self.max_retries:
            numbers = [drawn[retries * groups + place // size] for place in range(len(samples))]
            fresh = self._sample([self.train_dataset[number] for number in self._own(numbers)])
            fresh = [replace(sample, row=number) for sample, number in zip(fresh, numbers, strict=True)]
            good = [group for group, spread in enumerate(self._have_spread(fresh)) if spread]
            for slot, group in zip([slot for slot in range(groups) if not kept[slot]], good, strict=False):
                samples[slot * size : (slot + 1) * size] = fresh[group * size : (group + 1) * size]
                kept[slot] = True
            sampled += fresh
            retries += 1
        reward = float(weighted(_rewards(sampled), self.reward_weights).nanmean())
        counts = {"groups": groups, "at_first": at_first, "kept": sum(kept), "retries": retries}
        self.on_resampling(Resampling(step=step, reward=reward, **counts))
        return samples

    def _sample(self, rows: list[Row]) -> list[Sample]:
        prompts = _prompts(rows)
        generated = super().generate_completions(prompts)
        ids, completions = generated.completion_ids, generated.completions
        rewards = self._own(super().compute_rewards(rows, prompts, completions, ids).tolist())
        extras = take_logged_columns(self)
        logged = [{name: column[i] for name, column in extras.items() if i < len(column)} for i in range(len(rows))]
        absent = [None] * len(rows)
        logprobs, masks = generated.logprobs or absent, generated.sampling_mask or absent
        columns = zip(ids, completions, logprobs, masks, logged, rewards, strict=True)
        return list(gather_object([Sample(None, *values) for values in columns]))

    def _have_spread(self, samples: Sequence[Sample]) -> list[bool]:
        return groups_with_signal(self, _rewards(samples), self.reward_columns).tolist()

    def _own(self, of_all_ranks: list[Any]) -> list[Any]:
        share = len(of_all_ranks) // self.accelerator.num_processes
        return of_all_ranks[self.accelerator.process_index * share :][:share]

    def generate_completions(self, prompts: list[Any]) -> Generation:
        if self._chosen is None:
            return super().generate_completions(prompts)
        own = self._own(self._chosen)
        prompt_ids, images = tokenize_prompts(self, prompts)
        logprobs = None if own[0].logprobs is None else [sample.logprobs for sample in own]
        masks = None if own[0].sampling_mask is None else [sample.sampling_mask for sample in own]
        ids, completions = [sample.ids for sample in own], [sample.completion for sample in own]
        return Generation(prompt_ids, ids, None, completions, logprobs, masks, {}, images, [])

    def compute_rewards(self, *arguments: Any) -> Any:
        """Rewards are not computed twice: an LLM judge costs money, and may give another score."""
        if self._chosen is None:
            return super().compute_rewards(*arguments)
        own = self._own(self._chosen)
        for name in {name for sample in own for name in sample.logged}:
            set_logged_column(self, name, (sample.logged.get(name) for sample in own))
        return _rewards(self._chosen).to(self.accelerator.device)


def _rewards(samples: Sequence[Sample]) -> torch.Tensor:
    return torch.tensor([sample.rewards for sample in samples], dtype=torch.float32)


def _prompts(rows: list[Row]) -> list[Any]:
    """The rows' prompts with their images in place, as TRL gives them to its sampler and to rewards."""
    images = [row.get("images") or ([row["image"]] if row.get("image") is not None else []) for row in rows]
    if not any(images):
        return [row["prompt"] for row in rows]
    return [with_images(row["prompt"], own) for row, own in zip(rows, images, strict=True)]
