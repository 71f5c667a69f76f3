"""A stand-in for the Hugging Face Hub on loopback, which the real client library talks to."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

_API = re.compile(r"/api/(?P<kind>model|dataset)s/(?P<repo>[^/]+/[^/]+)(/(?P<what>revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/((?P<kind>dataset)s/)?(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


def _etag(name, content):
    large = name.endswith((".safetensors", ".parquet"))
    return (hashlib.sha256 if large else hashlib.sha1)(content).hexdigest()


class Hub(ThreadingHTTPServer):
    """`status` makes every answer that error. As on the Hub, a `gated` repository lists its files but sends none."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.gated, self.requests, self.status = {}, set(), [], None

    def publish(self, repo, files, *, kind="model", branch="main"):
        """Commit files, given as a mapping or a folder. Returns the revision."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
        revision = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.repos.setdefault((kind, repo), {}).update(
            dict.fromkeys((revision, revision[:7], branch), (revision, files))
        )
        return revision

    @property
    def downloads(self):
        return {match["name"] for verb, path in self.requests if verb == "GET" and (match := _FILE.fullmatch(path))}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def answer(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        if hub.status:
            return hub.status, {}, b"<html>No.</html>"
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
            tree = [{"type": "file", "path": n, "size": len(c), "oid": _etag(n, c)} for n, c in files.items()]
            return 200, {}, json.dumps(tree).encode()
        if match.re is _API:
            info = {"id": match["repo"], "sha": revision, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(info).encode()
        name = unquote(match["name"])
        if match["repo"] in hub.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"X-Repo-Commit": revision, "ETag": f'"{_etag(name, files[name])}"'}, files[name]

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(folder):
    """Run a Hub, and point this process and its children at it, with empty caches below `folder` and no token."""
    from huggingface_hub import constants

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
        try:
            yield hub
        finally:
            hub.shutdown()
