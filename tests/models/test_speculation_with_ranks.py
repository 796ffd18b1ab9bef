"""Stages and stripes speculate as one rank does: the same replies, from the same drafts."""

import oracle
import pairs
import pytest
import test_hybrid_families as hybrids
import test_speculation as speculation
from oracle import prompt
from support import hosts
from test_speculation import AS_ON_A_GPU, CHAIN, GPU, SETTINGS, TREE

# Micro-batches so small that they cut most rows.
STAGES = "--pp-micro-batch-tokens 7 --pp-size"
STRIPES = "--dcp-size 2 --tp-size"

# The draft, its shape, the mesh, and the processes on the CPU. The head of "eagle3" reads the
# inputs of layers 2, 4 and 5 of 8, which lie in the second and third of four stages. The draft of
# "standalone-pooled" has a key-value head for each rank, so only its target is striped.
CASES = [
    ("ngram", CHAIN, f"{STAGES} 2", 1),
    ("standalone-windows", TREE, f"{STRIPES} 4", 1),
    ("standalone-pooled", CHAIN, f"{STAGES} 2 {STRIPES} 2", 1),
    ("eagle3", TREE, f"{STAGES} 4", 2),
    ("nextn-deepseek", TREE, f"{STRIPES} 2 --page-size 2", 2),
    ("nextn-sparse", TREE, f"{STAGES} 2 {STRIPES} 2", 1),
    ("nextn-glm", CHAIN, f"{STAGES} 2 --tp-size 2 --attn-dp-size 2", 1),
    ("nextn-qwen", TREE, f"{STAGES} 2", 1),
]
every_case = pytest.mark.parametrize(
    ("name", "shape", "mesh", "processes"), CASES, ids=[case[0] for case in CASES]
)


def rounds_alone(running):
    """With no other request in its steps, these depend only on what is drafted."""
    [reply] = speculation.ask(running, [prompt(90)], [dict(temperature=1.5)], 48)
    return reply["output_ids"], reply["meta_info"]["spec_verify_ct"]


@every_case
def test_ranks_draft_and_reply_as_one_does(name, shape, mesh, processes):
    pair, settings = pairs.named(name), SETTINGS[2::2]
    flags = *AS_ON_A_GPU, *pair.flags(**shape)
    with hosts.nodes(1, pair.target, *flags) as running:
        rounds = rounds_alone(running)
        _, expected = speculation.ask_everything(running, settings)
    with hosts.nodes(processes, pair.target, *flags, *mesh.split()) as running:
        assert rounds_alone(running) == rounds
        _, replies = speculation.ask_everything(running, settings)
    speculation.assert_same(replies, expected)
    assert speculation.accepted(replies) > 0


def test_stages_agree_on_a_depth_that_adapts():
    pair, settings = pairs.named("eagle"), SETTINGS[2::2]
    with hosts.nodes(1, pair.target) as running:
        _, expected = speculation.ask_everything(running, settings)
    with hosts.nodes(1, pair.target, *pair.flags(steps=None), "--pp-size", 2) as running:
        speculation.assert_same(speculation.ask_everything(running, settings)[1], expected)


@every_case
def test_ranks_on_a_gpu_match_transformers_after_accepted_drafts(name, shape, mesh, processes):
    oracle.require("cuda")
    pair = pairs.named(name)
    with hosts.nodes(1, pair.target, *pair.flags(**shape), *mesh.split(), on_gpu=True) as running:
        prompts, replies = speculation.ask_everything(running, SETTINGS[1:6])
    assert speculation.accepted(replies) > 0
    judge = hybrids.Oracle(pair.bare_target or pair.target, GPU[1])
    for tokens, reply in zip(prompts, replies, strict=True):
        judge.check_sampled(tokens, reply)
