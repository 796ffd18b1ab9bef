"""Checkpoints that a format's own library wrote give the logprobs of what it reads back."""

import shutil

import pytest
import torch
import transformers
from support import checkpoints
from test_quantized_schemes import REFERENCE, assert_matches, method, plain_model, write_pair


def set_scales(layer, utilities):
    """The library leaves calibration to its callers."""
    settings, weight, overall = layer.quantization_scheme.weights, layer.weight.float(), None
    if hasattr(layer, "weight_global_scale"):
        overall = utilities.generate_gparam(weight.min(), weight.max())
        layer.weight_global_scale.copy_(overall)
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    scales, zeros = utilities.calculate_qparams(low, high, settings, overall)
    layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
    if not settings.symmetric:
        layer.weight_zero_point.copy_(zeros)
    for name in "input_scale", "input_global_scale":
        if hasattr(layer, name):
            getattr(layer, name).fill_(0.125)


@pytest.mark.parametrize(
    "preset", ["FP8", "FP8_BLOCK", "W8A8", "W4A8", "W8A16", "W4A16_ASYM", "NVFP4", "MXFP4", "MXFP8"]
)
@torch.no_grad()
def test_compressed_tensors(tmp_path, preset):
    library = pytest.importorskip("compressed_tensors")
    packed = shutil.copytree(plain_model("dense"), tmp_path / "packed")
    plain = shutil.copytree(plain_model("dense"), tmp_path / "plain")
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype="float32")
    recipe = dict(config_groups={preset: ["Linear"]}, ignore=["lm_head", "re:.*0.self_attn.k"])
    quantization = library.quantization
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(**recipe))
    layers = {name: m for name, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for layer in layers.values():
        set_scales(layer, quantization.utils)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(packed)
    compressor.update_config(packed)
    compressor.decompress_model(model)
    restored = {f"{name}.weight": layer.weight.data for name, layer in layers.items()}
    checkpoints.write_tensors(plain, checkpoints.read_tensors(plain) | restored)
    # The library reads some formats back in bfloat16 only, which rounds their values.
    is_exact = all(weight.dtype == torch.float32 for weight in restored.values())
    assert_matches(packed, plain, REFERENCE if is_exact else ("ref", "bfloat16"), 0.02)


@pytest.mark.parametrize(("nested", "block"), [(True, 64), (False, 256)])
def test_bitsandbytes(tmp_path, nested, block):
    library = pytest.importorskip("bitsandbytes").functional

    def quantize(weight):
        options = dict(blocksize=block, compress_statistics=nested, quant_type="nf4")
        codes, state = library.quantize_4bit(weight, **options)
        stored = {f"weight.{key}": part.clone() for key, part in state.as_dict(packed=True).items()}
        # On a CPU, the library misreads its own blocks where they straddle rows.
        state.shape = torch.Size([weight.numel() // block, block])
        return stored | dict(weight=codes), library.dequantize_4bit(codes, state).view_as(weight)

    settings = method("bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert_matches(*write_pair("dense", quantize, settings, tmp_path), REFERENCE, 0)
