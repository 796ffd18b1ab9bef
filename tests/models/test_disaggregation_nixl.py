"""Pairs whose pages move through the real NIXL and UCX, in a network namespace of their own."""

import pytest
from oracle import prompt
from support import checkpoints, server
from support.stores import is_isolated, nixl_library, rerun_isolated
from test_disaggregation import (
    CPU,
    LENGTH,
    SENT,
    WIDE,
    ask,
    check_against_prefill_alone,
    check_kill_under_load,
    launch_pair,
)

isolated = pytest.mark.isolated
DETOUR = "come over TCP"


@pytest.fixture
def nixl():
    assert is_isolated()
    flags = ["--disaggregation-transfer-backend", "nixl"]
    return [*flags, "--disaggregation-nixl-library", nixl_library()]


def test_in_a_network_namespace():
    rerun_isolated(__file__)


@isolated
def test_large_pages_arrive_exactly_in_a_pool_of_another_order(tmp_path, nixl):
    other_order = ["--hicache-mem-layout", "layer_first"]
    model = checkpoints.make("llama", tmp_path, **WIDE)
    with launch_pair(model, CPU, *nixl, prefill=other_order) as pair:
        check_against_prefill_alone(pair)
        assert DETOUR not in pair.decode.log()


@isolated
def test_pages_come_over_tcp_where_ucx_could_only_emulate_a_read(nixl, monkeypatch):
    """Its emulation would abort the prefill server if the decode server died."""
    monkeypatch.setenv("UCX_TLS", "tcp")
    with launch_pair(checkpoints.shared(), CPU, *nixl) as pair:
        for _ in range(2):
            check_against_prefill_alone(pair)
        assert pair.decode.log().count(DETOUR) == 1


@isolated
def test_each_replica_of_a_prefill_server_is_read(nixl):
    replicas = ["--dp-size", 2, "--load-balance-method", "round_robin", "--threads", 1]
    with launch_pair(checkpoints.shared(), CPU, *nixl, prefill=replicas) as pair:
        for seed in range(3):
            assert (
                pair.post(**ask(prompt(LENGTH, seed)))[1]["meta_info"]["transferred_tokens"] == SENT
            )
        pair.check_no_leak()
        assert DETOUR not in pair.decode.log()


@isolated
def test_the_decode_server_chooses_the_transport(nixl):
    with launch_pair(checkpoints.shared(), CPU, prefill=nixl) as pair:
        check_against_prefill_alone(pair)
    with launch_pair(checkpoints.shared(), CPU, decode=nixl) as pair:
        refused = pair.decode.post("/generate", **ask(prompt(LENGTH)), **pair.room())
        assert refused.status_code == 500
        assert "lacks --disaggregation-transfer-backend nixl" in refused.text


@isolated
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_side_that_is_killed_under_load_leaks_nothing_and_is_replaced(victim, nixl):
    check_kill_under_load(victim, *nixl)


@isolated
def test_a_library_that_is_not_there_is_refused(nixl, tmp_path):
    flags = ["--disaggregation-mode", "decode", *nixl[:-1], tmp_path / "none.so"]
    assert "cannot load NIXL" in server.refusal(checkpoints.shared(), *flags)
