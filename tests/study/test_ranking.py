"""The statistics, against SciPy's and in seeded simulations."""

import random
import runpy

import pytest
from scipy import stats

from expspec.features.evaluation.intervals import mean_of, paired, student
from expspec.features.evaluation.scores import Item
from expspec.study.ranking import ALPHA, rank
from support.cli import ROOT

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks" / "compare.py"))
DESIGNS = BENCHMARK["DESIGNS"]


def items(scores):
    return [Item(str(index), score) for index, score in enumerate(scores)]


def draws(count, seed):
    generator = random.Random(seed)
    return [generator.gauss(5, 1) for _ in range(count)]


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design.name)
def test_without_an_effect_arms_are_ranked_at_most_at_the_stated_rate(design):
    studies = 300
    claims = round(BENCHMARK["rates"](design, 0, studies)[0] * studies)
    assert stats.binomtest(claims, studies, ALPHA, alternative="greater").pvalue > 0.05


def test_a_planted_effect_is_found_through_the_noise_of_seeds():
    assert BENCHMARK["rates"](next(d for d in DESIGNS if d.seeds == (3, 3)), 0.3, 40)[1] >= 0.9


def test_seeds_that_disagree_leave_unresolved_what_one_run_each_would_rank():
    def run(level, seed):
        return items(level + score / 100 for score in draws(200, seed))

    assert rank({"a": [run(0.6, 0)], "b": [run(0.5, 1)]}).winner == "a"
    ranking = rank({"a": [run(0.6, 0), run(0.5, 2)], "b": [run(0.5, 1), run(0.55, 3)]})
    assert (ranking.winner, ranking.noise) == (None, pytest.approx(0.056, abs=0.002))


def test_two_single_runs_get_the_paired_t_interval_and_a_loss_is_won_by_the_lower():
    a, b = [score + 1 for score in draws(30, 0)], draws(30, 1)
    expected = tuple(stats.ttest_rel(a, b).confidence_interval())
    ranking = rank({"a": [items([*a, None])], "b": [items([*b, 99])]}, lower_is_better=True)
    difference, gain = ranking.pairs[0].difference, paired(a, b, range(30))
    assert (ranking.winner, difference.items, difference.left_out) == ("b", 30, 1)
    assert (difference.low, difference.high) == pytest.approx(expected)
    assert (gain.low, gain.high) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("scores", [[0.3] * 5, [1] * 5, [0.5], [None] * 3])
def test_equal_or_missing_scores_have_no_winner(scores):
    assert rank({"a": [items(scores)], "b": [items(scores)]}).winner is None


@pytest.mark.parametrize(("flips", "sign"), [(0, 0), (5, 0), (6, 1)])
def test_right_or_wrong_scores_need_as_many_flips_as_an_exact_test(flips, sign):
    after = [1] * flips + [0] * (6 - flips)
    gain = paired(after, [0] * 6, range(6))
    assert (gain.sign, gain.high > gain.low) == (sign, True)


@pytest.mark.parametrize(("right", "total"), [(11, 193), (0, 28), (13, 13)])
def test_shares_get_wilsons_interval(right, total):
    estimate = mean_of([1] * right + [0] * (total - right), range(total))
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(right, total).proportion_ci(method="wilson"))


def test_rows_of_one_group_count_as_one():
    scores = draws(5, 0)
    alone, copied = mean_of(scores, range(5)), mean_of(scores * 20, list(range(5)) * 20)
    assert (copied.low, copied.high) == pytest.approx((alone.low, alone.high))
    assert mean_of([1, 0, 0] * 20, [0, 1, 2] * 20).high == pytest.approx(mean_of([1, 0, 0], range(3)).high)


def test_students_quantile_is_scipys():
    freedoms = [*range(1, 40), 1000]
    assert [student(freedom) for freedom in freedoms] == pytest.approx(stats.t.ppf(0.975, freedoms), rel=2e-4)


def test_a_gain_in_right_or_wrong_scores_stays_within_one():
    gain = paired([1] * 64, [1] + [0] * 63, range(64))
    assert (round(gain.low, 3), gain.high) == (0.928, 1)


@pytest.mark.parametrize(("rows", "has_interval"), [(2, False), (5, False), (6, True)])
def test_a_few_equal_scores_resolve_no_gain(rows, has_interval):
    after, before = [0.7] * rows, [0.4] * rows
    assert (mean_of(after, range(rows)).low is not None) == has_interval
    assert paired(after, before, range(rows)).sign == has_interval
    assert paired([0.71, *after[1:]], before, range(rows)).sign == 1
