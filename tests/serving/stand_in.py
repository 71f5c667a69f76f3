"""A small chat server that misbehaves as it is told to, or a proxy: stand_in.py MODE HOST PORT [UPSTREAM]."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

mode, host, port, *rest = sys.argv[1:]
lock, state = threading.Lock(), {"requests": 0, "active": 0}
TEXTS = {"empty": " \n", "json": '{"changed": true}'}


def note(**facts):
    with lock, open("seen.jsonl", "a") as file:
        print(json.dumps(facts), file=file)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.answer(503 if mode == "loading" or (mode == "sick" and state["requests"]) else 200, b"")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        with lock:
            state["requests"] += 1
            state["active"] += 1
            number, active = state["requests"], state["active"]
        note(mode=mode, path=self.path, request=json.loads(body), active=active)
        if mode == "proxy":
            request = urllib.request.Request(rest[0] + self.path, body, {"content-type": "application/json"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                return self.answer(200, reply.read())
        if mode == "dies" and number == 3:
            os._exit(7)
        time.sleep({"hangs": 60, "slow": 0.3}.get(mode, 0))
        with lock:
            state["active"] -= 1
        if mode == "redirects":
            return self.answer(307, b"", location="/elsewhere")
        reply = json.dumps({"choices": [{"message": {"content": TEXTS.get(mode, "hello")}}]}).encode()
        self.answer(200, b"<html>" if mode == "garbled" and number == 2 else reply)


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def server_bind(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)


note(pid=os.getpid(), arguments=rest, offline=os.environ.get("HF_HUB_OFFLINE"))
print("token", os.environ.get("HF_TOKEN"), flush=True)
if mode == "crashes":
    sys.exit(3)
if mode == "forks":
    note(pid=subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
if mode == "deaf":
    time.sleep(60)
Server((host, int(port)), Handler).serve_forever()
