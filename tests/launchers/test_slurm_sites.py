"""Slurm as sites run it, on a real Slurm with stand-in ranks: allocations, a folder's one job, and the time limit."""

import os
import signal

import pytest

from expspec import api
from support import slurm
from support.launching import EXPSPEC, HOSTILE, Started, compiled, finished, gated, noted, stand_ins, until
from support.record import read_record

SLURM = {"target.launcher": "slurm"}
HELD = SLURM | {"target.slurm.options": {"hold": None}}
SERVER = {"target": {"device": "H100", "launcher": "slurm", "vllm": {"mode": "server"}}}


@pytest.fixture(scope="module")
def running():
    with slurm.cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()


@pytest.fixture
def gates(tmp_path):
    (tmp_path / "gates").mkdir()
    return tmp_path / "gates"


@pytest.fixture
def variables(tmp_path, gates):
    return gated(gates, stand_ins(tmp_path / "stand-ins")) | {"EXPSPEC_VERIFY": 0}


def signal_time_limit(cluster, job):
    cluster.call("scancel", "--batch", "--signal=USR1", job)


@pytest.mark.parametrize(
    ("around", "nodes", "cpus"),
    [
        ("srun --nodes=1 --ntasks=1 --cpus-per-task=4", 1, "4"),
        ("salloc --nodes=2 --exclusive", 2, "32"),
        pytest.param("salloc --nodes=1 --ntasks=4 --cpus-per-task=2", 1, "8", marks=pytest.mark.slow),
    ],
)
def test_inside_an_allocation_the_ranks_get_all_of_it(cluster, project, variables, around, nodes, cpus):
    bundle, run = compiled(project.spec("sft", SLURM | {"target.nodes": nodes})), project / "run"
    result = finished(*cluster.inside, *around.split(), "bash", bundle / "launch.sh", run, env=variables)
    assert result.code == 0 and "Running inside Slurm job" in result.err, result.text
    assert [noted(run, rank)["environment"]["SLURM_CPUS_ON_NODE"] for rank in range(nodes)] == [cpus] * nodes
    assert not (run / "slurm.job").exists()  # the allocation outlives the run, and must not hold its folder


@pytest.mark.slow
def test_a_job_that_is_queued_from_an_allocation_inherits_nothing_of_it(cluster, project, variables):
    changes = {"target": {"device": "H100", "devices_per_node": 2, "launcher": "slurm"}}
    changes["target.slurm"] = {"gpu_flag": "gpus-per-node", "srun_options": {"job-name": HOSTILE}}
    changes["target.setup"] = 'export LEAKED="${SLURM_RESTART_COUNT:-}${SLURM_STEP_ID:-}${EXPSPEC_SUBMIT:-}"'
    spec, run = project.spec("sft", changes), project / "run"
    shell = [*cluster.inside, "srun", "--mem=1G", "env", "SLURM_RESTART_COUNT=2"]
    result = finished(*shell, *EXPSPEC, "run", spec, "--run-dir", run, "--detach", "--json", env=variables)
    assert result.code == 0 and result.json["summary"].startswith("Submitted, and not yet verified"), result.text
    assert (result.json["job"], result.json["run_dir"]) == ((run / "slurm.job").read_text().strip(), str(run))
    assert cluster.ended(result.json["job"])["TresPerNode"] == "gres:gpu:h100:2"
    seen = noted(run)["environment"]
    assert (seen["SLURM_JOB_ID"], seen["LEAKED"], seen["CUDA_VISIBLE_DEVICES"]) == (result.json["job"], "", "0,1")
    assert seen["SLURM_JOB_NAME"] == HOSTILE


def test_a_job_that_plain_sbatch_queued_holds_its_folder(cluster, project, variables):
    spec, run = project.spec("sft", HELD), project / "my runs/a"
    bundle = compiled(spec)
    first = cluster.sbatch("bundle/job.sbatch", "my runs/a", env=variables | {"STAND_IN": "waits"}, cwd=project.folder)
    refused = finished(*cluster.inside, "bash", bundle / "launch.sh", run)
    assert refused.code == 2 and f"belongs to Slurm job {first}" in refused.err and not run.exists()

    with Started(*cluster.inside, *EXPSPEC, "run", spec, "--run-dir", run, "--resume") as follower:
        follower.reaches(lambda: f"Following Slurm job {first}" in follower.err)
        assert cluster.queue() == [first]
        cluster.call("scontrol", "release", first)
        follower.reaches(run / "node-0.json")
        assert (run / "slurm.job").read_text() == f"{first}\n"

        second = cluster.sbatch(bundle / "job.sbatch", run, "--resume", env=variables, cwd=project.folder)
        cluster.call("scontrol", "release", second)
        assert cluster.ended(second)["ExitCode"] == "2:0"
        assert f"belongs to Slurm job {first}" in (project / f"slurm-{second}.out").read_text()
        assert len(read_record(run).segments) == 1 and (run / "slurm.job").read_text() == f"{first}\n"
        cluster.call("scancel", first)
        assert "ended as CANCELLED" in follower.result().err
    assert cluster.job(first)["Restarts"] == "0"


@pytest.mark.slow
def test_a_job_that_is_refused_leaves_no_folder(cluster, project, variables):
    bundle = compiled(project.spec("sft", SLURM))
    project.write("pairs.jsonl", "")
    job = cluster.sbatch(bundle / "job.sbatch", project / "run", env=variables, cwd=project.folder)
    assert cluster.ended(job)["ExitCode"] == "1:0" and not (project / "run").exists()


@pytest.mark.parametrize(
    "moment", ["prepare", *(pytest.param(name, marks=pytest.mark.slow) for name in ("setup", "rendezvous", "server"))]
)
def test_the_signal_requeues_a_job_whose_ranks_have_not_started(cluster, project, variables, gates, moment):
    changes = SERVER if moment == "server" else SLURM | {"target.nodes": 2}
    if moment == "setup":
        changes = changes | {"target.setup": '"$EXPSPEC_PYTHON" -c pass setup'}
    gate = gates / {"rendezvous": "node"}.get(moment, moment)
    gate.with_suffix(".closed").touch()
    bundle, run = compiled(project.spec("grpo", changes)), project / "run"
    job = cluster.sbatch(bundle / "job.sbatch", run, env=variables | {"STAND_IN_SERVER": "hangs"}, cwd=project.folder)
    until((run / "vllm.log" if moment == "server" else gate.with_suffix(".reached")).exists, moment)
    signal_time_limit(cluster, job)
    if moment == "rendezvous":
        until((run / "stop-requested").exists, "the request")
    gate.with_suffix(".closed").unlink()
    cluster.requeued(job)
    assert read_record(run).last("pause")["step"] == 0 and not (run / "node-0.json").exists()


@pytest.mark.slow
def test_the_signal_does_not_end_the_verdict(cluster, project, variables, gates):
    (gates / "verify.closed").touch()
    bundle, log = compiled(project.spec("sft", SLURM)), project / "log"
    job = cluster.sbatch("-o", log, bundle / "job.sbatch", project / "run", env=variables | {"EXPSPEC_VERIFY": 1})
    until((gates / "verify.reached").exists, "verify")
    signal_time_limit(cluster, job)
    (gates / "verify.closed").unlink()
    assert [cluster.ended(job)[key] for key in ("ExitCode", "Restarts")] == ["1:0", "0"]
    assert "ended at step 0" in log.read_text()  # the stand-in saved no model, and that is the verdict


@pytest.mark.slow
def test_a_job_that_reaches_its_limit_is_requeued(cluster, project, variables, gates):
    """The limit comes while one job prepares, one is in a long step or export, and two verify. One of those failed."""
    bundle, jobs = compiled(project.spec("sft", SLURM | {"target.slurm.time": "01:00:00"})), {}
    for name, gate in {"ranks": None, "verified": "verify", "failed": "verify", "preparing": "prepare"}.items():
        (gates / f"{gate}.closed").touch()
        (gates / f"{gate}.reached").unlink(missing_ok=True)
        own = {"EXPSPEC_VERIFY": 1, "STAND_IN": {"ranks": "hangs", "verified": "waits"}.get(name, "")}
        jobs[name] = cluster.sbatch(bundle / "job.sbatch", project / name, env=variables | own, cwd=project.folder)
        if own["STAND_IN"]:
            until((project / name / "node-0.json").exists, "the ranks")
        if name == "verified":
            (project / name / "model").mkdir()
            (project / name / "stop-requested").touch()
        until(lambda gate=gate: gate is None or (gates / f"{gate}.reached").exists(), name)
    for job in jobs.values():
        cluster.call("scontrol", "update", f"JobId={job}", "EndTime=now+2")
    assert [cluster.ended(jobs["failed"])[key] for key in ("JobState", "Restarts")] == ["TIMEOUT", "0"]
    for name in ("preparing", "verified", "ranks"):
        until(lambda name=name: "Requeueing" in (project / f"slurm-{jobs[name]}.out").read_text(), name, 60)
        if name == "ranks":
            os.kill(noted(project / name)["pid"], signal.SIGKILL)  # before Slurm's KillWait
        cluster.requeued(jobs[name])


@pytest.mark.slow
def test_a_job_that_never_saves_is_not_requeued_for_ever(cluster, project, variables):
    changes = SLURM | {"target.nodes": 2, "target.setup": "kill -USR1 $$"}
    job = cluster.sbatch(
        "-o", project / "log", compiled(project.spec("sft", changes)) / "job.sbatch", project / "run", env=variables
    )
    cluster.requeued(job, times=2)
    assert cluster.ended(job)["Restarts"] == "2"
    assert "3 times without saving a checkpoint" in (project / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["slurm", "local"])
def test_a_studys_array_holds_its_folders_and_requeues_one_task(cluster, project, variables, launcher):
    project.spec("sft", {"target.launcher": launcher})
    study = project.write("study.yaml", "expspec: 1\nstudy: seeds\nbase: spec.yaml\nseeds: [0, 1]\n")
    assert api.compile(study, project / "out").verdict == "pass"
    waiting, runs = variables | {"STAND_IN": "waits"}, project / "runs"
    array = cluster.sbatch("--hold", "out/array.sbatch", "runs", env=waiting, cwd=project.folder)
    if launcher == "slurm":
        result = finished(*cluster.inside, *EXPSPEC, "run", study, "--run-dir", runs, "--resume", "--detach", "--json")
        assert [run["job"] for run in result.json["runs"]] == [f"{array}_0", f"{array}_1"], result.text
    cluster.call("scontrol", "release", array)
    until(lambda: all((runs / name / "node-0.json").exists() for name in ("s0", "s1")), "the tasks")
    assert (runs / "s1/slurm.job").read_text() == f"{array}_1\n"
    again = cluster.sbatch("out/array.sbatch", "runs", env=waiting, cwd=project.folder)
    assert [cluster.ended(f"{again}_{task}")["ExitCode"] for task in (0, 1)] == ["2:0", "2:0"]
    signal_time_limit(cluster, f"{array}_1")
    cluster.requeued(f"{array}_1")
    assert [cluster.job(f"{array}_0")[key] for key in ("JobState", "Restarts")] == ["RUNNING", "0"]
