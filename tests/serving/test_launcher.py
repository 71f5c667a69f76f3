"""The rules of the `serve` section, and the bundle's serve.sh."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from expspec import api
from expspec.features.serving.commands import filled, server_words

VLLM = {"device": "H100", "quantize": "fp8", "max_tokens": 2048, "scheduling": "sync", "max_images": 2}
OWN = ["server", "{model}", "--port={port}"]
ECHO = f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], os.environ['HF_HUB_OFFLINE']]))\n"


@pytest.mark.parametrize(
    ("serve", "more", "status", "rule", "field"),
    [
        (VLLM | {"device": "T4"}, {}, "fail", "precision-supported", "quantize"),
        (VLLM | {"device": "A100"}, {}, "warn", "precision-supported", "quantize"),
        ({"quantize": "fp8"}, {}, "fail", "precision-supported", "quantize"),
        ({"device": "H1000"}, {}, "warn", "device-known", "device"),
        ({"max_tokens": 4096}, {}, "fail", "context-holds-sequence", "max_tokens"),
        ({"max_tokens": 64}, {}, "fail", "context-holds-sequence", "gates.max_completion_tokens"),
        ({"args": ["--max_model_len=8"]}, {}, "fail", "serve-settings-apply", "args.0"),
        ({"args": ["--host", "0.0.0.0"]}, {}, "fail", "serve-settings-apply", "args.0"),
        ({"command": OWN, "scheduling": "sync"}, {}, "fail", "serve-settings-apply", "scheduling"),
        ({"command": " ".join(OWN)}, {}, "fail", "serve-settings-apply", "command"),
        ({"command": [*OWN, "{base}"]}, {}, "fail", "serve-settings-apply", "command"),
        ({"command": [*OWN, "{upstream}"]}, {}, "fail", "serve-settings-apply", "command"),
        ({"command": OWN[:2]}, {}, "fail", "server-on-loopback", "command"),
        ({"command": [*OWN, "--host=0.0.0.0"]}, {}, "fail", "server-on-loopback", "command"),
        ({"command": ["server", "other/model", "{port}"]}, {}, "fail", "serves-trained-weights", "command"),
        ({"proxy": ["proxy", "{port}"]}, {}, "fail", "serves-trained-weights", "proxy"),
        ({"model_name": "other"}, {}, "fail", "serves-trained-weights", "model_name"),
        ({"adapter": "separate"}, {}, "fail", "serve-settings-apply", "adapter"),
        ({"adapter": "separate"}, {"lora.train_fully": "norm"}, "fail", "serves-trained-weights", "adapter"),
        ({"gates": {"concurrency": 9}}, {}, "fail", "serve-settings-apply", "gates.concurrency"),
        ({"code": "absent.py"}, {}, "warn", "serve-settings-apply", "code.0"),
    ],
)
def test_a_rule_fires(project, serve, more, status, rule, field):
    findings = project.validate("sft", {"serve": serve} | more).findings(status)
    assert [(finding["rule"], finding["field"]) for finding in findings] == [(rule, f"serve.{field}")]
    assert findings[0]["line"]


@pytest.mark.parametrize("health", ["http://localhost/health", "//localhost", "@localhost"])
def test_health_is_only_a_path(project, health):
    assert api.validate(project.spec("sft", {"serve.health": health}, pin=False)).findings[0].field == "serve.health"


def compiled(project, changes):
    spec = project.spec("sft", changes)
    report = api.compile(spec, project / "bundle")
    assert [finding for finding in report.findings if finding.status in ("fail", "warn")] == []
    script = project / "bundle/serve.sh"
    if shutil.which("shellcheck"):
        checked = subprocess.run(["shellcheck", script], capture_output=True, text=True)
        assert checked.returncode == 0, checked.stdout
    for name in ("vllm", "server"):
        project.write(f"bin/{name}", ECHO).chmod(0o755)
    return api.load(spec).spec


def started(project, *arguments):
    environment = os.environ | {"PATH": f"{project / 'bin'}{os.pathsep}{os.environ['PATH']}", "PORT": "8100"}
    command = ["bash", "bundle/serve.sh", *arguments]
    return subprocess.run(command, cwd=project.folder, env=environment, capture_output=True, text=True, timeout=60)


def test_the_script_starts_vllm_as_the_gates_do_and_text_stays_text(project):
    odd = "$(touch x) 'a' {\"b\": {name}}"
    spec = compiled(project, {"name": "-a b=c", "serve": VLLM | {"args": ["--chat-template", odd]}})
    words, offline = json.loads(started(project, "base").stdout)
    assert words == [
        *("serve", str(project / "base"), "--served-model-name", "a-b-c", "--tensor-parallel-size", "1"),
        *("--quantization", "fp8", "--max-model-len", "2048", "--limit-mm-per-prompt", '{"image": 2}'),
        *("--no-async-scheduling", "--chat-template", odd.replace("{name}", "a-b-c")),
        *("--host", "127.0.0.1", "--port", "8100"),
    ]
    values = {"model": project / "base", "name": "a-b-c", "host": "127.0.0.1", "port": 8100}
    assert (words, offline) == ([filled(word, values) for word in server_words(spec, spec.serve)[1:]], "1")
    assert started(project).returncode == 2


def test_an_adapter_is_merged_first_or_loaded_under_the_runs_name(project):
    project.write("adapter/adapter_config.json", "{}")
    compiled(project, {"lora.rank": 12, "serve": {}})
    assert "expspec merge" in started(project, "adapter").stderr
    compiled(project, {"lora.rank": 12, "serve.adapter": "separate"})
    line = " ".join(json.loads(started(project, "adapter", "base").stdout)[0])
    assert line.startswith(f"serve {project / 'base'} --served-model-name tiny-sft-base")
    assert f"--max-lora-rank 16 --lora-modules tiny-sft={project / 'adapter'}" in line


def test_the_script_ends_the_server_when_the_proxy_ends(project):
    waiting = ["sh", "-c", "exec sleep 600", "{model}", "{port}"]
    compiled(project, {"serve": {"command": waiting, "proxy": ["server", "{port}", "{upstream}"]}})
    assert json.loads(started(project, "base").stdout)[0] == ["8100", "http://127.0.0.1:8101"]
