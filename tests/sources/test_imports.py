"""Which of a project's files a function's pin covers."""

import re
from collections import Counter

import pytest
import yaml

from expspec.spec.loader import load
from support.cli import expspec
from support.git import commit, git
from support.launching import compiled

BODY = "\ndef odd(completions, **kwargs): ...\ndef even(completions, **kwargs): ...\n"
# The reward's file, what it says, the helper, and the folders that have an `__init__.py`.
LAYOUTS = {
    "src": ("src/lab/rewards.py", "from lab.util import LOW", "src/lab/util.py", ["src/lab"]),
    "namespace": ("src/lab/rewards.py", "import lab.util", "src/lab/util.py", []),
    "subpackage": ("lab/grpo/rewards.py", "from lab import util", "lab/util.py", ["lab", "lab/grpo"]),
    "relative": ("lab/grpo/rewards.py", "from ..util import LOW", "lab/util.py", ["lab", "lab/grpo"]),
    "from the init": ("lab/rewards.py", "from . import LOW", "lab/__init__.py", []),
    "sibling package": ("src/lab/rewards.py", "from common.util import LOW", "src/common/util.py", ["src/lab"]),
    "script": ("scripts/rewards.py", "from lab.util import LOW", "src/lab/util.py", ["src/lab"]),
    "top of the project": ("rewards/main.py", "import util", "util.py", []),
}


def laid_out(project, name, **more):
    file, statement, helper, packages = LAYOUTS[name]
    for folder in packages:
        project.write(f"{folder}/__init__.py", "")
    project.write(helper, "LOW = 8\n")
    project.write(file, statement + BODY)
    return helper, {"grpo.rewards": [{"function": f"{file}:odd", **more}]}


@pytest.mark.parametrize("by_commit", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_helper_is_pinned_and_carried_wherever_it_is_imported_from(project, layout, by_commit):
    helper, changes = laid_out(project, layout)
    if by_commit:
        project.write(".gitignore", "base/\n")
        git(project.folder, "init", "-q")
        commit(project)
    spec = project.spec("grpo", changes | ({"code": {"git": "."}} if by_commit else {}))
    assert expspec("validate", spec, "--json").findings("warn") == []
    assert b"LOW = 8\n" in {path.read_bytes() for path in compiled(spec).glob("code/**/*.py")}
    project.write(helper, "LOW = 30\n")
    (finding,) = expspec("validate", spec, "--json").findings("fail", "pin-holds")
    assert helper in finding["message"]


def test_a_spec_that_was_pinned_without_its_package_still_validates_and_is_told(project):
    _, changes = laid_out(project, "src")
    sha256 = load(project.spec("grpo", changes)).spec.grpo.rewards[0].sha256
    spec = project.spec("grpo", laid_out(project, "src", sha256=sha256)[1], pin=False)
    text = project.spec("grpo", name="other.yaml").read_text()
    content = yaml.safe_load(text) | {"grpo": yaml.safe_load(spec.read_text())["grpo"]}
    spec.write_text(yaml.safe_dump(content))
    result = expspec("validate", spec, "--json")
    assert (result.code, "util.py" in result.findings("warn", "code-reads-pinned-files")[0]["message"]) == (0, True)
    assert (expspec("pin", spec).code, expspec("validate", spec, "--json").findings("warn")) == (0, [])


def test_a_script_named_like_an_installed_package_is_not_taken_for_it(project):
    project.write("yaml.py", "raise SystemExit")
    project.write("rewards/main.py", "import yaml" + BODY)
    spec = project.spec("grpo", {"grpo.rewards": [{"function": "rewards/main.py:odd"}]})
    assert load(spec).spec.grpo.rewards[0].imports == {}


def test_hashes_that_rewards_share_are_written_once_and_move_together(project):
    for name in ("a", "b", "only"):
        project.write(f"{name}.py", f"NAME = {name!r}\n")
    project.write("one.py", "import a, b" + BODY)
    project.write("two.py", "import a, only" + BODY)
    rewards = [{"function": name} for name in ("one.py:odd", "two.py:odd", "one.py:even", "two.py:even")]
    spec = project.spec("grpo", {"grpo.rewards": rewards})
    for edited in ("a.py", "b.py", "only.py", "one.py", None):
        assert max(Counter(re.findall("[0-9a-f]{64}", spec.read_text())).values()) == 1, spec.read_text()
        written = yaml.safe_load(spec.read_text())["grpo"]["rewards"]
        assert [list(reward["imports"]) for reward in written] == [["a.py", "b.py"], ["a.py", "only.py"]] * 2
        assert expspec("validate", spec).code == 0
        if edited:
            project.write(edited, (project / edited).read_text() + "# more\n")
            assert (expspec("validate", spec).code, expspec("pin", spec, "--update").code) == (1, 0)


@pytest.mark.parametrize("style", [None, False])
def test_files_beside_a_reward_are_carried_and_can_be_pinned(project, style):
    project.write("rubric.json", "[1]")
    project.write("api_key.txt", "not for a bundle")
    project.write("rewards.py", "HERE = __file__, 'rubric.json', 'api_key.txt'" + BODY)
    spec = project.spec("grpo")
    (warning,) = expspec("validate", spec, "--json").findings("warn", "code-reads-pinned-files")
    assert warning["fix"].startswith("Add `files: [rubric.json]`")
    assert {path.name for path in compiled(spec).glob("code/*")} == {"rewards.py", "rubric.json"}

    content, digest = yaml.safe_load(spec.read_text()), load(spec).digest
    content["grpo"]["rewards"][0]["files"] = ["rubric.json"]
    spec.write_text(yaml.safe_dump(content, default_flow_style=style))
    assert (expspec("validate", spec).code, expspec("pin", spec).code) == (1, 0)
    assert (expspec("validate", spec, "--json").findings("warn"), load(spec).digest != digest) == ([], True)
    project.write("rubric.json", "[2]")
    assert expspec("validate", spec, "--json").rules("fail") == {"pin-holds"}


def test_an_address_is_not_taken_for_a_path(project):
    result = expspec("pin", project.spec("sft", {"data.train.path": "s3://bucket/rows.jsonl"}, pin=False))
    assert "cannot be an address like s3://" in result.out
