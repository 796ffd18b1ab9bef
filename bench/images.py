"""What an image adds to the time to the first token, beside transformers' tower on the same GPU.

    python bench/images.py build/sapwood qwen2.5-vl-7b

Weights are random.
"""

import argparse
import base64
import json
import random
import statistics
import struct
import time
import urllib.request
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dummy_server import serving

# Each with the side of its patches. The rest is as transformers has it by default.
SHAPES: dict[str, tuple[dict[str, Any], int]] = {
    "qwen2.5-vl-7b": (
        dict(
            model_type="qwen2_5_vl",
            text_config=dict(vocab_size=152064, hidden_size=3584, intermediate_size=18944)
            | dict(num_hidden_layers=28, num_attention_heads=28, num_key_value_heads=4),
            vision_config=dict(hidden_size=1280),
        ),
        14,
    ),
    "qwen3-vl-8b": (
        dict(
            model_type="qwen3_vl",
            text_config=dict(vocab_size=151936, hidden_size=4096, intermediate_size=12288)
            | dict(num_hidden_layers=36, num_attention_heads=32, num_key_value_heads=8),
            vision_config=dict(out_hidden_size=4096),
        ),
        16,
    ),
}
IMAGE_TOKEN = 151655
SIDES = (448, 1344)
ROUNDS = 5
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def png_url(side: int, seed: int) -> str:
    """Lines repeat, which keeps the file as small as a photograph's."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rng = random.Random(f"{side} {seed}")
    lines = b"".join((b"\0" + rng.randbytes(3 * side)) * 16 for _ in range(side // 16))
    head = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunks = b"".join(map(chunk, [head, b"IDAT" + zlib.compress(lines, 1), b"IEND"]))
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()


def median_ms(action: Callable[[int], object]) -> float:
    """The first round only warms up."""
    times = []
    for index in range(ROUNDS + 1):
        began = time.perf_counter()
        action(index)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times[1:])


def time_server(url: str, side: int) -> dict[str, float]:
    def ask(ids: list[int], image: str | None) -> int:
        body = dict(input_ids=ids, image_data=image, sampling_params=dict(max_new_tokens=1))
        with LOOPBACK.open(f"{url}/generate", json.dumps(body).encode()) as reply:
            return int(json.load(reply)["meta_info"]["prompt_tokens"])

    ids = [1, IMAGE_TOKEN, 2]
    images = [png_url(side, seed) for seed in range(ROUNDS + 1)]
    new_ms = median_ms(lambda index: ask(ids, images[index]))
    tokens = ask(ids, images[0])
    return dict(
        tokens=tokens,
        new_image_ms=new_ms,
        known_image_ms=median_ms(lambda _: ask(ids, images[0])),
        text_ms=median_ms(lambda _: ask([1] * tokens, None)),
    )


def load_tower(values: dict[str, Any]) -> Any:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**values)
    config.text_config.num_hidden_layers = 1
    model: Any = transformers.AutoModel
    with torch.device("cuda"):
        return model.from_config(config, dtype=torch.bfloat16).visual


def time_tower(tower: Any, side: int) -> float:
    import torch

    patch = tower.config.patch_size
    count = side // patch
    pixels = torch.randn(count * count, 6 * patch * patch, device="cuda", dtype=torch.bfloat16)
    grid = torch.tensor([[1, count, count]], device="cuda")

    def run(_: int) -> None:
        with torch.inference_mode():
            tower(pixels, grid_thw=grid)
        torch.cuda.synchronize()

    return median_ms(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("shape", choices=SHAPES)
    arguments = parser.parse_args()
    config, patch_size = SHAPES[arguments.shape]
    processor = dict(image=dict(patch_size=patch_size, max_pixels=16384 * (2 * patch_size) ** 2))
    flags = ["--disable-radix-cache", "--mm-process-config", json.dumps(processor)]
    with serving(arguments.binary.resolve(), config, *flags, "--max-total-tokens=32768") as server:
        rows = {side: time_server(server.url, side) for side in SIDES}
    for side, row in rows.items():
        print(f"{side} pixels:", ", ".join(f"{k} {v:.1f}" for k, v in row.items()), flush=True)
    tower = load_tower(config)
    for side, row in rows.items():
        theirs, added = time_tower(tower, side), row["new_image_ms"] - row["text_ms"]
        print(f"{side} pixels: transformers' tower {theirs:.1f} ms, {theirs / added:.2f} of ours")


if __name__ == "__main__":
    main()
