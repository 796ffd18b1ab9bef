"""A server on random weights, measured over HTTP with `sapwood bench`."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Server:
    binary: Path
    url: str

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

    def is_up(self) -> bool:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            opener.open(f"{self.url}/health").close()
        except (urllib.error.URLError, ConnectionError):
            return False
        return True


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def serving(
    binary: Path, config: Mapping[str, object], *flags: str, nodes: int = 1
) -> Iterator[Server]:
    port = free_port()
    binary = binary.resolve()
    server = Server(binary, f"http://127.0.0.1:{port}")
    fixed = ["--load-format=dummy", "--skip-tokenizer-init", "--log-level=warning"]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "config.json").write_text(json.dumps(config))
        words = [str(binary), "serve", folder, *fixed, *flags]
        if nodes > 1:
            words += [f"--nnodes={nodes}", f"--dist-init-addr=127.0.0.1:{free_port()}"]
        for node in range(1, nodes):  # each ends with the first
            stack.enter_context(subprocess.Popen([*words, f"--node-rank={node}", "--port=0"]))
        with subprocess.Popen([*words, f"--port={port}"]) as child:
            try:
                while not server.is_up():
                    if child.poll() is not None:
                        raise SystemExit("the server did not start")
                    time.sleep(0.05)
                yield server
            finally:
                child.terminate()
