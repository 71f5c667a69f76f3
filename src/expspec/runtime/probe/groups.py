"""Describing the groups of a rollout. The recorder's own hooks say which have signal."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object

from expspec.core.errors import RuleViolation
from expspec.plan.expectations import SIGNAL_SEEN
from expspec.record.probe import Group
from expspec.runtime.answers import fingerprints
from expspec.runtime.compat.completions import Scored, is_truncated
from expspec.runtime.compat.types import Batch, GrpoTrainer
from expspec.runtime.hooks import SIGNAL, groups_with_signal, groups_with_spread
from expspec.runtime.recorder import Recorder
from expspec.runtime.setup.samples import stored_score

_COUNTED = ("completion_mask", "tool_mask", "advantages", SIGNAL)


class _Row(NamedTuple):
    signal: bool
    cause: str | None
    tokens: int
    truncated: bool
    answer: int


def describe_groups(
    trainer: GrpoTrainer, recorder: Recorder, rollout: Batch, scored: Scored
) -> tuple[list[Group], str | None]:
    """The groups of all ranks, and why those without signal have none. Every rank must call it."""
    if not (isinstance(rollout, dict) and "completion_mask" in rollout and "advantages" in rollout):
        raise cannot_follow("have no `completion_mask` and `advantages`")
    if len(rollout["advantages"]) != len(scored.ids):
        raise cannot_follow("have other rows than were scored")
    rows: list[_Row] = gather_object(list(_own_rows(trainer, recorder, rollout, scored)))
    rewards, size = scored.rewards.detach().cpu(), trainer.num_generations
    differ = groups_with_signal(trainer, rewards).tolist()
    alone = [groups_with_spread(column[:, None], torch.ones(1), size).tolist() for column in rewards.T]
    scores = [list(map(stored_score, row)) for row in rewards.tolist()]
    groups = []
    for index, rewards_differ in enumerate(differ):
        members = slice(index * size, (index + 1) * size)
        group = Group(
            signal=any(row.signal for row in rows[members]),
            rewards_differ=rewards_differ,
            each_differs=[column[index] for column in alone],
            scores=scores[members],
            tokens=[row.tokens for row in rows[members]],
            truncated=[row.truncated for row in rows[members]],
            answers=[row.answer for row in rows[members]],
        )
        groups.append(group)
    return groups, None if any(group.signal for group in groups) else rows[0].cause


def cannot_follow(problem: str) -> RuleViolation:
    message = f"The rollouts of this trainer class {problem}, so the probe cannot tell which groups have signal."
    fix = "Probe the spec without `trainer`, or run a few steps."
    return RuleViolation(SIGNAL_SEEN.unverified(message, fix=fix, field="trainer"))


def _own_rows(trainer: GrpoTrainer, recorder: Recorder, rollout: Batch, scored: Scored) -> Iterator[_Row]:
    columns: dict[str, Any] = {key: rollout[key].cpu() for key in _COUNTED if key in rollout}
    for index, ids in enumerate(scored.ids):
        stats = recorder.hooks.count({key: column[index : index + 1] for key, column in columns.items()})
        [answer] = fingerprints(torch.tensor([list(ids)]), None)
        yield _Row(stats.signal > 0, stats.cause, len(ids), is_truncated(trainer, ids), answer)
