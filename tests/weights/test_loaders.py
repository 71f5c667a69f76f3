"""`export-loads` fails exactly where the real loaders of transformers and PEFT lose or make up a tensor."""

import json
import re
import runpy
import shutil
import warnings

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from expspec.verify.weights import check_weights
from support import architectures
from support.cli import ROOT
from support.engines import slow
from support.models import build
from support.tensors import messages, statuses

SIZES = architectures._SIZES
CLIP = architectures._SIGLIP | {"model_type": "clip_vision_model"}
# Models whose tensors expspec cannot derive from their config.
OTHERS = {
    "gpt2": {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 320},
    "gpt_neox": SIZES,
    "llava": {"text_config": SIZES | {"model_type": "llama"}, "vision_config": CLIP},
}
QUICK = ("llama", "gemma3", "mixtral", "qwen2_5_vl", "qwen3_5", "gpt2", "llava")
TYPES = [name if name in QUICK else slow(name) for name in (*architectures.ARCHITECTURES, *OTHERS)]
IS_VISION = re.compile(r"vis(ual|ion)")


def save_base(model_type, folder):
    if model_type in OTHERS:
        config = OTHERS[model_type]
    else:
        text, vision = architectures.ARCHITECTURES[model_type]
        config = SIZES | text if vision is None else {"text_config": SIZES | text, "vision_config": vision}
    torch.manual_seed(0)
    model = build({"model_type": model_type, **config}, "cpu")
    model.save_pretrained(folder)
    return model


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def variant(source, folder, file, rename):
    """A copy whose tensors have other values and names. A name of None drops the tensor."""
    shutil.copytree(source, folder)
    tensors = {rename(name): tensor + 0.01 for name, tensor in load_file(source / file).items()}
    tensors.pop(None, None)
    save_file(tensors, folder / file, {"format": "pt"})
    return folder


def transformers_loads(kind, folder):
    try:
        _, info = kind.from_pretrained(folder, output_loading_info=True)
    except RuntimeError:
        return False
    return not (info["missing_keys"] or info["unexpected_keys"])


def peft_loads(kind, base, folder):
    """Whether every saved value arrives in the model."""
    try:
        with warnings.catch_warnings(action="ignore"):
            model = PeftModel.from_pretrained(kind.from_pretrained(base), folder)
    except (KeyError, ValueError, RuntimeError):
        return False
    live = torch.cat([parameter.flatten() for parameter in model.parameters()])
    saved = load_file(folder / "adapter_model.safetensors").values()
    return bool(torch.isin(torch.cat([tensor.flatten()[:4] for tensor in saved]), live).all())


def expspec_loads(folder, base):
    return not {"export-loads", "adapter-fits-base", "base-matches"} & {
        finding.rule for finding in check_weights(folder, base).findings if finding.status == "fail"
    }


RENAMES = {
    "as saved": lambda name: name,
    "compiled": lambda name: f"_orig_mod.{name}",
    "from DDP": lambda name: f"module.{name}",
    "from PEFT": lambda name: f"base_model.model.{name}",
    "one prefix more": lambda name: f"model.{name}",
    "one prefix less": lambda name: re.sub(r"^(model|transformer|gpt_neox)\.", "", name),
    "nested": lambda name: name.replace("model.", "model.language_model.", 1),
    "vision under the language model": lambda name: (
        f"model.language_model.{name.removeprefix('model.')}" if IS_VISION.search(name) else name
    ),
    "without vision": lambda name: None if re.search("vis(ual|ion)|projector|connector", name) else name,
}


@pytest.mark.parametrize("model_type", TYPES)
def test_a_full_model_fails_where_transformers_does_not_load_it(tmp_path, model_type):
    base = tmp_path / "base"
    model = save_base(model_type, base)
    folders = {name: variant(base, tmp_path / name, "model.safetensors", rename) for name, rename in RENAMES.items()}
    folders["untied"] = variant(base, tmp_path / "untied", "model.safetensors", str)
    edit(folders["untied"] / "config.json", tie_word_embeddings=False)
    folders["live names"] = shutil.copytree(base, tmp_path / "live")
    save_file({name: value + 0.01 for name, value in model.state_dict().items()}, tmp_path / "live/model.safetensors")
    real = {name: transformers_loads(type(model), folder) for name, folder in folders.items()}
    assert {name: expspec_loads(folder, base) for name, folder in folders.items()} == real
    assert real["as saved"] and not real["from PEFT"]


@pytest.mark.parametrize("model_type", TYPES)
def test_an_adapter_fails_where_peft_does_not_load_it(tmp_path, model_type):
    base, saved, file = tmp_path / "base", tmp_path / "saved", "adapter_model.safetensors"
    model = save_base(model_type, base)
    with warnings.catch_warnings(action="ignore"):
        get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")).save_pretrained(
            saved
        )
    save_file({name: torch.randn_like(value) for name, value in load_file(saved / file).items()}, saved / file)
    renames = {
        "as saved": str,
        "wrapped twice": lambda name: f"base_model.model.{name}",
        "without the prefix": lambda name: name.removeprefix("base_model.model."),
        "text-only class": lambda name: re.sub(r"\.(language|text)_model\.", ".", name),
        "transformers 4": lambda name: name.replace(".model.language_model.", ".language_model.model."),
    }
    folders = {name: variant(saved, tmp_path / name, file, rename) for name, rename in renames.items()}
    first = json.loads((saved / "adapter_config.json").read_text())["target_modules"]
    for name, changes in {
        "fewer targets": {"target_modules": sorted(first)[-1:]},
        "one layer": {"layers_to_transform": [0]},
        "a module to save is absent": {"modules_to_save": ["lm_head"]},
    }.items():
        folders[name] = variant(saved, tmp_path / name, file, str)
        edit(folders[name] / "adapter_config.json", **changes)
    real = {name: peft_loads(type(model), base, folder) for name, folder in folders.items()}
    assert {name: expspec_loads(folder, base) for name, folder in folders.items()} == real
    assert real["as saved"] and not real["wrapped twice"]


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [3, 5]},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        {"target_modules": r".*\.1\.mlp\..*proj"},
        {"layers_to_transform": 1, "layers_pattern": "layers"},
        {"exclude_modules": ["layers.0.self_attn.q_proj"]},
        {"lora_bias": True, "bias": "all"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_peft_saves_raises_nothing(tmp_path, tiny_model, options):
    with warnings.catch_warnings(action="ignore"):
        config = LoraConfig(**{"r": 2, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"} | options)
        model = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny_model), config)
        model.save_pretrained(tmp_path)
    assert [f.status for f in check_weights(tmp_path, tiny_model).findings if f.rule == "export-loads"] == ["pass"]


@pytest.mark.parametrize(
    ("changes", "dropped", "message"),
    [
        ({"vocab_size": 60}, "", "is [64, 32] and config.json makes it [60, 32]"),
        ({"num_hidden_layers": 1}, "", "would drop 9 tensors, such as model.layers.1."),
        ({"tie_word_embeddings": False}, "", "no head was saved"),
        ({}, "model.norm.weight", "needs 1 tensor that the export lacks"),
    ],
)
def test_a_model_must_fit_its_own_config_even_without_a_base(tmp_path, tiny_model, changes, dropped, message):
    folder = variant(tiny_model, tmp_path / "run", "model.safetensors", lambda name: None if name == dropped else name)
    edit(folder / "config.json", **changes)
    evidence = check_weights(folder, None)
    assert statuses(evidence)["export-loads"] == "fail" and message in messages(evidence)
    assert not transformers_loads(transformers.LlamaForCausalLM, folder)


def test_an_adapter_that_lacks_some_of_its_targets_warns(tmp_path, tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(tmp_path / "saved")
    half = variant(
        tmp_path / "saved", tmp_path / "half", "adapter_model.safetensors", lambda n: None if ".1." in n else n
    )
    assert statuses(check_weights(half, tiny_model)) == {"export-loads": "warn"}


def test_the_table_is_that_of_the_installed_transformers():
    tool = runpy.run_path(str(ROOT / "tools/loader_table.py"))
    table = json.loads(tool["TABLE"].read_text())
    for name in ("LlamaForCausalLM", "MixtralForCausalLM", "Gemma3ForConditionalGeneration"):
        assert tool["entry"](name) == table[name], "run tools/loader_table.py"
