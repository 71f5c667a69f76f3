"""Mixtures: the arithmetic of an epoch, its rules, and each part's share in real runs."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expspec.plan.mixture import epoch_counts, epoch_order, kept_rows
from expspec.spec.data import TrainingSource
from support.fields import assert_every_field_is_noticed
from support.project import pairs, prompts
from support.runs import train


def part(**settings):
    return TrainingSource(path="rows.jsonl", **settings)


@pytest.mark.parametrize(
    ("parts", "rows", "expected"),
    [
        ([{}, {}], [409, 454], [409, 454]),
        ([{}, {"fraction": 0.25}], [409, 454], [409, 114]),
        ([{"weight": 1}, {"weight": 1}], [100, 30], [100, 100]),
        ([{"weight": 0.7}, {"weight": 0.3}], [100, 60], [140, 60]),
        ([{"weight": 3, "fraction": 0.5}, {"weight": 1}], [120, 8], [60, 20]),
        ([{"fraction": 0.001}], [10], [1]),
    ],
)
def test_the_rows_of_an_epoch(parts, rows, expected):
    assert epoch_counts([part(**settings) for settings in parts], rows) == expected


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 5)), min_size=2, max_size=4), st.integers(0, 9))
def test_weights_leave_no_row_out_and_repeat_a_parts_rows_evenly(parts, seed):
    sizes = [size for size, _ in parts]
    counts = epoch_counts([part(weight=weight) for _, weight in parts], sizes)
    times, start = Counter(epoch_order(sizes, counts, seed)), 0
    for (size, weight), count in zip(parts, counts, strict=True):
        own = [times[start + row] for row in range(size)]
        assert (sum(own), min(own) >= 1, max(own) - min(own) <= 1) == (count, True, True)
        assert abs(count - sum(counts) * weight / sum(w for _, w in parts)) <= len(parts) / 2
        start += size


def test_a_fraction_is_seeded_and_a_smaller_one_is_a_subset():
    quarter, half = (kept_rows(part(fraction=fraction), 40, 0) for fraction in (0.25, 0.5))
    assert (len(quarter), set(quarter) < set(half)) == (10, True)
    assert quarter != kept_rows(part(fraction=0.25), 40, 1)


def test_columns_of_mixed_types_keep_their_values():
    from expspec.runtime.dataset.columns import as_dataset

    rows = [{"answer": "42", "about": {"a": 1}}, {"answer": 42, "about": {"b": "x"}}, {"answer": None, "about": None}]
    rows += [{"answer": 0.5, "about": {"a": 1e-12, "b": "é/"}}, {"answer": True, "about": {}}]
    assert list(as_dataset(rows)) == rows
    assert as_dataset(rows).select([3, 0, 3])[2] == rows[3]


def test_messages_with_differing_keys_are_tokenized_as_they_were_written(project):
    rows = [{"messages": row["prompt"] + row["completion"]} for row in pairs(3)]
    rows[1]["messages"][0]["name"] = "tester"
    project.rows("pairs.jsonl", rows)
    counts = train(project.spec("sft", {"train.steps": 1, "sft.loss_on": "assistant"})).record.last("tokens")
    assert (counts["tokens"], counts["supervised"]) == (7 + 8 + 9, 2 + 3 + 4)


def mixture(project, method, first, second, changes=None):
    make = pairs if method == "sft" else prompts
    project.rows("large.jsonl", make(24))
    project.rows("small.jsonl", make(28)[24:])
    parts = [{"path": "large.jsonl"} | first, {"path": "small.jsonl"} | second]
    return {"data.train": parts, "train.steps": ..., "train.epochs": 1} | (changes or {})


@pytest.mark.parametrize(
    ("first", "second", "status", "said"),
    [
        ({"weight": 1}, {}, "fail", "this one has none"),
        ({"weight": 1}, {"weight": 5}, "warn", "repeated 30 times"),
        ({"weight": 1e-300}, {"weight": 1e300}, "fail", "times in an epoch"),
    ],
)
def test_weights_that_cannot_hold_are_refused(project, first, second, status, said):
    result = project.validate("sft", mixture(project, "sft", first, second))
    assert said in result.findings(status, "mixture-weights-apply")[0]["message"]


def test_a_weight_needs_other_parts_and_no_task_sampling(project):
    assert project.validate("sft", {"data.train.weight": 2}).rules("fail") == {"mixture-weights-apply"}
    changes = mixture(project, "grpo", {"weight": 1}, {"weight": 1}, {"data.sampling": {}})
    assert project.validate("grpo", changes).rules("fail") == {"mixture-weights-apply"}


@pytest.mark.parametrize(("method", "ranks", "steps", "copies"), [("sft", 2, 3, 1), ("grpo", 1, 12, 2)])
def test_each_parts_share_of_the_steps_is_counted_in_the_batches(project, method, ranks, steps, copies):
    changes = {"target.devices_per_node": ranks} | ({"grpo.group_size": 2} if method == "grpo" else {})
    changes = mixture(project, method, {"weight": 1, "fraction": 1 / 3}, {"weight": 2}, changes)
    planned = project.validate(method, changes)
    assert (planned.json["steps"], planned.findings("warn", "mixture-weights-apply")) == (steps, [])
    run = train(project.spec(method, changes))
    report = [
        [entry[key] for key in ("rows", "kept", "sequences", "steps")] for entry in run.verified().json["mixture"]
    ]
    assert report == [[24, 8, 8 * copies, steps / 3], [4, 4, 16 * copies, steps * 2 / 3]]
    if method == "sft":
        assert_every_field_is_noticed(run)


def test_verify_notices_batches_that_ignore_the_weights(project):
    in_file_order = """
import expspec.runtime.setup.data as data
_spread = data.epoch_order
data.epoch_order = lambda *arguments: sorted(_spread(*arguments))
"""
    changes = {"train.epochs": 1 / 3, "trl.train_sampling_strategy": "sequential"}
    spec = project.spec("sft", mixture(project, "sft", {"weight": 1}, {"weight": 2}, changes))
    assert train(spec, before=in_file_order).verify().rules("fail") == {"mixture-shares-kept"}


def test_the_completions_of_a_group_count_as_one_draw(project):
    """Two groups from a part with a seventh of the rows are chance. Sixteen rows from it would not be."""
    small_first = """
import expspec.runtime.setup.data as data
data.epoch_order = lambda kept, *_: list(reversed(range(sum(kept))))
"""
    changes = {"train.epochs": 1 / 14, "trl.shuffle_dataset": False}
    spec = project.spec("grpo", mixture(project, "grpo", {"weight": 6}, {"weight": 1}, changes))
    result = train(spec, before=small_first).verified()
    assert [entry["sequences"] for entry in result.json["mixture"]] == [0, 16]
    assert "before it reached a row" in result.findings("warn", "mixture-shares-kept")[0]["message"]


def test_a_part_that_truncation_drops_whole_fails(project):
    changes = mixture(project, "sft", {}, {}, {"sft.max_tokens": 12})
    project.rows("small.jsonl", [row | {"prompt": [{"role": "user", "content": "w1 " * 20}]} for row in pairs(4)])
    (finding,) = train(project.spec("sft", changes)).verify().findings("fail")
    assert (finding["rule"], finding["field"]) == ("mixture-shares-kept", "data.train.1")


def test_packed_rows_are_reported_by_their_share_of_the_epoch(project):
    changes = mixture(project, "sft", {}, {}, {"sft": {"packing": True, "max_tokens": 32}})
    report = train(project.spec("sft", changes)).verified().json["mixture"]
    assert [(entry["sequences"], entry["share"]) for entry in report] == [(None, 24 / 28), (None, 4 / 28)]
