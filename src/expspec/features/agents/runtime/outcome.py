"""The summary of an episode that rewards use, ranks exchange, and `verify` checks."""

from dataclasses import asdict, dataclass, field
from typing import Any

from expspec.features.agents.runtime.advantages import discounted, shaping_terms
from expspec.features.agents.runtime.episode import Episode, Message, fingerprint, opening_of, parts_of
from expspec.spec.environment import Shaping


@dataclass
class Outcome:
    """The summary of one episode.

    `shown` is the largest number of earlier turns in a prompt, and `order` says whether text or images came first; both
    are read from the messages that were sampled from. `paid` is the shaping reward that the trainer received.
    """

    task: int
    seed: int
    ending: str | None
    turns: int
    success: bool = False
    error: str | None = None
    shown: int = 0
    order: str | None = None
    points: int = 0
    score_only: bool = False
    gamma: float = 1.0
    rewards: list[float] = field(default_factory=list)
    potentials: list[float] = field(default_factory=list)
    shaping: list[float] = field(default_factory=list)
    paid: float | None = None

    @property
    def reward(self) -> float:
        return discounted(self.rewards, self.gamma)

    @property
    def shaped(self) -> float:
        return discounted(self.shaping, self.gamma)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "gamma" and value not in (None, [])}


def outcome_of(episode: Episode, shaping: Shaping | None) -> Outcome:
    outcome = Outcome(fingerprint(episode.task), episode.seed, episode.ending, len(episode.turns), error=episode.error)
    if episode.error:
        return outcome
    conversations = [turn.conversation for turn in episode.turns]
    outcome.success, outcome.rewards, outcome.points = episode.success, episode.rewards, episode.points
    outcome.score_only = episode.score_only
    outcome.shown = max(map(_answers, conversations)) - _answers(opening_of(episode.task))
    outcome.order = next(filter(None, (_order(messages[-1]) for messages in conversations)), None)
    if shaping:
        outcome.gamma, outcome.potentials = shaping.gamma, episode.potentials
        outcome.shaping = shaping_terms(episode.potentials, shaping)
    return outcome


def why_untrained(outcomes: list[Outcome]) -> str | None:
    """Why no episode of a rollout is in the loss, or None if any is."""
    if all(outcome.error for outcome in outcomes):
        return "the environment raised an error in every episode"
    if all(outcome.error or outcome.score_only for outcome in outcomes):
        return "the environment marked every episode as score-only"
    return None


def _answers(conversation: list[Message]) -> int:
    return sum(message["role"] == "assistant" for message in conversation)


def _order(message: Message) -> str | None:
    kinds = [part["type"] for part in parts_of(message)]
    return f"{kinds[0]}-first" if len(set(kinds)) > 1 else None
