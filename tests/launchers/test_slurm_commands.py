"""What the test cluster cannot show, against stand-in commands: several clusters, Singularity and Pyxis."""

import os
import shlex

import pytest

from expspec import api
from expspec.bundle.launchers.slurm import sbatch_lines
from support.cli import expspec
from support.launching import HOSTILE, compiled, finished, noted, program, stand_ins

# The default cluster is `login`, and only `gpu` knows job 7.
SCONTROL = """[[ $* != 'show config' ]] || { echo 'ClusterName             = login'; exit; }
[[ $* == '--clusters=gpu show job 7' ]] || { echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1; }
echo "   JobState=$(cat "${0%/*}/state") Reason=None"
"""
SQUEUE = """[[ $* == *--clusters=gpu* ]] && echo 'CLUSTER: gpu' && cat "${0%/*}/queue" """
GPUS = {"device": "H100", "devices_per_node": 4, "launcher": "slurm"}


@pytest.fixture
def commands(tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    program(folder / "sbatch", """echo "$*" >>"${0%/*}/submitted"; echo '7;gpu'""")
    program(folder / "scontrol", SCONTROL)
    program(folder / "squeue", SQUEUE)
    (folder / "state").write_text("PENDING")
    (folder / "queue").touch()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return folder


@pytest.fixture
def spec(project):
    return project.spec("sft", {"target.launcher": "slurm", "target.slurm.options.clusters": "gpu"})


def test_a_job_on_another_cluster_is_found_there_and_submitted_once(project, spec, commands):
    run = ["run", spec, "--run-dir", project / "runs/a", "--detach", "--json"]
    assert "Slurm job 7 on gpu" in expspec(*run).json["summary"]
    assert expspec(*run, "--resume").json["job"] == "7"
    assert (expspec(*run).code, expspec("ls", project / "runs", "--json").json["runs"][0]["state"]) == (2, "queued")
    assert len((commands / "submitted").read_text().splitlines()) == 1
    (commands / "state").write_text("CANCELLED")
    assert expspec(*run, "--resume").code == 0
    assert len((commands / "submitted").read_text().splitlines()) == 2


@pytest.mark.parametrize("shown_by", ["squeue", "scontrol", "sacct"])
def test_plain_sbatch_to_another_cluster_is_found_too(project, spec, commands, shown_by):
    """Which command shows a job's arguments depends on Slurm's release."""
    line = "sbatch -p long ../b/job.sbatch runs/a --resume"
    arguments = " runs/a --resume" if shown_by == "squeue" else ""
    (commands / "queue").write_text(f"6\t/\t/other.sh a\n7\t{project.folder}\t/b/job.sbatch{arguments}\n")
    program(commands / "sacct", f"echo {line}" if shown_by == "sacct" else "exit 1")
    if shown_by == "scontrol":
        program(commands / "scontrol", f"{SCONTROL}echo '   SubmitLine={line}'")
    result = expspec("run", spec, "--run-dir", project / "runs/a")
    assert result.code == 2 and "belongs to Slurm job 7 on gpu" in result.text
    assert not (commands / "submitted").exists()


def test_a_job_stays_out_of_the_folder_of_its_namesake_on_another_cluster(project, spec, commands):
    project.write("run/slurm.job", "7\n")
    project.write("run/slurm.cluster", "gpu\n")
    (commands / "queue").write_text("RUNNING\n")
    job = {"SLURM_JOB_ID": 7, "SLURM_CLUSTER_NAME": "login"}
    result = finished("bash", compiled(spec) / "job.sbatch", project / "run", env=job)
    assert result.code == 2 and "belongs to Slurm job 7" in result.err


def test_a_submission_can_be_asked_for_inside_an_allocation(project, spec, commands):
    (commands / "state").write_text("CANCELLED")
    inside = {"SLURM_JOB_ID": 3, "EXPSPEC_SUBMIT": 1}
    result = finished("bash", compiled(spec) / "launch.sh", project / "run", env=inside)
    assert "`scancel --clusters=gpu 7` stops it" in result.err and "Job 7 ended as CANCELLED" in result.err


def test_only_a_slurm_job_can_be_detached(project):
    result = expspec("run", project.spec("sft"), "--run-dir", project / "run", "--detach")
    assert result.code == 2 and "`--detach` needs a queue" in result.text and not (project / "run").exists()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["--gres=gpu:h100:4"]),
        ({"gpu_flag": "gpus-per-node"}, ["--gpus-per-node=h100:4"]),
        ({"gpu_flag": "gpus-per-node", "gres": "gpu"}, ["--gpus-per-node=4"]),
        ({"gpu_flag": "none"}, []),
    ],
)
def test_gpus_are_requested_as_the_site_wants(project, settings, expected):
    lines = sbatch_lines(api.load(project.spec("sft", {"target": GPUS | {"slurm": settings}})).spec)
    assert [line.removeprefix("#SBATCH ") for line in lines if "gpu" in line or "gres" in line] == expected


@pytest.mark.parametrize(("container", "installed"), [("apptainer", "singularity"), ("pyxis", None)])
def test_a_container_gets_the_jobs_variables(project, tmp_path, commands, container, installed):
    """The stand-in images set ODD themselves."""
    note = f"""printf '%q ' "$@" >>{commands}/calls; echo >>{commands}/calls; export ODD=from-the-image"""
    program(commands / "srun", f'{note}\nwhile [[ $1 == --* ]]; do shift; done\nSLURM_PROCID=0 exec "$@"')
    program(commands / str(installed), 'export ODD=from-the-image RUNTIME=${0##*/}; shift 4; exec "$@"')
    changes = {"launcher": "slurm", "device": "cpu", "image": "org/image", "env": {"ODD": HOSTILE}}
    bundle = compiled(project.spec("sft", {"target": changes | {"slurm": {"container": container}}}))
    job = {"SLURM_JOB_ID": 3, "SLURMD_NODENAME": "n1", "EXPSPEC_VERIFY": 0, "PATH": f"{commands}:/usr/bin:/bin"}
    if installed and any(os.path.exists(f"{folder}/apptainer") for folder in ("/usr/bin", "/bin")):
        pytest.skip("apptainer is installed, and would be chosen")
    result = finished("bash", bundle / "launch.sh", project / "run", env=stand_ins(tmp_path / "stand-ins") | job)
    seen = noted(project / "run")["environment"]
    assert (result.code, seen["ODD"], seen["PYTHONNOUSERSITE"], seen.get("RUNTIME")) == (0, HOSTILE, "1", installed)
    if container == "pyxis":
        words = shlex.split((commands / "calls").read_text())
        first, second = (word for word in words if word.startswith("--container-name="))
        assert first == second
