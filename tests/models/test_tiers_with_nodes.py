"""The first node keeps the pages of all, so servers of several nodes share stores and pair up."""

import oracle
import pairs
import pytest
import test_disaggregation as handoffs
import test_hybrid_families as hybrids
import test_weight_updates as updates
from support import checkpoints, hosts, server
from test_cache_tiers import STEM, await_pinning, await_stored, evict, probe, warm, with_files
from test_tiers_with_ranks import compute, score

FEW = "--max-running-requests", 2


@pytest.mark.parametrize(
    ("make", "family", "mesh"),
    [
        (checkpoints.make, "llama", "--tp-size 4 --dcp-size 2 --hicache-mem-layout layer_first"),
        (hybrids.make, "qwen3_next", "--tp-size 2 --pp-size 2"),
    ],
)
def test_nodes_and_a_single_rank_read_each_others_pages(tmp_path, make, family, mesh):
    model = make(family, tmp_path / "model")
    flags = *FEW, *with_files(tmp_path / "store")
    with hosts.nodes(1, model, *flags) as single:
        compute(single, "single")
        _, expected = score(single, "single")
    loaded = ({"storage": STEM}, pytest.approx(expected, abs=oracle.FLOAT32_TOLERANCE))
    with hosts.nodes(2, model, *flags, *mesh.split()) as divided:
        assert score(divided, "single") == loaded
        compute(divided, "divided")
    with hosts.nodes(1, model, *flags) as single:
        assert score(single, "divided") == loaded


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_draft_on_another_node_is_written_back_and_restored(tmp_path, device):
    oracle.require(device)
    drafted = pairs.named("eagle")
    flags = *with_files(tmp_path), "--hicache-write-policy", "write_back", "--pp-size", 2
    flags += *FEW, *drafted.flags(), "--enable-cpu-overlap-schedule", "--enable-metrics"
    with hosts.nodes(2, drafted.target, *flags, on_gpu=device == "cuda") as running:
        await_pinning(running)
        expected = warm(running)
        evict(running)
        assert probe(running) == (expected, {"host": STEM})


def test_a_replica_on_another_node_finds_its_pages_after_a_release(tmp_path):
    flags = *FEW, *with_files(tmp_path), "--dp-size", 2, "--enable-metrics"
    with hosts.nodes(2, checkpoints.shared(), *flags) as running:
        _, expected = score(running, "salt", routed_dp_rank=1)
        await_stored(running, tmp_path, STEM // 16)
        running.reply(updates.RELEASE)
        running.reply(updates.RESUME)
        loaded = ({"storage": STEM}, pytest.approx(expected, abs=oracle.FLOAT32_TOLERANCE))
        assert score(running, "salt", routed_dp_rank=1) == loaded


def test_both_servers_of_a_pair_span_nodes_with_pages_that_fill_many_batches(tmp_path):
    model = checkpoints.make("llama", tmp_path, **handoffs.WIDE)
    port = server.free_port()
    flags = "--max-total-tokens", 1024
    with (
        hosts.nodes(2, model, *handoffs.flags_of("prefill", port), *flags, "--pp-size", 2) as first,
        hosts.nodes(2, model, *handoffs.flags_of("decode", port), *flags, "--tp-size", 2) as second,
    ):
        pair = handoffs.Pair(first, second, port)
        handoffs.check_against_prefill_alone(pair, oracle.FLOAT32_TOLERANCE)
