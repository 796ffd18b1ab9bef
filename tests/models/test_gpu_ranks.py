"""Ranks on a GPU give transformers' logprobs: as threads that share it, and as nodes over NCCL."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import oracle
import pairs
import pytest
import test_adapters as adapters
import test_cache_tiers as tiers
import test_disaggregation as disaggregation
import test_expert_families as experts
import test_hybrid_families as hybrids
import test_images as images
import test_latent_families as latent
import test_quantized_schemes as schemes
import test_speculation as speculation
import test_weight_updates as updates
from oracle import GPU, RAGGED, prompt
from support import checkpoints, hosts, server, vision
from test_ranks import check

TP = "--tp-size", 2
PP = "--pp-size", 2, "--pp-micro-batch-tokens", 7
DETERMINISTIC = "--enable-deterministic-inference", "--disable-radix-cache"


@pytest.fixture
def gpu():
    oracle.require("cuda")


def launch(processes, model, *flags):
    return hosts.nodes(processes, model, *flags, on_gpu=True)


def three_heads(folder):
    changes = dict(num_attention_heads=6, num_key_value_heads=3, head_dim=64, vocab_size=385)
    return checkpoints.make("qwen3", folder, **changes)


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        ("llama", "--tp-size 4"),
        ("qwen2", "--tp-size 2 --disable-cuda-graph"),
        ("gemma2", "--pp-size 2 --pp-micro-batch-tokens 7"),
        ("phi3", "--pp-size 2 --tp-size 2"),
        ("llama", "--dp-size 2 --tp-size 2"),
    ],
)
def test_dense_families_match(gpu, family, mesh):
    check(oracle.of_family(family, "bfloat16"), *mesh.split(), target=GPU)


def test_three_ranks_take_uneven_parts(gpu, tmp_path):
    check(oracle.Oracle(three_heads(tmp_path), "bfloat16"), "--tp-size", 3, target=GPU)


@pytest.mark.parametrize(
    ("family", "ranks", "groups"), [("qwen2_moe", 2, 1), ("glm4_moe", 4, 4), ("gpt_oss", 4, 2)]
)
def test_experts_match_whole_or_divided(gpu, tmp_path, family, ranks, groups):
    folder = experts.make(family, tmp_path, num_experts_per_tok=experts.EXPERTS)
    experts.check_batch(folder, GPU, "--tp-size", ranks, "--ep-size", groups)


@pytest.mark.parametrize(
    ("family", "changes", "mesh"),
    [
        ("deepseek_v2", {}, TP),
        ("deepseek_v32", {}, (*TP, "--ep-size", 2)),
        ("glm_moe_dsa", dict(indexer_types=["full", "shared", "shared"]), PP),
    ],
)
def test_latent_attention_matches(gpu, tmp_path, family, changes, mesh):
    with oracle.launch(latent.make(family, tmp_path, **changes), GPU, *mesh) as running:
        oracle.Oracle(tmp_path, "bfloat16").check(running, [prompt(200)], new_tokens=64)


@pytest.mark.parametrize(
    ("family", "mesh"), [("qwen3_next", TP), ("nemotron_h", TP), ("glm5_next", (*PP, *TP))]
)
def test_hybrids_match(gpu, tmp_path, family, mesh):
    with oracle.launch(hybrids.make(family, tmp_path), GPU, *mesh) as running:
        hybrids.Oracle(tmp_path, "bfloat16").check(running, [prompt(size) for size in RAGGED])


@pytest.mark.parametrize(
    ("case", "groups"),
    [
        ("fp8-blocks-fused", 1),
        ("fp8-blocks-latent", 2),
        ("mxfp4", 1),
        ("awq", 1),
        ("nvfp4", 2),
        ("gptq-own-orders", 1),
    ],
)
def test_quantized_weights_match(gpu, case, groups):
    allowed = schemes.CASES[case][3]
    schemes.assert_matches(*schemes.case_pair(case), GPU, allowed, *TP, "--ep-size", groups)


@pytest.mark.parametrize(
    ("name", "shape", "processes"),
    [
        ("ngram", dict(steps=None, tokens=6), 1),
        ("eagle", speculation.TREE, 1),
        ("nextn-deepseek", speculation.TREE, 1),
        ("nextn-qwen", speculation.CHAIN, 1),
        pytest.param("eagle3", dict(steps=None), 2, id="nccl"),
    ],
)
def test_speculation_matches(gpu, name, shape, processes):
    pair = pairs.named(name)
    with launch(processes, pair.target, *TP, *pair.flags(**shape)) as running:
        prompts, replies = speculation.ask_everything(running, speculation.SETTINGS[1:6])
    assert speculation.accepted(replies) > 0
    judge = hybrids.Oracle(pair.bare_target or pair.target, "bfloat16")
    for tokens, reply in zip(prompts, replies, strict=True):
        judge.check_sampled(tokens, reply)


@pytest.mark.parametrize("processes", [1, 2], ids=["threads", "nccl"])
def test_adapters_match_before_and_after_a_release_and_an_update(gpu, processes):
    trio = adapters.trio_of("llama")
    with launch(processes, checkpoints.shared(), *TP, *trio.flags()) as running:
        trio.check(running, "bfloat16")
        running.reply(updates.RELEASE)
        running.reply(updates.RESUME)
        running.reply(updates.UPDATE, model_path=str(checkpoints.shared()))
        trio.check(running, "bfloat16")


def test_every_rank_sees_the_images(gpu):
    judge = images.judge_of(next(iter(vision.FAMILIES)), "bfloat16")
    with launch(1, judge.folder, *TP, "--chunked-prefill-size", 50) as running:
        judge.ask(running, images.MIXED)


@pytest.mark.parametrize("mesh", [("--tp-size", 4), (*PP, *TP)], ids=["tp", "pp"])
def test_pages_come_back_from_each_tier(gpu, tmp_path, mesh):
    tiers.check_each_tier(checkpoints.shared(), GPU, [*tiers.with_files(tmp_path), *mesh])


def test_the_servers_of_a_pair_may_differ_in_width(gpu):
    judge, tokens = oracle.of_family("llama", "bfloat16"), prompt(disaggregation.LENGTH)
    with disaggregation.launch_pair(judge.folder, GPU, prefill=PP, decode=TP) as pair:
        _, reply = pair.post(**disaggregation.ask(tokens, 32, top_logprobs_num=oracle.TOP))
        assert reply["meta_info"]["transferred_tokens"] == disaggregation.SENT
        judge.check_sampled(tokens, reply)
        pair.check_no_leak()


def test_replicas_that_share_a_gpu_load_kernels_and_capture_while_others_run(gpu):
    judge = oracle.of_family("llama", "bfloat16")
    flags = *TP, "--dp-size", 3, "--load-balance-method", "round_robin"
    with launch(1, judge.folder, *flags) as running, ThreadPoolExecutor(6) as pool:
        batches = [[prompt(9 + 7 * row, rows) for row in range(rows)] for rows in range(1, 13)]
        list(pool.map(lambda prompts: judge.check(running, prompts), batches))


def scores(running, prompts):
    params = dict(temperature=0, max_new_tokens=8, ignore_eos=True)
    replies = running.generate(input_ids=prompts, sampling_params=params, return_logprob=True)
    return [reply["meta_info"]["output_token_logprobs"] for reply in replies]


def test_deterministic_stages_give_the_bits_of_one_rank(gpu):
    def outputs(*mesh):
        with launch(1, checkpoints.shared(), *DETERMINISTIC, *mesh) as running:
            return scores(running, [prompt(size) for size in RAGGED])

    assert outputs(*PP) == outputs()


# Three, since the sum of two has no order.
@pytest.mark.parametrize("processes", [1, 3], ids=["threads", "nccl"])
def test_deterministic_ranks_give_the_same_bits_in_any_batch(gpu, tmp_path, processes):
    judge = oracle.Oracle(three_heads(tmp_path), "bfloat16")
    with launch(processes, tmp_path, "--tp-size", 3, *DETERMINISTIC) as running:
        judge.check(running, [prompt(70)])
        [alone] = scores(running, [prompt(40)])
        assert scores(running, [prompt(70), prompt(40), prompt(3)])[1] == alone


@pytest.mark.parametrize(
    ("processes", "mesh"), [(2, TP), (2, PP), (2, ("--dp-size", 2)), (4, (*PP, *TP))], ids=str
)
def test_nodes_match_over_nccl(gpu, processes, mesh):
    with launch(processes, checkpoints.shared(), *mesh, "--chunked-prefill-size", 64) as running:
        for _ in range(2):
            oracle.of_family("llama", "bfloat16").check(running, [prompt(size) for size in RAGGED])


# NCCL may notice a death before the nodes' own link does.
@pytest.mark.parametrize(
    ("number", "words"),
    [(signal.SIGKILL, "node 1 has died|remote process exited"), (signal.SIGSTOP, "silent for 3 s")],
)
def test_a_lost_node_fails_the_requests_in_spite_of_nccl(gpu, number, words):
    flags = *TP, "--dist-timeout", 3
    with hosts.spawn_nodes(checkpoints.shared(), [flags] * 2, on_gpu=True) as servers:
        hosts.await_health(*servers)
        hosts.assert_open_requests_fail(servers[0], servers[1].process.pid, number, words)
        assert hosts.exit_statuses(servers) == [1, -9 if number == signal.SIGKILL else 1]


def plan(*flags):
    words = [server.BINARY, "plan", checkpoints.shared(), "--json", "--gpu", "h100", *flags]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True)


def test_a_plan_has_what_each_rank_takes(gpu):
    flags = *TP, "--gpu-id-step", 0, "--max-total-tokens", 4096
    report = json.loads(plan(*flags).stdout)
    with launch(1, checkpoints.shared(), *flags) as running:
        taken = re.findall(r"memory: (.*)", running.log())
    planned = {each["name"]: each["bytes"] for each in report["workspaces"]}
    planned["weights"] = report["weight_bytes"]
    assert len(taken) == 2
    for line in taken:
        for name, number, unit in re.findall(r"(\w[^,]*) ([\d.]+) ([KMG])iB", line):
            scale = 1024 ** (1 + "KMG".index(unit))
            assert float(number) == pytest.approx(planned[name] / scale, abs=0.01)


def test_a_plan_divides_a_shared_gpu_and_allows_for_nccl_on_others():
    shared, apart = (plan(*TP, "--gpu-id-step", step) for step in (0, 1))
    if "without CUDA" in shared.stderr:
        pytest.skip("needs a build with CUDA")
    shared, apart = json.loads(shared.stdout), json.loads(apart.stdout)
    assert 2 * shared["device_bytes"] == apart["device_bytes"]
    assert shared["total_bytes"] <= shared["device_bytes"]
    assert ["NCCL" in str(each["workspaces"]) for each in (shared, apart)] == [False, True]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tp-size 2 --gpu-id-step 0 --gpu-link nccl", "NCCL needs a GPU for each rank"),
        ("--tp-size 4 --gpu-id-step 0 --nnodes 2", "a replica on several nodes"),
        ("--tp-size 2 --gpu-link peer --nnodes 2", "all ranks of a replica in one process"),
    ],
)
def test_a_link_that_cannot_work_is_refused(flags, words):
    assert words in plan(*flags.split()).stderr


def test_a_rank_without_a_gpu_is_refused(gpu):
    assert "--gpu-id-step 0" in server.refusal(checkpoints.shared(), *TP, "--gpu-id-step", 1000)
