"""What a run must show. The job applies these as it goes, and `verify` applies them again to its record."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from expspec.core.findings import Finding
from expspec.core.jsonio import canonical, dumps
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.record.events import Step
from expspec.record.series import SeriesStep
from expspec.spec.expect import Expect
from expspec.spec.fields import Entry

AS_ASKED = Rule(
    "setting-took-effect",
    reason="Each field of the contract is compared with what the live trainer, optimizer and tokenizer held.",
    fix="Verify against the spec that the run was launched from, or launch this one.",
)
EFFECTIVE = Rule(
    "updates-effective",
    reason="A step is effective when the optimizer applied a finite, nonzero gradient at a rate above 0, weights "
    "moved, and the batch had signal. A run can finish, and even move its weights, without one such step.",
    fix="Mend the cause that the message names. For GRPO, completions of one prompt must earn different rewards.",
)
NO_STALL = Rule(
    "updates-continue",
    reason="A long stretch without an effective update spends compute on nothing, as when a reward has saturated.",
    fix="Use harder data or a finer reward, train for fewer steps, or raise `expect.max_stall`.",
)
FINITE = Rule(
    "training-finite",
    reason="Gradients that stay NaN or infinite teach nothing, and once a weight is not finite the model is lost.",
    fix="Lower the learning rate, prefer bf16 to fp16, and look for a row or a reward that is not finite.",
)
TRAINS_SOMETHING = Rule(
    "optimizer-holds-parameters",
    reason="With every parameter frozen, or an optimizer over stale copies, the log looks healthy and nothing moves.",
    fix="Check `lora.targets` and what is frozen. Build the optimizer after the model has its final parameters.",
)
TOKENS_KEPT = Rule(
    "rows-fit",
    reason="TRL cuts rows at `sft.max_tokens`, and silently drops those that are left with no supervised token.",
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
    reason="A run counts once it has taken every planned step and saved its final model.",
    fix="Mend the cause, and continue with `expspec run SPEC --run-dir DIR --resume`.",
)
STEP_ENDS = Rule(
    "steps-finish",
    reason="A reward or environment that waits for ever holds the GPUs until the job's time limit.",
    fix="Give the call that hangs a timeout, or raise `expect.max_step_seconds`.",
)
RESUMABLE = Rule(
    "resume-is-faithful",
    reason="On resume the trainer ignores changed settings and a missing optimizer state, and says nothing.",
    fix="Resume with the spec that the run was launched from, or start a new run in another folder.",
)


def mismatch(path: str, asked: Any, observed: Any) -> Finding:
    message = f"`{path}` is {_said(asked)} in the contract, and was {_said(observed)} in the run."
    return AS_ASKED.fail(message, field=path, expected=asked, observed=observed)


def agrees(entry: Entry, observed: Any) -> bool:
    """An execution field that was left open agrees with whatever the compiler chose."""
    if observed in entry.alternatives:
        return True
    return (entry.kind == "execution" and entry.value is None) or canonical(entry.value) == canonical(observed)


def mismatches(entries: Mapping[str, Entry], observed: Mapping[str, Any]) -> list[Finding]:
    compared = ((path, entry) for path, entry in entries.items() if entry.kind != "label" and path in observed)
    return [
        mismatch(path, entry.value, observed[path]) for path, entry in compared if not agrees(entry, observed[path])
    ]


def inside_missing_section(path: str, asked: Mapping[str, Entry], launched: Mapping[str, Entry]) -> bool:
    """Where one side lacks a whole section, such as `lora`, that is said once and not for each field in it."""
    parents = [path[:index] for index, letter in enumerate(path) if letter == "."]
    methods = {asked["method"].value, launched["method"].value}
    other_method = len(methods) > 1 and path.startswith(tuple(f"{method}." for method in methods))
    return other_method or any((parent in asked) != (parent in launched) for parent in parents)


def main_cause(causes: Iterable[str | None]) -> str:
    """Why most of these steps were not effective."""
    ranked = Counter(cause for cause in causes if cause).most_common(1)
    return ranked[0][0] if ranked else "no step was taken"


@dataclass
class EarlyStopping:
    """Follows the steps, and says when to give up. `idle` has the cause of each step since the last effective one."""

    expect: Expect
    effective: int = 0
    not_finite: int = 0
    idle: list[str | None] = field(default_factory=list)

    def see(self, step: Step | SeriesStep) -> Finding | None:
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


def _said(value: Any) -> str:
    return "not set" if value is None else value if isinstance(value, str) else dumps(value)
