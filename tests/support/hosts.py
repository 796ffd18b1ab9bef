"""Runs one server as several processes, and compares it with a server of one.

mpirun listens on every interface and no flag confines it, so it starts only in a network namespace
with no way out. See `rerun_isolated` in stores.py.
"""

import os
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from support import server
from support.stores import is_isolated

SMALL = "--device", "cpu", "--dtype", "float32", "--threads", 1, "--max-total-tokens", 4096
ON_GPU = "--device", "cuda", "--dtype", "bfloat16", *server.SHARED_GPU
ENDLESS = dict(input_ids=[5, 6], sampling_params=dict(max_new_tokens=2000, ignore_eos=True))

# For a model with experts and one key-value head: the processes, and the mesh.
MODES = {
    "tp": (2, "--tp-size 2"),
    "ep": (4, "--tp-size 4 --ep-size 2"),
    "pp": (2, "--pp-size 2 --pp-micro-batch-tokens 7"),
    "dcp": (2, "--tp-size 2 --dcp-size 2"),
    "attn-dp": (2, "--tp-size 2 --attn-dp-size 2 --enable-deepep-moe --enable-two-batch-overlap"),
    "dp": (2, "--dp-size 2"),
    "dp-tp": (2, "--dp-size 3 --tp-size 2"),  # only the second replica is on both
}


def flags_of_node(index, count, port):
    return "--nnodes", count, "--node-rank", index, "--dist-init-addr", f"127.0.0.1:{port}"


def nccl_host(index):
    """NCCL lets ranks share a GPU if it takes them for different hosts, and then uses sockets."""
    names = (
        "SOCKET_IFNAME=lo",
        "RAS_ENABLE=0",
        "IB_DISABLE=1",
        "NET_PLUGIN=none",
        f"HOSTID=n{index}",
    )
    return dict(f"NCCL_{name}".split("=") for name in names)


def await_health(*servers):
    for running in servers:
        server.eventually(lambda own=running: own.process.poll() is not None or own.healthy())
        assert running.process.returncode is None


def exit_statuses(servers):
    return [running.process.wait(server.PATIENCE_SECONDS) for running in servers]


@contextmanager
def spawn_nodes(model, flags_by_node, launchers=None, on_gpu=False):
    """Yields Servers that have only been started, and get SIGKILL when the block ends."""
    port, count = server.free_port(), len(flags_by_node)
    with ExitStack() as stack:
        servers = []
        for index, own in enumerate(flags_by_node):
            flags = *SMALL, *(ON_GPU if on_gpu else ()), *flags_of_node(index, count, port), *own
            launcher = launchers[index] if launchers else ()
            servers.append(
                stack.enter_context(server.spawn(model, flags, nccl_host(index), launcher))
            )
        yield servers


@contextmanager
def nodes(count, model, *flags, on_gpu=False):
    """Yields the first of some healthy Servers. SIGTERM must then end all with status 0."""
    if count == 1:
        with server.launch(model, *SMALL, *(ON_GPU if on_gpu else ()), *flags) as running:
            yield running
        return
    with spawn_nodes(model, [flags] * count, on_gpu=on_gpu) as servers:
        await_health(*servers)
        yield servers[0]
        for running in reversed(servers):
            running.process.terminate()
        assert exit_statuses(servers) == [0] * count


@contextmanager
def mpirun(count, model, *flags, options=()):
    """Yields a healthy Server whose process is mpirun, and the ids of its ranks' processes."""
    assert is_isolated()
    words = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *options]
    with server.spawn(model, [*SMALL, *flags], launcher=[*words, "-n", count]) as running:
        try:
            await_health(running)
            yield running, _ranks_of(running.process.pid)
        finally:
            running.process.terminate()  # which ends its processes too
            running.process.wait(server.PATIENCE_SECONDS)


def _ranks_of(parent):
    def rank(child):
        with open(f"/proc/{child}/environ") as variables:
            return int(variables.read().partition("\0OMPI_COMM_WORLD_RANK=")[2].partition("\0")[0])

    with open(f"/proc/{parent}/task/{parent}/children") as children:
        return sorted(map(int, children.read().split()), key=rank)


def answers(running):
    """Each replica's tokens and logprobs, for long and short prompts, a mask and a prefix hit."""
    rng = random.Random(0)
    prompts = [rng.choices(range(300), k=length) for length in (150, 1, 17)]
    settings = [dict(temperature=0), dict(regex="[a-z]{3}-[0-9]{9}"), dict(frequency_penalty=1.0)]
    asked = dict(
        input_ids=prompts,
        sampling_params=[dict(max_new_tokens=5, sampling_seed=3) | each for each in settings],
        return_logprob=True,
        top_logprobs_num=2,
    )
    info = running.get("/server_info").json()
    found = []
    for rank in range(info["dp_size"] * info["attn_dp_size"]):
        replies = running.generate(**asked, logprob_start_len=0, routed_dp_rank=rank)
        replies += running.generate(**asked, routed_dp_rank=rank)
        assert replies[3]["meta_info"]["cached_tokens"] > 0
        scores = [
            entry[0]
            for meta in (reply["meta_info"] for reply in replies)
            for entry in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
        ]
        found.append(([reply["output_ids"] for reply in replies], scores))
    return found


def assert_like(found, of_one_rank):
    [(expected_tokens, expected_scores)] = of_one_rank
    for tokens, scores in found:
        assert tokens == expected_tokens
        assert scores == pytest.approx(expected_scores, abs=1e-3)


def assert_open_requests_fail(running, victim, number, words):
    """Sends a signal to a process while a plain and a streamed request are under way."""
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(running.post, "/generate", **ENDLESS)
        streamed = pool.submit(running.stream, "/generate", **ENDLESS)
        server.eventually(lambda: running.load()["num_running_reqs"] == 2)
        os.kill(victim, number)
        assert plain.result().status_code == 500
        assert re.search(words, plain.result().json()["error"]["message"])
        assert re.search(words, streamed.result()[-1]["error"]["message"])
    if number == signal.SIGSTOP:
        os.kill(victim, signal.SIGCONT)
