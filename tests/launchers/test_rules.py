"""What is refused or warned of before the queue, and what a target asks a scheduler for."""

import shutil

import pytest

from expspec import api
from expspec.plan.allocation import Allocation, allocation
from expspec.plan.requirements import needed
from expspec.sources.inputs import Inputs
from support.hub import serving
from support.launching import EXPSPEC, compiled, finished, stand_ins
from support.models import QWEN3_8B, planned

GPUS = {"device": "H100", "devices_per_node": 4}
SLURM, SKYPILOT = GPUS | {"launcher": "slurm"}, GPUS | {"launcher": "skypilot"}
COLOCATE, SERVER = GPUS | {"vllm": {}}, GPUS | {"vllm": {"mode": "server", "tensor_parallel": 2}}
UNCORRECTED = {"trl.vllm_importance_sampling_correction": False}
LAUNCHER, VLLM, SURVIVES = "launcher-settings-apply", "vllm-settings-apply", "run-survives-interruption"
CONTAINER, TRACKER = "container-has-inputs", "tracker-has-credentials"
IMAGE = SLURM | {"image": "/images/job.sif"}


@pytest.mark.parametrize(
    ("target", "changes", "status", "rule", "field"),
    [
        (GPUS | {"slurm": {"partition": "gpu"}}, {}, "fail", LAUNCHER, "target.slurm"),
        (GPUS | {"image": "x"}, {}, "fail", LAUNCHER, "target.image"),
        (SLURM | {"storage": "/x"}, {}, "fail", LAUNCHER, "target.storage"),
        (SLURM | {"slurm": {"options": {"nodes": 3}}}, {}, "fail", LAUNCHER, "target.slurm.options.nodes"),
        (SLURM | {"slurm": {"options": {"output": "x"}}}, {}, "fail", LAUNCHER, "target.slurm.options.output"),
        (SLURM | {"slurm": {"mounts": "/x"}}, {}, "fail", LAUNCHER, "target.slurm"),
        *(
            (SLURM | {"slurm": settings}, {}, "fail", LAUNCHER, f"target.slurm.{field}")
            for settings, field in (
                ({"options": {"gpus-per-node": 4}}, "options.gpus-per-node"),
                ({"gpu_flag": "gpus-per-node", "options": {"gres": "gpu:4"}}, "options.gres"),
                ({"gpu_flag": "gpus-per-node", "gres": "tmp:9G,gpu"}, "gres"),
                ({"gpu_flag": "none", "gres": "gpu"}, "gres"),
                ({"srun_options": {"ntasks": 8}}, "srun_options.ntasks"),
                ({"srun_options": {"exclusive": None}}, "srun_options.exclusive"),
            )
        ),
        (
            SLURM | {"ram_gib": 9},
            {"target.slurm.options.mem-per-gpu": "9G"},
            "fail",
            LAUNCHER,
            "target.slurm.options.mem-per-gpu",
        ),
        (IMAGE | {"slurm": {"mounts": "/a:/b"}}, {}, "fail", LAUNCHER, "target.slurm.mounts"),
        (IMAGE | {"offline": True, "image": "docker://org/image"}, {}, "warn", CONTAINER, "target.image"),
        (
            IMAGE | {"offline": True, "image": "org/image", "slurm": {"container": "pyxis"}},
            {},
            "warn",
            CONTAINER,
            "target.image",
        ),
        (
            IMAGE | {"env": {"HF_HOME": "/scratch-2/hf"}, "slurm": {"mounts": "/scratch"}},
            {},
            "warn",
            CONTAINER,
            "target.env.HF_HOME",
        ),
        (SLURM | {"checkpoint_minutes": 0}, {}, "warn", SURVIVES, "target.checkpoint_minutes"),
        (SLURM, {"trl.save_only_model": True}, "warn", SURVIVES, "trl.save_only_model"),
        (SKYPILOT, {"logging.report_to": "wandb"}, "warn", TRACKER, "logging.report_to"),
        (GPUS | {"env": {"RANK": 0}}, {}, "fail", LAUNCHER, "target.env.RANK"),
        (GPUS | {"env": {"run_dir": "x"}}, {}, "fail", LAUNCHER, "target.env.run_dir"),
        (GPUS | {"env": {"HF_HOME": "$SCRATCH/hf"}}, {}, "warn", LAUNCHER, "target.env.HF_HOME"),
        (
            SLURM,
            {"target.slurm": {"time": "0:05:00", "save_seconds": 300}},
            "fail",
            SURVIVES,
            "target.slurm.save_seconds",
        ),
        (SKYPILOT | {"nodes": 2}, {}, "warn", SURVIVES, "target.launcher"),
        (SKYPILOT | {"skypilot": {"use_spot": True}}, {}, "warn", SURVIVES, "target.skypilot.use_spot"),
        ({"device": "cpu", "vllm": {}}, {}, "fail", VLLM, "target.vllm"),
        (COLOCATE, {"method": "sft", "grpo": ..., "data.train": {"path": "pairs.jsonl"}}, "fail", VLLM, "target.vllm"),
        (
            COLOCATE | {"devices_per_node": 1},
            {"target.vllm.tensor_parallel": 2},
            "fail",
            VLLM,
            "target.vllm.tensor_parallel",
        ),
        (COLOCATE, {"target.vllm.own_node": True}, "fail", VLLM, "target.vllm.own_node"),
        (SERVER, {"trl.vllm_enable_sleep_mode": True}, "fail", VLLM, "trl.vllm_enable_sleep_mode"),
        (GPUS, {"trl.vllm_enable_sleep_mode": True}, "warn", VLLM, "trl.vllm_enable_sleep_mode"),
        (COLOCATE, UNCORRECTED, "fail", VLLM, "trl.vllm_importance_sampling_correction"),
        (COLOCATE, {"grpo.loss_type": "vespo"}, "fail", VLLM, "grpo.loss_type"),
        (COLOCATE, {"stack.transformers": "5.27.1"}, "fail", "stack-supported", "stack.transformers"),
        (COLOCATE, {"stack.torch": "2.13.0"}, "fail", "stack-supported", "stack.torch"),
    ],
)
def test_a_rule_fires(project, target, changes, status, rule, field):
    result = project.validate("grpo", {"target": target, **changes})
    assert {finding["field"] for finding in result.findings(status, rule)} == {field}, result.text


@pytest.mark.parametrize(
    ("target", "changes"),
    [
        (SLURM | {"slurm": {"time": "0:05:00", "options": {"exclusive": None}}, "env": {"https_proxy": "x:1"}}, {}),
        (SLURM | {"slurm": {"gpu_flag": "none", "options": {"gpus": 4}, "srun_options": {"mpi": "none"}}}, {}),
        (SLURM | {"slurm": {"gpu_flag": "gpus-per-node", "gres": "gpu", "options": {"gres": "lscratch:9"}}}, {}),
        (IMAGE | {"offline": True, "env": {"HF_HOME": "/scratch/hf"}, "slurm": {"mounts": "/scratch/"}}, {}),
        (SLURM | {"checkpoint_minutes": 0}, {"train.save_every": 2}),
        (SLURM, {"train.keep_checkpoints": 2, "logging.report_to": "wandb"}),
        (SKYPILOT | {"secrets": "WANDB_API_KEY"}, {"logging.report_to": "wandb"}),
        (SKYPILOT | {"env": {"WANDB_MODE": "offline"}}, {"logging.report_to": "wandb"}),
        (SKYPILOT | {"nodes": 2, "skypilot": {"use_spot": True, "volume": "runs"}}, {"train.save_every": 2}),
        (COLOCATE, {"target.vllm.tensor_parallel": 2, "trl.vllm_enable_sleep_mode": True, "stack.torch": "2.14.0"}),
        (SERVER, UNCORRECTED | {"target.vllm.max_logprob_gap": None}),
        (SERVER, {"grpo.loss_type": "vespo", "trl.vllm_importance_sampling_mode": "token_mask"}),
    ],
)
def test_a_healthy_target_passes_in_silence(project, target, changes):
    result = project.validate("grpo", {"target": target, **changes})
    assert result.code == 0 and not result.rules("warn") & {
        LAUNCHER,
        VLLM,
        SURVIVES,
        CONTAINER,
        TRACKER,
        "settings-agree",
    }, result.text


@pytest.mark.parametrize(
    "site",
    [
        "slurm: {time: '90'}",
        'slurm: {partition: "gpu\\n#SBATCH --nodes=9"}',
        "env: {'A B': x}",
        "env: {HF_TOKEN: not-for-a-spec-1}",
        "secrets: [KEY=value]",
        "kubernetes: {namespace: Not_Valid}",
    ],
)
def test_a_malformed_site_file_is_named_with_its_line(project, site):
    report = api.validate(project.spec(), target=project.write("site.yaml", f"launcher: slurm\n{site}\n"))
    assert [(finding.file[-9:], finding.line) for finding in report.findings] == [("site.yaml", 2)]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ({"device": "cpu", "devices_per_node": 2}, Allocation(1, 0, 2, None)),
        (COLOCATE, Allocation(1, 4, 16, None)),
        (SERVER, Allocation(1, 6, 24, None)),
        (SERVER | {"nodes": 2, "cpus_per_node": 8, "ram_gib": 9}, Allocation(3, 4, 8, 9)),
    ],
)
def test_a_server_adds_to_the_allocation(project, target, expected):
    spec = api.load(project.spec("grpo", {"target": target})).spec
    assert allocation(spec) == expected
    assert ("vllm" in needed(spec, Inputs())) == ("vllm" in target)


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({}, True),
        ({"target.ram_gib": 64}, False),
        ({"target.slurm.options.mem-per-gpu": "64G"}, False),
        ({"target.cpus_per_node": 16}, False),
    ],
)
def test_a_large_model_must_ask_slurm_for_memory(project, changes, warns):
    result = planned(project, QWEN3_8B, {"lora": {}, "target.launcher": "slurm"} | changes)
    assert ("slurm-memory-requested" in result.rules("warn")) == warns, result.text


def test_the_disk_estimate_counts_checkpoints_by_time(project):
    result = planned(project, QWEN3_8B, {"target.launcher": "slurm"}, text=True)
    assert "the final model and 2 checkpoints of" in result.out


@pytest.mark.slow
def test_after_prefetch_a_job_starts_without_the_hub(project, tmp_path):
    with serving(tmp_path / "login") as hub:
        hub.publish("org/tiny", project / "base")
        hub.publish("org/set", {"train.jsonl": (project / "prompts.jsonl").read_bytes()}, kind="dataset")
        caches = {"HF_HUB_CACHE": str(tmp_path / "scratch/hub"), "EXPSPEC_CACHE": str(tmp_path / "scratch/expspec")}
        sources = {"model": {"repo": "org/tiny"}, "data.train": {"repo": "org/set"}}
        spec = project.spec("grpo", sources | {"target.offline": True, "target.env": caches})
        bundle = compiled(spec)
        shutil.rmtree(project / "base")
        launch = ["bash", bundle / "launch.sh", project / "run"]
        variables = stand_ins(tmp_path / "stand-ins") | {"EXPSPEC_VERIFY": 0}

        early = finished(*launch, env=variables)
        assert early.code == 1 and "expspec prefetch" in early.err, early.text
        early = finished(*EXPSPEC, "run", spec, "--run-dir", project / "run")
        assert early.code == 1 and "expspec prefetch" in early.out and not (project / "run").exists(), early.text
        result = finished(*EXPSPEC, "prefetch", spec, "--json")
        assert result.code == 0 and result.json["paths"]["model"].startswith(caches["HF_HUB_CACHE"]), result.text
        hub.requests.clear()
        assert finished(*launch, env=variables).code == 0
        assert not hub.requests
