"""Random LoRA adapters in PEFT's format, and the checkpoints that they stand for."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from support import checkpoints

WEIGHTS = "adapter_model.safetensors"
WRAPPER = "base_model.model."
PROJECTIONS = r"_proj$"


def write_tensors(folder, tensors):
    save_file(tensors, Path(folder, WEIGHTS))


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(Path(folder, WEIGHTS)).items()}


def make(model, folder, rank=8, modules=PROJECTIONS, seed=0, **settings):
    """Adapts the modules whose names match, strongly enough that each one matters."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    generator = torch.Generator().manual_seed(seed)
    tensors, targets = {}, []
    for name, weight in sorted(checkpoints.read_tensors(model).items()):
        module = name.removesuffix(".weight")
        if module != name and re.search(modules, module):
            outputs, inputs = weight.shape
            down = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            up = torch.randn(outputs, rank, generator=generator) / rank**0.5 / 4
            tensors[f"{WRAPPER}{module}.lora_A.weight"] = down
            tensors[f"{WRAPPER}{module}.lora_B.weight"] = up
            targets.append(module)
    write_tensors(folder, tensors)
    config = dict(peft_type="LORA", r=rank, lora_alpha=1.5 * rank, target_modules=targets)
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder


def merge(model, adapter, folder):
    """A float32 checkpoint that computes what the model does with the adapter."""
    shutil.copytree(model, folder)
    config = json.loads(Path(adapter, "adapter_config.json").read_text())
    factors = read_tensors(adapter)
    tensors = {name: tensor.float() for name, tensor in checkpoints.read_tensors(model).items()}
    for module in config["target_modules"]:
        down, up = (factors[f"{WRAPPER}{module}.lora_{side}.weight"] for side in "AB")
        tensors[f"{module}.weight"] += config["lora_alpha"] / config["r"] * up @ down
    checkpoints.write_tensors(folder, tensors)
    return folder
