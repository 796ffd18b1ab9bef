"""The files of a tiny Qwen2-VL for --load-format dummy, and adapters and images for it.

They need only the standard library, so a script that uses them starts at once on any host.
"""

import base64
import json
import random
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

IMAGE_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
_SPECIAL_TOKENS = ["<|end|>", "<|turn|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
).replace("IMAGE", IMAGE_MARKER)


@dataclass(frozen=True)
class Shape:
    width: int
    heads: int
    tower_width: int
    layers: int = 2


NARROW = Shape(width=64, heads=2, tower_width=32)
WIDE = Shape(width=256, heads=4, tower_width=160)  # the GPU's kernels need heads of 64


def _config(shape: Shape, context: int) -> dict[str, object]:
    eighth = shape.width // shape.heads // 8
    text = dict(
        vocab_size=384,
        hidden_size=shape.width,
        intermediate_size=shape.width * 5 // 4,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads // 2,
        max_position_embeddings=context,
        eos_token_id=256,
        rope_parameters=dict(rope_theta=300.0, mrope_section=[2 * eighth, eighth, eighth]),
    )
    tower = dict(
        depth=1, embed_dim=shape.tower_width, num_heads=2, mlp_ratio=2, hidden_size=shape.width
    )
    return dict(
        model_type="qwen2_vl",
        torch_dtype="bfloat16",
        text_config=text,
        vision_config=tower,
        image_token_id=258,
        vision_start_token_id=259,
        vision_end_token_id=260,
    )


def _tokenizer() -> dict[str, object]:
    """A token for each byte, and then the special ones."""
    shown = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    vocabulary = {chr(byte if byte in shown else next(stand_ins)): byte for byte in range(256)}
    flags = dict(special=True, normalized=False, single_word=False, lstrip=False, rstrip=False)
    byte_level = dict(type="ByteLevel", add_prefix_space=False, use_regex=True)
    return dict(
        added_tokens=[
            dict(id=token, content=text, **flags) for token, text in enumerate(_SPECIAL_TOKENS, 256)
        ],
        pre_tokenizer=byte_level,
        decoder=byte_level,
        model=dict(type="BPE", vocab=vocabulary, merges=[]),
    )


def write_model(folder: Path, shape: Shape, context: int) -> Path:
    folder.mkdir()
    files = dict(
        config=_config(shape, context),
        tokenizer=_tokenizer(),
        tokenizer_config=dict(eos_token="<|end|>", chat_template=_TEMPLATE),
        preprocessor_config=dict(
            image_processor_type="Qwen2VLImageProcessor", min_pixels=3136, max_pixels=20000
        ),
    )
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


def write_adapter(folder: Path, shape: Shape, rank: int) -> Path:
    """A LoRA adapter in PEFT's format, for the queries and outputs of attention."""
    rng = random.Random(rank)
    modules = ["q_proj", "o_proj"]
    header, data = {}, b""
    for layer in range(shape.layers):
        for module in modules:
            stem = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            for side, rows, columns in ("A", rank, shape.width), ("B", shape.width, rank):
                values = [rng.gauss(0, columns**-0.5) for _ in range(rows * columns)]
                start, data = len(data), data + struct.pack(f"<{len(values)}f", *values)
                header[f"{stem}.lora_{side}.weight"] = dict(
                    dtype="F32", shape=[rows, columns], data_offsets=[start, len(data)]
                )
    text = json.dumps(header).encode()
    config = dict(peft_type="LORA", r=rank, lora_alpha=rank, target_modules=modules)
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder


def image_url(width: int, height: int, seed: int) -> str:
    """A gray PNG of noise."""

    def chunk(kind: bytes, content: bytes) -> bytes:
        checksum = zlib.crc32(kind + content)
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)

    rng = random.Random(seed)
    rows = b"".join(b"\0" + rng.randbytes(width) for _ in range(height))
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()
