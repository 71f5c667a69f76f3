"""The table of GPUs, and looking names up in it."""

import re

import pytest

from expspec.plan.hardware.gpu_check import Found, judge_gpus
from expspec.plan.hardware.gpus import GIB, GPUS, gpu_named, gpu_of, suggestion
from expspec.spec.loader import load
from support.cli import ROOT, expspec
from support.models import SMALL, planned

REPORTED = {
    "NVIDIA GH200 480GB": "GH200",
    "NVIDIA GH200 144G HBM3e": "GH200-144GB",
    "NVIDIA GB200": "GB200",
    "NVIDIA B300 SXM6 AC": "B300",
    "NVIDIA H200 NVL": "H200-NVL",
    "NVIDIA H800": "H800",
    "NVIDIA A800 80GB PCIe": "A800",
    "NVIDIA RTX A5000": "A5000",
    "NVIDIA RTX 6000 Ada Generation": "RTX6000-Ada",
    "Quadro RTX 6000": "Quadro-RTX6000",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "RTXPRO6000",
    "NVIDIA GeForce RTX 4080 SUPER": "RTX4080",
    "NVIDIA GeForce RTX 3090 Ti": "RTX3090Ti",
    "Tesla P100-PCIE-16GB": "P100",
    "AMD Instinct MI300X VF": "MI300X",
    "AMD Instinct MI250X/MI250": "MI250X",
    "Radeon RX 7900 XTX": "RX7900XTX",
    "NVIDIA A100-SXM4-80GB MIG 3g.40gb": "A100-80GB-MIG-3g.40gb",
    "NVIDIA H200 MIG 2c.3g.71gb": "H200-MIG-3g.71gb",
}


def test_the_docs_give_each_size_with_its_source():
    page = (ROOT / "docs/gpus.md").read_text()
    listed = {}
    for names, sizes, capability, source in re.findall(r"^\| (`.+?) \| ([\d., ]+) \| ([\d.]+) \| (.+) \|$", page, re.M):
        assert source.startswith(("[", "**none**"))
        for name, size in zip(re.findall(r"`(.+?)`", names), sizes.split(", "), strict=True):
            listed[name] = (float(size), capability)
    assert listed == {gpu.name: (round(gpu.memory / GIB, 1), gpu.capability_text) for gpu in GPUS}


def test_each_name_finds_its_own_row():
    assert [gpu_named(gpu.name.lower()) for gpu in GPUS] == list(GPUS)


@pytest.mark.parametrize(("reported", "name"), REPORTED.items())
def test_the_drivers_name_will_do_and_is_accepted_in_the_job(reported, name):
    gpu = gpu_named(reported)
    assert (gpu.name, gpu_named(name.upper())) == (name, gpu)
    assert gpu.is_amd == bool(re.search("AMD|Radeon", reported))
    assert judge_gpus(gpu, [Found(reported, gpu.memory, gpu.capability)], 1).status == "pass"


@pytest.mark.parametrize(
    "name", ["H1000", "RTX4090D", "RTX6000", "A16", "GB10", "RTX 3080 Laptop", "T4 MIG 1g.5gb", "GPU"]
)
def test_no_other_card_is_taken_or_suggested(name):
    assert (gpu_named(name), suggestion(name)) == (None, None)


@pytest.mark.parametrize(
    ("name", "meant"), [("8xH100", "H100"), ("gpu:a100:4", "A100"), ("L4 x 2", "L4"), ("CPUS", "cpu")]
)
def test_the_same_card_with_a_count_is_recognised(name, meant):
    assert suggestion(name) == meant


def test_a_slice_is_told_from_its_card_and_from_other_slices():
    found = Found("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 40448 * 2**20, (9, 0))
    assert gpu_named(found.name).memory == found.memory
    for other in ("H100", "H100-MIG-1g.10gb"):
        finding = judge_gpus(gpu_named(other), [found], 1)
        assert finding.status == "fail" and "`target.device: H100-MIG-3g.40gb`" in finding.fix


@pytest.mark.parametrize(("devices", "warnings"), [(1, 0), (2, 1)])
def test_several_slices_in_one_job(project, devices, warnings):
    result = planned(project, SMALL["llama"], {"target.device": "a100 2g.10gb", "target.devices_per_node": devices})
    assert (result.code, len(result.findings("warn", "device-known"))) == (0, warnings)


def test_kubernetes_is_asked_for_the_makers_resource(project):
    for device, resource in {"MI300X": "amd.com/gpu", "H100": "nvidia.com/gpu"}.items():
        planned(
            project, SMALL["llama"], {"target.device": device, "target.launcher": "kubernetes", "target.image": "x"}
        )
        result = expspec("compile", project / "spec.yaml", "--offline", "--out", project / device)
        assert result.code == 0, result.text
        assert set(re.findall(r"\w+\.com/gpu", (project / device / "kubernetes.yaml").read_text())) == {resource}


def test_a_card_that_a_spec_described_before_it_was_listed_keeps_its_names(project):
    def described(device):
        facts = {"memory_gib": 80, "compute_capability": 8.0}
        return gpu_of(load(project.spec("sft", {"target.device": device, "target.gpu": facts}, pin=False)).spec)

    assert (described("A800-80GB").slurm, described("A800-80GB").skypilot) == ("a800-80gb", "A800-80GB")
    assert described("A100-80GB").slurm == "a100"
