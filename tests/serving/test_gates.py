"""The gates against a stand-in server, which can be told to fail in each way."""

import base64
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from expspec.features.serving.gates import requests as trial
from expspec.features.serving.gates.processes import Program, free_ports
from expspec.features.serving.gates.replies import fault_of
from expspec.spec.serve import Gates
from support.cli import expspec
from support.vision import png


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(trial, "SETTLE_SECONDS", 0.01)


def gone(site):
    """Whether every process that the stand-in noted has ended, given a moment."""
    for _ in range(100):
        live = [p for p in psutil.process_iter(["status"]) if p.pid in {facts["pid"] for facts in site.seen("pid")}]
        if all(process.info["status"] == psutil.STATUS_ZOMBIE for process in live):
            return True
        time.sleep(0.05)
    return False


def test_the_load_has_the_size_concurrency_prompt_and_images_asked_for(site):
    site.project.write("a.png", png("red"))
    site.project.write("b.png", png("blue"))
    gates = {"requests": 7, "concurrency": 3, "prompt": "What changed?", "images": ["a.png", "b.png"]}
    result = site.serve("slow", gates=gates)
    requests = site.seen("request")
    assert (result.code, len(requests), max(facts["active"] for facts in requests)) == (0, 7, 3)
    system, user = requests[0]["request"]["messages"]
    assert (system["content"], user["content"][2]["text"]) == ("w50 w51", "What changed?")
    sent = [part["image_url"]["url"].removeprefix("data:image/png;base64,") for part in user["content"][:2]]
    assert list(map(base64.b64decode, sent)) == [png("red"), png("blue")]
    (started,) = site.seen("pid")
    assert (started["arguments"], started["offline"]) == ([str(site.run / "model")], "1")
    assert result.json["gates"]["figures"]["seconds"] >= 0.9 and gone(site)


@pytest.mark.parametrize(
    ("mode", "gates", "rules", "words"),
    [
        ("crashes", {}, {"server-starts"}, "exited with code 3"),
        ("loading", {"startup_seconds": 2}, {"server-starts"}, "not healthy within 2 s"),
        ("empty", {}, {"replies-well-formed"}, "8 of 8 replies failed. The first is empty"),
        ("garbled", {}, {"replies-well-formed"}, "1 of 8 replies failed. The first is not a chat completion"),
        ("sound", {"reply": "json"}, {"replies-well-formed"}, "is not JSON: “hello”"),
        ("redirects", {}, {"replies-well-formed"}, "status 307"),
        ("sick", {}, {"server-stays-healthy"}, "status 503"),
        ("dies", {}, {"requests-in-time", "server-stays-healthy"}, "2 were answered"),
        ("hangs", {"seconds": 0.2}, {"requests-in-time", "replies-well-formed"}, "0 were answered"),
    ],
)
def test_each_fault_fails_its_gate_and_then_verify(site, monkeypatch, mode, gates, rules, words):
    monkeypatch.setattr(trial, "OVERTIME_SECONDS", 0)
    result = site.serve(mode, gates=gates)
    assert (result.code, result.rules("fail"), words in result.json["summary"]) == (1, rules, True)
    assert (site.verify().code, site.verify().rules("fail")) == (1, rules)
    assert {facts["path"] for facts in site.seen("path")} <= {"/v1/chat/completions"} and gone(site)


def test_json_replies_pass_through_a_proxy(site):
    result = site.serve("json", proxy=site.command("proxy", "{upstream}"), gates={"reply": "json", "requests": 2})
    assert (result.code, [facts["mode"] for facts in site.seen("request")]) == (0, ["proxy", "json"] * 2)
    assert gone(site)


def test_a_healthy_proxy_does_not_hide_a_sick_server(site):
    result = site.serve("sick", proxy=site.command("proxy", "{upstream}"), gates={"requests": 1})
    assert result.rules("fail") == {"server-stays-healthy"}


@pytest.fixture
def bystander():
    """A listening socket of the test's own, which the gates must leave alone."""
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        other.setblocking(False)
        yield other
        with pytest.raises(BlockingIOError):
            other.accept()


def test_a_port_that_is_taken_is_refused(site, bystander):
    bystander.listen()
    result = site.serve("sound", "--port", bystander.getsockname()[1])
    assert (result.code, "cannot be used" in result.err, site.seen("pid")) == (2, True, [])


def test_a_port_that_another_takes_during_start_up_gets_no_request(site):
    (port,) = free_ports([None])
    with socket.socket() as other:

        def take():
            for _ in range(200):
                if site.seen("pid"):
                    other.bind(("127.0.0.1", port))
                    return other.listen()
                time.sleep(0.02)

        taking = threading.Thread(target=take)
        taking.start()
        result = site.serve("deaf", port=port, gates={"startup_seconds": 2})
        taking.join()
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert result.rules("fail") == {"server-starts"}


def test_a_proxy_in_the_environment_is_not_used(site, bystander, monkeypatch):
    bystander.listen()
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{bystander.getsockname()[1]}")
    assert site.serve(gates={"startup_seconds": 20, "seconds": 20}).code == 0


def test_a_server_seen_on_every_address_is_stopped_untested(site, monkeypatch):
    monkeypatch.setattr(Program, "addresses", lambda self: {"0.0.0.0"})
    result = site.serve()
    assert (result.rules("fail"), site.seen("request"), site.verify().code) == ({"server-on-loopback"}, [], 1)


def test_it_stops_the_servers_children_and_no_other_process(site):
    with subprocess.Popen(["sleep", "60"]) as other:
        try:
            assert site.serve("forks").code == 0
            assert (len(site.seen("pid")), gone(site), other.poll()) == (2, True, None)
        finally:
            other.kill()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_check_leaves_no_server_and_no_result(site, ending):
    command = [sys.executable, "-m", "expspec", "serve", site.spec("hangs"), site.run]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        assert any(line.startswith("Sending") for line in process.stderr)
        process.send_signal(ending)
        assert "Traceback" not in process.stderr.read()
    assert (process.returncode != 0, gone(site), list(site.run.glob("gates/*.json"))) == (True, True, [])


def test_the_log_keeps_no_credential(site, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-value-of-1234")
    assert site.serve().code == 0
    assert (site.run / "gates/1.log").read_text() == "token [redacted]\n"


def test_weights_other_than_the_trained_ones_are_not_served(site):
    (site.run / "model/model.safetensors").write_bytes((site.project / "base/model.safetensors").read_bytes())
    result = site.serve()
    assert (result.code, result.rules("fail"), site.seen("pid")) == (1, {"files-unchanged"}, [])


def test_an_adapter_is_merged_once_and_proved_each_time(site_of):
    site = site_of(lora={"rank": 4})
    merged = site.run / "gates/merged"
    assert (site.serve().code, site.serve().code, site.seen("pid")[1]["arguments"]) == (0, 0, [str(merged)])
    assert (site.verify().code, expspec("audit", site.run).code) == (0, 0)
    (merged / "model.safetensors").write_bytes((site.project / "base/model.safetensors").read_bytes())
    os.remove(merged / "SHA256SUMS")
    assert site.verify().json["gates"]["changed"] == ["the weights in gates/merged"]
    assert (site.serve().code, len(site.seen("pid"))) == (1, 2)


def test_an_adapter_can_be_served_on_its_base(site_of):
    site = site_of(lora={"rank": 4})
    assert site.serve(adapter="separate", command=[*site.command(), "{base}"]).code == 0
    adapter, base = site.seen("pid")[0]["arguments"]
    assert (adapter, os.path.basename(base)) == (str(site.run / "model"), "base")


@pytest.mark.parametrize(
    ("serve", "words"),
    [
        ({"command": ["no-such-server", "{model}", "{port}"]}, "no program `no-such-server`"),
        ({"code": ["absent.py"]}, "absent.py does not exist"),
        ({"gates": {"images": ["system.txt"]}}, "not an image file"),
        ({"device": "V100"}, "needs 1 V100"),
    ],
)
def test_what_is_missing_is_named_and_leaves_no_result(site, serve, words):
    result = site.serve(**serve)
    assert (result.code, words in result.err, (site.run / "gates").exists()) == (2, True, False)


def test_it_needs_a_serve_section_and_the_specs_own_run(site):
    other = site.project.spec("sft", {"serve": {}}, name="other.yaml")
    for spec, run, words in (
        (site.project / "spec.yaml", site.run, "no `serve` section"),
        (other, site.run, "another experiment"),
        (other, site.project / "base", "not a run"),
    ):
        result = expspec("serve", spec, run)
        assert (result.code, words in result.err) == (2, True)


@pytest.mark.parametrize(
    ("choices", "fault"),
    [
        ([{"message": {"content": None, "tool_calls": [{"function": {"arguments": "{}"}}]}}], None),
        ([{"message": {"content": None}, "finish_reason": "length"}], "is empty, and was cut off at the token limit"),
        ([{"message": {"content": "1"}}, {"message": {"content": ""}}], "is empty"),
        ([], "is empty"),
        ([{"message": {"content": "NaN"}}], "is not JSON: “NaN”"),
    ],
)
def test_replies(choices, fault):
    assert fault_of(200, json.dumps({"choices": choices}).encode(), Gates(reply="json")) == fault
