"""Metrics, load, pausing, the watchdog, the OpenAPI document and `--config`."""

import json
import re
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from exchanges import ENDLESS, GENERATE, TEXT, body_for, connect, post_bytes, wait_for_requests
from support import server
from support.server import eventually

ROOT = Path(__file__).parents[2]
AWKWARD_NAME = 'a "b"\\\n'
SAMPLE = re.compile(r'sglang:(\w+)\{((?:\w+="(?:[^"\\\n]|\\["\\n])*",?)+)\} (\S+)')


def scrape(running):
    """Every sample as (name, labels, value). Each must be well-formed, typed and unique."""
    samples, families = {}, []
    for text in running.get("/metrics").text.splitlines():
        if text.startswith("# TYPE"):
            families.append(text.split()[2].removeprefix("sglang:"))
        elif not text.startswith("# HELP"):
            name, labels, value = SAMPLE.fullmatch(text).groups()
            assert name.startswith(families[-1]) and (name, labels) not in samples
            samples[name, labels] = float(value)
    assert len(set(families)) == len(families)
    return samples


def total(samples, name, label=""):
    return sum(value for key, value in samples.items() if key[0] == name and label in key[1])


def endless(**settings):
    return post_bytes(TEXT, body_for(TEXT, [5] * 100, max_tokens=ENDLESS, **settings))


def test_metrics_add_up_to_the_traffic(launch, served):
    assert served.get("/metrics").status_code == 404
    with launch("--enable-metrics", "--served-model-name", AWKWARD_NAME) as running:
        running.reply(TEXT, **body_for(TEXT, [7] * 40, max_tokens=5))
        running.stream(TEXT, **body_for(TEXT, [7] * 40, max_tokens=3))
        running.post(TEXT, top_p=7)
        running.get("/v1/files/any-id")
        running.get("/health_generate")
        samples = scrape(running)
        with connect(running, endless(n=6)):
            eventually(lambda: total(scrape(running), "num_queue_reqs") == 2)
            eventually(lambda: total(scrape(running), "gen_throughput") > 0)
        eventually(lambda: total(scrape(running), "num_aborted_requests_total") == 6)

    expected = {
        ("num_requests_total", f"model_name={json.dumps(AWKWARD_NAME)}"): 2,
        ("queue_time_seconds_count", 'tp_rank="0"'): 2,
        ("prompt_tokens_total", ""): 80,
        ("cached_tokens_total", 'cache_source="device"'): 32,
        ("generation_tokens_total", 'is_streaming="false"'): 5,
        ("generation_tokens_total", 'is_streaming="true"'): 3,
        ("time_to_first_token_seconds_count", ""): 2,
        ("inter_token_latency_seconds_bucket", 'le="+Inf"'): 6,
        ("generation_tokens_histogram_sum", ""): 8,
        ("prompt_tokens_histogram_bucket", 'le="30.0"'): 0,
        ("prompt_tokens_histogram_bucket", 'le="100.0"'): 2,
        ("max_total_num_tokens", 'tp_rank="0"'): 2**19,
        ("http_requests_total", TEXT): 3,
        ("http_responses_total", 'status_code="400"'): 1,
        ("http_responses_total", '"/v1/files/{id}",method="GET",status_code="404"'): 1,
    }
    assert {key: total(samples, *key) for key in expected} == expected


def test_the_load_counts_waiting_prompts_and_returns_to_zero(served):
    with connect(served, endless(n=6)):
        wait_for_requests(served, 6)
        eventually(
            lambda: (now := served.load())["num_total_tokens"] == now["num_used_tokens"] + 200
        )
        [load] = served.get("/get_load").json()
        assert (load["num_reqs"], load["num_waiting_reqs"]) == (6, 2)
    assert served.post(GENERATE, input_ids=[5] * 2**18).status_code == 400
    eventually(lambda: served.get("/get_load").json()[0]["num_tokens"] == 0)


def test_server_info_gives_the_defaults_as_they_came_out(served):
    info = served.get("/server_info").json()
    assert info["chunked_prefill_size"] == info["max_prefill_tokens"] > 0
    assert (info["max_total_tokens"], info["kv_cache_dtype"]) == (2**19, info["dtype"])


@pytest.mark.parametrize("kind", [(), ("--is-embedding",), ("--disaggregation-mode", "decode")])
def test_every_kind_of_server_reports_the_version_that_it_was_given(launch, kind):
    with launch("--weight-version", "seven", *kind) as running:
        for path in "/model_info", "/server_info":
            assert running.get(path).json()["weight_version"] == "seven"


def test_time_in_the_queue_is_the_wait_for_a_first_step(launch):
    with launch("--enable-metrics", "--max-running-requests", 1) as running:
        running.reply(TEXT, **body_for(TEXT, max_tokens=200, n=2))
        samples = scrape(running)
    waited = total(samples, "queue_time_seconds_sum")
    assert total(samples, "time_to_first_token_seconds_sum") > waited
    assert waited >= total(samples, "inter_token_latency_seconds_sum") / 10


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_pause_can_hold_requests_and_lose_nothing(launch, mode):
    body = body_for(TEXT, max_tokens=2000, n=2, temperature=1, seed=3, frequency_penalty=0.5)
    with launch() as running:
        expected = running.reply(TEXT, **body)["choices"]
        running.flush()
        with (
            connect(running, post_bytes(TEXT, body)) as link,
            connect(running, endless(rid="other")) as other,
        ):
            eventually(lambda: running.load()["num_running_reqs"] == 3)
            running.reply("/pause_generation", mode=mode)
            running.post("/abort_request", rid="other")
            assert json.loads(other.response()[2])["choices"][0]["finish_reason"] == "abort"
            load = running.load()
            held = (2, 0) if mode == "in_place" else (0, 2)
            assert (load["num_running_reqs"], load["num_waiting_reqs"]) == held
            assert running.post("/flush_cache").status_code == (400 if held[0] else 200)
            assert running.load()["num_used_tokens"] == load["num_used_tokens"]
            running.reply("/continue_generation")
            choices = json.loads(link.response()[2])["choices"]
        assert [choice["text"] for choice in choices] == [choice["text"] for choice in expected]


def test_the_watchdog_sits_out_a_pause(launch):
    with launch("--watchdog-timeout", 1) as running, connect(running, endless()):
        wait_for_requests(running, 1)
        running.reply("/pause_generation", mode="in_place")
        with pytest.raises(subprocess.TimeoutExpired):
            running.process.wait(1.5)


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_watchdog_sits_out_a_wait_for_pages(launch, replicas):
    flags = "--watchdog-timeout", 1, "--disaggregation-mode", "decode", "--dp-size", replicas
    flags += tuple(server.SHARED_GPU)
    with socket.create_server(("127.0.0.1", 0)) as silent_peer, launch(*flags) as running:
        host, port = silent_peer.getsockname()
        request = endless(bootstrap_host=host, bootstrap_port=port, bootstrap_room=1)
        with connect(running, request):
            wait_for_requests(running, 1)
            with pytest.raises(subprocess.TimeoutExpired):
                running.process.wait(1.5)
            assert running.load()["num_waiting_reqs"] == 1


def test_a_response_runs_in_the_background_until_it_ends_or_is_cancelled(served, client):
    settings = dict(model="any", input="Hello", temperature=0, extra_body={"ignore_eos": True})
    expected = client.responses.create(max_output_tokens=16, **settings)
    begun = client.responses.create(max_output_tokens=16, background=True, **settings)
    assert (begun.status, begun.background) == ("in_progress", True)
    eventually(lambda: client.responses.retrieve(begun.id).status != "in_progress")
    ended = client.responses.cancel(begun.id)
    assert (ended.status, ended.output_text) == (expected.status, expected.output_text)
    assert served.post(f"/v1/responses/{expected.id}/cancel").status_code == 400

    for stop in [client.responses.cancel, client.responses.delete]:
        long = client.responses.create(max_output_tokens=ENDLESS, background=True, **settings)
        wait_for_requests(served, 1)
        chained = served.post("/v1/responses", input="More", previous_response_id=long.id)
        assert "in progress" in chained.json()["message"]
        stop(long.id)
        wait_for_requests(served, 0)
        status = served.get(f"/v1/responses/{long.id}").json().get("status")
        assert status == ("cancelled" if stop == client.responses.cancel else None)


def test_a_pause_aborts_what_runs_and_holds_what_comes(launch):
    with ExitStack() as links, launch() as running:
        expected = running.reply(TEXT, **body_for(TEXT))["choices"]
        before = links.enter_context(connect(running, endless()))
        wait_for_requests(running, 1)
        assert "mode" in running.post("/pause_generation", mode="later").json()["message"]
        assert running.http.post("/pause_generation").json()["status"] == "ok"
        assert json.loads(before.response()[2])["choices"][0]["finish_reason"] == "abort"

        with connect(running, endless()):
            held = links.enter_context(connect(running, post_bytes(TEXT, body_for(TEXT))))
            with pytest.raises(httpx.ReadTimeout):
                running.http.post(TEXT, json=body_for(TEXT), timeout=0.3)
        assert running.get("/health_generate").status_code == 200
        assert running.post("/flush_cache").status_code == 200
        running.reply("/continue_generation")
        assert json.loads(held.response()[2])["choices"] == expected

        # Stopping releases what is held.
        running.reply("/pause_generation")
        held.send(post_bytes(TEXT, body_for(TEXT)))
        running.load()
        running.process.terminate()
        assert json.loads(held.response()[2])["choices"] == expected
        running.process.wait(server.PATIENCE_SECONDS)


def test_the_watchdog_spares_an_idle_server_and_ends_one_that_is_stuck_in_a_step(model):
    flags = "--device", "ref", "--chunked-prefill-size", 2**15, "--watchdog-timeout", 0.02
    with server.launch_to_kill(model, *flags) as running:
        assert all(running.healthy() for _ in range(200))
        with pytest.raises(httpx.TransportError):
            running.post(GENERATE, input_ids=[5] * 2**15)
        assert running.process.wait(server.PATIENCE_SECONDS) == 1
        assert "--watchdog-timeout" in running.log()


def test_openapi_describes_every_route_and_its_examples_work(served):
    table = (ROOT / "src/server/route_table.cpp").read_text()
    routes = re.findall(r'\{"(/[^"]*)",\s*"([A-Z, ]+)"', table)
    expected = {(path, m.lower()) for path, methods in routes for m in methods.split(", ")}
    paths = served.get("/openapi.json").json()["paths"]
    found = {(path, method) for path, item in paths.items() for method in item}
    assert found == {route for route in expected if route[1] != "head"}
    for path, method in sorted(found):
        operation = paths[path][method]
        assert operation.get("summary"), f"describe {path} in openapi.cpp"
        names = [parameter["name"] for parameter in operation.get("parameters", [])]
        assert names == re.findall(r"\{(\w+)\}", path)
        media = operation.get("requestBody", {}).get("content", {}).get("application/json")
        if media:
            response = served.http.request(method, path, json=media["example"])
            served.reply("/continue_generation")
            if path == "/start_profile":
                Path(served.post("/stop_profile").text.splitlines()[1]).unlink()
            if path in ("/v1/embeddings", "/encode", "/classify", "/v1/classify", "/v1/rerank"):
                assert response.status_code == 400  # they need another kind of model
            elif path == "/hicache/storage-backend":
                assert "--enable-hierarchical-cache" in response.json()["message"]
            elif path in (
                "/load_lora_adapter",
                "/unload_lora_adapter",
                "/update_weights_from_disk",
            ):
                assert response.json()["success"] is False  # they need files
            else:
                status = 404 if path == "/v1/batches" else 200
                assert response.status_code == status, response.text


CONFIG = """\
# Keys are flags, with dashes or underscores.
model-path: ./overridden
served_model_name: "from: file"  # a comment
context-length: 64
page-size: 8
enable-metrics: yes
log-requests: false
revision:
tp: 1
cuda-graph-bs: [1, 2]
default-chat-template-kwargs:
  enable_thinking: false
  levels: [1, "2"]
"""


def test_a_config_file_sets_flags_and_the_command_line_wins(launch, tmp_path):
    (tmp_path / "a b.yaml").write_text(CONFIG, "utf-16", newline="\r\n")
    with launch("--page-size", 32, "--config", tmp_path / "a b.yaml") as running:
        info = running.get("/server_info").json()
        assert "--cuda-graph-bs has no effect" in running.log()
    expected = {"context_length": 64, "page_size": 32, "enable_metrics": True}
    expected |= {"log_requests": False, "served_model_name": "org/tiny"}
    expected["default_chat_template_kwargs"] = {"enable_thinking": False, "levels": [1, "2"]}
    assert {name: info[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: 1\napi-kay: secret", "line 2: unknown flag --api-kay; did you mean --api-key?"),
        ("api-key: [secret, secret]", "--api-key takes one value"),
        ("log-requests: maybe", "--log-requests takes no value"),
        ("radix-eviction-policy: lfu", "another eviction order"),
        ("config: other.yaml", "another"),
        ("port: [1", "line 1"),
        ("--port 1", "flag-name: value"),
        ("json-model-override-args: &loop {a: *loop}", "parts"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(tmp_path, text, words):
    (tmp_path / "flags.yaml").write_text(text)
    said = server.refusal("./no-model", "--config", tmp_path / "flags.yaml")
    assert "flags.yaml" in said and words in said and "secret" not in said
