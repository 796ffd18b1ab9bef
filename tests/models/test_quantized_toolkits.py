"""Whole checkpoints from ModelOpt, Quark and AutoRound give the logprobs of the toolkit's weights.

The toolkits are large and compile kernels when first imported, so `scripts/setup` leaves them out:

    .venv/bin/pip install --group toolkits
"""

import shutil

import pytest
import torch
import transformers
from oracle import prompt
from support import checkpoints
from test_quantized_schemes import REFERENCE, assert_matches, plain_model

CALIBRATION = torch.tensor([prompt(64, seed=1)])


class Trial:
    """A model for a toolkit to quantize and save in `packed`."""

    def __init__(self, folder):
        self.packed = folder / "packed"
        self.plain = shutil.copytree(plain_model("dense"), folder / "plain")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.plain, dtype="float32")

    def projections(self):
        return {name: m for name, m in self.model.named_modules() if name.endswith("_proj")}

    def check(self, weights):
        """Takes what the toolkit holds each projection's weight to be."""
        tensors = checkpoints.read_tensors(self.plain)
        for name, weight in weights.items():
            assert not torch.equal(weight, tensors[f"{name}.weight"].float())
            tensors[f"{name}.weight"] = weight.contiguous()
        checkpoints.write_tensors(self.plain, tensors)
        for path in self.plain.glob("tokenizer*"):
            shutil.copy(path, self.packed)
        assert "dequantized" not in assert_matches(self.packed, self.plain, REFERENCE, 0)


@pytest.fixture
def trial(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.jit, "script", lambda code: code, raising=False)  # for ModelOpt
    return Trial(tmp_path)


@pytest.mark.parametrize(
    ("recipe", "blocks"),
    [
        ("FP8_DEFAULT", None),
        ("FP8_PER_CHANNEL_PER_TOKEN", None),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY", {-2: 128, -1: 128}),
        ("NVFP4_DEFAULT", {-1: 16}),
    ],
)
@torch.no_grad()
def test_modelopt(trial, recipe, blocks):
    """The toolkit's export rounds apart from its simulation, so it reads its checkpoint back."""
    library = pytest.importorskip("modelopt.torch.quantization")
    export = pytest.importorskip("modelopt.torch.export")
    shapes = {name: m.weight.shape for name, m in trial.projections().items()}
    library.quantize(trial.model, getattr(library, f"{recipe}_CFG"), lambda m: m(CALIBRATION))
    export.export_hf_checkpoint(trial.model, export_dir=trial.packed)
    stored = checkpoints.read_tensors(trial.packed)
    kind = getattr(library.qtensor, recipe.split("_")[0] + "QTensor")

    def read_back(name):
        scales = stored[f"{name}.weight_scale"]
        return kind(shapes[name], torch.float32, stored[f"{name}.weight"]).dequantize(
            scale=scales.view(len(scales), -1) if scales.ndim else scales,
            double_scale=stored.get(f"{name}.weight_scale_2"),
            block_sizes=blocks,
        )

    trial.check({name: read_back(name) for name in shapes})


@pytest.mark.parametrize("scheme", ["fp8", "ptpc_fp8", "int8", "mxfp4"])
@torch.no_grad()
def test_quark(trial, scheme):
    library = pytest.importorskip("quark.torch")
    quantizer = library.ModelQuantizer(library.LLMTemplate.get("qwen2").get_config(scheme))
    batches = torch.utils.data.DataLoader(CALIBRATION)
    trial.model = quantizer.freeze(quantizer.quantize_model(trial.model, batches))
    weights = {name: m.weight.clone() for name, m in trial.projections().items()}
    library.export_safetensors(trial.model, trial.packed)
    trial.check(weights)


@pytest.mark.parametrize(
    ("layout", "bits", "symmetric"),
    [("auto_awq", 4, False), ("auto_gptq", 4, True), ("auto_gptq", 8, True)],
)
def test_autoround(trial, layout, bits, symmetric):
    library = pytest.importorskip("auto_round")
    tokenizer = transformers.AutoTokenizer.from_pretrained(trial.plain)
    settings = dict(bits=bits, sym=symmetric, group_size=64, iters=0, disable_opt_rtn=True)
    quantizer = library.AutoRound(trial.model, tokenizer, amp=False, device_map="cpu", **settings)
    trial.model, _ = quantizer.quantize()
    weights = {name: m.weight.data.clone() for name, m in trial.projections().items()}
    quantizer.save_quantized(str(trial.packed), format=layout)
    trial.check(weights)
