"""DAPO's dynamic sampling. Completions are sampled and rewarded here, and TRL then makes its rollout of the chosen.

Advantages, padding and the loss's token count are so TRL's own, over exactly what is trained on.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import gather_object
from trl.data_utils import prepare_multimodal_messages

from expspec.runtime.hooks import groups_with_signal, weighted
from expspec.sources.rows import Row


@dataclass(frozen=True)
class Sample:
    """A completion and its rewards. `row` is its prompt's place in the data set, or None for the loader's own row."""

    row: int | None
    ids: list[int]
    completion: Any
    logprobs: Any
    support: Any
    logged: dict[str, Any]
    rewards: list[float]


def retry_rows(seed: int, step: int, rows: int, wanted: int) -> list[int]:
    """Rows for a step's retries, without repeats while the data lasts. No state is kept, so a resume draws the same."""
    generator, drawn = random.Random(f"{seed} {step}"), list[int]()
    while len(drawn) < wanted:
        drawn += generator.sample(range(rows), min(rows, wanted - len(drawn)))
    return drawn


def with_dynamic_sampling(base: type) -> type:
    """Extend a GRPO trainer. Its `max_retries`, `judged_by` and `on_filled` are to be set once it is made."""

    class ResamplingTrainer(base):  # type: ignore[valid-type, misc]
        max_retries: int
        judged_by: list[int]
        """The columns of the rewards that decide whether a group is kept."""
        on_filled: Callable[..., None]
        _chosen: list[Sample] | None = None

        def _generate_and_score_completions(self, inputs: list[Row]) -> Any:
            if not self.model.training:
                return super()._generate_and_score_completions(inputs)
            chosen = self._fill(inputs)
            own = self._own(chosen)
            rows = [row if s.row is None else self.train_dataset[s.row] for row, s in zip(inputs, own, strict=True)]
            self._chosen = chosen
            try:
                return super()._generate_and_score_completions(rows)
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
            self.on_filled(step=step, groups=groups, at_first=at_first, kept=sum(kept), retries=retries, reward=reward)
            return samples

        def _sample(self, rows: list[Row]) -> list[Sample]:
            prompts = _prompts(rows)
            _, ids, _, completions, logprobs, support, *_ = super()._generate(prompts)
            rewards = self._own(super()._calculate_rewards(rows, prompts, completions, ids).tolist())
            extras = dict(self._pending_extra_logs)
            self._pending_extra_logs.clear()
            logged = [{name: column[i] for name, column in extras.items() if i < len(column)} for i in range(len(rows))]
            absent = [None] * len(rows)
            columns = zip(ids, completions, logprobs or absent, support or absent, logged, rewards, strict=True)
            return list(gather_object([Sample(None, *values) for values in columns]))

        def _have_spread(self, samples: Sequence[Sample]) -> list[bool]:
            return groups_with_signal(self, _rewards(samples), self.judged_by).tolist()

        def _own(self, of_all_ranks: list[Any]) -> list[Any]:
            share = len(of_all_ranks) // self.accelerator.num_processes
            return of_all_ranks[self.accelerator.process_index * share :][:share]

        def _generate(self, prompts: list[Any]) -> Any:
            if self._chosen is None:
                return super()._generate(prompts)
            own = self._own(self._chosen)
            prompt_ids, images, _ = self._tokenize_prompts(prompts)
            logprobs = None if own[0].logprobs is None else [sample.logprobs for sample in own]
            support = None if own[0].support is None else [sample.support for sample in own]
            ids, completions = [sample.ids for sample in own], [sample.completion for sample in own]
            return prompt_ids, ids, None, completions, logprobs, support, {}, images, []

        def _calculate_rewards(self, *arguments: Any) -> Any:
            """No reward is asked twice: a judge costs money, and may answer otherwise."""
            if self._chosen is None:
                return super()._calculate_rewards(*arguments)
            own = self._own(self._chosen)
            for name in {name for sample in own for name in sample.logged}:
                self._pending_extra_logs[name] = [sample.logged.get(name) for sample in own]
            return _rewards(self._chosen).to(self.accelerator.device)

    return ResamplingTrainer


def _rewards(samples: Sequence[Sample]) -> torch.Tensor:
    return torch.tensor([sample.rewards for sample in samples], dtype=torch.float32)


def _prompts(rows: list[Row]) -> list[Any]:
    """With their images in place, as TRL gives them to its sampler and to rewards."""
    images = [row.get("images") or ([row["image"]] if row.get("image") is not None else []) for row in rows]
    if not any(images):
        return [row["prompt"] for row in rows]
    return [prepare_multimodal_messages(row["prompt"], images=own) for row, own in zip(rows, images, strict=True)]
