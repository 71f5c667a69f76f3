import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expspec.models.adapters import adapter_of
from expspec.models.architectures import (
    VISION_LANGUAGE,
    architecture_of,
    context_length,
    head_counts,
    known_architecture,
)
from expspec.models.decoders import FAMILIES
from expspec.plan.arguments import lora_arguments
from expspec.spec.train import Lora
from support.cli import SHARED, needs_shared
from support.models import QWEN3_5_27B, QWEN3_VL_8B, SMALL, build

PUBLISHED = SHARED / "public" / "model_configs"


def shapes(architecture):
    modules = [module for module in architecture.modules if not module.tied]
    return {f"{module.name}.{name}": shape for module in modules for name, shape in module.shapes.items()}


def real_shapes(config):
    return {name: tuple(tensor.shape) for name, tensor in build(config).named_parameters()}


def test_every_architecture_is_held_to_a_real_model():
    assert {config["model_type"] for config in SMALL.values()} == {*FAMILIES, *VISION_LANGUAGE}


@pytest.mark.parametrize("name", SMALL)
def test_tensors_are_those_of_transformers(name):
    assert shapes(architecture_of(SMALL[name])) == real_shapes(SMALL[name])


@needs_shared("public/model_configs")
@pytest.mark.parametrize("name", ["Meta-Llama-3.1-8B", "Qwen3-30B-A3B", "Qwen3-VL-8B-Instruct", "Qwen3.5-27B"])
def test_published_configs(name):
    config = json.loads((PUBLISHED / name / "config.json").read_text())
    assert shapes(architecture_of(config)) == real_shapes(config)


def test_a_config_that_names_the_text_class_has_no_tower():
    config = SMALL["qwen3_5"] | {"architectures": ["Qwen3_5ForCausalLM"]}
    assert shapes(architecture_of(config)) == real_shapes(SMALL["qwen3_5_text"])


def test_qwen3_vl_8b_counts():
    architecture = architecture_of(QWEN3_VL_8B)
    assert (architecture.tensors, architecture.elements) == (750, 8_767_123_696)


def test_qwen3_5_27b_adapter():
    adapter = adapter_of(architecture_of(QWEN3_5_27B), Lora(rank=16))
    assert sum(not module.vision for module in adapter.modules) == 496
    # The published adapter's file has 467,062,560 bytes, with its header.
    assert 4 * (adapter.elements - adapter.vision_elements) == 466_911_232


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "lora"),
    [
        *((name, {}) for name in ("llama", "phi3", "qwen3_5", "qwen3_vl", "qwen3_vl_moe", "idefics3", "gpt_oss")),
        *((name, {}) for name in ("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_moe, one dense layer", "qwen3_5_moe")),
        ("llama", {"targets": ["q_proj", "mlp.down_proj", "embed_tokens"]}),
        ("llama", {"targets": r".*\.[01]\.self_attn\.[qv]_proj"}),
        ("llama", {"train_fully": ["lm_head", "mlp"]}),
        ("llama, biased and tied", {"train_fully": ["lm_head"]}),
        ("qwen3_vl", {"targets": ["proj"]}),
        ("qwen3_moe", {"targets": ["q_proj", "gate_proj", "up_proj"]}),
        ("qwen3_moe", {"targets": r".*\.(q|down)_proj"}),
    ],
    ids=str,
)
def test_adapter_is_as_large_as_pefts(name, lora):
    from peft import LoraConfig, get_peft_model

    lora = Lora(rank=4, **lora)
    real = get_peft_model(build(SMALL[name]), LoraConfig(**lora_arguments(lora)))
    adapter = adapter_of(architecture_of(SMALL[name]), lora)
    assert adapter.elements == sum(tensor.numel() for tensor in real.parameters() if tensor.requires_grad)
    assert not adapter.unsupported


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({"n_positions": 1024}, 1024),
        ({"max_position_embeddings": 32768, "rope_scaling": {"type": "yarn", "factor": 4.0}}, 131072),
        ({"max_position_embeddings": 131072, "rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 131072),
        (QWEN3_VL_8B, 262144),
        ({}, None),
    ],
)
def test_context_length(config, length):
    assert context_length(config) == length


KEYS = sorted({key for c in SMALL.values() for part in (c, c.get("text_config", {})) for key in part} | {"layer_types"})
ODD = st.sampled_from([None, 0, -1, 1, 10**30, 1.5, True, "8", [], [[]], {}, {"hidden_size": []}, float("nan")])


@given(st.sampled_from(sorted(SMALL)), st.sampled_from(KEYS), ODD, st.booleans())
def test_a_damaged_config_is_counted_or_unknown(name, key, value, inner):
    config = SMALL[name] | {key: value}
    if inner and "text_config" in SMALL[name]:
        config = SMALL[name] | {"text_config": SMALL[name]["text_config"] | {key: value}}
    architecture = known_architecture(config)
    assert architecture is None or architecture.elements > 0
    assert all(number > 0 for number in (*(head_counts(config) or ()), context_length(config) or 1))
