"""Tokens that travel between ranks get the logprobs that transformers gives the whole model."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import oracle
import pytest
import quantizers
import test_disaggregation as disaggregation
import test_expert_families as experts
import test_hybrid_families as hybrids
import test_latent_families as latent
import test_quantized_schemes as schemes
import torch
from oracle import RAGGED, prompt
from support import checkpoints, server

CPU = ("cpu", "float32")
GROUPS = "--tp-size 2 --attn-dp-size 2"
STAGES = "--pp-size 2 --pp-micro-batch-tokens 7"  # an idle group pads its micro-batches
ALL_TO_ALL = "--moe-a2a-backend deepep"
SMALL_BUFFERS = "--deepep-mode low_latency --deepep-max-dispatch-tokens 7"
OVERLAP = "--enable-two-batch-overlap --log-level debug"
ENDLESS = dict(max_new_tokens=100_000, ignore_eos=True)


def launch(folder, flags, target=CPU):
    return oracle.launch(
        folder, target, "--threads", 1, "--chunked-prefill-size", 64, *flags.split()
    )


class Routed:
    """A server as one attention group answers."""

    def __init__(self, running, group):
        self.running, self.group = running, group

    def generate(self, **body):
        replies = self.running.generate(**body, routed_dp_rank=self.group)
        assert {reply["meta_info"]["dp_rank"] for reply in replies} == {self.group}
        return replies


def check_groups(judge, running):
    """Unequal batches on all groups at once, and then a prefix hit while the others are idle."""
    info = running.get("/server_info").json()
    groups = [Routed(running, group) for group in range(info["attn_dp_size"])]

    def ask(routed):
        prompts = [prompt(size, routed.group) for size in RAGGED[routed.group :]]
        judge.check(routed, prompts, new_tokens=3 + routed.group)

    with ThreadPoolExecutor() as pool:
        list(pool.map(ask, groups))
    stem = prompt(RAGGED[-2], len(groups) - 1)
    [reply] = judge.check(groups[-1], [stem + prompt(20)], start=70, new_tokens=3)
    assert reply["meta_info"]["cached_tokens"] > 0
    return info


def check(judge, flags, target=CPU):
    with launch(judge.folder, flags, target) as running:
        return check_groups(judge, running), running.log()


def make_judge(family, folder, **changes):
    if family in experts.FAMILIES:
        return oracle.Oracle(experts.make(family, folder, **changes))
    if family in latent.FAMILIES:
        return oracle.Oracle(latent.make(family, folder, **changes))
    return hybrids.Oracle(hybrids.make(family, folder, **changes))


def test_groups_share_dense_networks_with_padding_and_two_steps_in_flight():
    flags = "--tp-size 4 --dp-size 2 --enable-dp-attention --enable-dp-lm-head"
    flags += " --enable-cpu-graph --enable-cpu-overlap-schedule --log-level debug"
    info, log = check(oracle.of_family("gemma2", "float32"), flags)
    assert "the groups replay graphs" in log
    assert (info["attn_dp_size"], info["dp_size"]) == (2, 2)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen2_moe", "--tp-size 3 --attn-dp-size 3"),
        ("gpt_oss", "--tp-size 4 --attn-dp-size 2 --enable-ep-moe"),
        ("deepseek_v3", f"{GROUPS} {STAGES}"),
        ("glm_moe_dsa", f"{GROUPS} {STAGES} {ALL_TO_ALL} --enable-cpu-graph"),
        ("deepseek_v3", f"--tp-size 4 --attn-dp-size 2 --dcp-size 2 {ALL_TO_ALL}"),
        ("glm4_moe", f"--tp-size 4 --attn-dp-size 4 {ALL_TO_ALL} --deepep-mode normal"),
        ("gpt_oss", f"--tp-size 4 --ep-size 2 {ALL_TO_ALL} {SMALL_BUFFERS}"),
        ("qwen3_moe", f"--tp-size 2 {ALL_TO_ALL} --speculative-algorithm NGRAM"),
        ("qwen3_moe", f"{GROUPS} --enable-hierarchical-cache --max-total-tokens 176"),
        ("glm5_next", f"{GROUPS} --enable-deepep-moe"),
    ],
)
def test_experts_match_wherever_they_are(tmp_path, family, flags):
    check(make_judge(family, tmp_path), flags)


def test_latent_experts_match_on_the_reference_back_end(tmp_path):
    judge = make_judge("nemotron_h", tmp_path, moe_latent_size=48, mlp_bias=True)
    check(judge, f"--tp-size 4 --attn-dp-size 2 {ALL_TO_ALL}", ("ref", "float32"))


# Cut sequences pass on recurrent states, and an indexer's choices outlive its layer.
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_next", f"{GROUPS} --enable-cpu-graph"),
        ("glm_moe_dsa", f"{GROUPS} --pp-size 2 {ALL_TO_ALL} {SMALL_BUFFERS}"),
        ("gpt_oss", f"--tp-size 2 {ALL_TO_ALL}"),
    ],
)
def test_two_overlapping_batches_match(tmp_path, family, flags):
    _, log = check(make_judge(family, tmp_path), f"{flags} {OVERLAP}")
    assert "overlapping batches of 32 and 32 tokens" in log


@pytest.mark.parametrize(("threshold", "halves"), [(0.48, ("20", "20")), (0.2, ("30", "10"))])
def test_the_threshold_decides_whether_a_sequence_is_cut(threshold, halves):
    flags = f"{GROUPS} {OVERLAP} --tbo-token-distribution-threshold {threshold}"
    with launch(checkpoints.shared(), flags) as running:
        running.generate(input_ids=[prompt(30), prompt(10)], sampling_params=dict(max_new_tokens=1))
        found = re.findall(r"overlapping batches of (\d+) and (\d+)", running.log())
    assert sorted(map(sorted, found)) == [["0", "0"], sorted(halves)]  # the idle group's too


def as_fp8(rows):
    blocks = rows.unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    return ((blocks / scales).to(quantizers.E4M3).float() * scales).flatten(-2)


def as_fp4(rows):
    return torch.cat([quantizers.nvfp4(row[None])[1] for row in rows])


def judge_that_rounds(folder, rounded):
    judge = oracle.Oracle(folder)
    for name, module in judge._exact.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, args: (rounded(args[0]), *args[1:]))
    return judge


def last_logprobs(running, prompts):
    replies = running.generate(
        input_ids=prompts,
        sampling_params=dict(max_new_tokens=0),
        return_logprob=True,
        logprob_start_len=0,
    )
    return torch.tensor([reply["meta_info"]["input_token_logprobs"][-1][0] for reply in replies])


def median_error(judge, prompts, found):
    """A value that lies between two codes may go either way, so single prompts may differ."""
    expected = [judge._logprobs(judge._exact, tokens)[-2, tokens[-1]] for tokens in prompts]
    return (found - torch.tensor(expected)).abs().median()


@pytest.mark.parametrize(
    ("case", "flags", "rounded"),
    [("fp8-blocks-latent", f"{GROUPS} {ALL_TO_ALL}", as_fp8), ("nvfp4", GROUPS, as_fp4)],
)
def test_tokens_are_rounded_on_their_way_only_if_asked(case, flags, rounded):
    packed, plain = schemes.case_pair(case)
    schemes.assert_matches(packed, plain, CPU, 1e-4, "--threads", 1, *flags.split())

    prompts = [prompt(4, seed) for seed in range(16)]
    with launch(packed, f"{flags} --enable-quantized-dispatch") as running:
        found = last_logprobs(running, prompts)
    rounding = median_error(judge_that_rounds(plain, rounded), prompts, found)
    assert rounding < 1e-4 < median_error(oracle.Oracle(plain), prompts, found) / 10


def test_deterministic_groups_give_the_same_bits_beside_any_other(tmp_path):
    flags = f"{GROUPS} {ALL_TO_ALL} {OVERLAP} --enable-deterministic-inference"
    asked = dict(sampling_params=dict(temperature=0, max_new_tokens=6), return_logprob=True)
    with launch(experts.make("qwen2_moe", tmp_path), flags, ("cpu", "bfloat16")) as running:
        alone = running.generate(input_ids=prompt(40), routed_dp_rank=0, **asked)
        batch = [prompt(70), prompt(40), prompt(3)]
        among = running.generate(input_ids=batch, routed_dp_rank=1, **asked)[1]
    assert len({str(reply["meta_info"]["output_token_logprobs"]) for reply in (alone, among)}) == 1


def test_groups_hand_their_pages_to_those_of_a_decode_server(tmp_path):
    judge = make_judge("deepseek_v3", tmp_path)
    flags = f"{GROUPS} {ALL_TO_ALL} --threads 1 --load-balance-method round_robin"
    with disaggregation.launch_pair(tmp_path, CPU, *flags.split()) as pair:
        for group in range(2):
            tokens = prompt(disaggregation.LENGTH, group)
            _, reply = pair.post(**disaggregation.ask(tokens, top_logprobs_num=2))
            assert reply["meta_info"]["transferred_tokens"] == disaggregation.SENT
            judge.check_sampled(tokens, reply)
        pair.check_no_leak()


def context_switches(running):
    tasks = Path(f"/proc/{running.process.pid}/task")
    status = "".join((task / "status").read_text() for task in tasks.iterdir())
    return sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", status)))


def test_groups_pause_sleep_and_end_together():
    flags = "--tp-size 2 --attn-dp-size 2 --dp-size 2"
    with ThreadPoolExecutor() as pool, launch(checkpoints.shared(), flags) as running:
        busy = pool.submit(
            running.generate, input_ids=prompt(8), sampling_params=ENDLESS, routed_dp_rank=3
        )
        server.eventually(lambda: running.load()["num_running_reqs"] == 1)
        running.reply("/pause_generation", mode="in_place")
        running.reply("/continue_generation")
        masked = dict(regex="[a-z]{6}", max_new_tokens=12)
        reply = running.generate(input_ids=prompt(8), sampling_params=masked, routed_dp_rank=2)
        assert re.fullmatch(masked["regex"], reply["text"])
        assert running.post("/generate", input_ids=[1], routed_dp_rank=4).status_code == 400
        running.post("/abort_request", abort_all=True)
        assert busy.result()["meta_info"]["dp_rank"] == 3

        counts = [0]

        def is_asleep():
            counts.append(context_switches(running))
            return len(counts) > 5 and counts[-1] == counts[-5]

        server.eventually(is_asleep)


def test_a_second_signal_ends_groups_in_the_middle_of_their_steps():
    flags = "--device", "cpu", "--threads", 1, *GROUPS.split(), "--enable-two-batch-overlap"
    with (
        ThreadPoolExecutor() as pool,
        server.launch_to_kill(checkpoints.shared(), *flags) as running,
    ):
        asked = dict(input_ids=[prompt(8)] * 8, sampling_params=ENDLESS, routed_dp_rank=1)
        pool.submit(running.post, "/generate", **asked)
        server.eventually(lambda: running.load()["num_running_reqs"] == 8)
        running.process.send_signal(signal.SIGTERM)
        running.process.send_signal(signal.SIGINT)
        assert running.process.wait(server.PATIENCE_SECONDS) == 0


def plan(folder, flags):
    words = [server.BINARY, "plan", folder, "--json", "--chunked-prefill-size", "64"]
    return json.loads(subprocess.check_output([*words, *flags.split()]))


def test_a_plan_counts_what_a_rank_sends(tmp_path):
    config = checkpoints.read_config(experts.make("qwen3_moe", tmp_path, num_experts_per_tok=1))
    layers, row = config["num_hidden_layers"], 4 * config["hidden_size"]
    parcel = row + 16  # an expert and its weight, aligned

    def prefill_bytes(flags):
        *_, prefill = plan(tmp_path, f"--device cpu {flags}")["traffic"]
        assert prefill["tokens"] == 64
        return prefill["sent_bytes"]

    # Two sums in each layer, and half of the embedding and of the logits.
    assert prefill_bytes("--tp-size 2") == 128 * layers * row + 32 * row + 2 * config["vocab_size"]
    groups = "--tp-size 4 --attn-dp-size 4"
    assert prefill_bytes(groups) == layers * 3 * 64 * (parcel + row)
    assert prefill_bytes(f"{groups} {ALL_TO_ALL}") == layers * 3 * (4 + 16 * (parcel + row))
    assert plan(tmp_path, "--device cpu")["traffic"] == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tp-size 2 --attn-dp-size 3", "--attn-dp-size 3 must divide --tp-size 2"),
        ("--tp-size 6 --attn-dp-size 2", "over --attn-dp-size 2 does not divide the model's 4"),
        (f"--tp-size 2 {ALL_TO_ALL} --enable-deterministic-inference", "equals --tp-size"),
        ("--tp-size 2 --enable-two-batch-overlap", "needs --attn-dp-size above 1, or"),
        ("--enable-quantized-dispatch", "needs --attn-dp-size above 1, or"),
        ("--enable-eplb", "moving experts"),
    ],
)
def test_what_cannot_run_is_refused(flags, words):
    assert words in server.refusal(checkpoints.shared(), "--device", "cpu", *flags.split())
