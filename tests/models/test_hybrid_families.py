"""Families with recurrent layers give the logprobs of transformers, and reuse their prefixes."""

import functools
import math

import oracle
import pytest
import torch
import transformers
from oracle import RAGGED, ROUNDED, on, prompt
from support import checkpoints, server

CPU = ("cpu", "float32")
EXPERTS = 4
_COMMON = dict(
    vocab_size=checkpoints.VOCABULARY,
    hidden_size=128,
    intermediate_size=160,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    max_position_embeddings=checkpoints.CONTEXT,
    bos_token_id=checkpoints.BOS,
    eos_token_id=checkpoints.EOS,
    pad_token_id=None,
)
# Every token takes every expert, so that rounding changes no choice.
_EXPERTS = dict(moe_intermediate_size=64, num_experts_per_tok=EXPERTS)
_QWEN = dict(
    num_hidden_layers=3,
    full_attention_interval=2,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=48,
)
_QWEN_MOE = _QWEN | _EXPERTS | dict(num_experts=EXPERTS, shared_expert_intermediate_size=64)
_LINEAR = dict(num_heads=2, head_dim=32, short_conv_kernel_size=4, gate_lower_bound=-5.0)

FAMILIES = dict(
    qwen3_next=_QWEN_MOE,
    qwen3_5=_QWEN,
    qwen3_5_moe=_QWEN_MOE,
    nemotron_h=_EXPERTS
    | dict(
        hybrid_override_pattern="ME*M-",
        n_routed_experts=EXPERTS,
        moe_shared_expert_intermediate_size=128,
        mamba_num_heads=6,
        mamba_head_dim=16,
        ssm_state_size=32,
        n_groups=2,
        chunk_size=16,
    ),
    glm5_next=_EXPERTS
    | dict(
        num_hidden_layers=3,
        num_key_value_heads=4,
        n_routed_experts=EXPERTS,
        layer_types=["linear_attention", "deepseek_sparse_attention", "linear_attention"],
        mlp_layer_types=["dense", "sparse", "dense"],
        linear_attn_config=_LINEAR,
        q_lora_rank=64,
        kv_lora_rank=512,
        qk_nope_head_dim=64,
        v_head_dim=64,
        index_n_heads=32,
        index_head_dim=128,
        index_topk=256,
        index_kpool=4,
        swiglu_limit=1.0,
    ),
)
# These are published with a vision tower, which the server leaves unread.
_VISION = dict(depth=1, hidden_size=16, num_heads=1, intermediate_size=16, out_hidden_size=128)
TOWERS = dict(
    qwen3_5=_VISION,
    qwen3_5_moe=_VISION,
    glm5_next=_VISION | dict(projection_intermediate_size=16),
)


def _loader(config):
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


class Oracle(oracle.Oracle):
    def _load(self, dtype):
        model, problems = _loader(
            transformers.AutoConfig.from_pretrained(self.folder)
        ).from_pretrained(
            self.folder,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
        assert not any(problems.values()), problems
        return model


def _draw(name, initial, generator):
    noise = torch.randn(initial.shape, generator=generator)
    if name.endswith("dt_bias"):
        return noise - 4  # slow decay, so that a lost state shows
    if name.endswith(("A_log", "bias")):
        return noise / 4
    if noise.ndim == 1:
        return initial + noise / 4
    return noise if "embed" in name else noise / math.sqrt(noise[0].numel())


def make(family, folder, **changes):
    """transformers saves the model, which gives its tensors their published names."""
    checkpoints.make("llama", folder)
    text = _COMMON | FAMILIES.get(family.removesuffix("_text")) | changes
    written = dict(model_type=family) | text
    if family in TOWERS:
        text_config = dict(model_type=f"{family}_text") | text
        written = dict(model_type=family, text_config=text_config, vision_config=TOWERS[family])
    checkpoints.write_config(folder, written)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = _loader(config).from_config(config)
    model.save_pretrained(folder)
    checkpoints.write_config(folder, dict(architectures=[type(model).__name__]) | written)
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: _draw(name, initial, generator).bfloat16()
        for name, initial in sorted(checkpoints.read_tensors(folder).items())
    }
    checkpoints.write_tensors(folder, tensors)
    return folder


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: make(family, tmp_path_factory.mktemp(family)))


@on([("ref", "float32"), CPU, *ROUNDED])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_chunked_ragged_batch_matches(folder_of, family, target):
    with oracle.launch(folder_of(family), target, "--chunked-prefill-size", 50) as running:
        Oracle(folder_of(family), target[1]).check(running, [prompt(size) for size in RAGGED])


@on([CPU, ("cuda", "bfloat16")])
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "glm5_next"])
def test_the_next_turn_and_a_known_branch_resume_from_snapshots(folder_of, family, target):
    judge = Oracle(folder_of(family), target[1])

    def send(tokens, start):
        [reply] = judge.check(running, [tokens], start=start)
        return tokens + reply["output_ids"], reply["meta_info"]["cached_tokens"]

    with oracle.launch(judge.folder, target) as running:
        history, _ = send(prompt(100), 0)
        for seed in ("first", "again"):  # the second shows that a hit left the snapshot intact
            longer, cached = send(history + prompt(30, seed), 100)
            assert cached == 96
        assert send(longer + prompt(20), 140)[1] == 128

        # No state was kept inside the first prompt, until a request left it there.
        assert send(history[:70] + prompt(30, "left"), 70)[1] == 0
        assert send(history[:70] + prompt(30, "right"), 70)[1] == 64


@on([CPU, ("cuda", "bfloat16")])
def test_a_cache_too_small_for_the_batch_only_delays(folder_of, target):
    judge = Oracle(folder_of("qwen3_5"), target[1])
    with oracle.launch(judge.folder, target, "--max-total-tokens", 128) as running:
        judge.check(running, [prompt(20, seed) for seed in range(5)], new_tokens=40)


def test_a_large_state_lowers_the_number_of_running_requests(tmp_path):
    checkpoints.make("llama", tmp_path)
    huge = dict(mamba_num_heads=256, mamba_head_dim=256, ssm_state_size=1024, hidden_size=8)
    config = _COMMON | FAMILIES["nemotron_h"] | huge | dict(hybrid_override_pattern="M*")
    checkpoints.write_config(tmp_path, dict(model_type="nemotron_h") | config)
    flags = ["--load-format", "dummy", "--device", "cpu", "--chunked-prefill-size", 256]
    with server.launch(tmp_path, *flags, "--max-running-requests", 200) as running:
        assert 0 < running.get("/server_info").json()["max_running_requests"] < 200
        reply = running.generate(input_ids=[3, 4], sampling_params=dict(max_new_tokens=1))
        assert len(reply["output_ids"]) == 1


OPTIONS = {
    "qwen-biases-and-short-filter": (
        "qwen3_next",
        dict(attention_bias=True, linear_conv_kernel_dim=2, mlp_only_layers=[0]),
    ),
    "qwen-text-only": (
        "qwen3_5_text",
        dict(layer_types=["full_attention", "linear_attention", "linear_attention"]),
    ),
    "no-attention": ("qwen3_5_moe_text", dict(num_hidden_layers=1, num_experts_per_tok=2)),
    "mamba-biases": ("nemotron_h", dict(use_bias=True, use_conv_bias=False)),
    "mamba-time-limits": ("nemotron_h", dict(time_step_limit=[0.01, 0.03])),
    "mamba-infinite-limit": ("nemotron_h", dict(time_step_limit=[0.02, math.inf])),
    "glm-no-floor": (
        "glm5_next",
        dict(linear_attn_config=_LINEAR | dict(gate_lower_bound=None, safe_gate=False)),
    ),
    "glm-two-streams": ("glm5_next", dict(hc_mult=2, hc_sinkhorn_iters=2, hc_eps=0.01)),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_is_applied(tmp_path, option):
    family, changes = OPTIONS[option]
    with oracle.launch(make(family, tmp_path, **changes), CPU) as running:
        Oracle(tmp_path).check(running, [prompt(70)])


@on([CPU, ("cuda", "bfloat16")])
@pytest.mark.parametrize(("latent", "bias"), [(48, False), (48, True), (None, True)])
def test_nemotrons_latent_experts_and_biases_match(tmp_path, latent, bias, target):
    make("nemotron_h", tmp_path, moe_latent_size=latent, mlp_bias=bias)
    with oracle.launch(tmp_path, target) as running:
        Oracle(tmp_path, target[1]).check(running, [prompt(40)])


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_next", "linear_num_value_heads", 5),
        ("qwen3_next", "linear_conv_kernel_dim", 5),
        ("qwen3_next", "layer_types", ["sliding_attention"] * 3),
        ("nemotron_h", "hybrid_override_pattern", "MX"),
        ("nemotron_h", "time_step_limit", [1, 0]),
        ("nemotron_h", "mamba_hidden_act", "relu"),
        ("nemotron_h", "moe_latent_size", 0),
        ("glm5_next", "hc_mult", 5),
        ("glm5_next", "mlp_layer_types", ["dense"]),
    ],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, family, key, value):
    config = dict(model_type=family) | _COMMON | FAMILIES[family] | {key: value}
    checkpoints.write_config(tmp_path, config)
    assert key in server.refusal(tmp_path, "--load-format", "dummy")
