"""What must fit besides a training step: a 4-bit model as it loads, the node's RAM, and bitsandbytes' kernels."""

import pytest

from expspec.plan.hardware.gpus import GIB, gpu_of
from expspec.plan.hardware.host import judge_node
from expspec.plan.hardware.workload import models_of
from expspec.plan.rules.memory import search_for
from expspec.plan.validation import validate
from expspec.runtime.machine import usable_ram
from expspec.spec.loader import load
from support.gpu import Machine
from support.models import QWEN3_8B, planned

BF16_8B = QWEN3_8B | {"dtype": "bfloat16"}
WEIGHTS_8B = 8_190_735_360
LLAMA_70B = {"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 32000, "dtype": "bfloat16"}
QLORA = {"lora": {"rank": 8, "quantize": "nf4"}}
SLURM = {"target.launcher": "slurm"}
EIGHT_BIT = {"train.optimizer": "adamw_8bit"}


def on(gpus, strategy, device="H100", **more):
    target = {"device": device, "devices_per_node": gpus, "strategy": strategy} | more
    return {f"target.{name}": value for name, value in target.items()}


def only(result, rule):
    (finding,) = result.findings(rule=rule)
    return finding


def suggestions(project):
    context = validate(load(project / "spec.yaml"), offline=True)[0]
    return search_for(context, models_of(context.inputs), gpu_of(context.spec)).suggestions()


@pytest.mark.parametrize(
    ("target", "status"),
    [
        (on(8, "fsdp2", "A10G"), "fail"),
        (on(1, "zero3", "A10G", cpu_offload="all"), "fail"),
        (on(8, "zero3", "A100", gpu={"memory_gib": 38}), "warn"),
        (on(8, "zero3", "A100"), "pass"),
    ],
)
def test_a_4_bit_model_is_loaded_whole_on_each_gpu(project, target, status):
    finding = only(planned(project, LLAMA_70B, QLORA | target), "memory-fits")
    assert finding["status"] == status
    assert finding["observed"]["loading"] / GIB == pytest.approx(36.8, abs=0.1)
    assert ("loads the whole 4-bit model" in finding["message"]) == (status != "pass")
    assert status == "pass" or "It fits with `target.device: A100-80GB`" in finding["fix"]


@pytest.mark.parametrize(
    ("config", "changes", "status"),
    [
        (QWEN3_8B, on(2, "zero2", "B200"), "fail"),
        (QWEN3_8B, on(2, "zero2", "B200") | {"train.optimizer": "paged_adamw_32bit"}, "fail"),
        (QWEN3_8B, on(4, "zero2"), "pass"),
        (QWEN3_8B, on(2, "zero3"), "pass"),
        (QWEN3_8B, on(1, "zero2") | {"lora": {}}, "pass"),
        (QWEN3_8B | {"vocab_size": 2**19}, on(1, "ddp", "B200"), "fail"),
        (QWEN3_8B | {"vocab_size": 2**19 - 1}, on(1, "ddp", "B200"), "pass"),
        (QWEN3_8B | {"vocab_size": 2**19}, on(1, "ddp") | {"lora": {}}, "pass"),
        (QWEN3_8B | {"vocab_size": 2**19}, on(1, "ddp") | {"lora": {"train_fully": ["lm_head"]}}, "fail"),
        (QWEN3_8B | {"vocab_size": 2**19}, on(2, "zero3", "B200"), "pass"),
        (QWEN3_8B | {"vocab_size": 400_000}, on(1, "zero3", "B200"), "warn"),
        (None, on(2, "zero2"), "deferred"),
    ],
)
def test_bitsandbytes_steps_fewer_than_2_to_the_31_elements(project, config, changes, status):
    assert only(planned(project, config, EIGHT_BIT | changes), "optimizer-takes-tensor-size")["status"] == status


@pytest.mark.parametrize("optimizer", ["adamw_torch_fused", "adamw_8bit"])
def test_no_suggestion_leaves_bitsandbytes_a_shard_that_is_too_large(project, optimizer):
    changes = on(2, "zero2", "L40S") | {"train.optimizer": optimizer}
    assert only(planned(project, QWEN3_8B, changes), "memory-fits")["status"] != "pass"
    found = suggestions(project)
    assert found
    for suggestion in found.values():
        work = suggestion.fit.work
        assert not (
            work.optimizer == "adamw_8bit" and work.strategy == "zero2" and work.trainable / work.ranks >= 2**31
        )


@pytest.mark.parametrize(
    ("method", "changes", "phase", "bytes_a_weight", "certain"),
    [
        ("sft", on(8, "zero2", "B200"), "loads the model", 8 * 4, 8 * 4),
        ("sft", on(8, "ddp", "B300"), "loads the model", 8 * 4, 4),
        ("sft", on(8, "fsdp2"), "saves or loads a checkpoint", 8, 4),
        ("sft", on(8, "fsdp2") | {"train.save_every": 2}, "saves or loads a checkpoint", 8, 8),
        ("grpo", on(8, "fsdp2") | {"grpo.kl_beta": 0.1}, "loads the model", 2 * 8 * 4, 8 * 4),
        ("sft", on(1, "zero2", cpu_offload="optimizer"), "saves or loads a checkpoint", 16 + 12, 16 + 4),
        ("sft", on(2, "fsdp2", cpu_offload="all"), "saves or loads a checkpoint", 16 + 8, 16 + 4),
    ],
)
def test_the_ram_of_a_node(project, method, changes, phase, bytes_a_weight, certain):
    changes = changes | SLURM
    result = planned(project, BF16_8B, changes | {"target.ram_gib": 32}, method)
    finding, figures = only(result, "host-memory-fits"), only(result, "memory-fits")["observed"]
    assert (result.code, finding["status"]) == (0, "warn")
    assert phase in finding["message"]
    assert figures["host_peak"] == WEIGHTS_8B * bytes_a_weight + 3 * GIB * changes["target.devices_per_node"]
    assert figures["host_certain"] == WEIGHTS_8B * certain
    enough = changes | {"target.ram_gib": -(-figures["host_peak"] // GIB)}
    assert only(planned(project, BF16_8B, enough, method), "host-memory-fits")["status"] == "pass"


@pytest.mark.parametrize("lora", [{"lora": {}}, QLORA])
def test_an_adapter_on_a_mapped_or_4_bit_model_needs_little_ram(project, lora):
    assert only(planned(project, BF16_8B, lora | SLURM | {"target.ram_gib": 8}), "host-memory-fits")["status"] == "pass"


@pytest.mark.parametrize(
    ("group", "files", "gib", "whose"),
    [
        ("0::/", {"memory.max": "max"}, 64, "this node has"),
        ("0::/", {"memory.max": 8 * GIB}, 8, "its container"),
        (
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/memory.max": 16 * GIB, "slurm/job_7/step_0/memory.max": "max"},
            16,
            "its",
        ),
        ("5:cpu:/x\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 4 * GIB}, 4, "its"),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64, "this node has"),
    ],
)
def test_the_ram_that_a_job_really_has(project, group, files, gib, whose):
    project.write("proc/meminfo", f"MemTotal:  {64 * 2**20} kB\nSwapTotal: 0 kB\n")
    project.write("proc/self/cgroup", group + "\n")
    for name, value in files.items():
        project.write(f"sys/fs/cgroup/{name}", f"{value}\n")
    size, clause = usable_ram(project.folder)
    assert size == gib * GIB and clause.startswith(whose)


def test_swap_counts_unless_the_group_may_not_use_it(project):
    assert usable_ram(project.folder) is None
    project.write("proc/meminfo", f"MemTotal: {2**20} kB\nSwapTotal: {2**20} kB\n")
    project.write("proc/self/cgroup", "0::/\n")
    assert usable_ram(project.folder)[0] == 2 * GIB
    project.write("sys/fs/cgroup/memory.swap.max", "0\n")
    assert usable_ram(project.folder)[0] == GIB


@pytest.mark.parametrize(("has", "status"), [(9, "fail"), (10, "warn"), (20, "pass")])
def test_only_what_is_certain_stops_the_job(has, status):
    assert judge_node(10 * GIB, 20 * GIB, has * GIB, "this node has").status == status


def test_the_job_checks_its_nodes_ram(project):
    stand_in = Machine.stand_in()
    before = "from expspec.runtime.setup import node_checks\nnode_checks.usable_ram = lambda: (1000, 'this node has')"
    run = stand_in.train(stand_in.spec(project, "sft"), before=before)
    assert [event["finding"]["rule"] for event in run.record.events("stop")] == ["host-memory-fits"]


@pytest.mark.parametrize(("device", "status"), [("H100", "pass"), ("A10G", "warn")])
def test_sampling_under_fsdp2(project, device, status):
    result = planned(project, QWEN3_8B, on(4, "fsdp2", device) | {"lora": {}}, "grpo")
    assert (result.code, only(result, "sampling-stays-unsharded")["status"]) == (0, status)


@pytest.mark.parametrize(("seconds", "warnings"), [(60, 1), (600, 0)])
def test_a_checkpoint_that_outlasts_slurms_notice(project, seconds, warnings):
    result = planned(project, QWEN3_8B, on(8, "fsdp2", launcher="slurm", slurm={"save_seconds": seconds}))
    assert len(result.findings("warn", "checkpoint-saves-in-time")) == warnings
