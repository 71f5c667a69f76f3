"""The Kubernetes and SkyPilot files: against their makers' schemas, and played out on this machine."""

import base64
import json
import os
import shutil
import signal
import subprocess
import zipfile

import pytest
import yaml

from expspec import api
from expspec.bundle.storage import require_intact
from expspec.runtime.processes import free_port
from support.launching import HOSTILE, Started, compiled, finished, isolated, noted, stand_ins

GPUS = {"device": "H100", "devices_per_node": 2, "nodes": 2, "ram_gib": 64, "secrets": "KEY"}
KUBERNETES = {"namespace": "ml", "service_account": "trainer", "node_selector": {"pool": "1e3"}, "labels": {"a": "y"}}
SKYPILOT = {"infra": "aws/us-east-1", "use_spot": True, "disk_gib": 512, "volume": "runs"}
SERVER = {"vllm": {"mode": "server"}, "image": "example.org/train:1", "storage": f"/{HOSTILE}"}

# Prints what SkyPilot's own schemas and classes make of each file. It starts no API server.
_SKYPILOT_CHECK = """
import json, sys, yaml
from sky import Task
from sky.utils import common_utils, schemas
for path in sys.argv[1:]:
    config = yaml.safe_load(open(path))
    common_utils.validate_schema(config, schemas.get_task_schema(), "task: ", skip_none=False)
    common_utils.validate_schema(config["resources"], schemas.get_resources_schema(), "resources: ", skip_none=False)
    task = Task.from_yaml_config(config)
    task.validate_name()
    print(json.dumps([task.num_nodes, next(iter(task.resources)).accelerators]))
"""


def _documents(project, target, name="tiny", **keywords):
    spec = project.spec("grpo", {"name": name, "target": {"device": "cpu", "launcher": "kubernetes"} | target})
    text = (compiled(spec, **keywords) / "kubernetes.yaml").read_text()
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


@pytest.mark.parametrize("version", ["1.31", "1.37"])
@pytest.mark.parametrize("target", [{}, GPUS | {"kubernetes": KUBERNETES}, GPUS | SERVER])
def test_kubernetes_files_pass_the_strict_schema(project, target, version):
    validator = pytest.importorskip("kubernetes_validate")
    documents = _documents(project, target, name=f"9 {HOSTILE}" * 3)
    for document in documents.values():
        assert validator.validate(document, version, strict=True) == version
    job = documents["Job"]
    assert job["spec"]["completions"] == target.get("nodes", 1) + ("vllm" in target)
    assert job["metadata"]["name"].replace("-", "").isalnum() and len(job["metadata"]["name"]) < 55
    job["spec"]["completionsMode"] = "Indexed"
    with pytest.raises(validator.ValidationError):
        validator.validate(job, version, strict=True)


def test_two_pods_run_from_their_config_map_and_both_ask_to_come_back_when_one_is_evicted(project, tmp_path):
    storage = shutil.copytree(project.folder, tmp_path / HOSTILE)
    target = {"nodes": 2, "storage": str(storage), "image": "has-expspec", "secrets": "KEY"}
    documents = _documents(project, target)
    pod = documents["Job"]["spec"]["template"]["spec"]
    [container], name = pod["containers"], documents["Job"]["metadata"]["name"]
    for item in pod["volumes"][0]["configMap"]["items"]:
        project.write(f"mounted/{item['path']}", documents["ConfigMap"]["data"][item["key"]])
    variables = {entry["name"]: entry.get("value", "from the cluster").replace("$$", "$") for entry in container["env"]}
    assert variables["EXPSPEC_MAIN_HOST"] == f"{name}-0.{documents['Service']['metadata']['name']}"
    variables |= {"EXPSPEC_MAIN_HOST": "127.0.0.1", "EXPSPEC_MAIN_PORT": free_port("") - 1, "STAND_IN": "waits"}
    variables |= stand_ins(tmp_path / "stand-ins") | {"EXPSPEC_VERIFY": 0}

    def start(rank):
        script = container["command"][-1].replace(" /bundle/", f" {project / 'mounted'}/")
        script = script.replace(" /tmp/bundle", f" {tmp_path}/pod-{rank}")
        return Started("bash", "-c", script, env=variables | {"EXPSPEC_NODE_RANK": rank}, cwd=tmp_path)

    run = storage / "runs" / name
    with start(1) as second, start(0) as first:
        first.reaches(run / "node-0.json")
        second.reaches(run / "node-1.json")
        second.process.send_signal(signal.SIGTERM)
        assert (first.result().code, second.result().code) == (0, 3)
    assert noted(run, 1)["arguments"][-2:] == [f"{run}/bundle/train.py", str(run)]
    assert not list(tmp_path.rglob("PWNED"))


def test_the_config_map_carries_the_wheel(project):
    documents = _documents(project, {}, wheel=True)
    pod, stored = documents["Job"]["spec"]["template"]["spec"], documents["ConfigMap"]
    contents = {key: text.encode() for key, text in stored["data"].items()}
    contents |= {key: base64.b64decode(text) for key, text in stored["binaryData"].items()}
    assert sum(map(len, contents.values())) < 700_000  # leaves room for the user's code
    for item in pod["volumes"][0]["configMap"]["items"]:
        project.write(f"mounted/{item['path']}", contents[item["key"]])
    unpacking, install, _ = pod["containers"][0]["command"][-1].partition("bash /tmp/bundle/install.sh")
    script = unpacking.replace(" /bundle/", f" {project / 'mounted'}/").replace(" /tmp/bundle", f" {project / 'pod'}")
    subprocess.run(["bash", "-c", script], check=True)
    require_intact(project / "pod")
    ours, theirs = (zipfile.ZipFile(next((project / folder).glob("*.whl"))) for folder in ("bundle", "pod"))
    assert install and [ours.read(name) for name in ours.namelist()] == list(map(theirs.read, theirs.namelist()))


def test_a_job_with_nowhere_to_get_expspec_is_warned_of(project):
    spec = project.spec("grpo", {"target.launcher": "skypilot"})
    for wheel in (False, True):
        rules = {finding.rule for finding in api.compile(spec, project / "bundle", wheel=wheel).findings}
        assert ("job-can-install-expspec" in rules) != wheel


def test_a_skypilot_task_uploads_all_that_its_job_needs(project, tmp_path):
    (project / "prompts.jsonl").rename(tmp_path / f"{HOSTILE}.jsonl")
    target = {"device": "cpu", "launcher": "skypilot", "image": "has-expspec"}
    bundle = compiled(project.spec("grpo", {"target": target, "data.train": {"path": f"../{HOSTILE}.jsonl"}}))
    task, home = yaml.safe_load((bundle / "skypilot.yaml").read_text()), tmp_path / "home"
    for there, here in task["file_mounts"].items():
        copy = home / there.removeprefix("~/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (bundle / here).is_dir() else shutil.copy)(bundle / here, copy)
    shutil.rmtree(project.folder)
    variables = {"HOME": home, "SKYPILOT_NODE_RANK": 0, "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2"}
    result = finished("bash", "-c", task["run"], env=variables | stand_ins(tmp_path / "stand-ins"), cwd=home)
    assert "ended at step 0" in result.out, result.text
    assert noted(home / "expspec/runs" / task["name"])["environment"]["EXPSPEC_MAIN_HOST"] == "127.0.0.1"


@pytest.mark.skipif("SKYPILOT_PYTHON" not in os.environ, reason="SKYPILOT_PYTHON names no Python that has SkyPilot")
def test_skypilot_files_pass_its_schemas(project, tmp_path):
    files = []
    for number, target in enumerate([{"device": "cpu"}, GPUS | {"skypilot": SKYPILOT}, GPUS | SERVER]):
        spec = project.spec("grpo", {"name": HOSTILE, "target": target | {"launcher": "skypilot"}})
        files.append(compiled(spec, project / f"bundle-{number}") / "skypilot.yaml")
    wrong = project.write("wrong.yaml", files[0].read_text().replace("use_spot", "uses_spot"))
    variables = {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "PATH": os.environ["PATH"]}
    command = [*isolated(), os.environ["SKYPILOT_PYTHON"], "-c", _SKYPILOT_CHECK, *files, wrong]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    read = [json.loads(line) for line in result.stdout.splitlines()]
    assert read == [[1, None], [2, {"H100": 2}], [3, {"H100": 2}]], result.stderr
    assert "uses_spot" in result.stderr
