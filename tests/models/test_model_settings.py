"""A setting that changes the arithmetic is applied as in transformers, or refused by name."""

import oracle
import pytest
from support import checkpoints, server
from support.checkpoints import CONTEXT

CPU = ("cpu", "float32")
YARN = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=64)
LONGROPE = dict(
    rope_type="longrope",
    short_factor=[1 + pair / 8 for pair in range(24)],
    long_factor=[3.0 + pair for pair in range(24)],
)

SCALINGS = {
    "linear": dict(type="linear", factor=3.0),
    "dynamic": dict(rope_type="dynamic", factor=2.0),
    "llama3": dict(
        rope_type="llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "yarn": YARN,
    "yarn-betas": YARN | dict(beta_fast=6.0, beta_slow=0.5, truncate=False),
    "yarn-mscale": YARN | dict(mscale=1.5, mscale_all_dim=0.5),
    "yarn-lone-mscale": YARN | dict(mscale=2.0),
    "yarn-attention-factor": YARN | dict(attention_factor=0.8),
    "yarn-no-factor": YARN | dict(factor=None),
    "yarn-no-original": dict(rope_type="yarn", factor=4.0),
}


@oracle.on([CPU, ("cuda", "bfloat16")])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_rope_scaling_matches(tmp_path, scaling, target):
    checkpoints.make("llama", tmp_path, rope_scaling=SCALINGS[scaling])
    oracle.check_folder(tmp_path, target)


@pytest.mark.parametrize("name", ["longrope", "su"])
def test_longrope_matches_within_its_original_context(tmp_path, name):
    scaling = LONGROPE | dict(rope_type=name)
    checkpoints.make("phi3", tmp_path, rope_scaling=scaling, original_max_position_embeddings=256)
    oracle.check_folder(tmp_path, CPU)


@oracle.on([CPU, ("cuda", "bfloat16")])
def test_a_longer_context_takes_the_long_factors_of_longrope(tmp_path, target):
    checkpoints.make("phi3", tmp_path, rope_scaling=LONGROPE, original_max_position_embeddings=64)
    oracle.check_folder(tmp_path, target, "--context-length", CONTEXT)
    assert "--context-length" in server.refusal(tmp_path, "--context-length", CONTEXT + 1)


NEW_LAYOUTS = {
    "llama": dict(rope_parameters=YARN | dict(rope_theta=777.0)),
    "phi3": dict(rope_parameters=dict(rope_type="default", partial_rotary_factor=0.5)),
    "gemma3_text": dict(
        rope_scaling=None,
        layer_types=["full_attention", "sliding_attention"],
        rope_parameters=dict(
            full_attention=YARN | dict(rope_theta=777.0),
            sliding_attention=dict(rope_type="linear", factor=2.0, rope_theta=5000.0),
        ),
    ),
}


@pytest.mark.parametrize("family", NEW_LAYOUTS)
def test_rope_parameters_come_before_the_old_keys(tmp_path, family):
    oracle.check_folder(checkpoints.make(family, tmp_path, **NEW_LAYOUTS[family]), CPU)


def config_only(folder, family, **changes):
    """The flags that serve a config, which transformers need not accept, with random weights."""
    checkpoints.write_config(folder, checkpoints.read_config(checkpoints.shared(family)) | changes)
    return [folder, "--device", "ref", "--load-format", "dummy", "--skip-tokenizer-init"]


@pytest.mark.parametrize(
    ("family", "changes", "context"),
    [
        ("llama", dict(rope_scaling=SCALINGS["linear"]), 3 * CONTEXT),
        ("llama", dict(rope_scaling=SCALINGS["llama3"]), CONTEXT),
        ("llama", dict(rope_scaling=YARN), CONTEXT),
        ("qwen3", dict(rope_scaling=YARN | dict(original_max_position_embeddings=1024)), 8192),
        ("gemma3_text", {}, CONTEXT),
        ("phi3", dict(rope_scaling=LONGROPE, original_max_position_embeddings=256), 256),
    ],
)
def test_the_context_follows_the_scaling(tmp_path, family, changes, context):
    with server.launch(*config_only(tmp_path, family, **changes)) as running:
        assert running.get("/v1/models").json()["data"][0]["max_model_len"] == context


REFUSED = [
    ("llama", dict(model_type="unheard_of"), "Qwen3ForCausalLM"),
    ("qwen2", dict(architectures=["Qwen2ForTokenClassification"]), "TokenClassification"),
    ("llama", dict(quantization_config=dict(quant_method="unheard_of")), "quantization_config"),
    ("llama", dict(hidden_act="relu2"), "relu2"),
    ("llama", dict(mlp_bias=True), "mlp_bias"),
    ("llama", dict(is_causal=False), "is_causal"),
    ("llama", dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
    ("llama", dict(num_key_value_heads=3), "num_key_value_heads"),
    ("llama", dict(num_hidden_layers=2**30), "num_hidden_layers"),
    ("llama", dict(hidden_size=None), "hidden_size"),
    ("llama", dict(hidden_size=2), "head_dim"),
    ("llama", dict(head_dim=63), "head_dim"),
    ("llama", dict(rms_norm_eps=-1), "rms_norm_eps"),
    ("llama", dict(rope_theta=0), "rope_theta"),
    ("llama", dict(rope_scaling=dict(rope_type="unheard_of")), "unheard_of"),
    ("llama", dict(rope_scaling=dict(rope_type="linear")), "factor"),
    ("llama", dict(rope_scaling=dict(rope_type="linear", factor=0)), "factor"),
    ("qwen3", dict(layer_types=["full_attention"]), "layer_types"),
    ("qwen3", dict(layer_types=["full_attention", "linear_attention"]), "linear_attention"),
    ("phi3", dict(rope_scaling=LONGROPE | dict(short_factor=[1.0])), "short_factor"),
    ("gemma2", dict(final_logit_softcapping=-1), "final_logit_softcapping"),
    ("gemma3_text", dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
    ("smollm3", dict(no_rope_layers=[1]), "no_rope_layers"),
]


@pytest.mark.parametrize(("family", "changes", "culprit"), REFUSED, ids=[r[2] for r in REFUSED])
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, family, changes, culprit):
    assert culprit in server.refusal(*config_only(tmp_path, family, **changes))


def test_a_context_that_would_change_cached_rotations_is_refused(tmp_path):
    flags = config_only(tmp_path, "llama", rope_scaling=SCALINGS["dynamic"])
    assert "--context-length" in server.refusal(*flags, "--context-length", CONTEXT + 1)


def test_too_little_memory_names_the_flags_to_change(tmp_path):
    flags = ["--mem-fraction-static", 0.001, "--chunked-prefill-size", 2**20]
    message = server.refusal(*config_only(tmp_path, "llama"), *flags)
    assert "not enough memory" in message and "--mem-fraction-static" in message
