"""Training on shaped rows, and the cache that runs share."""

import shutil

import pytest

from expspec.core import cache
from expspec.sources import data
from support.cli import expspec
from support.fields import assert_every_field_is_noticed, fields_below
from support.project import pairs
from support.runs import killed_at, same_weights, train

PREP = """
import os

def to_pair(row):
    print("x", file=open(os.environ["CALLS"], "a"))
    word = os.environ.get("WORD", "w1")
    return {"prompt": [{"role": "user", "content": row["q"]}], "completion": [{"role": "assistant", "content": word}]}

def fits(row, tokenizer):
    return len(tokenizer(row["q"])["input_ids"]) == 1

def any_row(row):
    return True

def reads(row):
    return {"text": open(os.environ["EXTRA"]).read()}
"""
NOTE_LABELS = """
import json
from expspec.runtime.setup.tokens import SftTokens
check = SftTokens.check
def noting(self, rows, dataset, *rest):
    (self.job.run_dir.parent / "labels.json").write_text(json.dumps(dataset[0]["labels"]))
    check(self, rows, dataset, *rest)
SftTokens.check = noting
"""


@pytest.fixture
def own_cache(project, monkeypatch):
    monkeypatch.setenv("EXPSPEC_CACHE", str(project / ".cache"))
    monkeypatch.setenv("CALLS", str(project / ".calls"))
    project.write("prep.py", PREP)
    project.rows("rows.jsonl", [{"q": f"w{n}"} for n in range(40)])
    return project / ".cache"


SHAPED = {"data.train": {"path": "rows.jsonl", "map": {"function": "prep.py:to_pair"}}}


def arrow_files(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*.arrow")}


def test_rows_are_prepared_once_for_all_ranks_and_runs(project, own_cache):
    changes = SHAPED | {"data.train.filter.function": "prep.py:any_row", "data.holdout": 8}
    changes |= {"target.devices_per_node": 2}
    first = train(project.spec("sft", changes, name="a.yaml"))
    first.verified()
    assert fields_below("data.train.filter", "data.train.map", "data.holdout") <= assert_every_field_is_noticed(first)
    files = arrow_files(own_cache)
    second = train(project.spec("sft", changes | {"seed": 3, "train.learning_rate": 1e-3}, name="b.yaml"))
    second.verified()
    assert len((project / ".calls").read_text().split()) == 40
    assert arrow_files(own_cache) == files and len(files) > 1
    recorded = first.record.last("inputs")
    assert recorded["rows"] == {"data.train": 32, "data.eval": 8}
    assert recorded["row_hashes"] == second.record.last("inputs")["row_hashes"]
    assert len(set(recorded["row_hashes"].values())) == 2


def test_shaped_rows_train_like_the_same_rows_in_a_file_and_survive_a_damaged_cache(project, own_cache):
    shaped = train(project.spec("sft", SHAPED, name="a.yaml"))
    answer = [{"role": "assistant", "content": "w1"}]
    project.rows(
        "same.jsonl", [{"prompt": [{"role": "user", "content": f"w{n}"}], "completion": answer} for n in range(40)]
    )
    plain = train(project.spec("sft", {"data.train.path": "same.jsonl"}, name="b.yaml"))
    for file in (*own_cache.rglob("rows.arrow"), *own_cache.rglob("rows.jsonl")):
        file.write_bytes(file.read_bytes().replace(b"w1", b"w2"))
    again = train(shaped.spec, project / "again")
    assert same_weights(shaped.folder / "model", plain.folder / "model")
    assert same_weights(shaped.folder / "model", again.folder / "model")


def test_a_resume_or_a_node_that_gets_other_rows_is_refused(project, own_cache, monkeypatch, capsys):
    spec = project.spec("sft", SHAPED | {"train.save_every": 2})
    run = train(spec, before=killed_at(3))
    shutil.rmtree(own_cache)
    monkeypatch.setenv("WORD", "w2")
    assert train(spec, run.folder, resume=True).codes == [1]
    assert "gives other rows than when the run started" in capsys.readouterr().err
    elsewhere = train(spec, project / "other", env={"EXPSPEC_CACHE": project / ".node", "WORD": "w3"})
    assert "other rows on this node" in elsewhere.verify().findings("fail", "rows-shaped")[0]["message"]


def test_rows_that_depend_on_an_unpinned_file_warn_and_are_not_reused(project, own_cache, shape, monkeypatch):
    monkeypatch.setenv("EXTRA", str(project / "extra.txt"))
    for text in ("w1", "w2"):
        project.write("extra.txt", text)
        inputs = shape([{"q": 1}], {"map": {"function": "prep.py:reads"}})
        assert inputs.read()[0]["text"] == text
        assert [f.rule for f in inputs.findings if f.status == "warn"] == ["code-reads-pinned-files"]


@pytest.mark.slow
def test_a_function_can_ask_for_the_tokenizer(own_cache, shape):
    rows = [{"q": "w1"}, {"q": "w1 w2"}]
    assert shape(rows, {"filter": {"function": "prep.py:fits"}}).read() == rows[:1]


@pytest.mark.parametrize(
    ("loss_on", "labels"),
    [
        ("assistant", [None, None, None, None, None, None, None, None, None, None, None, 13, 1]),
        ("all", [3, 9, 1, 4, None, None, None, 3, 12, 1, 4, 13, 1]),
    ],
)
def test_a_turn_of_weight_zero_is_not_trained_on(project, loss_on, labels):
    turns = [("user", "w1", None), ("assistant", "w2 w3", 0), ("user", "w4", None), ("assistant", "w5", 1)]
    project.rows("rows.jsonl", [{"messages": [{"role": r, "content": c, "weight": w} for r, c, w in turns]}] * 16)
    run = train(project.spec("sft", {"data.train.path": "rows.jsonl", "sft.loss_on": loss_on}), before=NOTE_LABELS)
    run.verified()
    assert (project / "labels.json").read_text() == str(labels).replace("None", "-100")


def test_statistics_of_large_files_are_remembered_until_they_change(project, own_cache, monkeypatch):
    monkeypatch.setattr(cache, "REMEMBERED_FROM_BYTES", 0)
    monkeypatch.setattr(cache, "SETTLED_AFTER_NS", -1)
    passes, surveyed = [], data._surveyed
    monkeypatch.setattr(data, "_surveyed", lambda parts: passes.append(1) or surveyed(parts))
    spec = project.spec("sft")
    first, second = (expspec("validate", spec, "--json").findings("pass") for _ in range(2))
    assert (first, len(passes)) == (second, 1)
    project.rows("pairs.jsonl", pairs(33))
    assert project.validate("sft").findings("pass", "enough-rows")[0]["observed"] == 33


def test_a_cache_that_cannot_be_written_is_replaced_by_a_temporary_one(project, monkeypatch, tmp_path):
    monkeypatch.setenv("EXPSPEC_CACHE", str(project / "pairs.jsonl"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert cache.data_cache().parent == tmp_path
