"""kubernetes.yaml: its rules, its objects against the strict schema, and the pod's command run on this machine."""

import base64
import json
import random
import shutil
import signal

import pytest
import yaml

from expspec import api
from expspec.bundle.launchers.config_maps import config_maps
from expspec.core.errors import ExpspecError
from expspec.core.hashing import files_below
from expspec.runtime.processes import free_port
from support.launching import HOSTILE, Started, compiled, finished, noted, program, stand_ins

BASE = {"device": "cpu", "launcher": "kubernetes"}
GPUS = {"device": "H100", "devices_per_node": 2, "nodes": 2, "ram_gib": 64, "secrets": "KEY"}
SERVER = {"vllm": {"mode": "server"}, "image": "example.org/train:1", "storage": f"/{HOSTILE}"}
OVERLAY = {
    "metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "rdma"}},
    "spec": {
        "imagePullSecrets": [{"name": "registry"}],
        "securityContext": {"runAsUser": None, "fsGroup": 2000},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "volumes": [{"name": "corpora", "persistentVolumeClaim": {"claimName": "corpora"}}],
        "containers": [
            {
                "name": "train",
                "resources": {"limits": {"rdma/ib": 1, "cpu": None}},
                "securityContext": {"capabilities": {"add": ["IPC_LOCK"], "drop": ["NET_RAW"]}},
                "volumeMounts": [{"name": "corpora", "mountPath": "/corpora"}, {"name": "storage", "mountPath": "/x"}],
                "env": [{"name": "HF_HOME", "value": "/corpora/hub"}],
            }
        ],
    },
}
SITE = {"namespace": "ml", "service_account": "trainer", "node_selector": {"pool": "1e3"}, "labels": {"a": "y"}}
SITE |= {"pod": OVERLAY, "job": {"spec": {"ttlSecondsAfterFinished": 60}}, "save_seconds": 90}
ACCEPTED, ARRIVE, PACKAGES = "kubernetes-accepts-the-job", "inputs-reach-the-job", "job-can-install-packages"


def _documents(project, target, name="tiny", **keywords):
    text = compiled(project.spec("grpo", {"name": name, "target": BASE | target}), **keywords) / "kubernetes.yaml"
    return list(yaml.load_all(text.read_text(), yaml.CSafeLoader))


def _pod(documents):
    return documents[0]["spec"]["template"]["spec"]


def _mounted(project, documents):
    """Mount the bundle in the project. Returns the pod's script for that place, and its variables."""
    maps = {document["metadata"]["name"]: document for document in documents if document["kind"] == "ConfigMap"}
    for source in _pod(documents)["volumes"][0]["projected"]["sources"]:
        stored = maps[source["configMap"]["name"]]
        contents = stored.get("data", {}) | {k: base64.b64decode(v) for k, v in stored.get("binaryData", {}).items()}
        for item in source["configMap"]["items"]:
            project.write(f"mounted/{item['path']}", contents[item["key"]])
    [container] = _pod(documents)["containers"]
    variables = {entry["name"]: entry.get("value", "from the cluster").replace("$$", "$") for entry in container["env"]}
    (project / "scratch").mkdir()
    variables |= {"TMPDIR": project / "scratch", "EXPSPEC_NODE_RANK": 0}
    return container["command"][-1].replace(" /bundle/", f" {project / 'mounted'}/"), variables


@pytest.mark.parametrize("target", [{}, GPUS | {"kubernetes": SITE}, GPUS | SERVER])
def test_the_objects_pass_the_strict_schema(project, target):
    validator = pytest.importorskip("kubernetes_validate")
    documents = _documents(project, target, name=f"9 {HOSTILE}" * 3)
    for version in ("1.31", "1.37"):
        assert {validator.validate(document, version, strict=True) for document in documents} == {version}
    job = documents[0]
    assert job["spec"]["completions"] == target.get("nodes", 1) + ("vllm" in target)
    assert job["metadata"]["name"].replace("-", "").isalnum() and len(job["metadata"]["name"]) < 55
    job["spec"]["completionsMode"] = "Indexed"
    with pytest.raises(validator.ValidationError):
        validator.validate(job, version, strict=True)


def test_an_overlay_adds_changes_and_removes(project):
    documents = _documents(project, GPUS | {"kubernetes": SITE})
    job, pod = documents[0]["spec"], _pod(documents)
    [container] = pod["containers"]
    assert (job["ttlSecondsAfterFinished"], job["completions"], pod["terminationGracePeriodSeconds"]) == (60, 2, 90)
    assert job["template"]["metadata"].keys() == {"labels", "annotations"} and pod["enableServiceLinks"] is False
    assert "runAsUser" not in pod["securityContext"] and pod["securityContext"]["fsGroup"] == 2000
    assert [toleration["key"] for toleration in pod["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert container["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/gpu": "2", "rdma/ib": 1}
    assert container["securityContext"]["capabilities"] == {"drop": ["NET_RAW"], "add": ["IPC_LOCK"]}
    assert [m["mountPath"] for m in container["volumeMounts"]] == ["/bundle", "/expspec", "/dev/shm", "/corpora", "/x"]
    assert [entry["value"] for entry in container["env"] if entry["name"] == "HF_HOME"] == ["/corpora/hub"]


def test_user_0_leaves_the_user_to_the_image(project):
    pod = _pod(_documents(project, {"kubernetes": {"user": 0}}))
    assert "securityContext" not in {*pod, *pod["containers"][0]}


def _container(**settings):
    return {"kubernetes": {"pod": {"spec": {"containers": [{"name": "train"} | settings]}}}}


@pytest.mark.parametrize(
    ("target", "status", "rule", "field"),
    [
        ({"kubernetes": {"labels": {"team": "ML Research"}}}, "fail", ACCEPTED, "labels.team"),
        ({"kubernetes": {"node_selector": {"a b": "c"}}}, "fail", ACCEPTED, "node_selector.a b"),
        ({"kubernetes": {"namespace": "ml.research"}}, "fail", ACCEPTED, "namespace"),
        ({"kubernetes": {"pod": {"priorityClassName": "high"}}}, "fail", ACCEPTED, "pod.priorityClassName"),
        ({"kubernetes": {"pod": {"metadata": {"annotations": {"a": True}}}}}, "fail", ACCEPTED, "annotations.a"),
        ({"kubernetes": {"pod": {"spec": {"containers": {"name": "train"}}}}}, "fail", ACCEPTED, "containers"),
        ({"kubernetes": {"job": {"spec": {"parallelism": 4}}}}, "fail", ACCEPTED, "job.spec.parallelism"),
        (_container(name="main"), "fail", ACCEPTED, "containers.0"),
        (_container(command=["sleep"]), "fail", ACCEPTED, "containers.0.command"),
        (_container(env=[{"name": "A", "value": 1}]), "fail", ACCEPTED, "env.0.value"),
        (_container(env=[{"name": "HF_TOKEN", "value": "opaque-4711"}]), "fail", "no-secret-in-spec", "env.0.value"),
        ({"setup": "apt-get -y install git"}, "warn", ACCEPTED, "target.setup"),
        ({"offline": True}, "warn", PACKAGES, "target.offline"),
    ],
)
def test_a_rule_fires(project, target, status, rule, field):
    report = api.validate(project.spec(), target=project.write("site.yaml", yaml.safe_dump(BASE | target)))
    [finding] = [finding for finding in report.findings if (finding.status, finding.rule) == (status, rule)]
    assert finding.field.endswith(field) and finding.file.endswith("site.yaml")


@pytest.mark.parametrize(
    "target",
    [
        {"kubernetes": SITE | {"labels": {"kueue.x-k8s.io/queue-name": "gpu_1"}}},
        {"setup": "apt-get install git", "kubernetes": {"user": 0}},
        {"offline": True, "env": {"PIP_INDEX_URL": "https://mirror.example/simple"}},
        {"offline": True, "image": "has-expspec"},
    ],
)
def test_a_healthy_target_passes_in_silence(project, target):
    result = project.validate("grpo", {"target": BASE | target})
    assert result.code == 0 and not result.rules("warn") & {ACCEPTED, ARRIVE, PACKAGES}, result.text


def test_local_inputs_are_listed_and_one_outside_the_volume_is_warned_of(project, tmp_path):
    data = (project / "prompts.jsonl").rename(tmp_path / "prompts.jsonl")

    def report(path, **target):
        result = api.validate(project.spec("grpo", {"target": BASE | target, "data.train": {"path": str(path)}}))
        [table] = [table for table in result.tables if "volume" in table.title]
        return [finding.fix for finding in result.findings if finding.rule == ARRIVE], [row[1] for row in table.rows]

    [fix], _ = report("../prompts.jsonl")
    assert "`EXPSPEC_ROOT: /expspec/spec`" in fix
    followed = report("../prompts.jsonl", env={"EXPSPEC_ROOT": "/expspec/spec"})
    assert followed == ([], ["/expspec/prompts.jsonl", "/expspec/spec/base"])
    assert report(data)[0] and not report(data, **_container(volumeMounts=[{"mountPath": str(tmp_path)}]))[0]


def test_config_maps_fit_the_annotation_of_kubectl_apply_and_change_their_names_with_any_file():
    files = {"wheel": random.Random(0).randbytes(1_500_000), "markup": b"<&>" * 30_000, "text": "ü\n".encode() * 70_000}
    files |= {f"code/{number}.py": b"" for number in range(100)}
    maps = config_maps("job", files)
    for stored in maps:
        as_go_writes_it = json.dumps(stored.document({})).translate(dict.fromkeys(b"<&>", "\\u0000"))
        assert len(as_go_writes_it) < 256_000
    changed = config_maps("job", files | {"code/0.py": b"#"})
    assert len({stored.name for stored in maps + changed}) == len(maps) + len(changed) < 25
    with pytest.raises(ExpspecError, match="of which huge has"):
        config_maps("job", files | {"huge": bytes(16 << 20)})


def test_a_pod_joins_the_bundles_parts_and_stops_at_once_during_the_install(project, tmp_path):
    python = program(tmp_path / "python", f'[[ $1 == -c ]] && echo {tmp_path} || {{ touch "$0.busy"; sleep 600; }}')
    script, variables = _mounted(project, _documents(project, {"storage": str(tmp_path)}, wheel=True))
    with Started("bash", "-c", script, env=variables | {"EXPSPEC_PYTHON": python}) as pod:
        pod.reaches(tmp_path / "python.busy")
        pod.process.send_signal(signal.SIGTERM)
        assert pod.result().code == 76
        pod.signal_group(signal.SIGKILL)  # as the end of PID 1 would
    [copy], original = project.folder.glob("scratch/*/bundle"), project / "bundle"
    names = sorted({*files_below(original)} - {"kubernetes.yaml"})
    assert files_below(copy) == names and len(files_below(project / "mounted")) > len(names)
    assert [name for name in names if (copy / name).read_bytes() != (original / name).read_bytes()] == ["plan.json"]


def test_a_volume_that_cannot_be_written_is_named(project):
    script, variables = _mounted(project, _documents(project, {"storage": str(project / "prompts.jsonl")}))
    result = finished("bash", "-c", script, env=variables)
    assert result.code == 2 and "target.kubernetes.user" in result.err


def test_two_pods_stop_when_one_is_evicted_whatever_their_volume_is_called(project, tmp_path):
    storage = shutil.copytree(project.folder, tmp_path / HOSTILE)
    documents = _documents(project, {"nodes": 2, "storage": str(storage), "image": "has-expspec", "secrets": "KEY"})
    script, variables = _mounted(project, documents)
    variables |= {"EXPSPEC_MAIN_HOST": "127.0.0.1", "EXPSPEC_MAIN_PORT": free_port("") - 1, "STAND_IN": "waits"}
    variables |= stand_ins(tmp_path / "stand-ins") | {"EXPSPEC_VERIFY": 0}

    def start(rank):
        return Started("bash", "-c", script, env=variables | {"EXPSPEC_NODE_RANK": rank}, cwd=tmp_path)

    run = storage / "runs" / documents[0]["metadata"]["name"]
    with start(1) as second, start(0) as first:
        first.reaches(run / "node-0.json")
        second.reaches(run / "node-1.json")
        second.process.send_signal(signal.SIGTERM)
        assert (first.result().code, second.result().code) == (0, 76)
    assert noted(run, 1)["arguments"][-2:] == [f"{run}/bundle/train.py", str(run)]
    assert not list(tmp_path.rglob("PWNED"))
