"""Trees of drafts where a token's place in its path decides what it attends to, or how."""

import functools

import drafts
import oracle
import pairs
import pytest
import test_dual_chunk as dual_chunk
import test_hybrid_families as hybrid
import test_latent_families as latent
from support import checkpoints
from test_speculation import (
    AS_ON_A_GPU,
    CPU,
    GPU,
    REF,
    SETTINGS,
    TREE,
    accepted,
    ask_everything,
    assert_same,
)

FP8 = "--kv-cache-dtype", "fp8_e4m3"
_CHUNKS = {dual_chunk.KEY: dict(chunk_size=16, local_size=5, original_max_position_embeddings=40)}

# A target, and its judge. Budgets are so small that a tree's own tokens compete for them.
TARGETS = {
    "sparse": (
        functools.partial(latent.make, "glm_moe_dsa", index_topk=32),
        oracle.Oracle,
    ),
    "pooled": (functools.partial(hybrid.make, "glm5_next", index_topk=32), hybrid.Oracle),
    "dual-chunk": (functools.partial(checkpoints.make, "qwen3", **_CHUNKS), dual_chunk.Oracle),
}


def pair_of(name, folder):
    """The draft is of the target's kind, so its own trees are masked too."""
    target = TARGETS[name][0](folder / "target")
    return pairs.Pair(target, "STANDALONE", drafts.perturb(target, folder / "draft", 0.05))


# Only the reference rounds a key to the same code in any batch.
@pytest.mark.parametrize(
    ("name", "target", "flags"),
    [
        ("sparse", CPU, ("--page-size", 4)),
        ("sparse", CPU, ("--tp-size", 2, "--dcp-size", 2, "--threads", 1)),
        ("sparse", REF, FP8),
        ("pooled", CPU, ()),
        ("dual-chunk", CPU, ()),
    ],
    ids=["sparse", "sparse-stripes", "sparse-fp8", "pooled", "dual-chunk"],
)
def test_replies_equal_those_of_plain_decoding(tmp_path, name, target, flags):
    pair, settings = pair_of(name, tmp_path), SETTINGS[1 : 2 if target == REF else 4]
    with oracle.launch(pair.target, target, *flags) as running:
        _, expected = ask_everything(running, settings)
    with oracle.launch(pair.target, target, *flags, *AS_ON_A_GPU, *pair.flags(**TREE)) as running:
        _, replies = ask_everything(running, settings)
    assert_same(replies, expected)
    assert accepted(replies) > 5


@pytest.mark.parametrize("name", TARGETS)
def test_logprobs_match_transformers_on_a_gpu(tmp_path, name):
    oracle.require("cuda")
    pair = pair_of(name, tmp_path)
    with oracle.launch(pair.target, GPU, *pair.flags(**TREE)) as running:
        prompts, replies = ask_everything(running, SETTINGS[1:6])
    assert accepted(replies) > 5
    judge = TARGETS[name][1](pair.target, "bfloat16")
    for tokens, reply in zip(prompts, replies, strict=True):
        judge.check_sampled(tokens, reply)
