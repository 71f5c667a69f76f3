"""Models that are not built in: the planner's tensors against transformers' and PEFT's."""

import json
import math
import runpy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expspec.models.adapters import adapter_of, refused_by_peft
from expspec.models.architectures import architecture_of, known_architecture
from expspec.models.kinds import class_facts, expert_names
from expspec.models.layout import UnknownArchitecture
from expspec.models.quantized import Saved
from expspec.plan.arguments import lora_arguments
from expspec.runtime import skeleton
from expspec.sources.headers import Checkpoint
from expspec.sources.model import ModelFacts, read_config
from expspec.sources.skeleton import from_answer
from expspec.spec.train import Lora
from expspec.weights.saved_model import saved_architecture
from support.cli import ROOT
from support.models import SMALL, build
from support.more_architectures import OTHERS, SIZES

pytestmark = pytest.mark.filterwarnings("ignore")


def shapes(architecture):
    return {
        f"{module.name}.{part}": shape
        for module in architecture.modules
        for part, shape in module.shapes.items()
        if not (module.tied and part == "weight")
    }


def real_shapes(model):
    """Conv1D's weights are turned, as those of every other linear layer are."""
    turned = {f"{name}.weight" for name, module in model.named_modules() if type(module).__name__ == "Conv1D"}
    return {name: tuple(p.shape)[:: -1 if name in turned else 1] for name, p in model.named_parameters()}


def save(config, folder):
    model = build(config, "cpu")
    model.save_pretrained(folder)
    return model, read_config(folder / "config.json"), Checkpoint(folder).tensors()


def plain(*shape, dtype="BF16", size=2):
    return Saved(dtype, shape, math.prod(shape) * size)


def pefts_count(model, lora):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(model, LoraConfig(**lora_arguments(lora)))
    return sum(tensor.numel() for tensor in adapted.parameters() if tensor.requires_grad)


@pytest.mark.parametrize("name", OTHERS)
def test_headers_and_the_meta_device_give_transformers_tensors_and_pefts_adapter(tmp_path, name):
    model, config, _ = save(OTHERS[name], tmp_path)
    assert known_architecture(config) is None
    saved = ModelFacts(config, checkpoint=Checkpoint(tmp_path)).architecture
    built = from_answer(json.loads(json.dumps(skeleton.describe(skeleton.build(config)))))
    assert (saved.origin, saved.exact) == ("headers", True)
    assert shapes(saved) == shapes(built) == real_shapes(model)
    assert saved.elements == built.elements == model.num_parameters()
    assert saved.decoder == built.decoder
    adapters = [adapter_of(architecture, Lora(rank=4)) for architecture in (saved, built)]
    if any(refused_by_peft(saved, module) for module in adapters[0].modules):
        with pytest.raises(ValueError, match="incompatible with Mamba"):
            pefts_count(model, Lora(rank=4))
    else:
        assert {adapter.elements for adapter in adapters} == {pefts_count(model, Lora(rank=4))}


@pytest.mark.parametrize(
    "name", ["llama, biased and tied", "mixtral", "gpt_oss", "qwen3_5_moe", "qwen2_5_vl, flat", "gemma3"]
)
def test_headers_agree_with_a_built_in_type(tmp_path, name):
    _, config, tensors = save(SMALL[name], tmp_path)
    saved, built_in = saved_architecture(config, tensors), architecture_of(config)
    assert {m.name: m for m in saved.modules} == {m.name: m for m in built_in.modules}
    assert saved.decoder == built_in.decoder


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("gpt2", {"targets": ["c_attn", "wte"], "train_fully": ["ln_f"]}),
        ("gpt2", {"targets": ["c_fc"], "dora": True}),
        ("deepseek_v3", {"targets": ["q_b_proj", "down_proj"]}),
        ("deepseek_v3", {"targets": ["shared_experts.down_proj"]}),
        ("glm4_moe", {"targets": ["gate_proj", "up_proj"]}),
        ("mamba", {"targets": ["in_proj", "x_proj"]}),
        ("llava", {"targets": r"model\.language_model\..*\.q_proj", "train_fully": ["multi_modal_projector"]}),
    ],
    ids=str,
)
def test_named_targets_give_pefts_adapter(tmp_path, name, lora):
    model, config, tensors = save(OTHERS[name], tmp_path)
    lora = Lora(rank=4, **lora)
    assert adapter_of(saved_architecture(config, tensors), lora).elements == pefts_count(model, lora)


def loaded(model, folder, tensors):
    """What transformers loads from these tensors, and what the planner makes of their headers."""
    from safetensors.torch import save_file

    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    architecture = saved_architecture(read_config(folder / "config.json"), Checkpoint(folder).tensors())
    return real_shapes(type(model).from_pretrained(folder)), architecture


def as_published(name, tensors):
    """The tensors as the published checkpoints of this type have them."""
    import torch

    if name == "gpt2":
        masks = {f"h.{index}.attn.bias": torch.ones(1, 1, 8, 8) for index in (0, 1)}
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | masks
    if name == "deepseek_v3":
        extra = {name.replace(".1.", ".2.", 1): tensor for name, tensor in tensors.items() if "layers.1." in name}
        return tensors | extra | {"model.layers.2.eh_proj.weight": torch.ones(48, 96)}
    if name == "qwen3_next":
        return tensors | {"mtp.layers.0.mlp.gate.weight": torch.ones(6, 48), "mtp.fc.weight": torch.ones(48, 96)}
    if name == "gemma3n_text":
        return tensors | {"model.layers.3.self_attn.k_proj.weight": torch.ones(16, 48)}
    if name == "gpt_neox":
        return tensors | {"gpt_neox.layers.0.attention.rotary_emb.inv_freq": torch.ones(2)}
    if name == "cohere":
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    assert name == "falcon"
    return {name.replace("transformer.word_embeddings", "lm_head"): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", ["gpt2", "deepseek_v3", "qwen3_next", "gemma3n_text", "gpt_neox", "cohere", "falcon"])
def test_what_transformers_drops_renames_or_ties_is_counted_as_it_loads(tmp_path, name):
    from safetensors.torch import load_file

    model, _, _ = save(OTHERS[name], tmp_path)
    real, architecture = loaded(model, tmp_path, as_published(name, load_file(tmp_path / "model.safetensors")))
    assert architecture.exact and shapes(architecture) == real


def test_a_real_layer_that_the_class_would_ignore_if_it_were_unexpected_counts():
    """GLM-4.5-Air's layer 46 predicts further tokens, and GLM-4.5's is an ordinary one."""
    tensors = {f"model.layers.{index}.input_layernorm.weight": plain(8) for index in range(93)}
    for layers in (46, 92):
        config = {"model_type": "glm4_moe", "num_hidden_layers": layers}
        assert saved_architecture(config, tensors).elements == 8 * layers


def test_a_stray_tensor_makes_the_headers_inexact(tmp_path):
    _, config, tensors = save(OTHERS["phi"], tmp_path)
    assert not saved_architecture(config, tensors | {"v_head.summary.weight": plain(1, 48)}).exact


def i32(*shape):
    return plain(*shape, dtype="I32", size=4)


# For each format, its config, and the tensors of a linear layer with so many outputs and inputs.
FORMATS = {
    "fp8": (
        {"quant_method": "fp8"},
        lambda o, i: {
            "weight": plain(o, i, dtype="F8_E4M3", size=1),
            "weight_scale_inv": plain(1, 1, dtype="F32", size=4),
        },
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 4},
        lambda o, i: {
            "qweight": i32(i // 8, o),
            "qzeros": i32(i // 16, o // 8),
            "scales": plain(i // 16, o),
            "g_idx": i32(i),
        },
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4},
        lambda o, i: {"qweight": i32(i, o // 8), "qzeros": i32(i // 16, o // 8), "scales": plain(i // 16, o)},
    ),
    "compressed-tensors": (
        {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {"num_bits": 4}}}},
        lambda o, i: {
            "weight_packed": i32(o, i // 8),
            "weight_scale": plain(o, i // 16),
            "weight_shape": plain(2, dtype="I64", size=8),
        },
    ),
    "int8": (
        {"load_in_8bit": True},
        lambda o, i: {
            "weight": plain(o, i, dtype="I8", size=1),
            "SCB": plain(o, dtype="F32", size=4),
            "weight_format": plain(dtype="U8", size=1),
        },
    ),
}


@pytest.mark.parametrize("method", FORMATS)
def test_a_quantized_checkpoint_has_the_plain_models_tensors_at_their_packed_size(tmp_path, method):
    model, config, tensors = save(OTHERS["olmoe"], tmp_path)
    settings, pack = FORMATS[method]
    linear = {name: tensor.shape for name, tensor in tensors.items() if name.endswith("_proj.weight")}
    packed = {name[: -len("weight")] + part: t for name, shape in linear.items() for part, t in pack(*shape).items()}
    rest = {name: tensor for name, tensor in tensors.items() if name not in linear}
    architecture = saved_architecture(config | {"quantization_config": settings}, rest | packed)
    assert architecture.exact and shapes(architecture) == real_shapes(model)
    if method == "fp8":
        assert architecture.frozen_bytes(2) == 2 * model.num_parameters()
    else:
        assert architecture.frozen_bytes(4) == sum(tensor.nbytes for tensor in (rest | packed).values())


def test_mxfp4_blocks_are_the_stacked_experts(tmp_path):
    model, config, tensors = save(SMALL["gpt_oss"] | {"intermediate_size": 64}, tmp_path)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = plain(experts, outputs, inputs // 32, 16, dtype="U8", size=1)
        tensors[f"{name}_scales"] = plain(experts, outputs, inputs // 32, dtype="U8", size=1)
    architecture = saved_architecture(config | {"quantization_config": {"quant_method": "mxfp4"}}, tensors)
    assert shapes(architecture) == real_shapes(model) and architecture.packed is None


def test_a_checkpoint_that_bitsandbytes_saved(tmp_path):
    from transformers import BitsAndBytesConfig

    model, _, _ = save(
        {"model_type": "llama", **SIZES, "hidden_size": 64, "intermediate_size": 128}, tmp_path / "plain"
    )
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    type(model).from_pretrained(tmp_path / "plain", quantization_config=settings, device_map="cpu").save_pretrained(
        tmp_path
    )
    config, checkpoint = read_config(tmp_path / "config.json"), Checkpoint(tmp_path)
    guessed = saved_architecture(config, checkpoint.tensors())
    assert (guessed.exact, guessed.elements) == (False, model.num_parameters())
    whole, by_config = ModelFacts(config, checkpoint=checkpoint).architecture, ModelFacts(config).architecture
    assert whole.exact and whole.linear_elements == by_config.linear_elements == 2 * (3 * 64 * 64 + 3 * 64 * 128)
    assert by_config.frozen_bytes(4) < whole.frozen_bytes(4) == sum(t.nbytes for t in checkpoint.tensors().values())


MODULES = ["", "lm_head", "model.embed_tokens", "h.0.attn.c_attn", "visual.proj", "model.layers.0.self_attn.q_proj"]
MODULES += [f"model.layers.1.mlp.{name}" for name in ("gate", "experts", "experts.0.up_proj", "experts.1.up_proj")]
PARTS = ["weight", "bias", "down_proj", "qweight", "scales", "weight_packed", "weight.absmax", "down_proj_blocks"]
HEADERS = st.dictionaries(
    st.builds("{}.{}".format, st.sampled_from(MODULES), st.sampled_from(PARTS)),
    st.builds(
        lambda shape, dtype: plain(*shape, dtype=dtype),
        st.lists(st.sampled_from([0, 1, 8]), max_size=4),
        st.sampled_from(["BF16", "I32", "F8_E4M3"]),
    ),
    max_size=8,
)


@settings(max_examples=300)
@given(HEADERS, st.sampled_from(["gpt2", "olmoe", "own"]), st.sampled_from([None, *FORMATS]))
def test_any_header_is_counted_or_unknown(tensors, model_type, method):
    config = SIZES | {"model_type": model_type, "quantization_config": method and FORMATS[method][0]}
    try:
        architecture = saved_architecture(config, tensors)
    except UnknownArchitecture:
        return
    assert architecture.elements > 0 and architecture.decoder.layers > 0 and architecture.linear_elements >= 0
    assert adapter_of(architecture, Lora(rank=4, dora=True)).elements >= 0


def test_the_table_of_modules_is_that_of_the_installed_stack():
    tool = runpy.run_path(str(ROOT / "tools/module_table.py"))
    for name in ("GPT2LMHeadModel", "BambaForCausalLM", "Llama4ForCausalLM"):
        assert tool["entry"](tool["facts"](tool["skeleton"](name))) == class_facts(name), "run tools/module_table.py"
    experts = tool["experts"]()
    assert experts["mixtral"] == ["w1", "w3", "w2"]
    assert {name: list(expert_names(name)) for name in experts} == experts
