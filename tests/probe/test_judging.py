"""A probe's statistics and rules, on groups that are written out."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from scipy import stats

from expspec import api
from expspec.plan.batch import splits
from expspec.probe.intervals import missable_share, predicted_counts, prediction_interval
from expspec.probe.sample import Sample
from expspec.probe.shortcuts import Shortcuts
from expspec.probe.signal import check_signal, signal_figures
from expspec.record.probe import Group, ProbeEnd, ProbeRollout, Trial
from expspec.verify.health import check_sample

MIXED, TIED = [[0.0], [1.0], [0.0], [0.0]], [[0.0]] * 4


def group(scores, **changes):
    size, differs = len(scores), [len(set(column)) > 1 for column in zip(*scores, strict=True)]
    values = {"signal": any(differs), "rewards_differ": any(differs), "each_differs": differs, "scores": scores}
    values |= {"tokens": [50] * size, "truncated": [False] * size, "answers": list(range(size))}
    return Group(**values | changes)


def sample(groups, weights=None, per_rollout=2):
    common = {"weights": weights or {"task": 1.0}, "seconds": 1.0, "reward_seconds": {}, "completions": []}
    starts = range(0, len(groups), per_rollout)
    return Sample([ProbeRollout(groups=groups[start : start + per_rollout], **common) for start in starts])


def warnings(groups, weights=None):
    return [(f.rule, f.reward) for f in check_sample(sample(groups, weights).series(Path("record.jsonl")))]


def test_the_predictions_are_scipys_beta_binomial():
    for with_signal, groups, coming in [(0, 64, 64), (5, 64, 40), (64, 64, 8), (300, 1024, 1024)]:
        expected = stats.betabinom(coming, with_signal + 0.5, groups - with_signal + 0.5)
        assert predicted_counts(with_signal, groups, coming) == pytest.approx(expected.pmf(range(coming + 1)))
        assert prediction_interval(with_signal, groups, coming) == tuple(expected.ppf([0.025, 0.975]) / coming)
    assert (1 - missable_share(64)) ** 64 == pytest.approx(0.05)


@pytest.mark.parametrize("coming", [8, 64])
def test_the_interval_covers_an_independent_sample_at_any_sparsity(coming):
    intervals = [prediction_interval(count, 64, coming) for count in range(65)]
    for share in (0.005, 0.02, 0.05, 0.1, 0.3, 0.5, 0.9, 0.99):
        real, found = stats.binom.pmf(range(coming + 1), coming, share), stats.binom.pmf(range(65), 64, share)
        inside = [sum(p for count, p in enumerate(real) if low <= count / coming <= high) for low, high in intervals]
        assert found @ inside > 0.93


def test_the_health_rules_judge_levels_in_any_order():
    """In a run, these first two would be a reward that died and one that is waking up."""
    assert warnings([group(MIXED)] * 20 + [group(TIED)] * 44) == []
    assert warnings([group(TIED)] * 58 + [group(MIXED)] * 6) == [("groups-have-signal", None)]
    assert warnings([group(MIXED)] * 6 + [group([[1.0]] * 4)] * 58) == [("groups-have-signal", None)]
    assert warnings([group(MIXED, truncated=[True] * 4)] * 16) == [("completions-finish", None)]
    assert warnings([group(MIXED)] * 8 + [group(MIXED, truncated=[True] * 4)] * 4) == []
    copies = [group(TIED, answers=[7] * 4)] * 16
    assert {"completions-differ", "answers-depend-on-prompt"} <= dict(warnings(copies)).keys()
    several = [group([[*row, 0.0, None, 1.0, float("inf")] for row in MIXED])] * 16
    assert warnings(several, dict.fromkeys(("task", "format", "judge", "solved", "ratio"), 1.0)) == [
        ("reward-fires", "format"),
        ("reward-gives-scores", "judge"),
        ("reward-finite", "ratio"),
    ]


def test_a_rare_signal_is_set_against_the_runs_patience(project):
    def judged(groups, changes):
        spec = api.load(project.spec("grpo", changes)).spec
        plan = SimpleNamespace(spec=spec, batch=splits(spec)[0], options={})
        context = SimpleNamespace(launched=plan, begin=SimpleNamespace(steps=spec.train.steps))
        found = [f for f in check_signal(context, sample(groups), is_complete=True) if f.status == "warn"]
        return [finding.rule for finding in found], signal_figures(context, sample(groups))["first_rollouts"]

    rare = [group(MIXED)] * 2 + [group(TIED)] * 62
    assert judged(rare, {"train.steps": 500}) == (["probe-finds-signal"], 20)
    assert judged(rare, {"train.steps": 500, "expect.patience": 200}) == ([], 32)
    masked = [group(MIXED)] * 8 + [group(MIXED, signal=False)] * 56
    assert judged(masked, {"train.steps": 500, "grpo.mask_truncated": True}) == (["groups-have-signal"], 20)


def winners(real, made_up, kind, weights=None, masks_truncated=False, **end):
    trials = [Trial(kind=kind, group=number, scores=scores) for number, scores in enumerate(made_up)]
    shortcuts = Shortcuts(
        sample([group(scores) for scores in real], weights), ProbeEnd(trials=trials, errors=[], **end)
    )
    return [f.reward for f in shortcuts.check(masks_truncated=masks_truncated) if f.status == "warn"]


def test_a_made_up_answer_wins_only_where_training_would_favour_it():
    assert winners([MIXED] * 16, [[1.0]] * 16, "empty") == ["task"]
    assert winners([MIXED] * 16, [[0.0]] * 16, "empty", {"task": -1.0}) == ["task"]
    assert winners([TIED] * 16, [[0.0]] * 16, "empty") == []
    assert winners([MIXED] * 16, [[None]] * 16, "empty") == []
    assert winners([MIXED] * 16, [[1.0]] * 16, "repeated") == []
    assert winners([MIXED] * 16, [[1.5]] * 16, "overlong") == ["task"]
    assert winners([MIXED] * 16, [[1.5]] * 16, "overlong", masks_truncated=True) == []
    weights, real = {"task": 1.0, "short": 0.1}, [[[*row, -1.0] for row in MIXED]] * 16
    assert winners(real, [[0.0, 0.0]] * 16, "empty", weights) == []
    assert winners([[[0.0, -1.0]] * 4] * 16, [[0.0, 0.0]] * 16, "empty", weights) == ["short"]
    weights = {"task": 1.0, "short": 2.0}
    assert winners(real, [[0.0, -0.99]] * 16, "empty", weights) == []
    assert winners(real, [[0.0, -0.99]] * 16, "empty", weights, normalizes_each=True) == ["short"]


def test_a_made_up_answer_that_is_right_by_luck_seldom_warns():
    """Like a guess at a one-digit sum: every answer, real or made up, is right one time in ten."""
    generator = random.Random(0)

    def guesses(count):
        return [[float(generator.random() < 0.1)] for _ in range(count)]

    alarms = sum(bool(winners([guesses(4) for _ in range(16)], guesses(16), "overlong")) for _ in range(200))
    assert alarms <= 1
