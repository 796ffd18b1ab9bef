"""Decoding gives Pillow's pixels, and resizing and tiling give those of transformers."""

import io
import json
import random
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image, ImageOps
from support import server
from support.images import encode, noise

DRIVER = Path(server.BINARY).with_name("image_driver")
SIZE = (67, 45)
RAW = dict(do_rescale=False, do_normalize=False)


def run(file, *words):
    return subprocess.run([DRIVER, *map(str, words)], input=file, capture_output=True, timeout=60)


def pictures(file, *words):
    done = run(file, *words)
    assert done.returncode == 0, done.stderr
    output, found = io.BytesIO(done.stdout), []
    while line := output.readline():
        head = json.loads(line)
        pixels = np.frombuffer(output.read(3 * head["width"] * head["height"]), np.uint8)
        found.append(pixels.reshape(head["height"], head["width"], 3))
    return found


def refusal(file, *words):
    done = run(file, *words)
    assert done.returncode == 1
    return done.stderr.decode()


def as_pillow_sees(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]


def png(width, height, depth, colour_type, lines, interlaced=False):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    head = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    data = zlib.compress(b"".join(b"\0" + line.tobytes() for line in lines))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + head, b"IDAT" + data, b"IEND"]))


def interlaced_png():
    pixels = np.array(noise(*SIZE, mode="RGBA"))
    passes = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2)]
    lines = [line for y, dy, x, dx in [*passes, (1, 2, 0, 1)] for line in pixels[y::dy, x::dx]]
    return png(*SIZE, 8, 6, lines, interlaced=True)


def deep(bands):
    return np.random.default_rng(0).integers(0, 65536, (*SIZE[::-1], bands)).astype(">u2")


PHOTO, GLASS = noise(*SIZE), noise(*SIZE, mode="RGBA")
FRAMES = dict(save_all=True, append_images=[noise(*SIZE, seed=1)])
FILES = {
    "jpeg": encode(PHOTO, "JPEG"),
    "jpeg 4:4:4": encode(PHOTO, "JPEG", subsampling=0),
    "jpeg progressive": encode(PHOTO, "JPEG", progressive=True),
    "jpeg gray": encode(PHOTO.convert("L"), "JPEG"),
    "jpeg cmyk": encode(noise(*SIZE, mode="CMYK"), "JPEG"),
    "png": encode(PHOTO),
    "png alpha": encode(GLASS),
    "png gray alpha": encode(GLASS.convert("LA")),
    "png 1 bit": encode(PHOTO.convert("1")),
    "png palette": encode(PHOTO.quantize(13), bits=4),
    "png palette alpha": encode(GLASS.quantize(50)),
    "png colour key": encode(PHOTO, transparency=PHOTO.getpixel((3, 3))),
    "png 16 bits": png(*SIZE, 16, 2, deep(3)),
    "png 16 bits alpha": png(*SIZE, 16, 6, deep(4)),
    "png interlaced": interlaced_png(),
    "webp": encode(PHOTO, "WEBP"),
    "webp lossless alpha": encode(GLASS, "WEBP", lossless=True),
    "webp animated": encode(PHOTO, "WEBP", **FRAMES),
    "gif interlaced": encode(PHOTO, "GIF", interlace=True),
    "gif transparent": encode(PHOTO.quantize(9), "GIF", transparency=2, interlace=False),
    "gif animated": encode(PHOTO, "GIF", **FRAMES),
}


@pytest.mark.parametrize("name", FILES)
def test_decoding_gives_the_pixels_of_pillow(name):
    np.testing.assert_array_equal(pictures(FILES[name])[0], as_pillow_sees(FILES[name]))


def test_deep_gray_keeps_its_high_byte():
    """Pillow would clip it to white."""
    np.testing.assert_array_equal(
        pictures(png(*SIZE, 16, 0, deep(1)))[0], deep(1).repeat(3, 2) >> 8
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_comes_out_upright(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif[0x010F], exif[0x0112] = "maker", orientation
        file = encode(PHOTO, kind, exif=exif)
        np.testing.assert_array_equal(pictures(file)[0], as_pillow_sees(file))


@pytest.mark.parametrize("name", FILES)
def test_a_cut_file_is_refused_and_a_damaged_one_does_no_harm(name):
    file, rng = FILES[name], random.Random(name)
    for length in (3, 14, len(file) // 3):
        assert refusal(file[:length])
    for _ in range(8):
        damaged = bytearray(file)
        for reach in (60, len(file), len(file)):
            damaged[rng.randrange(reach)] = rng.randrange(256)
        assert run(bytes(damaged)).returncode in (0, 1)


def test_a_size_beyond_the_limit_is_refused_from_the_header():
    jpeg, gif = FILES["jpeg"], FILES["gif animated"]
    frame = jpeg.index(b"\xff\xc0") + 5
    for file in (
        png(20000, 20000, 8, 2, []),
        jpeg[:frame] + struct.pack(">HH", 20000, 20000) + jpeg[frame + 4 :],
        gif[:6] + struct.pack("<HH", 20000, 20000) + gif[10:],
    ):
        assert "20000 by 20000 pixels" in refusal(file)


SIZES = [(1, 1), (70, 42), (98, 126), (333, 205), (205, 333), (1300, 900), (9, 1790), (150, 1)]


@pytest.mark.parametrize("resample", [2, 3])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_qwen_resizes_as_transformers(size, resample):
    settings = dict(size=dict(shortest_edge=3136, longest_edge=80000), resample=resample)
    image = noise(*size)
    theirs = transformers.Qwen2VLImageProcessor(**settings, **RAW)(image, return_tensors="np")
    _, rows, columns = theirs["image_grid_thw"][0]
    patches = theirs["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 14, 14)
    pixels = patches[..., 0, :, :].transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * 14, -1, 3)
    (ours,) = pictures(encode(image), "qwen2_vl", json.dumps(settings), 14, 2, 0)
    np.testing.assert_array_equal(ours, pixels)


def test_qwen_refuses_a_sliver():
    assert "200 times" in refusal(encode(noise(201, 1)), "qwen2_vl", "{}", 14, 2, 0)


@pytest.mark.parametrize(("edge", "splits"), [(300, True), (90, True), (300, False)])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_idefics3_tiles_as_transformers(size, edge, splits):
    settings = dict(
        size=dict(longest_edge=edge),
        max_image_size=dict(longest_edge=90),
        do_image_splitting=splits,
    )
    image = noise(*size)
    processor = transformers.Idefics3ImageProcessor(**settings, **RAW)
    theirs = processor(image, return_tensors="np")["pixel_values"][0].transpose(0, 2, 3, 1)
    ours = pictures(encode(image), "idefics3", json.dumps(settings), 14, 3, 6)
    np.testing.assert_array_equal(ours, theirs)
