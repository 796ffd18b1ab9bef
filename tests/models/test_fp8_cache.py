"""An FP8 cache costs no more accuracy than rounding keys and values in transformers does."""

import oracle
import torch
import transformers
from support import checkpoints
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

FP8 = ["--kv-cache-dtype", "fp8_e4m3"]


def attend_to_rounded(module, query, key, value, *arguments, **settings):
    key, value = (rows.to(torch.float8_e4m3fn).to(query.dtype) for rows in (key, value))
    return eager_attention_forward(module, query, key, value, *arguments, **settings)


transformers.AttentionInterface.register("rounded", attend_to_rounded)
transformers.AttentionMaskInterface.register("rounded", eager_mask)


@oracle.on([("ref", "bfloat16"), ("cpu", "bfloat16"), ("cuda", "bfloat16")])
def test_the_error_is_that_of_the_rounding(target):
    folder = checkpoints.shared("qwen3")
    judge = oracle.Oracle(folder, "bfloat16")
    judge._rounded.set_attn_implementation("rounded")
    with oracle.launch(folder, target, *FP8, "--chunked-prefill-size", 64) as running:
        judge.check(running, [oracle.prompt(length) for length in (150, 33)])
