"""A model hub on loopback that speaks the real one's protocol, and can misbehave on request.

As on the real hub, small files redirect within the host and weights redirect to another origin.
"""

import hashlib
import json
import threading
from collections import defaultdict, namedtuple
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

MODEL = "acme/tiny"

Request = namedtuple("Request", "at_storage method path headers")


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


def etag(name, content):
    if is_large(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class MockHub(ExitStack):
    def __init__(self, tls=None):
        super().__init__()
        self.commits = {}
        self.revisions = {}
        self.requests = []
        self.token = None  # if set, the model is gated
        self.status = None  # if set, the answer to everything
        self.announced = {}  # by file name: headers that replace the true ones
        # By file name, what goes wrong in its next downloads: an HTTP status, "cut", "damage",
        # "ignore range", or "hold" (send half, set `holding`, and wait for `released`).
        self.faults = defaultdict(list)
        self.holding = threading.Event()
        self.released = threading.Event()
        self.url = self._listen(tls)
        self.storage_url = self._listen(tls)
        self.callback(self.released.set)

    def _listen(self, tls):
        listener = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            listener.socket = tls.wrap_socket(listener.socket, server_side=True)
        listener.hub = self
        listener.handle_error = lambda *_: None  # clients hang up on purpose
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        self.callback(listener.shutdown)
        return f"{'https' if tls else 'http'}://127.0.0.1:{listener.server_port}"

    def publish(self, files, revision="main"):
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = files
        self.revisions |= {revision: commit, commit: commit}
        return commit

    def downloads(self):
        """The name and Range header of each request for a file's content."""
        return [
            (request.path.split("/", 3)[3], request.headers["Range"])
            for request in self.requests
            if request.method == "GET" and request.path.startswith("/content/")
        ]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server.hub
        path = urlsplit(self.path).path  # a proxy's client sends the whole URL
        at_storage = hub.storage_url.endswith(f":{self.server.server_port}")
        hub.requests.append(Request(at_storage, self.command, unquote(path), self.headers))
        match [unquote(part) for part in path.split("/")[1:]]:
            case _ if hub.status:
                self.answer(hub.status)
            case ["api", "models", "acme", "tiny", "revision", revision]:
                self.list_files(hub, revision)
            case ["acme", "tiny", "resolve", revision, *name]:
                self.redirect(hub, hub.revisions[revision], "/".join(name))
            case ["content", commit, *name]:
                self.send_file(hub, commit, "/".join(name))
            case _:
                self.answer(401, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def list_files(self, hub, revision):
        if not (commit := hub.revisions.get(revision)):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        siblings = [{"rfilename": name} for name in hub.commits[commit]]
        self.answer(200, body=json.dumps({"sha": commit, "siblings": siblings}).encode())

    def redirect(self, hub, commit, name):
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"}, b"Access is restricted.")
        if (content := hub.commits[commit].get(name)) is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        headers = {"Location": f"/content/{commit}/{quote(name)}", "X-Repo-Commit": commit}
        if is_large(name):
            headers["Location"] = hub.storage_url + headers["Location"]
            headers |= {"X-Linked-Etag": f'"{etag(name, content)}"', "X-Linked-Size": len(content)}
        self.answer(302, headers | hub.announced.get(name, {}), b"Found.")

    def send_file(self, hub, commit, name):
        content = hub.commits[commit][name]
        headers = {"ETag": f'W/"{etag(name, content)}"', "X-Repo-Commit": commit}
        fault = hub.faults[name].pop(0) if hub.faults[name] and self.command == "GET" else None
        if isinstance(fault, int):
            return self.answer(fault, body=b"Try again later.")
        status = 200
        if self.headers["Range"] and fault != "ignore range":
            status, content = 206, content[int(self.headers["Range"][len("bytes=") : -1]) :]
        if fault == "damage":
            content = content[:-1] + bytes([content[-1] ^ 1])
        half = len(content) // 2
        self.answer(status, headers | {"Content-Length": len(content)}, content[:half])
        if fault == "hold":
            hub.holding.set()
            hub.released.wait()
        if fault == "cut":
            self.close_connection = True
        elif self.command == "GET":
            self.wfile.write(content[half:])
