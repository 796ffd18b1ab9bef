"""Measures ranks of one thread each against one rank with as many threads, on the CPU.

    python bench/ranks.py CONFIG.json 512/1x1 16/64x1 ... [--ranks 2] [--mode tp] [--nodes 2]

A workload is input and output tokens, times the requests that are sent at once. Weights are random.
The two servers take turns, so that both meet the same noise.
"""

import argparse
import json
from pathlib import Path

from deterministic import workload
from dummy_server import serving


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what dividing a model costs.")
    parser.add_argument("config", type=Path)
    parser.add_argument("workloads", type=workload, nargs="+")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--mode", choices=["tp", "pp", "dcp"], default="tp")
    parser.add_argument("--nodes", type=int, default=1, help="processes of the ranks, on loopback")
    parser.add_argument("--binary", type=Path, default=Path("build/sapwood"))
    parser.add_argument("--rounds", type=int, default=3, help="of each workload; the best counts")
    arguments = parser.parse_args()

    config, ranks = json.loads(arguments.config.read_text()), arguments.ranks
    flags = "--device=cpu", "--max-total-tokens=8192"
    modes = ["tp", "dcp"] if arguments.mode == "dcp" else [arguments.mode]
    sizes = [f"--{mode}-size={ranks}" for mode in modes]
    with (
        serving(arguments.binary, config, *flags, f"--threads={ranks}") as whole,
        serving(
            arguments.binary, config, *flags, "--threads=1", *sizes, nodes=arguments.nodes
        ) as divided,
    ):
        print(f"| Workload | One rank, tokens/s | {ranks} ranks | Ratio |\n|---|--:|--:|--:|")
        for inputs, outputs, requests in arguments.workloads:
            rounds = [
                [
                    server.measure(inputs, outputs, requests, requests)["duration_s"]
                    for server in (whole, divided)
                ]
                for _ in range(arguments.rounds)
            ]
            one, many = (min(seconds) for seconds in zip(*rounds, strict=True))
            tokens = requests * (outputs if outputs > 1 else inputs)
            rates = f"{tokens / one:,.1f} | {tokens / many:,.1f}"
            print(f"| {requests} of {inputs}/{outputs} | {rates} | {one / many:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
