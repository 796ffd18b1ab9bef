"""Runs schemathesis against the /openapi.json of a tiny model's server.

    .venv/bin/python bench/generated_requests.py build/sapwood [--examples 100] [--seed 1]

A generated field may be any URL, hub id or path. So this moves into a network namespace that has
only loopback, keeps the server's home and files in a temporary folder, and enables no cache store.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tiny_model
from dummy_server import Server, serving_folder

KEY = "generated"
# After these, requests wait by design, so they go last.
HOLDING_PATHS = "^/(pause_generation|release_memory_occupation)$"
WRITING_PATHS = "^/start_profile$"  # to any folder that the request names
# The document gives the types of the main fields, but not their ranges, nor that null means absent.
UNDESCRIBED = "negative_data_rejection,positive_data_acceptance"


def enter_namespace() -> None:
    """Runs this program again, inside."""
    setup = 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@" --isolated'
    words = ["unshare", "--map-root-user", "--net", "sh", "-c", setup, "sh", sys.executable]
    os.execvp("unshare", [*words, *sys.argv])


def generate(server: Server, options: argparse.Namespace, *choice: str) -> None:
    words = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *choice]
    words += [f"--header=Authorization: Bearer {KEY}", "--request-timeout=120", "--warnings=off"]
    words += ["--checks=all", f"--exclude-checks={UNDESCRIBED}", "--suppress-health-check=all"]
    words += [f"--phases={options.phases}", f"--seed={options.seed}", "--generation-database=none"]
    subprocess.run([*words, f"--max-examples={options.examples}"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda path: Path(path).resolve())
    parser.add_argument("--examples", type=int, default=100, help="for each operation")
    parser.add_argument("--phases", default="examples,coverage,fuzzing,stateful")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated:
        enter_namespace()
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if routes:
        raise SystemExit("this network has a way out")

    with tempfile.TemporaryDirectory(prefix="sapwood-generated-") as folder:
        os.chdir(folder)
        for name in list(os.environ):
            if name.upper().endswith("_PROXY") or name.startswith(("HF_", "HUGGING", "XDG_")):
                del os.environ[name]
        os.environ.update(HOME=folder, TMPDIR=folder, HF_HUB_OFFLINE="1")
        model = tiny_model.write_model(Path(folder, "model"), tiny_model.NARROW, context=128)
        flags = "--device=cpu --threads=1 --max-total-tokens=4096 --enable-lora --enable-metrics"
        with serving_folder(options.binary, model, *flags.split(), f"--api-key={KEY}") as server:
            generate(server, options, f"--exclude-path-regex={HOLDING_PATHS}|{WRITING_PATHS}")
            assert server.call("/health_generate")[0] == 200, "the server no longer generates"
            generate(server, options, f"--include-path-regex={HOLDING_PATHS}")
        assert server.process.returncode == 0, f"exit status {server.process.returncode}"


if __name__ == "__main__":
    main()
