"""What validation says of held-out data."""

import pytest

from support.cli import expspec
from support.heldout import SCORERS, held_out_rows


def chat(*turns, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return {"messages": ([{"role": "system", "content": system}] if system else []) + messages}


def validate(project, training, held, changes=None):
    project.rows("a.jsonl", training * 8)
    project.rows("b.jsonl", held)
    data = {"data": {"train": {"path": "a.jsonl"}, "eval": {"path": "b.jsonl"}}}
    return project.validate("sft", data | (changes or {}))


@pytest.mark.parametrize(
    ("training", "held", "leaks"),
    [
        ([chat("What is 2+2?", "4")], chat(" WHAT  is\n２+2? ", "four"), True),
        ([chat("What is 2+2?", "4")], chat("What is 2+3?", "4"), False),
        ([chat("q", "a")], {"prompt": "Q", "completion": "a", "id": 7}, True),
        ([chat("q", "a")], chat([{"type": "text", "text": "q"}], "a"), True),
        ([chat("q", "a", "more", "b")], chat("q", "a"), True),
        ([chat("hi", "hello", "q1", "a")], chat("hi", "hello", "q2", "a"), False),
        ([chat("q", "a", system="Be brief.")], chat("q", "a"), True),
        ([chat("go", "a", system="Task 1")], chat("go", "a", system="Task 2"), False),
        ([chat("Write a poem", text) for text in "abc"], chat("Write a poem", "C"), True),
        ([{"text": "Some text."}], {"text": "some  text."}, True),
        ([{"text": "Some text."}], {"text": "Other text."}, False),
    ],
)
def test_overlap_is_found_by_normalised_content(project, training, held, leaks):
    result = validate(project, training, [held])
    (finding,) = result.findings(rule="held-out-disjoint")
    assert finding["status"] == ("fail" if leaks else "pass")
    assert not leaks or (finding["file"].endswith("b.jsonl") and "a.jsonl:" in finding["message"])


def test_a_question_with_several_other_answers_in_training_only_warns(project):
    training = [chat("Write a poem", "one"), chat("Write a poem", "two")]
    (finding,) = validate(project, training, [chat("Write a poem", "three")]).findings(rule="held-out-disjoint")
    assert finding["status"] == "warn" and "same question with other answers" in finding["message"]


@pytest.mark.parametrize(("content", "status"), [(b"first", "fail"), (b"second", "pass")])
def test_one_question_about_other_images_is_no_overlap_and_a_renamed_image_is(project, content, status):
    project.write("one.png", b"first")
    project.write("two.png", content)
    rows = [[chat("What changed?", "a") | {"images": [name]}] for name in ("one.png", "two.png")]
    assert [f["status"] for f in validate(project, *rows).findings(rule="held-out-disjoint")] == [status]


def test_no_group_may_be_on_both_sides_beyond_what_the_spec_allows(project):
    training = [chat("q", "a") | {"video": 7}]
    held = [chat("x", "a") | {"video": "8"}, chat("y", "a") | {"video": "7"}, chat("z", "a") | {"video": 7.0}]
    (finding,) = validate(project, training, held, {"eval.group": "video"}).findings("fail")
    assert (finding["field"], finding["line"], finding["observed"]) == ("eval.group", 2, 2)
    allowed = validate(project, training, held, {"eval": {"group": "video", "allow_overlap": 2}})
    assert (allowed.code, allowed.rules("warn")) == (0, {"held-out-disjoint"})
    assert validate(project, training, held[:1], {"eval.group": "video"}).code == 0
    assert "has no column `video`" in validate(project, [chat("q", "a")], held, {"eval.group": "video"}).out


def test_overlap_waits_for_the_job_where_the_data_is_not_here(project):
    spec = project.spec("sft", {"data.eval": {"repo": "org/set", "revision": "a" * 40}}, pin=False)
    assert "held-out-disjoint" in expspec("validate", spec, "--offline", "--json").rules("deferred")


@pytest.mark.parametrize(
    ("method", "changes", "rows", "words"),
    [
        ("sft", {"eval.category": "kinds"}, None, "Did you mean `kind`?"),
        ("sft", {"eval.id": "video"}, None, "the `video` of line 1"),
        ("sft", {"eval.temperature": 1}, None, "has no effect with the scorer `loss`"),
        ("sft", {"eval.scorer.builtin": "reward"}, None, "needs `grpo.rewards`"),
        ("grpo", {"eval.scorer.builtin": "loss"}, None, "needs SFT"),
        ("grpo", {"eval.scorer.builtin": "environment"}, None, "needs `grpo.environment`"),
        ("grpo", {"eval.scorer": {"builtin": "contains", "args": {"a": 1}}}, None, "takes no `args`"),
        ("grpo", {"eval.scorer.builtin": "exact_match"}, [{"prompt": "x"}], "needs a `completion`"),
        ("grpo", {"eval.scorer.function": "scorers.py:noisy"}, [{"prompt": "x"}], "`noisy` needs name"),
        ("grpo", {"eval.scorer.function": "scorers.py:strict"}, None, "takes no `**kwargs`"),
        ("grpo", {"eval": {}}, [{"text": "x"}], "needs a `prompt` or `messages`"),
        ("sft", {"eval": {}}, [{"text": "x"}], "same format as the training rows"),
        ("sft", {"expect.min_gain": 0}, [{"text": "x"}], "same format as the training rows"),
        ("sft", {"data.eval": ..., "expect.min_score": 1}, None, "nothing is held out"),
        ("sft", {"data.eval": ..., "eval.scorer.builtin": "loss"}, None, "has no rows to score"),
        ("sft", {"data.eval": ..., "eval.every": 2}, None, "has no effect with the scorer `outside`"),
        ("sft", {"expect": {"min_score": 2, "max_score": 1}}, None, "is above `max_score`"),
    ],
)
def test_an_evaluation_that_could_not_be_made_is_refused(project, method, changes, rows, words):
    project.write("scorers.py", SCORERS + "\n\ndef strict(completions):\n    return []\n")
    project.rows("held.jsonl", rows or held_out_rows(4))
    base = {"data.eval": {"path": "held.jsonl"}} if changes.get("data.eval") is not ... else {}
    changes = base | {field: value for field, value in changes.items() if value is not ...}
    (finding,) = project.validate(method, changes).findings("fail")
    assert finding["rule"] == "held-out-scorable"
    assert words in f"{finding['message']} {finding['fix']}"
