"""Stop tokens, merged configs and the health rules that read saved weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expspec.core.jsonio import dumps
from expspec.merge.adapter import merge
from expspec.verify.audit import audit
from expspec.verify.weights import check_merge, check_weights
from expspec.verify.weights.merged_config import check_config, config_differences
from expspec.weights.end_of_turn import closing_text
from support.tensors import (
    language_model,
    messages,
    sft_entries,
    statuses,
    trained,
    write_adapter,
    write_log,
    write_model,
)

CHAT = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|eot|>\n{% endfor %}"
STOPS = "export-stops-at-end-of-turn"


def with_tokenizer(folder, template=CHAT, stops=None):
    added = [{"id": 1, "content": "<|end|>"}, {"id": 6, "content": "<|eot|>"}, {"id": 3, "content": "<|user|>"}]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>", "chat_template": template}))
    if stops is not None:
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops, "top_k": 7}))
    return folder


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base", language_model())


@pytest.mark.parametrize(
    ("template", "stops", "warns"),
    [
        (CHAT, 1, True),
        (CHAT, [1, 6], False),
        (CHAT + "{{ eos_token }}", 1, False),
        ([{"name": "default", "template": CHAT}], 1, True),
        (None, 5, True),
        (None, 1, False),
        ("{{ raise_exception('no') }}", 1, False),
    ],
)
def test_the_end_of_a_turn_must_be_a_stop_token(tmp_path, base, template, stops, warns):
    run = with_tokenizer(write_model(tmp_path / "run", trained(language_model())), template, stops)
    assert statuses(check_weights(run, base)) == ({STOPS: "warn"} if warns else {})


@pytest.mark.parametrize("template", ["{{ 'a' * 10**10 }}", "{{ ''.__class__.__mro__ }}", "{% if %}"])
def test_a_template_that_does_not_render_tells_nothing(template):
    assert closing_text(template, {}) == ""


def test_templates_close_a_turn_as_in_transformers():
    import trl
    from transformers.utils.chat_template_utils import render_jinja_template

    chat, compared = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "ANSWER"}], 0
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    for file in sorted((Path(trl.__file__).parent / "chat_templates").glob("*_training.jinja"))[::3]:
        try:
            [text], _ = render_jinja_template([chat], chat_template=file.read_text(), **tokens)
        except Exception:
            continue
        if "ANSWER" in text:
            assert closing_text(file.read_text(), tokens, trusted=True) == text.rpartition("ANSWER")[2], file.name
            compared += 1
    assert compared >= 3


@pytest.mark.parametrize("own_file", [True, False])
def test_a_merge_stops_where_its_adapter_ends_a_turn(tmp_path, own_file):
    base = with_tokenizer(
        write_model(tmp_path / "base", language_model(), eos_token_id=1), None, 1 if own_file else None
    )
    adapter = with_tokenizer(write_adapter(tmp_path / "adapter"))
    assert statuses(check_weights(adapter, base)) == {STOPS: "warn"}
    assert statuses(merge(adapter, tmp_path / "merged", base)) == {}
    saved = json.loads((tmp_path / "merged/generation_config.json").read_text())
    assert saved == {"eos_token_id": [1, 6]} | ({"top_k": 7} if own_file else {})


ROPE = {"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}}
OLD_ROPE = {"rope_theta": 5e5, "rope_scaling": None}


@pytest.mark.parametrize(
    ("theirs", "ours", "named"),
    [
        (ROPE, {"rope_parameters": {"rope_theta": 500.0}}, "rope_parameters.rope_theta is 500.0 (base: 500000.0)"),
        (OLD_ROPE, {"hidden_act": "silu"}, "rope_theta is unset"),
        (OLD_ROPE | {"rope_scaling": {"type": "yarn", "factor": 4}}, ROPE, "rope_type is unset"),
        ({"text_config": {"rms_norm_eps": 1e-5}}, {"text_config": {"rms_norm_eps": 1e-6}}, "text_config.rms_norm_eps"),
        ({"sliding_window": 512, "head_dim": 4}, {"sliding_window": None, "head_dim": 4}, "sliding_window"),
        (OLD_ROPE | {"torch_dtype": "bfloat16"}, ROPE | {"dtype": "float32", "layer_types": ["full"]}, None),
        (OLD_ROPE | {"use_cache": True}, {"text_config": ROPE | {"use_cache": False}, "pad_token_id": 0}, None),
        ({"sliding_window": 512, "use_sliding_window": False}, {"use_sliding_window": False}, None),
    ],
)
def test_the_audit_says_how_a_merged_config_differs(tmp_path, theirs, ours, named):
    base, adapter = write_model(tmp_path / "base", language_model(), **theirs), write_adapter(tmp_path / "adapter")
    assert merge(adapter, tmp_path / "merged", base).details["config_differences"] == {}
    (tmp_path / "merged/config.json").write_text(json.dumps(ours))
    evidence = check_merge(tmp_path / "merged", base, adapter)
    assert statuses(evidence) == ({"merge-keeps-config": "warn"} if named else {})
    assert (named or "") in messages(evidence)


@pytest.mark.parametrize("model_type", ["qwen2", "gemma3_text", "qwen2_5_vl"])
def test_a_config_that_transformers_saved_again_is_the_same(tmp_path, model_type):
    from transformers import AutoConfig

    old = {
        "qwen2": OLD_ROPE | {"sliding_window": 32768, "use_sliding_window": False},
        "gemma3_text": {
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "qwen2_5_vl": {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
    }[model_type]
    base = write_model(tmp_path / "base", language_model(), model_type=model_type, torch_dtype="bfloat16", **old)
    AutoConfig.from_pretrained(base).save_pretrained(tmp_path / "merged")
    finding = check_config(config_differences(tmp_path / "merged", base), set())
    assert finding.status == "pass", finding.message


@pytest.mark.parametrize(("size", "expected"), [(1e-8, {"update-large-enough": "warn"}), (1e-6, {})])
def test_a_negligible_update_warns(tmp_path, base, size, expected):
    assert statuses(check_weights(write_model(tmp_path / "run", trained(language_model(), size)), base)) == expected


@pytest.mark.parametrize(
    ("stored", "unchanged", "warns"),
    [
        ("BF16", ["norm"], True),
        ("F32", ["norm"], False),
        ("BF16", ["norm", "embed"], False),
        ("BF16", ["embed"], False),
    ],
)
def test_norm_weights_that_bf16_held_back_warn(tmp_path, base, stored, unchanged, warns):
    kept = {name: value for name, value in language_model().items() if any(part in name for part in unchanged)}
    run = write_model(tmp_path / "run", trained(language_model()) | kept, stored)
    write_log(run, sft_entries())
    assert statuses(audit(run, base)) == ({"trainable-tensors-move": "warn"} if warns else {})


@pytest.mark.parametrize(
    ("steps", "differs", "warns"), [((10, 20), False, True), ((10, 20), True, False), ((19, 20), False, False)]
)
def test_checkpoints_with_the_same_bytes_warn(tmp_path, steps, differs, warns):
    tensors = language_model() | {"model.large.weight": np.ones(2**19, np.float32)}
    base, first, second = write_model(tmp_path / "base", tensors), *(tmp_path / f"run/checkpoint-{n}" for n in steps)
    shutil.copytree(write_model(first, trained(tensors)), second)
    write_log(second, sft_entries(20))
    if differs:  # in a single element, which no sample would find
        with (second / "model.safetensors").open("r+b") as file:
            file.seek(-4, 2)
            file.write(np.float32(3).tobytes())
    assert statuses(audit(tmp_path / "run", base)) == ({"checkpoints-differ": "warn"} if warns else {})
    assert "checkpoints-differ" not in statuses(audit(first, base))


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3)
)


@settings(max_examples=40)
@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=8))
def test_the_fast_json_writer_equals_the_standard_one(value):
    assert dumps(value, indent=2) == json.dumps(value, indent=2)


@pytest.mark.parametrize(("prefix", "loads"), [("model.", True), ("", True), ("model.language_model.", False)])
def test_a_model_with_its_own_code_must_keep_the_bases_names(tmp_path, prefix, loads):
    config = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": {"AutoConfig": "own.Config"}}
    base = write_model(tmp_path / "base", language_model(), **config)
    run = write_model(tmp_path / "run", trained(language_model(prefix)), **config)
    assert statuses(check_weights(run, base)) == ({} if loads else {"export-loads": "fail"})
