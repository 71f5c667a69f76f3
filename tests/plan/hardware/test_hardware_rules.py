import json

import pytest

from expspec.plan.hardware.capability import judge_fp8
from expspec.plan.hardware.gpus import GIB, GPUS, gpu_named, gpu_of
from expspec.plan.rules.hardware import moving_share
from expspec.spec.loader import load
from support.models import QWEN3_5_27B, QWEN3_8B, QWEN3_VL_8B, SMALL, planned

TINY = SMALL["llama"] | {"max_position_embeddings": 2048}
REPORTED = {
    "T4": "Tesla T4",
    "V100": "Tesla V100-SXM2-16GB",
    "A10": "NVIDIA A10",
    "A10G": "NVIDIA A10G",
    "L4": "NVIDIA L4",
    "L40": "NVIDIA L40",
    "L40S": "NVIDIA L40S",
    "A6000": "NVIDIA RTX A6000",
    "RTX4090": "NVIDIA GeForce RTX 4090",
    "A100": "NVIDIA A100-PCIE-40GB",
    "H100": "NVIDIA H100 80GB HBM3",
    "H20": "NVIDIA H20",
    "H200": "NVIDIA H200",
    "B200": "NVIDIA B200",
}


def worst(result, rule):
    order = ["fail", "warn", "deferred", "pass"]
    return min(result.findings(rule=rule), key=lambda finding: order.index(finding["status"]))


@pytest.mark.parametrize(("name", "reported"), REPORTED.items())
def test_a_reported_name_matches_one_gpu(name, reported):
    assert [gpu.name for gpu in GPUS if gpu.matches(reported)] == [name]
    assert gpu_named(reported) == gpu_named(name.lower())


def test_the_smaller_a100_accepts_the_larger():
    assert gpu_named("A100").matches("NVIDIA A100 80GB PCIe")
    assert gpu_named("a100 80gb").matches("NVIDIA A100-SXM4-80GB")
    assert not gpu_named("A100-80GB").matches("NVIDIA A100-SXM4-40GB")


def test_a_tiny_model_on_a_cpu_raises_no_alarm(project):
    for method in ("sft", "grpo"):
        result = project.validate(method, {"lora": {"rank": 2}, "train.precision": "bf16-mixed"})
        assert {finding["status"] for finding in result.findings()} == {"pass"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"target.device": "h1000"}, "describe the GPU"),
        ({"target.device": "8xH100"}, "Write `device: H100`"),
        ({"target.device": "cuda"}, "Name the GPU's model"),
        ({"target.device": "Z300", "target.gpu.memory_gib": 268}, "needs `compute_capability`"),
    ],
)
def test_an_unknown_device(project, changes, words):
    (finding,) = planned(project, TINY, changes).findings("fail")
    assert finding["rule"] == "device-known" and words in finding["message"] + finding["fix"]


def test_users_extend_and_correct_the_table(project):
    facts = {"memory_gib": 268, "compute_capability": 10.3, "reports_as": "B300 SXM6", "slurm_name": "blackwell"}
    assert planned(project, QWEN3_8B, {"target.device": "mine", "target.gpu": facts}).code == 0
    gpu = gpu_of(load(project / "spec.yaml").spec)
    assert (gpu.memory, gpu.capability, gpu.slurm) == (268 * GIB, (10, 3), "blackwell")
    assert gpu.matches("NVIDIA B300 SXM6 AC")
    result = planned(project, QWEN3_8B, {"lora.rank": 8, "target.gpu.memory_gib": 10})
    assert result.rules("fail") == {"memory-fits"}
    assert planned(project, TINY, {"target.gpu.memory_gib": 10}).code == 0


@pytest.mark.parametrize(
    ("device", "changes", "status"),
    [
        ("T4", {}, "fail"),
        ("V100", {"train.precision": "bf16"}, "fail"),
        ("T4", {"train.precision": "fp16-mixed"}, "pass"),
        ("A10G", {}, "pass"),
        ("MI300X", {"target.attention": "flash_attention_2"}, "pass"),
        ("MI250X", {"target.attention": "flash_attention_3"}, "fail"),
        ("cpu", {"train.precision": "fp16-mixed"}, "warn"),
        ("T4", {"train.precision": "fp16-mixed", "target.attention": "flash_attention_2"}, "fail"),
        ("A100", {"target.attention": "flash_attention_2"}, "pass"),
        ("A100", {"target.attention": "flash_attention_2", "train.precision": "fp32"}, "fail"),
        ("A100", {"target.attention": "flash_attention_3"}, "fail"),
        ("H200", {"target.attention": "flash_attention_3"}, "pass"),
        ("B200", {"target.attention": "flash_attention_3"}, "fail"),
        ("cpu", {"target.attention": "flash_attention_2"}, "fail"),
        ("V100", {"train.precision": "fp32", "trl.tf32": True}, "fail"),
        ("L4", {"train.precision": "fp32", "trl.tf32": True}, "pass"),
    ],
    ids=str,
)
def test_precision_supported(project, device, changes, status):
    assert worst(planned(project, TINY, {"target.device": device} | changes), "precision-supported")["status"] == status


@pytest.mark.parametrize(("name", "status"), [("T4", "fail"), ("A100", "warn"), ("L4", "pass"), ("H100", "pass")])
def test_fp8(project, name, status):
    assert judge_fp8(gpu_named(name), "serve").status == status
    config = TINY | {"quantization_config": {"quant_method": "fp8"}}
    changes = {"target.device": name, "train.precision": "fp16-mixed", "target.vllm.mode": "colocate"}
    assert worst(planned(project, config, changes, "grpo"), "precision-supported")["status"] == status


@pytest.mark.parametrize(
    ("precision", "rate", "lora", "status"),
    [
        ("bf16", 2e-7, None, "fail"),
        ("bf16", 1e-6, None, "warn"),
        ("bf16", 2e-5, None, "pass"),
        ("bf16-mixed", 2e-7, None, "pass"),
        ("bf16", 2e-7, {"rank": 8}, "pass"),
        ("bf16", 2e-7, {"train_fully": "lm_head"}, "warn"),
    ],
)
def test_update_survives_rounding(project, precision, rate, lora, status):
    changes = {"train.precision": precision, "train.learning_rate": rate, "lora": lora}
    assert worst(planned(project, None, changes), "update-survives-rounding")["status"] == status


@pytest.mark.parametrize("rate", [2e-7, 1e-6, 2e-5])
def test_the_moving_share_is_that_of_real_rounding(rate):
    import torch

    weights = (torch.randn(400_000, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    moved = ((weights.float() + rate).bfloat16() != weights).float().mean().item()
    assert moving_share(rate) == pytest.approx(moved, rel=0.35)


@pytest.mark.parametrize(
    ("config", "degree", "status", "words"),
    [
        (QWEN3_VL_8B, 4, "pass", "32 attention heads divide"),
        (QWEN3_8B, 16, "pass", "divide"),
        (QWEN3_8B, 3, "fail", "32 attention heads do not divide over 3 GPUs"),
        (QWEN3_5_27B, 6, "fail", "4 key-value heads"),
        (QWEN3_5_27B, 12, "fail", "16 linear-attention heads"),
        ({"model_type": "novel", "n_head": 12}, 8, "fail", "12 attention heads"),
        (None, 3, "deferred", "not available"),
    ],
)
def test_heads_split_evenly(project, config, degree, status, words):
    devices = {"target.devices_per_node": degree}
    for method, field in (("grpo", "target.vllm.tensor_parallel"), ("sft", "target.sequence_parallel")):
        finding = worst(planned(project, config, devices | {field: degree}, method), "heads-split-evenly")
        assert (finding["status"], finding["field"]) == (status, field)
        assert words in finding["message"]


@pytest.mark.parametrize(
    ("method", "changes", "words", "status"),
    [
        ("grpo", {"grpo.max_completion_tokens": 1024}, 10, "pass"),
        ("grpo", {"grpo.max_completion_tokens": 2048}, 10, "fail"),
        ("grpo", {"grpo.max_completion_tokens": 1024}, 1500, "warn"),
        ("grpo", {"target.vllm.mode": "colocate", "trl.vllm_max_model_length": 8}, 10, "fail"),
        ("grpo", {"target.vllm.mode": "colocate", "trl.vllm_max_model_length": 4096}, 10, "fail"),
        ("grpo", {"target.vllm.mode": "colocate", "trl.vllm_max_model_length": -1}, 10, "pass"),
        ("sft", {"sft.max_tokens": 4096}, 10, "pass"),
        ("sft", {"sft.max_tokens": 2048}, 3000, "pass"),
        ("sft", {"sft.max_tokens": None}, 3000, "warn"),
        ("sft", {"sft.max_tokens": 4096, "sft.packing": True}, 10, "fail"),
    ],
    ids=str,
)
def test_context_holds_sequence(project, method, changes, words, status):
    prompt = [{"role": "user", "content": [{"type": "text", "text": "word " * words}]}]
    project.rows("prompts.jsonl", [{"prompt": prompt}] * 16)
    project.rows("pairs.jsonl", [{"text": "word " * words}] * 16)
    assert worst(planned(project, TINY, changes, method), "context-holds-sequence")["status"] == status


@pytest.mark.parametrize(
    ("config", "lora", "status", "words"),
    [
        (QWEN3_5_27B, {}, "pass", "496 modules in the language model and 110 in the vision tower"),
        (TINY, {"targets": ["q_proj", "v_proj"]}, "pass", "8 modules"),
        (TINY, {"targets": ["q_proj", "v_prj"]}, "fail", "Did you mean `v_proj`?"),
        (SMALL["phi3"], {"targets": ["q_proj", "o_proj"]}, "fail", "qkv_proj"),
        (TINY, {"targets": r"model\.language_model\..*"}, "fail", "such as `model.layers.0.self_attn.q_proj`"),
        (TINY, {"targets": ["all-linear", "q_proj"]}, "fail", "as the only target"),
        (TINY, {"targets": ["mlp"]}, "fail", "not a layer that LoRA can adapt"),
        (TINY, {"targets": ["q_proj", "lm_head"]}, "fail", "TRL does not allow"),
        (TINY, {"train_fully": ["lm_hed"]}, "fail", "Did you mean `lm_head`?"),
        (TINY, {"targets": ["q_proj"], "train_fully": ["self_attn"]}, "fail", "no module gets an adapter"),
        (QWEN3_VL_8B, {"targets": ["qkv"]}, "fail", "only the vision tower"),
        (SMALL["qwen3_moe"], {}, "pass", "stacked experts"),
        (SMALL["qwen3_moe"], {"dropout": 0.05}, "fail", "dropout"),
        (SMALL["qwen3_moe"], {"targets": ["up_proj"]}, "fail", "both or neither"),
        ({"model_type": "novel"}, {"targets": ["wq"]}, "deferred", "the job matches"),
        (None, {}, "deferred", "the job matches"),
    ],
)
def test_lora_targets_match(project, config, lora, status, words):
    finding = worst(planned(project, config, {"lora": {"rank": 8} | lora}), "lora-targets-match")
    assert finding["status"] == status
    assert words in f"{finding['message']} {finding['fix']}"


def test_the_vision_tower_alone_may_be_adapted_with_images(project):
    from PIL import Image

    Image.new("RGB", (32, 32)).save(project / "a.png")
    messages = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    project.rows("pairs.jsonl", [{"messages": messages, "images": ["a.png"]}] * 8)
    assert worst(planned(project, QWEN3_VL_8B, {"lora.targets": "qkv"}), "lora-targets-match")["status"] == "pass"


@pytest.mark.parametrize(("target", "status"), [("q_proj", "pass"), ("wq", "fail"), (r"decoder\..*q_proj", "warn")])
def test_saved_weights_stand_in_for_an_unknown_architecture(project, target, status):
    config = json.loads((project / "base/config.json").read_text())
    project.write("base/config.json", json.dumps(config | {"model_type": "novel"}))
    assert worst(project.validate("sft", {"lora.targets": target}), "lora-targets-match")["status"] == status


def test_gemma_3_is_kept_out_of_fp16(project):
    gemma, rule = SMALL["gemma3_text"], "precision-supported"
    assert worst(planned(project, gemma, {"target.device": "T4"}), rule)["fix"].startswith("Use `precision: fp32`")
    for precision, status in {"fp16-mixed": "warn", "fp32": "pass"}.items():
        result = planned(project, gemma, {"target.device": "T4", "train.precision": precision})
        assert worst(result, rule)["status"] == status


@pytest.mark.parametrize(
    ("changes", "status"), [({}, "warn"), ({"target.strategy": "fsdp2"}, "pass"), ({"lora": {}}, "pass")]
)
def test_experts_that_would_compute_in_fp32(project, changes, status):
    assert worst(planned(project, SMALL["qwen3_moe"], changes), "precision-supported")["status"] == status
