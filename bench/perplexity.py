"""Perplexity of a model on a text, for comparing quantization schemes.

    bench/perplexity.py TEXT MODEL [FLAGS OF sapwood serve...]

The start of the text is cut into windows, and each is scored from its second token on.
"""

import argparse
import json
import math
import socket
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url: str, **body: object) -> Any:
    headers = {"Content-Type": "application/json"}
    with LOCAL.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)


def wait_until_healthy(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        try:
            with LOCAL.open(f"{url}/health"):
                return
        except OSError:
            time.sleep(0.1)
    raise SystemExit("the server did not start")


def measure(url: str, text: str, windows: int, window_tokens: int) -> tuple[float, int]:
    tokens = post(f"{url}/tokenize", prompt=text)["tokens"][: windows * window_tokens]
    scores: list[float] = []
    for start in range(0, len(tokens), window_tokens):
        reply = post(
            f"{url}/generate",
            input_ids=tokens[start : start + window_tokens],
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=0,
        )
        scores += [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
    return math.exp(-sum(scores) / len(scores)), len(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=Path)
    parser.add_argument("model")
    parser.add_argument("--binary", default="build/sapwood")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--window-tokens", type=int, default=512)
    arguments, flags = parser.parse_known_args()

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [arguments.binary, "serve", arguments.model, "--port", str(port)]
    with subprocess.Popen([*command, "--log-level", "warning", *flags]) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            wait_until_healthy(server, url)
            text = arguments.text.read_text()
            perplexity, count = measure(url, text, arguments.windows, arguments.window_tokens)
            print(f"perplexity {perplexity:.3f} over {count} tokens")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
