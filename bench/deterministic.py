"""Measures the throughput that --enable-deterministic-inference costs.

    python bench/deterministic.py CONFIG.json 128/256x1 128/128x1024 ... [--binary build/sapwood]

A workload is input and output tokens, times the requests that are sent at once. Weights are random.
"""

import argparse
import json
import re
from pathlib import Path

from dummy_server import serving


def workload(text: str) -> tuple[int, int, int]:
    inputs, outputs, requests = map(int, re.split("[/x]", text))
    return inputs, outputs, requests


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the cost of deterministic inference.")
    parser.add_argument("config", type=Path)
    parser.add_argument("workloads", type=workload, nargs="+")
    parser.add_argument("--binary", type=Path, default=Path("build/sapwood"))
    parser.add_argument("--rounds", type=int, default=2, help="of each workload; the best counts")
    arguments = parser.parse_args()

    def measure(*flags: str) -> list[float]:
        config = json.loads(arguments.config.read_text())
        with serving(arguments.binary, config, *flags) as server:
            return [
                min(
                    server.measure(inputs, outputs, requests, requests)["duration_s"]
                    for _ in range(arguments.rounds)
                )
                for inputs, outputs, requests in arguments.workloads
            ]

    rows = zip(
        arguments.workloads, measure(), measure("--enable-deterministic-inference"), strict=True
    )
    print("| Workload | Tokens/s | Deterministic | Cost |\n|---|--:|--:|--:|")
    for (inputs, outputs, requests), usual, fixed in rows:
        tokens = requests * (outputs if outputs > 1 else inputs)
        rates = f"{tokens / usual:,.1f} | {tokens / fixed:,.1f}"
        print(f"| {requests} of {inputs}/{outputs} | {rates} | {1 - usual / fixed:.1%} |")


if __name__ == "__main__":
    main()
