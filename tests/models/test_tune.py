"""`sapwood tune` writes a table that the next server follows."""

import json
import subprocess

import oracle
from support import server
from test_expert_families import make

CUDA = ("cuda", "bfloat16")


def tune(*words):
    command = [str(word) for word in (server.BINARY, "tune", *words)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_cpu_has_nothing_to_tune(tmp_path):
    make("qwen3_moe", tmp_path)
    tables = tmp_path / "tables"
    assert "nothing to tune" in tune(tmp_path, "--device", "cpu", "--tuning-path", tables)
    assert not tables.exists()


def test_a_server_follows_a_table_and_survives_any(tmp_path):
    make("gpt_oss", tmp_path, num_experts_per_tok=8)
    flags = ["--tuning-path", tmp_path / "tables", "--log-level", "debug"]
    judge = oracle.Oracle(tmp_path, CUDA[1])

    def serve():
        with oracle.launch(tmp_path, CUDA, *flags) as running:
            judge.check(running, [oracle.prompt(150)])
            return running.log()

    assert "as modeled" in serve()
    tune(tmp_path, *flags, "--chunked-prefill-size", 256)
    [path] = (tmp_path / "tables").rglob("*.json")
    assert "as tuned" in serve()

    # The first kernel does not exist, and the second cannot take a whole prompt.
    kernels = [dict(from_tokens=1, kernel="unheard_of"), dict(from_tokens=2, kernel="gemv")]
    path.write_text(json.dumps(dict(version=1, kernels=kernels)))
    assert "as tuned" in serve()
    path.write_text(json.dumps(dict(version=2, kernels=kernels)))
    assert "run `sapwood tune` to replace it" in serve()
