"""What ten times the input costs the server in CPU time: about 10 if linear, 100 if quadratic.

    python3 bench/growth.py build/sapwood [--scale 0.2] [WORD OF A CASE'S NAME ...]

Each measurement has a new server. Its tiny model attends over a window, because full attention is
quadratic by nature and would hide all else.
"""

import argparse
import http.client
import json
import random
import resource
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import tiny_model
from dummy_server import Server, exchange, serving_folder

CHAT, TEXT, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
CONFIG = dict(
    model_type="mistral",
    vocab_size=384,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    sliding_window=128,
    max_position_embeddings=1 << 22,
)
FLAGS = "--device=cpu --threads=1 --max-total-tokens=4194304 --max-running-requests=64"
FLAGS += " --max-queued-requests=100000 --schedule-policy=lpm"
HELLO = [dict(role="user", content="Hello")]
NULL = dict(type="null")

Work = Callable[[Server, int], object]


def text_of(length: int, seed: int = 0) -> str:
    return "".join(random.Random(seed).choices("etaoin shrdlu", k=length))


def one(path: str, body: Callable[[int], dict[str, object]]) -> Work:
    def work(server: Server, size: int) -> None:
        status, content = server.call(path, dict(max_tokens=1, ignore_eos=True) | body(size))
        assert status == 200, content[:500]

    return work


def keys(count: int, value: object) -> dict[str, object]:
    return {f"key{index}": value for index in range(count)}


def tools(count: int, properties: int) -> list[object]:
    schema = dict(type="object", properties=keys(properties, dict(type="string")))
    return [dict(type="function", function=dict(name=n, parameters=schema)) for n in keys(count, 0)]


def constrained(**schema: object) -> dict[str, object]:
    return dict(prompt="Hi", json_schema=schema)


def upload(server: Server, content: bytes) -> str:
    field = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    form = field % (b"purpose", b"batch") + field % (b'file"; filename="f', content) + b"--b--"
    with closing(server.connect()) as link:
        link.request("POST", "/v1/files", form, {"Content-Type": "multipart/form-data; boundary=b"})
        return str(json.load(link.getresponse())["id"])


def run_batches(server: Server, batches: int, lines: int) -> None:
    rows = (dict(custom_id=name, body=dict(prompt=name, max_tokens=1)) for name in keys(lines, 0))
    ask = dict(
        input_file_id=upload(server, "\n".join(map(json.dumps, rows)).encode()), endpoint=TEXT
    )
    for batch in [server.reply("/v1/batches", ask) for _ in range(batches)]:
        while (status := server.reply(f"/v1/batches/{batch['id']}")["status"]) != "completed":
            assert status != "failed"
            time.sleep(0.1)


def page_through_files(server: Server, count: int) -> None:
    for _ in range(count):
        upload(server, b"x")
    page = server.reply("/v1/files?limit=1")
    while page["has_more"]:
        page = server.reply(f"/v1/files?limit=1&after={page['last_id']}")


def grow_tree(server: Server, prefixes: int) -> None:
    """Every prompt forks from one stem, and is asked for twice."""
    for first in [*range(0, prefixes, 100)] * 2:
        prompts = [text_of(32) + text_of(33, seed) for seed in range(first, first + 100)]
        server.reply(TEXT, dict(prompt=prompts, max_tokens=1))


def open_requests(
    server: Server, stack: ExitStack, count: int, tokens: int
) -> list[http.client.HTTPConnection]:
    links = [stack.enter_context(closing(server.connect())) for _ in range(count)]
    for index, link in enumerate(links):
        body = dict(prompt="Hi", max_tokens=tokens, ignore_eos=True, stream=True, rid=f"r{index}")
        link.request("POST", TEXT, json.dumps(body).encode())
    return links


def wait_for_requests(server: Server, count: int) -> None:
    while server.reply("/get_load")[0]["num_reqs"] != count:
        time.sleep(0.05)


def stream_at_once(server: Server, count: int) -> None:
    with ExitStack() as stack:
        for link in open_requests(server, stack, count, tokens=4):
            assert link.getresponse().read().endswith(b"[DONE]\n\n")


def abandon(server: Server, count: int, by_id: bool) -> None:
    """With the cache released, requests stay in the queue."""
    server.reply("/release_memory_occupation", dict(tags=["kv_cache"]))
    with ExitStack() as stack, closing(server.connect()) as admin:
        open_requests(server, stack, count, tokens=4)
        wait_for_requests(server, count)
        for index in range(count if by_id else 0):
            assert exchange(admin, "/abort_request", dict(rid=f"r{index}"))[0] == 200
    wait_for_requests(server, 0)


# The usual size, and the work.
CASES: dict[str, tuple[int, Work]] = {
    "prompt: tokens": (20_000, one(TEXT, lambda n: dict(prompt=text_of(n)))),
    "prompt: scored tokens": (
        10_000,
        one(TEXT, lambda n: dict(prompt=text_of(n), echo=True, logprobs=1)),
    ),
    "prompt: one word, tokenized": (500_000, one("/tokenize", lambda n: dict(prompt="x" * n))),
    "prompt: chat messages": (5000, one("/tokenize", lambda n: dict(messages=HELLO * n))),
    "prompt: parts of a message": (
        5000,
        one(
            "/tokenize",
            lambda n: dict(
                messages=[dict(role="user", content=[dict(type="text", text="Hi")] * n)]
            ),
        ),
    ),
    "prompt: keys of a message": (
        5000,
        one("/tokenize", lambda n: dict(messages=[HELLO[0] | keys(n, 1)])),
    ),
    "prompt: template arguments": (
        5000,
        one(CHAT, lambda n: dict(messages=HELLO, chat_template_kwargs=keys(n, 1))),
    ),
    "prompt: tools": (100, one(CHAT, lambda n: dict(messages=HELLO, tools=tools(n, 20)))),
    "prompt: parameters of a tool": (
        5000,
        one(CHAT, lambda n: dict(messages=HELLO, tools=tools(1, n))),
    ),
    "prompt: Anthropic's messages": (
        5000,
        one("/v1/messages/count_tokens", lambda n: dict(messages=HELLO * n)),
    ),
    "schema: required properties": (
        100,
        one(TEXT, lambda n: constrained(properties=keys(n, NULL), required=list(keys(n, 0)))),
    ),
    "schema: values of an enum": (1000, one(TEXT, lambda n: constrained(enum=list(keys(n, 0))))),
    "schema: unknown keywords": (5000, one(TEXT, lambda n: constrained(**NULL, **keys(n, 0)))),
    "output: streamed tokens": (
        2000,
        one(TEXT, lambda n: dict(prompt="Hi", max_tokens=n, stream=True, stop="never")),
    ),
    "output: choices": (400, one(TEXT, lambda n: dict(prompt=list(keys(n, 0))))),
    "batch: lines": (2000, lambda server, n: run_batches(server, 1, n)),
    "batch: batches": (100, lambda server, n: run_batches(server, n, 1)),
    "batch: files, listed in pages": (500, page_through_files),
    "tree: prefixes": (1000, grow_tree),
    "connections: streams": (1000, stream_at_once),
    "connections: leaving the queue": (1000, lambda server, n: abandon(server, n, by_id=False)),
    "connections: aborted by id": (1000, lambda server, n: abandon(server, n, by_id=True)),
}


def measure(binary: Path, model: Path, work: Work, size: int) -> float:
    with serving_folder(binary, model, *FLAGS.split()) as server:
        server.reply(CHAT, dict(messages=HELLO, max_tokens=2, n=64))  # touches every slot
        before = server.cpu_seconds()
        work(server, size)
        return server.cpu_seconds() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    options = parser.parse_intermixed_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    print("| Input | Size | CPU, ms | At ten times the size | Ratio |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model.write_model(Path(folder, "model"), tiny_model.NARROW, context=0)
        (model / "config.json").write_text(json.dumps(CONFIG))
        for name, (usual, work) in CASES.items():
            if any(word in name for word in options.words or [""]):
                size = round(usual * options.scale)
                small, large = (
                    1000 * measure(options.binary, model, work, n) for n in (size, 10 * size)
                )
                print(
                    f"| {name} | {size:,} | {small:,.0f} | {large:,.0f} | {large / small:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
