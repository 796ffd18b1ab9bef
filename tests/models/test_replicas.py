"""Replicas answer as one engine does, and a request goes where its prefix is."""

from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
from oracle import prompt
from support import checkpoints, server

CPU = ("cpu", "float32")
SHORT = dict(sampling_params=dict(max_new_tokens=2))


def launch(*flags):
    return oracle.launch(checkpoints.shared(), CPU, "--dp-size", 2, "--threads", 1, *flags)


def ask(running, tokens, **fields):
    info = running.generate(input_ids=tokens, **SHORT, **fields)["meta_info"]
    return info["dp_rank"], info["cached_tokens"]


@pytest.mark.parametrize("flags", ["--tp-size 2", "--speculative-algorithm NGRAM"])
def test_each_replica_matches(flags):
    judge = oracle.of_family("llama", "float32")
    with launch(*flags.split()) as running:
        replies = [judge.check(running, [prompt(40, seed)])[0] for seed in range(2)]
        assert {reply["meta_info"]["dp_rank"] for reply in replies} == {0, 1}
        assert running.get("/server_info").json()["dp_size"] == 2


def test_a_request_follows_its_prefix_or_its_route():
    stems = [prompt(64, seed) for seed in range(2)]
    with launch() as running:
        assert [ask(running, stem) for stem in stems] == [(0, 0), (1, 0)]
        for turn, replica in enumerate([1, 1, 0, 0, 1]):
            assert ask(running, stems[replica] + prompt(9, turn)) == (replica, 64)
        assert ask(running, stems[0], routed_dp_rank=1) == (1, 0)
        assert running.post("/generate", input_ids=[1], routed_dp_rank=2).status_code == 400
        running.flush()
        assert [ask(running, stems[r], data_parallel_rank=r) for r in (0, 1)] == [(0, 0), (1, 0)]


def test_round_robin_ignores_prefixes():
    with launch("--load-balance-method", "round_robin") as running:
        assert [ask(running, prompt(64))[0] for _ in range(4)] == [0, 1, 0, 1]


def test_a_busy_replica_is_avoided_until_its_requests_are_aborted():
    endless = dict(max_new_tokens=1900, ignore_eos=True, n=64)
    with launch() as running, ThreadPoolExecutor() as threads:
        busy = threads.submit(
            running.generate, input_ids=prompt(8), sampling_params=endless, routed_dp_rank=1
        )
        server.eventually(lambda: running.load()["num_running_reqs"] > 0)
        chosen = [ask(running, prompt(9, seed))[0] for seed in range(3)]
        running.post("/abort_request", abort_all=True)
        assert chosen == [0, 0, 0]
        assert "abort" in {reply["meta_info"]["finish_reason"]["type"] for reply in busy.result()}
        assert ask(running, prompt(9))[0] == 1


def test_replicas_of_a_seeded_server_draw_apart():
    asked = dict(input_ids=prompt(9), sampling_params=dict(max_new_tokens=16, temperature=2))
    with launch("--random-seed", 1) as running:
        first, second = (running.generate(**asked, routed_dp_rank=rank) for rank in (0, 1))
    assert first["output_ids"] != second["output_ids"]


def test_a_single_replica_takes_a_request_for_any_rank():
    with oracle.launch(checkpoints.shared(), CPU) as running:
        assert ask(running, prompt(8), routed_dp_rank=3) == (0, 0)
