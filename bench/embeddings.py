"""Compares sentences embedded a second with sentence-transformers, which must be installed.

    python bench/embeddings.py [MODEL] [--binary build/sapwood] [--threads 2] [--sentences 1024]

Both get the same texts of mixed length, the same threads and their own default types, and take
turns. Sapwood's time runs from the request's first byte to the decoded vectors. The library sorts
the texts by length, so it pads little; it is measured at each of --batch-sizes and at each of
--peer-dtypes. Each figure is the best of the rounds.
"""

import argparse
import base64
import importlib
import json
import os
import random
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
WORDS = (
    "the a of and in to that is was for with tree water forest root leaf grows carries between "
    "summer winter narrow ancient photosynthesis cambium measured scientists, however. Norway 1874"
)


def make_texts(count: int) -> list[str]:
    """Mostly sentences, with a tail of paragraphs."""
    rng = random.Random(0)
    lengths = [min(int(rng.lognormvariate(2.9, 0.7)) + 1, 160) for _ in range(count)]
    return [" ".join(rng.choices(WORDS.split(), k=length)) for length in lengths]


def post(url: str, texts: list[str]) -> Any:
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
    with OPENER.open(urllib.request.Request(url, body)) as response:
        return json.load(response)


def embed(url: str, texts: list[str]) -> Vectors:
    items = post(url, texts)["data"]
    return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])


def wait_for(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        try:
            post(url, ["ready"])
            return
        except OSError:
            time.sleep(0.05)
    raise SystemExit("the server did not start")


def load_peers(arguments: argparse.Namespace) -> dict[str, Callable[[list[str]], Vectors]]:
    importlib.import_module("torch").set_num_threads(arguments.threads)
    library = importlib.import_module("sentence_transformers")
    peers: dict[str, Callable[[list[str]], Vectors]] = {}
    for dtype in arguments.peer_dtypes:
        model = library.SentenceTransformer(
            arguments.model, device=arguments.device, model_kwargs={"dtype": dtype}
        )
        for size in arguments.batch_sizes:
            peers[f"{dtype}, batches of {size}"] = partial(model.encode, batch_size=size)
    return peers


def compare(url: str, arguments: argparse.Namespace) -> None:
    texts = make_texts(arguments.sentences)
    tokens = post(url, texts)["usage"]["prompt_tokens"]
    rivals = load_peers(arguments) | {"Sapwood": partial(embed, url)}
    rates = dict.fromkeys(rivals, 0.0)
    vectors: dict[str, Vectors] = {}
    for _ in range(arguments.rounds):
        for name, run in rivals.items():
            start = time.perf_counter()
            vectors[name] = run(texts)
            rates[name] = max(rates[name], len(texts) / (time.perf_counter() - start))
    print(f"{len(texts)} texts of {tokens / len(texts):.1f} tokens on average")
    first = next(iter(vectors.values()))
    for name, rate in rates.items():
        error = np.abs(vectors[name] - first).max()
        ratio = rates["Sapwood"] / rate
        print(f"{name:26} {rate:8.0f} /s   Sapwood {ratio:.2f}x   off the first by {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--binary", default="build/sapwood")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--sentences", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32])
    parser.add_argument("--peer-dtypes", nargs="+", default=["float32", "bfloat16"])
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [arguments.binary, "serve", arguments.model, "--is-embedding", f"--port={port}"]
    command += [f"--device={arguments.device}", f"--threads={arguments.threads}"]
    url = f"http://127.0.0.1:{port}/v1/embeddings"
    with subprocess.Popen([*command, "--log-level=warning"]) as server:
        try:
            wait_for(server, url)
            compare(url, arguments)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
