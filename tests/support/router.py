"""Runs the real sglang-router, with both of its listeners on loopback."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import httpx
import pytest
from support import server

# Its own launcher imports a web framework that the Rust router does not use.
_LAUNCH = """
import json, sys
from sglang_router.router import Router
from sglang_router.router_args import RouterArgs
settings = json.loads(sys.argv[1])
settings["prefill_urls"] = [tuple(pair) for pair in settings.get("prefill_urls", [])]
Router.from_args(RouterArgs(**settings)).start()
"""


def _healthy_workers(client):
    try:
        return sum(worker["is_healthy"] for worker in client.get("/workers").json()["workers"])
    except httpx.TransportError:
        return 0


@contextmanager
def launch(workers, **settings):
    """Yields a client, once the router has found that many workers healthy."""
    if importlib.util.find_spec("sglang_router") is None:
        pytest.skip("needs sglang-router")
    port = server.free_port()
    settings |= dict(host="127.0.0.1", port=port, worker_startup_check_interval=1)
    settings |= dict(prometheus_host="127.0.0.1", prometheus_port=server.free_port())
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryFile("w+") as log,
        httpx.Client(base_url=url, timeout=server.PATIENCE_SECONDS, trust_env=False) as client,
    ):
        process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCH, json.dumps(settings)],
            stdout=log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
        )
        try:
            server.eventually(
                lambda: process.poll() is not None or _healthy_workers(client) == workers
            )
            assert process.returncode is None
            yield client
        except BaseException:
            log.seek(0)
            print(log.read()[-6000:])
            raise
        finally:
            process.kill()
            process.wait()
