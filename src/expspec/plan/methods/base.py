"""The interface of a training method."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.sources.data import DataFacts
from expspec.spec.environment import Environment
from expspec.spec.grpo import Reward
from expspec.spec.model import Spec

if TYPE_CHECKING:
    from expspec.plan.batch import Batch

Scorer = Literal["loss", "reward", "environment"]

CONTEXT_HOLDS = Rule(
    "context-holds-sequence",
    reason="Beyond its context length a model fails or generates noise, and vLLM rejects the prompt or truncates the "
    "completion.",
    fix="Shorten the sequences, or use a model with a longer context.",
)


class Method(ABC):
    """Everything that depends on the training method, for one spec.

    A subclass must define the abstract members; a class attribute will do for a constant. The other members have
    defaults that mean "this method has no such thing".
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @property
    def name(self) -> str:
        """The value of `method`, which is also the name of the method's section in the spec."""
        return self.spec.method

    # TRL

    @property
    @abstractmethod
    def config_class(self) -> str:
        """The name of the config class in `trl`."""

    @property
    @abstractmethod
    def trainer_class(self) -> str:
        """The name of the trainer class in `trl`."""

    @abstractmethod
    def arguments(self, batch: "Batch") -> dict[str, Any]:
        """The arguments of the config class that come from the method's section."""

    # Rollouts and steps

    @property
    @abstractmethod
    def samples_rollouts(self) -> bool:
        """Whether the trainer generates the completions that it trains on."""

    @property
    def sequences_per_prompt(self) -> int:
        """How many sequences of a batch come from one row of the data."""
        return 1

    @property
    def prompts_per_rollout(self) -> int | None:
        """None without rollouts."""
        return None

    @property
    def rollout_size(self) -> int | None:
        """The sequences in one rollout. None without rollouts."""
        prompts = self.prompts_per_rollout
        return None if prompts is None else prompts * self.sequences_per_prompt

    @property
    def iterations(self) -> int:
        """How many times each rollout is trained on."""
        return 1

    def steps_per_rollout(self, batch: "Batch") -> int:
        """The optimizer steps from one rollout to the next. 1 without rollouts."""
        return batch.updates_per_rollout * self.iterations

    @abstractmethod
    def steps_per_epoch(self, batch: "Batch", rows: int) -> int:
        """The optimizer steps that one pass over `rows` rows takes."""

    @property
    def packs_rows(self) -> bool:
        """Whether rows are packed into sequences, whose number is known only after tokenization."""
        return False

    @property
    def may_drop_rows(self) -> bool:
        """Whether truncation can leave a row without supervised tokens, so that TRL drops it."""
        return False

    # Data and rewards

    @property
    @abstractmethod
    def required_columns(self) -> str:
        """The columns that a row needs, as a phrase for messages."""

    @abstractmethod
    def row_format(self, columns: tuple[str, ...]) -> str | None:
        """The dataset format of a row with these columns. None if the method cannot train on it."""

    @property
    @abstractmethod
    def default_scorer(self) -> Scorer:
        """How `data.eval` is scored if `eval` names no scorer."""

    @property
    def rewards(self) -> tuple[Reward, ...]:
        return ()

    @property
    def environment(self) -> Environment | None:
        return None

    # Sequence lengths and memory

    @property
    @abstractmethod
    def length_limit(self) -> tuple[str, int | None]:
        """The spec field that limits the sequence length, and its value."""

    @abstractmethod
    def longest_input(self, data: DataFacts) -> int:
        """The most bytes that the model is given from one row."""

    @property
    @abstractmethod
    def assumed_input_tokens(self) -> int:
        """The tokens of a row that the memory estimate assumes if the data is not available."""

    @property
    def max_input_tokens(self) -> int | None:
        """The length to which rows are truncated, if they are."""
        return None

    @property
    def max_completion_tokens(self) -> int:
        """The most tokens that are generated after the input."""
        return 0

    @property
    def loads_reference_model(self) -> bool:
        """Whether a frozen copy of the starting model is kept in memory."""
        return False

    @property
    def keeps_full_logits(self) -> bool:
        """Whether the loss needs the logits of all tokens at once."""
        return False

    # Checks

    @abstractmethod
    def check_context_length(
        self, tokens: int | None, context_length: int, limit: str, is_counted: bool = False
    ) -> Finding | None:
        """A finding if a sequence would exceed the context length, which `limit` describes in words.

        `tokens` is the length of the longest input if `is_counted`, and otherwise a low estimate of it.
        """

    def check_row_format(self, row_format: str, conversational: bool, description: str) -> Iterable[Finding]:
        """Findings for settings that do not work with rows of this format."""
        return ()

    def check_training_signal(self) -> Iterable[Finding]:
        """Findings for settings with which the gradient would always be zero."""
        return ()
