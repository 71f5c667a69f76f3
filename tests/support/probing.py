"""`expspec probe` with its ranks forked from the warm server, and a stand-in for an OpenAI-compatible server."""

import contextlib
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.cli import expspec
from support.forked import fork_jobs


def probe(spec, *flags, before="", as_json=True):
    """`before` is Python source that each rank runs first. It applies to a probe whose folder is named `probe`."""
    with pytest.MonkeyPatch.context() as patch:
        fork_jobs(patch, {"probe": before})
        patch.chdir(spec.parent)
        return expspec("probe", spec, *flags, *["--json"] * as_json)


def random_words(path, body):
    """One choice, whatever `n` says, that depends on the request's seed alone."""
    generator = random.Random(body["seed"])
    count = generator.randint(1, body["max_tokens"])
    text = " ".join(f"w{generator.randrange(56)}" for _ in range(count))
    choice = {"message": {"content": text}} if "chat" in path else {"text": text}
    return 200, {"choices": [choice | {"finish_reason": "length" if count == body["max_tokens"] else "stop"}]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(*self._refusal() or (200, {"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        self._send(*self._refusal() or self.server.answer(self.path, body))

    def _refusal(self):
        given = self.headers["Authorization"]
        if given != (self.server.key and f"Bearer {self.server.key}"):
            return 401, {"error": f"Incorrect key: {given}"}
        return None

    def _send(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def serving(answer=random_words, models=("base",), key=None):
    """A server on loopback. `answer(path, body)` gives a status and its JSON, and `requests` has each such pair."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.models, server.key, server.requests = answer, models, key, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
