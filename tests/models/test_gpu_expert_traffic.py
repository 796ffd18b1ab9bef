"""Tokens travel between ranks on a GPU: as threads that share it, and as nodes over NCCL."""

from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import test_expert_families as experts
import test_hybrid_families as hybrids
import test_latent_families as latent
import test_quantized_schemes as schemes
import torch
from oracle import GPU, prompt
from support import hosts
from test_expert_traffic import (
    ALL_TO_ALL,
    GROUPS,
    OVERLAP,
    SMALL_BUFFERS,
    Routed,
    as_fp4,
    as_fp8,
    check_groups,
    judge_that_rounds,
    last_logprobs,
    median_error,
)


def launch(processes, folder, flags):
    oracle.require("cuda")
    words = "--chunked-prefill-size", 64, "--log-level", "debug", *flags.split()
    return hosts.nodes(processes, folder, *words, on_gpu=True)


def judge_on_all_experts(family, folder):
    """Every token takes every expert, so that rounding cannot send it to others."""
    if family in experts.FAMILIES:
        experts.make(family, folder, num_experts_per_tok=experts.EXPERTS)
    elif family in latent.FAMILIES:
        latent.make(family, folder)
    elif family in hybrids.FAMILIES:
        return hybrids.Oracle(hybrids.make(family, folder), "bfloat16")
    else:
        return oracle.of_family(family, "bfloat16")
    return oracle.Oracle(folder, "bfloat16")


@pytest.mark.parametrize(
    ("processes", "family", "flags"),
    [
        (1, "gemma2", "--tp-size 4 --attn-dp-size 2"),
        (1, "qwen2_moe", "--tp-size 3 --attn-dp-size 3"),
        (1, "deepseek_v3", f"{GROUPS} --pp-size 2 {ALL_TO_ALL}"),
        (1, "gpt_oss", f"--tp-size 4 --ep-size 2 {ALL_TO_ALL} {SMALL_BUFFERS}"),
        (1, "qwen3_next", f"{GROUPS} {OVERLAP}"),
        (1, "deepseek_v3", f"--tp-size 4 --attn-dp-size 2 {ALL_TO_ALL} {OVERLAP}"),
        (2, "deepseek_v3", f"{GROUPS} --ep-size 2"),
        (2, "deepseek_v3", f"{GROUPS} {ALL_TO_ALL} {OVERLAP}"),
    ],
)
def test_unequal_batches_match_and_decode_in_graphs(tmp_path, processes, family, flags):
    oracle.require("cuda")
    judge = judge_on_all_experts(family, tmp_path)
    with launch(processes, judge.folder, flags) as running:
        check_groups(judge, running)
        log = running.log()
    assert ("the groups replay graphs" in log) == ("--attn-dp-size" in flags)
    assert ("overlapping batches of 32 and 32 tokens" in log) == (OVERLAP in flags)


def scores(running, tokens, group):
    """Of a prompt, and of what is then decoded."""
    [reply] = Routed(running, group).generate(
        input_ids=[tokens],
        sampling_params=dict(temperature=0, max_new_tokens=24, ignore_eos=True),
        return_logprob=True,
        logprob_start_len=0,
    )
    info = reply["meta_info"]
    return info["input_token_logprobs"][1:] + info["output_token_logprobs"]


# A few tokens get other experts than on one rank, which moves the mean but not the median.
@pytest.mark.parametrize(
    ("processes", "flags"),
    [
        (1, f"--tp-size 4 --attn-dp-size 4 {ALL_TO_ALL} --deepep-mode normal"),
        (1, f"--tp-size 4 --attn-dp-size 4 {ALL_TO_ALL} {SMALL_BUFFERS}"),
        (1, f"--tp-size 4 --attn-dp-size 2 {ALL_TO_ALL} --ep-size 2 {OVERLAP}"),
        (1, f"{GROUPS} --ep-size 2"),
        (2, f"{GROUPS} {ALL_TO_ALL}"),
    ],
)
def test_tokens_that_choose_few_experts_score_as_on_one_rank(tmp_path, processes, flags):
    oracle.require("cuda")
    folder = experts.make("qwen3_moe", tmp_path, num_experts_per_tok=2)
    prompts = [prompt(150), prompt(90)]
    with launch(processes, folder, flags) as running, ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda group: scores(running, prompts[group], group), range(2)))
    judge = oracle.Oracle(folder, "bfloat16")
    with launch(1, folder, "") as running:
        for tokens, entries in zip(prompts, found, strict=True):
            sequence = tokens[:1] + [entry[1] for entry in entries]
            ours, alone = (
                torch.tensor([entry[0] for entry in each[: len(entries)]])
                for each in (entries, scores(running, sequence, 0))
            )
            exact, rounded = (
                judge._logprobs(model, sequence)[range(len(entries)), sequence[1:]]
                for model in (judge._exact, judge._rounded)
            )
            allowed = oracle.BFLOAT16_ALLOWANCE * (rounded - exact).abs().median()
            for part in (ours - alone).abs().split([len(tokens) - 1, 24]):
                assert part.quantile(0.75) <= allowed


@pytest.mark.parametrize(
    ("case", "flags", "rounded"),
    [("fp8-blocks-latent", f"{GROUPS} {ALL_TO_ALL}", as_fp8), ("nvfp4", GROUPS, as_fp4)],
)
def test_quantized_experts_get_rounded_tokens(case, flags, rounded):
    oracle.require("cuda")
    packed, plain = schemes.case_pair(case)
    allowed = schemes.CASES[case][3]
    schemes.assert_matches(packed, plain, GPU, allowed, *flags.split())

    prompts = [prompt(4, seed) for seed in range(64)]
    with launch(1, packed, f"{flags} --enable-quantized-dispatch") as running:
        found = last_logprobs(running, prompts)
    error = median_error(judge_that_rounds(plain, rounded), prompts, found)
    assert error <= allowed
    if rounded == as_fp4:  # which alone is coarser than bfloat16's noise
        assert error < median_error(oracle.Oracle(plain), prompts, found)


def test_deterministic_groups_give_the_same_bits_beside_any_other(tmp_path):
    flags = f"{GROUPS} {ALL_TO_ALL} {OVERLAP} --enable-deterministic-inference"
    asked = dict(sampling_params=dict(temperature=0, max_new_tokens=6), return_logprob=True)
    with launch(1, experts.make("qwen2_moe", tmp_path), flags) as running:
        alone = running.generate(input_ids=prompt(40), routed_dp_rank=0, **asked)
        batch = [prompt(70), prompt(40), prompt(3)]
        among = running.generate(input_ids=batch, routed_dp_rank=1, **asked)[1]
    assert len({str(reply["meta_info"]["output_token_logprobs"]) for reply in (alone, among)}) == 1


@pytest.mark.parametrize(
    "flags", ["", f"--tp-size 2 {ALL_TO_ALL} {OVERLAP}"], ids=["one", "halves"]
)
def test_rows_that_share_long_prefixes_match(tmp_path, flags):
    """They are enough for each half of a step to read its own prefix once."""
    oracle.require("cuda")
    judge = judge_on_all_experts("qwen2_moe", tmp_path)
    stems = [prompt(576, seed) for seed in range(2)]
    sizes = "--chunked-prefill-size 1024 --max-total-tokens 8192"
    with launch(1, judge.folder, f"{sizes} {flags}") as running:
        judge.check(running, stems, new_tokens=1)
        prompts = [stem + prompt(5, row) for stem in stems for row in range(24)]
        replies = judge.check(running, prompts, start=578)
    assert {reply["meta_info"]["cached_tokens"] for reply in replies} == {576}
