"""Ranks under Open MPI's mpirun. test_hosts.py runs these in a network namespace, and hands them a
model and one rank's answers, so that they need not import PyTorch again."""

import json
import os
import signal
from pathlib import Path

import pytest
from support import hosts, server

MODEL, ANSWERS = "SAPWOOD_TEST_MODEL", "SAPWOOD_TEST_ANSWERS"

pytestmark = pytest.mark.isolated


def is_running(process):
    try:
        return "zombie" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("mode", hosts.MODES)
def test_processes_equal_one_rank(mode):
    count, mesh = hosts.MODES[mode]
    with hosts.mpirun(count, os.environ[MODEL], *mesh.split()) as (running, ranks):
        assert running.get("/server_info").json()["nnodes"] == count
        hosts.assert_like(hosts.answers(running), json.loads(os.environ[ANSWERS]))
        os.kill(ranks[0], signal.SIGTERM)
        assert hosts.exit_statuses([running]) == [0]


def test_a_prefix_comes_back_from_the_host_to_every_process():
    flags = "--tp-size", 2, "--enable-hierarchical-cache", "--hicache-ratio", 8
    with hosts.mpirun(2, os.environ[MODEL], *flags, "--max-total-tokens", 256) as (running, _):

        def ask(salt):
            settings = dict(max_new_tokens=4, temperature=0)
            body = dict(input_ids=list(range(200)), sampling_params=settings, return_logprob=True)
            info = running.generate(**body, cache_salt=salt)["meta_info"]
            return info["output_token_logprobs"], info["cached_tokens_details"]["host"]

        ask("kept")
        expected, _ = ask("kept")
        ask("other")
        ask("another")
        assert ask("kept") == (expected, 192)


@pytest.mark.parametrize(
    ("number", "options"),
    [(signal.SIGKILL, ["--enable-recovery"]), (signal.SIGSTOP, [])],
    ids=["killed", "stopped"],
)
def test_a_lost_process_fails_the_requests_and_ends_all(number, options):
    flags = "--tp-size", 2, "--device", "ref", "--dist-timeout", 2
    with hosts.mpirun(2, os.environ[MODEL], *flags, options=options) as (running, ranks):
        hosts.assert_open_requests_fail(running, ranks[1], number, "node 1 has been silent")
        hosts.exit_statuses([running])
        server.eventually(lambda: not any(map(is_running, ranks)))
