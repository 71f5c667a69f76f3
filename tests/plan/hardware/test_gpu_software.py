"""torch's build, the driver and Triton's compiler: before the queue, and on the node."""

import importlib.machinery
import sys
import types

import pytest
import torch

from expspec.plan.hardware import torch_builds
from expspec.plan.hardware.gpus import GIB, gpu_of
from expspec.plan.hardware.torch_builds import has_kernels, judge_installed
from expspec.runtime import machine
from expspec.runtime.setup import node_checks
from expspec.spec.loader import load
from support.gpu import Machine
from support.models import SMALL, planned

V100 = {"target.device": "V100", "train.precision": "fp16-mixed"}
CU126 = "https://download.pytorch.org/whl/cu126"
CU130_KERNELS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU driver"


@pytest.mark.parametrize(
    ("installed", "changes", "status", "words"),
    [
        ("cpu", {}, "pass", "driver 580"),
        ("cpu", V100, "warn", CU126),
        ("cpu", V100 | {"target.env": {"PIP_EXTRA_INDEX_URL": CU126}}, "pass", "driver 525"),
        ("cpu", V100 | {"target.setup": ["conda activate mine"]}, "deferred", "The job checks"),
        ("cpu", {"target.device": "B200", "target.env": {"PIP_INDEX_URL": CU126}}, "warn", "whl/cu130"),
        ("cpu", {"target.device": "MI300X"}, "warn", "ROCm"),
        ("cu126", V100, "pass", "This Python's"),
        ("cu126", V100 | {"target.launcher": "skypilot"}, "warn", "PIP_EXTRA_INDEX_URL"),
        ("rocm", {}, "warn", "whl/cu130"),
    ],
)
def test_the_build_before_the_queue(project, monkeypatch, installed, changes, status, words):
    monkeypatch.setattr(torch_builds, "installed_build", lambda: ("2.13.0", installed))
    result = planned(project, SMALL["llama"], changes)
    (finding,) = result.findings(rule="torch-supports-gpu")
    assert (result.code, finding["status"]) == (0, status)
    assert words in finding["message"] + (finding.get("fix") or "")


def test_this_pythons_build_is_read_without_importing_it():
    if found := torch_builds.installed_build():
        assert torch.__version__.startswith("{}+{}".format(*found))
    else:
        assert not any(tag in torch.__version__ for tag in ("+cpu", "+cu", "+rocm"))


@pytest.mark.parametrize(
    ("build", "changes", "warns"), [("cpu", {}, True), ("cu130", {}, False), ("cpu", {"target.setup": ["x"]}, False)]
)
def test_a_job_that_will_run_in_this_python(project, monkeypatch, build, changes, warns):
    monkeypatch.setattr(torch_builds, "installed_build", lambda: ("2.13.0", build))
    spec = load(project.spec("sft", {"target.device": "H100"} | changes, pin=False)).spec
    assert (judge_installed(spec) is not None) == warns


@pytest.mark.parametrize(
    ("kernels", "capability", "runs"),
    [
        (CU130_KERNELS, (7, 0), False),
        (CU130_KERNELS, (8, 9), True),
        (CU130_KERNELS, (10, 3), True),
        (["sm_86"], (8, 0), False),
        (["sm_90"], (10, 0), False),
        (["sm_90", "compute_90"], (10, 0), True),
        (["sm_90a"], (9, 0), True),
        (["sm_100a", "compute_100a"], (10, 3), False),
    ],
)
def test_which_kernels_run(kernels, capability, runs):
    assert has_kernels(kernels, capability) == runs


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({"target.image": "python:3.11-slim"}, True),
        ({"target.image": "docker.io/nvidia/cuda:13.0.0-cudnn-runtime-ubuntu24.04"}, True),
        ({"target.image": "python:3.11"}, False),
        ({"target.image": "nvidia/cuda:13.0.0-devel-ubuntu24.04"}, False),
        ({"target.image": "python:3.11-slim", "target.setup": ["apt-get install -y gcc"]}, False),
        ({"target.image": "python:3.11-slim", "stack.trl": "1.14.2"}, False),
    ],
)
def test_an_image_without_a_compiler(project, changes, warns):
    result = planned(project, SMALL["llama"], {"target.launcher": "slurm"} | changes)
    assert bool(result.findings("warn", "triton-can-compile")) == warns


@pytest.fixture
def on_node(project, monkeypatch):
    """The node checks' findings by rule, where torch.cuda reports this card, or raises this error."""

    def check(device, card, *, kernels=CU130_KERNELS, cuda="13.0", hip=None):
        def properties(_=0):
            if isinstance(card, Exception):
                raise card
            return types.SimpleNamespace(total_memory=200 * GIB, **card)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(isinstance(card, dict)))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "init", properties)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: kernels)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        spec = load(project.spec("sft", {"target.device": device}, pin=False)).spec
        record = types.SimpleNamespace(segments=[types.SimpleNamespace(last=lambda _: None)])
        findings = node_checks.check_node(types.SimpleNamespace(spec=spec, record=record), gpu_of(spec))
        return {finding.rule: finding for finding in findings}

    return check


H100 = {"name": "NVIDIA H100 80GB HBM3", "major": 9, "minor": 0}
MI300X = {"name": "AMD Instinct MI300X", "major": 9, "minor": 4, "gcnArchName": "gfx942:sramecc+:xnack-"}


def test_a_build_without_the_gpus_kernels(on_node):
    card = {"name": "Tesla V100-SXM2-16GB", "major": 7, "minor": 0}
    finding = on_node("V100", card)["torch-supports-gpu"]
    assert finding.status == "fail" and "needs sm_70" in finding.message and CU126 in finding.fix
    assert on_node("V100", card, kernels=["sm_70"], cuda="12.6")["torch-supports-gpu"].status == "pass"
    for kernels, status in {"gfx942": "pass", "gfx90a": "fail"}.items():
        assert on_node("MI300X", MI300X, kernels=[kernels], cuda=None, hip="7.1")["torch-supports-gpu"].status == status


@pytest.mark.parametrize(("device", "index"), [("H100", "cu126"), ("B200", "cu129")])
def test_a_driver_that_is_too_old(on_node, device, index):
    (finding,) = on_node(device, RuntimeError(TOO_OLD)).values()
    assert (finding.rule, finding.status) == ("torch-supports-gpu", "fail")
    assert "supports only CUDA 12.8" in finding.message
    assert f"whl/{index}" in finding.fix and "driver to 580" in finding.fix


def test_why_no_gpu_is_seen(on_node):
    assert "Found no NVIDIA driver" in on_node("H100", RuntimeError("Found no NVIDIA driver."))["gpus-present"].message
    assert "is not built for CUDA" in on_node("H100", None, cuda=None)["gpus-present"].fix
    assert "is not built for ROCm" in on_node("MI300X", None)["gpus-present"].fix


@pytest.mark.parametrize(
    ("tools", "is_cached", "status"), [(True, False, "pass"), (False, True, "pass"), (False, False, "fail")]
)
def test_triton_on_the_node(on_node, monkeypatch, tmp_path, tools, is_cached, status):
    def start():
        if not is_cached:
            raise RuntimeError("Failed to find C compiler.")

    triton = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("triton", None))
    triton.driver = types.SimpleNamespace(active=types.SimpleNamespace(get_current_target=start))
    for name in ("triton", "triton.runtime"):
        monkeypatch.setitem(sys.modules, name, triton)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(machine.sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    for name in ("gcc", "Python.h") if tools else ():
        (tmp_path / name).touch(0o755)
    finding = on_node("H100", H100)["triton-can-compile"]
    assert finding.status == status
    assert (f"no C compiler and no Python.h in {tmp_path}" in finding.message) == (status == "fail")


def test_the_job_stops_before_it_loads_a_model(project):
    stand_in = Machine.stand_in()
    before = "import torch, transformers\ntorch.cuda.get_arch_list = lambda: ['sm_70']\n"
    before += "transformers.PreTrainedModel.from_pretrained = None"
    run = stand_in.train(stand_in.spec(project, "sft"), before=before)
    assert [event["finding"]["rule"] for event in run.record.events("stop")] == ["torch-supports-gpu"]
    assert "torch-supports-gpu" in run.verify().rules("fail")
