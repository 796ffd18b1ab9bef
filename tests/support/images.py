"""Images in which every pixel counts, and the ways to send them."""

import base64
import io

import numpy as np
from PIL import Image


def noise(width, height, seed=0, mode="RGB"):
    """Patches of colour under grain, so that neither a flip nor a wrong filter goes unseen."""
    rng = np.random.default_rng([width, height, seed])
    bands = Image.getmodebands(mode)
    coarse = rng.integers(0, 200, (height // 9 + 1, width // 7 + 1, bands))
    values = coarse.repeat(9, 0).repeat(7, 1)[:height, :width]
    values = values + rng.integers(0, 57, values.shape)
    return Image.frombytes(mode, (width, height), values.astype(np.uint8).tobytes())


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def to_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else encode(image)).decode()


def data_url(image):
    return "data:image/png;base64," + to_base64(image)
