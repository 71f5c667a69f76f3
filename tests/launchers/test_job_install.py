"""How a job on a fresh machine installs its packages and fetches its inputs, and what a network error does to it."""

import contextlib
import http.server
import io
import os
import shutil
import socket
import threading
import zipfile

import pytest

from expspec import api
from expspec.runtime import prepare
from expspec.sources.fetch import is_network_error
from support.hub import serving
from support.launching import compiled, finished, program

JOB = {"EXPSPEC_INSTALL": 1, "EXPSPEC_NODE_RANK": 0}


@contextlib.contextmanager
def _index(statuses):
    """A package index with the package `tiny`. Its next answers are the errors in `statuses`."""
    wheel, name = io.BytesIO(), "tiny-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = wheel.getvalue() if self.path.endswith(name) else f'<a href="/{name}">{name}</a>'.encode()
            self.send_response(statuses.pop(0) if statuses else 200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("statuses", "pauses", "code", "retries"),
    [([503], "0 0", 0, 1), ([429, 200, 502], "0", 75, 1), ([404], "0 0", 1, 0)],
    ids=["passes", "lasts", "no such package"],
)
def test_pip_is_retried_only_after_a_network_error(project, tmp_path, monkeypatch, statuses, pauses, code, retries):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    bundle = compiled(project.spec())
    project.write("bundle/requirements.txt", "tiny")
    with _index(list(statuses)) as url:
        pip = {"CONFIG_FILE": os.devnull, "INDEX_URL": url, "TARGET": tmp_path / "site", "RETRIES": 0}
        pip |= {"NO_CACHE_DIR": 1, "DISABLE_PIP_VERSION_CHECK": 1}
        variables = {f"PIP_{name}": value for name, value in pip.items()} | {"no_proxy": "127.0.0.1"}
        result = finished("bash", bundle / "install.sh", env=variables | {"EXPSPEC_RETRY_PAUSES": pauses})
    assert (result.code, result.err.count("Retrying in 0 s")) == (code, retries), result.text
    assert (tmp_path / "site/tiny-1.dist-info").exists() == (code == 0)


def _launch(project, tmp_path, target, install_code=0):
    """Run launch.sh up to its check of Python. Returns its exit code, and what the stand-ins were asked to do."""
    log = tmp_path / "log"
    python = f"if [[ $1 == -c ]]; then echo {tmp_path}; else exit 1; fi"
    program(tmp_path / "conda/python3", python)
    program(tmp_path / "new-python", python)
    made = '"${@: -1}"'
    program(
        tmp_path / "bin/uv",
        f'echo "uv $MIRROR" >>{log}; mkdir -p {made}/bin; cp {tmp_path}/new-python {made}/bin/python',
    )
    bundle = compiled(project.spec("grpo", {"target": {"device": "cpu", "env": {"MIRROR": "near"}} | target}))
    program(bundle / "install.sh", f'echo "install $MIRROR $EXPSPEC_PYTHON" >>{log}; exit {install_code}')
    variables = JOB | {
        "HOME": tmp_path,
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "EXPSPEC_PYTHON": "",
        "LOG": log,
    }
    result = finished("bash", bundle / "launch.sh", tmp_path / "run", env=variables)
    return result.code, log.read_text().replace(str(tmp_path), "~").splitlines()


@pytest.mark.parametrize("launcher", ["kubernetes", "skypilot"])
@pytest.mark.parametrize(("install_code", "code"), [(75, 75), (1, 2)])
def test_env_and_setup_reach_the_install_and_its_failure_is_no_verdict(project, tmp_path, launcher, install_code, code):
    target = {"launcher": launcher, "setup": ["PATH=$HOME/conda:$PATH", 'echo setup >>"$LOG"']}
    assert _launch(project, tmp_path, target, install_code) == (code, ["setup", "install near python3"])


def test_a_cloud_machine_gets_a_new_python_and_setup_may_go_on_after_the_install(project, tmp_path):
    target = {"launcher": "skypilot", "setup": ["install_packages", 'echo "then $(command -v python)" >>"$LOG"']}
    _, log = _launch(project, tmp_path, target)
    assert log == ["uv near", "install near ~/expspec/venv/bin/python", "then ~/expspec/venv/bin/python"]


def test_a_job_with_nowhere_to_get_expspec_is_warned_of(project):
    spec = project.spec("grpo", {"target.launcher": "skypilot"})
    for wheel in (False, True):
        rules = {finding.rule for finding in api.compile(spec, project / "bundle", wheel=wheel).findings}
        assert ("job-can-install-expspec" in rules) != wheel


def test_a_hub_that_is_down_is_retried_and_is_no_verdict(project, tmp_path, monkeypatch, capsys):
    with serving(tmp_path / "caches") as hub:
        hub.publish("org/tiny", project / "base")
        arguments = [str(compiled(project.spec("grpo", {"model": {"repo": "org/tiny"}}))), str(project / "run")]
        shutil.rmtree(hub.cache)
        hub.status = 503
        assert prepare.main(arguments) == 1
        monkeypatch.setenv("EXPSPEC_RETRY_PAUSES", "3 6")
        pauses = []
        monkeypatch.setattr("expspec.runtime.retries.sleep", pauses.append)
        assert (prepare.main(arguments), pauses) == (75, [3, 6]) and not (project / "run").exists()
        assert "no verdict" in capsys.readouterr().err

        (project / "prompts.jsonl").rename(project / "away")
        assert (prepare.main(arguments), pauses) == (1, [3, 6])
        (project / "away").rename(project / "prompts.jsonl")
        hub.status = 404
        assert (prepare.main(arguments), pauses) == (1, [3, 6])

        hub.status = 429
        monkeypatch.setattr("expspec.runtime.retries.sleep", lambda _: setattr(hub, "status", None))
        assert prepare.main(arguments) == 0


def test_a_git_server_that_is_down_is_a_network_error_and_a_wrong_address_is_not(project, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url, expected in ((f"http://127.0.0.1:{closed.getsockname()[1]}/a", True), (f"file://{tmp_path}/a", False)):
            spec = project.spec("grpo", {"data.train": {"git": url, "revision": "a" * 40}}, pin=False)
            [finding] = [finding for finding in api.validate(spec).findings if finding.rule == "source-available"]
            assert is_network_error(finding) == expected, finding
