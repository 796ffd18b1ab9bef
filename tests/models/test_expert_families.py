"""Families with experts give the logprobs of transformers, however their experts are stored."""

import oracle
import pytest
import torch
from oracle import EXACT, RAGGED, ROUNDED, on, prompt
from support import checkpoints, server

CPU = ("cpu", "float32")
EXPERTS = 8
_ROUTED = dict(moe_intermediate_size=72, num_experts_per_tok=3)

FAMILIES = dict(
    mixtral=dict(num_local_experts=EXPERTS, intermediate_size=72),
    # The shared expert is two routed ones and part of a third.
    qwen2_moe=_ROUTED | dict(num_experts=EXPERTS, shared_expert_intermediate_size=168),
    qwen3_moe=_ROUTED | dict(num_experts=EXPERTS, norm_topk_prob=True),
    glm4_moe=_ROUTED | dict(n_routed_experts=EXPERTS, routed_scaling_factor=2.5, use_qk_norm=True),
    gpt_oss=dict(num_local_experts=EXPERTS, intermediate_size=72, sliding_window=40),
)


def _as_published(family, name, tensor):
    """transformers stacks the experts, but all except gpt-oss's are published one by one."""
    module, _, leaf = name.rpartition(".")
    if family == "gpt_oss" or not module.endswith("experts"):
        return {name: tensor}
    gate, up, down = (
        ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    )
    parts = [down] if leaf == "down_proj" else [gate, up]
    return {
        f"{module}.{expert}.{part}.weight": weight.clone()
        for expert, stacked in enumerate(tensor)
        for part, weight in zip(parts, stacked.chunk(len(parts)), strict=True)
    }


def make(family, folder, stacked=False, **changes):
    checkpoints.make(family, folder, **FAMILIES[family] | changes)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, tensor in checkpoints.read_tensors(folder).items():
        if name.endswith("sinks"):
            tensor += 3
        if family == "gpt_oss" and name.endswith("_proj"):  # large enough inside to be clamped
            tensor *= 4 if "gate_up" in name else 1 / 16
        if family == "glm4_moe" and name.endswith("mlp.gate.weight"):
            bias = torch.randn(EXPERTS, generator=generator) / 8
            tensors[name.replace("weight", "e_score_correction_bias")] = bias
        if stacked:
            tensors[name] = tensor
        else:
            module = ".block_sparse_moe." if family == "mixtral" else ".mlp."
            tensors |= _as_published(family, name.replace(".mlp.", module), tensor)
    checkpoints.write_tensors(folder, tensors)
    return folder


def check_batch(folder, target, *flags):
    with oracle.launch(folder, target, *flags) as running:
        oracle.Oracle(folder, target[1]).check(running, [prompt(size) for size in RAGGED])


@on(EXACT)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_chunked_ragged_batch_matches(tmp_path, family, target):
    check_batch(make(family, tmp_path), target, "--chunked-prefill-size", 64)


# Rounding sends a few tokens to other experts, here as in transformers, so only an average over
# many can be judged. When every token takes every expert, short rows and decoding can be too.
@on(ROUNDED)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_prompt_matches_when_rounded(tmp_path, family, target):
    with oracle.launch(make(family, tmp_path), target) as running:
        oracle.Oracle(tmp_path, target[1]).check(running, [prompt(400)], new_tokens=0)


@on(ROUNDED)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_ragged_batch_on_all_experts_matches_when_rounded(tmp_path, family, target):
    check_batch(make(family, tmp_path, num_experts_per_tok=EXPERTS), target)


WINDOW = dict(use_sliding_window=True, sliding_window=checkpoints.WINDOW)
OPTIONS = {
    "mixtral-stacked": ("mixtral", dict(stacked=True, sliding_window=checkpoints.WINDOW)),
    "qwen2-every-other": ("qwen2_moe", WINDOW | dict(decoder_sparse_step=2, qkv_bias=False)),
    "qwen3-stacked": ("qwen3_moe", WINDOW | dict(stacked=True, mlp_only_layers=[1])),
    "glm4-groups": ("glm4_moe", dict(n_group=4, topk_group=2, attention_bias=True)),
    "glm4-unnormalized": ("glm4_moe", dict(norm_topk_prob=False, n_shared_experts=2)),
    "gpt-oss-swiglu": ("gpt_oss", dict(swiglu_alpha=0.5, swiglu_limit=3.0)),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_is_applied(tmp_path, option):
    family, changes = OPTIONS[option]
    oracle.check_folder(make(family, tmp_path, **changes), CPU)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_experts_per_tok", EXPERTS + 1),
        ("n_routed_experts", 5000),
        ("n_group", 3),
        ("topk_group", 2),
        ("n_shared_experts", 40),
        ("scoring_func", "tanh"),
        ("hidden_act", "gelu_pytorch_tanh"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, key, value):
    config = checkpoints.read_config(make("glm4_moe", tmp_path))
    checkpoints.write_config(tmp_path, config | {key: value})
    assert key in server.refusal(tmp_path)
