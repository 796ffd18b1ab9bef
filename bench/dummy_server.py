"""A server on random weights, measured over HTTP with `sapwood bench`, and through /proc."""

import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Server:
    binary: Path
    port: int
    process: subprocess.Popen[bytes]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def measure(self, inputs: int, outputs: int, prompts: int, concurrency: int) -> dict[str, Any]:
        flags = dict(
            url=self.url,
            input_len=inputs,
            output_len=outputs,
            num_prompts=prompts,
            max_concurrency=concurrency,
            seed=time.time_ns(),  # so that no prompt is a prefix hit
        )
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        report: dict[str, Any] = json.loads(
            subprocess.check_output([str(self.binary), "bench", "--json", *words])
        )
        return report

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)

    def call(self, path: str, body: object = None) -> tuple[int, bytes]:
        """Gets `path`, or posts `body` to it: bytes as they are, and all else as JSON."""
        with closing(self.connect()) as connection:
            return exchange(connection, path, body)

    def reply(self, path: str, body: object = None) -> Any:
        status, content = self.call(path, body)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {content[:500]!r}")
        return json.loads(content)

    def is_up(self) -> bool:
        try:
            return self.call("/health")[0] == 200
        except ConnectionError:
            return False

    def status(self, name: str) -> int:
        """A number in /proc/PID/status, where sizes are in KiB."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))

    def open_files(self) -> int:
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))

    def cpu_seconds(self) -> float:
        """Of all its threads, from the clock that clock_getcpuclockid gives on Linux."""
        return time.clock_gettime(~self.process.pid << 3 | 2)


def exchange(connection: http.client.HTTPConnection, path: str, body: object) -> tuple[int, bytes]:
    if body is None:
        connection.request("GET", path)
    else:
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("POST", path, content)
    response = connection.getresponse()
    return response.status, response.read()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def serving_folder(binary: Path, folder: Path, *flags: str, nodes: int = 1) -> Iterator[Server]:
    port = free_port()
    binary = binary.resolve()
    words = [str(binary), "serve", str(folder), "--load-format=dummy", "--log-level=warning"]
    words += flags
    if nodes > 1:
        words += [f"--nnodes={nodes}", f"--dist-init-addr=127.0.0.1:{free_port()}"]
    with ExitStack() as stack:
        for node in range(1, nodes):  # each ends with the first
            stack.enter_context(subprocess.Popen([*words, f"--node-rank={node}", "--port=0"]))
        child = stack.enter_context(subprocess.Popen([*words, f"--port={port}"]))
        server = Server(binary, port, child)
        try:
            while not server.is_up():
                if child.poll() is not None:
                    raise SystemExit("the server did not start")
                time.sleep(0.05)
            yield server
            child.terminate()
        except BaseException:
            child.kill()  # it may be stuck
            raise


@contextmanager
def serving(
    binary: Path, config: Mapping[str, object], *flags: str, nodes: int = 1
) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        flags = "--skip-tokenizer-init", *flags
        with serving_folder(binary, Path(folder), *flags, nodes=nodes) as server:
            yield server
