"""When open files, disk, memory or the device give out, the cause is named and nothing hangs."""

import json
import os
import resource
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from exchanges import GENERATE, TEXT, body_for, connect, post_bytes
from support import server
from support.server import eventually
from support.stores import in_namespace

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
# The reference back end takes minutes for this step, and so stands for a kernel that never returns.
STUCK_FLAGS = "--device", "ref", "--chunked-prefill-size", 2**15
STUCK_BODY = {"input_ids": [5] * 2**15}


def upload(running, data):
    return running.http.post("/v1/files", data={"purpose": "batch"}, files={"file": data})


def failure(response):
    return response.status_code, response.json()["error"]["message"].rpartition(": ")[2]


def lines(count, body):
    rows = ({"custom_id": str(index), "url": GENERATE, "body": body} for index in range(count))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def run_batch(model, folder, *flags, launcher=()):
    words = [*launcher, server.BINARY, "run-batch", model, "--max-total-tokens", 2**16, *flags]
    words += ["-i", folder / "in.jsonl", "-o", folder / "out.jsonl"]
    return subprocess.run(
        map(str, words), capture_output=True, text=True, timeout=server.PATIENCE_SECONDS
    )


def test_connections_beyond_the_file_limit_get_a_503_and_the_others_carry_on(launch):
    with launch(launcher=["prlimit", "--nofile=64"]) as running:
        with ExitStack() as stack:
            answers = [stack.enter_context(connect(running, HEALTH)).response() for _ in range(300)]
            statuses = [status for status, _, _ in answers]
            assert statuses == sorted(statuses) and 30 < statuses.count(200) < 48
            assert b"limit of 64 open files" in answers[-1][2]
            assert upload(running, b"needs a file").status_code == 200
            running.reply(TEXT, **body_for(TEXT))
        assert 0 < running.log().count("open files") < 30

        def serves_a_new_client():
            with connect(running, HEALTH) as link:
                return link.response()[0] == 200

        eventually(serves_a_new_client)


def test_with_no_descriptor_left_every_client_is_told_so(launch):
    with launch() as running:
        taken = {int(name) for name in os.listdir(f"/proc/{running.process.pid}/fd")}
        running.set_limit(resource.RLIMIT_NOFILE, min(set(range(len(taken) + 1)) - taken))
        assert failure(upload(running, b"x")) == (503, "Too many open files")
        with ExitStack() as stack:
            for _ in range(20):
                status, _, body = stack.enter_context(connect(running, HEALTH)).response()
                assert status == 503 and b"open files" in body
        running.set_limit(resource.RLIMIT_NOFILE, 256)
        assert upload(running, b"x").status_code == 200


@pytest.mark.skipif("SAPWOOD_SANITIZER" in os.environ, reason="a sanitizer opens files too")
@pytest.mark.parametrize("limit", range(4, 9))
def test_a_start_with_too_few_descriptors_says_so(model, limit):
    assert "Too many open files" in server.refusal(model, launcher=["prlimit", f"--nofile={limit}"])


@pytest.fixture
def small_disk(launch, tmp_path):
    """A server whose temporary folder is a disk of 256 KiB, and that folder as seen from here."""
    if os.environ.get("SAPWOOD_SANITIZER") == "thread":
        pytest.skip("TSan fills the temporary folder with a file of its own")
    launcher = in_namespace(["--mount"], f"mount -t tmpfs -o size=256k none {tmp_path}")
    with launch(launcher=launcher, env={"TMPDIR": str(tmp_path)}) as running:
        yield running, Path(f"/proc/{running.process.pid}/root{tmp_path}")


def leave_pages(disk, count):
    (disk / "filler").write_bytes(b"")
    space = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes((space.f_bavail - count) * space.f_bsize))


def free_pages(disk):
    return os.statvfs(disk).f_bavail


def test_an_upload_to_a_full_disk_is_a_507_and_leaves_nothing(small_disk):
    running, disk = small_disk
    leave_pages(disk, 0)  # not even the folder's format fits
    assert failure(upload(running, b"x")) == (507, "No space left on device")
    leave_pages(disk, 3)
    assert upload(running, b"x").status_code == 200
    for pages in 0, 1, 2:  # in the end the data fits, and its record does not
        leave_pages(disk, pages)
        assert failure(upload(running, bytes(5000))) == (507, "No space left on device")
        assert free_pages(disk) == pages
    assert len(running.get("/v1/files").json()["data"]) == 1
    running.reply(TEXT, **body_for(TEXT))


def test_a_batch_reaches_a_final_state_wherever_the_disk_fills(small_disk):
    running, disk = small_disk
    file = upload(running, lines(12, body_for(GENERATE, max_tokens=1))).json()["id"]
    ask = dict(input_file_id=file, endpoint=GENERATE)
    leave_pages(disk, 0)
    assert failure(running.post("/v1/batches", **ask)) == (507, "No space left on device")

    def final(path):
        batch = running.get(path).json()
        return batch["status"] in ("failed", "completed") and batch

    for pages in range(1, 12):
        leave_pages(disk, pages)
        path = f"/v1/batches/{running.reply('/v1/batches', **ask)['id']}"
        batch = eventually(lambda path=path: final(path))
        if batch["status"] == "completed":
            break
        assert "No space left on device" in batch["errors"]["data"][0]["message"]
        assert all(data.with_suffix(".json").exists() for data in disk.glob("*/files/*"))
    assert pages > 3 and batch["request_counts"]["completed"] == 12


def test_a_limit_on_file_size_acts_as_a_full_disk(launch, model, tmp_path):
    limit = ["prlimit", "--fsize=4000"]
    with launch(launcher=limit) as running:
        assert failure(upload(running, bytes(5000))) == (507, "File too large")

    (tmp_path / "in.jsonl").write_bytes(lines(20, body_for(GENERATE, max_tokens=1)))
    stopped = run_batch(model, tmp_path, launcher=limit)
    assert stopped.returncode == 1 and "out.jsonl.journal: File too large" in stopped.stderr
    assert "resuming" in run_batch(model, tmp_path).stderr
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 20


@pytest.mark.parametrize("log", ["/dev/full", ">(true)"], ids=["full", "closed"])
def test_a_log_that_cannot_be_written_stops_nothing(launch, log):
    with launch("--log-requests", launcher=["bash", "-c", f'exec "$@" 2> {log}', "-"]) as running:
        for _ in range(3):
            running.reply(TEXT, **body_for(TEXT))


@pytest.mark.skipif("SAPWOOD_SANITIZER" in os.environ, reason="a sanitizer dies without memory")
def test_a_request_too_large_for_the_memory_fails_alone(launch):
    with launch() as running:
        expected = running.reply(TEXT, **body_for(TEXT))["choices"]
        running.set_limit(resource.RLIMIT_DATA, running.memory("VmData") + (40 << 20))
        for content in bytes(60 << 20), b"[" + b"0," * (2 << 20):  # to receive; to parse
            status, message = failure(running.http.post(TEXT, content=content))
            assert status == 503 and "too little memory" in message
        assert running.reply(TEXT, **body_for(TEXT))["choices"] == expected


@server.long
def test_a_stuck_device_does_not_hold_up_a_stop(model):
    with server.launch_to_kill(model, *STUCK_FLAGS, "--watchdog-timeout", 2) as running:
        with connect(running, post_bytes(GENERATE, STUCK_BODY)):
            eventually(lambda: running.load()["num_running_reqs"] == 1)
        running.process.terminate()
        assert running.process.wait(server.PATIENCE_SECONDS) == 1
        assert "--watchdog-timeout" in running.log()


def test_a_stuck_device_ends_a_batch_with_no_server(model, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(lines(1, STUCK_BODY))
    stopped = run_batch(model, tmp_path, *STUCK_FLAGS, "--watchdog-timeout", 0.05)
    assert stopped.returncode == 1 and "no progress" in stopped.stderr
