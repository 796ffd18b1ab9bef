"""Requests that end early, clients that lag, and a server that starts and stops."""

import json
import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from exchanges import (
    ENDLESS,
    GENERATE,
    PATHS,
    TEXT,
    body_for,
    connect,
    post_bytes,
    wait_for_requests,
)
from support import server
from support.server import eventually, parse_events


def endless(path, stream=False, rid=None, text="Once", **settings):
    body = body_for(path, text, max_tokens=ENDLESS, **settings)
    return post_bytes(path, body | {"stream": stream, "rid": rid})


def finish_reasons(link):
    return [choice["finish_reason"] for choice in json.loads(link.response()[2])["choices"]]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ["Once", "x" * 30_000], ids=["decode", "prefill"])
def test_hanging_up_frees_every_choice_running_or_queued(served, path, stream, text):
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(connect(served, endless(path, stream, text=text, n=2)))
        wait_for_requests(served, 6)
        assert served.post("/flush_cache").status_code == 400
    wait_for_requests(served, 0)
    eventually(lambda: served.load()["num_used_tokens"] == 0)


def test_hanging_up_at_any_byte_leaves_nothing_behind(served):
    request = endless(TEXT, stream=True)
    for length in [*range(0, len(request), 7), *[len(request)] * 50]:
        with connect(served, request[:length]):
            pass
    served.reply(TEXT, **body_for(TEXT))
    served.flush()


def test_an_abort_matches_a_whole_id_or_its_children(served):
    with ExitStack() as stack:
        job, longer, twin = (
            stack.enter_context(connect(served, endless(TEXT, rid=rid, n=n)))
            for rid, n in (("job", 3), ("job-2", 1), ("job-2", 1))
        )
        wait_for_requests(served, 5)
        for rid, left in ("jo", 5), ("job_1", 4), ("job", 2):
            assert served.post("/abort_request", rid=rid).status_code == 200
            wait_for_requests(served, left)
        assert finish_reasons(job) == ["abort"] * 3
        served.post("/abort_request", rid="job-2")
        assert finish_reasons(longer) == finish_reasons(twin) == ["abort"]


def test_abort_all_ends_streams_in_good_order(served):
    with connect(served, endless(GENERATE, stream=True, n=6)) as link:
        wait_for_requests(served, 6)
        served.post("/abort_request", abort_all=True)
        ends = [event["meta_info"]["finish_reason"] for event in parse_events(link.response()[2])]
    assert [end["type"] for end in ends if end] == ["abort"] * 6


def test_a_client_that_stops_reading_blocks_no_one_and_loses_nothing(served):
    tokens = 1500  # as events that each repeat all before, over 100 MB
    body = body_for(GENERATE, max_tokens=tokens)
    body |= {"stream": True, "return_logprob": True, "top_logprobs_num": 5}
    with connect(served, post_bytes(GENERATE, body)) as link:
        link.peek(1)
        served.reply(TEXT, **body_for(TEXT))
        served.flush()
        _, _, received = link.response()
    assert len(received) < 20e6
    assert len(parse_events(received)[-1]["output_ids"]) == tokens


def test_a_full_queue_is_a_503(launch):
    flags = "--max-running-requests", 1, "--max-queued-requests", 1
    with launch(*flags) as running, connect(running, endless(TEXT)):
        eventually(lambda: running.load()["num_running_reqs"] == 1)
        with connect(running, endless(TEXT)):
            wait_for_requests(running, 2)
            response = running.post(TEXT, **body_for(TEXT, stream=True))
    assert (response.status_code, response.json()["error"]["code"]) == (503, 503)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_open_requests_end_and_refuses_new_ones(launch, number):
    request = post_bytes(TEXT, body_for(TEXT, max_tokens=50), "Expect: 100-continue")
    with launch() as running, connect(running), connect(running, request[:-1]) as link:
        link.peek(1)
        running.process.send_signal(number)
        eventually(lambda: running.get("/health").status_code == 503)
        assert running.post(TEXT, **body_for(TEXT)).status_code == 503
        link.send(request[-1:])
        assert finish_reasons(link) == ["length"]
        assert running.process.wait(server.PATIENCE_SECONDS) == 0


def test_a_second_signal_aborts_what_runs(launch):
    with launch("--log-requests") as running:
        with connect(running, endless(TEXT, rid="two\nlines")) as link:
            wait_for_requests(running, 1)
            running.process.terminate()
            eventually(lambda: running.get("/ready").status_code == 503)
            running.process.terminate()
            assert finish_reasons(link) == ["abort"]
        assert running.process.wait(server.PATIENCE_SECONDS) == 0
        assert any("two" in line and "lines" in line for line in running.log().splitlines())


def test_a_busy_port_fails_before_the_model_is_read(served, tmp_path):
    assert f"port {served.port}" in server.refusal(tmp_path / "absent", "--port", served.port)


@pytest.mark.skipif(
    os.environ.get("SAPWOOD_SANITIZER") == "thread", reason="TSan's own thread does"
)
def test_an_idle_server_never_wakes(launch):
    def wakes():
        files = Path(f"/proc/{running.process.pid}/task").glob("*/status")
        return [line for file in files for line in file.read_text().splitlines() if "ctxt" in line]

    def sleeps_a_while():
        before = wakes()
        time.sleep(0.5)
        return wakes() == before

    with launch() as running:
        running.stream(TEXT, **body_for(TEXT))
        eventually(sleeps_a_while)
