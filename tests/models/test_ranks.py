"""A model that ranks divide gives the logprobs of the whole, as transformers computes them."""

import json
import subprocess

import oracle
import pytest
import test_expert_families as experts
import test_hybrid_families as hybrids
import test_latent_families as latent
import test_quantized_schemes as schemes
from oracle import RAGGED, on, prompt
from support import checkpoints, server

CPU = ("cpu", "float32")
REFERENCE = ("ref", "float32")


def mesh(ranks, groups=1):
    return "--tp-size", ranks, "--ep-size", groups, "--threads", 1


def check(judge, *flags, target=CPU):
    """A ragged batch in chunks, and then a prefix hit."""
    with oracle.launch(judge.folder, target, "--chunked-prefill-size", 64, *flags) as running:
        judge.check(running, [prompt(size) for size in RAGGED], new_tokens=4)
        stem = prompt(96, "stem")
        running.generate(input_ids=stem, sampling_params=dict(max_new_tokens=1))
        [reply] = judge.check(running, [stem + prompt(20)], start=100, new_tokens=4)
        assert reply["meta_info"]["cached_tokens"] > 0


# With four ranks, two share each key-value head.
@pytest.mark.parametrize(
    ("family", "ranks"), [("llama", 4), ("qwen2", 2), ("gemma2", 2), ("phi3", 4)]
)
def test_dense_families_match(family, ranks):
    check(oracle.of_family(family, "float32"), *mesh(ranks))


def test_three_ranks_take_uneven_parts(tmp_path):
    changes = dict(num_attention_heads=6, num_key_value_heads=3, head_dim=64, vocab_size=385)
    check(oracle.Oracle(checkpoints.make("qwen3", tmp_path, **changes)), *mesh(3))


def test_bfloat16_matches_with_padding_and_two_steps_in_flight():
    flags = "--enable-cpu-graph", "--enable-cpu-overlap-schedule", "--threads", 2
    check(oracle.of_family("llama", "bfloat16"), *mesh(2), *flags, target=("cpu", "bfloat16"))


@pytest.mark.parametrize(
    ("family", "sizes", "target"),
    [
        ("qwen2_moe", (2, 1), CPU),
        ("qwen2_moe", (2, 2), REFERENCE),
        ("glm4_moe", (4, 4), CPU),
        ("gpt_oss", (4, 2), CPU),
    ],
)
def test_experts_match_whole_or_divided(tmp_path, family, sizes, target):
    check(oracle.Oracle(experts.make(family, tmp_path)), *mesh(*sizes), target=target)


@pytest.mark.parametrize(("family", "groups"), [("deepseek_v2", 1), ("glm_moe_dsa", 2)])
def test_latent_attention_matches(tmp_path, family, groups):
    check(oracle.Oracle(latent.make(family, tmp_path)), *mesh(2, groups))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_next", {}),
        ("qwen3_5", {}),
        ("glm5_next", {}),
        ("nemotron_h", dict(moe_latent_size=48, mlp_bias=True)),
    ],
)
def test_hybrids_match(tmp_path, family, changes):
    check(hybrids.Oracle(hybrids.make(family, tmp_path, **changes)), *mesh(2))


@on([REFERENCE, ("cpu", "bfloat16")])
@pytest.mark.parametrize(
    ("case", "groups"),
    [
        ("fp8-blocks-fused", 1),  # three blocks for two ranks
        ("fp8-blocks-latent", 2),  # the shared expert has one block
        ("mxfp4", 1),
        ("gptq-ordered", 1),
        ("gptq-own-orders", 1),
        ("gptq-experts-mixed-bits", 2),
    ],
)
def test_quantized_weights_stay_quantized(case, groups, target):
    allowed = schemes.CASES[case][3]
    log = schemes.assert_matches(*schemes.case_pair(case), target, allowed, *mesh(2, groups))
    assert "dequantized" not in log


def test_masks_penalties_and_seeds_give_the_tokens_of_one_rank():
    settings = [
        dict(regex="[a-z]{6}-[0-9]{4}"),
        dict(frequency_penalty=1.0, top_p=0.9),
        dict(top_k=5),
    ]
    params = [each | dict(temperature=0.8, sampling_seed=7, max_new_tokens=12) for each in settings]

    def outputs(ranks):
        with oracle.launch(checkpoints.shared(), CPU, *mesh(ranks)) as running:
            replies = running.generate(input_ids=[prompt(9)] * len(params), sampling_params=params)
            return [reply["output_ids"] for reply in replies]

    assert outputs(2) == outputs(1)


def test_deterministic_ranks_give_the_same_bits_in_any_batch():
    flags = *mesh(2), "--enable-deterministic-inference", "--disable-radix-cache"
    asked = dict(sampling_params=dict(temperature=0, max_new_tokens=6), return_logprob=True)
    with oracle.launch(checkpoints.shared(), ("cpu", "bfloat16"), *flags) as running:
        alone = running.generate(input_ids=prompt(40), **asked)
        among = running.generate(input_ids=[prompt(70), prompt(40), prompt(3)], **asked)[1]
    assert len({str(reply["meta_info"]["output_token_logprobs"]) for reply in (alone, among)}) == 1


def test_a_plan_gives_the_bytes_of_a_rank():
    def plan(ranks):
        words = [server.BINARY, "plan", checkpoints.shared(), "--json", "--device", "ref"]
        return json.loads(subprocess.check_output([*words, "--tp-size", str(ranks)]))

    whole, half = plan(1), plan(2)
    assert half["ranks"] == 2
    assert half["weight_bytes"] == pytest.approx(whole["weight_bytes"] / 2, rel=0.01)
    assert 2 * half["cache_planes"][0]["entry_bytes"] == whole["cache_planes"][0]["entry_bytes"]


def test_a_rank_that_cannot_load_ends_the_start(tmp_path):
    tensors = checkpoints.read_tensors(checkpoints.make("llama", tmp_path))
    del tensors[name := "model.layers.1.mlp.up_proj.weight"]
    checkpoints.write_tensors(tmp_path, tensors)
    assert name in server.refusal(tmp_path, "--device", "cpu", *mesh(2), "--dp-size", 2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tp-size 3", "does not divide the model's 4 attention heads"),
        ("--ep-size 2", "must divide --tp-size"),
    ],
)
def test_what_cannot_run_is_refused(flags, words):
    assert words in server.refusal(checkpoints.shared(), "--device", "cpu", *flags.split())
