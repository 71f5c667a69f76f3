"""A spec's evaluation settings with their defaults filled in, for both the job and `verify`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from expspec.core.jsonio import canonical, digest_of
from expspec.core.rules import Rule
from expspec.plan.methods import method_of
from expspec.record.events import Noted
from expspec.record.reader import Record
from expspec.spec.evaluation import MAIN_SET, Eval, set_field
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
DATASET_KEY = "data.extra_eval"
"""The key of a setup that has the name of a held-out set other than the main one."""


@dataclass(frozen=True)
class Scoring:
    """How a spec's held-out rows are scored. `kind` is a built-in scorer's name, or `function`.

    `dataset` is a name in `data.extra_eval`, or None for the main set.
    """

    contract: Contract
    settings: Eval
    kind: str
    dataset: str | None = None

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
    def every_set(self) -> list["Scoring"]:
        """The scoring of each held-out set, the main one first."""
        return [replace(self, dataset=name) for name in (None, *self.contract.spec.data.extra_eval)]

    @property
    def field(self) -> str:
        return set_field(self.dataset)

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
    def answers_per_row(self) -> int:
        return (self.settings.samples or max(self.settings.pass_at, default=1)) if self.samples else 1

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
        own += ("eval.pass_at", "eval.pass_score", *(() if self.kind == OUTSIDE else ("prompt", "chat_template")))
        setup = {
            path: entry.value
            for path, entry in entries.items()
            if not entry.is_default and (path in own or (entry.kind == "experiment" and path.startswith(from_training)))
        }
        setup |= {} if self.kind == OUTSIDE else self._rows_setup()
        setup |= {"eval.samples": self.answers_per_row} if self.answers_per_row > 1 else {}
        setup["eval.scorer"] = entries["eval.scorer"].value if self.kind == "function" else {"builtin": self.kind}
        setup["eval.lower_is_better"] = self.lower_is_better
        return setup | ({"eval.max_completion_tokens": self.max_tokens} if self.samples else {})

    def _rows_setup(self) -> dict[str, Any]:
        """What identifies the rows. Every set uses the main one's paths, so that setups compare key by key."""
        setup = {MAIN_SET + path.removeprefix(self.field): value for path, value in self._below(self.field).items()}
        if self.dataset:
            return setup | {DATASET_KEY: self.dataset}
        if (holdout := self.contract.spec.data.holdout) is not None:  # it is drawn before the datasets are mixed
            rows = {k: v for k, v in self._below("data.train").items() if not k.endswith((".weight", ".fraction"))}
            setup[MAIN_SET] = {"holdout": holdout, "of": digest_of(rows)}
        return setup

    def _below(self, field: str) -> dict[str, Any]:
        return {
            path: entry.value
            for path, entry in self.contract.entries.items()
            if f"{path}.".startswith(f"{field}.") and entry.kind == "experiment" and not entry.is_default
        }

    def accepts(self, setup: Mapping[str, Any]) -> bool:
        """Whether scores came from the spec's setup. If the spec names no judge or hardware, any is accepted."""
        wanted = self.setup
        given = {path: value for path, value in setup.items() if path in wanted or path not in DECLARED}
        return canonical(given) == canonical(wanted)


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
