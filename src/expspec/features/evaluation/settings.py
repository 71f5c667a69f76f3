"""What a contract's evaluation comes to once its defaults are filled in. The job and `verify` both read this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from expspec.core.jsonio import canonical
from expspec.core.rules import Rule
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
    reason="The contract asks for held-out scores at step 0, at the last step, and every `eval.every` steps.",
    fix="Mend the cause, and score the saved weights with `expspec eval RUN_DIR --step N`.",
)

SFT_COMPLETION_TOKENS = 256
OUTSIDE = "outside"
MATCHERS = ("exact_match", "contains")
DECLARED = ("eval.judge", "eval.hardware")
_SHAPE_THE_ROWS = ("prompt", "chat_template", "data.eval", "data.eval.split", "data.eval.subset", "data.eval.columns")


@dataclass(frozen=True)
class Scoring:
    """`kind` is a built-in scorer's name, or `function`."""

    contract: Contract
    settings: Eval
    kind: str

    @classmethod
    def of(cls, contract: Contract) -> "Scoring":
        spec = contract.spec
        settings = spec.eval or Eval()
        if settings.scorer:
            return cls(contract, settings, settings.scorer.builtin or "function")
        if spec.data.eval is None:
            return cls(contract, settings, OUTSIDE)
        usual = "loss" if spec.sft else "environment" if has_environment(contract) else "reward"
        return cls(contract, settings, usual)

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
        grpo = self.contract.spec.grpo
        return self.settings.max_completion_tokens or (grpo.max_completion_tokens if grpo else SFT_COMPLETION_TOKENS)

    @property
    def setup(self) -> dict[str, Any]:
        """All that two scores must share to be on one scale."""
        entries = self.contract.entries
        borrowed = {
            "loss": ("sft.loss_on", "sft.max_tokens"),
            "reward": ("grpo.rewards.",),
            "environment": ("grpo.environment",),
        }.get(self.kind, ())
        own = ["eval.scorer.args", "eval.id", "eval.category", "eval.group", "eval.temperature", *DECLARED]
        own += () if self.kind == OUTSIDE else _SHAPE_THE_ROWS
        setup = {
            path: entry.value
            for path, entry in entries.items()
            if not entry.is_default and (path in own or (entry.kind == "experiment" and path.startswith(borrowed)))
        }
        setup["eval.scorer"] = entries["eval.scorer"].value if self.kind == "function" else {"builtin": self.kind}
        setup["eval.lower_is_better"] = self.lower_is_better
        return setup | ({"eval.max_completion_tokens": self.max_tokens} if self.samples else {})

    def accepts(self, setup: Mapping[str, Any]) -> bool:
        """Whether scores are the contract's own. A judge or machine that it leaves open may be any."""
        wanted = self.setup
        given = {path: value for path, value in setup.items() if path in wanted or path not in DECLARED}
        return canonical(given) == canonical(wanted)

    def is_due(self, step: int, last: int) -> bool:
        return step in (0, last) or (self.settings.every is not None and step % self.settings.every == 0)


def outside_setup(contract: Contract, declared: Mapping[str, str]) -> dict[str, Any]:
    """The setup of scores from another program. The contract describes them only if it leaves scoring to one."""
    scoring = Scoring.of(contract)
    unknown = {"eval.scorer": {"builtin": OUTSIDE}, "eval.lower_is_better": False}
    return {**(scoring.setup if scoring.kind == OUTSIDE else unknown), **declared}


def has_environment(contract: Contract) -> bool:
    return contract.spec.grpo is not None and contract.spec.grpo.environment is not None


def scored_in_job(scoring: Scoring, record: Record) -> bool:
    """Not after a warning that it cannot: under Ulysses, or for rows that no scorer was named for, and none reads."""
    noted = record.segments[-1].events(Noted)
    return scoring.kind != OUTSIDE and not any(event.finding.rule == SCORABLE.id for event in noted)
