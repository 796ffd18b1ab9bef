"""An FP8 cache costs no more accuracy than rounding keys and values in transformers does."""

import oracle
import pytest
import torch
import transformers
from support import checkpoints
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

TYPES = dict(fp8_e4m3=torch.float8_e4m3fn, fp8_e5m2=torch.float8_e5m2)
TARGETS = [("ref", "bfloat16"), *oracle.ROUNDED]


def judge_with_rounding(folder, cache_type, scales=(1, 1)):
    def attend(module, query, key, value, *arguments, **settings):
        key, value = (
            (rows / scale).to(TYPES[cache_type]).to(query.dtype) * scale
            for rows, scale in zip((key, value), scales, strict=True)
        )
        return eager_attention_forward(module, query, key, value, *arguments, **settings)

    transformers.AttentionInterface.register("rounded", attend)
    transformers.AttentionMaskInterface.register("rounded", eager_mask)
    judge = oracle.Oracle(folder, "bfloat16")
    judge._rounded.set_attn_implementation("rounded")
    return judge


def check(judge, folder, target, cache_type):
    flags = ["--kv-cache-dtype", cache_type, "--chunked-prefill-size", 64]
    with oracle.launch(folder, target, *flags) as running:
        judge.check(running, [oracle.prompt(length) for length in (150, 33)])


@oracle.on(TARGETS)
@pytest.mark.parametrize("cache_type", TYPES)
def test_the_error_is_that_of_the_rounding(cache_type, target):
    folder = checkpoints.shared("qwen3")
    check(judge_with_rounding(folder, cache_type), folder, target, cache_type)


@oracle.on(oracle.ROUNDED)
@pytest.mark.parametrize(
    ("name", "shape"), [("{0}_scale", (1,)), ("{0}_proj.{0}_scale", ()), ("{0}_scale", (2, 1, 1))]
)
def test_a_checkpoints_scales_rescue_what_would_saturate_or_vanish(tmp_path, name, shape, target):
    scales = dict(k=2.0**12, v=2.0**-14)
    plain, scaled = (checkpoints.make("llama", tmp_path / part) for part in ("plain", "scaled"))
    tensors = checkpoints.read_tensors(plain)
    modules = [f"model.layers.{layer}.self_attn." for layer in range(2)]
    for module in modules:
        for grown, shrunk in ("kq", "vo"):
            tensors[f"{module}{grown}_proj.weight"] *= scales[grown]
            tensors[f"{module}{shrunk}_proj.weight"] /= scales[grown]
    checkpoints.write_tensors(plain, tensors)
    for module in modules:
        for part, scale in scales.items():
            tensors[module + name.format(part)] = torch.full(shape, scale)
    checkpoints.write_tensors(scaled, tensors)
    check(judge_with_rounding(plain, "fp8_e4m3", scales.values()), scaled, target, "fp8_e4m3")
