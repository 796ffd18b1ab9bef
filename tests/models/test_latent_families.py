"""Families with latent attention give the logprobs of transformers, dense or sparse."""

import oracle
import pytest
import torch
import transformers
from oracle import EXACT, RAGGED, ROUNDED, on, prompt
from support import checkpoints, server

CPU = ("cpu", "float32")
EXPERTS = 4
TOP_TOKENS = 48

# Every token takes every expert, so that rounding cannot send it to others.
_SHARED = dict(
    num_key_value_heads=4,
    q_lora_rank=64,
    first_k_dense_replace=1,
    moe_intermediate_size=64,
    n_routed_experts=EXPERTS,
    num_experts_per_tok=EXPERTS,
    n_group=1,
    topk_group=1,
)
_YARN = dict(type="yarn", factor=16.0, original_max_position_embeddings=128)
_INDEXER = dict(index_topk=TOP_TOKENS, index_n_heads=32)

FAMILIES = dict(
    deepseek_v2=dict(q_lora_rank=None, rope_scaling=_YARN | dict(mscale=1.0, mscale_all_dim=0.707)),
    deepseek_v3=dict(rope_scaling=_YARN | dict(mscale=1.0, mscale_all_dim=1.0)),
    glm4_moe_lite=dict(num_attention_heads=20, num_key_value_heads=20),
    deepseek_v32=_INDEXER,
    glm_moe_dsa=_INDEXER | dict(num_hidden_layers=3, indexer_types=["full", "shared", "full"]),
)
DENSE = [family for family, keys in FAMILIES.items() if "index_topk" not in keys]
SPARSE = [family for family in FAMILIES if family not in DENSE]


def make(family, folder, **changes):
    checkpoints.make(family, folder, **_SHARED | FAMILIES[family] | changes)
    tensors = checkpoints.read_tensors(folder)
    for name in list(tensors):
        if family != "deepseek_v2" and name.endswith("mlp.gate.weight"):
            tensors[name.replace("weight", "e_score_correction_bias")] = torch.zeros(EXPERTS)
    checkpoints.write_tensors(folder, tensors)
    return folder


@on(EXACT[1:] + ROUNDED)
@pytest.mark.parametrize("family", DENSE)
def test_a_chunked_ragged_batch_matches(tmp_path, family, target):
    oracle.check_folder(
        make(family, tmp_path), target, "--chunked-prefill-size", 64, lengths=RAGGED
    )


@on(EXACT)
@pytest.mark.parametrize(("family", "page_size"), [("deepseek_v32", 1), ("glm_moe_dsa", 16)])
def test_sparse_attention_matches_in_chunks_and_after_a_prefix_hit(
    tmp_path, family, page_size, target
):
    judge = oracle.Oracle(make(family, tmp_path))
    flags = ["--page-size", page_size, "--chunked-prefill-size", 56]
    with oracle.launch(tmp_path, target, *flags) as running:
        stem = prompt(96, "stem")
        judge.check(running, [stem, prompt(1), prompt(TOP_TOKENS - 5)])
        [reply] = judge.check(running, [stem + prompt(20)], start=100)
        assert reply["meta_info"]["cached_tokens"] >= len(stem)


# Rounding changes a few choices, here as in transformers, so only an average over many is judged.
@on(ROUNDED)
@pytest.mark.parametrize("family", SPARSE)
def test_sparse_attention_matches_when_rounded(tmp_path, family, target):
    with oracle.launch(make(family, tmp_path), target) as running:
        oracle.Oracle(tmp_path, target[1]).check(running, [prompt(200)], new_tokens=64)


OPTIONS = {
    "biases": ("deepseek_v32", dict(attention_bias=True)),
    "rotation-by-halves": ("deepseek_v3", dict(rope_interleave=False, q_lora_rank=None)),
    "odd-sizes": (
        "glm_moe_dsa",
        dict(
            kv_lora_rank=40,
            qk_rope_head_dim=12,
            qk_nope_head_dim=20,
            v_head_dim=18,
            index_head_dim=36,
            index_n_heads=35,
        ),
    ),
    "indexer-pattern": ("glm_moe_dsa", dict(indexer_types=None, index_topk_pattern="FFS")),
    "indexer-period": ("glm_moe_dsa", dict(indexer_types=None, index_topk_freq=2)),
    "budget-beyond-context": ("deepseek_v32", dict(index_topk=checkpoints.CONTEXT)),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_is_applied(tmp_path, option):
    family, changes = OPTIONS[option]
    oracle.check_folder(make(family, tmp_path, **changes), CPU, lengths=(80,))


def test_kimi_k2_runs_as_deepseek_v3_and_prediction_layers_are_ignored(tmp_path):
    judge = oracle.Oracle(make("deepseek_v3", tmp_path / "v3"))
    folder = make("deepseek_v3", tmp_path / "kimi")
    config = checkpoints.read_config(folder) | dict(model_type="kimi_k2")
    checkpoints.write_config(folder, config | dict(num_nextn_predict_layers=1))
    extra = {"model.layers.2.eh_proj.weight": torch.ones(4, 8)}
    checkpoints.write_tensors(folder, checkpoints.read_tensors(folder) | extra)
    with oracle.launch(folder, CPU) as running:
        judge.check(running, [prompt(40)])


@torch.no_grad()
def _scores(model, tokens):
    logprobs = model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]]


@on([CPU, ("cuda", "bfloat16")])
def test_an_fp8_cache_costs_what_such_rounding_costs_transformers(tmp_path, target):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        make("deepseek_v32", tmp_path), dtype="float32", attn_implementation="eager"
    )
    tokens = prompt(200)
    truth = _scores(model, tokens)
    for name, module in model.named_modules():
        if name.endswith(("kv_a_layernorm", "indexer.k_norm")):
            module.register_forward_hook(lambda _, __, row: row.to(torch.float8_e4m3fn).float())
    theirs = (_scores(model, tokens) - truth).abs().mean()

    with oracle.launch(tmp_path, target, "--kv-cache-dtype", "fp8_e4m3") as running:
        reply = running.generate(
            input_ids=tokens,
            sampling_params=dict(max_new_tokens=0),
            return_logprob=True,
            logprob_start_len=0,
        )
    scores = torch.tensor([entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]])
    assert theirs / 2 < (scores - truth).abs().mean() < 2 * theirs


def test_bad_settings_are_refused_by_name(tmp_path):
    config = checkpoints.read_config(make("glm_moe_dsa", tmp_path))
    for key, value in [
        ("num_key_value_heads", 2),
        ("q_lora_rank", None),
        ("kv_lora_rank", 1 << 20),
        ("index_head_dim", 32),
        ("index_kpool", 3),
        ("indexer_types", ["full"]),
        ("indexer_types", ["shared", "full", "full"]),
        ("indexer_types", ["full", "half", "full"]),
        ("moe_layer_freq", 2),
    ]:
        checkpoints.write_config(tmp_path, config | {key: value})
        assert key in server.refusal(tmp_path)
