"""Slices, functions, templates and limits give the rows that `datasets` gives."""

import io
import runpy

import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
from datasets import Dataset, ReadInstruction
from hypothesis import given
from hypothesis import strategies as st

from expspec.spec.slices import parse_split
from support.cli import expspec

ROWS = [{"question": f"w{n}", "solution": f"so #### {n}", "level": n % 3} for n in range(40)]
PREP = """
def short(row, below=2):
    return row["level"] < below

def to_prompt(row, index):
    return {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["solution"][8:], "index": index}

def in_place(row):
    row["depth"] = row.pop("level")
    return row

def twice(batch):
    return {"text": [question for question in batch["question"] for _ in range(2)]}

def formatted(row):
    return row["question"] + " w1"

def broken(row):
    return {"n": 1 / (row["level"] - 2)}

def forgets(row):
    row["n"] = 1

def opaque(row):
    return {"n": object()}

def wide(row):
    return row["image"].size[0] > 4

def grey(row):
    return {"image": row["image"].convert("L")}
"""
bounds = st.one_of(st.just(""), st.integers(-100, 100).map(str))


@given(bounds, bounds, st.sampled_from(["", "%"]), st.integers(1, 333))
def test_a_slice_has_the_rows_that_datasets_gives(start, stop, unit, count):
    split = f"train[{start and start + unit}:{stop and stop + unit}]"
    (theirs,) = ReadInstruction.from_spec(split).to_absolute({"train": count})
    assert list(parse_split(split)[0].rows(count)) == list(range(theirs.from_, theirs.to))


@pytest.mark.parametrize("split", ["train[:", "train[0.5:]", "train[:120%]", "train+"])
def test_a_malformed_slice_is_refused_at_its_field(project, split):
    result = expspec("validate", project.spec("sft", {"data.train.split": split}, pin=False), "--json")
    assert [finding["field"] for finding in result.findings("fail")] == ["data.train.split"]


def test_splits_add_up(project, shape):
    project.rows("set/train.jsonl", [{"text": f"a{n}"} for n in range(10)])
    project.rows("set/test.jsonl", [{"text": f"b{n}"} for n in range(4)])
    rows = shape([], {"path": "set", "split": "test[-1:] + train[:20%]"}).read()
    assert [row["text"] for row in rows] == ["b3", "a0", "a1"]


def test_the_whole_chain_equals_the_same_calls_on_a_dataset(project, shape):
    prep = runpy.run_path(str(project.write("prep.py", PREP)))
    source = {
        "split": "train[5:]",
        "filter": {"function": "prep.py:short", "args": {"below": 1}},
        "map": [
            {"function": "prep.py:to_prompt", "with_indices": True, "remove_columns": ["solution"]},
            {"function": "prep.py:in_place"},
        ],
        "shuffle": 42,
        "limit": 7,
    }
    dataset = Dataset.from_list(ROWS[5:]).filter(prep["short"], fn_kwargs={"below": 1})
    dataset = dataset.map(prep["to_prompt"], with_indices=True, remove_columns="solution").map(prep["in_place"])
    assert shape(ROWS, source, method="grpo").read() == dataset.shuffle(seed=42).select(range(7)).to_list()
    result = expspec("validate", project / "spec.yaml", "--json")
    assert result.code == 0
    assert {"rows-shaped", "enough-rows"} <= {finding["rule"] for finding in result.findings("deferred")}
    project.write("prep.py", PREP + "# edited\n")
    assert expspec("validate", project / "spec.yaml", "--json").findings("fail", "pin-holds")


def test_a_batched_function_may_add_rows_and_a_string_becomes_the_text(project, shape):
    project.write("prep.py", PREP)
    twice = shape(ROWS[:2], {"map": {"function": "prep.py:twice", "batched": True}})
    assert twice.read() == [{"text": "w0"}, {"text": "w0"}, {"text": "w1"}, {"text": "w1"}]
    rows = [{"question": "w2", "messages": [{"role": "user", "content": "w3"}]}]
    assert shape(rows, {"map": {"function": "prep.py:formatted"}}).read() == [{"question": "w2", "text": "w2 w1"}]


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        ("broken", 3, "(prep.py, line 19) raised ZeroDivisionError"),
        ("forgets", 1, "returned None"),
        ("opaque", 1, "which a dataset cannot hold"),
    ],
)
def test_an_error_names_the_function_and_the_row(project, shape, name, line, words):
    project.write("prep.py", PREP)
    (failure,) = shape(ROWS, {"map": {"function": f"prep.py:{name}"}}).failures
    assert (failure.rule, failure.field, failure.line) == ("rows-shaped", "data.train.map", line)
    assert failure.file.endswith("rows.jsonl") and f"`{name}`" in failure.message and words in failure.message


def test_functions_get_embedded_images_decoded(project, shape):
    def png(width):
        PIL.Image.new("RGB", (width, 3)).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    project.write("prep.py", PREP)
    table = pyarrow.Table.from_pylist([{"prompt": "w1", "image": png(width)} for width in (2, 8)])
    pyarrow.parquet.write_table(table, project / "images.parquet")
    source = {"path": "images.parquet", "filter": {"function": "prep.py:wide"}, "map": {"function": "prep.py:grey"}}
    (row,) = shape([], source, method="grpo").read()
    image = PIL.Image.open(io.BytesIO(row["image"]["bytes"]))
    assert (image.size, image.mode) == ((8, 3), "L")


def test_an_image_that_only_the_shaped_rows_name_needs_a_pin(project, shape):
    project.write("set/0.png", b"x")
    project.rows("set/train.jsonl", [{"id": 0, "prompt": "w1"}])
    template = {"template": {"image": "{{ id }}.png"}}
    assert shape([], {"path": "set", **template}, method="grpo").failures == []
    (failure,) = shape([], {"path": "set/train.jsonl", **template}, method="grpo").failures
    assert "the pin does not cover" in failure.message


def test_a_template_keeps_data_as_data_and_text_as_text(shape):
    rows = [{"q": "{{ 7 * 7 }}", "nums": [1, 2], "n": 3, "my note": "é"}, {"q": "b", "nums": [], "n": 4, "hint": "h"}]
    template = {
        "prompt": [{"role": "user", "content": "{{ q }} {{ hint }}{{ row['my note'] }}\n"}],
        "completion": [{"role": "assistant", "content": "{{ n }}"}],
        "numbers": "{{ nums }}",
        "target": "{{ n + 1 }}",
    }
    first, second = shape(rows, {"template": template}).read()
    assert [row["prompt"][0]["content"] for row in (first, second)] == ["{{ 7 * 7 }} é\n", "b h\n"]
    assert (first["completion"][0]["content"], first["numbers"], first["target"]) == ("3", [1, 2], 4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{{ qestion }}", "Did you mean `question`?"),
        ("a {{ question", "does not parse"),
        ("{{ question.__class__.__mro__ }}", "unsafe"),
        ("{{ [1, 2] | random }}", "does not parse"),
    ],
)
def test_validate_refuses_a_template_that_fails(project, text, words):
    project.rows("rows.jsonl", ROWS)
    result = project.validate("sft", {"data.train": {"path": "rows.jsonl", "template": {"text": text}}})
    (failure,) = result.findings("fail")
    assert failure["field"] == "data.train.template.text" and words in failure["message"] + failure["fix"]


@pytest.mark.parametrize("offline", [False, True])
def test_steps_are_counted_from_the_shaped_rows(project, offline):
    changes = {"data.train.split": "train[:75%]", "data.train.limit": 16, "train.steps": ..., "train.epochs": 1}
    spec = project.spec("sft", changes)
    if offline:
        (project / "pairs.jsonl").unlink()
    result = expspec("validate", spec, "--json", "--offline")
    assert [finding["observed"] for finding in result.findings("pass", "enough-rows")] == [16]
