import codecs
import os
import shutil

import pytest

from expspec.core.errors import RuleViolation
from expspec.sources import python
from expspec.sources.inputs import resolve
from expspec.spec.loader import load
from support.cli import expspec


def problems(spec, **options):
    return [finding for finding in resolve(load(spec), **options).findings if finding.status != "pass"]


def test_every_missing_pin_is_reported_with_its_fix(project):
    found = problems(project.spec("grpo", pin=False))
    assert [(f.rule, f.field) for f in found] == [
        ("source-pinned", n) for n in ("model", "data.train", "grpo.rewards.0")
    ]
    assert all("expspec pin" in finding.fix for finding in found)


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "config.json"])
def test_a_models_pin_covers_its_tokenizer_and_template(project, name):
    spec = project.spec("sft")
    project.write("base/.cache/note", "hidden files are no part of it")
    assert problems(spec) == []
    project.write(f"base/{name}", (project / f"base/{name}").read_bytes() + b" ")
    assert [(f.rule, f.field) for f in problems(spec)] == [("pin-holds", "model.sha256")]


@pytest.mark.parametrize(("lost", "said"), [("tokenizer*", "no tokenizer"), ("*.safetensors", "no safetensors")])
def test_a_model_folder_that_cannot_be_loaded(project, lost, said):
    for path in (project / "base").glob(lost):
        path.unlink()
    (finding,) = problems(project.spec("sft"))
    assert (finding.rule, said in finding.message) == ("model-complete", True)


@pytest.mark.parametrize("name", ["pairs.jsonl", "system.txt"])
@pytest.mark.parametrize(
    ("save", "said"),
    [
        (lambda content: content.replace(b"\n", b"\r\n"), "only in its line ends: it has CRLF"),
        (lambda content: content[:-1], "only in the missing line end"),
        (lambda content: content + b"\n", "only in a line end after"),
        (lambda content: codecs.BOM_UTF8 + content, "only in a byte order mark"),
        (lambda content: content.decode().encode("utf-16"), "only in its encoding"),
        (lambda content: content.replace(b"w1", b"w2"), "has SHA-256"),
    ],
)
def test_a_broken_hash_says_when_only_the_saving_differs(project, name, save, said):
    project.write("system.txt", "w1\nw2\n")
    spec = project.spec("sft", {"prompt": {"path": "system.txt"}})
    project.write(name, save((project / name).read_bytes()))
    (finding,) = problems(spec)
    assert (finding.rule, said in finding.message) == ("pin-holds", True)


def test_a_wrong_count_is_caught(project):
    (finding,) = problems(
        project.spec(
            "sft", {"data.train.rows": 31, "data.train.sha256": load(project.spec("sft")).spec.data.train[0].sha256}
        )
    )
    assert (finding.field, finding.expected, finding.observed) == ("data.train.rows", 31, 32)


def test_what_only_the_cluster_has_is_deferred_offline_and_needed_by_the_job(project):
    spec = project.spec("sft")
    shutil.rmtree(project / "base")
    statuses = [
        [f.status for f in problems(spec, **o)] for o in ({"offline": True}, {}, {"offline": True, "weights": True})
    ]
    assert statuses == [["deferred"], ["fail"], ["fail"]]


def test_a_pipe_or_a_folder_in_place_of_a_file(project):
    os.mkfifo(project / "pipe.jsonl")
    spec = project.spec("sft", {"data.train.path": "pipe.jsonl", "prompt": {"path": "base"}}, pin=False)
    assert "is a pipe or a device" in expspec("pin", spec).out
    assert "base is a folder." in expspec("validate", spec).out


def test_a_rewards_imports_are_pinned_too(project):
    project.write("rewards.py", "def odd(**kwargs):\n    import helper\n")
    spec = project.spec("grpo")
    project.write("helper.py", "A = 1\n")
    assert "imports helper.py, which no pin covers" in problems(spec)[0].message
    assert (expspec("pin", spec).code, problems(spec)) == (0, [])
    project.write("helper.py", "A = 2\n")
    assert [(f.rule, f.field) for f in problems(spec)] == [("pin-holds", "grpo.rewards.0.imports")]


def test_a_credential_in_a_carried_file_is_refused(project):
    project.write("rewards.py", f"def odd(**kwargs): ...\nKEY = 'hf_{'aB3' * 12}'\n")
    assert [(f.rule, f.line) for f in problems(project.spec("grpo"))] == [("no-secret-in-spec", 2)]


@pytest.mark.parametrize(
    "source",
    [
        "raise SystemExit('never run')\nasync def score(**kwargs): ...",
        "class score: ...",
        "from elsewhere import thing as score",
        "from elsewhere import *",
        "score = make(1)",
        "try:\n    import x\nexcept ImportError:\n    def score(): ...",
        "\ufeffdef score():\r\n    pass\r\n",
    ],
)
def test_a_function_is_found_without_running_its_file(tmp_path, source):
    (tmp_path / "a.py").write_bytes(source.encode())
    signature = python.find(tmp_path / "a.py", "score")
    assert (signature is not None) == ("def score" in source)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def scores(): ...", "Did you mean `scores`?"),
        ("class A:\n    def score(self): ...", "is defined inside `A`"),
        ("score = 3", "is a constant"),
        ("def score(:", "Not valid Python"),
    ],
)
def test_a_function_that_is_not_there(tmp_path, source, said):
    (tmp_path / "a.py").write_text(source)
    with pytest.raises(RuleViolation) as raised:
        python.find(tmp_path / "a.py", "score")
    assert said in f"{raised.value} {raised.value.fix}"
