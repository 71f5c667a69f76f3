import hashlib
import io
import math

import numpy as np
import pytest

from expspec.verify.weights import check_export, check_sums, check_weights, evidence
from expspec.weights.dtypes import rounded
from support.tensors import (
    EMBED,
    UP,
    Q,
    language_model,
    lora_tensors,
    messages,
    noise,
    product,
    statuses,
    trained,
    write_adapter,
    write_model,
)

BASE = language_model()
UNCHANGED = {"weights-changed": "fail"}
Q_A, Q_B = (f"base_model.model.{Q}.lora_{part}.weight" for part in "AB")


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base", BASE, "BF16", shards=2)


@pytest.fixture
def judge(tmp_path, base):
    return lambda tensors, *args, **config: check_weights(write_model(tmp_path / "m", tensors, *args, **config), base)


@pytest.fixture
def judge_lora(tmp_path, base):
    return lambda tensors=None, **config: check_weights(write_adapter(tmp_path / "a", tensors, **config), base)


def test_a_trained_model_passes_with_figures_per_component_and_tensor(judge):
    result = judge(BASE | {f"{Q}.weight": BASE[f"{Q}.weight"] + 0.5})
    assert statuses(result) == {}
    assert (result.totals.tensors, result.totals.changed_tensors, result.totals.changed_elements) == (4, 1, 256)
    assert result.details["components"]["embeddings"]["changed_elements"] == 0
    assert result.details["tensors"][f"{Q}.weight"]["l2"] == pytest.approx(8)


@pytest.mark.parametrize(
    "tensors",
    [BASE, language_model(""), language_model("model.language_model."), BASE | {"lm_head.weight": BASE[EMBED]}],
    ids=["upcast", "no prefix", "nested", "head saved"],
)
def test_a_no_op_fails_however_it_was_saved(judge, tensors):
    result = judge(tensors)
    assert statuses(result) == UNCHANGED
    assert result.totals.changed_elements == 0


def test_an_fp32_base_saved_in_bf16_is_a_no_op(tmp_path):
    exact = language_model(exact_in="F32")
    result = check_weights(write_model(tmp_path / "m", exact, "BF16"), write_model(tmp_path / "b", exact))
    assert statuses(result) == UNCHANGED
    assert "apart from rounding" in messages(result)


@pytest.mark.parametrize(("tied", "expected"), [(True, {}), (False, {"tensors-kept": "warn"})])
def test_an_absent_head_is_dropped_only_if_it_is_not_tied(tmp_path, tied, expected):
    base = write_model(tmp_path / "b", BASE | {"lm_head.weight": BASE[EMBED], "model.rotary_emb.inv_freq": noise(4)})
    assert (
        statuses(check_weights(write_model(tmp_path / "m", trained(BASE), tie_word_embeddings=tied), base)) == expected
    )


def test_dropped_and_extra_tensors_are_listed(tmp_path):
    base = write_model(tmp_path / "b", BASE | {"mtp.fc.weight": noise(4), "model.visual.w": noise(4)})
    result = check_weights(write_model(tmp_path / "m", trained(BASE) | {"score.weight": noise(4)}), base)
    assert statuses(result) == {"tensors-kept": "warn"}
    assert "1 vision, 1 mtp" in messages(result)
    assert result.details["extra_tensors"] == ["score.weight"]


def test_a_new_head_on_a_frozen_model_cannot_be_judged(judge):
    assert statuses(judge(BASE | {"score.weight": noise(4)}))["weights-changed"] == "unverified"


def test_added_tokens_are_not_training(judge):
    grown = {EMBED: np.vstack([BASE[EMBED], noise((2, 16))])}
    assert statuses(judge(BASE | grown)) == {"base-matches": "warn", **UNCHANGED}
    assert statuses(judge(trained(BASE | grown))) == {"base-matches": "warn"}


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (BASE | {f"{Q}.weight": noise((8, 16))}, "not the model's base"),
        (BASE | {f"{Q}.weight": noise(0)}, "ZeRO-3"),
        ({"other.weight": noise(4)}, "under any known name"),
    ],
)
def test_another_base_fails(judge, tensors, words):
    result = judge(tensors)
    assert statuses(result) == {"base-matches": "fail"}
    assert words in messages(result)


def test_quantising_is_not_training(judge):
    packed = {f"{Q}.weight": ("F8_E4M3", (16, 16), b"\x38" * 256), f"{Q}.weight_scale": noise(1)}
    assert statuses(judge(BASE | packed)) == {"weights-changed": "unverified"}


@pytest.mark.parametrize(("rate", "expected"), [(2e-7, {"export-keeps-update": "warn"}), (1e-4, {})])
def test_an_update_that_bf16_rounds_away_warns(tmp_path, rate, expected):
    start = {"model.layers.0.w": rounded(noise(20_000), "BF16")}
    after = {name: value + np.float32(rate) for name, value in start.items()}
    result = check_weights(write_model(tmp_path / "m", after, "BF16"), write_model(tmp_path / "b", start, "BF16"))
    assert statuses(result) == expected


def test_without_a_base_only_failures_are_certain(tmp_path):
    assert statuses(check_weights(write_model(tmp_path / "a", BASE), None)) == {"weights-changed": "unverified"}
    broken = write_model(tmp_path / "b", BASE | {"w": np.float32([np.nan])})
    assert statuses(check_weights(broken, None))["weights-finite"] == "fail"
    assert statuses(check_weights(write_adapter(tmp_path / "c"), None)) == {"adapter-fits-base": "unverified"}
    idle = write_adapter(tmp_path / "d", lora_tensors(b_size=0))
    assert statuses(check_weights(idle, None))["weights-changed"] == "fail"


def test_a_zeroed_tail_is_damage_and_not_change(tmp_path, base):
    file = write_model(tmp_path / "m", BASE) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-500] + bytes(500))
    result = check_weights(file.parent, base)
    assert statuses(result) == {"weights-readable": "fail"}
    assert "ends in zeros" in messages(result)


def test_a_damaged_base_is_no_fault_of_the_run(judge, base):
    (base / "model-00001-of-00002.safetensors").unlink()
    result = judge(trained(BASE))
    assert statuses(result) == {"weights-readable": "unverified"}
    assert "The base cannot be read" in messages(result)


@pytest.mark.parametrize(
    ("config", "q_scale", "up_scale"),
    [
        ({}, 2, 2),
        ({"use_rslora": True}, 4, 4),
        ({"alpha_pattern": {"q_proj": 2}}, 0.5, 2),
        ({"r": 9, "rank_pattern": {r"^model\.layers\.0\..*": 4}}, 2, 2),
    ],
)
def test_an_adapter_is_measured_as_scale_b_a(judge_lora, config, q_scale, up_scale):
    result = judge_lora(**config)
    assert statuses(result) == {}
    norms = [scale * np.linalg.norm(product(lora_tensors(), m)) for m, scale in ((Q, q_scale), (UP, up_scale))]
    assert result.totals.l2 == pytest.approx(math.hypot(*norms), rel=1e-5)


def test_an_adapter_is_compared_with_the_one_it_continued_from(tmp_path, base):
    start, before, after = write_adapter(tmp_path / "start"), lora_tensors(), lora_tensors(seed=5)
    assert statuses(check_weights(write_adapter(tmp_path / "same"), base, start_adapter=start)) == UNCHANGED
    result = check_weights(write_adapter(tmp_path / "moved", after), base, start_adapter=start)
    assert statuses(result) == {}
    expected = 2 * np.linalg.norm(product(after, Q) - product(before, Q))
    assert result.details["tensors"][f"{Q}.weight"]["l2"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("tensors", "config", "expected", "words"),
    [
        (lora_tensors(b_size=0), {}, UNCHANGED, "B·A is zero in all 2"),
        (lora_tensors() | {Q_B: noise((16, 4), size=0)}, {}, {"adapter-modules-trained": "warn"}, "1 of 2"),
        (lora_tensors() | {Q_B: noise((16, 4)) * np.inf}, {}, {"weights-finite": "fail"}, "64 weights"),
        (lora_tensors() | {Q_B: noise(0)}, {}, {"weights-readable": "fail"}, "ZeRO-3"),
        (lora_tensors() | {Q_A: noise((4, 16), size=0)}, {}, {"weights-readable": "fail"}, "all zeros"),
        ({Q_A: noise((4, 16))}, {}, {"weights-readable": "fail"}, "lacks lora_B"),
        (lora_tensors(), {"r": 8}, {"weights-readable": "fail"}, "saved rank is 4"),
        (lora_tensors(), {"lora_alpha": "big"}, {"weights-readable": "fail"}, "no valid lora_alpha"),
        (lora_tensors(), {"rank_pattern": {"(": 4}}, {"weights-readable": "fail"}, "regular expressions"),
        (lora_tensors() | {Q_B: noise((15, 4))}, {}, {"adapter-fits-base": "fail"}, "[15, 16]"),
        (lora_tensors("base_model.model.visual."), {}, {"adapter-fits-base": "fail"}, "Only 0 of 2"),
        (lora_tensors("_orig_mod.base_model.model.model."), {}, {"adapter-fits-base": "fail"}, "carry _orig_mod."),
        (lora_tensors("base_model.model.module.model."), {}, {"adapter-fits-base": "fail"}, "carry module."),
        (lora_tensors("base_model.model.model.language_model."), {}, {"adapter-fits-base": "warn"}, "nested"),
        (lora_tensors(), {"init_lora_weights": "pissa"}, {"weights-changed": "unverified"}, "pissa"),
        ({"prompt_embeddings": noise(4)}, {"peft_type": "IA3"}, {"weights-changed": "unverified"}, "IA3"),
    ],
)
def test_faults_of_adapters(judge_lora, tensors, config, expected, words):
    result = judge_lora(tensors, **config)
    assert statuses(result) == expected
    assert words in messages(result)


def test_modules_saved_in_full_are_compared_with_the_base(judge_lora):
    idle, head = lora_tensors(b_size=0), "base_model.model.lm_head.weight"
    assert statuses(judge_lora(idle | {head: BASE[EMBED]})) == UNCHANGED
    assert statuses(judge_lora(idle | {head: BASE[EMBED] + 1})) == {"weights-changed": "warn"}


def test_a_file_changed_added_or_removed_after_the_run_fails(tmp_path):
    folder = write_model(tmp_path, BASE)
    files = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    (folder / "README.md").write_text("A card does not change the model.")
    assert [finding.status for finding in check_export(folder, files)] == ["pass"]
    assert [finding.status for finding in check_export(folder, files | {"model.safetensors": None})] == ["pass"]
    write_model(tmp_path, trained(BASE))
    (folder / "config.json").unlink()
    write_adapter(folder)
    changed, missing, added = (finding.message for finding in check_export(folder, files))
    assert changed.startswith("model.safetensors was changed after the run")
    assert missing.endswith("missing: config.json.")
    assert "adapter_model.safetensors" in added


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("{hash}  a b.txt\n", "pass"),
        ("\ufeff{hash} *./a b.txt\r\n\r\n", "pass"),
        ("SHA256 (a b.txt) = {hash}", "pass"),
        ("0" * 64 + "  a b.txt", "fail"),
        ("{hash}  ../a b.txt", "fail"),
        ("nonsense", "fail"),
    ],
)
def test_sha256sums(tmp_path, line, status):
    (tmp_path / "a b.txt").write_text("x")
    (tmp_path / "SHA256SUMS").write_text(line.format(hash=hashlib.sha256(b"x").hexdigest()))
    assert [finding.status for finding in check_sums(tmp_path)] == [status]


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_draws_a_bar_on_a_terminal_only(monkeypatch, base, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(evidence, "_LONG_WORK", 100)
    monkeypatch.setenv("TERM", "xterm")
    check_weights(base, base, progress=True)
    assert ("Comparing weights" in stream.getvalue()) == terminal
