"""Measures the HTTP layer's share of the server's CPU time with 1,000 open streams.

    python bench/streams.py TOKENIZER [--binary build/sapwood] [--streams 1000] [--seconds 5]

The model is a tiny Llama with random weights and the vocabulary of TOKENIZER, a folder with a
tokenizer.json. Every stream is a /v1/completions request that gets an event for each token. Once
all of them decode, the kernel's count of each thread's time is read at both ends of a window. The
thread named "http" writes the events and does all socket calls, so its system time counts too.
"""

import argparse
import json
import resource
import selectors
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections import Counter
from pathlib import Path

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
CONTEXT_TOKENS = 4096


def write_config(folder: Path, tokenizer: Path, width: int) -> None:
    file = json.loads((tokenizer / "tokenizer.json").read_text(encoding="utf-8"))
    config = dict(
        model_type="llama",
        vocab_size=len(file["model"]["vocab"]) + len(file["added_tokens"]),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=2,
        num_attention_heads=width // 32,
        num_key_value_heads=1,
        max_position_embeddings=CONTEXT_TOKENS,
    )
    (folder / "config.json").write_text(json.dumps(config))


def generated_tokens(port: int) -> float:
    with OPENER.open(f"http://127.0.0.1:{port}/metrics") as response:
        lines = response.read().decode().splitlines()
    return sum(
        float(line.split()[-1])
        for line in lines
        if line.startswith("sglang:generation_tokens_total")
    )


def wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        try:
            generated_tokens(port)
            return
        except OSError:
            time.sleep(0.05)
    raise SystemExit("the server did not start")


def thread_nanoseconds(process_id: int) -> Counter[str]:
    times: Counter[str] = Counter()
    for task in Path(f"/proc/{process_id}/task").iterdir():
        name = (task / "comm").read_text().strip()
        times[name] += int((task / "schedstat").read_text().split()[0])
    return times


def open_stream(port: int, number: int) -> socket.socket:
    body = dict(prompt=[number % 100 + 10] * 8, max_tokens=CONTEXT_TOKENS, ignore_eos=True)
    content = json.dumps(body | dict(stream=True, temperature=0))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    link = socket.create_connection(("127.0.0.1", port))
    link.sendall(f"{head}\r\n\r\n{content}".encode())
    return link


def read_events(selector: selectors.BaseSelector) -> Counter[int]:
    """The events that have arrived, by socket."""
    events: Counter[int] = Counter()
    for key, _ in selector.select():
        data = key.data.recv(1 << 20)
        if not data.removeprefix(b"HTTP/1.1 200") or b"[DONE]" in data or b'"error"' in data:
            raise SystemExit(f"a stream ended; try fewer --seconds\n{data[-300:]!r}")
        events[key.fd] = data.count(b"data: ")
    return +events


def measure(process_id: int, port: int, streams: int, seconds: float) -> None:
    with selectors.DefaultSelector() as selector:
        links = [open_stream(port, number) for number in range(streams)]
        for link in links:
            selector.register(link, selectors.EVENT_READ, link)
        started: set[int] = set()
        while len(started) < streams:
            started.update(read_events(selector))
        tokens, before = -generated_tokens(port), thread_nanoseconds(process_id)
        events, deadline = 0, time.monotonic() + seconds
        while time.monotonic() < deadline:
            events += read_events(selector).total()
        times = thread_nanoseconds(process_id) - before
        tokens += generated_tokens(port)
        for link in links:
            link.close()
    print(f"{streams} streams, {tokens / seconds:,.0f} tokens/s, {events / seconds:,.0f} events/s")
    print(f"HTTP thread: {times['http'] / events / 1000:.1f} us an event")
    print(f"other threads: {(times.total() - times['http']) / tokens / 1000:.1f} us a token")
    print(f"share of HTTP: {times['http'] / times.total():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--binary", default="build/sapwood")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--width", type=int, default=64, help="of the model")
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), arguments.tokenizer, arguments.width)
        flags = dict(
            port=port,
            device="cpu",
            threads=1,  # a pool's spinning would count as work
            load_format="dummy",
            tokenizer_path=arguments.tokenizer,
            max_running_requests=arguments.streams,
            chunked_prefill_size=2 * arguments.streams,
            max_total_tokens=arguments.streams * CONTEXT_TOKENS,
            log_level="warning",
        )
        command = [arguments.binary, "serve", folder, "--enable-metrics"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with subprocess.Popen(command) as server:
            try:
                wait_for(server, port)
                measure(server.pid, port, arguments.streams, arguments.seconds)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
