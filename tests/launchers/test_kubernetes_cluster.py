"""Jobs on a real API server and Job controller, in a `restricted` namespace with a quota and a LimitRange."""

import shutil

import pytest
import yaml

from support.cli import ROOT, expspec
from support.kubernetes import cluster as started_cluster
from support.launching import compiled, held_spec, until
from support.record import read_record

pytestmark = pytest.mark.timeout(1500)
NAMESPACE = "research"
TARGET = {"device": "cpu", "launcher": "kubernetes", "ram_gib": 4, "kubernetes": {"namespace": NAMESPACE}}
POLICY = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
QUOTA = {"requests.cpu": "4", "limits.cpu": "4", "requests.memory": "16Gi", "limits.memory": "16Gi"}
SMALL_DEFAULTS = {"limits": [{"type": "Container", "default": {"cpu": "100m", "memory": "1Gi"}}]}


@pytest.fixture(scope="module")
def cluster():
    def item(kind, name, **rest):
        return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": NAMESPACE}, **rest}

    with started_cluster() as cluster:
        items = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": POLICY}},
            item("ResourceQuota", "team", spec={"hard": QUOTA}),
            item("LimitRange", "team", spec=SMALL_DEFAULTS),
            item("Secret", "expspec", stringData={"KEY": "from-the-cluster"}),
        ]
        cluster.call("create", "-f", "-", stdin={"apiVersion": "v1", "kind": "List", "items": items})
        until(lambda: cluster.get("-n", NAMESPACE, "quota", "team")["status"].get("used"), "the quota")
        yield cluster


def _job_name(bundle):
    with (bundle / "kubernetes.yaml").open() as file:
        return next(yaml.safe_load_all(file))["metadata"]["name"]


def _outcome(cluster, name, launches):
    """The Job's status, once its first pod has ended that many times, and it is `Complete` or `Failed`."""
    cluster.reaches(name, lambda: len(cluster.exit_codes(name, 0)) >= launches)

    def ended():
        status = cluster.get("-n", NAMESPACE, "job", name)["status"]
        conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
        return conditions.keys() & {"Complete", "Failed"} and status | conditions

    return until(ended, "the end of the Job")


def test_two_pods_install_train_are_evicted_resume_and_verify(cluster, project):
    overlay = {"spec": {"containers": [{"name": "train", "env": [{"name": "HOLD_AFTER", "value": "1"}]}]}}
    changes = {"target": TARGET | {"nodes": 2, "secrets": "KEY", "env": {"PIP_NO_INDEX": "1"}}, "train.steps": 3}
    changes |= {"target.kubernetes.pod": overlay, "target.setup": 'echo "setup as $(id -u), with $KEY"'}
    spec = held_spec(project, changes)
    shutil.copytree(project.folder, cluster.claim("expspec"))
    bundle = compiled(spec, wheel=True)
    name = _job_name(bundle)
    run = cluster.claim("expspec") / "runs" / name

    cluster.call("apply", "-f", bundle / "kubernetes.yaml")
    cluster.reaches(name, (run / "held-1").exists)
    [second] = cluster.pods(f"{name}-1")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": second.name}}
    cluster.call(
        "create", "--raw", f"/api/v1/namespaces/{NAMESPACE}/pods/{second.name}/eviction", "-f-", stdin=eviction
    )

    status = _outcome(cluster, name, 2)
    assert [cluster.exit_codes(name, index) for index in (0, 1)] == [[76, 0], [76, 0]], cluster.logs()
    assert "Complete" in status and (status["succeeded"], status.get("failed", 0)) == (2, 0)
    assert [segment.start["resume_from"] for segment in read_record(run).segments] == [0, 2]
    for pod in cluster.pods(name):
        before, _, after = (pod / "log").read_text().partition("Successfully installed expspec")
        assert after and "setup as 1000, with from-the-cluster" in before and "setup as" not in after
    paused = (cluster.pods(f"{name}-0")[0] / "log").read_text()
    assert "resumes by itself" in paused and "expspec run" not in paused
    verdict = expspec("verify", spec, run, "--json", "--base", project / "base")
    assert verdict.code == 0 and verdict.json["updates"]["effective"] == 3, verdict.text


def test_a_network_error_restarts_the_pod_and_a_changed_bundle_replaces_the_old_one(cluster, project):
    """In the pods' network namespace, nothing listens on the Hub's port."""
    variables = {"HF_ENDPOINT": "http://127.0.0.1:8000", "EXPSPEC_RETRY_PAUSES": "0", "PYTHONPATH": str(ROOT / "src")}
    site = {"image": "has-expspec", "env": variables}
    changes = {"target": TARGET | site, "target.kubernetes.volume": "other", "name": "unlucky"}
    changes |= {"target.kubernetes.job": {"spec": {"backoffLimit": 1}}}
    text = project.spec("grpo", changes).read_text()
    content = yaml.safe_load(text) | {"data": {"train": {"repo": "org/prompts", "revision": "a" * 40}}}
    spec = project.write("spec.yaml", yaml.safe_dump(content))
    shutil.copytree(project.folder, cluster.claim("other"))
    name = _job_name(compiled(spec, offline=True))

    cluster.call("apply", "-f", project / "bundle/kubernetes.yaml")
    assert _outcome(cluster, name, 2)["Failed"]["reason"] == "BackoffLimitExceeded", cluster.logs()
    assert cluster.exit_codes(name, 0) == [75, 75]
    log = (cluster.pods(name)[0] / "log").read_text()
    assert "Retrying in 0 s" in log and "no verdict" in log

    compiled(spec, offline=True, overrides=["target.setup=false"])
    cluster.call("-n", NAMESPACE, "delete", "job", name)
    cluster.call("apply", "-f", project / "bundle/kubernetes.yaml")
    assert _outcome(cluster, name, 3)["Failed"]["reason"] == "PodFailurePolicy", cluster.logs()
    assert cluster.exit_codes(name, 0) == [75, 75, 2]
    assert "target.setup failed" in (cluster.pods(name)[-1] / "log").read_text()

    cluster.call("-n", NAMESPACE, "delete", "job,service,configmap", "-l", f"expspec/job={name}")
    assert not [
        item for item in cluster.get("-n", NAMESPACE, "configmaps")["items"] if name in item["metadata"]["name"]
    ]
