import codecs
import csv
import io
import json
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from expspec.core.errors import RuleViolation
from expspec.sources import data, splits
from expspec.sources.rows import read_rows
from expspec.spec.data import DataSource

ROWS = [
    {"prompt": 'Café; "3,5"?', "answer": "007"},
    {"prompt": "two\nlines\u2028", "answer": "no"},
    {"prompt": "12:00:00", "answer": "1e3"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SOURCE = DataSource(path="rows")


def table(delimiter=",", **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([ROWS[0].keys(), *(row.values() for row in ROWS)])
    return text.getvalue()


def read(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [row for _, row in read_rows(folder / name)]


FORMS = {
    "lines.jsonl": JSONL,
    "blank lines.jsonl": "\n" + JSONL.replace("}\n", "} \n \n"),
    "no last line end.NDJSON": JSONL.rstrip("\n"),
    "joined by cat.jsonl": JSONL.replace("\n{", "\n\ufeff{"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "wrapped on one line.json": json.dumps({"data": ROWS}),
    "from jq.jsonl": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "bars.csv": table("|"),
    "quoted.csv": table(";", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table("\t"),
    "excel.csv": "sep=;\n;\n" + table(";") + ";\n\n",
    "empty columns.csv": table().replace("answer\n", " answer ,,\n").replace("007\n", "007,,\n"),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_as_people_save_them(tmp_path, name, encoding, line_end):
    assert read(tmp_path, name, FORMS[name].replace("\n", line_end).encode(encoding)) == ROWS


def test_parquet(tmp_path):
    rows = [{"messages": [{"role": "user", "content": str(index)}]} for index in range(600)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=100)
    assert list(read_rows(tmp_path / "a.parquet")) == list(enumerate(rows, 1))


@pytest.mark.parametrize(
    ("name", "content", "line", "said"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "cut', 5, "Not valid JSON"),
        ("a.jsonl", JSONL + "{'prompt': 1}\n", 4, "quotes other than"),
        ("a.jsonl", "// note\n" + JSONL, 1, "a comment"),
        ("a.jsonl", JSONL.replace("\n", ",\n"), 1, "a comma after the last item"),
        ("a.jsonl", JSONL + "7\n", 4, "not a JSON object"),
        ("a.jsonl", JSONL + "[" * 100_000, 4, "nested too deeply"),
        ("a.jsonl", b'{"a": 1}\n{"a": "caf\xe9"}\n', 2, "not UTF-8"),
        ("a.jsonl", codecs.BOM_UTF16_LE + b"{\0}", 1, "not UTF-8 or UTF-16"),
        ("a.json", '[\n{"a": 1},\n]', 3 if sys.version_info < (3, 13) else 2, "JSON: .*comma"),
        ("a.json", '[{"a": 1}, 2]', None, "Item 2 is not a JSON object"),
        ("a.csv", "a,b\n1,2\n1,2,3\n", 3, "3 cells, and the header on line 1 has 2"),
        ("a.csv", "a,b\n1\n", 2, "1 cell, and"),
        ("a.csv", "My export\na,b\n1,2\n", 2, "the header on line 1 has 1"),
        ("a.csv", "My export,\na,b\n1,2\n", 2, "the header on line 1 has 1"),
        ("a.csv", "a,a\n1,2\n", 1, "repeats a"),
        ("a.csv", 'a,b\n"open,2\n', 2, "Not valid CSV"),
        ("a.parquet", "PAR1 cut short", None, "Not valid Parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", 1, "Git LFS pointer"),
        ("a.xlsx", "PK", None, "does not end in .jsonl"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_a_bad_file_is_refused_at_its_line(tmp_path, name, content, line, said):
    with pytest.raises(RuleViolation, match=said) as raised:
        read(tmp_path, name, content)
    assert (raised.value.findings[0].line, Path(raised.value.findings[0].file).name) == (line, name)


def survey(folder, rows, **options):
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return data.survey([folder / "a.jsonl"], DataSource(path="a.jsonl", **options))


def test_a_survey_counts_columns_and_finds_each_kind_of_row(tmp_path):
    system = [{"role": "system", "content": "s"}]
    facts = survey(tmp_path, [{"q": "a", "x": None}, {"q": "b", "x": 1}, {"q": system}], columns={"prompt": "q"})
    assert (facts.rows, facts.columns, facts.first_system_message[1]) == (3, {"prompt": 3, "x": 1}, 3)
    assert {shape: line for shape, (_, line) in facts.shapes.items()} == {
        (("prompt",), False): 1,
        (("prompt",), True): 3,
    }


def test_sharegpt_rows_become_messages(tmp_path):
    survey(tmp_path, [{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}])
    ((_, _, row),) = data.rows_of([tmp_path / "a.jsonl"], {})
    assert row == {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}


@pytest.mark.parametrize("row", [{"prompt": 7}, {"prompt": []}, {"messages": "[{'role': 'user'}]"}, {"prompt": [{}]}])
def test_a_row_that_is_neither_text_nor_a_conversation(tmp_path, row):
    with pytest.raises(RuleViolation, match="list of messages"):
        survey(tmp_path, [row])


def test_a_renamed_column_must_exist(tmp_path):
    with pytest.raises(RuleViolation, match="`columns` names question, and this row has only q"):
        survey(tmp_path, [{"q": "a"}], columns={"prompt": "question"})


NAMES = ["data/train-0.parquet", "data/train-1.parquet", "data/dev.csv", "test/a.json", "restrain.csv", "README.md"]


@pytest.mark.parametrize(
    ("names", "options", "held_out", "chosen"),
    [
        (NAMES, {}, False, NAMES[:2]),
        (NAMES, {}, True, ["data/dev.csv"]),
        (NAMES, {"split": "test"}, True, ["test/a.json"]),
        (["a.csv", "b.csv", "dataset_info.json"], {}, False, ["a.csv", "b.csv"]),
        (["en/train.csv", "de/train.csv"], {"subset": "de"}, False, ["de/train.csv"]),
        (["train_sft-0.csv", "test_sft-0.csv"], {"split": "test_sft"}, False, ["test_sft-0.csv"]),
    ],
)
def test_splits_by_the_words_in_paths(names, options, held_out, chosen):
    assert splits.choose(names, DataSource(path="set", **options), held_out) == chosen


def test_training_files_never_stand_in_for_held_out_ones():
    with pytest.raises(RuleViolation, match="no validation or test files"):
        splits.choose(["train.csv"], SOURCE, True)


@pytest.mark.parametrize(
    ("front", "chosen"),
    [
        ("configs: [{config_name: a, data_files: './**/x[01].csv'}]", ["x0.csv", "a/x1.csv"]),
        ("configs: [{config_name: a, data_dir: a, data_files: ['*.csv']}]", ["a/x1.csv"]),
        (
            "configs: [{config_name: a, default: false, data_files: x0.csv},"
            " {config_name: b, default: true, data_files: train.csv}]",
            ["train.csv"],
        ),
        ("license: [broken", ["train.csv"]),
    ],
)
def test_splits_by_a_card(tmp_path, front, chosen):
    (tmp_path / "README.md").write_text(f"---\r\n{front}\r\n---\r\n")
    assert splits.choose(["x0.csv", "a/x1.csv", "train.csv"], SOURCE, False, tmp_path / "README.md") == chosen
