import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from expspec.core.errors import RuleViolation
from expspec.sources import data
from expspec.sources.row_formats import Formats
from expspec.sources.rows import read_rows
from expspec.sources.selection import Selection
from expspec.spec.data import DataSource

ROWS = [
    {"prompt": 'Café; "3,5"?', "answer": "007"},
    {"prompt": "two\nlines\u2028", "answer": "no"},
    {"prompt": "12:00:00", "answer": "1e3"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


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
    "title.csv": "Answers, May\n\n" + table(),
    "titles.csv": "Export;\nBy: me, today;\n;\n" + table(";"),
    "close title.tsv": "Export\n" + table("\t"),
    "repeated header.csv": table().replace("007\n", "007\nprompt,answer\n"),
    "joined by cat.csv": "My export\n\n"
    + table().replace("007\n", '007\n\ufeffMy export\n\n\ufeff"prompt","answer"\n'),
    "empty columns.csv": table().replace("answer\n", " answer ,,\n").replace("007\n", "007,,\n"),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_as_people_save_them(tmp_path, name, encoding, line_end):
    assert read(tmp_path, name, FORMS[name].replace("\n", line_end).encode(encoding)) == ROWS


CODECS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
CODECS[".zst"] = lambda content: pyarrow.compress(content, "zstd", asbytes=True)
CODECS[".lz4"] = lambda content: pyarrow.compress(content, "lz4", asbytes=True)


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "tabs.tsv"])
def test_compressed_files_even_in_several_frames_or_misnamed(tmp_path, name, suffix):
    content, compress = FORMS[name].encode("utf-8-sig"), CODECS[suffix]
    assert read(tmp_path, name + suffix, compress(content[:40]) + compress(content[40:])) == ROWS
    assert read(tmp_path, name, compress(content)) == read(tmp_path, name + suffix, content) == ROWS


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("q,a\n\ntext,input\nb,c\n", [{"q": "text", "a": "input"}, {"q": "b", "a": "c"}]),
        ("My question,Its reply\n\nhello,world\n", [{"My question": "hello", "Its reply": "world"}]),
        ("Values,\nq,a\nb,c\n", [{"q": "b", "a": "c"}]),
        ("My export\nq,a\nb,c\n", [{"q": "b", "a": "c"}]),
        ("My export\n\ntext\nb\n", [{"text": "b"}]),
    ],
)
def test_only_a_plain_title_is_skipped(tmp_path, content, rows):
    assert read(tmp_path, "a.csv", content) == rows


def test_another_encoding_is_read_once_it_is_named(tmp_path):
    with pytest.raises(RuleViolation) as raised:
        read(tmp_path, "a.csv", "text\n“Café” 5 €\n".encode("cp1252"))
    assert "`encoding: cp1252`" in raised.value.findings[0].fix
    source = DataSource(path="a.csv", encoding="Windows-1252")
    assert (source.encoding, list(read_rows(tmp_path / "a.csv", "cp1252"))) == ("cp1252", [(2, {"text": "“Café” 5 €"})])
    with pytest.raises(RuleViolation, match="The text is not ascii"):
        list(read_rows(tmp_path / "a.csv", "ascii"))
    with pytest.raises(ValueError, match="must be a text encoding"):
        DataSource(path="a.csv", encoding="base64")


def test_a_text_file_reads_as_in_datasets(tmp_path):
    ours = read(tmp_path, "a.txt", "one \r\n\ntwo\u2028three\nlast")
    assert ours == list(datasets.Dataset.from_text(str(tmp_path / "a.txt"), cache_dir=str(tmp_path)))


def test_json_columns_are_decoded_at_any_depth(tmp_path):
    tools = [{"function": {"parameters": {"a": 1}}}, {"function": {"parameters": [None]}}]
    rows = [
        {"tools": tools, "messages": [{"a": 1}, {"b": "é"}], "note": '{"stays": "text"}'},
        {"tools": None, "messages": [], "note": None},
    ]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    with pyarrow.ipc.new_file(tmp_path / "a.arrow", dataset.data.schema) as file:
        file.write_table(dataset.data.table)
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    assert "Json" in str(dataset.features)
    for name in ("a.parquet", "a.parquet.gz", "a.arrow", "saved/data-00000-of-00001.arrow"):
        assert list(read_rows(tmp_path / name)) == list(enumerate(rows, 1))


def test_an_image_folder_names_its_images_by_file_name(tmp_path):
    assert read(tmp_path, "metadata.csv", "file_name,text\na.png,b\n")[0]["image"] == "a.png"
    assert "image" not in read(tmp_path, "metadata.csv", "file_name,text\na.py,b\n")[0]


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
        ("a.csv", "text\nHello,world\nBye,all\n", 2, "the header on line 1 has 1"),
        ("a.csv", "sentence\nHello,world\nBye,all\n", 2, "the header on line 1 has 1"),
        ("a.csv", "My export\n\na,b\n1,2\n1,2,3\n", 5, "the header on line 3 has 2"),
        ("a.csv.gz", gzip.compress(b"a\nb\ncaf\xe9\n", mtime=0), 3, "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], None, "gzip data is damaged or cut short"),
        ("a.jsonl.zst", pyarrow.compress(JSONL.encode(), "zstd", asbytes=True)[:-9], None, "zstd data is damaged"),
        ("a.arrow", "ARROW1 cut short", None, "Not valid Arrow"),
        ("a.csv", "```csv\na,b\n1,2\n```\n", 1, "a Markdown fence"),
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
    source = DataSource(path="a.jsonl", **options)
    return data.survey([Selection("data.train", source, (folder / "a.jsonl",), Formats())])


def test_a_survey_counts_columns_and_finds_each_kind_of_row(tmp_path):
    system = [{"role": "system", "content": "s"}]
    facts = survey(tmp_path, [{"q": "a", "x": None}, {"q": "b", "x": 1}, {"q": system}], columns={"prompt": "q"})
    assert (facts.rows, facts.columns, facts.first_system_message[1]) == (3, {"prompt": 3, "x": 1}, 3)
    assert {shape: line for shape, (_, line) in facts.shapes.items()} == {
        (("prompt",), False): 1,
        (("prompt",), True): 3,
    }


def test_sharegpt_rows_become_messages(tmp_path):
    facts = survey(tmp_path, [{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}])
    ((_, _, row),) = facts.read()
    assert row == {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}


@pytest.mark.parametrize("row", [{"prompt": 7}, {"prompt": []}, {"messages": "[{'role': 'user'}]"}, {"prompt": [{}]}])
def test_a_row_that_is_neither_text_nor_a_conversation(tmp_path, row):
    with pytest.raises(RuleViolation, match="list of messages"):
        survey(tmp_path, [row])


def test_a_renamed_column_must_exist(tmp_path):
    with pytest.raises(RuleViolation, match="`columns` names question, and this row has only q"):
        survey(tmp_path, [{"q": "a"}], columns={"prompt": "question"})
