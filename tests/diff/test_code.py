"""The text of changed code in `diff`."""

import shutil

from support.cli import expspec
from support.git import commit, git
from support.launching import compiled
from support.project import REWARDS

TWO = {"grpo.rewards": [{"function": "rewards.py:odd"}, {"function": "rewards.py:short"}]}


def changed_lines(a, b):
    """The added and removed lines of each change that has a text."""
    texts = {c["field"]: c["text"] for c in expspec("diff", a, b, "--json").json["changes"] if "text" in c}
    return {
        field: [line for line in text.split("\n") if line.startswith(("+", "-")) and line[:3] != "---"]
        for field, text in texts.items()
    }


def test_a_bundle_gives_the_old_text_and_each_file_is_shown_once(project):
    project.write("rewards.py", "import helper\n" + REWARDS)
    project.write("helper.py", "A = 1\n")
    spec = project.spec("grpo", TWO)
    bundle, old_spec = compiled(spec), shutil.copy(spec, project / "old.yaml")
    project.write("rewards.py", "import helper\n" + REWARDS + "# a remark\n")
    project.write("helper.py", "A = 2\n")
    expspec("pin", spec, "--update")
    lines = ["+++ rewards.py", "+# a remark", "+++ helper.py", "-A = 1", "+A = 2"]
    assert changed_lines(bundle, spec) == {"grpo.rewards.0": lines}
    assert expspec("diff", bundle, spec).out.count("+# a remark") == 1
    assert changed_lines(old_spec, spec) == {}


def test_git_history_gives_the_old_text_and_a_credential_is_masked(project):
    git(project.folder, "init", "-q")
    project.write("system.txt", "w1")
    old = project.spec("grpo", {"prompt.path": "system.txt"}, name="old.yaml")
    commit(project)
    project.write("rewards.py", REWARDS + f"KEY = 'hf_{'aB3dE5gH7' * 4}'\n")
    project.write("system.txt", "w2")
    commit(project)
    lines = changed_lines(old, project.spec("grpo", {"prompt.path": "system.txt"}))
    assert lines["prompt"] == ["-w1", "+w2"]
    assert lines["grpo.rewards.0"][1].startswith("+KEY = ") and "aB3dE5gH7" not in lines["grpo.rewards.0"][1]


def test_two_commits_show_only_the_files_that_the_pin_covers(project):
    git(project.folder, "init", "-q")
    commit(project)
    old = project.spec("grpo", {"code.git": "."}, name="old.yaml")
    bundles = [compiled(old, project / "old-bundle")]
    project.write("rewards.py", REWARDS + "# a remark\n")
    project.write("unrelated.py", "A = 1\n")
    commit(project)
    new = project.spec("grpo", {"code.git": "."})
    bundles.append(compiled(new))
    assert changed_lines(old, new) == {"code": ["+++ rewards.py", "+# a remark"]}
    shutil.rmtree(project / ".git")
    assert changed_lines(*bundles) == {"code": ["+++ rewards.py", "+# a remark"]}
