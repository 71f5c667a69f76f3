"""Every script passes shellcheck, and whatever a user wrote stays text in it."""

import shutil
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from expspec.bundle.templating import shell
from support.launching import HOSTILE, compiled, finished, noted, stand_ins

ODD = f"~{HOSTILE} \\ “quoted” ${{x}} !! {{{{ y }}}}"
SITE = {"env": {"ODD": f"{ODD}\nsecond line"}, "setup": 'export FROM_SETUP="$ODD"', "install": ODD, "secrets": "KEY"}
GPUS = {"device": "H100", "devices_per_node": 2}
SERVER = {"vllm": {"mode": "server"}}
SLURM = {"partition": ODD, "modules": ODD, "options": {"comment": ODD}, "time": "1-00:00:00"}
TARGETS = [
    {},
    {"devices_per_node": 2, "nodes": 2},
    GPUS | {"vllm": {}},
    GPUS | SERVER,
    {"launcher": "slurm"},
    GPUS | SERVER | {"launcher": "slurm", "nodes": 2, "slurm": SLURM},
    GPUS | {"launcher": "slurm", "image": ODD, "slurm": SLURM | {"mounts": f"/{ODD}"}},
    GPUS | {"launcher": "slurm", "image": ODD, "nodes": 2, "slurm": {"container": "pyxis"}},
    GPUS | {"launcher": "kubernetes", "nodes": 2, "storage": f"/{ODD}"},
    GPUS | SERVER | {"launcher": "skypilot", "nodes": 2, "storage": f"/{ODD}"},
    {"launcher": "skypilot", "image": ODD},
]


def _inline_scripts(bundle):
    if (bundle / "skypilot.yaml").exists():
        task = yaml.safe_load((bundle / "skypilot.yaml").read_text())
        yield from (task[key] for key in ("setup", "run") if key in task)
    if (bundle / "kubernetes.yaml").exists():
        job = next(yaml.safe_load_all((bundle / "kubernetes.yaml").read_text()))
        yield job["spec"]["template"]["spec"]["containers"][0]["command"][-1]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
@pytest.mark.parametrize("hostile", [False, True])
def test_every_script_passes_shellcheck(project, hostile):
    scripts = []
    for number, target in enumerate(TARGETS):
        changes = {"target": {"device": "cpu"} | target | (SITE if hostile else {})}
        changes["name"] = f"{ODD}\n#SBATCH --nodes=9" if hostile else "plain"
        bundle = compiled(project.spec("grpo", changes), project / f"{HOSTILE} {number}")
        scripts += [*bundle.glob("*.sh"), *bundle.glob("*.sbatch")]
        inline = enumerate(_inline_scripts(bundle))
        scripts += [project.write(f"inline-{number}-{index}.sh", f"#!/bin/bash\n{text}") for index, text in inline]
    distinct = list({script.read_text(): script for script in scripts}.values())
    assert len(distinct) > len(TARGETS) and not any("\n#SBATCH --nodes=9" in script.read_text() for script in distinct)
    result = subprocess.run(["shellcheck", "--severity=style", *distinct], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.just(ODD), min_size=1, max_size=8))
def test_bash_reads_back_what_was_quoted(words):
    script = "printf '%s\\0' " + " ".join(map(shell, words))
    assert "\n" not in script
    assert subprocess.run(["bash", "-c", script], capture_output=True).stdout.decode().split("\0")[:-1] == words


def test_a_sites_text_reaches_the_job_unchanged_and_its_secret_is_never_written(project, tmp_path):
    spec = project.spec("grpo", {"name": ODD, "target": {"device": "cpu"} | SITE})
    bundle, run, secret = compiled(spec, tmp_path / ODD), tmp_path / f"run {ODD}", "opaque-value-4711"
    variables = stand_ins(tmp_path / "stand-ins") | {"KEY": secret}
    result = finished("bash", bundle / "launch.sh", run, env=variables, cwd=tmp_path)
    assert "ended at step 0" in result.out, result.text
    seen = noted(run)["environment"]
    assert seen["ODD"] == seen["FROM_SETUP"] == SITE["env"]["ODD"]
    assert (seen["KEY"], seen["EXPSPEC_SECRETS"]) == (secret, "KEY")
    (run / "node-0.json").unlink()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    assert not list(tmp_path.rglob("PWNED"))


@pytest.mark.parametrize(
    ("arguments", "changes", "variables", "said"),
    [
        ([], {}, {}, "usage"),
        (["--resume"], {}, {}, "usage"),
        (["run", "--force"], {}, {}, "usage"),
        (["run"], {}, {"EXPSPEC_PYTHON": "/no/python"}, "has no expspec"),
        (["run"], {"target.setup": ["true", "false"]}, {}, "Command 2 of target.setup failed"),
        (["run"], {"target.nodes": 2}, {"EXPSPEC_NODE_RANK": 2, "EXPSPEC_MAIN_HOST": "localhost"}, "below 2"),
    ],
)
def test_a_launch_that_cannot_start_says_why(project, arguments, changes, variables, said):
    bundle = compiled(project.spec("grpo", changes))
    result = finished("bash", bundle / "launch.sh", *arguments, env=variables, cwd=project.folder)
    assert result.code == 2 and said in result.err
    assert not (project / "run").exists()
