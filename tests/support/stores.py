"""Starts the real thing behind each storage back end, for a test's own use.

Mooncake listens on every interface and no flag confines it, so it starts only in a network
namespace with no way out. NIXL runs there too. A test that needs one is marked `isolated`, and its
file has one more test that calls `rerun_isolated`.
"""

import importlib.metadata
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.server import eventually, free_port

ROOT = Path(__file__).parents[2]
OUTER_NETWORK = "SAPWOOD_TEST_OUTER_NETWORK"
FOLDER_VARIABLE = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"
NIXL = pytest.param("nixl", marks=pytest.mark.isolated)
MOONCAKE = pytest.param("mooncake", marks=pytest.mark.isolated)
FOLDER_BACKENDS = ["file", "hf3fs", NIXL]
BACKENDS = [*FOLDER_BACKENDS, "redis", "dynamic", MOONCAKE]


def network():
    return os.readlink("/proc/self/ns/net")


def is_isolated():
    return os.environ.get(OUTER_NETWORK, network()) != network()


def in_namespace(kinds, setup):
    """The words that run a command in new namespaces after `setup`. Skips if there can be none."""
    words = ["unshare", "--map-root-user", *kinds, "sh", "-c", f'{setup} && exec "$@"', "sh"]
    probe = subprocess.run([*words, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"no namespace can be made here: {probe.stderr.strip()}")
    return words


def rerun_isolated(path):
    """Runs a file's `isolated` tests in a network namespace that has only loopback."""
    words = in_namespace(["--net"], "PATH=$PATH:/usr/sbin:/sbin ip link set lo up")
    words += [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", "isolated", path]
    env = os.environ | {OUTER_NETWORK: network()}
    done = subprocess.run(words, env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0


def wheel_file(distribution, path):
    return str(importlib.metadata.distribution(distribution).locate_file(path))


def nixl_library():
    return wheel_file("nixl-cu13", ".nixl_cu13.mesonpy.libs/libnixl_capi.so")


class Daemon:
    """A server that a test may stop and start again on the same port."""

    def __init__(self, words, port, log):
        self.words, self.port, self.log = [str(word) for word in words], port, log

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.words, stdout=log, stderr=log, cwd=self.log.parent)
        eventually(lambda: self.process.poll() is not None or self._listens())
        assert self.process.returncode is None, self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


def redis_server(folder, *flags):
    port = free_port()
    words = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", *flags]
    return Daemon(words, port, folder / "redis.log")


def mooncake_master(folder):
    assert is_isolated()
    port = free_port()
    program = wheel_file("mooncake-transfer-engine-non-cuda", "mooncake/mooncake_master")
    words = [program, f"--rpc_port={port}", f"--metrics_port={free_port()}", "--rpc_thread_num=2"]
    return Daemon(words, port, folder / "master.log")


def build_plugin(folder, source=ROOT / "examples/folder_store.c"):
    library = folder / f"{source.stem}.so"
    flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I", ROOT / "src/tiers/store"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return str(library)


@dataclass
class Site:
    """One store, which any number of clients may share."""

    backend: str
    settings: dict
    daemon: Daemon | None = None


@contextmanager
def open_site(backend, folder):
    assert FOLDER_VARIABLE not in os.environ, "it would send the tests' pages elsewhere"
    pages = str(folder / "pages")
    if backend == "redis":
        with redis_server(folder) as server:
            yield Site(backend, {"host": "127.0.0.1", "port": server.port, "timeout": 60}, server)
    elif backend == "mooncake":
        with mooncake_master(folder) as master:
            # Pages lie in the memory that clients lend, and go when their lender does.
            settings = {
                "python": sys.executable,
                "master_server_address": f"127.0.0.1:{master.port}",
                "local_hostname": "127.0.0.1",
                "global_segment_size": "128MiB",
                "timeout": 60,
            }
            yield Site(backend, settings, master)
    elif backend == "nixl":
        assert is_isolated()
        yield Site(backend, {"file_storage_path": pages, "library": nixl_library()})
    elif backend == "dynamic":
        yield Site(backend, {"library": build_plugin(folder), "options": {"folder": pages}})
    else:
        yield Site(backend, {"file_storage_path": pages})
