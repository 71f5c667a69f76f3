"""GRPO on multi-turn episodes. TRL still computes the rewards, the episode-level advantages and the loss."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import DistributedType, gather_object

from expspec.features.agents.runtime import logprobs as passes
from expspec.features.agents.runtime.advantages import step_advantages
from expspec.features.agents.runtime.episode import Episode, fingerprint
from expspec.features.agents.runtime.outcome import Outcome, outcome_of, why_untrained
from expspec.features.agents.runtime.rollout import RolloutRunner
from expspec.runtime.compat.engines import not_last_backward
from expspec.runtime.compat.grpo import GrpoMixin, sample_turn
from expspec.runtime.compat.trainer import tokenizer_of
from expspec.runtime.hooks import SIGNAL
from expspec.runtime.wrapping import overridden
from expspec.sources.rows import Row
from expspec.spec.environment import Shaping

EPISODES = "episodes"


def environment(outcomes: list[Outcome], **_: Any) -> list[float]:
    """The reward function for the environment's own rewards."""
    return [outcome.reward for outcome in outcomes]


def shaping(outcomes: list[Outcome], **_: Any) -> list[float]:
    """The reward function for the shaping."""
    return [outcome.shaped for outcome in outcomes]


class EpisodeMixin(GrpoMixin):
    """Makes each rollout from multi-turn episodes. Set the public attributes once the trainer is built."""

    runner: RolloutRunner
    shaping: Shaping | None
    on_rollout: Callable[[list[Outcome]], None]
    _scores: passes.Scores | None = None

    def make_rollout(self, inputs: list[Row]) -> dict[str, Any]:
        self._episodes = episodes = self._run_episodes(inputs)
        own = [outcome_of(episode, self.shaping) for episode in episodes]
        self._outcomes = gather_object(own)
        self.no_signal_cause = why_untrained(self._outcomes)
        # TRL modifies the rows, and would add their images to a prompt that the model never sees.
        rows = [{key: value for key, value in row.items() if key not in ("image", "images")} for row in inputs]
        masks_truncated = self.mask_truncated_completions
        sequences = self._sequences(episodes, masks_truncated) | {"outcomes": own}
        with overridden(self, rollout_func=lambda *_: sequences, mask_truncated_completions=False):
            rollout = super().make_rollout(rows)
        if self.shaping and self.shaping.credit == "step":
            rollout["advantages"] = self._advantages_by_token(self.shaping, rollout["completion_ids"])
            rollout[SIGNAL] = rollout["advantages"] != 0
        self.on_rollout(self._outcomes)
        return {**rollout, EPISODES: episodes}

    def _run_episodes(self, rows: list[Row]) -> list[Episode]:
        """Run one episode per row. The episodes of a group share a seed, so they start from the same state."""
        first = self.accelerator.process_index * len(rows)
        groups = ((first + index) // self.num_generations for index in range(len(rows)))
        seeds = [fingerprint([self.args.seed, self.state.global_step, group]) for group in groups]
        episodes = [Episode(row, seed) for row, seed in zip(rows, seeds, strict=True)]

        self.runner.run(episodes, lambda prompts: sample_turn(self, prompts.ids, prompts.images, prompts.fields))
        return episodes

    def _sequences(self, episodes: list[Episode], masks_truncated: bool) -> dict[str, Any]:
        """Each episode's concatenated actions, in the format that TRL expects from a `rollout_func`."""
        blank = [tokenizer_of(self).pad_token_id]
        completions, masks, logprobs = [], [], []
        for episode in episodes:
            turns, mask = episode.trained, list[int]()
            for turn in turns:
                cut = masks_truncated and turn.completion[-1] not in self.eos_token_ids
                mask += [int(not (cut or episode.score_only))] * len(turn.completion)
            completions.append([token for turn in turns for token in turn.completion] or blank)
            masks.append(mask or [0])
            logprobs.append([value for turn in turns for value in turn.logprobs or ()] or [0.0])
        return {
            "prompt_ids": [episode.turns[0].prompt if episode.turns else blank for episode in episodes],
            "completion_ids": completions,
            "env_mask": masks,
            "logprobs": logprobs if self.use_vllm else None,
        }

    def compute_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids: Any) -> torch.Tensor:
        completions[:] = [episode.transcript() for episode in self._episodes]
        live = self.runner.environments.instances
        with overridden(self, environments=[live.get(slot) for slot in range(len(inputs))]):
            rewards = super().compute_rewards(inputs, prompts, completions, completion_ids)
        rewards[[outcome.error is not None for outcome in self._outcomes]] = torch.nan
        if self.shaping:
            for outcome, paid in zip(self._outcomes, rewards[:, self.reward_funcs.index(shaping)], strict=True):
                outcome.paid = None if outcome.error else float(paid)
        return rewards

    def _advantages_by_token(self, settings: Shaping, completion_ids: torch.Tensor) -> torch.Tensor:
        by_step = [environment, shaping] if settings.emit == "deltas" else [environment]
        weights = dict(zip(self.reward_funcs, self.reward_weights.tolist(), strict=True))
        others = torch.tensor([0.0 if function in by_step else weights[function] for function in self.reward_funcs])
        whole = (self.last_rewards.cpu() * others).nansum(dim=1)
        whole[[outcome.error is not None for outcome in self._outcomes]] = torch.nan
        rewards = []
        for outcome in self._outcomes:
            terms = outcome.shaping if shaping in by_step else [0.0] * len(outcome.rewards)
            pairs = zip(outcome.rewards, terms, strict=False)
            rewards.append([weights[environment] * own + weights[shaping] * term for own, term in pairs])
        by_turn = step_advantages(rewards, whole.tolist(), settings.gamma, self.num_generations, self.scale_rewards)
        advantages = torch.zeros(completion_ids.shape)
        first = self.accelerator.process_index * len(self._episodes)
        for row, episode in enumerate(self._episodes):
            lengths = torch.tensor([len(turn.completion) for turn in episode.trained], dtype=torch.long)
            advantages[row, : lengths.sum()] = by_turn[first + row, : len(lengths)].repeat_interleave(lengths)
        return advantages.to(completion_ids.device)

    def compute_logprobs(
        self, model: Any, input_ids: torch.Tensor, attention_mask: Any, logits_to_keep: int, *_: Any, **__: Any
    ) -> passes.Scores:
        """The scores that `compute_loss` prepared, or else those of the current rollout, without gradients."""
        if self._scores is not None:
            return self._scores
        return passes.score_all(self._passes(self._episodes), self, model, (len(input_ids), logits_to_keep))

    def _passes(self, episodes: list[Episode]) -> list[passes.ForwardPass]:
        return passes.plan_passes(episodes, self.runner.encoder, self.args.per_device_train_batch_size)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **keywords: Any) -> torch.Tensor:
        """Compute the loss with the activations of only one forward pass in memory, however many turns there are.

        With several passes, the loss is computed on detached scores. Its gradient with respect to those scores is then
        backpropagated through each pass in turn, which by the chain rule gives the full gradient.
        """
        shape = inputs["completion_ids"].shape
        for key in ("advantages", SIGNAL):  # TRL trims its own columns to the micro-batch's longest
            if key in inputs and inputs[key].dim() == 2:
                inputs[key] = inputs[key][:, : shape[1]]
        batches = self._passes(inputs[EPISODES])
        if len(batches) == 1:
            with overridden(self, _scores=passes.score_all(batches, self, model, shape)):
                return super().compute_loss(model, inputs, *arguments, **keywords)

        device = self.accelerator.device
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):  # for dropout
            scores = passes.score_all(batches, self, model, shape)
        torch.clear_autocast_cache()
        with overridden(self, _scores=tuple(tensor.requires_grad_() for tensor in scores)):
            loss = super().compute_loss(model, inputs, *arguments, **keywords)
        *by_token, by_router = torch.autograd.grad(loss, scores, allow_unused=True)
        gradients = [*by_token, None if by_router is None else by_router / len(batches)]

        def share(batch: passes.ForwardPass) -> torch.Tensor:
            pairs = zip(batch.score(self, model, shape), gradients, strict=True)
            return torch.stack([(part * gradient).sum() for part, gradient in pairs if gradient is not None]).sum()

        options = {"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}
        for batch in batches[:-1]:
            with self._accumulating(model):
                self.accelerator.backward(share(batch), **options)
        last = share(batches[-1])
        return loss.detach() + (last - last.detach())

    @contextlib.contextmanager
    def _accumulating(self, model: Any) -> Iterator[None]:
        """Accumulate gradients only. Otherwise DeepSpeed would step, and DDP would all-reduce unfinished gradients."""
        sharded = self.accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP)
        no_sync = contextlib.nullcontext() if sharded else self.accelerator.no_sync(model)
        with not_last_backward(self.accelerator), no_sync:
            yield
