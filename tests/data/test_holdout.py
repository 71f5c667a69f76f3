"""`data.holdout` splits the training rows in the same way for every seed, and leaks no question."""

import pytest

from support.project import pairs


def questions(rows):
    return {row["prompt"][0]["content"] for row in rows}


def test_the_split_is_exact_and_depends_on_neither_seed_nor_order(shape):
    inputs = shape(pairs(64), changes={"data.holdout": 0.25})
    held, rest = questions(inputs.read("data.eval")), questions(inputs.read())
    assert (len(held), len(rest), held & rest) == (16, 48, set())
    assert questions(shape(pairs(64)[::-1], changes={"data.holdout": 16, "seed": 7}).read("data.eval")) == held


def test_a_question_or_a_group_stays_on_one_side(project, shape):
    inputs = shape(pairs(20) * 3, changes={"data.holdout": 0.2})
    assert len(inputs.read("data.eval")) == 12
    assert not questions(inputs.read("data.eval")) & questions(inputs.read())
    rows = [row | {"app": f"app{n % 6}"} for n, row in enumerate(pairs(60))]
    inputs = shape(rows, changes={"data.holdout": 0.05, "eval.group": "app"})
    assert [len({row["app"] for row in inputs.read(field)}) for field in ("data.eval", "data.train")] == [1, 5]


def test_one_question_with_many_answers_is_still_split(shape):
    rows = [{"prompt": "w1", "completion": f" w{n}"} for n in range(40)]
    assert len(shape(rows, changes={"data.holdout": 4}).read("data.eval")) == 4


def test_a_mixture_gives_rows_from_each_dataset(project, shape):
    project.rows("more.jsonl", pairs(200)[100:])
    sources = [{"path": "rows.jsonl"}, {"path": "more.jsonl"}]
    inputs = shape(pairs(100), changes={"data.train": sources, "data.holdout": 50})
    left = [inputs.data[f"data.train.{index}"].rows for index in (0, 1)]
    assert (sum(left), inputs.data["data.eval"].rows) == (150, 50) and all(60 < rows < 90 for rows in left)


@pytest.mark.parametrize("changes", [{"data.holdout": 32}, {"data.holdout": 2, "data.eval.path": "pairs.jsonl"}])
def test_a_holdout_that_cannot_apply_is_refused(project, changes):
    assert len(project.validate("sft", changes).findings("fail", "holdout-splits")) == 1
