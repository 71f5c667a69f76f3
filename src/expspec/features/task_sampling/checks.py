"""Checks that the tasks sampled for the GRPO groups follow `data.sampling`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from expspec.core.findings import Finding, Table
from expspec.core.text import pluralize
from expspec.features.task_sampling.sampler import FOLLOWS_PRIOR, category_problems, target_shares
from expspec.plan.methods import method_of
from expspec.record.events import Draws, Tasks
from expspec.spec.sampling import Sampling
from expspec.verify.context import Result, RunContext, check
from expspec.verify.frequencies import off_target, unlikely

FIELD = "data.sampling"


@dataclass(frozen=True)
class _Group:
    task: int
    category: str
    how: str
    replay_chance: float
    signal: bool


@check(order=51)
def sampling_follows_contract(context: RunContext) -> Iterator[Result]:
    settings, method = context.launched.spec.data.sampling, method_of(context.launched.spec)
    if settings is None or not method.samples_rollouts or not context.steps:
        return
    events, pool = context.record.events(Draws), context.record.last(Tasks)
    if pool is None or any(category_problems(settings, set(pool.categories))):
        yield FOLLOWS_PRIOR.unverified("The record does not list the categories of the tasks.", field=FIELD)
        return
    rollouts, shares = [_groups(event) for event in events], target_shares(settings, pool.categories)
    due = range(1, len(context.steps) + 1, method.steps_per_rollout(context.launched.batch))
    if missing := sorted(set(due) - {event.step for event in events}):
        yield FOLLOWS_PRIOR.unverified(f"The record has no draws for the rollout of step {missing[0]}.", field=FIELD)
        return
    groups = [group for rollout in rollouts for group in rollout]
    seen = Counter(group.category for group in groups)
    problems = [*_split_groups(events), *_frequencies(shares, seen), *_replays(settings, rollouts)]
    message = f"Each of {pluralize(len(groups), 'group')} had one task, at frequencies that fit the contract."
    yield from problems or [FOLLOWS_PRIOR.ok(message, field=FIELD)]
    signal = Counter(group.category for group in groups if group.signal)
    replays = Counter(group.category for group in groups if group.how == "replay")
    categories = {
        name: {"target": share, "groups": seen[name], "replayed": replays[name], "with_signal": signal[name]}
        for name, share in shares.items()
    }
    yield {"sampling": {"groups": len(groups), "categories": categories}}
    rows = [
        (name, f"{share:.1%}", f"{seen[name] / len(groups):.1%}", seen[name], replays[name], signal[name])
        for name, share in shares.items()
    ]
    yield Table("Tasks drawn", ("category", "target", "observed", "groups", "replayed", "with signal"), rows)


def _groups(event: Draws) -> list[_Group]:
    columns = zip(event.tasks, event.categories, event.how, event.replay_chance, event.signal, strict=True)
    return [_Group(*values) for values in columns]


def _split_groups(events: Sequence[Draws]) -> Iterator[Finding]:
    if event := next((event for event in events if event.split), None):
        message = f"At step {event.step} the ranks gave different tasks to the completions of one group."
        yield FOLLOWS_PRIOR.fail(message, field=FIELD)


def _frequencies(shares: dict[str, float], seen: Counter[str]) -> Iterator[Finding]:
    for name in off_target(shares, seen)[:1]:
        asked, observed = shares.get(name, 0.0), seen[name] / seen.total()
        message = f"`{name}` had {seen[name]:,} of {seen.total():,} groups ({observed:.1%}); its target is {asked:.1%}."
        yield FOLLOWS_PRIOR.fail(message, field=f"{FIELD}.prior", expected=asked, observed=observed)


def _replays(settings: Sampling, rollouts: Sequence[Sequence[_Group]]) -> Iterator[Finding]:
    """Check the replays. The probability is recomputed: the spec's, once a category has a task to replay."""
    field = f"{FIELD}.replay_probability"
    replayable: dict[str, set[int]] = {}
    chances: Counter[float] = Counter()
    for rollout in rollouts:
        for group in rollout:
            known = replayable.setdefault(group.category, set())
            if group.how == "replay" and group.task not in known:
                yield FOLLOWS_PRIOR.fail(f"Task {group.task} was replayed without having had signal.", field=field)
                return
            if group.how not in ("replay", "ucb" if settings.ucb else "fresh"):
                yield FOLLOWS_PRIOR.fail(f"Task {group.task} was drawn as `{group.how}`.", field=f"{FIELD}.ucb")
                return
            most = settings.replay_probability if known else 0.0
            chances[max(0.0, min(most, group.replay_chance)) if settings.adaptive_replay else most] += 1
        for group in rollout:
            (replayable[group.category].add if group.signal else replayable[group.category].discard)(group.task)
    replays = sum(group.how == "replay" for rollout in rollouts for group in rollout)
    if unlikely(chances, replays):
        expected = sum(chance * groups for chance, groups in chances.items())
        message = f"{replays:,} of {chances.total():,} groups were replays, where about {expected:,.0f} should be."
        yield FOLLOWS_PRIOR.fail(message, field=field, expected=expected, observed=replays)
