"""Short forms of the trials in bench/, which docs/reliability.md describes."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import server
from support.stores import in_namespace

BENCH = Path(__file__).parents[2] / "bench"


def run(script, *options):
    subprocess.run([sys.executable, BENCH / script, server.BINARY, *options], check=True)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_mixed_requests_leave_nothing_behind_and_get_the_answers_of_solo_runs(device):
    if device == "cuda" and not Path("/dev/nvidiactl").exists():
        pytest.skip("needs a GPU")
    run("soak.py", "--requests=2000", "--samples=500", f"--device={device}", "--", "--threads=1")


def test_generated_requests_get_the_answers_that_openapi_describes():
    in_namespace(["--net"], "true")  # or skips
    run("generated_requests.py", "--examples=3", "--phases=examples,fuzzing")
