"""Prints the tables of docs/speculation.md: speculation as a ratio to plain decoding.

    python bench/speculation.py gpu [--binary build/sapwood] [--temperature 0]
    python bench/speculation.py cpu [--model HuggingFaceTB/SmolLM2-1.7B-Instruct] [--rounds 3]

`gpu` runs Llama-3.1-8B's shape on random weights, and measures what a step costs. Greedy outputs
repeat, so NGRAM is useless only at temperature 1. Sampled ones share their noise with a draft
model's, so those are useless only at 0. `cpu` runs real models, with servers taking turns.
"""

import argparse
import json
import random
import re
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))
LLAMA_8B = dict(
    model_type="llama",
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    num_hidden_layers=32,
    vocab_size=128256,
    max_position_embeddings=131072,
    rope_theta=5e5,
)
EAGLE3_HEAD = LLAMA_8B | dict(num_hidden_layers=1, draft_vocab_size=32000)
LLAMA_1B = LLAMA_8B | dict(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True
)
BATCHES = [(1, 128), (1, 8192), (16, 128), (256, 128)]  # requests, and the prompt of each

PASSAGE = (
    "The old ferry crossed the estuary four times a day, and its timetable had not changed in "
    "thirty years. Farmers used the first crossing to bring their produce to the market, children "
    "took the second to school, and the last was usually empty except for the mail. When the new "
    "bridge opened, everyone expected the service to end within a season. Instead, visitors began "
    "to arrive who wanted nothing more than to stand at the rail and watch the herons, and by the "
    "following summer the company had to buy a second boat."
)
TASKS = {
    "copying a passage": f"Repeat this text exactly, word for word:\n\n{PASSAGE}",
    "chatting": "Explain how a bicycle's gears work, and when a rider should change them.",
}


@dataclass(frozen=True)
class Timing:
    seconds: float
    tokens: float  # of each request
    steps: float

    def __sub__(self, other: "Timing") -> "Timing":
        return Timing(
            self.seconds - other.seconds, self.tokens - other.tokens, self.steps - other.steps
        )

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def post(url: str, body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json"}
    with LOCAL.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)


@contextmanager
def serving(binary: Path, model: object, *flags: object) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    words = [binary.resolve(), "serve", model, "--port", port, "--log-level", "warning", *flags]
    with subprocess.Popen([str(word) for word in words]) as server:
        try:
            while True:
                try:
                    LOCAL.open(f"{url}/health").close()
                    break
                except (urllib.error.URLError, ConnectionError):
                    if server.poll() is not None:
                        raise SystemExit("the server did not start") from None
                    time.sleep(0.02)
            yield url
        finally:
            server.terminate()


def generate(url: str, prompts: dict[str, Any], **settings: object) -> Timing:
    start = time.perf_counter()
    replies = post(f"{url}/generate", prompts | dict(sampling_params=settings))
    seconds = time.perf_counter() - start
    infos = [reply["meta_info"] for reply in replies]
    tokens = statistics.mean(info["completion_tokens"] for info in infos)
    steps = max(info.get("spec_verify_ct", info["completion_tokens"] - 1) for info in infos)
    return Timing(seconds, tokens, steps)


def decode(url: str, requests: int, prompt_tokens: int, temperature: float) -> Timing:
    """A long run less a short one, both from cached prompts, after one that warms the server."""
    draw = random.Random(requests)
    prompts = dict(input_ids=[draw.choices(range(99999), k=prompt_tokens) for _ in range(requests)])
    _, short, long = (
        generate(url, prompts, temperature=temperature, max_new_tokens=tokens, ignore_eos=True)
        for tokens in (128, 8, 392)
    )
    return long - short


def print_gpu_table(binary: Path, root: Path, only: str, temperature: float) -> None:
    for name, config in dict(target=LLAMA_8B, head=EAGLE3_HEAD, small=LLAMA_1B).items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config))
    head = ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", root / "head"]
    small = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model", root / "small"]
    tree = ["--speculative-eagle-topk", 4, "--speculative-num-draft-tokens", 8]
    servers: dict[str, list[object]] = {
        "plain": [],
        "EAGLE3, 3 steps, 4 tokens": [*head, "--speculative-num-steps", 3],
        "EAGLE3, 5 steps, top 4, 8 tokens": [*head, "--speculative-num-steps", 5, *tree],
        "EAGLE3, adaptive": [*head],
        "NGRAM, adaptive": ["--speculative-algorithm", "NGRAM"],
        "STANDALONE, adaptive": [*small],
    }
    print("| Server | Batch | Prompt | ms a step | Over plain | Tokens a step |")
    print("|---|--:|--:|--:|--:|--:|")
    plain: dict[tuple[int, int], float] = {}
    for name, flags in servers.items():
        if name != "plain" and not re.search(only, name):
            continue
        with serving(binary, root / "target", "--load-format", "dummy", *flags) as url:
            for batch in BATCHES:
                if batch[0] > 16 and "steps" in name:
                    continue
                timing = decode(url, *batch, temperature)
                step = timing.seconds / timing.steps
                print(
                    f"| {name} | {batch[0]} | {batch[1]:,} | {1000 * step:.2f} "
                    f"| {step / plain.setdefault(batch, step):.3f}× "
                    f"| {timing.tokens / timing.steps:.2f} |",
                    flush=True,
                )


def as_chat(task: str) -> str:
    return f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n"


def reply_to(url: str, task: str) -> Timing:
    text = as_chat(task)
    first, whole = (
        generate(url, dict(text=[text]), temperature=0, max_new_tokens=tokens) for tokens in (1, 97)
    )
    return whole - first


def print_cpu_table(binary: Path, model: str, draft: str, rounds: int, only: str) -> None:
    servers: dict[str, list[object]] = {
        "copying a passage": ["--speculative-algorithm", "NGRAM"],
        "chatting": ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model", draft],
    }
    common = ["--device", "cpu", "--max-total-tokens", 1024]
    print(
        "| Task | Algorithm | Tokens/s | Plain | Ratio | Tokens a step |\n|---|---|--:|--:|--:|--:|"
    )
    for name, flags in servers.items():
        if not re.search(only, name):
            continue
        with ExitStack() as stack:
            urls = [
                stack.enter_context(serving(binary, model, *common, *own)) for own in ([], flags)
            ]
            generate(urls[0], dict(text=[as_chat(TASKS[name])]), max_new_tokens=1)
            reply_to(urls[1], TASKS[name])  # both have now cached the prompt
            pairs = [[reply_to(url, TASKS[name]) for url in urls] for _ in range(rounds)]
        plain, fast = sorted(pairs, key=lambda pair: pair[1].speed / pair[0].speed)[rounds // 2]
        print(
            f"| {name} | {flags[1]} | {fast.speed:.1f} | {plain.speed:.1f} "
            f"| {fast.speed / plain.speed:.2f}× | {fast.tokens / fast.steps:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure speculative decoding.")
    parser.add_argument("device", choices=["gpu", "cpu"])
    parser.add_argument("--binary", type=Path, default=Path("build/sapwood"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--temperature", type=float, default=0, help="on the GPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the tasks or servers to run")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        print_cpu_table(
            arguments.binary, arguments.model, arguments.draft, arguments.rounds, arguments.only
        )
        return
    with tempfile.TemporaryDirectory() as root:
        print_gpu_table(arguments.binary, Path(root), arguments.only, arguments.temperature)


if __name__ == "__main__":
    main()
