"""Measures what a JSON schema, penalties and top-5 logprobs cost a batch that is decoding.

    python bench/constrained.py MODEL TOKENIZER [--binary build/sapwood] [--batch 64]

MODEL is a folder with a config.json; its weights are random. TOKENIZER may have fewer tokens than
the model, whose other ids are then never allowed. Each row is one /v1/completions request with a
batch of prompts. Its step time is the difference between a long and a short run, so that it leaves
out prefill and includes writing the reply.
"""

import argparse
import json
import random
import socket
import subprocess
import time
import urllib.error
import urllib.request
from typing import Any

Fields = dict[str, Any]

PROMPT_TOKENS, SHORT_TOKENS = 128, 16
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "active"],
}
# No output is long enough to reach the list's end.
SCHEMA = {"json_schema": json.dumps({"type": "array", "items": PERSON, "minItems": 40})}
PENALTIES = {"frequency_penalty": 0.1, "presence_penalty": 0.1, "repetition_penalty": 1.1}
LOGPROBS = {"logprobs": 5}
ROWS: dict[str, Fields] = {
    "none": {},
    "penalties": PENALTIES,
    "top-5 logprobs": LOGPROBS,
    "JSON schema": SCHEMA,
    "all three": SCHEMA | PENALTIES | LOGPROBS,
}


def post(url: str, body: Fields) -> tuple[float, Fields]:
    """The seconds until the reply has arrived, and the reply."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, json.dumps(body).encode())
    start = time.perf_counter()
    with opener.open(request) as response:
        content = response.read()
    return time.perf_counter() - start, json.loads(content)


def run(url: str, batch: int, tokens: int, fields: Fields) -> float:
    prompts = [random.choices(range(100, 10000), k=PROMPT_TOKENS) for _ in range(batch)]
    body = {"prompt": prompts, "max_tokens": tokens, "temperature": 1, "ignore_eos": True}
    seconds, reply = post(url, body | fields)
    if reply["usage"]["completion_tokens"] != batch * tokens:
        raise SystemExit("some outputs ended early, so the batch was not full")
    return seconds


def wait_for(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        try:
            run(url, 1, 1, {})
            return
        except (urllib.error.URLError, ConnectionError):
            time.sleep(0.05)
    raise SystemExit("the server did not start")


def print_table(url: str, batch: int, tokens: int) -> None:
    print(f"The first request with the schema takes {run(url, 1, 1, SCHEMA):.2f} s\n")
    print("| Turned on | Step, ms | Tokens/s | Loss |\n|---|--:|--:|--:|")
    steps = {}
    for name, fields in ROWS.items():
        short = min(run(url, batch, SHORT_TOKENS, fields) for _ in range(2))
        step = steps[name] = (run(url, batch, SHORT_TOKENS + tokens, fields) - short) / tokens
        loss = 1 - steps["none"] / step
        print(f"| {name} | {step * 1e3:.2f} | {batch / step:,.0f} | {loss:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the cost of constrained sampling.")
    parser.add_argument("model")
    parser.add_argument("tokenizer")
    parser.add_argument("--binary", default="build/sapwood")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256, help="steps that are timed")
    arguments = parser.parse_args()

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [arguments.binary, "serve", arguments.model, "--port", str(port)]
    command += ["--tokenizer-path", arguments.tokenizer, "--load-format", "dummy"]
    url = f"http://127.0.0.1:{port}/v1/completions"
    with subprocess.Popen([*command, "--log-level", "warning"]) as server:
        try:
            wait_for(server, url)
            print_table(url, arguments.batch, arguments.tokens)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
