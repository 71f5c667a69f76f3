"""The command lines and the stack of a bundle, against the vLLM release that it asks for."""

import json
import os
import subprocess

import pytest

from expspec import api
from expspec.features.serving.commands import filled, server_words
from support.launching import compiled, finished, isolated, program

VLLM_PYTHON = os.environ.get("VLLM_PYTHON")
needs_vllm = pytest.mark.skipif(not VLLM_PYTHON, reason="VLLM_PYTHON names no Python that has expspec[vllm]")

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
        {"target.vllm.tensor_parallel": 2, "grpo.top_k": 50, "train.precision": "fp16-mixed", "trl": trl},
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
    assert plain["parallel_config"]["worker_extension_cls"] == "expspec.runtime.sampler.worker.WorkerExtension"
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
