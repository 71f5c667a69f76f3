"""Training against a real vLLM that generates on a CPU. `scripts/test-vllm` builds its environment and runs these."""

import contextlib
import json
import multiprocessing
import os
import shutil
import sys
import urllib.request

import psutil
import pytest

from expspec.runtime.processes import free_port
from support import architectures, runs
from support.agents import agent_spec, episodes
from support.cli import expspec
from support.launching import compiled, finished, program, until
from support.models import build
from support.project import Project
from support.runs import killed_at, same_weights
from support.samplers import NEVER_MERGES, NEVER_SYNCS, assert_in_sync, assert_stopped_as_stale, never_sends
from support.teachers import TEACHERS, with_teachers
from support.vision import vision_project

IS_ON = bool(os.environ.get("EXPSPEC_TEST_VLLM"))
pytestmark = pytest.mark.skipif(not IS_ON, reason="needs a real vLLM: run scripts/test-vllm")
both_modes = pytest.mark.parametrize("mode", ["colocate", "server"])

if IS_ON:  # importing these takes longer than a test
    _VLLM = ["v1.worker.cpu_worker", "entrypoints.cli.serve", "entrypoints.cli.main", "model_executor.models.llama"]
    _VLLM += ["v1.worker.cpu_model_runner", "entrypoints.llm", "v1.engine.llm_engine"]
    multiprocessing.set_forkserver_preload([*(f"vllm.{name}" for name in _VLLM), "support.warm"])

SLOWLY = {"train.learning_rate": 1e-6}
LORA = {"lora": {"rank": 8, "alpha": 32}}


@pytest.fixture(scope="session")
def wide_model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("wide") / "model")
    widen(folder)
    return folder


def widen(folder):
    """Give a model new weights, and attention heads of 32, the smallest that vLLM's CPU kernels take."""
    import torch

    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {"head_dim": 32, "hidden_size": 64, "max_position_embeddings": 256}
    if "mrope_section" in text.get("rope_parameters", {}):
        text["rope_parameters"]["mrope_section"] = [6, 5, 5]
    if vision := config.get("vision_config"):
        vision |= {"hidden_size": 64} | ({"out_hidden_size": 64} if "out_hidden_size" in vision else {})
    torch.manual_seed(0)
    build(config, "cpu").to(torch.bfloat16).save_pretrained(folder)


@pytest.fixture
def project(tmp_path, wide_model):
    return Project.create(tmp_path / "project", wide_model)


def settings(mode, *changes):
    usual = {"target.vllm": {"mode": mode}, "train.steps": 3, "train.schedule": "constant", "grpo.group_size": 4}
    return {key: value for part in (usual, *changes) for key, value in part.items()}


@contextlib.contextmanager
def server_for(spec):
    """The server of the spec's vllm.sh, forked from the process that has imported vLLM. Gives its URL."""
    port, log = free_port(""), spec.with_suffix(".vllm.log")
    echo = {"EXPSPEC_PYTHON": program(spec.parent / "echo", "printf '%s\\n' \"${@:3}\"")}
    words = finished("bash", compiled(spec) / "vllm.sh", spec.parent / "base", "127.0.0.1", port, env=echo).out
    source = f"import sys; sys.argv = {words.splitlines()!r}; from vllm.entrypoints.cli.main import main; main()"
    log.write_text("")
    server = runs._context().Process(
        target=runs._rank, args=(source, str(log), os.environ | {"VLLM_SERVER_DEV_MODE": "1"})
    )
    server.start()

    def answers():
        assert server.is_alive(), log.read_text()[-3000:]
        with contextlib.suppress(OSError):
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health")

    try:
        url = f"http://127.0.0.1:{port}"
        until(answers, "the server")
        yield url
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()
        server.join()


def train(spec, **keywords):
    if "mode: server" not in spec.read_text():
        return runs.train(spec, **keywords)
    with server_for(spec) as url:
        return runs.train(spec, env={"EXPSPEC_VLLM_URL": url}, **keywords)


def draws(run):
    """The tokens of each rollout, for a spec whose reward is NOTING."""
    return [json.loads(line.partition(" ")[2]) for line in run.log.splitlines() if line.startswith("draws ")]


NOTING = """
def noting(completion_ids, **kwargs):
    print(f"\\ndraws {[list(ids) for ids in completion_ids]}", flush=True)
    return [sum(token % 2 for token in ids) / 8 for ids in completion_ids]
"""


def same_prompts(project):
    """Changes with which only the sampler can make two rollouts differ."""
    project.write("noting.py", NOTING)
    project.rows("same.jsonl", [{"prompt": [{"role": "user", "content": "w1"}]}] * 16)
    return SLOWLY | {"data.train.path": "same.jsonl", "grpo.rewards": [{"function": "noting.py:noting"}]}


@both_modes
@pytest.mark.parametrize(("changes", "fault"), [({}, NEVER_SYNCS), (LORA, NEVER_MERGES)], ids=["full", "lora"])
def test_at_a_rate_of_1e_6_only_a_stale_sampler_is_stopped(project, mode, changes, fault):
    assert_in_sync(train(project.spec("grpo", settings(mode, SLOWLY, changes), name="healthy.yaml")), 2)
    assert_stopped_as_stale(train(project.spec("grpo", settings(mode, SLOWLY, changes)), before=fault))


def test_one_layer_that_is_left_out_is_named(project):
    run = train(project.spec("grpo", settings("colocate", SLOWLY)), before=never_sends("layers.1."))
    assert_stopped_as_stale(run, "layer 1")


def test_updates_that_bf16_rounds_away_are_no_fault(project):
    changes = LORA | {"train.learning_rate": 1e-12}
    result = train(project.spec("grpo", settings("colocate", changes))).verify()
    assert result.json["weight_sync"] == {"checked": 2, "arrived": 0, "missed": 0}
    assert not result.findings("fail", "sampler-gets-updates")


@both_modes
def test_two_seeds_give_different_weights(project, mode):
    changes = settings(mode, same_prompts(project), {"train.steps": 1})
    first, second = (train(project.spec("grpo", changes | {"seed": seed}, name=f"{seed}.yaml")) for seed in (1, 2))
    assert first.verified() and second.verified() and draws(first) != draws(second)
    assert not same_weights(first.folder / "model", second.folder / "model")


@both_modes
def test_a_resume_does_not_replay_the_first_rollouts(project, mode):
    changes = settings(mode, same_prompts(project), {"train.steps": 4, "train.save_every": 2})
    spec = project.spec("grpo", changes)
    before = draws(train(spec, before=killed_at(3)))
    resumed = train(spec, resume=True)
    assert_in_sync(resumed, 2)
    assert len(before) == 3 and not {str(ids) for ids in before[0]} & {str(ids) for ids in draws(resumed)[0]}
    if mode == "colocate":
        whole = train(project.spec("grpo", changes, name="whole.yaml"))
        assert same_weights(whole.folder / "model", resumed.folder / "model")


@pytest.mark.parametrize(("mode", "tensor_parallel"), [("colocate", 1), ("colocate", 2), ("server", 1)])
def test_two_ranks_draw_different_completions(project, mode, tensor_parallel):
    changes = {"target.devices_per_node": 2, "target.vllm.tensor_parallel": tensor_parallel, "train.steps": 2}
    run = train(project.spec("grpo", settings(mode, same_prompts(project), changes)))
    assert_in_sync(run, 1)
    assert len({str(ids) for rollout in draws(run) for ids in rollout}) == 16


@both_modes
def test_an_environment(project, mode):
    project.rows("held.jsonl", [{"top": top} for top in (1, 2, 3)])
    run = train(agent_spec(project, settings(mode, {"train.steps": 2, "data.eval": {"path": "held.jsonl"}})))
    assert_in_sync(run, 1)
    assert max(episode["turns"] for episode in episodes(run)) > 1 and run.record.events("evaluation")


@both_modes
def test_teachers(project, mode):
    run = train(with_teachers(project).spec("grpo", settings(mode, TEACHERS)))
    assert_in_sync(run, 2)
    assert all(met["taught"] for event in run.record.events("teachers") for met in event["met"])


def as_published(folder):
    """Give a tiny Gemma 3 the tensor names and the newline tokens of the real one, which vLLM looks up."""
    from safetensors.torch import load_file, save_file
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["\n" * length for length in range(1, 5)])
    tokenizer.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    nested = {name.replace("vision_tower.", "vision_tower.vision_model."): w.clone() for name, w in weights.items()}
    save_file(nested, folder / "model.safetensors", {"format": "pt"})


SAME_PROMPT_IDS = """
from trl.generation.vllm_generation import VLLMGeneration
_generate = VLLMGeneration.generate
def generate(self, prompts, *arguments, **keywords):
    result = _generate(self, prompts, *arguments, **keywords)
    assert [list(ids) for ids in result[0]] == prompts, f"vLLM sampled after {result[0][0]}, not {prompts[0]}"
    return result
VLLMGeneration.generate = generate
"""


@pytest.mark.parametrize(
    ("mode", "model_type"),
    [("colocate", "qwen3_vl"), ("server", "qwen3_vl"), ("colocate", "idefics3"), ("colocate", "gemma3")],
)
def test_images(tmp_path, mode, model_type):
    project = vision_project(tmp_path / "project")
    shutil.rmtree(project / "base")
    architectures.make(model_type, project / "base")
    widen(project / "base")
    if model_type == "gemma3":
        as_published(project / "base")
    limits = {"vision.max_pixels": 64 * 64} if model_type == "qwen3_vl" else {}
    run = train(project.spec("grpo", settings(mode, limits, {"vision.tower": "trained"})), before=SAME_PROMPT_IDS)
    assert assert_in_sync(run, 2).findings("pass", "vision-parts-as-asked")


def test_launch_sh_starts_a_server_trains_and_verifies(project):
    spec = project.spec("grpo", settings("server", SLOWLY, LORA))
    result = finished("bash", compiled(spec) / "launch.sh", project / "run", env={"EXPSPEC_PYTHON": sys.executable})
    assert result.code == 0, result.text[-3000:]
    assert expspec("verify", spec, project / "run", "--json").json["weight_sync"]["arrived"] == 2
