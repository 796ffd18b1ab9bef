"""HTTP itself, over raw sockets, and who may call what."""

import json
import resource
from contextlib import ExitStack

import pytest
from exchanges import GENERATE, TEXT, body_for, connect, post_bytes
from support.server import parse_events

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
TOKENIZE = post_bytes("/tokenize", {"prompt": "xyz"})
CHUNKED = b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
KEY, ADMIN_KEY = "plain-5d2a", "admin-91c7"


def count_of(response):
    status, _, body = response
    assert status == 200, body
    return json.loads(body)["count"]


def test_one_connection_carries_many_requests_even_pipelined(served):
    stream = post_bytes(TEXT, body_for(TEXT, stream=True))
    with connect(served, (stream + TOKENIZE + b"\r\n" + HEALTH) * 200) as link:
        for _ in range(200):
            assert parse_events(link.response()[2])[-1]["choices"][0]["finish_reason"] == "length"
            assert count_of(link.response()) == 3
            assert link.response()[0] == 200


def test_a_request_may_arrive_a_byte_at_a_time_and_in_chunks(served):
    chunks = b'4;note\r\n{"pr\r\nd\r\nompt": "xyz"}\r\n0\r\nTrailer: 1\r\n\r\n'
    with connect(served) as link:
        for request in TOKENIZE, CHUNKED + chunks:
            for byte in request:
                link.send(bytes([byte]))
                served.get("/health")  # by now the server has seen the byte
            assert count_of(link.response()) == 3


def test_a_client_that_expects_100_continue_gets_it(served):
    request = post_bytes("/tokenize", {"prompt": "x" * 100_000}, "Expect: 100-Continue")
    head, blank, body = request.partition(b"\r\n\r\n")
    with connect(served, head + blank) as link:
        assert link.readline() + link.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        link.send(body)
        assert count_of(link.response()) == 100_000


def test_the_connection_closes_when_the_client_asks_or_is_old(served):
    with connect(served, post_bytes("/tokenize", {"prompt": "x"}, "Connection: close")) as link:
        assert count_of(link.response()) == 1
        assert link.is_closed()
    old = post_bytes(TEXT, body_for(TEXT, stream=True)).replace(b"HTTP/1.1", b"HTTP/1.0")
    with connect(served, old) as link:
        _, headers, body = link.response()
        assert "Transfer-Encoding" not in headers
        assert parse_events(body)


def test_head_gets_the_headers_alone(served):
    with connect(served, b"HEAD /v1/models HTTP/1.1\r\n\r\n" + TOKENIZE) as link:
        assert int(link.response("HEAD")[1]["Content-Length"]) > 0
        assert count_of(link.response()) == 3


BROKEN = {
    "not HTTP": (b"\x16\x03\x01\x02\x00\x01\r\n\r\n", 400),
    "bad length": (b"POST /tokenize HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
    "two lengths": (TOKENIZE.replace(b"Host:", b"Content-Length: 1\r\nHost:"), 400),
    "length and chunks": (TOKENIZE.replace(b"Host:", b"Transfer-Encoding: chunked\r\nHost:"), 400),
    "unknown encoding": (CHUNKED.replace(b"chunked", b"gzip") + HEALTH, 400),
    "bad chunk": (CHUNKED + b"zz\r\n\r\n", 400),
    "long target": (b"GET /" + b"x" * 100_000, 431),
    "long header": (b"GET / HTTP/1.1\r\nA: " + b"x" * 100_000, 431),
    "many headers": (b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 20_000, 431),
    "long chunk header": (CHUNKED + b"1;" + b"x" * 100_000, 431),
    "long body": (
        b"POST /tokenize HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n" + b"x" * 10**6,
        413,
    ),
    "long chunk": (CHUNKED + b"fffffff\r\nxx", 413),
    "unknown route": (post_bytes("/v1/%ff%0a", {"prompt": "x" * 10**6}), 404),
    "wrong method": (post_bytes("/v1/models", {}), 405),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_request_gets_its_answer_before_the_connection_closes(served, name):
    request, expected = BROKEN[name]
    with connect(served, request) as link:
        status, _, body = link.response()
        assert (status, json.loads(body.decode())["error"]["code"]) == (expected, expected)
        assert link.is_closed()


def test_more_connections_than_the_usual_file_limit_are_served(launch):
    count = 1100
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    if usual[1] < 2 * count:
        pytest.skip("the hard file limit is too low")
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, usual)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, usual[1]))
        running = stack.enter_context(launch("--max-running-requests", 256))
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * count, usual[1]))

        bodies = (body_for(GENERATE, "x", max_tokens=2) | {"rid": str(i)} for i in range(count))
        requests = (post_bytes(GENERATE, body | {"stream": True}) for body in bodies)
        links = [stack.enter_context(connect(running, request)) for request in requests]
        for index, link in enumerate(links):
            assert parse_events(link.response()[2])[-1]["meta_info"]["id"] == str(index)


def test_pages_of_any_origin_may_use_the_api(served):
    origin = {"Origin": "https://app.example"}
    asked = {"Access-Control-Request-Headers": "authorization, x-stainless-os"}
    preflight = served.http.options(TEXT, headers=origin | asked)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-os"
    assert "POST" in preflight.headers["Access-Control-Allow-Methods"]
    replies = [served.http.post(TEXT, json=body, headers=origin) for body in (body_for(TEXT), {})]
    for response in preflight, *replies:
        assert response.headers["Access-Control-Allow-Origin"] == "*"


@pytest.mark.parametrize("path", ["/flush_cache?timeout=60", "/abort_request"])
def test_without_keys_admin_routes_serve_only_local_programs(served, path):
    def status(headers):
        return served.http.post(path, json={"rid": "none"}, headers=headers).status_code

    assert status({}) == 200
    assert status({"Origin": served.url, "Sec-Fetch-Site": "same-origin"}) == 200
    for headers in [
        {"Origin": "https://app.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://rebound.example", "Host": "rebound.example"},
        {"Sec-Fetch-Site": "cross-site"},
        {"X-Forwarded-For": "192.0.2.1"},
        {"Forwarded": "for=192.0.2.1"},
    ]:
        assert status(headers) == 403, headers


@pytest.mark.parametrize(
    "flags, for_users, for_admins",
    [
        (["--api-key", KEY], [401, 200, 401], [401, 200, 401]),
        (["--admin-api-key", ADMIN_KEY], [200, 200, 200], [401, 401, 200]),
        (["--api-key", KEY, "--admin-api-key", ADMIN_KEY], [401, 200, 200], [401, 403, 200]),
    ],
    ids=["api", "admin", "both"],
)
def test_keys_guard_their_routes_and_are_never_shown(launch, flags, for_users, for_admins):
    def call(path, key):
        return running.http.get(path, headers={"Authorization": f"Bearer {key}"} if key else {})

    keys = None, KEY, ADMIN_KEY
    with launch(*flags) as running:
        for path in "/v1/models", "/server_info", "/v1/loads":
            assert [call(path, key).status_code for key in keys] == for_users
        assert [call("/flush_cache", key).status_code for key in keys] == for_admins
        for near_miss in flags[-1][:-1], flags[-1] + "0", flags[-1] * 2, flags[-1].upper():
            assert call("/flush_cache", near_miss).status_code == 401
        assert running.post(TEXT, **body_for(TEXT)).status_code == for_users[0]
        assert running.http.options(TEXT).status_code == running.get("/ready").status_code == 200
        shown = call("/server_info", KEY).text + running.log()
        assert KEY not in shown and ADMIN_KEY not in shown
