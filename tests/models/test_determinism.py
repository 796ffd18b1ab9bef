"""With --enable-deterministic-inference, nothing but a request itself decides its bits."""

import oracle
import pytest
import test_expert_families
import test_hybrid_families
import test_latent_families
from oracle import ROUNDED, on, prompt
from support import checkpoints, server

FLAG = "--enable-deterministic-inference"
CPU, CUDA = ROUNDED
NEW_TOKENS = 40

MAKERS = dict(
    qwen3=checkpoints.make,
    gpt_oss=test_expert_families.make,
    qwen2_moe=test_expert_families.make,
    deepseek_v3=test_latent_families.make,
    deepseek_v32=test_latent_families.make,
    qwen3_next=test_hybrid_families.make,
)
CPU_ONLY = ["deepseek_v32", "qwen3_next"]


def generate(running, prompts, new_tokens=NEW_TOKENS, **fields):
    """The reply to the first prompt. It has no seed, so that it must get the same one each time."""
    sampling = dict(temperature=1.0, top_p=0.9, max_new_tokens=new_tokens, ignore_eos=True)
    replies = running.generate(
        input_ids=prompts,
        sampling_params=sampling,
        return_logprob=True,
        top_logprobs_num=2,
        **fields,
    )
    return replies[0]["meta_info"]


def outputs(info):
    return info["output_token_logprobs"], info["output_top_logprobs"]


@on(ROUNDED)
@pytest.mark.parametrize("case", [*MAKERS, "qwen2_moe fp8"])
def test_batching_chunking_and_cache_hits_change_no_bit(tmp_path, case, target):
    family, _, quantization = case.partition(" ")
    flags = [FLAG]
    if quantization:
        flags += ["--quantization", quantization, "--kv-cache-dtype", "fp8_e4m3"]
    MAKERS[family](family, tmp_path)
    if target == CUDA and family in CPU_ONLY:
        with oracle.launch(tmp_path, target):
            assert FLAG in server.refusal(tmp_path, "--device", "cuda", FLAG)
        return
    tokens = prompt(290)
    others = [prompt(1 + 7 * index, index) for index in range(20)]
    with oracle.launch(tmp_path, target, *flags) as running:
        alone = generate(running, [tokens], logprob_start_len=0)
        hit = generate(running, [tokens, *others])
        assert hit["cached_tokens"] > 0 and outputs(hit) == outputs(alone)

        # Decoding a token and prefilling it agree, so a next turn may hit what was generated.
        running.flush()
        turn = tokens + [entry[1] for entry in alone["output_token_logprobs"]]
        scored = generate(running, [turn], 1, logprob_start_len=0)["input_token_logprobs"]
        assert scored == alone["input_token_logprobs"] + alone["output_token_logprobs"]

    with oracle.launch(tmp_path, target, *flags, "--chunked-prefill-size", 37) as running:
        assert outputs(generate(running, [tokens, *others[:5]])) == outputs(alone)


@on(ROUNDED)
def test_the_bits_are_also_right_and_choices_still_differ(target):
    with oracle.launch(checkpoints.shared("qwen3"), target, FLAG) as running:
        oracle.of_family("qwen3", target[1]).check(running, [prompt(n) for n in oracle.RAGGED])
        body = dict(model="any", prompt=prompt(9), n=3, temperature=1.5, max_tokens=12)
        first, second = (
            [choice["text"] for choice in running.reply("/v1/completions", **body)["choices"]]
            for _ in range(2)
        )
        assert first == second and len(set(first)) == 3
