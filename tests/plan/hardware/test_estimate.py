"""The estimate against tensors that torch really holds, and against published peaks."""

import importlib.util
import statistics
from dataclasses import replace

import pytest

from expspec.plan.arguments import load_dtype, lora_arguments
from expspec.plan.batch import splits
from expspec.plan.hardware import activations as terms
from expspec.plan.hardware.activations import logits
from expspec.plan.hardware.gpus import GIB
from expspec.plan.hardware.lengths import without_tokenizer
from expspec.plan.hardware.memory import estimate
from expspec.plan.hardware.workload import models_of, workload_of
from expspec.plan.validation import validate
from expspec.sources.headers import Checkpoint
from expspec.sources.inputs import Inputs
from expspec.sources.model import ModelFacts, read_config
from expspec.spec.loader import load
from support.cli import ROOT
from support.models import QWEN3_8B, QWEN3_VL_8B, SMALL, build
from support.more_architectures import OTHERS

ELEMENTS = 8_190_735_360


def workload(project, config, changes, method="sft", **others):
    usual = {"target.device": "H100", "train.precision": "bf16-mixed"}
    spec = load(project.spec(method, usual | changes, pin=False)).spec
    models = {"model": config, **others}
    inputs = Inputs(models={name: c if isinstance(c, ModelFacts) else ModelFacts(c) for name, c in models.items()})
    return spec, workload_of(spec, inputs, models_of(inputs), splits(spec)[0])


def saved_bytes(spec, config, batch, tokens):
    """What autograd keeps of a real forward pass, without the weights and their 16-bit copies."""
    import torch
    from peft import LoraConfig, get_peft_model

    model = build(config, "cpu", dtype=getattr(torch, load_dtype(spec)), attn_implementation=spec.target.attention)
    body = model.base_model
    if spec.lora:
        model = get_peft_model(model, LoraConfig(**lora_arguments(spec.lora)))
    weights = {tuple(sorted(tensor.shape)) for tensor in model.parameters()}
    storages = {}

    def keep(tensor):
        if tuple(sorted(tensor.shape)) not in weights:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    mask = torch.ones(batch, tokens, dtype=torch.long)
    mask[1:, -1] = 0
    mixed = torch.autocast("cpu", torch.bfloat16, enabled=spec.train.precision != "fp32")
    with mixed, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        body(input_ids=torch.ones_like(mask), attention_mask=mask, use_cache=False)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("llama", {"train.batch_size": 1}),
        ("llama", {"train.precision": "fp32"}),
        ("llama", {"train.precision": "bf16"}),
        ("llama", {"target.attention": "eager"}),
        ("llama", {"lora": {"rank": 4}}),
        ("llama", {"lora": {"rank": 4, "targets": ["q_proj", "v_proj"]}}),
        ("qwen3", {}),
        ("qwen3", {"lora": {"rank": 4}}),
        ("gemma3_text", {}),
        ("qwen3_moe", {}),
        ("qwen3_5_text", {}),
    ],
    ids=str,
)
def test_saved_activations_are_those_of_a_real_pass(project, name, changes):
    config = SMALL[name] | {"head_dim": 32}
    if name == "qwen3_5_text":
        config |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        config |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    spec, work = workload(project, config, {"sft.max_tokens": 128, "train.batch_size": 2} | changes)
    estimated = terms.saved_per_token(work) * work.micro * 128 * config["num_hidden_layers"]
    assert estimated == pytest.approx(saved_bytes(spec, config, work.micro, 128), rel=0.12)


@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 4}}], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "falcon", "phi", "cohere", "glm4", "deepseek_v3", "olmoe"])
def test_saved_activations_of_a_type_that_is_not_built_in(project, tmp_path, name, lora):
    wider = {"hidden_size": 192, "n_embd": 192, "intermediate_size": 520, "moe_intermediate_size": 72, "head_dim": 48}
    wider |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
    config = OTHERS[name] | {key: size for key, size in wider.items() if key in OTHERS[name]}
    config |= {"head_dim": 48} if name == "glm4" else {"attn_pdrop": 0.0} if name == "gpt2" else {}
    build(config, "cpu").save_pretrained(tmp_path / "saved")
    facts = ModelFacts(read_config(tmp_path / "saved/config.json"), checkpoint=Checkpoint(tmp_path / "saved"))
    spec, work = workload(project, facts, {"sft.max_tokens": 128, "train.batch_size": 2} | lora)
    estimated = terms.saved_per_token(work) * work.micro * 128 * 2
    assert work.not_estimated is None
    assert estimated == pytest.approx(saved_bytes(spec, config, work.micro, 128), rel=0.3)


@pytest.mark.parametrize(
    ("changes", "multiple"),
    [
        ({}, 128),
        ({"target.device": "A100"}, 1),
        ({"target.attention": "eager"}, 1),
        ({"trl.pad_to_multiple_of": 48}, 48),
    ],
    ids=str,
)
def test_counted_lengths_are_padded_as_trl_pads_them(project, changes, multiple):
    spec = project.spec("grpo", {"target.device": "H100", "grpo.max_completion_tokens": 5} | changes)
    context = validate(load(spec), offline=True)[0]
    counted, for_sizing = (
        workload_of(context.spec, inputs, models_of(inputs), context.batch)
        for inputs in (context.inputs, without_tokenizer(context.inputs))
    )
    assert (counted.prompt_tokens % multiple, counted.completion_tokens) == (0, max(5, multiple))
    assert for_sizing.completion_tokens == 5
    assert logits(counted) == logits(for_sizing)


def test_tiles_are_those_of_trl():
    from trl.kernels.chunked_logprob import TOKEN_CHUNK_SIZE
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    assert (TOKEN_CHUNK_SIZE, _CHUNKED_LOGPROB_CHUNK_SIZE) == (terms.TILE_TOKENS, terms.TILE_VOCABULARY)


@pytest.mark.parametrize(
    ("changes", "bytes_per_weight"),
    [
        ({}, 16),
        ({"train.precision": "bf16"}, 8),
        ({"train.optimizer": "adamw_8bit"}, 10),
        ({"train.optimizer": "paged_adamw_32bit"}, 8),
        ({"train.optimizer": "sgd"}, 8),
        ({"target.devices_per_node": 4}, 16),
        ({"target.devices_per_node": 4, "target.strategy": "zero3", "train.precision": "bf16"}, 10 / 4),
        ({"target.devices_per_node": 4, "target.strategy": "fsdp2"}, 4),
        ({"target.devices_per_node": 4, "target.strategy": "zero2"}, 2 + 14 / 4),
        ({"target.devices_per_node": 4, "target.nodes": 2, "target.strategy": "zero3"}, 2),
    ],
    ids=str,
)
def test_the_certain_part(project, changes, bytes_per_weight):
    found = estimate(workload(project, QWEN3_8B, changes)[1])
    assert found.certain == pytest.approx(ELEMENTS * bytes_per_weight)
    assert found.certain <= found.allocated < found.reserved < found.peak


def test_a_vision_tower_is_not_certain_to_train_without_images(project):
    _, work = workload(project, QWEN3_VL_8B, {})
    assert estimate(replace(work, images=True)).certain == 16 * 8_767_123_696
    assert estimate(work).certain == 16 * ELEMENTS + 4 * (8_767_123_696 - ELEMENTS)


def test_a_frozen_tower_has_no_optimizer(project):
    parts = estimate(workload(project, QWEN3_VL_8B, {"vision.tower": "frozen"})[1]).parts
    assert (parts["gradients"], parts["optimizer"]) == (4 * ELEMENTS, 8 * ELEMENTS)


def test_an_episodes_history_counts_with_its_screenshots(project):
    changes = {"vision.max_pixels": 500 * 32 * 32, "grpo.max_completion_tokens": 100}
    _, one_turn = workload(project, QWEN3_VL_8B, changes, "grpo")
    environment = {"function": "phone.py:Phone", "max_steps": 25, "history": 10}
    _, episode = workload(project, QWEN3_VL_8B, changes | {"grpo.environment": environment}, "grpo")
    assert (one_turn.image_tokens, episode.image_tokens) == (500, 5500)
    assert episode.length - one_turn.length == 10 * (500 + 100 + 32)


def test_label_smoothing_brings_back_the_whole_logits(project):
    changes = {"lora": {"rank": 8}, "sft.max_tokens": 4096, "train.batch_size": 1}
    tiled = estimate(workload(project, QWEN3_8B, changes)[1])
    whole = estimate(workload(project, QWEN3_8B, changes | {"trl.label_smoothing_factor": 0.1})[1])
    assert tiled.parts["logits"] < 0.5 * GIB < 8 * GIB < whole.parts["logits"]


def test_what_grpo_adds(project):
    def parts(changes, **others):
        return estimate(workload(project, QWEN3_8B, changes, "grpo", **others)[1]).parts

    assert {"reference model", "vLLM", "teachers"}.isdisjoint(parts({}))
    assert parts({"grpo.kl_beta": 0.04})["reference model"] == 4 * ELEMENTS
    assert "reference model" not in parts({"grpo.kl_beta": 0.04, "lora": {"rank": 8}})
    assert parts({"grpo.max_completion_tokens": 4096})["sampling"] > 16 * 4096 * 36 * 2 * 1024 * 4
    sharded = {"target.devices_per_node": 4, "target.strategy": "zero3"}
    assert parts(sharded, teacher=QWEN3_8B)["teachers"] == 2 * ELEMENTS
    awake = parts({"target.vllm.memory_share": 0.5})
    assert awake["vLLM"] == pytest.approx(79.2 * GIB / 2) and "sampling" not in awake
    assert sum(parts({"target.vllm.memory_share": 0.5, "trl.vllm_enable_sleep_mode": True}).values()) < sum(
        awake.values()
    )


def test_published_peaks():
    source = importlib.util.spec_from_file_location("memory_benchmark", ROOT / "benchmarks" / "memory.py")
    benchmark = importlib.util.module_from_spec(source)
    source.loader.exec_module(benchmark)
    results = benchmark.results()
    assert len(results) == 14
    assert statistics.median(abs(result.error) for result in results) < 0.062
    assert all(result.status != "fail" and result.certain <= result.measured for result in results)
