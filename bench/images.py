"""What an image adds to the time to the first token, beside transformers' tower on the same GPU.

    python bench/images.py build/sapwood qwen2.5-vl-7b

Weights are random. `added_ms` runs from the file to the features, and `tower_ms` from the pixels.
"""

import argparse
import base64
import io
import json
import random
import statistics
import struct
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dummy_server import Server, serving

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


def png_url(side: int, seed: int) -> str:
    """Lines repeat, which keeps the file as small as a photograph's."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rng = random.Random(f"{side} {seed}")
    lines = b"".join((b"\0" + rng.randbytes(3 * side)) * 16 for _ in range(side // 16))
    head = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunks = b"".join(map(chunk, [head, b"IDAT" + zlib.compress(lines, 1), b"IEND"]))
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()


def median_ms(
    action: Callable[[int], object], prepare: Callable[[], object] = lambda: None
) -> float:
    """The first round only warms up."""
    times = []
    for index in range(ROUNDS + 1):
        prepare()
        began = time.perf_counter()
        action(index)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times[1:])


def time_server(server: Server, side: int) -> dict[str, float]:
    def ask(ids: list[int], image: str | None) -> int:
        body = dict(input_ids=ids, image_data=image, sampling_params=dict(max_new_tokens=1))
        return int(server.reply("/generate", body)["meta_info"]["prompt_tokens"])

    def forget_features() -> None:
        """The server still has the image's pixels after this."""
        for route in ("/release_memory_occupation", "/resume_memory_occupation"):
            server.reply(route, dict(tags=["kv_cache"]))
        ask([1] * tokens, None)

    ids = [1, IMAGE_TOKEN, 2]
    images = [png_url(side, seed) for seed in range(ROUNDS + 1)]
    new_ms = median_ms(lambda index: ask(ids, images[index]))
    tokens = ask(ids, images[0])
    known_ms = median_ms(lambda _: ask(ids, images[0]))
    return dict(
        tokens=tokens,
        first_token_ms=new_ms,
        added_ms=new_ms - median_ms(lambda _: ask([1] * tokens, None)),
        tower_ms=median_ms(lambda _: ask(ids, images[0]), forget_features) - known_ms,
    )


def load_tower(values: dict[str, Any]) -> Any:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**values)
    config.text_config.num_hidden_layers = 1
    model: Any = transformers.AutoModel
    with torch.device("cuda"):
        return model.from_config(config, dtype=torch.bfloat16).visual


def time_peer(tower: Any, side: int) -> dict[str, float]:
    import torch
    import transformers
    from PIL import Image

    processor_class: Any = transformers.Qwen2VLImageProcessor
    processor = processor_class(patch_size=tower.config.patch_size, max_pixels=side * side)
    file = base64.b64decode(png_url(side, 0).split(",")[1])

    def process() -> Any:
        return processor(images=Image.open(io.BytesIO(file)), return_tensors="pt").to("cuda")

    def encode(inputs: Any) -> None:
        with torch.inference_mode():
            tower(inputs["pixel_values"].bfloat16(), grid_thw=inputs["image_grid_thw"])
        torch.cuda.synchronize()

    ready = process()
    return dict(
        added_ms=median_ms(lambda _: encode(process())), tower_ms=median_ms(lambda _: encode(ready))
    )


def report(label: str, row: dict[str, float]) -> None:
    print(f"{label}:", ", ".join(f"{name} {value:.1f}" for name, value in row.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--without-peer", action="store_true")
    arguments = parser.parse_args()
    config, patch_size = SHAPES[arguments.shape]
    processor = dict(image=dict(patch_size=patch_size, max_pixels=16384 * (2 * patch_size) ** 2))
    flags = ["--disable-radix-cache", "--mm-process-config", json.dumps(processor)]
    with serving(arguments.binary.resolve(), config, *flags, "--max-total-tokens=32768") as server:
        for side in SIDES:
            report(f"Sapwood, {side} pixels", time_server(server, side))
    if not arguments.without_peer:
        tower = load_tower(config)
        for side in SIDES:
            report(f"transformers, {side} pixels", time_peer(tower, side))


if __name__ == "__main__":
    main()
