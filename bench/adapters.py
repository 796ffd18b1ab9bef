"""Prints the figures of docs/adapters.md, and the times of a weight update, on a GPU.

    python bench/adapters.py [--binary build/sapwood]

It runs Llama-3.1-8B's shape on random weights. 64 requests of 128 tokens each generate 128, spread
over 8 adapters of rank 16 on all seven projections. The peer is the same server without LoRA.
"""

import argparse
import json
import random
import statistics
import struct
import subprocess
import tempfile
import time
from pathlib import Path

from speculation import LLAMA_8B, Timing, generate, post, serving

REQUESTS, ADAPTERS, RANK, TOKENS, ROUNDS = 64, 8, 16, 128, 2
LAYERS, WIDTH, INNER, KEYS = 32, 4096, 14336, 1024
MODULES = {  # inputs and outputs
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (WIDTH, KEYS),
    "self_attn.v_proj": (WIDTH, KEYS),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (WIDTH, INNER),
    "mlp.up_proj": (WIDTH, INNER),
    "mlp.down_proj": (INNER, WIDTH),
}


def write_adapter(folder: Path) -> None:
    """Its values are bfloat16, of either sign and between 1/128 and 1/64."""
    noise = bytearray(random.randbytes(2 * RANK * INNER))
    noise[1::2] = noise[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
    noise[::2] = noise[::2].translate(bytes(byte & 0x7F for byte in range(256)))
    header, data = {}, bytearray()
    for layer in range(LAYERS):
        for module, (inputs, outputs) in MODULES.items():
            for side, shape in dict(A=(RANK, inputs), B=(outputs, RANK)).items():
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{side}.weight"
                start = len(data)
                data += noise[: 2 * shape[0] * shape[1]]
                header[name] = dict(dtype="BF16", shape=shape, data_offsets=(start, len(data)))
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = dict(peft_type="LORA", r=RANK, lora_alpha=RANK)
    (folder / "adapter_config.json").write_text(json.dumps(config))


def measure(url: str, names: list[str | None]) -> tuple[float, float]:
    """The median seconds of a whole batch, and of its prompts alone, with no prefix hits."""

    def run(tokens: int) -> Timing:
        prompts = [random.choices(range(99999), k=TOKENS) for _ in names]
        body = dict(input_ids=prompts, lora_path=names)
        return generate(url, body, temperature=0, max_new_tokens=tokens, ignore_eos=True)

    run(8)
    whole = statistics.median(run(TOKENS).seconds for _ in range(ROUNDS))
    return whole, statistics.median(run(1).seconds for _ in range(ROUNDS))


def print_changes(url: str, model: Path) -> None:
    changes: dict[str, dict[str, object]] = {
        "update_weights_from_disk": dict(model_path=str(model), load_format="dummy"),
        "weights_checker": {},
        "release_memory_occupation": {},
        "resume_memory_occupation": {},
    }
    for route, body in changes.items():
        start = time.perf_counter()
        post(f"{url}/{route}", body)
        seconds = time.perf_counter() - start
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader"]
        used = subprocess.check_output(query, text=True).strip()
        print(f"/{route}: {seconds:.3f} s, then {used} in use")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("build/sapwood"))
    binary = parser.parse_args().binary
    none: list[str | None] = [None] * REQUESTS
    mixed: list[str | None] = [str(index % ADAPTERS) for index in range(REQUESTS)]
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (root / "config.json").write_text(json.dumps(LLAMA_8B))
        for index in range(ADAPTERS):
            write_adapter(root / str(index))
        paths = [f"{index}={root}/{index}" for index in range(ADAPTERS)]
        with serving(binary, root, "--load-format", "dummy") as url:
            rows = {"LoRA off": measure(url, none)}
            print_changes(url, root)
        with serving(binary, root, "--load-format", "dummy", "--lora-paths", *paths) as url:
            rows["LoRA on, no adapter in use"] = measure(url, none)
            rows[f"{ADAPTERS} adapters"] = measure(url, mixed)
    print("| Server | Tokens/s | Loss | Prompts, ms | A decoding step, ms |")
    print("|---|--:|--:|--:|--:|")
    for label, (whole, prompts) in rows.items():
        loss = 1 - rows["LoRA off"][0] / whole
        step = (whole - prompts) / (TOKENS - 1)
        print(
            f"| {label} | {REQUESTS * TOKENS / whole:,.0f} | {loss:.1%} "
            f"| {1000 * prompts:.0f} | {1000 * step:.2f} |"
        )


if __name__ == "__main__":
    main()
