"""What ran is what was pinned: real runs whose files change under them, or whose code reaches beyond its pins."""

import pytest

from support.git import commit, git
from support.runs import at_step, same_weights, train
from support.vision import png, vision_project

SCORE = "\ndef score(completion_ids, **kwargs):\n    {}\n    return [float(ids[0] % 2) for ids in completion_ids]\n"


def rewarded(project, statement="pass", top="", file="own.py", more=None, **options):
    project.write(file, top + SCORE.format(statement))
    return train(project.spec("grpo", {"grpo.rewards": [{"function": f"{file}:score"}], **(more or {})}), **options)


def warnings_of(run):
    return [finding["message"] for finding in run.verified().findings("warn")]


def appending(path, text):
    return f"Path({str(path)!r}).write_bytes(Path({str(path)!r}).read_bytes() + {text!r})"


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("prompts.jsonl", b'{"prompt": "w9"}\n'),
        ("prompts.jsonl", b"not a row\n"),
        ("base/tokenizer_config.json", b" "),
        ("spec-run/bundle/inputs/prompt.txt", b" w9"),
        ("spec-run/bundle/code/own.py", b"# more\n"),
        ("spec-run/bundle/code/helper.py", b"# more\n"),
    ],
)
def test_an_input_that_changes_after_its_check_is_refused(project, name, added):
    project.write("system.txt", "w1")
    project.write("helper.py", "")
    more = {"prompt": {"path": "system.txt"}}
    run = rewarded(project, "import helper", more=more, before=appending(project / name, added))
    (failure,) = run.verify().findings("fail")
    assert (failure["rule"], name.partition("/tok")[0] in failure["message"], run.record.steps) == (
        "pin-holds",
        True,
        [],
    )


def test_rows_that_were_read_may_change_and_a_touched_file_is_no_alarm(project):
    touch = f"Path({str(project / 'base/config.json')!r}).touch()\n"
    run = train(project.spec("sft"), project / "a", before=touch + at_step(1, appending(project / "pairs.jsonl", b"x")))
    assert warnings_of(run) == []
    project.write("pairs.jsonl", (project / "pairs.jsonl").read_bytes()[:-1])
    assert same_weights(run.folder / "model", train(run.spec, project / "b").folder / "model")


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_an_image_is_checked_when_its_batch_opens_it(tmp_path, colour):
    project = vision_project(tmp_path / "project")
    rewrite = f"Path({str(project / 'images/red.png')!r}).write_bytes({png(colour)!r})"
    result = train(project.spec("sft", {"sft.loss_on": "completion"}), before=at_step(1, rewrite)).verify()
    assert result.rules("fail") == (set() if colour == "red" else {"pin-holds"})


@pytest.mark.parametrize("statement", ["from lab.util import LOW", "from .util import LOW; import lab"])
def test_the_bundled_copy_is_imported_whatever_the_path_says(project, statement):
    project.write("src/lab/__init__.py", "")
    project.write("src/lab/util.py", "LOW = 8\n")
    top = f"import sys\nsys.path.insert(0, {str(project / 'src')!r})\n"
    edit = appending(project / "src/lab/util.py", b"LOW = 30\n")
    run = rewarded(project, f"{statement}; assert LOW == 8", top, "src/lab/own.py", before=edit)
    assert warnings_of(run) == []


def test_helpers_of_one_name_in_two_folders_stay_apart(project):
    for name in "ab":
        project.write(f"{name}/util.py", f"NAME = {name!r}\n")
        check = f"from util import NAME; assert NAME == util.NAME == {name!r}"
        project.write(f"{name}/own.py", "import util" + SCORE.format(check))
    run = train(project.spec("grpo", {"grpo.rewards": [{"function": f"{name}/own.py:score"} for name in "ab"]}))
    assert warnings_of(run) == []


@pytest.mark.parametrize("module", ["elsewhere", "lab.dynamic"])
def test_a_module_on_the_python_path_is_imported_and_named(project, tmp_path, module):
    for top in (project.folder, tmp_path / "path"):
        (top / "lab").mkdir(parents=True)
        (top / "lab/__init__.py").touch()
    file = tmp_path / "path" / f"{module.replace('.', '/')}.py"
    file.touch()
    before = f"import sys; sys.path.append({str(tmp_path / 'path')!r})"
    run = rewarded(project, f"importlib.import_module({module!r})", "import importlib, lab", before=before)
    assert warnings_of(run) == [f"The experiment's code imported the local module {file}, which is not pinned."]


@pytest.mark.parametrize(
    "statement",
    [
        "open({path!r}).read()",
        "import pathlib; pathlib.Path({path!r}).read_text()",
        "import sqlite3; sqlite3.connect({path!r}).close()",
        "import os; os.environ.get('RANK') == '1' and open({path!r}).read()",
    ],
)
def test_a_file_that_the_code_reads_without_a_pin_is_named_once(project, statement):
    path = project.write("rubric.db", "")
    run = rewarded(
        project, statement.format(path=str(path)), more={"target.devices_per_node": 1 + ("RANK" in statement)}
    )
    assert warnings_of(run) == [f"The experiment's code read {path}, which is not pinned."]


def test_libraries_settings_pinned_inputs_and_own_output_are_no_alarm(project):
    log, settings = project / "log.txt", project.write(".env", "")
    statements = [
        "import colorsys, tempfile, subprocess, yaml.cyaml",
        f"open({str(log)!r}, 'a').write('x'); open({str(log)!r}).read()",
        f"open({str(settings)!r}).read(); open('/etc/hosts').read()",
        f"open({str(project / 'prompts.jsonl')!r}).read(); open({str(project / 'base/config.json')!r}).read()",
        "d = tempfile.mkdtemp(); subprocess.run(['touch', d + '/out']); open(d + '/out').read()",
    ]
    assert warnings_of(rewarded(project, "; ".join(statements))) == []


@pytest.mark.parametrize("edited", [False, True])
def test_a_pinned_file_opened_in_the_working_tree_must_be_unchanged(project, edited):
    path = project.write("assets/words.txt", "a")
    project.write(
        "own.py", SCORE.format(f"import contextlib\n    with contextlib.suppress(Exception): open({str(path)!r})")
    )
    project.write(".gitignore", "base/\n")
    git(project.folder, "init", "-q")
    commit(project)
    changes = {"code": {"git": ".", "paths": ["assets"]}, "grpo.rewards": [{"function": "own.py:score"}]}
    result = train(project.spec("grpo", changes), before=appending(path, b"b") if edited else "").verify()
    assert (result.rules("fail"), result.rules("warn")) == ({"pin-holds"} if edited else set(), set())


def test_a_file_beside_the_reward_is_read_from_the_bundle(project):
    path = project.write("data/rubric.json", "[1]")
    statement = "assert (pathlib.Path(__file__).parent / 'data' / 'rubric.json').read_text() == '[1]'"
    (warning,) = warnings_of(rewarded(project, statement, "import pathlib", before=appending(path, b"2")))
    assert "data/rubric.json" in warning


def test_an_echo_of_the_spec_is_shown_as_declared(project):
    run = train(project.spec("grpo", {"grpo.rewards.0.args": {"scale": 2}}))
    findings = {finding["field"]: finding for finding in run.verified().findings(rule="setting-took-effect")}
    assert (findings["grpo.rewards.0.args"]["observed"], findings["grpo.group_size"]["observed"]) == (None, 8)
    assert "is declared" in findings["grpo.rewards.0.args"]["message"]
