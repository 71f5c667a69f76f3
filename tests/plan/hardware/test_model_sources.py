"""`validate` on models that are not built in: where their tensors come from, and what the rules make of them."""

import functools
import json
import shutil
import subprocess
import sys

import pytest

from expspec.plan.validation import validate
from expspec.runtime import skeleton as builder
from expspec.sources import skeleton
from expspec.spec.loader import load
from support import hub as stand_in
from support.cli import expspec
from support.models import QWEN3_8B, build, planned
from support.more_architectures import OTHERS

pytestmark = pytest.mark.filterwarnings("ignore")

LORA = {"lora": {"rank": 8}}
H100 = {"target.device": "H100", "train.precision": "bf16-mixed"}
NEOX_7B = {"model_type": "gpt_neox", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 16384}
NEOX_7B |= {"num_attention_heads": 32, "vocab_size": 50432, "max_position_embeddings": 65536}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4}}


@pytest.fixture(autouse=True)
def asked(monkeypatch, tmp_path, request):
    """The configs that transformers is asked about. It answers in this process, which has imported it already."""
    configs = []

    def ask(config):
        configs.append(json.loads(config))
        return builder.answer(json.loads(config))

    monkeypatch.setenv("EXPSPEC_CACHE", str(tmp_path / "cache"))
    if "subprocess" not in request.node.name:
        monkeypatch.setattr(skeleton, "_ask", ask)
    return configs


@pytest.fixture
def slim(monkeypatch):
    monkeypatch.setattr(skeleton, "transformers_version", lambda: None)


@pytest.fixture
def hub(tmp_path):
    with stand_in.serving(tmp_path / "served") as served:
        yield served


def saved(project, config, **options):
    """Save a model beside the project's tokenizer, in the folder `own`."""
    folder = project / "own"
    shutil.copytree(
        project / "base", folder, ignore=shutil.ignore_patterns("config.json", "generation*", "*.safetensors")
    )
    model = build(config | {"vocab_size": json.loads((project / "base/config.json").read_text())["vocab_size"]}, "cpu")
    model.save_pretrained(folder, **options)
    return folder, model.num_parameters()


def only(result, rule="memory-fits"):
    (finding,) = result.findings(rule=rule)
    return finding


def on_the_hub(project, revision, *flags, **model):
    spec = project.spec("sft", H100 | LORA | {"model": {"repo": "org/model", "revision": revision, **model}})
    return expspec("validate", spec, "--json", *flags)


@pytest.mark.parametrize(("shard", "subfolder"), [("1GB", None), ("60KB", None), ("60KB", "v2")])
def test_the_hub_serves_headers_once_and_no_weights(project, hub, asked, shard, subfolder):
    folder, elements = saved(project, OTHERS["deepseek_v3"], max_shard_size=shard)
    files = {f"{subfolder}/" * bool(subfolder) + path.name: path.read_bytes() for path in folder.iterdir()}
    revision = hub.publish(
        "org/model", files | {"consolidated.safetensors": b"other", "old/model.safetensors": b"other"}
    )
    for flags in ((), (), ("--offline",)):
        assert only(on_the_hub(project, revision, *flags, file=subfolder))["observed"]["elements"] == elements
    assert sorted(hub.ranges) == sorted(name for name in files if name.endswith(".safetensors"))
    assert not asked and not any(name.endswith(".safetensors") for name in hub.downloads)


def test_a_built_in_type_costs_no_request_for_headers(project, hub, asked):
    assert only(on_the_hub(project, hub.publish("org/model", project / "base")))["status"] == "pass"
    assert not hub.ranges and not asked


@pytest.mark.parametrize(
    "content",
    [
        b"version https://git-lfs",
        b"\2\0\0\0\0\0\0\0[]",
        b"\x3a\0\0\0\0\0\0\0" + b'{"a":{"dtype":"F32","shape":["x"],"data_offsets":[0,4]}}'.ljust(0x3A),
    ],
)
def test_transformers_stands_in_for_headers_that_are_damaged(project, hub, asked, content):
    folder, elements = saved(project, OTHERS["gpt2"])
    (folder / "model.safetensors").write_bytes(content)
    assert only(on_the_hub(project, hub.publish("org/model", folder)))["observed"]["elements"] == elements
    assert len(asked) == 1


def test_without_any_source_the_reasons_are_given(project, slim):
    result = planned(project, NEOX_7B, LORA)
    assert (result.code, only(result)["status"], only(result, "lora-targets-match")["status"]) == (
        0,
        "warn",
        "deferred",
    )
    assert only(result)["message"] == (
        "Memory is not estimated: its safetensors headers are not available, and transformers and torch are not "
        "installed here."
    )


def test_a_671b_model_on_one_gpu_is_refused(project):
    finding = only(planned(project, {"model_type": "deepseek_v3"}, LORA))
    assert (finding["status"], finding["observed"]["elements"]) == ("fail", 671_026_404_352)


def test_the_answer_is_cached_by_config_and_version(project, asked, monkeypatch, tmp_path):
    counts = [only(planned(project, OTHERS["gpt2"] | {"n_layer": n}))["observed"]["elements"] for n in (2, 2, 3)]
    assert counts[0] == counts[1] < counts[2] and len(asked) == 2
    for entry in (tmp_path / "cache/skeletons").iterdir():
        entry.write_text('{"modules": [[')
    assert only(planned(project, OTHERS["gpt2"]))["observed"]["elements"] == counts[0] and len(asked) == 3
    monkeypatch.setattr(skeleton, "transformers_version", lambda: "99.0")
    planned(project, OTHERS["gpt2"])
    assert len(asked) == 4


def test_a_config_that_transformers_refuses(project):
    finding = only(planned(project, OTHERS["gpt2"] | {"n_head": 5}))
    assert finding["status"] == "warn" and "must be divisible by num_heads" in finding["message"]


@pytest.mark.slow
def test_the_subprocess_runs_no_code_of_the_model_or_the_folder(project):
    for name in ("own.py", "transformers.py", "torch.py"):
        project.write(name, f"open({str(project / 'ran')!r}, 'w')")
    config = OTHERS["gpt2"] | {"architectures": ["GPT2LMHeadModel"], "auto_map": {"AutoConfig": "own.Config"}}
    project.write("config.json", json.dumps(config | {"attn_implementation": "org/kernel"}))
    model = {"repo": "org/model", "revision": "a" * 40, "config": "config.json"}
    source = "import sys; from expspec import api\n"
    source += "print(api.validate(sys.argv[1], offline=True).findings, 'torch' in sys.modules)"
    spec = project.spec("sft", {"model": model, "trl.trust_remote_code": True})
    done = subprocess.run(
        [sys.executable, "-P", "-c", source, spec], cwd=spec.parent, capture_output=True, text=True, check=True
    )
    assert f"{build(OTHERS['gpt2']).num_parameters():,} elements" in done.stdout and done.stdout.endswith("False\n")
    assert not (project / "ran").exists()


def test_a_subprocess_that_fails_is_reported_and_not_cached(project, monkeypatch, tmp_path):
    project.write("broken/torch.py", "raise ImportError('libcudart is missing')")
    monkeypatch.setenv("PYTHONPATH", str(project / "broken"), prepend=":")
    monkeypatch.setattr(skeleton, "_ask", functools.cache(skeleton._ask.__wrapped__))
    result = planned(project, OTHERS["gpt2"])
    assert result.code == 0 and "could not build it here (ImportError: libcudart is missing)" in only(result)["message"]
    assert not (tmp_path / "cache/skeletons").exists()


def test_the_micro_batch_does_not_depend_on_what_is_at_hand(project, monkeypatch):
    def micro():
        return validate(load(project / "spec.yaml"), offline=True)[0].batch.micro

    changes = LORA | {"sft.max_tokens": 32768}
    finding = only(planned(project, NEOX_7B, changes))
    assert (finding["status"], micro()) == ("warn", 8)
    assert finding["fix"].startswith("It fits with `target.micro_batch_size: 2` (")
    unchecked = only(planned(project, NEOX_7B, changes | {"train.activation_checkpointing": False}))
    assert "`train.activation_checkpointing: true` and `target.micro_batch_size: 2`" in unchecked["fix"]
    assert only(planned(project, NEOX_7B, changes | {"target.micro_batch_size": 2}))["status"] == "pass"
    assert (only(planned(project, QWEN3_8B | AWQ, changes))["status"], micro()) == ("warn", 8)
    monkeypatch.setattr(skeleton, "transformers_version", lambda: None)
    assert "not estimated" in only(planned(project, NEOX_7B, changes))["message"] and micro() == 8


@pytest.mark.parametrize(
    ("name", "left_out"), [("bamba", "`bamba` layers"), ("mamba", "`mamba` layers"), ("llava", "the vision tower")]
)
def test_only_activations_are_not_estimated(project, name, left_out):
    changes = {"data.train": {"repo": "org/rows", "revision": "b" * 40, "rows": 64, "sha256": "c" * 64}}
    passed, warned = planned(project, OTHERS[name], changes).findings(rule="memory-fits")
    assert passed["observed"]["elements"] == build(OTHERS[name]).num_parameters()
    assert warned["status"] == "warn" and f"the activations of {left_out} are not estimated" in warned["message"]


def test_the_lower_bound_of_a_state_space_model_is_checked(project):
    large = OTHERS["mamba"] | {"hidden_size": 8192, "num_hidden_layers": 16}
    assert only(planned(project, large))["status"] == "fail"


@pytest.mark.parametrize(
    ("name", "lora", "status", "words"),
    [
        ("gpt2", {}, "pass", "LoRA adapts 8 modules in the language model; 12,288 elements"),
        ("gpt2", {"targets": ["q_proj", "c_attn"]}, "fail", "no module named `q_proj`"),
        ("gpt2", {"targets": r"model\.h\..*c_attn"}, "fail", "such as `transformer.h.0."),
        ("gpt_neox", {"targets": ["lm_head", "dense"]}, "fail", "TRL does not allow an adapter on `lm_head`"),
        ("gpt_neox", {"train_fully": ["embed_out"]}, "fail", "no module named `embed_out`"),  # only its saved name
        ("deepseek_v3", {"targets": ["gate_proj"]}, "fail", "both or neither"),
        ("deepseek_v3", {"dropout": 0.1}, "fail", "cannot apply dropout"),
        (
            "mamba",
            {},
            "fail",
            "cannot adapt `out_proj` in a mamba model. Use `lora.targets: [dt_proj, in_proj, x_proj]`",
        ),
        ("mamba", {"targets": ["dt_proj", "in_proj", "x_proj"]}, "pass", "6 modules"),
        ("bamba", {"targets": ["conv1d"]}, "fail", "cannot adapt `conv1d`"),
    ],
    ids=str,
)
def test_lora_targets_from_local_headers(project, slim, name, lora, status, words):
    saved(project, OTHERS[name])
    finding = only(project.validate("sft", {"model.path": "own", "lora": {"rank": 8, **lora}}), "lora-targets-match")
    assert finding["status"] == status and words in f"{finding['message']} {finding['fix']}"


def test_added_tokens_need_the_token_embeddings_and_not_the_positions(project, slim):
    saved(project, OTHERS["gpt2"])
    for whole, status in ((["wte"], "fail"), (["wte", "lm_head"], "pass")):
        changes = {"model.path": "own", "tokens.add": ["<new>"], "lora": {"train_fully": whole}}
        assert only(project.validate("sft", changes), "added-tokens-trained")["status"] == status


def test_a_model_with_custom_code_is_counted_from_its_headers(project, asked):
    folder, elements = saved(project, OTHERS["gpt_neox"])
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": {"AutoConfig": "own.Config"}}
    project.write("own/config.json", json.dumps(json.loads((folder / "config.json").read_text()) | own))
    result = project.validate("sft", H100 | LORA | {"model.path": "own", "trl.trust_remote_code": True})
    assert only(result)["observed"]["elements"] == elements and not asked
    assert "8 modules in the language model; about" in only(result, "lora-targets-match")["message"]


def test_a_quantized_checkpoint_is_counted_at_its_bits(project):
    quantized, plain = (only(planned(project, config, LORA))["observed"] for config in (QWEN3_8B | AWQ, QWEN3_8B))
    linear = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    assert (quantized["elements"], quantized["certain"]) == (plain["elements"], plain["certain"] - 1.5 * linear)


@pytest.mark.parametrize(
    ("method", "changes", "refused"),
    [
        ("awq", {}, True),
        ("awq", LORA, False),
        ("fp8", {}, False),
        ("fp8", {"lora.quantize": "nf4"}, True),
        ("bitsandbytes", {"lora.quantize": "nf4"}, False),
    ],
    ids=str,
)
def test_a_quantized_checkpoint_that_cannot_be_trained_is_refused(project, method, changes, refused):
    config = QWEN3_8B | {"quantization_config": {"quant_method": method, "bits": 4}}
    assert ("quantized-model-trainable" in planned(project, config, changes).rules("fail")) == refused
