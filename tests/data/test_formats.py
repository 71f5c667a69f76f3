"""Alpaca, ShareGPT and OpenAI's rows, and columns that would be lost."""

import json

import pytest

from support.project import pairs, prompts

ALPACA = [{"instruction": f"w{n}", "input": "w5" * (n % 2), "output": "w6"} for n in range(32)]
SHAREGPT = {
    "system": "w9",
    "tools": json.dumps([{"name": "add", "parameters": {}}]),
    "conversations": [
        {"from": "human", "value": "w1", "weight": 0},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
        {"from": "observation", "value": "2"},
        {"from": "gpt", "value": "w2"},
    ],
}


def test_alpaca(shape):
    (row,) = shape([ALPACA[1] | {"system": "w7", "history": [["w8", "w9"]]}]).read()
    turns = [(message["role"], message["content"]) for message in row["prompt"] + row["completion"]]
    assert turns == [("system", "w7"), ("user", "w8"), ("assistant", "w9"), ("user", "w1\nw5"), ("assistant", "w6")]
    assert shape([ALPACA[0] | {"text": "w1"}]).read() == [ALPACA[0] | {"text": "w1"}]


def test_sharegpt_with_tool_turns_and_a_system_column(shape):
    (row,) = shape([SHAREGPT]).read()
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    assert row["tools"] == [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    assert row["messages"] == [
        {"role": "system", "content": "w9"},
        {"role": "user", "content": "w1"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "w2"},
    ]


def test_a_pinned_prompt_replaces_the_system_column_with_a_warning(project):
    project.rows("rows.jsonl", [{"system": "w9", "conversations": SHAREGPT["conversations"][::3]}] * 8)
    project.write("system.txt", "w50")
    result = project.validate("sft", {"data.train.path": "rows.jsonl", "prompt.path": "system.txt"})
    assert (result.code, [f["observed"] for f in result.findings("warn", "text-columns-used")]) == (0, ["system"])


def test_a_malformed_tool_call_names_its_row(project):
    project.rows("rows.jsonl", [SHAREGPT, {"conversations": [{"from": "function_call", "value": "add(1)"}]}])
    (failure,) = project.validate("sft", {"data.train.path": "rows.jsonl"}).findings("fail")
    assert (failure["rule"], failure["line"]) == ("data-readable", 2)


RENAMED = {"columns": {"prompt": "instruction", "completion": "output"}}
NOTED = [row | {"notes": f"a longer remark on row {n}"} for n, row in enumerate(pairs(32))]
LABELLED = [row | {"id": f"r{n}", "licence": "the same few words in each"} for n, row in enumerate(pairs(32))]


@pytest.mark.parametrize(
    ("method", "rows", "source", "unused"),
    [
        ("sft", ALPACA, RENAMED, ["input"]),
        ("sft", ALPACA, RENAMED | {"unused_columns": ["input"]}, []),
        ("sft", ALPACA, {}, []),
        ("sft", ALPACA, {"template": {"text": "{{ instruction }} {{ input | upper }} {{ output }}"}}, []),
        ("sft", NOTED, {}, ["notes"]),
        ("sft", LABELLED, {}, []),
        ("grpo", NOTED, {}, []),
        ("grpo", [row | {"context": "w55 w54"} for row in prompts(32)], {}, ["context"]),
    ],
)
def test_a_text_column_that_is_left_out_gets_a_warning(project, method, rows, source, unused):
    project.rows("rows.jsonl", rows)
    result = project.validate(method, {"data.train": {"path": "rows.jsonl", **source}})
    assert result.code == 0
    assert [finding["observed"] for finding in result.findings("warn", "text-columns-used")] == unused
