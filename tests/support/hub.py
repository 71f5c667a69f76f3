"""A stand-in for the Hugging Face Hub on loopback, which the real client library talks to."""

import base64
import contextlib
import hashlib
import json
import re
import threading
import time
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

_API = re.compile(r"/api/(?P<kind>model|dataset)s/(?P<repo>[^/]+/[^/]+)(/(?P<what>revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/((?P<kind>dataset)s/)?(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


_UPLOAD = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/(?P<what>preupload|commit|branch)/(?P<revision>.+)")
PAGE = 4


def _is_large(name):
    return name.endswith((".safetensors", ".parquet"))


def _etag(name, content):
    return (hashlib.sha256 if _is_large(name) else hashlib.sha1)(content).hexdigest()


def _xet_hash(content):
    return hashlib.blake2s(content).hexdigest()


class Hub(ThreadingHTTPServer):
    """`status` makes every answer that error, and `troubles` the next few. A `gated` repository sends no file.

    As on the Hub, large files are stored in Xet, a listing comes in pages, and a summary names only the first files.
    `created` has the request that made each uploaded repository, and `uploads` the files of its commit. `ranges`
    has the file of each range request.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.gated, self.requests, self.status, self.troubles = {}, set(), [], None, []
        self.chunks, self.through_xet, self.pauses, self.created, self.uploads = {}, set(), [], {}, {}
        self.ranges = []

    def publish(self, repo, files, *, kind="model", branch="main"):
        """Commit files, given as a mapping or a folder. Returns the revision."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
        revision = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.repos.setdefault((kind, repo), {}).update(
            dict.fromkeys((revision, revision[:7], branch), (revision, files))
        )
        self.chunks |= {_xet_hash(content): (name, content) for name, content in files.items() if _is_large(name)}
        return revision

    def xet_get(self, *, incomplete_path, xet_file_data, **_):
        """In place of the transfer itself, which needs Xet's own servers.

        All that the client does around it is real.
        """
        name, content = self.chunks[xet_file_data.file_hash]
        self.through_xet.add(name)
        incomplete_path.write_bytes(content)

    @property
    def downloads(self):
        plain = {
            unquote(match["name"]) for verb, path in self.requests if verb == "GET" and (match := _FILE.fullmatch(path))
        }
        return plain | self.through_xet


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def receive(self, hub, path, body):
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'me'}/{request['name']}"
            is_new = repo not in hub.created
            hub.created.setdefault(repo, request)
            return 200 if is_new else 409, {}, json.dumps({"url": f"{hub.url}/{repo}"}).encode()
        match = _UPLOAD.fullmatch(path)
        if match is None or match["what"] == "branch":
            return 200, {}, b"{}"
        if match["what"] == "preupload":
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            return 200, {}, json.dumps({"files": files}).encode()
        added = (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file")
        hub.uploads[match["repo"]] = {file["path"]: base64.b64decode(file["content"]) for file in added}
        commit = {"commitUrl": f"{hub.url}/{match['repo']}/commit/{'a' * 40}", "commitOid": "a" * 40}
        return 200, {}, json.dumps(commit).encode()

    def answer(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(("RANGE" if "Range" in self.headers else self.command, path))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := hub.status or (hub.troubles and hub.troubles.pop(0)):
            return status, {"Retry-After": 7} if status == 429 else {}, b"<html>No.</html>"
        if self.command == "POST":
            return self.receive(hub, path, body)
        if request := hub.created.get(path.removeprefix("/api/models/")):
            private = request.get("private") or request.get("visibility") == "private"
            return 200, {}, json.dumps({"id": path.removeprefix("/api/models/"), "private": private}).encode()
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if match is None:
            return 404, {}, b""
        commits = hub.repos.get((match["kind"] or "model", match["repo"]))
        if commits is None:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (commit := commits.get(unquote(match["revision"] or "main"))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        revision, files = commit
        if match.re is _API and match["what"] == "tree":
            start = int(parse_qs(urlsplit(self.path).query).get("cursor", [0])[0])
            more = {"Link": f'<{hub.url}{path}?cursor={start + PAGE}>; rel="next"'} if len(files) > start + PAGE else {}
            return 200, more, json.dumps([_entry(*file) for file in list(files.items())[start : start + PAGE]]).encode()
        if match.re is _API:
            info = {
                "id": match["repo"],
                "sha": revision,
                "siblings": [{"rfilename": name} for name in list(files)[:PAGE]],
            }
            return 200, {}, json.dumps(info).encode()
        name = unquote(match["name"])
        if match["repo"] in hub.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        headers = {"X-Repo-Commit": revision, "ETag": f'"{_etag(name, files[name])}"'}
        if _is_large(name):
            headers |= {"X-Xet-Hash": _xet_hash(files[name]), "X-Xet-Refresh-Route": f"{hub.url}/api/xet-read-token"}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            hub.ranges.append(name)
            return 206, headers, files[name][int(wanted[1]) : int(wanted[2]) + 1]
        return 200, headers, files[name]

    def log_message(self, *arguments):
        pass


def _entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    lfs = {"oid": _etag(name, content), "size": len(content), "pointerSize": 130}
    return entry | ({"lfs": lfs, "xetHash": _xet_hash(content)} if _is_large(name) else {})


@contextlib.contextmanager
def serving(folder):
    """Run a Hub, and point this process and its children at it, with empty caches below `folder` and no token.

    This process downloads through Xet, whatever the machine's settings, and notes its pauses in place of waiting.
    """
    from huggingface_hub import constants, file_download
    from huggingface_hub.utils import _http

    from expspec.sources import hub as client

    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        hub.cache = folder / "hub"
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": hub.cache, "EXPSPEC_CACHE": folder / "expspec"}
        variables |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": 1, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        for name, value in variables.items():
            patch.setenv(name, str(value))
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        # The library reads its variables once, on import.
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        patch.setattr(constants, "HF_HUB_DISABLE_SHARED_BLOBS", False)
        patch.setattr(file_download, "xet_get", hub.xet_get)
        patch.setenv("HF_HUB_DISABLE_XET", "1")  # a child process has no stand-in for the transfer
        for module in (client, _http):
            patch.setattr(module, "time", types.SimpleNamespace(**vars(time) | {"sleep": hub.pauses.append}))
        try:
            yield hub
        finally:
            hub.shutdown()
