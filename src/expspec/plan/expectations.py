"""Rules that the job applies while it trains, and that `verify` applies again to its record."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import isfinite
from typing import TYPE_CHECKING, Any

from expspec.core.findings import Finding
from expspec.core.jsonio import canonical, dumps
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.plan.stalls import NO_STALL
from expspec.spec.expect import Expect
from expspec.spec.fields import Entry

if TYPE_CHECKING:  # the event models are slow to import, and `validate` does not need them
    from expspec.record.events import Step
    from expspec.record.series import SeriesStep

AS_ASKED = Rule(
    "setting-took-effect",
    reason="Each field of the spec is compared with the value in the running trainer, optimizer and tokenizer.",
    fix="Verify against the spec that the run was launched from, or launch this one.",
)
EFFECTIVE = Rule(
    "updates-effective",
    reason="A step is effective if the batch had a training signal, the optimizer applied a finite, nonzero gradient "
    "at a learning rate above 0, and weights changed. A run can finish, and even change its weights, without "
    "one such step.",
    fix="Check the learning rate, the trainable parameters and the labels. For GRPO, completions of one prompt "
    "must get different rewards.",
)
FINITE = Rule(
    "training-finite",
    reason="A gradient that stays NaN or infinite trains nothing, and a non-finite weight ruins the model.",
    fix="Lower the learning rate, prefer bf16 to fp16, and look for a row or a reward that is not finite.",
)
TRAINS_SOMETHING = Rule(
    "optimizer-holds-parameters",
    reason="If every parameter is frozen, or the optimizer has stale copies of them, the log looks healthy but no "
    "weight changes.",
    fix="Check `lora.targets` and what is frozen. Build the optimizer after the model has its final parameters.",
)
SIGNAL_SEEN = Rule(
    "signal-countable",
    reason="A trainer subclass may replace the methods in which the recorder sees labels, rewards and advantages.",
    fix="Keep the batch's keys (`labels`, or `advantages` and `completion_mask`), and pass it to `compute_loss`.",
)
TOKENS_KEPT = Rule(
    "rows-fit",
    reason="TRL truncates rows to `sft.max_tokens`, and silently drops those that are left with no supervised token.",
    fix="Raise `sft.max_tokens`, or shorten the rows.",
)
SUPERVISED = Rule(
    "tokens-supervised",
    reason="With no supervised token the loss and the gradient are 0, and the run still finishes.",
    fix="Raise `sft.max_tokens`, and check `sft.loss_on` against the data and the chat template.",
)
TURN_ENDS = Rule(
    "end-of-turn-supervised",
    reason="A model that is never trained on its end-of-turn token does not learn to stop.",
    fix="Make the chat template end each answer with the token, inside its `{% generation %}` block.",
)
JOB_RUNS = Rule(
    "job-completes",
    reason="A run is complete once it has taken every planned step and saved its final model.",
    fix="Fix the error, then continue with `expspec run SPEC --run-dir DIR --resume`.",
)
STEP_ENDS = Rule(
    "steps-finish",
    reason="A reward function or environment that hangs occupies the GPUs until the job's time limit.",
    fix="Give the call that hangs a timeout, or raise `expect.max_step_seconds`.",
)
RESUMABLE = Rule(
    "resume-is-faithful",
    reason="On resume, the trainer silently ignores changed settings and a missing optimizer state.",
    fix="Resume with the spec that the run was launched from, or start a new run in another folder.",
)


def mismatch(path: str, asked: Any, observed: Any) -> Finding:
    message = f"`{path}` is {_display(asked)} in the contract, and was {_display(observed)} in the run."
    return AS_ASKED.fail(message, field=path, expected=asked, observed=observed)


def agrees(entry: Entry, observed: Any) -> bool:
    """Whether an observed value matches the spec. An unset execution field matches any value."""
    if observed in entry.alternatives:
        return True
    return (entry.kind == "execution" and entry.value is None) or canonical(entry.value) == canonical(observed)


def mismatches(entries: Mapping[str, Entry], observed: Mapping[str, Any]) -> list[Finding]:
    compared = ((path, entry) for path, entry in entries.items() if entry.kind != "label" and path in observed)
    return [
        mismatch(path, entry.value, observed[path]) for path, entry in compared if not agrees(entry, observed[path])
    ]


def inside_missing_section(path: str, asked: Mapping[str, Entry], launched: Mapping[str, Entry]) -> bool:
    """Whether the field is in a section, such as `lora`, that only one spec has. That is reported only once."""
    parents = [path[:index] for index, letter in enumerate(path) if letter == "."]
    methods = {asked["method"].value, launched["method"].value}
    other_method = len(methods) > 1 and path.startswith(tuple(f"{method}." for method in methods))
    return other_method or any((parent in asked) != (parent in launched) for parent in parents)


def main_cause(causes: Iterable[str | None]) -> str:
    """The most common reason why these steps were not effective."""
    ranked = Counter(cause for cause in causes if cause).most_common(1)
    return ranked[0][0] if ranked else "no step was taken"


@dataclass
class EarlyStopping:
    """Decides after each step whether to stop the job for lack of effective updates.

    `idle` has the cause of each step since the last effective one.
    """

    expect: Expect
    effective: int = 0
    not_finite: int = 0
    idle: list[str | None] = field(default_factory=list)

    def see(self, step: "Step | SeriesStep") -> Finding | None:
        self.effective += bool(step.effective)
        self.not_finite = self.not_finite + 1 if step.grad_norm is not None and not isfinite(step.grad_norm) else 0
        if step.effective:
            self.idle.clear()
            return None
        self.idle.append(step.cause)
        steps = pluralize(len(self.idle), "step")
        if self.not_finite >= self.expect.patience:
            message = (
                f"The gradient was not finite for {pluralize(self.not_finite, 'step')} in a row, up to step "
                f"{step.step}."
            )
            return FINITE.fail(message, field="expect.patience")
        if not self.effective and len(self.idle) >= self.expect.patience:
            message = f"No update happened in the first {steps}: {main_cause(self.idle)}."
            return EFFECTIVE.fail(message, field="expect.patience", expected=1, observed=0)
        if self.expect.max_stall and len(self.idle) >= self.expect.max_stall:
            message = f"No update happened for {steps} in a row, up to step {step.step}: {main_cause(self.idle)}."
            return NO_STALL.fail(message, field="expect.max_stall")
        return None


def _display(value: Any) -> str:
    return "not set" if value is None else value if isinstance(value, str) else dumps(value)
