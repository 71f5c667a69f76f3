"""The episode loop: build the prompt, sample an action, step the environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from expspec.features.agents.runtime.encoding import Encoder, Prompts, synced
from expspec.features.agents.runtime.environments import Environments
from expspec.features.agents.runtime.episode import Episode, Message, Turn, conversation_of

Sample = Callable[[Prompts], tuple[list[list[int]], Any]]
"""Maps prompts to their completions, and to their log-probabilities if the sampler reports them."""


@dataclass(frozen=True)
class RolloutRunner:
    """Runs episodes. `max_prompt_tokens` leaves room for a full completion; `gather` concatenates all ranks' lists."""

    environments: Environments
    encoder: Encoder
    max_prompt_tokens: int | None = None
    gather: Callable[[list[Any]], list[Any]] = list

    def run(self, episodes: Sequence[Episode], sample: Sample) -> None:
        """Run all episodes to their end, one turn at a time.

        Every rank samples as often as the rank with the most turns.
        """
        self.start(dict(enumerate(episodes)))
        while True:
            running = {slot: episode for slot, episode in enumerate(episodes) if episode.ending is None}
            shown, prompts = self._prompts(running)
            batch = synced(list(shown.values()), self.gather)
            if not batch:
                return
            if prompts is None or len(batch) > len(shown):
                prompts = self.encoder.encode(batch)
            completions, logprobs = sample(prompts)
            for index, (slot, conversation) in enumerate(shown.items()):
                ids = list(completions[index])
                action = self.encoder.tokenizer.decode(ids, skip_special_tokens=True)
                turn = Turn(conversation, prompts.ids[index], ids, action, logprobs[index] if logprobs else None)
                running[slot].turns.append(turn)
            self.act({slot: running[slot] for slot in shown})

    def start(self, episodes: dict[int, Episode]) -> None:
        self.environments.reset(episodes)

    def view(self, episode: Episode) -> list[Message]:
        section = self.environments.section
        return conversation_of(episode, section.history, section.order)

    def act(self, episodes: dict[int, Episode]) -> None:
        self.environments.step(episodes)

    def _prompts(self, running: dict[int, Episode]) -> tuple[dict[int, list[Message]], Prompts | None]:
        """Each episode's next prompt.

        An episode that exceeds the context length ends, and the rest are encoded again.
        """
        shown = {slot: self.view(episode) for slot, episode in running.items()}
        if not shown:
            return shown, None
        prompts = self.encoder.encode(list(shown.values()))
        for slot, ids in zip(list(shown), prompts.ids, strict=True):
            if self.max_prompt_tokens is not None and len(ids) > self.max_prompt_tokens:
                del shown[slot]
                running[slot].ending = "context"
                if not running[slot].turns:
                    running[slot].fail(
                        f"the first prompt has {len(ids):,} tokens, and only {self.max_prompt_tokens:,} fit the model"
                    )
        return shown, prompts if len(shown) == len(running) else None


def prompt_token_limit(model: Any, max_tokens: int) -> int | None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions and max(0, positions - max_tokens)
