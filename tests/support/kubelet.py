"""A stand-in for the scheduler, the kubelet and DNS. It runs beside a real control plane: `python kubelet.py FOLDER`.

Each pod's command runs as PID 1 of its own namespaces, as the pod's user, with its volumes at their paths. Every image
is this machine, with a read-only Python. A claim is FOLDER/claims/NAME, and a pod's output is FOLDER/pods/NAME/log.
"""

import base64
import http.client
import json
import os
import re
import signal
import ssl
import subprocess
import sys
import time
from pathlib import Path

# Arguments: an empty folder for the new root, the user, each mount's source, path and option, `--`, the command.
_CONTAINER = """
set -eu
root=$1 user=$2
shift 2
mount -t tmpfs none "$root"
for entry in /*; do
  if [[ -L $entry ]]; then cp -P "$entry" "$root"; fi
  if [[ ! -L $entry && -d $entry ]]; then mkdir "$root$entry"; mount --rbind "$entry" "$root$entry"; fi
done
while [[ $1 != -- ]]; do
  [[ -e $root$2 ]] || mkdir -p "$root$2"
  mount --bind -o "$3" "$1" "$root$2"
  shift 3
done
mount -t tmpfs none "$root$TMPDIR"
mkdir "$root/.old"
cd "$root"
pivot_root . .old
cd /
exec unshare --map-user="$user" --map-group="$user" "${@:2}"
"""


class Kubelet:
    def __init__(self, folder):
        self.folder, self.running, self.started, self.stopped = folder, {}, set(), set()
        self.token = (folder / "tokens.csv").read_text().partition(",")[0]
        trust = ssl.create_default_context(cafile=folder / "apiserver.crt")
        self.connection = http.client.HTTPSConnection("127.0.0.1", 6443, context=trust)

    def call(self, method, path, body=None):
        """The API server's answer, or None for an object that does not exist."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        while True:
            self.connection.request(method, f"/api/v1/{path}", body and json.dumps(body), headers)
            response = self.connection.getresponse()
            answer = response.read()
            if response.status != 429 and response.status < 500:  # on a loaded machine, a request may time out
                break
            time.sleep(1)
        assert response.status < 300 or response.status in (404, 409), answer  # 409: the first try did arrive
        return json.loads(answer) if response.status < 300 else None

    def look(self):
        for pod in self.call("GET", "pods")["items"]:
            name, is_deleted = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
            process = self.running.get(name)
            if name not in self.started and not is_deleted:
                self.start(pod)
            elif process and process.poll() is not None:
                self.finish(pod, self.running.pop(name).returncode)
            elif process and is_deleted and name not in self.stopped:
                self.stopped.add(name)
                for child in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
                    os.kill(int(child), signal.SIGTERM)
            elif not process and is_deleted:
                self.call("DELETE", _path(pod), {"gracePeriodSeconds": 0})

    def start(self, pod):
        name, spec = pod["metadata"]["name"], pod["spec"]
        own, [container] = self.folder / "pods" / name, spec["containers"]
        sources = {volume["name"]: self.volume(pod, volume, own / volume["name"]) for volume in spec["volumes"]}
        hosts = self.hosts(pod, own / "hosts")
        if None in (hosts, *sources.values()):  # the Job is created just before its Service and ConfigMaps
            return
        mounts = [(hosts, "/etc/hosts", "ro"), (sys.prefix, sys.prefix, "ro")]
        for mount in container["volumeMounts"]:
            if not mount["name"].startswith("kube-api-access"):
                mounts.append((sources[mount["name"]][0], mount["mountPath"], sources[mount["name"]][1]))
        for scratch in ("root", "tmp"):
            (own / scratch).mkdir()
        environment = {"PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/"}
        environment |= {"TMPDIR": str(own / "tmp"), "GLOO_SOCKET_IFNAME": "lo"}
        for entry in container["env"]:
            environment[entry["name"]] = self.value(pod, entry, environment)
        user = spec["securityContext"].get("runAsUser", 0)
        command = [_expanded(word, environment) for word in container["command"]]
        arguments = [own / "root", user, *(word for mount in mounts for word in mount), "--", *command]
        self.call("POST", f"{_path(pod)}/binding", {"metadata": {"name": name}, "target": {"name": "stand-in"}})
        with (own / "log").open("wb") as log:
            self.running[name] = subprocess.Popen(
                ["unshare", "-mpf", "--mount-proc", "bash", "-c", _CONTAINER, "container", *map(str, arguments)],
                env=environment,
                stdout=log,
                stderr=log,
            )
        self.started.add(name)
        self.report(pod, "Running", {"running": {}})

    def finish(self, pod, code):
        # The Job controller waits for 10 s or more after a pod has failed. An earlier time spares the test that wait.
        ended = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 600))
        (self.folder / "pods" / pod["metadata"]["name"] / "code").write_text(str(code))
        self.report(pod, "Failed" if code else "Succeeded", {"terminated": {"exitCode": code, "finishedAt": ended}})

    def report(self, pod, phase, state):
        container = pod["spec"]["containers"][0]
        status = {"name": container["name"], "image": container["image"], "state": state, "ready": phase == "Running"}
        self.call("PATCH", f"{_path(pod)}/status", {"status": {"phase": phase, "containerStatuses": [status]}})

    def volume(self, pod, volume, folder):
        """A volume's folder and mount option, or None if it is not ready."""
        folder.mkdir(parents=True, exist_ok=True)
        if claim := volume.get("persistentVolumeClaim"):
            return self.folder / "claims" / claim["claimName"], "rw"
        if "projected" not in volume or volume["name"].startswith("kube-api-access"):
            return folder, "rw"
        for source in volume["projected"]["sources"]:
            if (stored := self.call("GET", _path(pod, "configmaps", source["configMap"]["name"]))) is None:
                return None
            contents = {key: text.encode() for key, text in stored.get("data", {}).items()}
            contents |= {key: base64.b64decode(text) for key, text in stored.get("binaryData", {}).items()}
            for item in source["configMap"]["items"]:
                (folder / item["path"]).parent.mkdir(parents=True, exist_ok=True)
                (folder / item["path"]).write_bytes(contents[item["key"]])
        return folder, "ro"

    def hosts(self, pod, file):
        """Write a hosts file with the headless Service's name for the first pod. None until it exists."""
        names, subdomain = ["localhost", os.uname().nodename], pod["spec"].get("subdomain")
        service = subdomain and self.call("GET", _path(pod, "services", subdomain))
        if service is None and subdomain:
            return None
        if service and service["spec"]["selector"].items() <= pod["metadata"]["labels"].items():
            names.append(f"{pod['spec']['hostname'].rpartition('-')[0]}-0.{subdomain}")
        file.write_text(f"127.0.0.1 {' '.join(names)}\n")
        return file

    def value(self, pod, entry, earlier):
        if reference := entry.get("valueFrom", {}).get("secretKeyRef"):
            secret = self.call("GET", _path(pod, "secrets", reference["name"]))
            return base64.b64decode(secret["data"][reference["key"]]).decode()
        if reference := entry.get("valueFrom", {}).get("fieldRef"):
            kind, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", reference["fieldPath"]).groups()
            return pod["metadata"][kind][key]
        return _expanded(entry.get("value", ""), earlier)


def _path(pod, kind="pods", name=None):
    return f"namespaces/{pod['metadata']['namespace']}/{kind}/{name or pod['metadata']['name']}"


def _expanded(text, environment):
    """Kubernetes reads $$ as $, and replaces $(NAME) if the container has that variable."""
    return re.sub(r"\$\$|\$\((.*?)\)", lambda m: "$" if m[1] is None else environment.get(m[1], m[0]), text)


if __name__ == "__main__":
    kubelet = Kubelet(Path(sys.argv[1]))
    while True:
        kubelet.look()
        time.sleep(0.25)
