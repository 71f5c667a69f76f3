"""The coordinates of the curves, and the marks on them."""

import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expspec.core.findings import Finding
from expspec.record.series import HeldOutLoss, RewardStats, Series, SeriesStep
from expspec.report import charts
from expspec.report.curves import training_charts
from expspec.spec.health_rules import HEALTH_RULES


def series_of(count, values, **others):
    return Series(Path("log"), tuple(SeriesStep(n, **values(n)) for n in range(1, count + 1)), count, **others)


@given(st.lists(st.floats(), min_size=1, max_size=8), st.booleans(), st.booleans())
def test_any_values_are_drawn_inside_the_chart(values, is_share, may_spike):
    chart = charts.curve("x", list(enumerate(values, 1)), (1, len(values)), is_share=is_share, may_spike=may_spike)
    points = [(float(x), float(y)) for x, y in re.findall(r"[ML]([^,]+),([^MLh]+)", chart.line)]
    assert (len(points), len(chart.gaps)) == (sum(map(math.isfinite, values)), len(values) - len(points))
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in points)


def test_a_long_run_keeps_one_spike_and_one_dead_step():
    (chart,) = training_charts(
        series_of(30_000, lambda n: {"loss": 50.0 if n == 777 else 1.0, "effective": n != 20_001})
    )
    assert (chart.line.count("L") < 300, len(chart.dead), float(chart.y_ticks[-1][1]) >= 50) == (True, 1, True)


def test_a_kl_spike_does_not_flatten_the_curve():
    (chart,) = training_charts(series_of(50, lambda n: {"kl": 1.4e7 if n == 9 else 0.001 * n}))
    assert chart.notes == ["log scale"] and len(set(re.findall(r",([\d.]+)", chart.line))) > 20


def test_a_reward_that_is_logged_once_per_rollout_is_one_line():
    def values(step):
        return {"loss": 0.1} | (
            {"reward": step / 9, "rewards": {"sum": RewardStats(step / 9)}} if step % 4 == 1 else {}
        )

    reward, loss = training_charts(series_of(20, values))
    assert (reward.title, reward.line.count("M"), reward.line.count("L"), loss.dead) == ("Reward: sum", 1, 4, [])


def test_held_out_loss_shares_the_chart_of_the_loss():
    held_out = (HeldOutLoss(0, 3.0), HeldOutLoss(10, 9.0))
    (chart,) = training_charts(series_of(10, lambda n: {"loss": 1 / n}, held_out=held_out))
    assert len(chart.held_out_dots) == 2 and float(chart.y_ticks[-1][1]) >= 9


@pytest.mark.parametrize("rule", HEALTH_RULES)
def test_every_warning_is_marked_once_over_its_steps(rule):
    warning = Finding(rule, "warn", "Why.", steps=(51, 100))
    drawn = training_charts(series_of(100, lambda n: {"loss": 1.0, "reward": 0.5, "entropy": 1 / n}), [warning])
    ((title, mark),) = [(chart.title, mark) for chart in drawn for mark in chart.marks]
    assert (mark.x, mark.end) == ((charts.LEFT + charts.RIGHT) / 2, charts.RIGHT)
    assert (title == "Entropy") == rule.startswith("entropy")
