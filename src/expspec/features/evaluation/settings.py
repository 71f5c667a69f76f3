"""A spec's evaluation settings with their defaults filled in, for both the job and `verify`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from expspec.core.jsonio import canonical
from expspec.core.rules import Rule
from expspec.plan.methods import method_of
from expspec.record.events import Noted
from expspec.record.reader import Record
from expspec.spec.evaluation import Eval
from expspec.spec.loader import Contract

SCORABLE = Rule(
    "held-out-scorable",
    reason="Each held-out row must have what its scorer reads, and each `eval` field must be one that the scorer uses.",
    fix="Choose a scorer that suits the rows, or give them the column that it needs.",
)
EVALUATED = Rule(
    "evaluations-on-interval",
    reason="The spec asks for held-out scores at step 0, at the last step, and every `eval.every` steps.",
    fix="Score the saved weights of each missing step with `expspec eval RUN_DIR --step N`.",
)

DEFAULT_COMPLETION_TOKENS = 256
OUTSIDE = "outside"
MATCHERS = ("exact_match", "contains")
DECLARED = ("eval.judge", "eval.hardware")
_ROW_FIELDS = ("prompt", "chat_template", "data.eval", "data.eval.split", "data.eval.subset", "data.eval.columns")


@dataclass(frozen=True)
class Scoring:
    """How a spec's held-out rows are scored. `kind` is a built-in scorer's name, or `function`."""

    contract: Contract
    settings: Eval
    kind: str

    @classmethod
    def of(cls, contract: Contract) -> "Scoring":
        spec = contract.spec
        settings = spec.eval or Eval()
        if settings.scorer:
            return cls(contract, settings, settings.scorer.builtin or "function")
        if not spec.data.held_out_fields():
            return cls(contract, settings, OUTSIDE)
        default = method_of(spec).default_scorer
        return cls(contract, settings, default)

    @property
    def name(self) -> str:
        """What is measured."""
        if self.settings.scorer and self.kind == "function":
            return self.settings.scorer.symbol
        return "success" if self.kind == "environment" else self.kind

    @property
    def generates(self) -> bool:
        return self.kind in ("function", "reward", *MATCHERS)

    @property
    def samples(self) -> bool:
        """Whether the model generates at all: one answer, or the turns of an episode."""
        return self.generates or self.kind == "environment"

    @property
    def lower_is_better(self) -> bool:
        return self.kind == "loss" or self.settings.lower_is_better

    @property
    def max_tokens(self) -> int:
        in_training = method_of(self.contract.spec).max_completion_tokens
        return self.settings.max_completion_tokens or in_training or DEFAULT_COMPLETION_TOKENS

    @property
    def setup(self) -> dict[str, Any]:
        """The settings that must be equal for two scores to be comparable."""
        entries = self.contract.entries
        from_training = {
            "loss": ("sft.loss_on", "sft.max_tokens"),
            "reward": ("grpo.rewards.",),
            "environment": ("grpo.environment",),
        }.get(self.kind, ())
        own = ["eval.scorer.args", "eval.id", "eval.category", "eval.group", "eval.temperature", *DECLARED]
        own += () if self.kind == OUTSIDE else _ROW_FIELDS
        setup = {
            path: entry.value
            for path, entry in entries.items()
            if not entry.is_default and (path in own or (entry.kind == "experiment" and path.startswith(from_training)))
        }
        setup["eval.scorer"] = entries["eval.scorer"].value if self.kind == "function" else {"builtin": self.kind}
        setup["eval.lower_is_better"] = self.lower_is_better
        return setup | ({"eval.max_completion_tokens": self.max_tokens} if self.samples else {})

    def accepts(self, setup: Mapping[str, Any]) -> bool:
        """Whether scores came from the spec's setup. If the spec names no judge or hardware, any is accepted."""
        wanted = self.setup
        given = {path: value for path, value in setup.items() if path in wanted or path not in DECLARED}
        return canonical(given) == canonical(wanted)

    def is_due(self, step: int, last: int) -> bool:
        return step in (0, last) or (self.settings.every is not None and step % self.settings.every == 0)


def outside_setup(contract: Contract, declared: Mapping[str, str]) -> dict[str, Any]:
    """The setup of imported scores. The spec's settings apply only if its scorer is `outside`."""
    scoring = Scoring.of(contract)
    unknown = {"eval.scorer": {"builtin": OUTSIDE}, "eval.lower_is_better": False}
    return {**(scoring.setup if scoring.kind == OUTSIDE else unknown), **declared}


def has_environment(contract: Contract) -> bool:
    return method_of(contract.spec).environment is not None


def scored_in_job(scoring: Scoring, record: Record) -> bool:
    """Whether the job evaluates. It does not after a warning that it cannot, as with sequence parallelism."""
    noted = record.segments[-1].events(Noted)
    return scoring.kind != OUTSIDE and not any(event.finding.rule == SCORABLE.id for event in noted)
