"""A checkpoint in any scheme gives the logprobs of its own dequantized weights.

The reference back end must match them exactly. The others may round activations, so they get a mean
error by the type that the scheme gives those. Needs only torch and transformers.
"""

import functools
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import oracle
import pytest
import quantizers as q
import test_expert_families
import test_latent_families
import torch
from oracle import ROUNDED, on, prompt
from support import checkpoints, server

REFERENCE = ("ref", "float32")
A16, INT8, FP8, FP4 = 0.05, 0.15, 0.25, 0.7
PROJECTION = re.compile(r"(.*_proj(_with_mqa)?)\.weight")
_FOLDERS = tempfile.TemporaryDirectory(prefix="sapwood-quantized-")


def _latent(folder, **changes):
    sizes = dict(q_lora_rank=128, moe_intermediate_size=128, intermediate_size=384)
    test_latent_families.make("deepseek_v3", folder, **sizes | changes)
    apart = {}
    for name, tensor in checkpoints.read_tensors(folder).items():
        apart |= test_expert_families._as_published("deepseek_v3", name, tensor)
    checkpoints.write_tensors(folder, apart)


# Every token takes every expert, so that rounding cannot send it to others.
_EXPERTS = dict(intermediate_size=384, num_experts_per_tok=4)
_QWEN = _EXPERTS | dict(num_experts=4, moe_intermediate_size=128)
MODELS = dict(
    dense=lambda folder: checkpoints.make("qwen2", folder, intermediate_size=384),
    gelu=lambda folder: checkpoints.make(
        "qwen2", folder, intermediate_size=384, hidden_act="gelu_pytorch_tanh"
    ),
    fused=lambda folder: checkpoints.make("phi3", folder, intermediate_size=384),
    experts=lambda folder: test_expert_families.make(
        "qwen2_moe", folder, shared_expert_intermediate_size=256, **_QWEN
    ),
    ragged_experts=lambda folder: test_expert_families.make(
        "qwen2_moe", folder, shared_expert_intermediate_size=192, **_QWEN
    ),
    latent=_latent,
    odd_latent=functools.partial(_latent, qk_nope_head_dim=192),
    gpt_oss=lambda folder: test_expert_families.make(
        "gpt_oss", folder, num_local_experts=4, **_EXPERTS | dict(intermediate_size=160)
    ),
)


@functools.cache
def plain_model(kind):
    folder = Path(_FOLDERS.name, kind)
    MODELS[kind](folder)
    return folder


def where(pattern, quantizer, otherwise=None):
    """Picks a quantizer by the module's name. None leaves it plain."""
    return {pattern: quantizer, "": otherwise}


def write_pair(kind, rules, settings, folder):
    """Returns a quantized checkpoint, and a plain one with the values that it stands for."""
    packed = shutil.copytree(plain_model(kind), folder / "packed", dirs_exist_ok=True)
    plain = shutil.copytree(plain_model(kind), folder / "plain", dirs_exist_ok=True)
    stored, values = checkpoints.read_tensors(plain), checkpoints.read_tensors(plain)
    rules = rules if isinstance(rules, dict) else {"": rules}
    for name in list(values):
        quantizer = next(rule for pattern, rule in rules.items() if re.search(pattern, name))
        if quantizer and PROJECTION.fullmatch(name):
            parts, values[name] = quantizer(stored.pop(name).float())
            stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        elif quantizer and name.endswith("_proj"):  # gpt-oss
            parts, restored = quantizer(stored.pop(name).float().mT)
            stored[f"{name}_blocks"] = parts["weight"].unflatten(-1, (-1, 16))
            stored[f"{name}_scales"], values[name] = parts["weight_scale"], restored.mT
    for target, tensors in (packed, stored), (plain, values):
        checkpoints.write_tensors(target, {key: t.contiguous() for key, t in tensors.items()})
    config = checkpoints.read_config(packed) | dict(quantization_config=settings)
    checkpoints.write_config(packed, config)
    return packed, plain


def mean_errors(running, plain):
    """Of a prompt's logprobs and of those in decoding, against transformers in float32."""
    tokens = prompt(48)
    sampling = dict(temperature=0, max_new_tokens=16, ignore_eos=True)
    reply = running.generate(
        input_ids=tokens,
        sampling_params=sampling,
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=8,
    )
    info, judge = reply["meta_info"], _oracle(plain)
    truth = judge._logprobs(judge._exact, tokens + reply["output_ids"][:-1])
    tops = torch.tensor(
        [
            [top[:2] for top in row]
            for row in info["input_top_logprobs"][1:] + info["output_top_logprobs"]
        ]
    )
    errors = (tops[..., 0] - truth.gather(1, tops[..., 1].long())).abs()
    return errors[: len(tokens) - 1].mean().item(), errors[len(tokens) - 1 :].mean().item()


@functools.lru_cache(maxsize=1)
def _oracle(plain):
    return oracle.Oracle(plain)


def assert_matches(model, plain, target, allowed, *flags):
    with oracle.launch(model, target, *flags) as running:
        errors = mean_errors(running, plain)
        assert max(errors) <= (1e-4 if target == REFERENCE else allowed)
        return running.log()


def method(name, **settings):
    return dict(quant_method=name, **settings)


def container(weights, **group):
    groups = dict(group_0=dict(targets=["Linear"], weights=weights, **group))
    return method("compressed-tensors", config_groups=groups, ignore=["lm_head"])


def quark(weight, **inputs):
    layer = dict(weight=weight, input_tensors=weight | inputs)
    return method("quark", global_quant_config=layer, exclude=["lm_head"])


BLOCKS = dict(weight_block_size=[128, 128])
FP8_TENSOR = q.byte_codes(q.E4M3, static=True)
FP8_ROWS = q.byte_codes(q.E4M3, 1)
FP8_BLOCKS = q.byte_codes(q.E4M3, 128, 128, "weight_scale_inv")
INT8_ROWS = q.byte_codes(torch.int8, 1)
INT8_BLOCKS = q.byte_codes(torch.int8, 128, 128, "weight_scale_inv")
AWQ = method("awq", bits=4, group_size=64, version="gemm", zero_point=True)
GPTQ = method("gptq", bits=4, group_size=64, sym=False)
NVFP4 = method("modelopt", quant_algo="NVFP4", group_size=16)
GROUPS = dict(num_bits=4, strategy="group", group_size=32)
MX = dict(dtype="fp4", qscheme="per_group", group_size=32, scale_format="e8m0")

# The model, its quantizers, its quantization_config, and the mean error allowed.
CASES = {
    "fp8-static": ("dense", FP8_TENSOR, method("fp8", activation_scheme="static"), FP8),
    "fp8-blocks-fused": ("fused", FP8_BLOCKS, method("fp8", **BLOCKS), FP8),
    "fp8-blocks-latent": ("latent", FP8_BLOCKS, method("fp8", **BLOCKS), FP8),
    "fp8-blocks-across-heads": ("odd_latent", FP8_BLOCKS, method("fp8", **BLOCKS), FP8),
    "fp8-rows-latent": ("latent", FP8_ROWS, method("w8a8_fp8"), FP8),
    "fbgemm": ("dense", FP8_ROWS, method("fbgemm_fp8", activation_scale_ub=1200.0), FP8),
    "modelopt-fp8": ("experts", FP8_TENSOR, method("modelopt", quant_algo="FP8"), FP8),
    "modelopt-blocks": (
        "dense",
        q.modelopt_blocks,
        method("modelopt", quant_algo="fp8_pb_wo"),
        FP8,
    ),
    "w8a8-int8": ("dense", where("k_proj", None, INT8_ROWS), method("w8a8_int8"), INT8),
    "blockwise-int8": ("experts", INT8_BLOCKS, method("blockwise_int8", **BLOCKS), INT8),
    "experts-int8": ("experts", where(r"experts\.", INT8_ROWS), method("experts_int8"), A16),
    "awq": ("ragged_experts", q.awq, AWQ, A16),
    "awq-latent": ("latent", q.awq, AWQ, A16),
    "gptq-symmetric": ("experts", q.gptq(4, symmetric=True), GPTQ | dict(sym=True), A16),
    "gptq-ordered": ("dense", q.gptq(4, shuffle=q.order_by_width), GPTQ, A16),
    "gptq-ordered-keys": (
        "latent",
        where("kv_b_proj", q.gptq(4, shuffle=q.order_by_width)),
        GPTQ,
        A16,
    ),
    "gptq-own-orders": ("experts", q.gptq(4, shuffle=q.order_by_values), GPTQ, A16),
    "gptq-experts-ordered": ("experts", q.gptq(4, shuffle=q.order_by_width), GPTQ, A16),
    "gptq-experts-mixed-bits": (
        "experts",
        {r"experts\.1\.": q.gptq(8), r"experts\.2\.gate": None, "": q.gptq(4)},
        GPTQ,
        A16,
    ),
    "gptq-gate-apart": ("gelu", where("gate_proj", q.gptq(8), q.gptq(4)), GPTQ, A16),
    "gptq-v2-mixed-bits": (
        "dense",
        {"mlp": q.gptq(8, None, version=2), "q_": q.gptq(3, version=2), "": q.gptq(2, version=2)},
        GPTQ | dict(checkpoint_format="gptq_v2"),
        A16,
    ),
    "w4afp8": ("latent", where(r"\.experts\.", q.w4afp8, FP8_BLOCKS), method("w4afp8"), FP8),
    "qoq-rows": ("dense", q.qoq_by_row, method("qoq", wbits=4, group_size=-1), INT8),
    "qoq-groups": ("dense", q.qoq_by_group, method("qoq", wbits=4, group_size=128), INT8),
    "nvfp4": ("experts", where("shared", None, q.nvfp4), NVFP4, FP4),
    "mxfp4": ("gpt_oss", where("experts", q.mxfp4), method("mxfp4"), FP8),
    "quark-mxfp4": ("dense", q.mxfp4, quark(MX, is_dynamic=True), FP4),
    "quark-fp8": (
        "dense",
        FP8_TENSOR,
        quark(dict(dtype="fp8_e4m3", qscheme="per_tensor"), is_dynamic=False),
        FP8,
    ),
    "packed-ordered": (
        "dense",
        q.packed_integers(4, shuffle=q.order_by_width),
        container(GROUPS),
        A16,
    ),
    "packed-8-zeros": (
        "fused",
        q.packed_integers(8, symmetric=False),
        container(GROUPS | dict(num_bits=8, symmetric=False)),
        A16,
    ),
    "nf4": ("dense", q.nf4, method("bitsandbytes", bnb_4bit_quant_type="nf4"), A16),
}


@functools.cache
def case_pair(case):
    return write_pair(*CASES[case][:3], Path(_FOLDERS.name, "cases", case))


@on([REFERENCE, *ROUNDED])
@pytest.mark.parametrize("case", CASES)
def test_a_scheme_matches_its_dequantized_weights(case, target):
    log = assert_matches(*case_pair(case), target, CASES[case][3])
    assert "are dequantized" not in log and "its like in bfloat16" not in log


@on([REFERENCE, *ROUNDED])
@pytest.mark.parametrize(
    ("flag", "kind", "rules", "allowed"),
    [
        ("fp8", "experts", FP8_ROWS, FP8),
        ("w8a8_int8", "fused", INT8_ROWS, INT8),
        ("mxfp4", "gpt_oss", functools.partial(q.mxfp4, clips=7), FP8),
    ],
)
def test_plain_weights_are_quantized_while_loading(tmp_path, flag, kind, rules, allowed, target):
    _, plain = write_pair(kind, rules, None, tmp_path)
    # These values are their own nearest codes, so rounding ties cannot go another way.
    assert_matches(plain, plain, target, allowed, "--quantization", flag)
    if target == REFERENCE:
        with oracle.launch(plain_model(kind), target, "--quantization", flag) as running:
            assert max(mean_errors(running, plain)) < min(mean_errors(running, plain_model(kind)))


@pytest.mark.parametrize(
    ("case", "flag"),
    [("awq", "awq_marlin"), ("gptq-symmetric", "moe_wna16"), ("nvfp4", "petit_nvfp4")],
)
def test_the_flag_may_use_another_name_of_the_scheme(case, flag):
    assert_matches(*case_pair(case), REFERENCE, 0, "--quantization", flag)


def test_the_flag_describes_a_checkpoint_with_no_config(tmp_path):
    packed, plain = write_pair("dense", INT8_ROWS, None, tmp_path)
    assert "is stored as I8" in server.refusal(packed)
    assert_matches(packed, plain, REFERENCE, 0, "--quantization", "w8a8_int8")


def weight_bytes(folder, *flags, **settings):
    overrides = json.dumps(dict(quantization_config=settings) if settings else {})
    command = [server.BINARY, "plan", folder, "--json", "--device", "ref", *flags]
    command += ["--json-model-override-args", overrides]
    return json.loads(subprocess.check_output(command))["weight_bytes"]


def test_a_plan_counts_what_the_skip_list_leaves_quantized():
    folder = plain_model("dense")
    plain, quantized = weight_bytes(folder), weight_bytes(folder, **method("w8a8_int8"))
    assert quantized == weight_bytes(folder, "--quantization", "w8a8_int8")
    projections = [
        t for name, t in checkpoints.read_tensors(folder).items() if PROJECTION.match(name)
    ]
    assert plain - quantized == pytest.approx(
        sum(t.numel() - 4 * len(t) for t in projections), 0.01
    )
    downs = ["down_proj", "model.layers.*.mlp.down_proj", r"re:.*\.down_", "*down*"]
    sizes = {weight_bytes(folder, **method("w8a8_int8", ignore=[entry])) for entry in downs}
    assert sizes == {quantized + 2 * 256 * (384 - 4)}
    assert weight_bytes(folder, **method("w8a8_int8", ignore=["proj", "re:down"])) == quantized


@on(ROUNDED)
@pytest.mark.parametrize("name", ["fp8_block", "awq", "mxfp4", "q4_k"])
def test_dummy_weights_come_in_any_format(name, target):
    folder, flags = plain_model("experts"), ["--load-format", "dummy", "--quantization", name]
    assert weight_bytes(folder, *flags) < 0.7 * weight_bytes(folder)
    with oracle.launch(folder, target, *flags) as running:
        reply = running.generate(input_ids=prompt(9), return_logprob=True, logprob_start_len=0)
        assert all(-30 < score[0] < 0 for score in reply["meta_info"]["input_token_logprobs"][1:])


@pytest.mark.parametrize(
    ("settings", "flag", "words"),
    [
        *[
            (method(name), "", f"{name} is not supported; use")
            for name in ("aqlm", "marlin", "qqq")
        ],
        *[(None, name, f"{name} is not supported; use") for name in ("deepspeedfp", "tpu_int8")],
        (None, "gptq_marlin_24", "no sparsity"),
        (None, "awq", "needs a checkpoint that is quantized so"),
        (None, "q4_k", "these are: awq"),
        (AWQ, "gptq", "which is in awq"),
        (AWQ | dict(version="gemv"), "", "gemv"),
        (GPTQ | dict(checkpoint_format="marlin"), "", "marlin"),
        (method("fp8", weight_block_size=[128]), "", "weight_block_size"),
        (method("fp8", ignore=["re:("]), "", "no regular expression"),
        (method("fp8", ignore=[r"re:(.*.*)*\s"]), "", "too many steps"),
        (method("bitsandbytes", load_in_8bit=True), "", "int8"),
        (method("modelopt", quant_algo="NVFP4"), "", "needs a group_size"),
        (
            NVFP4 | dict(quantization=dict(group_size=32)),
            "",
            "16 (group_size) and 32 (quantization.",
        ),
        (method("modelopt", quant_algo="INT4_AWQ"), "", "INT4_AWQ"),
        (
            container(GROUPS) | dict(sparsity_config=dict(format="sparse-24-bitmask")),
            "",
            "sparse-24",
        ),
        (quark(dict(dtype="fp6_e2m3")), "", "fp6_e2m3"),
        (quark(dict(dtype="int8", qscheme="per_channel", ch_axis=1)), "", "ch_axis 1"),
    ],
)
def test_what_cannot_be_followed_is_refused(settings, flag, words):
    flags = ["--json-model-override-args", json.dumps(dict(quantization_config=settings))]
    flags += ["--quantization", flag] if flag else []
    assert words in server.refusal(plain_model("dense"), *flags)


@pytest.mark.parametrize(
    ("case", "key", "damage"),
    [
        ("awq", "scales", lambda tensor: tensor[1:]),
        ("fp8-static", "weight_scale", None),
        ("fp8-blocks-latent", "weight_scale_inv", lambda tensor: torch.ones(3, 7)),
        ("gptq-ordered", "g_idx", lambda tensor: tensor + 1),
        ("gptq-ordered", "qzeros", lambda tensor: tensor.float()),
        ("nvfp4", "weight_scale", lambda tensor: tensor.view(torch.uint8)),
        ("nf4", "weight.absmax", lambda tensor: tensor[1:]),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, case, key, damage):
    folder = shutil.copytree(case_pair(case)[0], tmp_path / "model")
    tensors, name = checkpoints.read_tensors(folder), f"model.layers.1.self_attn.o_proj.{key}"
    tensor = tensors.pop(name)
    checkpoints.write_tensors(folder, tensors | ({name: damage(tensor).clone()} if damage else {}))
    assert name in server.refusal(folder)


def test_a_rotation_of_the_inputs_is_refused(tmp_path):
    folder = shutil.copytree(case_pair("quark-mxfp4")[0], tmp_path / "model")
    rotation = {"model.layers.1.mlp.down_proj.input_rotation": torch.eye(32)}
    checkpoints.write_tensors(folder, checkpoints.read_tensors(folder) | rotation)
    assert "down_proj.weight has an input_rotation" in server.refusal(folder)
