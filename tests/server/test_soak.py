"""The short form of bench/soak.py."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import server

SOAK = Path(__file__).parents[2] / "bench/soak.py"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_mixed_requests_leave_nothing_behind_and_get_the_answers_of_solo_runs(device):
    if device == "cuda" and not Path("/dev/nvidiactl").exists():
        pytest.skip("needs a GPU")
    options = ["--requests=2000", "--samples=500", f"--device={device}"]
    subprocess.run([sys.executable, SOAK, server.BINARY, *options], check=True)
