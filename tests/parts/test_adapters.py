"""Continuing an adapter, DoRA and added tokens, from training to the merged model."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.cli import expspec
from support.engines import spec_under, tensors
from support.fields import assert_every_field_is_noticed, fields_below
from support.hub import serving
from support.project import Project, prompts
from support.runs import killed_at, same_weights, train

LORA = {"rank": 4, "dora": True}
CONTINUED = LORA | {"start_from": {"path": "first-run/model"}}
TOKENS = {"add": ["<think>"], "add_special": ["<|sep|>"]}


@pytest.fixture(scope="module")
def lab(tmp_path_factory, tiny_model):
    project = Project.create(tmp_path_factory.mktemp("adapters") / "project", tiny_model)
    answer = [{"role": "assistant", "content": "<think> <|sep|>"}]
    project.rows("new.jsonl", [row | {"completion": answer} for row in prompts(16)])
    return project


@pytest.fixture(scope="module")
def first(lab):
    run = train(lab.spec("sft", {"lora": LORA, "train.learning_rate": 0.03}, name="first.yaml"))
    run.verified()
    return run


def logits_of(folder, adapter=None, rows=None):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    with torch.no_grad():
        return model(torch.tensor([[9, 10, 11, (rows or 64) - 1]])).logits


def merged(run, out):
    result = expspec("merge", run.folder, "--out", out, "--dtype", "fp32", "--json")
    assert result.code == 0, result.text
    return out


def test_dora_trains_magnitudes_and_merges_to_the_same_model(lab, first, tmp_path):
    saved, base = load_file(first.folder / "model/adapter_model.safetensors"), load_file(lab / "base/model.safetensors")
    name = "model.layers.0.mlp.up_proj"
    at_start = base[f"{name}.weight"].float().norm(dim=1)
    assert (saved[f"base_model.model.{name}.lora_magnitude_vector"] - at_start).abs().max() > 0.01
    expected = logits_of(lab / "base", first.folder / "model")
    assert torch.allclose(logits_of(merged(first, tmp_path / "merged")), expected, atol=1e-4)
    planned = lab.validate("sft", {"lora": LORA}).findings("pass", "lora-targets-match")[0]["observed"]["elements"]
    assert planned == sum(tensor.numel() for tensor in saved.values())


def test_grpo_continues_an_adapter_which_is_also_its_reference(lab, first):
    changes = {"lora": CONTINUED, "grpo.kl_beta": 0.1, "train.save_every": 1, "train.steps": 2}
    run = train(lab.spec("grpo", changes | {"train.learning_rate": 1e-4}, name="second.yaml"))
    result = run.verified()
    start, end = (load_file(each.folder / "model/adapter_model.safetensors") for each in (first, run))
    assert 0 < max(float((end[name] - start[name]).abs().max()) for name in start) < 3e-4
    assert run.record.steps[0].metrics["kl"] == 0 < run.record.steps[1].metrics["kl"]
    assert not list(run.folder.glob("*/ref"))
    for report in (result, expspec("audit", run.folder, "--json")):
        assert "differs from the starting adapter's" in report.findings("pass", "weights-changed")[0]["message"]
    assert [parent["relation"] for parent in result.json["lineage"]["models"][0]["parents"]] == ["base", "adapter"]
    assert fields_below("lora.start_from", "lora.dora") <= assert_every_field_is_noticed(run)

    train(run.spec, lab / "resumed", before=killed_at(2))
    assert same_weights(train(run.spec, lab / "resumed", resume=True).folder / "model", run.folder / "model")


def test_an_inherited_adapter_is_no_update_and_a_lost_one_no_evidence(lab, first):
    shutil.copytree(first.folder / "model", lab / "copy")
    lora = LORA | {"start_from": {"path": "copy"}}
    changes = {"lora": lora, "grpo.rewards": [{"function": "rewards.py:constant"}], "train.steps": 1}
    dead = train(lab.spec("grpo", changes, name="dead.yaml"))
    for report in (dead.verify(), expspec("audit", dead.folder, "--json")):
        assert "equals that of the starting adapter" in report.findings("fail", "weights-changed")[0]["message"]
    shutil.rmtree(lab / "copy")
    for report in (dead.verify(), expspec("audit", dead.folder, "--json")):
        assert report.findings("unverified", "weights-changed") and not report.findings("pass", "weights-changed")


@pytest.mark.parametrize(
    ("change", "field", "fix"),
    [
        ({"rank": 8}, "lora.rank", "Set `rank: 4`."),
        ({"alpha": 4}, "lora.alpha", "Set `alpha: 16`."),
        ({"dora": False}, "lora.dora", "Set `dora: true`."),
        ({"targets": ["q_proj"]}, "lora.targets", "Set `targets: ["),
        ({"train_fully": ["norm"]}, "lora.train_fully", "Set `train_fully: []`."),
        ({"start_from": {"path": "base"}}, "lora.start_from", "To continue from a full model"),
    ],
)
def test_validate_refuses_another_adapter_than_lora_describes(lab, first, change, field, fix):
    (failure,) = lab.validate("grpo", {"lora": CONTINUED | change}).findings("fail", "starting-adapter-matches")
    assert failure["field"] == field and failure["fix"].startswith(fix)


def test_targets_are_compared_by_the_modules_that_they_select(lab, first):
    result = lab.validate("grpo", {"lora": CONTINUED | {"targets": ".*_proj"}})
    assert (result.code, result.findings("warn", "starting-adapter-matches")) == (0, [])


def test_an_adapter_on_the_hub_is_checked_without_its_weights(lab, first, tmp_path):
    with serving(tmp_path / "caches") as hub:
        hub.publish("org/adapter", first.folder / "model")
        lora = LORA | {"start_from": {"repo": "org/adapter"}}
        assert lab.validate("sft", {"lora": lora | {"rank": 2}}).rules("fail") == {"starting-adapter-matches"}
        assert not list((tmp_path / "caches").rglob("*.safetensors"))
        run = train(lab.spec("sft", {"lora": lora, "train.steps": 1}), tmp_path / "run")
        assert "starting adapter's" in run.verified().findings("pass", "weights-changed")[0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_sharded_engines_continue_an_adapter_with_added_tokens(lab, strategy, tmp_path):
    lora = {"rank": 4, "train_fully": ["embed_tokens", "lm_head"]}
    start = train(lab.spec("sft", {"lora": lora, "tokens": TOKENS, "train.learning_rate": 0.03}), tmp_path / "start")
    start.verified()
    lora["start_from"] = {"path": str(start.folder / "model")}
    changes = {"lora": lora, "tokens": TOKENS, "grpo.kl_beta": 0.1, "train.steps": 2, "train.learning_rate": 1e-4}
    run = train(spec_under(lab, strategy, "grpo", changes), tmp_path / "run")
    run.verified()
    before, after = tensors(start.folder / "model"), tensors(run.folder / "model")
    assert 0 < max(float((after[name] - before[name]).abs().max()) for name in before) < 3e-4
    assert run.record.steps[0].metrics["kl"] == pytest.approx(0, abs=1e-9)


def test_dora_is_refused_on_embeddings(lab):
    (failure,) = lab.validate("sft", {"lora": LORA | {"targets": ["embed_tokens"]}}).findings("fail")
    assert failure["field"] == "lora.dora"


def answer_of(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(prompts(1)[0]["prompt"], add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(input_ids=inputs["input_ids"], max_new_tokens=2, do_sample=False)[0, -2:]
    return ids.tolist(), tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("lora", [None, {"train_fully": ["embed_tokens", "lm_head"]}], ids=["full", "lora"])
def test_the_model_learns_to_write_added_tokens(lab, tmp_path, lora):
    changes = {"tokens": TOKENS, "lora": lora, "data.train.path": "new.jsonl"}
    run = train(lab.spec("sft", changes | {"train.steps": 16, "train.learning_rate": 0.02}), tmp_path / "run")
    assert run.verified().findings("warn") == []
    assert expspec("audit", run.folder, "--json").findings("warn") == []
    folder = merged(run, tmp_path / "merged") if lora else run.folder / "model"
    assert json.loads((folder / "config.json").read_text())["vocab_size"] == 66
    assert answer_of(folder) == ([64, 65], "<think>")
    if lora:
        assert torch.allclose(logits_of(folder, rows=66), logits_of(lab / "base", run.folder / "model", 66), atol=1e-4)
        continued = changes | {"lora": lora | {"start_from": {"path": str(run.folder / "model")}}, "train.steps": 1}
        (failure,) = lab.validate("sft", continued | {"tokens": {"add": ["<|sep|>", "<think>"]}}).findings("fail")
        assert failure["message"].endswith('the added tokens ["<think>", "<|sep|>"].')
        again = train(lab.spec("sft", continued), tmp_path / "again")
        again.verified()
        assert again.record.steps[0].loss < run.record.steps[-1].loss * 1.5
    else:
        assert fields_below("tokens") <= assert_every_field_is_noticed(run)


def test_grpos_reference_model_gets_the_same_new_rows(lab):
    run = train(lab.spec("grpo", {"tokens": TOKENS, "grpo.kl_beta": 0.1, "train.steps": 1}, name="kl.yaml"))
    run.verified()
    assert run.record.steps[0].metrics["kl"] == 0


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({"lora.train_fully": ["lm_head"]}, "Set `lora.train_fully: [lm_head, embed_tokens]`."),
        ({"tokens.add_special": ["<think>"]}, "Remove one."),
        ({"tokens": {}}, "Give `add` or `add_special`."),
    ],
)
def test_validate_refuses_tokens_that_cannot_be_trained(lab, changes, fix):
    (failure,) = lab.validate("sft", {"tokens": TOKENS} | changes).findings("fail")
    assert failure["fix"] == fix
