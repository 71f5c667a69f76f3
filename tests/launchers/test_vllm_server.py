"""The launcher's part in server mode, with a stand-in for vLLM: start it, wait for it, and stop it."""

import json
import os
import signal
import urllib.request

import pytest

from expspec.runtime.processes import free_port
from support.launching import HOSTILE, Started, compiled, finished, is_gone, noted, stand_ins, until
from support.record import read_record

TARGET = {"device": "H100", "devices_per_node": 2, "vllm": {"mode": "server", "tensor_parallel": 2}}


@pytest.fixture
def variables(tmp_path):
    return stand_ins(tmp_path / "stand-ins") | {"STAND_IN": "waits", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}


def _launch(project, changes=None):
    bundle = compiled(project.spec("grpo", {"target": TARGET, **(changes or {})}))
    return ["bash", bundle / "launch.sh", project / HOSTILE], project / HOSTILE


def _server(run):
    log = run / "vllm.log"
    return json.loads(log.read_text().splitlines()[0]) if log.exists() and "\n" in log.read_text() else None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_the_server_has_its_own_gpus_on_loopback_and_ends_with_the_job(project, variables, number):
    command, run = _launch(project)
    with Started(*command, env=variables | {"EXPSPEC_VERIFY": 0}) as job:
        job.reaches(run / "node-0.json")
        server, trainer = _server(run), noted(run)
        url = trainer["environment"]["EXPSPEC_VLLM_URL"]
        assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health").status == 200
        job.signal_group(number)
        assert "Traceback" not in job.result().err
    assert server["arguments"][:2] == ["serve", str(project / "base")]
    assert url == "http://{1}:{3}".format(*server["arguments"][-4:]) and url.startswith("http://127.0.0.1:")
    assert (trainer["environment"]["CUDA_VISIBLE_DEVICES"], server["gpus"]) == ("4,5", "6,7")
    assert (run / "stop-requested").exists() == (number != signal.SIGKILL)
    until(lambda: is_gone(server["pid"]) and is_gone(trainer["pid"]), "both to end", 60)


@pytest.mark.parametrize(
    ("changes", "fault", "said"),
    [
        ({}, {"STAND_IN_SERVER": "crashes"}, "CUDA out of memory"),
        ({"trl.vllm_server_timeout": 0.5}, {"STAND_IN_SERVER": "hangs"}, "did not answer within 0.5 seconds"),
        ({}, {"CUDA_VISIBLE_DEVICES": "0,1"}, "needs 4 GPUs"),
    ],
)
def test_a_server_that_does_not_start_is_the_verdict(project, variables, changes, fault, said):
    command, run = _launch(project, changes)
    result = finished(*command, env=variables | fault)
    assert result.code == 1 and "vllm-server-runs" in result.out and said in result.out, result.text
    assert not (run / "node-0.json").exists()


def test_a_stop_while_the_server_starts_is_no_failure(project, variables):
    command, run = _launch(project)
    with Started(*command, env=variables | {"STAND_IN_SERVER": "hangs"}) as job:
        job.reaches(lambda: _server(run))
        job.process.terminate()
        assert job.result().code == 3
    assert is_gone(_server(run)["pid"])


@pytest.mark.slow
def test_a_server_lost_on_its_own_node_ends_every_node(project, variables):
    command, run = _launch(project, {"target.nodes": 2})
    variables |= {"EXPSPEC_MAIN_HOST": "127.0.0.1", "EXPSPEC_MAIN_PORT": free_port("") - 1}
    first, second, third = (Started(*command, env=variables | {"EXPSPEC_NODE_RANK": rank}) for rank in range(3))
    with first, second, third:
        first.reaches(run / "node-0.json")
        second.reaches(run / "node-1.json")
        assert noted(run)["environment"]["CUDA_VISIBLE_DEVICES"] == "4,5,6,7" and _server(run)["gpus"] == "4,5"
        os.kill(_server(run)["pid"], signal.SIGKILL)
        assert third.result().code == 1
        (run / "stop-requested").touch()  # as real ranks would, the stand-ins end soon after
        assert (first.result().code, second.result().code) == (1, 0)
    assert read_record(run).last("stop")["rule"] == "vllm-server-runs"
    assert not (run / "node-2.json").exists()
