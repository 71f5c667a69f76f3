"""Merges of adapters that PEFT itself saved, held to the logits of the unmerged model."""

import pytest

from expspec.merge.adapter import merge
from expspec.verify.audit import audit
from expspec.verify.weights import check_weights
from support.tensors import statuses

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = [[1, 5, 9, 2, 7]]
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LINEAR = ["q_proj", "v_proj", "up_proj"]


def llama(tied=False):
    config = transformers.LlamaConfig(**SIZES, intermediate_size=24, tie_word_embeddings=tied, attention_bias=True)
    return transformers.LlamaForCausalLM(config)


def tied_llama():
    return llama(tied=True)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=8))


def adapted(model, folder, **config):
    """A PEFT model whose trainable weights have all moved, saved in `folder`."""
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12, **config}))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(TOKENS)).logits


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("make", "config"),
    [
        (llama, {"target_modules": "all-linear", "use_rslora": True}),
        (llama, {"target_modules": LINEAR, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"mlp.up_proj": 3}}),
        (llama, {"target_modules": LINEAR, "use_dora": True}),
        (llama, {"target_modules": ["q_proj"], "lora_bias": True}),
        (llama, {"target_modules": LINEAR, "bias": "all"}),
        (llama, {"target_modules": ["embed_tokens", "lm_head"]}),
        (llama, {"target_modules": LINEAR, "modules_to_save": ["lm_head", "input_layernorm"]}),
        (gpt2, {"target_modules": ["c_attn", "c_proj"]}),
        (tied_llama, {"target_modules": LINEAR, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (tied_llama, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (tied_llama, {"target_modules": LINEAR, "modules_to_save": ["lm_head"]}),
        (tied_llama, {"target_modules": ["lm_head"]}),
        (tied_llama, {"target_modules": ["embed_tokens"]}),
    ],
)
def test_the_merge_computes_what_the_adapted_model_did(tmp_path, make, config):
    base, adapter, ours, theirs = (tmp_path / name for name in ("base", "adapter", "ours", "theirs"))
    model = make()
    model.save_pretrained(base)
    model = adapted(model, adapter, **config)
    expected = logits(model)
    assert statuses(check_weights(adapter, base)) == {}
    assert statuses(merge(adapter, ours, base)) == {}
    load = transformers.AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(logits(load(ours)), expected, atol=1e-5, rtol=1e-4)
    # PEFT's own merge passes the audit exactly where it is right.
    model.merge_and_unload().save_pretrained(theirs)
    right = torch.allclose(logits(load(theirs)), expected, atol=1e-5, rtol=1e-4)
    assert right or make is tied_llama
    assert audit(theirs, base, adapter=adapter).verdict == ("pass" if right else "fail")


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("upcast_adapter", [False, True])
def test_a_merge_in_bf16_is_within_rounding(tmp_path, dora, upcast_adapter):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    model = llama()
    model.save_pretrained(base)
    adapted(model, adapter, target_modules="all-linear", use_dora=dora)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    model = peft.PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=upcast_adapter)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert statuses(audit(tmp_path / "merged", base, adapter=adapter)) == {}


def test_added_tokens_reach_the_merge_and_its_config(tmp_path):
    model = tied_llama()
    model.save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(36, mean_resizing=False)
    model = adapted(model, tmp_path / "adapter", target_modules=LINEAR, modules_to_save=["embed_tokens", "lm_head"])
    assert merge(tmp_path / "adapter", tmp_path / "merged", tmp_path / "base").verdict == "pass"
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-5, rtol=1e-4)


def test_stacked_experts_are_measured_but_not_merged(tmp_path):
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, intermediate_size=24, num_local_experts=3)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained(tmp_path / "base")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = adapted(model, tmp_path / "adapter", target_modules=["q_proj"], target_parameters=targets)
    changes = [m.get_delta_weight("default").flatten() for m in model.modules() if hasattr(m, "get_delta_weight")]
    result = check_weights(tmp_path / "adapter", tmp_path / "base")
    assert statuses(result) == {}
    assert result.totals.l2 == pytest.approx(torch.cat(changes).norm().item(), rel=1e-5)
    assert statuses(merge(tmp_path / "adapter", tmp_path / "out", tmp_path / "base")) == {"adapter-mergeable": "fail"}


def test_both_published_bad_merges_on_a_real_multimodal_model(tmp_path):
    """Loaded as a text model, the base matches none of the adapter's modules and loses its vision and MTP tensors."""
    from safetensors.torch import load_file, save_file

    base, adapter = tmp_path / "base", tmp_path / "adapter"
    text = SIZES | {
        "intermediate_size": 24,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "layer_types": ["full_attention"],
    }
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision | {"patch_size": 2})
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    model.save_pretrained(base)
    tensors = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.randn(16, 32)}
    save_file({name: value.clone() for name, value in tensors.items()}, base / "model.safetensors", {"format": "pt"})
    model = adapted(model, adapter, target_modules=LINEAR)
    expected = logits(model)

    flat = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
    flat.merge_and_unload().save_pretrained(tmp_path / "unmatched")
    report = audit(tmp_path / "unmatched", base, adapter=adapter)
    assert "merged into 0 of 3 targets" in report.summary
    assert statuses(report)["tensors-kept"] == "fail"
    assert any("vision, 1 mtp" in finding.message for finding in report.findings)

    model.merge_and_unload().save_pretrained(tmp_path / "dropped")
    assert statuses(audit(tmp_path / "dropped", base, adapter=adapter)) == {"tensors-kept": "fail"}

    assert statuses(merge(adapter, tmp_path / "ours", base)) == {}
    assert load_file(tmp_path / "ours" / "model.safetensors").keys() == tensors.keys()
    ours = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(logits(ours), expected, atol=1e-5, rtol=1e-4)
