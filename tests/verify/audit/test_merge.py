import json
import subprocess

import numpy as np
import pytest

from expspec.merge.adapter import merge
from expspec.verify.audit import audit
from expspec.weights import read_headers
from expspec.weights.dtypes import rounded
from expspec.weights.stream import read_values
from support.cli import expspec
from support.tensors import (
    UP,
    Q,
    language_model,
    lora_tensors,
    messages,
    noise,
    product,
    statuses,
    write_adapter,
    write_model,
)

BASE = language_model()
NESTED = "model.language_model."
BESIDE = {
    "model.visual.blocks.0.attn.qkv.weight": noise((8, 8)),
    "mtp.layers.0.self_attn.q_proj.weight": noise((16, 16)),
}


def added(scale=2.0, base=BASE):
    return base | {f"{m}.weight": base[f"{m}.weight"] + scale * product(lora_tensors(), m) for m in (Q, UP)}


def values(folder):
    return {name: read_values(tensor).reshape(tensor.shape) for name, tensor in read_headers(folder).items()}


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base", BASE, "BF16", shards=2, dtype="bfloat16")


@pytest.fixture
def adapter(tmp_path):
    return write_adapter(tmp_path / "adapter")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_merge_keeps_shards_tokenizer_and_template_and_lists_its_files(base, adapter, out):
    for name in ("tokenizer.json", "chat_template.jinja", "modeling_own.py", "trainer_state.json", "README.md"):
        (base / name).write_text(f"the base's {name}")
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "as trained"}')
    result = expspec("merge", adapter, "--base", base, "--out", out, "--json")
    assert (result.code, result.rules("warn")) == (0, set())
    for name, expected in added().items():
        np.testing.assert_array_equal(values(out)[name], rounded(expected, "BF16"))
    assert {n: t.file.name for n, t in read_headers(out).items()} == {
        n: t.file.name for n, t in read_headers(base).items()
    }
    assert (out / "tokenizer.json").read_text() == "the base's tokenizer.json"
    assert (out / "chat_template.jinja").read_text() == "as trained"
    assert (out / "modeling_own.py").exists()
    assert not (out / "trainer_state.json").exists()
    assert subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=out).returncode == 0
    assert expspec("audit", out, "--base", base, "--adapter", adapter).code == 0
    (out / "tokenizer.json").write_text("edited")
    assert statuses(audit(out, base, adapter=adapter)) == {"files-unchanged": "fail"}


def test_the_merge_that_matches_no_module_fails_and_ours_maps_the_names(tmp_path, base, out):
    adapter = write_adapter(tmp_path / "nested", lora_tensors(f"base_model.model.{NESTED}"))
    report = audit(write_model(tmp_path / "theirs", BASE, "BF16"), base, adapter=adapter)
    assert statuses(report) == {"merge-adds-adapter": "fail", "weights-changed": "fail"}
    assert "merged into 0 of 2 targets" in report.summary
    assert merge(adapter, out, base).verdict == "pass"
    np.testing.assert_array_equal(values(out)[f"{Q}.weight"], rounded(added()[f"{Q}.weight"], "BF16"))


def test_the_merge_that_drops_vision_and_mtp_fails_and_ours_keeps_them(tmp_path, adapter, out):
    base = write_model(tmp_path / "vl", language_model(NESTED) | BESIDE, "BF16")
    report = audit(write_model(tmp_path / "theirs", added(), "BF16"), base, adapter=adapter)
    assert statuses(report) == {"tensors-kept": "fail"}
    assert "dropped 2 of the base's 6 tensors (1 vision, 1 mtp)" in report.summary
    assert merge(adapter, out, base).verdict == "pass"
    assert values(out).keys() == values(base).keys()
    for name in BESIDE:
        np.testing.assert_array_equal(values(out)[name], values(base)[name])


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        (added(), {}),
        (added(1), {"merge-adds-adapter": "fail"}),
        (added(2.2), {"merge-adds-adapter": "fail"}),
        (added() | {f"{Q}.weight": BASE[f"{Q}.weight"]}, {"merge-adds-adapter": "fail"}),
        (added() | {"model.norm.weight": noise(16, 7)}, {"merge-keeps-rest": "fail"}),
        (added() | lora_tensors("model."), {"merge-leaves-no-lora": "fail"}),
        (added() | {"stray.weight": noise(2)}, {"tensors-kept": "fail"}),
    ],
    ids=["right", "half scale", "a tenth too much", "one left out", "rest changed", "lora left", "stray"],
)
@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_anyones_merge_is_held_to_base_plus_adapter(base, adapter, out, tensors, expected, dtype):
    assert statuses(audit(write_model(out, tensors, dtype), base, adapter=adapter)) == expected


def test_a_merge_saved_beside_its_adapter_fails(base, adapter):
    assert statuses(audit(write_model(adapter, added()), base, adapter=adapter)) == {"merge-leaves-no-lora": "fail"}


def test_a_lost_chat_template_warns(base, adapter, out):
    (base / "chat_template.jinja").write_text("{{ messages }}")
    assert statuses(audit(write_model(out, added()), base, adapter=adapter)) == {"merge-keeps-tokenizer": "warn"}


def test_a_small_update_survives_in_fp32(tmp_path, base, out):
    adapter = write_adapter(tmp_path / "small", lora_tensors(b_size=5e-7))
    assert statuses(merge(adapter, tmp_path / "narrow", base)) == {"export-keeps-update": "warn"}
    assert statuses(merge(adapter, out, base, dtype="fp32")) == {}
    assert {tensor.dtype for tensor in read_headers(out).values()} == {"F32"}
    assert json.loads((out / "config.json").read_text()) == {"dtype": "float32"}


def test_wrapped_names_are_merged(tmp_path, base, out):
    adapter = write_adapter(tmp_path / "compiled", lora_tensors("base_model.model._orig_mod.model."))
    assert merge(adapter, out, base).weights.changed_tensors == 2


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        (lora_tensors() | lora_tensors("base_model.model.visual."), {}, "Only 2 of 4 modules"),
        (lora_tensors(b_size=0), {}, "equals the base"),
        (lora_tensors(b_size=np.nan), {}, "NaN"),
        (lora_tensors(), {"init_lora_weights": "pissa"}, "rewrites the base"),
        (lora_tensors(), {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        (lora_tensors(), {"target_parameters": ["q_proj.weight"]}, "bare parameter"),
    ],
)
def test_a_refused_merge_leaves_nothing(tmp_path, base, out, tensors, config, words):
    report = merge(write_adapter(tmp_path / "adapter", tensors, **config), out, base)
    assert report.exit_code == 1
    assert words in messages(report)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]


def test_a_quantised_base_is_refused(tmp_path, adapter, out):
    base = write_model(tmp_path / "nf4", BASE | {f"{Q}.weight": ("U8", (128, 1), bytes(128))})
    assert statuses(merge(adapter, out, base)) == {"adapter-mergeable": "fail"}
    assert statuses(audit(base, base, adapter=adapter)) == {"adapter-mergeable": "unverified"}
    assert "adapter-fits-base" not in statuses(audit(adapter, base))


def test_a_full_disk_leaves_nothing(tmp_path, base, adapter, out, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("expspec.weights.merge._write_tensor", full)
    result = expspec("merge", adapter, "--base", base, "--out", out)
    assert (result.code, "No space left" in result.err) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]


def test_merge_cannot_start(base, adapter, out):
    for arguments, words in (
        ((adapter, "--base", base, "--out", base), "already exists"),
        ((adapter, "--out", out), "base is not on this machine"),
        ((base, "--base", base, "--out", out), "holds no LoRA adapter"),
        ((adapter, "--base", base, "--out", out, "--dtype", "int4"), "not a precision"),
    ):
        result = expspec("merge", *arguments)
        assert (result.code, words in result.err) == (2, True)


def test_the_base_is_found_from_the_adapters_config(tmp_path, base, out):
    assert merge(write_adapter(tmp_path / "own", base_model_name_or_path=str(base)), out).verdict == "pass"
