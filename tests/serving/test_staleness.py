"""What `verify` makes of a gate result, as things change around it."""

import json
import os
import shutil

import pytest

from expspec import api
from expspec.features.serving import fingerprint as serving
from expspec.features.serving.gates import requests as trial
from support.vision import png


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(trial, "SETTLE_SECONDS", 0)


def stale(result):
    assert (result.code, result.json["gates"]["status"], "stale" in result.json["summary"]) == (3, "stale", True)
    assert not result.findings("pass", "requests-in-time")
    return result.json["gates"]["changed"]


def test_a_section_added_after_the_run_changes_no_digest_and_raises_no_alarm(site):
    spec = site.spec(gates={"requests": 3})
    result = site.verify()
    assert api.load(spec).digest == api.load(site.project / "spec.yaml").digest
    assert (result.code, result.rules("warn"), result.rules("deferred")) == (0, set(), {"gates-current"})
    assert {change.kind for change in api.diff(spec, site.run).changes} == {"execution"}


def test_every_file_of_the_serving_code_is_bound(site):
    site.project.write("stand_in.py", "import helper\n" + (site.project / "stand_in.py").read_text())
    for name in ("helper.py", "rules/merge.txt", "out.log"):
        site.project.write(name, "")
    assert site.serve(code="rules", command=[*site.command(), "--log=out.log"]).code == 0
    site.project.write("out.log", "a line")
    for name in ("stand_in.py", "helper.py", "rules/merge.txt"):
        before = (site.project / name).read_text()
        site.project.write(name, before + "# edited\n")
        assert stale(site.verify()) == stale(site.verify(site.run)) == [f"the serving code in {name}"]
        site.project.write(name, before)
    assert (site.verify().code, site.verify().json["gates"]["status"]) == (0, "passed")
    site.project.write("rules/new.txt", "")
    os.remove(site.project / "helper.py")
    assert len(stale(site.verify())) == 2


def test_weights_gates_images_and_hardware_are_bound_and_the_port_is_not(site, monkeypatch):
    gates = {"images": "a.png"}
    site.project.write("a.png", png("red"))
    assert site.serve(gates=gates).code == 0
    assert site.verify(site.spec(gates=gates, port=9000, device="cpu")).code == 0
    assert stale(site.verify(site.spec(gates=gates | {"seconds": 1}))) == ["`serve.gates.seconds`"]
    assert stale(site.verify(site.spec(gates=gates, device="H100"))) == ["the hardware (cpu to H100)"]
    site.spec(gates=gates)
    with monkeypatch.context() as patch:
        patch.setattr(serving, "_processor", lambda: "another CPU")
        assert "to another CPU" in stale(site.verify())[0]
    site.project.write("a.png", png("blue"))
    assert stale(site.verify()) == ["`serve.gates.images`"]
    shutil.copy(site.project / "base/model.safetensors", site.run / "model")
    assert "the weights in model" in site.verify().json["gates"]["changed"]


def test_a_gpus_result_goes_stale_on_another_driver_and_holds_on_a_laptop(site, monkeypatch):
    def machine(line):
        site.project.write("bin/nvidia-smi", f"#!/bin/sh\necho '{line}'\n").chmod(0o755)

    monkeypatch.setenv("PATH", f"{site.project / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    machine("0, GPU-1, NVIDIA A100-SXM4-80GB, 81920 MiB, 580.1")
    assert site.serve(device="H100").code == 2
    machine("0, GPU-1, NVIDIA H100 80GB HBM3, 81559 MiB, 580.1")
    assert site.serve(device="H100", env={"CUDA_VISIBLE_DEVICES": "1"}).code == 2
    assert site.serve(device="H100").json["gates"]["hardware"]["device"] == "NVIDIA H100 80GB HBM3"
    machine("0, GPU-1, NVIDIA H100 80GB HBM3, 81559 MiB, 590.2")
    assert stale(site.verify()) == ["the hardware's driver (580.1 to 590.2)"]
    machine("")
    assert site.verify().code == 0


def test_the_last_check_decides_and_an_earlier_failure_of_the_same_is_named(site):
    assert (site.serve("sick").code, site.verify(site.run).code) == (1, 1)
    without_serve = site.verify(site.project / "spec.yaml")
    assert (without_serve.code, without_serve.rules("warn")) == (0, {"server-stays-healthy"})
    assert stale(site.verify(site.spec("sound"))) == ["`serve.command`"]
    assert (site.serve().code, site.verify().code, site.verify().rules("warn")) == (0, 0, set())
    failed = json.loads((site.run / "gates/2.json").read_text())
    failed["outcomes"][2]["passed"] = False
    (site.run / "gates/9.json").write_text(json.dumps(failed))
    assert (site.verify().code, site.serve().code) == (1, 0)
    assert "failed in 1 of 3 checks" in site.verify().findings("warn")[0]["message"]


def test_a_damaged_result_never_passes(site):
    assert site.serve().code == 0
    path = site.run / "gates/1.json"
    whole = json.loads(path.read_text())
    for damage in ({"outcomes": []}, {"outcomes": whole["outcomes"][:2]}, {"binding": {}}, {"format": 2}):
        path.write_text(json.dumps(whole | damage))
        assert site.verify().code == 3
    path.write_text("{")
    assert site.verify().json["gates"] == {"status": "unreadable"}
