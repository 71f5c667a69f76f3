import pytest

from expspec.plan.hardware.gpus import GIB, gpu_of
from expspec.plan.hardware.suggestions import changed
from expspec.plan.hardware.workload import models_of
from expspec.plan.rules.memory import search_for
from expspec.plan.validation import validate
from expspec.sources import selection
from expspec.spec.loader import load
from support.models import QWEN3_8B, QWEN3_VL_8B, planned
from support.project import pairs

LORA = {"lora": {"rank": 8}}
FOUR = {"target.devices_per_node": 4}


def memory(project, changes=None, method="sft", config=QWEN3_8B):
    return planned(project, config, changes, method).findings(rule="memory-fits")


def context_of(project):
    return validate(load(project / "spec.yaml"), offline=True)[0]


def test_a_run_that_fits_passes_with_its_figures(project):
    (finding,) = memory(project, LORA, config=QWEN3_VL_8B)
    figures = finding["observed"]
    assert finding["status"] == "pass"
    assert (figures["tensors"], figures["elements"]) == (750, 8_767_123_696)
    assert figures["certain"] < sum(figures["parts"].values()) == figures["peak"] < finding["expected"]


def test_the_breakdown_is_printed(project):
    changes = FOUR | {"target.device": "B200", "target.strategy": "zero3", "grpo.kl_beta": 0.04}
    changes |= {"target.vllm.mode": "colocate", "train.save_every": 1, "train.keep_checkpoints": 2}
    result = planned(project, QWEN3_8B, changes, "grpo", text=True)
    rows = [line.strip().split("  ")[0] for line in result.out.splitlines()]
    assert {"weights", "gradients", "optimizer", "activations", "logits", "reference model", "vLLM"} < set(rows)
    assert "274.6 GiB  the final model and 2 checkpoints of 122.1 GiB" in result.out


def test_what_is_certain_not_to_fit_is_refused(project):
    result = planned(project, QWEN3_8B)
    (finding,) = result.findings("fail")
    assert (result.code, finding["rule"]) == (1, "memory-fits")
    assert finding["message"] == "Each GPU must hold 122.1 GiB before any activations, and the H100 has 79.2 GiB."
    assert "GPUs and `target.strategy" in finding["fix"]
    assert "If you change the experiment" in finding["fix"]


def test_an_estimate_that_does_not_fit_only_warns(project):
    result = planned(project, QWEN3_8B, LORA | {"sft.max_tokens": 32768, "target.micro_batch_size": 8})
    (finding,) = result.findings(rule="memory-fits")
    assert (result.code, finding["status"]) == (0, "warn")
    assert finding["fix"].startswith("It fits with `target.micro_batch_size: 2` (")


@pytest.mark.parametrize(
    ("method", "changes", "kind", "expected"),
    [
        ("sft", FOUR, "settings", {"target.strategy"}),
        ("sft", FOUR | {"train.optimizer": "adamw_8bit", "train.batch_size": 4}, "settings", {"target.strategy"}),
        ("sft", {"train.optimizer": "adafactor", "target.device": "A100"}, "gpu", {"target.device", "target.gpu"}),
        (
            "sft",
            LORA | {"sft.max_tokens": 32768, "train.activation_checkpointing": False},
            "settings",
            {"train.activation_checkpointing"},
        ),
        ("sft", LORA | {"sft.max_tokens": 32768, "target.attention": "eager"}, "settings", {"target.attention"}),
        ("sft", {}, "devices", {"target.nodes", "target.devices_per_node", "target.strategy"}),
        ("sft", {"target.device": "L4"}, "experiment", {"lora"}),
        ("sft", {"target.launcher": "slurm"}, "offload", {"target.strategy", "target.cpu_offload", "target.ram_gib"}),
        ("sft", LORA | {"target.device": "T4", "train.precision": "fp16-mixed"}, "experiment", {"lora"}),
        (
            "grpo",
            LORA | {"target.vllm.memory_share": 0.1, "trl.vllm_max_model_length": 2048},
            "settings",
            {"target.vllm.memory_share"},
        ),
    ],
)
def test_every_suggestion_really_passes(project, method, changes, kind, expected):
    assert any(finding["status"] != "pass" for finding in memory(project, changes, method))
    context = context_of(project)
    suggestions = search_for(context, models_of(context.inputs), gpu_of(context.spec)).suggestions()
    assert set(suggestions[kind].values) == expected
    for name, suggestion in suggestions.items():
        values = {path: {"quantize": v.quantize} if path == "lora" else v for path, v in suggestion.values.items()}
        result = planned(project, QWEN3_8B, changes | values, method)
        assert result.code == 0, result.text
        assert [finding["status"] for finding in result.findings(rule="memory-fits")] == ["pass"]
        assert result.findings("warn", "host-memory-fits") == []
        assert (result.json["digest"] == context.contract.digest) == (name != "experiment")


def test_the_search_for_a_suggestion_reads_no_data(project, monkeypatch):
    project.rows("held.jsonl", pairs(40)[30:])
    assert memory(project, {"data.eval": {"path": "held.jsonl"}})[0]["status"] == "fail"
    context, read = context_of(project), []
    assert context.inputs.data["data.eval"].rows == 10
    monkeypatch.setattr(selection, "read_rows", lambda path, encoding: read.append(path) or ())
    assert search_for(context, models_of(context.inputs), gpu_of(context.spec)).suggestions()
    assert read == []


def test_changed_leaves_the_original(project):
    spec = load(project.spec("sft")).spec
    other = changed(spec, {"target.nodes": 2, "trl.tf32": True})
    assert (other.target.nodes, other.trl, spec.target.nodes, spec.trl) == (2, {"tf32": True}, 1, {})


@pytest.mark.parametrize(("tokens", "micro"), [(1024, 8), (16384, 4), (32768, 2)])
def test_the_micro_batch_is_the_largest_that_fits(project, tokens, micro):
    changes = LORA | {"sft.max_tokens": tokens}
    assert memory(project, changes)[0]["status"] == "pass"
    assert (context_of(project).batch.micro, context_of(project).batch.accumulation) == (micro, 8 // micro)
    if micro < 8:
        assert memory(project, changes | {"target.micro_batch_size": 2 * micro})[0]["status"] == "warn"


def test_long_prompts_in_the_data_count(project):
    short = memory(project, LORA, "grpo")[0]["observed"]["peak"]
    project.rows("prompts.jsonl", [{"prompt": "word " * 4000}] * 16)
    assert memory(project, LORA, "grpo")[0]["observed"]["peak"] > short + 10 * GIB


def test_vllm_must_hold_the_weights_and_one_sequence(project):
    changes = LORA | {"target.device": "L40S", "target.vllm.mode": "colocate"}
    assert "15.3 GiB on each of its GPUs for the weights alone" in memory(project, changes, "grpo")[1]["message"]
    changes |= {"target.vllm.memory_share": 0.4}
    assert memory(project, changes | {"trl.vllm_max_model_length": 40960}, "grpo")[1]["status"] == "warn"
    assert len(memory(project, changes | {"trl.vllm_max_model_length": 2048}, "grpo")) == 1


@pytest.mark.parametrize(
    ("config", "device", "status", "words"),
    [
        (QWEN3_8B | {"model_type": "novel"}, "H100", "warn", "and the architecture `novel` is unknown"),
        (QWEN3_8B | {"model_type": "novel"}, "cpu", "pass", "not estimated"),
        (QWEN3_8B | {"hidden_size": "wide"}, "H100", "warn", "not estimated: its config.json has no usable `hidden"),
        (QWEN3_8B | {"quantization_config": {"quant_method": "novel"}}, "H100", "warn", "an unknown number of bits"),
        (None, "H100", "deferred", "not estimated"),
        (QWEN3_8B, "cpu", "pass", "not checked"),
    ],
)
def test_no_guess_and_no_false_alarm(project, config, device, status, words):
    result = planned(project, config, {"target.device": device})
    (finding,) = result.findings(rule="memory-fits")
    assert (result.code, finding["status"]) == (0, status)
    assert words in finding["message"]


def test_a_model_beyond_any_change_says_so(project):
    (finding,) = memory(project, config=QWEN3_8B | {"hidden_size": 2**20, "intermediate_size": 2**20})
    assert finding["fix"].startswith("None of the changes")
