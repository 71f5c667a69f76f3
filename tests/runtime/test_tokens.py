"""What tokenizing did to the rows is said before the first step."""

import pytest

from support.project import TEMPLATE, pairs
from support.runs import train

# A prompt is 5 tokens with its marks; an answer is 1, 2 or 3 words and the end of the turn.
LONG = [row | {"prompt": [{"role": "user", "content": "w1 " * 20}]} for row in pairs(3)]


def warnings(run):
    return [(finding["rule"], finding["message"]) for finding in run.verified().findings("warn")]


@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
def test_rows_that_fit_are_counted_and_give_no_warning(project, packing):
    project.rows("pairs.jsonl", pairs(9))
    run = train(project.spec("sft", {"train.steps": 1, "sft": {"max_tokens": 9, "packing": packing}}))
    counts = run.record.last("tokens")
    assert [counts[name] for name in ("kept", "truncated", "ended", "tokens", "supervised")] == [9, 0, 9, 72, 27]
    assert [rule for rule, _ in warnings(run) if rule in ("rows-fit", "end-of-turn-supervised")] == []


def test_rows_that_are_dropped_or_cut_warn_and_shorten_the_epoch(project):
    project.rows("pairs.jsonl", [*pairs(6), *LONG])
    run = train(project.spec("sft", {"train.steps": ..., "train.epochs": 1, "sft.max_tokens": 8}))
    assert warnings(run) == [
        ("rows-fit", "3 of 9 rows were dropped: no supervised token was left within 8 tokens."),
        ("rows-fit", "2 of 9 rows were truncated to 8 tokens."),
    ]
    assert len(run.record.steps) == 1


@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
def test_a_run_with_no_supervised_token_never_starts(project, packing):
    project.rows("pairs.jsonl", LONG)
    project.write("prep.py", "def keep(row):\n    return True\n")  # so that `validate` leaves the rows to the job
    unseen = {"data.train.filter": {"function": "prep.py:keep"}}
    run = train(project.spec("sft", {"sft": {"max_tokens": 8, "packing": packing}} | unseen))
    assert run.record.steps == []
    (finding,) = run.verify().findings("fail", "tokens-supervised")
    assert "each was truncated to 8 tokens before its answer began" in finding["message"]


def test_an_end_of_turn_token_outside_the_generation_marks_warns(project):
    project.write("chat.jinja", TEMPLATE.replace(" <|end|>{% endgeneration %}", "{% endgeneration %} <|end|>"))
    project.rows("pairs.jsonl", [{"messages": row["prompt"] + row["completion"]} for row in pairs(8)])
    run = train(project.spec("sft", {"train.steps": 1, "sft.loss_on": "assistant", "chat_template.path": "chat.jinja"}))
    assert [rule for rule, _ in warnings(run)] == ["end-of-turn-supervised"]


def test_a_prompt_that_leaves_no_room_for_its_completion_warns(project):
    config = project / "base" / "config.json"
    config.write_text(config.read_text().replace('"max_position_embeddings": 2048', '"max_position_embeddings": 30'))
    project.rows("prompts.jsonl", [{"prompt": row["prompt"]} for row in LONG])
    run = train(project.spec("grpo", {"train.steps": 1}))
    assert "The longest prompt has 23 tokens" in dict(warnings(run))["rows-fit"]
