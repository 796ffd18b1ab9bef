"""Runs the real binary on a free loopback port.

SAPWOOD        the binary (default build/sapwood)
SAPWOOD_FLAGS  flags for every server, such as "--device cuda"; a test's own flags come after them
SAPWOOD_LONG   if set, the tests that take many seconds each run too
"""

import json
import os
import re
import resource
import shlex
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

BINARY = Path(os.environ.get("SAPWOOD") or Path(__file__).parents[2] / "build/sapwood").resolve()
PATIENCE_SECONDS = 120
# All ranks of a process take one GPU, unless the variable spreads them over several.
SHARED_GPU = ["--gpu-id-step", os.environ.get("SAPWOOD_GPU_ID_STEP", "0")]

long = pytest.mark.skipif("SAPWOOD_LONG" not in os.environ, reason="set SAPWOOD_LONG to run it")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {PATIENCE_SECONDS} s"
        time.sleep(0.02)
    return value


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def parse_events(body):
    """The documents of a whole event stream, which must end with [DONE]."""
    *events, done, rest = body.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    return [strict_json(event.removeprefix("data: ")) for event in events]


class Server:
    def __init__(self, model, flags, log, env, launcher=()):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)
        words = [*launcher, BINARY, "serve", "--model-path", model, "--port", self.port]
        words += [*shlex.split(os.environ.get("SAPWOOD_FLAGS", "")), *flags]
        self.command = [str(word) for word in words]
        self._log = Path(log.name)
        self.process = subprocess.Popen(
            self.command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
        )

    def get(self, path):
        return self.http.get(path)

    def post(self, path, /, **body):
        return self.http.post(path, json=body)

    def reply(self, path, /, **body):
        """The JSON of a request that must succeed."""
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return strict_json(response.content.decode())

    def generate(self, **body):
        return self.reply("/generate", **body)

    def stream(self, path, /, **body):
        """The events of a streamed request that must succeed."""
        response = self.post(path, **body, stream=True)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        return parse_events(response.content)

    def load(self):
        return self.get("/v1/loads").json()["loads"][0]

    def flush(self):
        """Waits until the server is idle, and empties its prefix cache."""
        eventually(lambda: self.post("/flush_cache").status_code == 200)

    def healthy(self):
        try:
            return self.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def memory(self, kind):
        """A size in /proc/PID/status, in bytes; 0 once it has ended."""
        found = re.search(rf"{kind}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(found[1]) << 10 if found else 0

    def set_limit(self, kind, soft):
        resource.prlimit(
            self.process.pid, kind, (soft, resource.prlimit(self.process.pid, kind)[1])
        )

    def log(self):
        return self._log.read_text(errors="replace")


@contextmanager
def spawn(model, flags, env=None, launcher=()):
    """Yields a Server that has only been started, and gets SIGKILL when the block ends."""
    with tempfile.NamedTemporaryFile(prefix="sapwood-", suffix=".log") as log:
        running = Server(model, flags, log, env, launcher)
        try:
            yield running
        except BaseException:
            print(f"$ {shlex.join(running.command)}\n{running.log()[-8000:]}")
            raise
        finally:
            running.http.close()
            running.process.kill()
            running.process.wait()


@contextmanager
def launch_to_kill(model, *flags, env=None, launcher=()):
    """Yields a healthy Server, which gets SIGKILL when the block ends."""
    with spawn(model, flags, env, launcher) as running:
        eventually(lambda: running.process.poll() is not None or running.healthy())
        assert running.process.returncode is None, f"exited with {running.process.returncode}"
        yield running


@contextmanager
def launch(model, *flags, env=None, launcher=()):
    """Yields a healthy Server. When the block ends, SIGTERM must make it exit with status 0."""
    with launch_to_kill(model, *flags, env=env, launcher=launcher) as running:
        yield running
        running.process.terminate()
        assert running.process.wait(PATIENCE_SECONDS) == 0, running.log()[-4000:]


def refusal(model, *flags, env=None, launcher=()):
    """What a server prints when it refuses to start, which it must do in an orderly way."""
    with spawn(model, flags, env, launcher) as running:
        eventually(lambda: running.process.poll() is not None or running.healthy())
        assert running.process.returncode is not None, "started although it should have refused"
        assert 0 < running.process.returncode < 128, f"exit status {running.process.returncode}"
        return running.log()
