"""skypilot.yaml: its rules, its uploads, its `run` script on this machine, and SkyPilot's own schemas. No cloud."""

import json
import os
import shutil
import subprocess
import zipfile
from typing import get_args

import pytest
import yaml

from expspec import api
from expspec.plan.skypilot import Feature, Machines
from expspec.spec.skypilot import Skypilot
from support.launching import HOSTILE, compiled, finished, isolated, noted, program, stand_ins

BASE = {"device": "cpu", "launcher": "skypilot"}
GPUS = {"device": "H100", "devices_per_node": 2, "nodes": 2, "ram_gib": 64, "secrets": "KEY"}
CLOUD, STOP, SURVIVES = "cloud-supports-the-job", "machines-stop", "run-survives-interruption"
ARRIVE, BUCKET, NFS = "inputs-reach-the-job", "s3://runs", {"storage": "/mnt/nfs"}
NODE = {"SKYPILOT_NODE_RANK": 0, "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2"}


def _task(project, target, changes=None, **keywords):
    bundle = compiled(project.spec("grpo", {"target": BASE | target, **(changes or {})}), **keywords)
    return yaml.safe_load((bundle / "skypilot.yaml").read_text())


@pytest.mark.parametrize(
    ("site", "target", "status", "rule", "field"),
    [
        ({"infra": "aws/us-east-1", "volume": "runs"}, {}, "fail", CLOUD, "volume"),
        ({"infra": "GCP"}, {"nodes": 2}, "fail", CLOUD, "infra"),
        ({"infra": "runpod", "volume": "runs"}, {"nodes": 2}, "fail", CLOUD, "infra"),
        ({"infra": "runpod", "bucket": BUCKET}, {}, "fail", CLOUD, "bucket"),
        ({"infra": "lambda", "use_spot": True}, {}, "fail", CLOUD, "use_spot"),
        ({"infra": "k8s/context", "when_done": "stop"}, {}, "fail", CLOUD, "when_done"),
        ({"use_spot": True, "when_done": "keep"}, NFS, "fail", "launcher-settings-apply", "when_done"),
        ({"infra": "aws", "when_done": "down"}, {}, "fail", SURVIVES, "when_done"),
        ({"bucket": BUCKET}, NFS | {"setup": "mount /mnt/nfs"}, "fail", SURVIVES, "bucket"),
        ({"infra": "gcp", "use_spot": True}, {}, "warn", SURVIVES, "use_spot"),
        ({"infra": "aws", "use_spot": True}, {}, "warn", STOP, "use_spot"),
        ({"infra": "lambda"}, NFS, "warn", STOP, "infra"),
        ({}, {}, "warn", STOP, "launcher"),
    ],
)
def test_a_rule_fires(project, site, target, status, rule, field):
    result = project.validate("grpo", {"target": BASE | target | {"skypilot": site}})
    assert [finding["field"].split(".")[-1] for finding in result.findings(status, rule)] == [field], result.text


@pytest.mark.parametrize(
    ("site", "target", "command", "down"),
    [
        ({"infra": "aws"}, {}, "sky launch", False),
        ({"infra": "aws"}, NFS | {"nodes": 2}, "sky launch", False),
        ({"infra": "k8s", "volume": "runs"}, {"nodes": 2}, "sky launch", True),
        ({"bucket": BUCKET}, {}, "sky launch", True),
        ({"infra": "lambda", "when_done": "down"}, NFS, "sky launch", True),
        ({"infra": "lambda", "when_done": "keep"}, {}, "sky launch", None),
        ({"infra": "aws", "use_spot": True, "bucket": BUCKET}, {}, "sky jobs launch", True),
        ({"infra": "aws", "use_spot": True}, NFS, "sky jobs launch", True),
    ],
)
def test_machines_are_deleted_only_if_the_run_outlives_them(project, site, target, command, down):
    spec = project.spec("grpo", {"target": BASE | target | {"skypilot": site}})
    report = api.compile(spec, project / "bundle")
    assert report.verdict == "pass" and not {finding.rule for finding in report.findings} & {STOP, SURVIVES, ARRIVE}
    text = (project / "bundle/skypilot.yaml").read_text()
    assert f"#   {command} " in text and f"`{command}`" in report.summary
    assert yaml.safe_load(text)["resources"].get("autostop", {}).get("down") == down
    assert api.compile(spec, project / "bundle", check=True).verdict == "pass"


def test_a_spot_job_refuses_storage_that_its_setup_did_not_mount(project):
    _task(project, {"storage": "/not/mounted", "skypilot": {"use_spot": True}})
    result = finished("bash", project / "bundle/launch.sh", project / "run", env={"EXPSPEC_NODE_RANK": 0})
    assert result.code == 2 and "on the machine's own disk" in result.err


@pytest.mark.parametrize(("rank", "codes"), [(0, [1, 3, 75]), (1, [0, 0, 75])])
def test_only_the_first_node_reports_a_failed_run(project, tmp_path, rank, codes):
    script = _task(project, NFS | {"nodes": 2})["run"]
    program(tmp_path / "expspec/bundle/launch.sh", 'exit "$CODE"')
    variables = NODE | {"HOME": tmp_path, "SKYPILOT_NODE_RANK": rank}
    assert [finished("bash", "-c", script, env=variables | {"CODE": code}).code for code in (1, 3, 75)] == codes


def _awkward_inputs(project, tmp_path):
    """A model with linked weights and an ignored tokenizer, and data that is a link, outside the spec's folder."""
    (project / "base/model.safetensors").rename(tmp_path / "blob")
    (project / "base/model.safetensors").symlink_to(tmp_path / "blob")
    (project / "prompts.jsonl").rename(tmp_path / "rows")
    (tmp_path / "held out (v2).jsonl").symlink_to("rows")
    project.write(".gitignore", "tokenizer.json\n*.whl\n*.txt\n")
    subprocess.run(["git", "init", "-q", project.folder], check=True)
    return {"data.train": {"path": "../held out (v2).jsonl"}}


def test_the_task_uploads_all_that_its_job_needs(project, tmp_path):
    task = _task(project, {"image": "has-expspec"}, _awkward_inputs(project, tmp_path))
    home = tmp_path / "home"
    for there, here in task["file_mounts"].items():
        copy, source = home / there.removeprefix("~/"), project / "bundle" / here
        copy.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, copy, symlinks=True)
        else:
            shutil.copy(source, copy, follow_symlinks=False)
    shutil.rmtree(project.folder)
    for target in ("blob", "rows"):
        (tmp_path / target).unlink()
    variables = NODE | task["envs"] | {"HOME": home} | stand_ins(tmp_path / "stand-ins")
    result = finished("bash", "-c", task["run"], env=variables, cwd=home)
    assert "ended at step 0" in result.out, result.text
    assert noted(home / "expspec/runs" / task["name"])["environment"]["EXPSPEC_MAIN_HOST"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("files", "is_whole"),
    [
        ({}, True),
        ({".gitignore": "base/"}, True),
        ({".gitignore": "*.safetensors"}, False),
        ({".gitignore": "*.safetensors", "base/.skyignore": ""}, True),
        ({"base/.gitignore": "*\n!*.*"}, False),
        ({"base/.skyignore": "*.json"}, False),
    ],
)
def test_a_folder_is_taken_apart_only_if_skypilot_may_skip_a_file(project, files, is_whole):
    subprocess.run(["git", "init", "-q", project.folder], check=True)
    for name, text in files.items():
        project.write(name, text)
    sources = _task(project, {})["file_mounts"].values()
    assert ("../base" in sources, "../base/model.safetensors" in sources) == (is_whole, not is_whole)


def test_uploads_that_would_fail_or_crawl_are_reported(project):
    for number in range(201):
        (project / f"base/{number}.txt").symlink_to("config.json")
    assert project.validate("grpo", {"target": BASE}).findings("warn", ARRIVE)
    (project / "prompts.jsonl").rename(project / f"{HOSTILE}.jsonl")
    assert project.validate("grpo", {"target": BASE, "data.train.path": f"{HOSTILE}.jsonl"}).findings("fail", ARRIVE)


def _in_skypilot(tmp_path, source, *arguments):
    """Run Python source with SkyPilot's parsers, without a network or a home. It starts no API server."""
    if "SKYPILOT_PYTHON" not in os.environ:
        pytest.skip("SKYPILOT_PYTHON names no Python that has SkyPilot")
    if not isolated():
        pytest.skip("this machine does not allow a network namespace")
    variables = {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "PATH": os.environ["PATH"]}
    command = [*isolated(), os.environ["SKYPILOT_PYTHON"], "-c", source, *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


_PARSE = """
import json, sys, yaml
from sky import Task
from sky.utils import common_utils, schemas
for path in sys.argv[1:]:
    config = yaml.safe_load(open(path))
    common_utils.validate_schema(config, schemas.get_task_schema(), "task: ", skip_none=False)
    common_utils.validate_schema(config["resources"], schemas.get_resources_schema(), "resources: ", skip_none=False)
    if bucket := config["file_mounts"].pop("/expspec-bucket", None):
        common_utils.validate_schema(bucket, schemas.get_storage_schema(), "bucket: ", skip_none=False)
    task = Task.from_yaml_config(config)
    task.validate_name()
    [resources] = task.resources
    print(json.dumps([task.num_nodes, resources.accelerators, resources.autostop_config.down]))
"""
_ZIP = """
import sys
from sky.data.storage_utils import zip_files_and_folders
zip_files_and_folders(sys.argv[2:], sys.argv[1])
"""
_LIMITS = """
import json
from sky.utils.registry import CLOUD_REGISTRY
tables = {name: getattr(cloud, "_CLOUD_UNSUPPORTED_FEATURES", ()) for name, cloud in CLOUD_REGISTRY.items()}
print(json.dumps({name: [feature.name for feature in table] for name, table in tables.items()}))
"""


def test_the_task_passes_skypilots_schemas(project, tmp_path):
    spot = {"infra": "aws/us-east-1", "use_spot": True, "disk_gib": 512, "bucket": BUCKET, "network_tier": "best"}
    server = {"vllm": {"mode": "server"}, "image": "example.org/train:1"}
    files = []
    for number, target in enumerate([{}, GPUS | NFS | {"skypilot": spot}, GPUS | server]):
        spec = project.spec("grpo", {"name": HOSTILE, "target": BASE | target})
        files.append(compiled(spec, project / f"bundle-{number}") / "skypilot.yaml")
    wrong = project.write("wrong.yaml", files[0].read_text().replace("use_spot", "uses_spot"))
    result = _in_skypilot(tmp_path, _PARSE, *files, wrong)
    read = [json.loads(line) for line in result.stdout.splitlines()]
    assert read == [[1, None, False], [2, {"H100": 2}, True], [3, {"H100": 2}, True]], result.stderr
    assert "uses_spot" in result.stderr


def test_skypilots_own_archive_has_the_linked_and_ignored_files(project, tmp_path):
    task = _task(project, {}, _awkward_inputs(project, tmp_path), wheel=True)
    sources = [os.path.abspath(project / "bundle" / source) for source in task["file_mounts"].values()]
    result = _in_skypilot(tmp_path, _ZIP, tmp_path / "upload.zip", *sources)
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(tmp_path / "upload.zip") as archive:
        sent = {archive.read(name) for name in archive.namelist()}
    wanted = [*(project / "base").iterdir(), *(project / "bundle").glob("*.*"), tmp_path / "rows"]
    assert [file.name for file in wanted if file.read_bytes() not in sent] == []


def test_the_clouds_limits_include_skypilots_own_tables(tmp_path):
    names = dict(
        zip(get_args(Feature)[1:], ("STORAGE_MOUNTING", "STOP", "AUTODOWN", "MULTI_NODE", "SPOT_INSTANCE"), strict=True)
    )
    # SkyPilot decides these for each cluster.
    varying = {("kubernetes", "spot"), ("ssh", "spot"), ("slurm", "bucket"), ("verda", "nodes")}
    result = _in_skypilot(tmp_path, _LIMITS)
    tables = json.loads(result.stdout)
    theirs = {(cloud, feature) for cloud in tables for feature, name in names.items() if name in tables[cloud]}
    ours = {(c, feature) for c in tables for feature in names if not Machines(Skypilot(), c, None, False).has(feature)}
    assert ours == theirs - varying
