"""The one sentence that the report, the card and the attestation lead with, and the reasons for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from expspec.core.findings import Report, first_problem
from expspec.core.text import join_words, pluralize
from expspec.features.evaluation.summaries import Summary
from expspec.features.serving.results import about_training
from expspec.plan.expectations import main_cause
from expspec.record.reader import Record
from expspec.report.health import counted, health_warnings

_GATES = {
    "failed": "It failed its serving gates.",
    "stale": "The result of its serving gates is stale.",
    "unreadable": "The result of its serving gates cannot be read.",
}


@dataclass(frozen=True)
class Claim:
    """The conclusion that the evidence supports: a headline, and the reasons for it."""

    headline: str
    grounds: str
    updated: bool
    improved: bool


def claim_of(record: Record, report: Report, finals: Sequence[Summary]) -> Claim:
    """Only a score that the run was not trained to raise can show an improvement: a reward can be hacked."""
    weights, effective = report.weights, record.updates.effective
    problem = first_problem(about_training(report.findings))
    independent = [final.gain.sign for final in finals if final.gain and not final.training_reward]
    trained = [final.gain.sign for final in finals if final.gain and final.training_reward]
    updated = bool(effective and weights and weights.changed_elements)
    improved = updated and problem is None and set(independent) == {1} and -1 not in trained
    if not effective or (weights and not weights.changed_elements):
        headline = "This model was not updated: do not read it as an improvement."
    elif problem:
        outcome = "failed verification" if problem.status == "fail" else "could not be verified"
        headline = f"This run {outcome}, and is not shown to improve on its base."
    elif improved:
        headline = "This model was updated, and improved on held-out data."
    elif set(independent) == {-1}:
        headline = "This model was updated, and got worse on held-out data."
    elif not independent and set(trained) in ({1}, {-1}):
        headline = (
            f"This model was updated, and its training reward {'rose' if 1 in trained else 'fell'} on held-out prompts."
        )
    else:
        headline = "This model was updated, but is not shown to improve on its base."
    grounds = [*_health(report), *_updates(record, report), *_scores(finals)]
    if problem and (effective or not record.steps):
        grounds.insert(0, problem.message.splitlines()[0])
    if gates := _GATES.get(report.details.get("gates", {}).get("status")):
        grounds.append(gates)
    return Claim(headline, " ".join(grounds), updated, improved)


def _health(report: Report) -> Iterator[str]:
    if warnings := health_warnings(report.findings):
        rules = join_words(dict.fromkeys(finding.rule for finding in warnings), "and")
        yield f"The run has {counted(warnings)}: {rules}."


def _updates(record: Record, report: Report) -> Iterator[str]:
    steps, weights, effective = record.steps, report.weights, record.updates.effective
    if effective:
        yield f"{effective:,} of {pluralize(len(steps), 'step')} made an effective update."
    elif steps:
        yield f"Of {pluralize(len(steps), 'step')}, none was effective: {main_cause(step.cause for step in steps)}."
    if weights and not weights.changed_elements:
        yield f"All {pluralize(weights.tensors, 'tensor')} ({weights.elements:,} elements) equal the base."
    elif weights and not effective:
        yield "The weights differ from the base, but no training signal moved them."
    if not record.finished:
        yield "The run saved no final model."
    if extensions := report.details.get("extensions"):
        yield f"The run was planned with {pluralize(extensions[0]['from_steps'], 'step')}, and extended afterwards."
    if note := report.details.get("export", {}).get("note"):
        yield note


def _scores(finals: Sequence[Summary]) -> Iterator[str]:
    compared = [(final, final.gain) for final in finals if final.gain]
    if not compared:
        yield "No held-out scores compare a final model with the base."
    for final, gain in compared:
        doubt = "" if gain.sign else ", which could be noise"
        score = f"{final.title} is {final.pooled.mean or 0:.3f} on {pluralize(final.pooled.items, 'item')}"
        yield f"{score}; the gain, with its 95% interval, is {gain.text(signed=True)}{doubt}."
        yield from final.caveats
