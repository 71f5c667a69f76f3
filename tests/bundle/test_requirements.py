"""A bundle's requirements hold all that its job imports."""

import importlib.metadata
import json
import shutil
import subprocess
import sys

import pytest

from expspec import api
from expspec.runtime import prepare
from support.cli import ROOT, expspec
from support.launching import compiled, finished
from support.models import QWEN3_VL_8B, SMALL
from support.project import REWARDS
from support.record import read_record
from support.vision import vision_project


def requirements(bundle):
    lines = (bundle / "requirements.txt").read_text().splitlines()
    return dict(line.partition("==")[::2] for line in lines if not line.startswith("#"))


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Installs `own-grader`, whose module is `grading`, at a version; None removes it."""
    site = tmp_path / "site-packages"

    def install(version, origin=None):
        shutil.rmtree(site, ignore_errors=True)
        if version:
            (info := site / f"own_grader-{version}.dist-info").mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: Own_Grader\nVersion: {version}\n")
            (info / "top_level.txt").write_text("grading\n")
            (info / "direct_url.json").write_text(json.dumps(origin or {}))
            (site / "grading.py").touch()
        monkeypatch.syspath_prepend(site)

    return install


@pytest.mark.parametrize(
    ("config", "changes", "wanted"),
    [
        (SMALL["llama"], {}, {"pillow": importlib.metadata.version("pillow")}),
        (SMALL["llama"], {"trl.use_liger_kernel": True}, {"liger-kernel": ""}),
        (SMALL["llama"], {"trl.model_init_kwargs": {"use_kernels": True}}, {"kernels": "0.19.3"}),
        (QWEN3_VL_8B, {"lora": {}, "stack.torch": "2.13.0"}, {"torch": "2.13.0", "torchvision": "0.28.0"}),
        (QWEN3_VL_8B, {"lora": {}, "stack.torch": "2.14.1"}, {"torch": "2.14.1", "torchvision": "0.29.1"}),
    ],
)
def test_what_the_stack_imports_for_a_spec_is_listed(project, config, changes, wanted):
    model = {"repo": "org/model", "revision": "a" * 40, "config": project.write("config.json", json.dumps(config)).name}
    spec = project.spec("sft", {"model": model, "target.device": "H100", "train.precision": "bf16-mixed"} | changes)
    assert wanted.items() <= requirements(compiled(spec, offline=True)).items()


@pytest.mark.parametrize("statement", ["import grading", "def later():\n    from grading import grade"])
def test_the_codes_packages_are_listed_and_checked(project, package, statement, capsys):
    package("1.2")
    project.write("rewards.py", f"import json, yaml\n{statement}\n{REWARDS}")
    spec = project.spec("grpo")
    bundle = compiled(spec)
    assert {"own-grader": "1.2", "pyyaml": importlib.metadata.version("pyyaml")}.items() <= requirements(bundle).items()
    assert (prepare.main([str(bundle), str(project / "same")]), read_record(project / "same").events("finding")) == (
        0,
        [],
    )

    package("1.3")
    assert api.compile(spec, bundle, check=True).verdict == "pass"
    assert prepare.main([str(bundle), str(project / "newer")]) == 0
    (event,) = read_record(project / "newer").events("finding")
    assert event["finding"]["message"] == "The bundle was compiled for own-grader 1.2, and 1.3 is installed."

    package(None)
    assert (prepare.main([str(bundle), str(project / "none")]), (project / "none").exists()) == (2, False)
    assert "Training needs own-grader" in capsys.readouterr().err


def test_a_package_from_git_is_asked_for_by_its_commit_and_one_from_a_folder_is_not(project, package):
    project.write("rewards.py", f"import grading\n{REWARDS}")
    package("1.2", {"url": "https://example.invalid/g.git", "vcs_info": {"vcs": "git", "commit_id": "a" * 40}})
    assert f"own-grader @ git+https://example.invalid/g.git@{'a' * 40}" in requirements(compiled(project.spec("grpo")))
    package("1.2", {"url": "file:///home/me/grader", "dir_info": {"editable": True}})
    assert not any("grader" in name for name in requirements(compiled(project.spec("grpo"))))


@pytest.mark.parametrize(
    ("source", "stack", "warns", "code"),
    [
        ("import not_installed", {}, True, 2),
        ("import not_installed", {"not-installed": "1.0"}, False, 2),
        ("def later():\n    import not_installed", {}, True, 0),
        ("try:\n    import not_installed\nexcept ImportError:\n    pass", {}, False, 0),
        ("if __name__ == '__main__':\n    import not_installed", {}, False, 0),
    ],
)
def test_a_module_that_is_not_installed_is_never_guessed(project, source, stack, warns, code):
    project.write("rewards.py", f"{source}\n{REWARDS}")
    spec = project.spec("grpo", {"stack": stack})
    assert ("imports-available" in expspec("validate", spec, "--json").rules("warn")) == warns
    assert ("not-installed" in requirements(compiled(spec))) == bool(stack)
    assert prepare.main([str(project / "bundle"), str(project / "run")]) == code


def environment_of(bundle, folder):
    """The Python of an empty environment, after the bundle's install.sh and nothing else."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    variables = {"EXPSPEC_PYTHON": folder / "bin/python", "PYTHONPATH": "", "PIP_QUIET": 1, "PIP_COMPILE": 0}
    result = finished("bash", bundle / "install.sh", env=variables)
    assert result.code == 0, result.text
    return variables


@pytest.mark.timeout(1200)
def test_an_empty_environment_trains_after_install_sh_alone(project, tmp_path):
    project.write("rewards.py", f"import iniconfig\n{REWARDS}")
    bundle = compiled(project.spec("grpo"), wheel=True)
    result = finished("bash", bundle / "launch.sh", project / "run", env=environment_of(bundle, tmp_path / "venv"))
    assert (result.code, "warning" in result.out) == (0, False), result.text
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_a_tiny_qwen3_vl_trains_after_install_sh_alone(tmp_path):
    """The model is made in that environment too, since its processor cannot even be saved without torchvision."""
    project = vision_project(tmp_path / "project")
    project.write("config.json", json.dumps(SMALL["qwen3_vl"]))
    changes = {"stack.torch": "2.14.1", "lora": {}}
    unseen = {"model": {"repo": "org/model", "revision": "a" * 40, "config": "config.json"}}
    first = compiled(project.spec("sft", changes | unseen), offline=True, wheel=True)
    listed, variables = requirements(first), environment_of(first, tmp_path / "venv")
    source = (
        f"import sys, types; sys.path.insert(0, {str(ROOT / 'tests')!r}); sys.modules['pytest'] = "
        "types.ModuleType('pytest')\n"
        "from pathlib import Path; from support.architectures import make; make('qwen3_vl', Path(sys.argv[1]))"
    )
    assert (made := finished(variables["EXPSPEC_PYTHON"], "-c", source, project / "qwen", env=variables)).code == 0, (
        made.text
    )
    bundle = compiled(project.spec("sft", changes | {"model.path": "qwen"}), wheel=True)
    assert requirements(bundle) == listed
    result = finished("bash", bundle / "launch.sh", project / "run", env=variables)
    assert result.code == 0, result.text
    shutil.rmtree(tmp_path / "venv")
