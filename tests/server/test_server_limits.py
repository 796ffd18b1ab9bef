"""Each stated limit, tried at its value, just past it and far past it.

Every server's resident memory and CPU time are capped, so a refusal that costs too much kills it.
"""

import json
import os
import resource
import struct
import subprocess
import threading
import time
import zlib
from contextlib import ExitStack, contextmanager

import pytest
from exchanges import (
    CHAT,
    ENDLESS,
    GENERATE,
    TEXT,
    body_for,
    connect,
    post_bytes,
    user,
    wait_for_requests,
)
from support import images, server, vision
from support.server import eventually, long

KIB, MIB = 1 << 10, 1 << 20
ALLOWANCE = 10 if "SAPWOOD_SANITIZER" in os.environ else 1
MEMORY_BYTES = 1536 * MIB * ALLOWANCE
CPU_SECONDS = 100 * ALLOWANCE


@contextmanager
def capping(launching):
    """The kernel's limits on memory count the large stacks that are reserved and never touched."""

    def watch():
        while not done.wait(0.05) and running.process.poll() is None:
            if running.memory("VmHWM") > MEMORY_BYTES:
                running.process.kill()

    done, watcher = threading.Event(), threading.Thread(target=watch)
    with launching as running:
        running.set_limit(resource.RLIMIT_CPU, CPU_SECONDS)
        watcher.start()
        try:
            yield running
        finally:
            done.set()
            watcher.join()
        print(f"peak memory: {running.memory('VmHWM') // MIB} MiB")
        assert running.memory("VmHWM") <= MEMORY_BYTES


@pytest.fixture(scope="module")
def capped(launch):
    with capping(launch("--max-running-requests", 64, "--context-length", 1024)) as running:
        yield running


@pytest.fixture(scope="module")
def seeing():
    flags = "--max-total-tokens", 4096, "--max-media-mb", 1, "--max-images-per-request", 8
    with capping(server.launch(vision.shared("qwen2_vl"), *flags)) as running:
        yield running


def ask(path=TEXT, text="x", **settings):
    return path, body_for(path, text, **{"max_tokens": 1} | settings)


def nested(depth):
    return "/tokenize", b'{"prompt": "x", "a": %s%s}' % (b"[" * (depth - 1), b"]" * (depth - 1))


def tools(count, name="f"):
    return [{"type": "function", "function": {"name": f"{name}{n or ''}"}} for n in range(count)]


def padded(schema, size):
    return json.dumps(schema).ljust(size)


# The limit, how many times as much is far past it, a word of the refusal, and a request of a size.
LIMITS = {
    "JSON depth": (128, 10**4, "128", nested),
    "fields": (
        256,
        100,
        "256",
        lambda n: ("/tokenize", {"prompt": "x", **dict.fromkeys(range(n - 1))}),
    ),
    "prompt": (1024, 1000, "1024", lambda n: ask(text="x" * n)),
    "n": (128, 10**9, "128", lambda n: ask(n=n)),
    "native n": (4096, 10**9, "4096", lambda n: ask(GENERATE, n=n)),
    "prompts": (4096, 100, "4096", lambda n: ask(text=["x"] * n)),
    "alternatives": (64, 10**9, "64", lambda n: ask(logprobs=n)),
    "stop strings": (32, 10**4, "32", lambda n: ask(stop=["x"] * n)),
    "stop string": (4096, 1000, "4096", lambda n: ask(stop="x" * n)),
    "stop patterns": (32, 10**4, "32", lambda n: ask(stop_regex=["x"] * n)),
    "stop tokens": (1024, 1000, "1024", lambda n: ask(stop_token_ids=[5] * n)),
    "tools": (1024, 20, "1024", lambda n: ask(CHAT, tools=tools(n))),
    "tool name": (256, 10**4, "256", lambda n: ask(CHAT, tools=tools(1, "f" * n))),
    "schema size": (MIB, 10, str(MIB), lambda n: ask(json_schema=padded({"type": "null"}, n))),
} | {
    name: (1024, 1000, "1024", lambda n, name=name: ask(**{name: "x" * n}))
    for name in ("rid", "model", "cache_salt", "extra_key")
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_of_a_request_holds_exactly(capped, name):
    limit, far, word, make = LIMITS[name]
    for size in limit * far, limit + 1, limit:
        path, body = make(size)
        content = body if isinstance(body, bytes) else json.dumps(body)
        response = capped.http.post(path, content=content)
        assert response.status_code == (200 if size == limit else 400), response.text[:500]
        assert size == limit or word in response.json()["error"]["message"]


def test_the_size_of_the_headers(capped):
    for size, status in (32 * MIB, 431), (32 * KIB + 1, 431), (32 * KIB, 200):
        with connect(
            capped, b"GET /health HTTP/1.1\r\nA: ".ljust(size - 4, b"x") + b"\r\n\r\n"
        ) as link:
            assert link.response()[0] == status


FORM = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--b\r\n'
FORM += b'Content-Disposition: form-data; name="file"; filename="f"\r\n\r\n'


@pytest.mark.parametrize(
    ("path", "limit", "start", "end"),
    [
        (b"/tokenize", 64 * MIB, b'{"prompt": "x"', b"}"),
        pytest.param(b"/v1/files", 256 * MIB, FORM, b"\r\n--b--\r\n", marks=long),
    ],
    ids=["request", "upload"],
)
def test_the_size_of_a_body(capped, path, limit, start, end):
    head = b"POST %s HTTP/1.1\r\nContent-Type: multipart/form-data; boundary=b\r\n" % path
    for size in 1 << 62, limit + 1:
        with connect(capped, head + b"Content-Length: %d\r\n\r\n" % size) as link:
            assert link.response()[0] == 413
    with connect(capped, head + b"Transfer-Encoding: chunked\r\n\r\n") as link:
        for _ in range(limit // MIB + 8):
            link.send(b"%x\r\n%s\r\n" % (MIB, bytes(MIB)))
        assert link.response()[0] == 413
    with connect(capped, head + b"Content-Length: %d\r\n\r\n" % limit) as link:
        link.send(start.ljust(limit - len(end)) + end)
        assert link.response()[0] == 200


@long
def test_the_time_for_the_headers(capped):
    start = b"GET /health HTTP/1.1\r\n"
    with connect(capped, start) as slow, connect(capped, start) as endless:
        for _ in range(25):
            time.sleep(1)
            endless.send(b"A: b\r\n")
        slow.send(b"\r\n")
        assert (slow.response()[0], endless.response()[0]) == (200, 408)


def test_the_length_of_the_queue(launch):
    endless = post_bytes(TEXT, body_for(TEXT, max_tokens=ENDLESS))
    flags = "--max-running-requests", 1, "--max-queued-requests", 50
    with capping(launch(*flags)) as running, ExitStack() as stack:
        stack.enter_context(connect(running, endless))
        eventually(lambda: running.load()["num_running_reqs"] == 1)
        for _ in range(50):
            stack.enter_context(connect(running, endless))
        wait_for_requests(running, 51)
        for link in [stack.enter_context(connect(running, endless)) for _ in range(500)]:
            status, _, body = link.response()
            assert status == 503 and b"at most 50" in body
        wait_for_requests(running, 51)


@long
def test_the_time_and_memory_to_compile_a_constraint(capped):
    def status(keys):
        schema = {"type": "object", "properties": {f"k{n}": {"type": "null"} for n in range(keys)}}
        response = capped.post(TEXT, **ask(json_schema=schema)[1])
        return response.status_code, response.text

    assert status(200)[0] == 200
    code, text = status(30_000)
    assert code == 400 and "cannot be compiled" in text, text
    assert status(201)[0] == 200


def test_a_schema_of_very_many_keywords_compiles_within_the_caps(capped):
    schema = dict.fromkeys(map(str, range(90_000)), 0) | {"type": "null"}
    capped.reply(TEXT, **ask(json_schema=schema)[1])


def black_png(width, height, rows=None):
    """One bit for each pixel. With fewer `rows`, only its header is that large."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    pixels = zlib.compress(bytes((1 + (width + 7) // 8) * (height if rows is None else rows)))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def look(running, *files):
    parts = [{"type": "image_url", "image_url": {"url": images.data_url(file)}} for file in files]
    response = running.post(CHAT, messages=[user(parts)], max_tokens=1)
    assert response.status_code in (200, 400), response.text
    return response.json().get("message")


def test_too_many_pixels_are_refused_from_the_header(seeing):
    for width, height in (16384, 8193), (65535, 65535), (65536, 400), (999_999, 999_999):
        assert "pixels" in look(seeing, black_png(width, height, rows=1))


@long
def test_the_most_pixels_and_the_longest_side_are_served(seeing):
    assert look(seeing, black_png(16384, 8192)) is None
    assert look(seeing, black_png(65535, 400)) is None


def test_the_size_and_number_of_images(seeing):
    file = black_png(56, 56)
    assert look(seeing, file.ljust(MIB)) is look(seeing, *[file] * 8) is None
    for size in MIB + 1, 10 * MIB:
        assert f"more than {MIB} bytes" in look(seeing, file.ljust(size))
    for count in 9, 10_000:
        assert "at most 8 images" in look(seeing, *[file] * count)


COPIES = "{% set piece = 'x' * 2**20 %}{% for i in range(n) %}{% set it = piece ~ i %}{% endfor %}"
OUTPUT = "{% set piece = 'x' * 2**20 %}{% for i in range(n) %}{{ piece }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "under", "over", "word"),
    [
        pytest.param(COPIES, 3000, 100_000, "steps", id="steps"),
        pytest.param(OUTPUT, 127, 100_000, str(128 * MIB), id="output"),
        pytest.param(
            "{{ ('x' * n)[0] }}", 127 * MIB, 2**40, str(128 * MIB), marks=long, id="string"
        ),
        pytest.param("{{ range(n)[0] }}", 100_000, 2**40, "100000", id="range"),
    ],
)
def test_the_work_of_a_template(model, tmp_path, template, under, over, word):
    def render(size):
        words = ["prlimit", f"--cpu={CPU_SECONDS}", server.BINARY, "render", model]
        words += ["--chat-template", tmp_path / "template.jinja"]
        body = json.dumps({"messages": [user("x")], "chat_template_kwargs": {"n": size}})
        return subprocess.run(
            words, input=body, text=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )

    (tmp_path / "template.jinja").write_text(template)
    served, refused = render(under), render(over)
    assert served.returncode == 0, served.stderr
    assert refused.returncode == 1 and word in refused.stderr
