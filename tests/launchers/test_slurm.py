"""Rendered jobs on a real Slurm of two nodes."""

import json
import signal

import pytest

from expspec import api
from expspec.bundle.launchers.slurm import sbatch_lines
from support import slurm
from support.launching import EXPSPEC, HOSTILE, Started, compiled, finished, held_spec, noted, program, stand_ins
from support.project import Project
from support.record import read_record

TWO_NODES = {"target.launcher": "slurm", "target.nodes": 2}


@pytest.fixture(scope="module")
def cluster():
    with slurm.cluster() as running:
        yield running


def _job_of(run):
    return (run / "slurm.job").read_text().strip()


def test_a_job_on_two_nodes_trains_is_requeued_resumes_and_verifies(cluster, tmp_path, tiny_model):
    project = Project.create(tmp_path / HOSTILE / "project", tiny_model)
    spec, run = held_spec(project, {"name": HOSTILE}), tmp_path / HOSTILE / "run"
    site = project.write("site.yaml", "launcher: slurm\nnodes: 2\nslurm: {partition: gpu, time: '01:00:00'}\n")
    command = [*cluster.inside, *EXPSPEC, "run", spec, "--target", site, "--run-dir", run, "--json"]
    with Started(*command, env={"HOLD_AFTER": 1}, cwd=tmp_path) as follower:
        follower.reaches(run / "held-1")
        cluster.call("scancel", "--batch", "--signal=USR1", _job_of(run))
        cluster.requeued(_job_of(run))
        result = follower.result()
    assert result.code == 0, result.text
    assert result.json["updates"] == {"steps": 4, "applied": 4, "effective": 4}
    assert result.json["segments"] == [{"resumed_from": 0, "steps": 2}, {"resumed_from": 2, "steps": 2}]
    assert read_record(run).last("begin")["observed"]["target.nodes"] == 2
    assert "Saved step 2" in result.err and "step 4/4" in result.err
    job = cluster.job(_job_of(run))
    assert (job["JobState"], job["ExitCode"], job["Restarts"], job["NodeList"]) == ("COMPLETED", "0:0", "1", "n[1-2]")
    assert "4 effective updates" in (run / "slurm.log").read_text()
    assert not list(tmp_path.rglob("PWNED"))


@pytest.mark.slow
def test_the_time_limit_requeues_and_scancel_saves(cluster, project):
    """Slurm looks at time limits twice a minute, and may send the signal a minute early."""
    limit = {"target.slurm": {"time": "00:10:00", "save_seconds": 450}}
    spec, run = held_spec(project, TWO_NODES | limit), project / "run"
    with Started(*cluster.inside, "bash", compiled(spec) / "launch.sh", run, env={"HOLD_AFTER": "0 1"}) as follower:
        follower.reaches(run / "slurm.job")
        cluster.requeued(_job_of(run))
        follower.reaches(run / "held-1")
        cluster.call("scancel", _job_of(run))
        result = follower.result()
    assert result.code == 3 and "CANCELLED" in result.err
    assert [event["step"] for event in read_record(run).events("pause")] == [1, 2], result.err


def test_a_gpu_job_gets_its_allocation_and_a_server_on_the_other_node(cluster, project, tmp_path):
    changes = {
        "target": {"device": "H100", "devices_per_node": 2, "launcher": "slurm", "ram_gib": 3, "env": {"ODD": HOSTILE}},
        "target.vllm": {"mode": "server", "tensor_parallel": 2, "own_node": True},
        "target.slurm": {"modules": [HOSTILE, "cuda/13"], "options": {"comment": HOSTILE + " # \\", "exclusive": None}},
    }
    bundle, run = compiled(project.spec("grpo", changes), tmp_path / HOSTILE), tmp_path / "run"
    module = {"BASH_FUNC_module%%": '() { export LOADED="$*"; }'}
    submit = ["sbatch", "--parsable", "--wait", f"--output={tmp_path}/log", bundle / "job.sbatch", run]
    result = finished(*cluster.inside, *submit, env=stand_ins(tmp_path / "stand-ins") | module, cwd=tmp_path)
    assert result.code == 1, (tmp_path / "log").read_text()  # the stand-in saved no model, and that is the verdict

    job = cluster.job(result.out.strip())
    assert (job["NumNodes"], job["TresPerNode"], job["MinMemoryNode"]) == ("2", "gres:gpu:h100:2", "3G")
    assert f"Comment={HOSTILE} # \\" in cluster.call("scontrol", "show", "job", result.out.strip())
    seen = noted(run)["environment"]
    assert (seen["ODD"], seen["LOADED"]) == (HOSTILE, f"load {HOSTILE} cuda/13")
    server = json.loads((run / "vllm.log").read_text().splitlines()[0])
    assert seen["EXPSPEC_VLLM_URL"].endswith(f":{server['arguments'][-1]}")
    assert seen["CUDA_VISIBLE_DEVICES"] == server["gpus"] == "0,1"
    assert not (run / "node-1.json").exists() and not list(tmp_path.rglob("PWNED"))


def test_a_queued_job_outlives_its_follower_and_reports_its_own_refusal(cluster, project):
    spec = project.spec("grpo", TWO_NODES | {"target.slurm.options": {"hold": None}})
    run = project / "back\\slash %j"
    command = [*cluster.inside, *EXPSPEC, "run", spec, "--run-dir", run, "--json"]
    with Started(*command) as follower:
        follower.reaches(lambda: "is pending (JobHeldUser)" in follower.err)
        follower.signal_group(signal.SIGINT)
        result = follower.result()
    assert result.code == 3 and "still queued or running" in result.json["findings"][0]["message"]
    second = finished(*command)
    assert second.code == 2 and f"belongs to Slurm job {_job_of(run)}" in second.err

    with Started(*command, "--resume") as follower:
        follower.reaches(lambda: "Following" in follower.err)
        project.rows("prompts.jsonl", [{"prompt": "w1"}] * 16)
        cluster.call("scontrol", "release", _job_of(run))
        result = follower.result()
    assert result.code == 1 and "pin-holds" in result.rules("fail"), result.text
    assert cluster.job(_job_of(run))["ExitCode"] == "1:0"
    assert "pin-holds" in (run / "slurm.log").read_text()


def test_what_slurm_refuses_is_said_at_once(cluster, project):
    spec = project.spec("grpo", TWO_NODES | {"target.slurm.partition": "none-such"})
    result = finished(*cluster.inside, "bash", compiled(spec) / "launch.sh", project / "run")
    assert result.code == 2 and "invalid partition" in result.err and "Traceback" not in result.err


def test_a_bundle_runs_inside_another_scripts_allocation_and_in_a_container(cluster, project, tmp_path):
    spec = project.spec("grpo", TWO_NODES | {"target.image": HOSTILE, "target.slurm.mounts": "/data sets"})
    bundle, run = compiled(spec), tmp_path / "run-7"
    lines = sbatch_lines(api.load(spec).spec, {"array": "7", "output": tmp_path / "log"})
    script = program(tmp_path / "array", "\n".join([*lines, f'bash {bundle}/launch.sh run-"$SLURM_ARRAY_TASK_ID"']))
    program(tmp_path / "bin/apptainer", 'export BOUND=$3 IMAGE=$4; shift 4; exec "$@"')
    variables = stand_ins(tmp_path / "stand-ins") | {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
    result = finished(*cluster.inside, "sbatch", "--wait", script, env=variables, cwd=tmp_path)
    assert result.code == 1, (tmp_path / "log").read_text()
    for rank in (0, 1):
        seen, arguments = noted(run, rank)["environment"], noted(run, rank)["arguments"]
        assert arguments[arguments.index("--machine_rank") :][:4] == [
            "--machine_rank",
            str(rank),
            "--main_process_ip",
            "n1",
        ]
        assert (seen["IMAGE"], seen["BOUND"]) == (HOSTILE, f"{bundle}:{bundle},{run}:{run},/data sets:/data sets")
