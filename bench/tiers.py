"""Prints the server's figures for tiers and disaggregation, against baselines of the same run.

    python bench/tiers.py host MODEL [FLAGS]    a host hit, and what writing through costs
    python bench/tiers.py file MODEL [FLAGS]    a hit from the file store after a restart
    python bench/tiers.py pair MODEL [FLAGS]    what disaggregation adds to a first token

The flags go to the server, which SAPWOOD names (default: build/sapwood). Prompts are random ids.
"""

import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

SAPWOOD = os.environ.get("SAPWOOD", "build/sapwood")
HOST_PREFIX = 16384
FILE_PREFIX = 4096
DEVICE_TOKENS = 32768
TIERED = ["--enable-hierarchical-cache"]


def read(url: str, body: object = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return str(response.read().decode())


def is_ready(url: str, host_tokens: int) -> bool:
    try:
        pinned = re.search(r"hicache_host_total_tokens{.*} (.*)", read(f"{url}/metrics"))
    except OSError:
        return False
    return (float(pinned[1]) if pinned else 0) >= host_tokens


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextmanager
def serve(flags: list[str], host_tokens: int = 0) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [SAPWOOD, "serve", *flags, "--port", str(port), "--enable-metrics"]
    with subprocess.Popen([*command, "--log-level", "warning"]) as process:
        try:
            while not is_ready(url, host_tokens):
                if process.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(0.02)
            yield url
        finally:
            process.terminate()


def first_token_seconds(url: str, seed: int, prefix: int, tier: str | None) -> float:
    """Of a prompt with one token after its prefix, which must all come from `tier`."""
    prompt = random.Random(seed).choices(range(1000, 30000), k=prefix + 1)
    began = time.perf_counter()
    reply = read(f"{url}/generate", dict(input_ids=prompt, sampling_params=dict(max_new_tokens=1)))
    seconds = time.perf_counter() - began
    hits = json.loads(reply)["meta_info"]["cached_tokens_details"]
    assert {name: count for name, count in hits.items() if count} == (
        {tier: prefix} if tier else {}
    ), hits
    return seconds


def report(name: str, cold: float, hit: float) -> None:
    print(f"{name}: cold {1e3 * cold:.1f} ms, hit {1e3 * hit:.1f} ms, {cold / hit:.1f}x")


def throughput(url: str) -> float:
    """Mostly prefill, which writes the most pages in a second."""
    workload = "--input-len 1024 --output-len 16 --num-prompts 180 --max-concurrency 30"
    command = [SAPWOOD, "bench", "--url", url, "--json", *workload.split()]
    return float(json.loads(subprocess.check_output(command))["output_tokens_per_s"])


def measure_host(flags: list[str]) -> None:
    flags = [*flags, "--max-total-tokens", str(DEVICE_TOKENS)]
    with serve(flags) as url:
        cold = min(first_token_seconds(url, seed, HOST_PREFIX, None) for seed in range(3))
        plain = throughput(url)
    with serve(flags + TIERED, 2 * DEVICE_TOKENS) as url:
        for seed in range(3):  # in turn, each evicts what the one after it needs
            first_token_seconds(url, seed, HOST_PREFIX, None)
        hits = [first_token_seconds(url, turn % 3, HOST_PREFIX, "host") for turn in range(6)]
        tiered = throughput(url)
    report(f"host, {HOST_PREFIX} tokens", cold, statistics.median(hits))
    print(f"no reuse: {plain:.1f} tok/s, with tiers {tiered:.1f}, {1 - tiered / plain:.2%} lost")


def drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_file(flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = [*flags, *TIERED, "--max-total-tokens", str(2 * FILE_PREFIX)]
        flags += ["--hicache-storage-backend", "file"]
        flags += ["--hicache-storage-prefetch-policy", "wait_complete"]
        flags += [
            "--hicache-storage-backend-extra-config",
            json.dumps({"file_storage_path": folder}),
        ]

        def after_start(tier: str | None) -> float:
            with serve(flags, 2 * FILE_PREFIX) as url:
                first_token_seconds(
                    url, random.getrandbits(32), 256, None
                )  # awaits the fingerprint
                return first_token_seconds(url, 0, FILE_PREFIX, tier)

        cold = after_start(None)
        report(f"file, {FILE_PREFIX} tokens, in the page cache", cold, after_start("storage"))
        drop_from_page_cache(folder)
        report(f"file, {FILE_PREFIX} tokens, from the disk", cold, after_start("storage"))


def measure_pair(flags: list[str]) -> None:
    port = free_port()
    flags = [*flags, "--max-total-tokens", str(2 * FILE_PREFIX)]
    paired = [*flags, "--disaggregation-bootstrap-port", str(port), "--disaggregation-mode"]
    with (
        serve(flags) as alone,
        serve([*paired, "prefill"], 4 * FILE_PREFIX) as prefill,
        serve([*paired, "decode"], 4 * FILE_PREFIX) as decode,
        ThreadPoolExecutor() as pool,
    ):

        def through_pair(room: int) -> float:
            prompt = random.Random(room).choices(range(1000, 30000), k=FILE_PREFIX)
            body = dict(input_ids=prompt, sampling_params=dict(max_new_tokens=1))
            room_fields = dict(bootstrap_host="127.0.0.1", bootstrap_port=port, bootstrap_room=room)
            began = time.perf_counter()
            other = pool.submit(read, f"{prefill}/generate", {**body, **room_fields})
            reply = json.loads(read(f"{decode}/generate", {**body, **room_fields}))
            seconds = time.perf_counter() - began
            other.result()
            assert reply["meta_info"]["transferred_tokens"] >= FILE_PREFIX - 256
            return seconds

        rounds = [
            (first_token_seconds(alone, seed, FILE_PREFIX - 1, None), through_pair(seed))
            for seed in range(5)
        ]
    one, two = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"one server {1e3 * one:.1f} ms, a pair {1e3 * two:.1f} ms, {two / one - 1:.0%} added")


if __name__ == "__main__":
    MEASURES = dict(host=measure_host, file=measure_file, pair=measure_pair)
    if len(sys.argv) < 3 or sys.argv[1] not in MEASURES:
        sys.exit(__doc__)
    MEASURES[sys.argv[1]](sys.argv[2:])
