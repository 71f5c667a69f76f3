"""Probes that sample from a server on loopback."""

import base64
import importlib.util
import io
import json
import sys
from pathlib import Path

import httpx
import pytest
from PIL import Image
from trl.chat_template_utils import qwen2_5_chat_template

from expspec.runtime.processes import free_port
from expspec.sources import server as client
from support import hub
from support.cli import ROOT, expspec
from support.launching import Started, until
from support.models import QWEN3_8B
from support.probing import probe, random_words, serving
from support.project import Project
from support.teachers import TEACHERS, with_teachers
from support.vision import TEXT_MODEL

KEY = "letmein-please"
AGENT = '''
def square(n: int) -> int:
    """Square a number.

    Args:
        n: The number.
    """
    return n * n


def found(completions, **_):
    return [float(any(m["role"] == "tool" and m["content"] == "4" for m in chat)) for chat in completions]
'''


def test_an_8b_spec_for_a_cluster_is_probed_without_its_weights(project, tmp_path, monkeypatch):
    monkeypatch.setenv("DOOR", KEY)
    config = json.loads((project / "base/config.json").read_text())
    config |= QWEN3_8B | {"architectures": ["Qwen3ForCausalLM"]}
    project.write("base/config.json", json.dumps(config))
    with hub.serving(tmp_path / "caches") as models, serving(models=["other", "org/big"], key=KEY) as server:
        models.publish("org/big", project / "base")
        target = {"device": "H100", "devices_per_node": 8, "strategy": "fsdp2", "launcher": "slurm"}
        changes = {"model": {"repo": "org/big"}, "target": target, "train.precision": "bf16-mixed", "lora.rank": 8}
        spec = project.spec("grpo", changes | {"grpo.temperature": 0.7, "grpo.top_k": 20, "grpo.kl_beta": 0.1})
        flags = ["--server", server.url, "--server-key-env", "DOOR", "--run-dir", project / "probe"]
        result = probe(spec, "--groups", 4, *flags)
        assert "model.safetensors" not in models.downloads
        assert result.json["digest"] == expspec("validate", spec, "--json").json["digest"]
    figures, bodies = result.json["probe"], [body for _, body in server.requests]
    assert (result.code, figures["groups_with_signal"]) == (0, 4), result.text
    assert figures["server"] == {"url": server.url, "model": "org/big"}
    assert "probe-server-matches" not in result.rules("warn")
    assert len(bodies) == len({body["seed"] for body in bodies}) == 32 and not any("n" in body for body in bodies)
    assert {(b["temperature"], b["top_k"], b["max_tokens"], b["prompt"][0], b["prompt"][-1]) for b in bodies} == {
        (0.7, 20, 8, 3, 4)
    }
    endings = [random_words("", body)[1]["choices"][0]["finish_reason"] for body in bodies]
    assert figures["truncated"] == endings.count("length") / 32
    kept = [path.read_bytes() for path in (project / "probe").rglob("*") if path.is_file()]
    assert not any(KEY.encode() in content for content in [*kept, result.text.encode()])


def test_a_strict_server_gets_plain_requests_and_its_limits_are_named(project):
    def strict(path, body):
        is_plain = body.keys() <= {"model", "prompt", "max_tokens", "temperature", "top_p", "seed"}
        return random_words(path, body) if is_plain else (422, {"detail": "Unexpected fields"})

    spec = project.spec("grpo", {"grpo.top_k": 5})
    (project / "base/model.safetensors").unlink()
    with serving(strict, models=["another"]) as server:
        result = probe(spec, "--groups", 2, "--server", server.url.removesuffix("/v1"))
    assert result.code == 0, result.text
    assert server.requests[-1][1]["prompt"].startswith("<|user|> w")
    assert [finding["message"] for finding in result.findings("warn", "probe-server-matches")] == [
        "The server does not take `top_k`, and samples without.",
        "The server's model is `another`, and the spec's is `base`.",
    ]


def test_screenshots_go_to_the_chat_endpoint():
    with serving(models=["model"]) as server:
        result = probe(ROOT / "specs/mini/appgen.yaml", "--groups", 4, "--server", server.url)
    assert result.json["probe"]["episodes"]["completed"] == 32, result.text
    assert {path for path, _ in server.requests} == {"/v1/chat/completions"}
    messages = server.requests[-1][1]["messages"]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
    data = messages[-1]["content"][-1]["image_url"]["url"].partition(",")[2]
    assert Image.open(io.BytesIO(base64.b64decode(data))).format == "PNG"


@pytest.mark.slow
def test_a_server_with_only_a_chat_endpoint(project):
    with serving(lambda path, body: random_words(path, body) if "chat" in path else (404, {})) as server:
        result = probe(project.spec("grpo"), "--groups", 2, "--server", server.url)
    assert (result.code, result.json["probe"]["groups_with_signal"]) == (0, 2)
    assert [message["role"] for message in server.requests[-1][1]["messages"]] == ["user"]


def test_a_served_model_calls_tools_that_run_here(tmp_path):
    project = Project.create(tmp_path / "project", TEXT_MODEL)
    for name in ("base/tokenizer.json", "base/tokenizer_config.json"):
        project.write(name, (project / name).read_text().replace("<|end|>", "<|im_end|>"))
    project.write("base/chat_template.jinja", qwen2_5_chat_template)
    project.write("agent.py", AGENT)

    def calling(path, body):
        if not isinstance(body["prompt"], str):
            return 400, {"error": "The prompt must be text."}
        call = json.dumps({"name": "square", "arguments": {"n": 2 + body["seed"] % 2}})
        text = "Done." if "<tool_response>" in body["prompt"] else f"<tool_call>\n{call}\n</tool_call>"
        return 200, {"choices": [{"text": text, "finish_reason": "stop"}]}

    changes = {"grpo.tools": [{"function": "agent.py:square"}], "grpo.rewards": [{"function": "agent.py:found"}]}
    with serving(calling) as server:
        result = probe(
            project.spec("grpo", changes | {"grpo.max_completion_tokens": 400}), "--groups", 2, "--server", server.url
        )
    figures = result.json["probe"]
    assert (result.code, figures["groups_with_signal"], figures["tool_calls"]) == (0, 2, 16), result.text
    assert figures["completions"][0]["completion"].endswith("[tool] 4\n[assistant] Done.")
    assert figures["made_up_answers"]["empty"]["lost"] == 2 and not result.rules("warn")


def test_a_server_that_fails_while_sampling_is_no_verdict_on_the_spec(project):
    with serving(lambda *_: (500, {"error": "out of memory"})) as server:
        result = probe(project.spec("grpo"), "--server", server.url)
    assert result.code == 2 and "answered 500" in result.err and "out of memory" in result.err


def test_a_busy_server_is_asked_again(monkeypatch):
    monkeypatch.setattr(client, "_PAUSES", (0, 0))
    answers = iter([(429, {}), (503, {}), (200, {"ok": 1})])
    with serving(lambda *_: next(answers)) as server:
        assert client.Server(server.url).request("completions", {}) == {"ok": 1}


def test_mistakes_are_found_before_the_job_and_never_show_a_key(project, monkeypatch):
    monkeypatch.setenv("DOOR", KEY)
    spec = project.spec("grpo")
    teachers = with_teachers(project).spec("grpo", TEACHERS | {"grpo.rewards": ...}, name="teachers.yaml")
    with serving(key="another-key") as locked, serving(models=["a", "b"]) as several:
        for flags, expected in [
            ([spec, "--server", locked.url], "--server-key-env"),
            ([spec, "--server", locked.url, "--server-key-env", "DOOR"], "answered 401"),
            ([spec, "--server", locked.url, "--server-key-env", KEY], "is not set"),
            ([spec, "--server", locked.url.replace("//", f"//me:{KEY}@")], "a password"),
            ([spec, "--server", several.url], "lists `a` and `b`"),
            ([spec, "--server", several.url.removeprefix("http://")], "not an HTTP address"),
            ([spec, "--server-model", "a"], "No server is named"),
            ([teachers, "--server", several.url, "--server-model", "a"], "comes from its teachers"),
        ]:
            result = expspec("probe", *flags)
            assert (result.code, expected in result.err, KEY in result.text) == (2, True, False), result.text
    assert "No answer from" in expspec("probe", spec, "--server", several.url).err


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("openai", "uvicorn", "fastapi"))),
    reason="`transformers serve` needs openai, uvicorn and fastapi",
)
def test_transformers_serve_gives_what_the_trainers_sampler_does(project):
    """That server ignores `n`, refuses token ids, and decodes greedily unless it is told otherwise."""
    spec, port = project.spec("grpo", {"grpo.prompts_per_rollout": 8}), free_port("127.0.0.1")
    program, url = Path(sys.executable).with_name("transformers"), f"http://127.0.0.1:{port}"

    def is_up():
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.HTTPError:
            return False

    with Started(program, "serve", project / "base", "--host", "127.0.0.1", "--port", port, "--device", "cpu"):
        until(is_up, "the server")
        served = probe(spec, "--groups", 16, "--server", url)
    assert served.code == 0, served.text
    assert served.json["probe"]["groups_with_signal"] == 16 and "probe-server-matches" not in served.rules("warn")
    # The server leaves out the special tokens, which are an eighth of this vocabulary.
    own = probe(spec, "--groups", 16).json["probe"]
    assert served.json["probe"]["reward"]["mean"] == pytest.approx(own["reward"]["mean"], abs=0.1)
    assert served.json["probe"]["truncated"] == pytest.approx(own["truncated"], abs=0.2)
