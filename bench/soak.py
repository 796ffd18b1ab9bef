"""Runs mixed requests against a tiny model with a small cache, and checks what they leave behind.

    python3 bench/soak.py build/sapwood --requests 100000 [--device cuda] [-- SERVER FLAGS]

It needs only the standard library. It prints its figures, and fails at the first broken promise.
The seed fixes every request; how they interleave differs from run to run.
"""

import argparse
import http.client
import json
import os
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import tiny_model
from dummy_server import PATIENCE_SECONDS, Server, exchange, serving_folder
from soak_traffic import ADAPTERS, GENERATE, Choice, Request, Traffic, read_choices

CLIENTS = 16
POOL_TOKENS = 768
STORE_BYTES = 8 << 20
ROUNDS = 20
WARM_ROUNDS = 10  # in which caches, graphs and the allocator's arenas fill
MOST_GROWTH_KIB = 4096


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    answers: dict[int, list[Choice]] = field(default_factory=dict)  # a sample, by request


class Client:
    """Sends its requests one after another, on one connection until it hangs up."""

    def __init__(self, server: Server, traffic: Traffic, folder: Path, stride: int) -> None:
        self._connection = server.connect()
        self._traffic, self._folder, self._stride = traffic, folder, stride
        self.tally = Tally()

    def run(self, numbers: range) -> None:
        with closing(self._connection):
            for number in numbers:
                request = self._traffic.request(number)
                try:
                    choices = self._send(request)
                except Exception as error:
                    error.add_note(f"request {number}, {request.fate}: {request.body()}"[:2000])
                    raise
                self._count(request, choices)
                if choices and number % self._stride == 0:
                    self.tally.answers[number] = choices

    def _count(self, request: Request, choices: list[Choice]) -> None:
        features = dict(
            streamed=request.stream,
            grammar=request.pattern,
            image=request.image,
            adapter=request.adapter,
            retracted=any(choice.retractions for choice in choices),
        )
        self.tally.counts.update([request.fate, *(name for name, has in features.items() if has)])

    def _send(self, request: Request) -> list[Choice]:
        if request.fate.startswith("left"):
            self._leave(request)
        elif request.fate == "aborted":
            self._abort(request)
        elif request.fate == "refused":
            self._post(request.path, request.body(), 400)
        elif request.fate == "paused":
            self._post("/pause_generation", dict(mode="retract"))
            self._post("/flush_cache", {}, 200, 400)  # another client may have continued
            self._post("/continue_generation", {})
            return self._ask(request)
        elif request.fate == "answered by a passing adapter":
            name, path = request.fields["rid"], self._folder / str(request.adapter)
            self._post("/load_lora_adapter", dict(lora_name=name, lora_path=str(path)))
            choices = self._ask(replace(request, adapter=name))
            self._post("/unload_lora_adapter", dict(lora_name=name))
            return choices
        else:
            return self._ask(request)
        return []

    def _post(self, path: str, body: object, *statuses: int) -> bytes:
        status, content = exchange(self._connection, path, body)
        assert status in (statuses or [200]), f"{path} answered {status}: {content[:500]!r}"
        return content

    def _ask(self, request: Request) -> list[Choice]:
        choices = read_choices(request, self._post(request.path, request.body()))
        assert all(choice.finishes != ["abort"] for choice in choices), "no one aborted it"
        return choices

    def _begin(self, request: Request) -> http.client.HTTPResponse:
        self._connection.request("POST", request.path, json.dumps(request.body()).encode())
        response = self._connection.getresponse()
        assert response.status == 200, response.read()
        return response

    def _leave(self, request: Request) -> None:
        if request.fate == "left while reading":
            with self._begin(request) as response:
                response.read(1)
        else:
            content = json.dumps(request.body()).encode()
            sent = content[:-5] if request.fate == "left while sending" else content
            headers = {"Content-Length": str(len(content))}
            self._connection.request("POST", request.path, sent, headers)
            time.sleep(len(content) % 8 / 1000)
        self._connection.close()

    def _abort(self, request: Request) -> None:
        response = self._begin(request)
        host, port = self._connection.host, self._connection.port
        with closing(http.client.HTTPConnection(host, port, PATIENCE_SECONDS)) as other:
            assert exchange(other, "/abort_request", dict(rid=request.fields["rid"]))[0] == 200
        read_choices(request, response.read())


def wait_until(condition: Callable[[], bool], promise: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"never true: {promise}"
        time.sleep(0.01)


def metric(server: Server, name: str, label: str = "") -> int:
    lines = re.findall(rf"^sglang:{name}\{{.*", server.call("/metrics")[1].decode(), re.M)
    return round(sum(float(line.split()[-1]) for line in lines if label in line))


def wait_until_idle(server: Server) -> None:
    def holds_nothing() -> bool:
        load = server.reply("/v1/loads")["loads"][0]
        return not any(load[f"num_{n}"] for n in ("running_reqs", "waiting_reqs", "total_tokens"))

    wait_until(holds_nothing, "with no client, no request is open and no page is held")


def run_rounds(server: Server, clients: list[Client], requests: int) -> list[int]:
    """Returns the server's anonymous memory after each round, in KiB."""
    memory = []
    with ThreadPoolExecutor(len(clients)) as pool:
        for index in range(ROUNDS):
            numbers = range(requests * index // ROUNDS, requests * (index + 1) // ROUNDS)
            shares = [numbers[first :: len(clients)] for first in range(len(clients))]
            list(pool.map(Client.run, clients, shares))
            wait_until_idle(server)
            memory.append(server.status("RssAnon"))
    return memory


def check_memory(memory: list[int], requests: int) -> None:
    warm = memory[WARM_ROUNDS - 1 :]
    slope = statistics.linear_regression(range(len(warm)), warm).slope * 1024 * ROUNDS / requests
    print("memory after each round, MiB:", *(f"{kib / 1024:.1f}" for kib in memory))
    print(f"growth over the second half: {warm[-1] - warm[0]} KiB, {slope:.1f} bytes a request")
    is_sanitized = "SAPWOOD_SANITIZER" in os.environ  # which holds on to freed memory
    assert is_sanitized or warm[-1] - warm[0] <= MOST_GROWTH_KIB, "memory grows"


def check_pages(server: Server, store: Path) -> None:
    """A page that is neither free nor a prefix counts as held, so these figures cover them all."""
    wait_until(lambda: server.call("/flush_cache")[0] == 200, "the cache can be flushed")
    load = server.reply("/v1/loads")["loads"][0]
    assert load["num_used_tokens"] == load["num_cached_tokens"] == 0, f"pages are lost: {load}"
    wait_until(lambda: metric(server, "hicache_host_used_tokens") == 0, "all host pages are free")
    stored = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
    assert stored <= STORE_BYTES, f"the store holds {stored} bytes"
    whole = dict(input_ids=[5] * POOL_TOKENS, sampling_params=dict(max_new_tokens=1))
    assert server.reply(GENERATE, whole)["meta_info"]["completion_tokens"] == 1
    print("pages: all free on the device and the host; one prompt then takes the whole pool")


def check_coverage(server: Server, counts: Counter[str]) -> None:
    hits = {
        tier: metric(server, "cached_tokens_total", f'"{tier}"')
        for tier in ("device", "host", "storage")
    }
    print("requests:", ", ".join(f"{name} {count}" for name, count in counts.most_common()))
    print("tokens generated:", metric(server, "generation_tokens_total"))
    print("prompt tokens from each tier:", hits)
    assert all(hits.values()) and counts["retracted"], "too few requests to reach every path"


def check_answers(solo: Server, traffic: Traffic, answers: dict[int, list[Choice]]) -> None:
    def alone(request: Request) -> list[Choice]:
        request = replace(request, stream=False, fields={})
        return read_choices(request, solo.call(request.path, request.body())[1])

    # Equal answers prove little unless every part of a request has a say in them.
    settings = dict(max_tokens=1, temperature=0)
    probe = Request(GENERATE, "a" * 150, settings, logprobs=True, image=traffic.images[0])
    others = [replace(probe, text="b" + probe.text[1:]), replace(probe, image=traffic.images[1])]
    others += [replace(probe, adapter=name) for name in ADAPTERS]
    assert all(alone(other) != alone(probe) for other in others), "the model ignores its input"

    for number, choices in sorted(answers.items()):
        expected = alone(traffic.request(number))
        assert choices == expected, f"request {number} gave {choices}, and alone {expected}"
    print(f"answers: {len(answers)} sampled, all equal to solo runs in text, logprobs and finish")


def cramped_flags(store: Path) -> list[str]:
    settings = dict(file_storage_path=str(store), max_size=STORE_BYTES, prefetch_threshold=16)
    return [
        f"--max-total-tokens={POOL_TOKENS}",
        "--max-running-requests=8",
        "--chunked-prefill-size=128",
        "--schedule-conservativeness=0.1",
        "--max-device-loras=2",
        "--image-cache-tokens=64",
        "--enable-cpu-overlap-schedule",
        "--enable-metrics",
        "--enable-hierarchical-cache",
        "--hicache-ratio=4",
        "--hicache-storage-backend=file",
        f"--hicache-storage-backend-extra-config={json.dumps(settings)}",
    ]


def soak(server: Server, traffic: Traffic, folder: Path, requests: int, samples: int) -> Tally:
    clients = [Client(server, traffic, folder, max(requests // samples, 1)) for _ in range(CLIENTS)]
    files = server.open_files()
    began = time.monotonic()
    memory = run_rounds(server, clients, requests)
    print(f"{requests} requests in {time.monotonic() - began:.0f} s, from {CLIENTS} clients")
    total = Tally()
    for client in clients:
        total.counts += client.tally.counts
        total.answers |= client.tally.answers
    check_coverage(server, total.counts)
    check_memory(memory, requests)
    check_pages(server, folder / "store")
    wait_until(lambda: server.open_files() <= files, "as few files are open as at the start")
    print(f"open files: at most {files}, as at the start; CPU time: {server.cpu_seconds():.1f} s")
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("flags", nargs="*", help="for both servers, after --")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--samples", type=int, default=5000, help="requests to run again, alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_intermixed_args()

    traffic = Traffic(options.seed)
    shape = tiny_model.WIDE if options.device == "cuda" else tiny_model.NARROW
    with tempfile.TemporaryDirectory(prefix="sapwood-soak-") as name:
        folder = Path(name)
        model = tiny_model.write_model(folder / "model", shape, context=1024)
        common = [f"--device={options.device}", "--enable-deterministic-inference", "--lora-paths"]
        for adapter, rank in ADAPTERS.items():
            common.append(f"{adapter}={tiny_model.write_adapter(folder / adapter, shape, rank)}")
        common += ["--random-seed=0", *options.flags]

        cramped = cramped_flags(folder / "store")
        with serving_folder(options.binary, model, *cramped, *common) as server:
            tally = soak(server, traffic, folder, options.requests, options.samples)
        assert server.process.returncode == 0, f"exit status {server.process.returncode}"
        plain = "--disable-radix-cache", "--max-running-requests=1", "--max-total-tokens=1024"
        with serving_folder(options.binary, model, *plain, *common) as solo:
            check_answers(solo, traffic, tally.answers)


if __name__ == "__main__":
    main()
