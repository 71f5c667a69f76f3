"""vLLM as the sampler. It cannot generate without a GPU, so the real trainer gets a second copy of the model."""

import json
import os
import subprocess

import pytest

from expspec import api
from expspec.features.serving.commands import filled, server_words
from expspec.plan.rules import vllm as rules
from expspec.runtime import prepare
from support.launching import compiled, finished, isolated, program
from support.runs import train

VLLM_PYTHON = os.environ.get("VLLM_PYTHON")
needs_vllm = pytest.mark.skipif(not VLLM_PYTHON, reason="VLLM_PYTHON names no Python that has expspec[vllm]")

_SAMPLER = """
import torch, trl.trainer.grpo_trainer
from types import SimpleNamespace as Space

class Sampler:
    def __init__(self, model, **keywords):
        vars(self).update(keywords, model=model, copy=type(model).from_pretrained(model.name_or_path).float())
        config = Space(
            model_config=Space(model=os.environ.get("LOADED", model.name_or_path)),
            parallel_config=Space(tensor_parallel_size=self.tensor_parallel_size),
            cache_config=Space(gpu_memory_utilization=self.gpu_memory_utilization),
        )
        self.llm = Space(llm_engine=Space(vllm_config=config))

    def sync_weights(self):
        if "STALE" not in os.environ:
            self.copy.load_state_dict(self.model.state_dict())

    @torch.no_grad()
    def generate(self, prompts, **_):
        ids, scores = torch.tensor(prompts), []
        for _ in range(self.max_completion_length):
            choices = torch.distributions.Categorical(logits=self.copy(ids).logits[:, -1])
            token = choices.sample()
            ids = torch.cat([ids, token[:, None]], 1)
            scores.append(choices.log_prob(token))
        return prompts, ids[:, -len(scores) :].tolist(), torch.stack(scores, 1)[..., None].tolist(), None, None

trl.trainer.grpo_trainer.VLLMGeneration = Sampler
"""

# Gives each command line to vLLM's own parser and config classes, and prints what /server_info would say.
_PARSE = """
import json, sys
from pydantic import TypeAdapter
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, serve, results = FlexibleArgumentParser(), ServeSubcommand(), []
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for words in json.loads(sys.argv[1]):
    try:
        arguments = parser.parse_args(words)
    except SystemExit:
        results.append(None)
        continue
    serve.validate(arguments)
    arguments.model = arguments.model_tag
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    results.append(TypeAdapter(type(config)).dump_python(config, mode="json", fallback=str) | {"host": arguments.host})
json.dump(results, open(sys.argv[2], "w"), default=str)
"""


@pytest.fixture
def sampled(project, monkeypatch):
    monkeypatch.setattr(rules, "_obstacle", lambda spec: None)
    monkeypatch.setattr(prepare, "check_packages", lambda *_: [])

    def run(changes=None, **keywords):
        settings = {"target.vllm": {}, "train.learning_rate": 0.02, "train.steps": 12, "train.schedule": "constant"}
        return train(project.spec("grpo", settings | (changes or {})), before=_SAMPLER, **keywords)

    return run


def test_a_sampler_that_gets_every_update_passes(sampled):
    run = sampled()
    result = run.verified()
    assert result.json["logprob_gap"]["steps"] == 12 and result.json["logprob_gap"]["max"] < 1e-4
    assert result.findings("pass", "sampler-matches-trainer")
    observed = run.record.last("begin")["observed"]
    assert (observed["target.vllm.mode"], observed["target.vllm.memory_share"]) == ("colocate", 0.3)

    run.record.path.write_text(run.record.path.read_text().replace("sampling_logp_difference", "other"))
    assert run.verify().rules("unverified") == {"sampler-matches-trainer"}


def test_a_sampler_that_gets_no_update_stops_the_run(sampled, project):
    run = sampled(env={"STALE": 1})
    result = run.verify()
    [finding] = result.findings("fail")
    assert finding["rule"] == "sampler-matches-trainer" and finding["observed"] > 0.2
    assert result.json["updates"]["effective"] == result.json["updates"]["steps"] < 12

    resumed = sampled({"target.vllm.max_logprob_gap": 50}, env={"STALE": 1}, resume=True)
    assert resumed.verified().json["updates"]["steps"] == 12
    resumed.spec.write_text(resumed.spec.read_text().replace("max_logprob_gap: 50", "max_logprob_gap: 0.2"))
    assert resumed.verify().rules("fail") == {"sampler-matches-trainer"}


def test_a_sampler_with_another_model_never_trains(sampled):
    result = sampled(env={"LOADED": "org/model"}).verify()
    assert "vLLM loaded" in result.findings("fail", "setting-took-effect")[0]["message"]
    assert result.json["updates"]["steps"] == 0


def parsed(lines, folder):
    variables = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "VLLM_HOST_IP": "127.0.0.1", "HOME": folder}
    variables |= {"VLLM_NO_USAGE_STATS": 1, "DO_NOT_TRACK": 1, "HF_HUB_OFFLINE": 1}
    command = [VLLM_PYTHON, "-c", _PARSE, json.dumps(lines), folder / "parsed.json"]
    result = finished(*isolated(), *command, env=variables)
    assert result.code == 0, result.text[-3000:]
    return json.loads((folder / "parsed.json").read_text())


@needs_vllm
def test_the_flags_of_a_serve_section_pass_vllms_own_parser(project, tmp_path):
    values = {"model": project / "base", "base": project / "base", "name": "tiny", "host": "127.0.0.1", "port": 8123}
    whole = {"device": "H100", "quantize": "fp8", "max_tokens": 512, "scheduling": "sync", "memory_share": 0.5}
    apart = {"device": "H100", "adapter": "separate", "tensor_parallel": 2, "scheduling": "async", "max_images": 2}
    lines = []
    for changes in ({"serve": whole}, {"serve": apart, "lora.rank": 12}):
        spec = api.load(project.spec("sft", changes)).spec
        lines.append([filled(word, values) for word in server_words(spec, spec.serve)[1:]])
    whole, apart = parsed(lines, tmp_path)
    assert whole["host"] == "127.0.0.1"
    assert (whole["model_config"]["max_model_len"], whole["model_config"]["quantization"]) == (512, "fp8")
    assert whole["scheduler_config"]["async_scheduling"] is False
    assert (apart["lora_config"]["max_lora_rank"], apart["parallel_config"]["tensor_parallel_size"]) == (16, 2)


@needs_vllm
def test_the_servers_flags_pass_vllms_own_parser(project, tmp_path):
    lines, echo = [], {"EXPSPEC_PYTHON": program(tmp_path / "python", "printf '%s\\n' \"${@:4}\"")}
    trl = {"vllm_max_model_length": 512, "vllm_model_impl": "transformers", "trust_remote_code": True}
    for changes in (
        {},
        {"target.vllm.tensor_parallel": 2, "grpo.top_p": 0.9, "train.precision": "fp16-mixed", "trl": trl},
    ):
        bundle = compiled(project.spec("grpo", {"target": {"device": "H100", "vllm": {"mode": "server"}}, **changes}))
        lines.append(
            finished("bash", bundle / "vllm.sh", project / "base", "127.0.0.1", 8123, env=echo).out.splitlines()
        )
    plain, rich, wrong = parsed([*lines, [*lines[0], "--no-such-flag"]], tmp_path)
    assert wrong is None
    assert (plain["host"], plain["model_config"]["model"]) == ("127.0.0.1", str(project / "base"))
    assert plain["weight_transfer_config"]["backend"] == "nccl"
    assert plain["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert plain["cache_config"]["gpu_memory_utilization"] == 0.9
    assert rich["parallel_config"]["tensor_parallel_size"] == 2
    assert (rich["model_config"]["max_model_len"], rich["model_config"]["return_sampling_mask"]) == (512, True)


@needs_vllm
def test_the_stack_that_resolves_with_vllm_is_the_bundles_and_trains(project):
    bundle = compiled(project.spec("grpo", {"target": {"device": "H100", "vllm": {}}}))
    pins = [line for line in (bundle / "requirements.txt").read_text().splitlines() if "==" in line]
    script = "import sys, importlib.metadata as m; print(*(f'{n}=={m.version(n)}' for n in sys.argv[1:]))"
    names = [pin.partition("==")[0] for pin in pins]
    assert subprocess.check_output([VLLM_PYTHON, "-c", script, *names], text=True).split() == pins
    variables = {"EXPSPEC_PYTHON": VLLM_PYTHON, "VLLM_NO_USAGE_STATS": 1, "VLLM_HOST_IP": "127.0.0.1"}
    result = finished(*isolated(), "bash", compiled(project.spec()) / "launch.sh", project / "run", env=variables)
    assert result.code == 0, result.text
