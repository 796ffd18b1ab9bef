"""Turns a call's arguments into request bodies."""

import base64
import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

Body = dict[str, Any]

# Within the server's limits on one request: 4,096 choices, 64 MiB and 2^25 prompt tokens.
MAX_CHOICES = 4096
MAX_BYTES = 1 << 25


def plain(value: object) -> object:
    """For what `json` does not know: paths, sets, and the arrays of NumPy and PyTorch."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset | range):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"cannot send a {type(value).__name__} to the server")


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=plain).encode()


def _inline_images(images: object) -> object:
    """Files are read here, since the server opens none that a request names."""
    if isinstance(images, list | tuple):
        return [_inline_images(image) for image in images]
    if isinstance(images, os.PathLike) or isinstance(images, str) and os.path.isfile(images):
        images = Path(images).read_bytes()
    elif hasattr(images, "save"):  # Pillow's
        file = io.BytesIO()
        images.save(file, format="PNG")
        images = file.getvalue()
    return base64.b64encode(images).decode() if isinstance(images, bytes) else images


def make_body(fields: Mapping[str, Any]) -> Body:
    """Leaves out what is None, and gives every sequence as a list."""
    body: Body = {}
    for name, value in fields.items():
        if name == "image_data":
            value = _inline_images(value)
        if value is not None:
            is_sequence = isinstance(value, tuple) or hasattr(value, "tolist")
            body[name] = json.loads(encode(value)) if is_sequence else value
    return body


def _batch_size(body: Body) -> int:
    """0 for a single prompt."""
    prompts = body.get("text", body.get("input_ids"))
    if isinstance(prompts, list) and prompts and hasattr(prompts[0], "__len__"):
        return len(prompts)
    return 0


def _samples(params: object) -> int:
    samples = params.get("n") if isinstance(params, Mapping) else None
    return samples if isinstance(samples, int) and samples > 0 else 1


def split_batch(body: Body) -> Iterator[Body]:
    """Cuts a batch of any size into ones that the server takes, in order."""
    size = _batch_size(body)
    lists = {name: value for name, value in body.items() if isinstance(value, list)}
    if not any(isinstance(ids, list | tuple) for ids in lists.get("token_ids_logprob", ())):
        lists.pop("token_ids_logprob", None)  # one list for all prompts
    # The server names a field whose length is wrong.
    if size <= 1 or any(len(value) != size for value in lists.values()):
        yield body
        return
    start = choices = weight = 0
    for index in range(size):
        item = {name: value[index] for name, value in lists.items()}
        samples = _samples(item.get("sampling_params", body.get("sampling_params")))
        item_weight = samples * len(encode(item))  # a token takes at least a byte
        if index > start and (choices + samples > MAX_CHOICES or weight + item_weight > MAX_BYTES):
            yield body | {name: value[start:index] for name, value in lists.items()}
            start, choices, weight = index, 0, 0
        choices += samples
        weight += item_weight
    yield body | {name: value[start:] for name, value in lists.items()}
