"""What TRL or vLLM would refuse once the model is loaded is refused before the queue."""

import dataclasses
import itertools
import json

import pytest

from expspec import api
from expspec.plan.context import ValidationContext, apply_rules
from expspec.plan.vllm import vllm_arguments
from expspec.sources.inputs import Inputs
from support.models import QWEN3_8B, SMALL
from support.vision import vision_project

RULE, KWARGS, WEIGHTS = "vllm-settings-apply", "trl.generation_kwargs", "trl.vllm_importance_sampling_"
COLOCATE = {"target": {"device": "H100", "vllm": {}}, "train.precision": "bf16-mixed"}
SERVER = {"target.vllm.mode": "server"}
UNCORRECTED = {f"{WEIGHTS}correction": False, "target.vllm.max_logprob_gap": None}


def found(project, changes, config=None):
    if config:
        project.write("config.json", json.dumps(config))
        changes = {"model": {"repo": "org/model", "revision": "a" * 40, "config": "config.json"}} | changes
    findings = project.validate("grpo", COLOCATE | changes, "--offline").json["findings"]
    ours = (finding for finding in findings if finding["rule"] in (RULE, "sampling-varies"))
    return {(finding["status"], finding["field"]) for finding in ours}


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"grpo.top_p": 0.95}, "fail"),
        (SERVER | {"trl.min_p": 0.05}, "fail"),
        ({"trl.vllm_structured_outputs_regex": "[0-9]+"}, "fail"),
        ({f"{KWARGS}.structured_outputs": {"choice": ["a", "b"]}}, "fail"),
        ({"trl.repetition_penalty": 1.1}, "fail"),
        ({f"{KWARGS}.presence_penalty": 0.5}, "warn"),
        ({f"{KWARGS}.min_p": 0.1}, "warn"),
        ({f"{KWARGS}.no_repeat_ngram_size": 3}, "fail"),
        (SERVER | {f"{KWARGS}.no_repeat_ngram_size": 3}, "warn"),
        ({f"{KWARGS}.n": 8}, "fail"),
        ({f"{KWARGS}.logprobs": 5}, "fail"),
        ({f"{KWARGS}.seed": 1}, "fail"),
        (SERVER | {f"{KWARGS}.seed": 1}, "warn"),
        ({f"{KWARGS}.min_tokens": 9}, "fail"),
        (UNCORRECTED | {f"{KWARGS}.frequency_penalty": "high"}, "fail"),
        (UNCORRECTED | {"trl.min_p": 1.5}, "fail"),
        (UNCORRECTED | {"trl.repetition_penalty": 0}, "fail"),
        ({"grpo.temperature": 2.5}, "fail"),
        ({"grpo.temperature": 0.001}, "warn"),
        ({f"{WEIGHTS}clip_min": 3}, "fail"),
        ({f"{WEIGHTS}mode": "token_truncate", f"{WEIGHTS}clip_max": None}, "fail"),
        ({"trl.vllm_max_model_length": -1}, "fail"),
        ({"grpo.prompts_per_rollout": 1024}, "fail"),
        ({"lora.train_fully": ["lm_head"]}, "fail"),
        ({"lora.targets": ["q_proj", "embed_tokens"]}, "warn"),
        ({"target.strategy": "fsdp2", "target.devices_per_node": 2, "lora.quantize": "nf4"}, "fail"),
    ],
)
def test_the_last_of_these_fields_is_reported(project, changes, status):
    assert found(project, changes) == {(status, [*changes][-1])}


@pytest.mark.parametrize(
    "changes",
    [
        {"grpo.top_p": 0.95, "grpo.top_k": 512, "trl.min_p": 0.05, "trl.vllm_structured_outputs_regex": "[0-9]+"},
        UNCORRECTED | {"grpo.top_p": 0.95, "trl.repetition_penalty": 1.1, f"{KWARGS}.presence_penalty": 0.5},
        {KWARGS: {"stop": ["</answer>"], "min_tokens": 8, "n": 1}, "grpo.temperature": 2, f"{WEIGHTS}clip_min": 0.5},
        SERVER | {"trl.vllm_max_model_length": -1, "grpo.prompts_per_rollout": 1024},
        {"lora": {"quantize": "nf4", "train_fully": ["norm"]}},
    ],
)
def test_settings_that_work_pass_in_silence(project, changes):
    assert not found(project, changes)


def test_what_is_refused_depends_on_the_model(project):
    assert not found(project, {"lora.train_fully": ["lm_head"]}, QWEN3_8B)
    for settings, status in [({"load_in_8bit": True}, "fail"), ({"quant_method": "awq"}, "warn")]:
        assert found(project, {"lora": {}}, SMALL["qwen3"] | {"quantization_config": settings}) == {(status, "model")}


def test_a_server_cannot_be_sent_images_in_tiles(tmp_path):
    project = vision_project(tmp_path / "project")
    assert found(project, SERVER) == {("fail", "target.vllm.mode")} and not found(project, {})


@pytest.mark.filterwarnings("ignore:`vllm_importance_sampling_cap` is deprecated")
def test_the_rules_refuse_exactly_what_trls_config_does(project, tmp_path):
    from trl import GRPOConfig

    contract = api.load(project.spec("grpo", COLOCATE))
    choices = [
        [{}, {"top_k": 50}],
        [{}, {"top_p": 0.9}, {"min_p": 0.1}, {"min_p": 0.0}, {"vllm_structured_outputs_regex": ""}],
        [
            {},
            {"repetition_penalty": 1.2},
            {"clip_min": 3.0},
            {"clip_min": 1.0, "cap": 0.5},
            {"clip_min": 4.0, "cap": 5.0},
        ],
        [{}, {"correction": False}, {"mode": "token_truncate", "clip_max": None}],
    ]
    refusals = 0
    for parts in itertools.product(*choices):
        short = {key: value for part in parts for key, value in part.items()}
        weights = ("clip_min", "clip_max", "cap", "correction", "mode")
        keys = {WEIGHTS[4:] + key if key in weights else key: value for key, value in short.items()}
        typed = {key: keys.pop(key) for key in ("top_k", "top_p") if key in keys}
        spec = contract.spec.model_copy(update={"trl": keys, "grpo": contract.spec.grpo.model_copy(update=typed)})
        context = ValidationContext(dataclasses.replace(contract, spec=spec), Inputs())
        is_refused = any(finding.status == "fail" for finding in apply_rules(context, ["plan.rules.vllm_sampling"])[0])
        try:
            GRPOConfig(tmp_path, use_cpu=True, bf16=False, **vllm_arguments(spec) | typed | keys)
        except ValueError:
            refusals += 1
            assert is_refused, short
        else:
            assert not is_refused, short
    assert 0 < refusals < 150
