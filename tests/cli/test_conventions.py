import json
import os
import shlex
import subprocess
import sys

import jsonschema
import pytest
import yaml

from expspec import api
from expspec.cli.app import command_modules
from expspec.core.version import __version__
from expspec.plan.stack import NEWEST
from support.cli import ROOT, expspec
from support.runs import train

WITHOUT_THE_STACK = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "trl", "peft", "accelerate", "datasets", "scipy"]))
sys.modules.update(dict.fromkeys(["httpx", "psutil", "PIL", "safetensors", "pandas"]))
from expspec.cli import main
main()
"""


def program(*arguments, **environment):
    command = [sys.executable, "-c", WITHOUT_THE_STACK, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_version():
    assert expspec("--version").out == f"expspec {__version__}\n"


@pytest.mark.parametrize("name", command_modules())
def test_each_commands_help_has_an_example(name):
    result = expspec(name, "--help")
    assert (result.code, "Example" in result.out, f"  expspec {name}" in result.out) == (0, True, True)


def test_a_usage_error_exits_with_2():
    assert [expspec(*words).code for words in (["nonsense"], ["validate"], ["verify", "--nonsense"])] == [2, 2, 2]


def test_the_shell_completes_commands_and_flags():
    for words, expected in (("expspec val", "validate"), ("expspec compile --of", "--offline")):
        place = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" ")), "_EXPSPEC_COMPLETE": "complete_bash"}
        assert program(**place).stdout.split() == [expected]


def test_no_color_wins_over_a_terminal(project, monkeypatch):
    spec = project.spec("sft", {"train.learning_rate": 0})
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[" in expspec("validate", spec).out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b[" not in expspec("validate", spec).out


def test_a_name_cannot_steer_the_terminal(project):
    out = expspec("validate", project.spec("sft", {"name": "[red]a\x1b[2Jb"})).out
    assert "[red]a\\x1b[2Jb" in out


def test_github_gets_an_annotation_at_the_line_and_the_json_stays_clean(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.spec("sft", {"train.learning_rate": 0}, name="a,b.yaml")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    result = expspec("validate", "a,b.yaml", "--json")
    (finding,) = result.findings("fail")
    place = f"file=a%2Cb.yaml,line={finding['line']},col=18,title=learning-rate-above-zero"
    assert result.err == f"::error {place}::{finding['message']}%0A{finding['fix']}\n"


def test_several_specs_get_one_verdict(project):
    good, bad = project.spec("sft", name="good.yaml"), project.spec("sft", {"train.steps": 0}, name="bad.yaml")
    result = expspec("validate", good, bad, "--json")
    assert (result.code, [entry["verdict"] for entry in result.json["specs"]]) == (1, ["pass", "fail"])
    assert (expspec("validate", good, good).code, expspec("validate", good, project / "absent.yaml").code) == (0, 2)


def test_the_pre_commit_hooks_command_works(project):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    words = shlex.split(hook["entry"])[1:]
    assert expspec(*words, project.spec("sft")).code == 0
    assert expspec(*words, project.spec("sft", pin=False)).code == 1


def test_everything_but_training_works_without_the_stack(project):
    run = train(project.spec("grpo", {"lora.rank": 2}))
    for words in (
        ["--help"],
        ["schema"],
        ["init", project / "new"],
        ["pin", run.spec],
        ["prefetch", run.spec],
        ["merge", run.folder, "--out", project / "merged"],
        ["report", run.folder, "--out", project / "report.html"],
        ["card", run.folder],
        ["attest", run.folder],
        ["validate", run.spec],
        ["compile", run.spec, "--out", project / "bundle"],
        ["diff", run.spec, run.folder],
        ["verify", run.spec, run.folder],
        ["audit", run.folder],
        ["explain", "memory-fits"],
    ):
        result = program(*words)
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_init_writes_a_pinned_spec_that_its_schema_accepts(tmp_path, method):
    folder = tmp_path / "my: experiment"
    assert expspec("init", folder, "--method", method).code == 0
    spec = folder / "spec.yaml"
    assert expspec("validate", spec, "--offline").code == 0
    jsonschema.validate(yaml.safe_load(spec.read_text()), json.loads((folder / "expspec.schema.json").read_text()))
    shipped = ROOT / "specs" / {"grpo": "quickstart.yaml", "sft": "quickstart-sft.yaml"}[method]
    assert [(change.field, change.after) for change in api.diff(shipped, spec).changes] == [("name", folder.name)]


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "rewards.py").write_text("mine")
    assert expspec("init", tmp_path).code == 2
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("rewards.py", "mine")]


def test_the_python_api_gives_typed_results_and_one_kind_of_error(project):
    contract = api.load(project.spec("sft"))
    assert (contract.spec.train.learning_rate, api.validate(contract).digest) == (3e-3, contract.digest)
    assert api.compile(contract, project / "bundle").verdict == "pass"
    run = train(contract.path)
    assert api.verify(contract, run.folder).updates == api.audit(run.folder).updates == api.Updates(4, 4, 4)
    assert api.diff(project / "bundle", run.folder).changes == []
    malformed = project.write("bad.yaml", "expspec: 1\nnmae: x\n")
    assert api.validate(malformed).exit_code == 1
    with pytest.raises(api.SpecError) as raised:
        api.load(malformed)
    assert isinstance(raised.value, api.ExpspecError) and raised.value.findings[0].line
    assert all(hasattr(api, name) for name in api.__all__)


def test_the_constraints_are_the_stack_that_bundles_ask_for():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert NEWEST.items() <= dict(line.split("==") for line in lines).items()
