"""A probe's figures as tables for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from expspec.core.findings import Table
from expspec.core.text import pluralize

_PROMPT_CHARACTERS, _COMPLETION_CHARACTERS = 160, 320


def tables_of(figures: Mapping[str, Any]) -> list[Table]:
    tables = [Table("Sample", ("", ""), list(_sample_rows(figures))), _rewards(figures), _shortcuts(figures)]
    for end in ("best", "worst"):
        rows = [row for each in figures["completions"] if each["end"] == end for row in _completion_rows(each)]
        tables.append(Table(f"{end.capitalize()} completions", ("", ""), rows))
    return [table for table in tables if table.rows]


def _sample_rows(figures: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    groups, first = figures["groups"], figures["first_rollouts"]
    share = f"{figures['share']:.0%} (95% confidence interval {percentages(figures['confidence_interval'])})"
    yield "groups with signal", f"{figures['groups_with_signal']:,} of {groups:,}, {share}"
    rollouts = "rollout" if first == 1 else f"{first:,} rollouts"
    yield "expected in the run", f"{percentages(figures['interval'])} in its first {rollouts} (95% prediction interval)"
    if figures["groups_with_spread"] != figures["groups_with_signal"]:
        yield "groups whose rewards differ", f"{figures['groups_with_spread']:,} of {groups:,}"
    if (before := figures.get("groups_before_retries")) is not None:
        yield "before dynamic sampling", f"{before:,} of {groups:,} had rewards that differ"
    if (kl := figures.get("teacher_kl")) is not None:
        yield "KL to the teachers", f"{kl:.3g} nats per token"
    if episodes := figures.get("episodes"):
        played = f"{episodes['success']:.0%} successful, with {episodes['turns']:.1f} turns on average"
        yield "episodes", f"{episodes['completed']:,} completed, {played}"
    if (calls := figures.get("tool_calls")) is not None:
        yield "tool calls", f"{calls:,}"
    yield "completion tokens", f"mean {figures['mean_tokens']:,.1f}, longest {figures['max_tokens']:,}"
    yield "truncated", f"{figures['truncated']:.0%} of the completions"
    yield "time", f"{_seconds(figures['seconds'])} for one rollout, over {pluralize(figures['rollouts'], 'rollout')}"
    if server := figures.get("server"):
        yield "sampled from", f"{server['model']} at {server['url']}, whose weights were not checked"


def _rewards(figures: Mapping[str, Any]) -> Table:
    rows = []
    for name, own in figures["rewards"].items():
        differs, time = f"{own['groups_with_spread']:,} of {figures['groups']:,}", _seconds(own["seconds"])
        rows.append((name, own["weight"], *_spread(own), differs, f"{own['abstained']:.0%}", time))
    if len(rows) > 1:
        differs = f"{figures['groups_with_spread']:,} of {figures['groups']:,}"
        rows.append(("weighted sum", "", *_spread(figures["reward"]), differs, "", ""))
    columns = ("", "weight", "mean", "std", "min", "max", "differs in groups", "abstained", "time per rollout")
    return Table("Rewards", columns, rows)


def _shortcuts(figures: Mapping[str, Any]) -> Table:
    names = list(figures["rewards"])
    rows = [
        (
            kind,
            *(_number(own["rewards"][name]["mean"]) for name in names),
            *(f"{own[k]:,} of {own['groups']:,}" for k in ("won", "lost")),
        )
        for kind, own in figures["made_up_answers"].items()
    ]
    return Table("Mean scores of made-up answers", ("", *names, "won in groups", "lost"), rows)


def _completion_rows(completion: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    scores = completion["rewards"]
    parts = ", ".join(f"{name} {_number(score)}" for name, score in scores.items())
    length = pluralize(completion["tokens"] or 0, "token") + (", truncated" if completion["truncated"] else "")
    yield f"reward {_number(completion['reward'])}", f"{parts}; {length}" if len(scores) > 1 else length
    prompt, text, half = completion["prompt"], completion["completion"], _COMPLETION_CHARACTERS // 2
    yield "  prompt", prompt if len(prompt) <= _PROMPT_CHARACTERS else f"…{prompt[-_PROMPT_CHARACTERS:]}"
    yield "  completion", text if len(text) <= _COMPLETION_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def percentages(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.0%} to {interval[1]:.0%}"


def _spread(figures: Mapping[str, Any]) -> list[str]:
    return [_number(figures[key]) for key in ("mean", "std", "min", "max")]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f} s" if value >= 1 else f"{value * 1000:.0f} ms" if value >= 0.001 else "<1 ms"
