"""Stages of a pipeline, and ranks that divide cached positions, give transformers' logprobs."""

import json
import re
import subprocess
from pathlib import Path

import oracle
import pairs
import pytest
import test_expert_families as experts
import test_fp8_cache as fp8
import test_hybrid_families as hybrids
import test_latent_families as latent
import test_speculation as speculation
from oracle import GPU, prompt
from support import checkpoints, hosts, server
from test_ranks import CPU, REFERENCE, check, mesh


def stages(count, ranks=1, groups=1):
    """Micro-batches so small that they cut most rows, at odd places."""
    return "--pp-size", count, "--pp-micro-batch-tokens", 7, *mesh(ranks, groups)


def stripes(count, ranks=None):
    return "--dcp-size", count, *mesh(ranks or count)


def test_stages_with_different_kinds_of_cache_share_a_tied_head():
    check(oracle.of_family("gemma2", "float32"), *stages(2))


def test_stages_of_ranks_match_in_bfloat16_with_padding_and_two_steps_in_flight():
    flags = *stages(2, 2), "--enable-cpu-graph", "--enable-cpu-overlap-schedule"
    check(oracle.of_family("llama", "bfloat16"), *flags, target=("cpu", "bfloat16"))


def test_a_shared_selection_reaches_a_later_stage_and_its_stripes(tmp_path):
    types = ["full", "shared", "shared"]
    judge = oracle.Oracle(latent.make("glm_moe_dsa", tmp_path, indexer_types=types))
    check(judge, *stages(3, 2, 2), "--dcp-size", 2)


# Two stages of nemotron_h cache nothing, and glm5_next passes on several streams.
@pytest.mark.parametrize(("family", "count"), [("nemotron_h", 5), ("glm5_next", 2)])
def test_hybrids_match_in_stages(tmp_path, family, count):
    check(hybrids.Oracle(hybrids.make(family, tmp_path)), *stages(count))


def test_stages_give_the_bits_of_one_rank_under_masks_penalties_and_seeds():
    settings = [dict(regex="[a-z]{6}-[0-9]{4}"), dict(frequency_penalty=1.0), dict(top_k=5)] * 5
    params = [each | dict(temperature=0.8, sampling_seed=7, max_new_tokens=12) for each in settings]
    prompts = [prompt(1 + 3 * index) for index in range(len(params))]

    def outputs(*flags):
        flags = *flags, "--enable-deterministic-inference"
        with oracle.launch(checkpoints.shared(), CPU, *flags) as running:
            replies = running.generate(
                input_ids=prompts, sampling_params=params, return_logprob=True
            )
            return [reply["meta_info"]["output_token_logprobs"] for reply in replies]

    assert outputs(*stages(2)) == outputs()


# A window of 3 leaves one of four stripes with nothing to see.
@pytest.mark.parametrize(
    ("family", "window", "target"),
    [("gpt_oss", 41, CPU), ("gpt_oss", 41, REFERENCE), ("mixtral", 3, CPU)],
)
def test_stripes_match_with_windows_and_sinks(tmp_path, family, window, target):
    folder = experts.make(family, tmp_path, sliding_window=window, num_key_value_heads=1)
    check(oracle.Oracle(folder), *stripes(4), target=target)


def test_each_key_value_head_has_its_own_stripes_over_a_long_context(tmp_path):
    judge = oracle.Oracle(checkpoints.make("qwen3", tmp_path, max_position_embeddings=2048))
    with oracle.launch(tmp_path, CPU, *stripes(2, 4), "--page-size", 2) as running:
        judge.check(running, [prompt(1100)], start=1090, new_tokens=3)


@pytest.mark.parametrize(("family", "target"), [("deepseek_v2", CPU), ("deepseek_v32", REFERENCE)])
def test_latent_stripes_match(tmp_path, family, target):
    check(oracle.Oracle(latent.make(family, tmp_path)), *stripes(2), target=target)


@pytest.mark.parametrize(
    ("make", "family", "changes", "count"),
    [
        (experts.make, "gpt_oss", dict(sliding_window=41, num_experts_per_tok=experts.EXPERTS), 4),
        (experts.make, "gpt_oss", dict(sliding_window=3, num_experts_per_tok=experts.EXPERTS), 4),
        (checkpoints.make, "gemma2", {}, 2),
    ],
    ids=["sinks", "empty-stripes", "soft-cap"],
)
def test_stripes_match_on_a_gpu(tmp_path, make, family, changes, count):
    oracle.require("cuda")
    folder = make(family, tmp_path, num_key_value_heads=1, **changes)
    check(oracle.Oracle(folder, "bfloat16"), *stripes(count), target=GPU)


def test_stripes_of_an_fp8_cache_match_on_a_gpu_over_a_long_context(tmp_path):
    oracle.require("cuda")
    folder = checkpoints.make("qwen3", tmp_path, max_position_embeddings=2048)
    with oracle.launch(folder, GPU, *stripes(2, 4), "--kv-cache-dtype", "fp8_e4m3") as running:
        fp8.judge_with_rounding(folder, "fp8_e4m3").check(running, [prompt(1100), prompt(1)])


@pytest.mark.parametrize(
    ("family", "count", "processes"),
    [("deepseek_v3", 4, 1), ("deepseek_v32", 2, 1), pytest.param("deepseek_v2", 2, 2, id="nccl")],
)
def test_latent_stripes_match_on_a_gpu(tmp_path, family, count, processes):
    oracle.require("cuda")
    judge = oracle.Oracle(latent.make(family, tmp_path), "bfloat16")
    flags = "--tp-size", count, "--dcp-size", count, "--chunked-prefill-size", 64
    with hosts.nodes(processes, tmp_path, *flags, on_gpu=True) as running:
        judge.check(running, [prompt(200), prompt(90)], new_tokens=64)


@pytest.mark.parametrize(
    ("name", "shape", "mesh"),
    [
        ("eagle-one-head", speculation.TREE, stripes(2)),
        ("standalone", speculation.CHAIN, stripes(2, 4)),
        ("nextn-deepseek", speculation.TREE, stripes(4)),
        ("nextn-sparse", speculation.TREE, stripes(2)),
    ],
    ids=["eagle", "standalone", "nextn-deepseek", "nextn-sparse"],
)
def test_drafts_in_stripes_match_on_a_gpu(name, shape, mesh):
    oracle.require("cuda")
    pair = pairs.named(name)
    with oracle.launch(pair.target, GPU, *mesh, *pair.flags(**shape)) as running:
        prompts, replies = speculation.ask_everything(running, speculation.SETTINGS[1:6])
    assert speculation.accepted(replies) > 0
    judge = hybrids.Oracle(pair.bare_target or pair.target, "bfloat16")
    for tokens, reply in zip(prompts, replies, strict=True):
        judge.check_sampled(tokens, reply)


def test_a_plan_gives_the_bytes_of_a_stage_or_stripe():
    def plan(*flags):
        words = [server.BINARY, "plan", checkpoints.shared(), "--json", "--device", "ref", *flags]
        return json.loads(subprocess.check_output(list(map(str, words))))

    whole, stage, stripe = plan(), plan(*stages(2)), plan(*stripes(2, 4))
    assert stage["weight_bytes"] == pytest.approx(whole["weight_bytes"] / 2, rel=0.01)
    entry_bytes = [each["cache_planes"][0]["entry_bytes"] for each in (whole, stage, stripe)]
    assert entry_bytes[0] == 2 * entry_bytes[1] == 4 * entry_bytes[2]


def test_ranks_keep_no_whole_copies_of_transposed_experts_while_loading(tmp_path):
    experts.make("gpt_oss", tmp_path, intermediate_size=1024, num_local_experts=24)
    with oracle.launch(tmp_path, ("cpu", "bfloat16"), *mesh(4)) as running:
        status = Path(f"/proc/{running.process.pid}/status").read_text()
    peak_kib, now_kib = (int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in ("HWM", "RSS"))
    assert 1024 * (peak_kib - now_kib) < (tmp_path / "model.safetensors").stat().st_size


def test_stripes_refuse_dual_chunk_attention():
    chunks = dict(dual_chunk_attention_config=dict(chunk_size=256, local_size=32))
    flags = "--device", "cpu", "--json-model-override-args", json.dumps(chunks), *stripes(2, 4)
    assert "dual-chunk" in server.refusal(checkpoints.shared("qwen2"), *flags)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--pp-size 3", "more than the model's 2 layers"),
        ("--dcp-size 2", "must divide --tp-size"),
        ("--tp-size 2 --dcp-size 2", "--tp-size must be a multiple of 4"),
        ("--tp-size 4 --dcp-size 2 --page-size 1", "must divide --page-size"),
    ],
)
def test_what_cannot_run_is_refused(flags, words):
    assert words in server.refusal(checkpoints.shared(), "--device", "cpu", *flags.split())
