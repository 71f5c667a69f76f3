"""`expspec pin` in every layout in which people write a spec."""

import codecs
import hashlib
import re

import pytest
import yaml

from expspec.core.errors import ExpspecError
from expspec.sources import pinning
from expspec.sources.inputs import resolve
from expspec.spec.loader import load
from support.cli import expspec
from support.project import pairs

HEAD = """# Ünïcode 🎉 before anything
expspec: 1
name: t   # the name
method: sft
train: {learning_rate: 1e-3, steps: 2}
target: {device: cpu}
"""
MODEL = "model: {path: base}\n"
LAYOUTS = {
    "block": "model:\n    path: base  # one\n\n# two\ndata:\n  train:\n    path: pairs.jsonl\n    # three\n",
    "no last line end": MODEL + "data:\n  train:\n    path: pairs.jsonl",
    "flow": "model: {path: base}  # one\ndata: {train: {path: 'pairs.jsonl', }}\n",
    "flow over lines": MODEL + "data:\n  train: {\n    path: pairs.jsonl,  # one\n    columns: {}  # two\n  }\n",
    "wide characters": MODEL + "data: {train: {columns: {🎉é: prompt}, path: pairs.jsonl}}\n",
    "list": MODEL + "data:\n  train:\n  - path: pairs.jsonl # one\n  -   path: more.jsonl\n  - {path: more.jsonl}\n",
    "list of one": MODEL + "data:\n  train:\n    - path: pairs.jsonl\n",
    "empty values": "model: {path: base, sha256: }\n"
    "data:\n  train:\n    sha256:  # one\n    rows: ~\n    path: more.jsonl\n",
    "placeholders": "model:\n  path: base\n  sha256: # one\n    TODO\ndata: {train: {sha256: '…', path: more.jsonl}}\n",
    "folded": "model:\n  path: >-\n    base\ndata:\n  train:\n    path:\n      pairs.jsonl # one\n",
    "alias": MODEL + "data:\n  train: &rows\n    path: pairs.jsonl\n  eval: *rows # one\n",
    "alias of a path": "x-p: &p pairs.jsonl\n" + MODEL + "data:\n  train:\n    path: *p # one\n  eval: {path: *p}\n",
    "merge": MODEL + "data:\n  train: &t\n    path: pairs.jsonl\n  eval:\n    <<: *t\n    path: more.jsonl\n",
    "merge alone": "x-t: &t {path: pairs.jsonl}\n" + MODEL + "data:\n  train:\n    <<: *t\n    columns: {}\n",
    "markers": MODEL + "data:\n  train:\n    path: pairs.jsonl\n...\n",
    "prompt": MODEL + "prompt:\n  path: system.txt\ndata: {train: {path: pairs.jsonl}}\n",
}


@pytest.fixture(autouse=True)
def _files(project):
    project.rows("more.jsonl", pairs(5))
    project.write("system.txt", "w1 w2\n")


def holds(spec):
    return {finding.status for finding in resolve(load(spec)).findings} == {"pass"}


def comments(text):
    return re.findall("#.*", text)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_pinned_once_and_can_be_updated(project, layout):
    spec = project.write("spec.yaml", HEAD + LAYOUTS[layout])
    result = expspec("pin", spec)
    assert result.code == 0, result.text
    pinned = spec.read_text()
    assert holds(spec), pinned
    assert yaml.safe_load(pinned)["model"]["sha256"] == load(spec).spec.model.sha256
    assert "Every pin is already set." in expspec("pin", spec).out

    project.rows("pairs.jsonl", pairs(7))
    project.rows("more.jsonl", pairs(9))
    assert (expspec("pin", spec).code, spec.read_text()) == (1, pinned)
    assert expspec("pin", spec, "--update").code == 0
    assert holds(spec)
    assert comments(spec.read_text()) == comments(HEAD + LAYOUTS[layout])
    assert spec.read_text().count("\n") == pinned.count("\n")


def test_the_text_that_is_written(project):
    spec = project.write("spec.yaml", HEAD + MODEL + "data:\n  train:\n    path: more.jsonl  # mine\n    columns: {}\n")
    expspec("pin", spec)
    sha256 = hashlib.sha256((project / "more.jsonl").read_bytes()).hexdigest()
    assert spec.read_text().endswith(f'more.jsonl  # mine\n    sha256: "{sha256}"\n    rows: 5\n    columns: {{}}\n')


@pytest.mark.parametrize(
    ("mark", "encoding", "line_end"),
    [
        (b"", "utf-8", "\r\n"),
        (b"", "utf-8", "\r"),
        (codecs.BOM_UTF8, "utf-8", "\n"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "\n"),
        (codecs.BOM_UTF32_BE, "utf-32-be", "\n"),
        (b"", "utf-16-le", "\n"),
    ],
)
def test_encoding_and_line_ends_are_kept(project, mark, encoding, line_end):
    def saved(text):
        return mark + text.replace("\n", line_end).encode(encoding)

    clean = project.write("clean.yaml", HEAD + LAYOUTS["block"])
    spec = project.write("spec.yaml", saved(clean.read_text()))
    assert (expspec("pin", clean).code, expspec("pin", spec).code) == (0, 0)
    assert spec.read_bytes() == saved(clean.read_text())


def test_a_pin_goes_into_the_file_that_names_the_source(project):
    parent = project.write("common/parent.yaml", HEAD + "model: {path: ../base}\ndata: {train: {path: gone.jsonl}}\n")
    child = project.write("child.yaml", "extends: common/parent.yaml\ndata:\n  train:\n    path: more.jsonl\n")
    assert expspec("pin", child).code == 0
    assert holds(child)
    assert (parent.read_text().count("sha256"), child.read_text().count("sha256")) == (1, 1)


def test_a_child_that_picks_another_split_gets_its_own_count(project):
    project.rows("set/train.jsonl", pairs(8))
    project.rows("set/test.jsonl", pairs(3))
    parent = project.spec("sft", {"data.train.path": "set"}, name="parent.yaml")
    before = parent.read_text()
    child = project.write("child.yaml", "extends: parent.yaml\ndata: {train: {split: test}}\n")
    assert expspec("pin", child).code == 0
    assert (load(child).spec.data.train[0].rows, parent.read_text()) == (3, before)


def test_a_count_that_came_through_a_merge_key_is_written_out_when_it_parts(project):
    spec = project.write("spec.yaml", HEAD + MODEL + "data:\n  train: &t {path: pairs.jsonl}\n")
    expspec("pin", spec)
    project.rows("more.jsonl", pairs(32)[::-1])
    spec.write_text(spec.read_text() + "  eval: {<<: *t, path: more.jsonl}\n")
    project.rows("pairs.jsonl", pairs(7))
    assert expspec("pin", spec, "--update").code == 0
    assert holds(spec)


def test_one_mapping_for_two_splits_is_refused_whole(project):
    project.rows("set/train.jsonl", pairs(8))
    project.rows("set/test.jsonl", pairs(3))
    text = HEAD + MODEL + "data:\n  train: &t {path: set}\n  eval: *t\n"
    result = expspec("pin", project.write("spec.yaml", text))
    assert (result.code, "each needs its own `rows`" in result.err) == (2, True)
    assert (project / "spec.yaml").read_text() == text


def test_a_pin_that_would_not_read_back_is_not_written(project):
    text = HEAD + MODEL + "data:\n  train: {path: pairs.jsonl, columns: {} \xa0# pasted\n  }\n"
    result = expspec("pin", project.write("spec.yaml", text))
    assert (result.code, (project / "spec.yaml").read_text()) == (2, text)


def test_an_edit_made_meanwhile_is_not_lost(project):
    spec = project.spec("sft", pin=False)
    contract = load(spec)
    spec.write_text(edited := "# a new first line\n" + spec.read_text())
    with pytest.raises(ExpspecError, match="changed while"):
        pinning.pin(contract)
    assert spec.read_text() == edited


def test_a_full_disk_leaves_the_spec_whole(project, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    spec = project.spec("sft", pin=False)
    before = spec.read_text(), sorted(project.folder.iterdir())
    monkeypatch.setattr("os.fsync", full)
    result = expspec("pin", spec)
    assert (result.code, "No space left" in result.err) == (2, True)
    assert (spec.read_text(), sorted(project.folder.iterdir())) == before


def test_a_link_and_its_mode_are_kept(project):
    real = project.spec("sft", pin=False, name="real.yaml")
    real.chmod(0o640)
    (project / "link.yaml").symlink_to(real)
    assert expspec("pin", project / "link.yaml").code == 0
    assert ((project / "link.yaml").is_symlink(), real.stat().st_mode & 0o777, holds(real)) == (True, 0o640, True)


def test_a_pin_for_the_cluster_is_left_alone(project):
    spec = project.spec("sft", {"model": {"path": "/cluster/base", "sha256": "a" * 64}})
    result = expspec("pin", spec, "--update", "--json")
    assert (result.code, result.rules("fail")) == (1, {"source-available"})
    assert load(spec).spec.model.sha256 == "a" * 64


def test_imports_written_as_a_block_are_updated(project):
    project.write("rewards.py", "import helper\ndef odd(**kwargs): ...\n")
    project.write("helper.py", "A = 1\n")
    spec = project.spec("grpo")
    spec.write_text(yaml.safe_dump(yaml.safe_load(spec.read_text())))
    project.write("helper.py", "import deeper\n")
    project.write("deeper.py", "")
    assert expspec("pin", spec, "--update").code == 0
    assert (holds(spec), list(load(spec).spec.grpo.rewards[0].imports)) == (True, ["deeper.py", "helper.py"])
