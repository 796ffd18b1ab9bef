"""Servers of any width share stored pages and pair up, since the host keeps undivided pages."""

import json

import oracle
import pairs
import pytest
import test_hybrid_families as hybrids
import test_latent_families as latents
from oracle import prompt
from support import checkpoints
from test_cache_tiers import (
    PROBE,
    STEM,
    STORAGE,
    TIERED,
    await_stored,
    check_each_tier,
    metric,
    with_files,
)
from test_disaggregation import CPU, LENGTH, SENT, ask, check_against_prefill_alone, launch_pair


def launch(folder, *flags):
    return oracle.launch(folder, CPU, "--threads", 1, "--max-running-requests", 2, *flags)


def score(running, salt, **fields):
    """The hits by tier, and the logprobs of the prompt after the stem."""
    body = ask(PROBE, 1, logprob_start_len=STEM, cache_salt=salt, **fields)
    info = running.generate(**body)["meta_info"]
    hits = {tier: count for tier, count in info["cached_tokens_details"].items() if count}
    return hits, [entry[0] for entry in info["input_token_logprobs"][1:]]


def compute(running, salt):
    running.generate(**ask(PROBE[: STEM + 1], 1, cache_salt=salt))


# With four ranks, two have each key-value head.
@pytest.mark.parametrize(
    ("make", "family", "mesh"),
    [
        (checkpoints.make, "gemma3_text", "--tp-size 4 --pp-size 2"),
        (checkpoints.make, "llama", "--tp-size 4 --dcp-size 2 --hicache-mem-layout layer_first"),
        (hybrids.make, "qwen3_next", "--tp-size 2 --pp-size 2"),
        (hybrids.make, "glm5_next", "--tp-size 2 --ep-size 2"),
        (latents.make, "deepseek_v32", "--tp-size 2 --dcp-size 2"),
    ],
)
def test_ranks_and_a_single_one_read_each_others_pages(tmp_path, make, family, mesh):
    model = make(family, tmp_path / "model")
    flags = with_files(tmp_path / "store")
    with launch(model, *flags) as single:
        compute(single, "single")
        hits, expected = score(single, "single")
        assert hits == {"device": STEM}
    loaded = ({"storage": STEM}, pytest.approx(expected, abs=oracle.FLOAT32_TOLERANCE))
    with launch(model, *flags, *mesh.split()) as divided:
        assert score(divided, "single") == loaded
        compute(divided, "divided")
    with launch(model, *flags) as single:
        assert score(single, "divided") == loaded


def test_a_draft_comes_back_to_its_ranks_from_each_tier(tmp_path):
    drafted = pairs.named("eagle")
    flags = [*with_files(tmp_path), *drafted.flags(), "--tp-size", 2, "--threads", 1]
    check_each_tier(drafted.target, CPU, flags)


def test_deterministic_servers_of_other_widths_share_nothing(tmp_path):
    flags = [*with_files(tmp_path), "--enable-deterministic-inference"]
    for ranks, hits in (1, {}), (2, {}), (2, {"storage": STEM}):
        with launch(checkpoints.shared(), *flags, "--tp-size", ranks) as running:
            assert score(running, "salt")[0] == hits


def test_a_store_is_attached_to_every_replica(tmp_path):
    wanted = dict(
        hicache_storage_backend="file",
        hicache_storage_backend_extra_config_json=json.dumps({"file_storage_path": str(tmp_path)}),
        hicache_storage_prefetch_policy="wait_complete",
    )

    def hits_of_the_other_replica(salt):
        score(running, salt, routed_dp_rank=0)
        await_stored(running, tmp_path, STEM // 16)
        return score(running, salt, routed_dp_rank=1)[0]

    with launch(checkpoints.shared(), *TIERED, "--dp-size", 2, "--enable-metrics") as running:
        assert metric(running, "hicache_host_total_tokens") >= 2 * 6000
        assert running.http.put(STORAGE, json=wanted).status_code == 200
        assert hits_of_the_other_replica("attached") == {"storage": STEM}
        assert running.http.delete(STORAGE).status_code == 200
        assert hits_of_the_other_replica("detached") == {}


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("qwen3_5", "--pp-size 2", "--tp-size 2"),
        ("llama", "--tp-size 2", "--tp-size 4 --dcp-size 2"),
    ],
)
def test_the_servers_of_a_pair_may_differ_in_width(tmp_path, family, prefill, decode):
    model = checkpoints.shared() if family == "llama" else hybrids.make(family, tmp_path)
    sides = dict(prefill=prefill.split(), decode=decode.split())
    with launch_pair(model, CPU, "--threads", 1, **sides) as pair:
        check_against_prefill_alone(pair, oracle.FLOAT32_TOLERANCE)


@pytest.mark.parametrize("mesh", ["--dp-size 2", "--tp-size 4 --attn-dp-size 2"])
def test_any_scheduler_of_a_prefill_server_supplies_any_of_a_decode_server(mesh):
    by_room = ["--load-balance-method", "follow_bootstrap_room"]
    flags = [*mesh.split(), "--threads", 1]
    with launch_pair(checkpoints.shared(), CPU, *flags, prefill=by_room) as pair:
        for room in range(4):
            body = ask(prompt(LENGTH, room), bootstrap_room=room)
            first, second = (reply["meta_info"] for reply in pair.post(**body))
            assert first["dp_rank"] == room % 2
            assert second["transferred_tokens"] == SENT
            [logprob, token, _], *_ = first["output_token_logprobs"]
            assert second["output_token_logprobs"][0][:2] == pytest.approx(
                [logprob, token], abs=oracle.FLOAT32_TOLERANCE
            )
        pair.check_no_leak()
