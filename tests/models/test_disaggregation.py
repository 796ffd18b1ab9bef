"""A prefill server and a decode server answer together as one server does."""

import itertools
import json
import os
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import oracle
import pairs
import pytest
import test_hybrid_families as hybrids
import test_latent_families as latents
from oracle import on, prompt
from support import checkpoints, router, server
from test_cache_tiers import await_stored, metric

CPU = ("cpu", "float32")
TARGETS = [CPU, ("cuda", "bfloat16")]
LENGTH = 300
SENT = 288  # the whole pages before the last token
WIDE = dict(
    head_dim=256,
    num_attention_heads=16,
    num_key_value_heads=16,
    hidden_size=64,
    num_hidden_layers=4,
)
ROOMS = itertools.count(2**63 - 10_000)


def flags_of(role, port):
    flags = ["--disaggregation-mode", role, "--disaggregation-bootstrap-port", port]
    return [*flags, "--chunked-prefill-size", 128, "--enable-metrics"]


class Pair:
    def __init__(self, prefill, decode, port):
        self.prefill, self.decode, self.port = prefill, decode, port

    def room(self):
        return dict(
            bootstrap_host="127.0.0.1", bootstrap_port=self.port, bootstrap_room=next(ROOMS)
        )

    def post(self, path="/generate", **body):
        """Both responses to the same body, as a router sends it."""
        body = self.room() | body
        with ThreadPoolExecutor() as pool:
            sides = (self.prefill, self.decode)
            return list(pool.map(lambda side: side.post(path, **body).json(), sides))

    def check_no_leak(self):
        server.eventually(lambda: metric(self.prefill, "num_prefill_inflight_queue_reqs") == 0)
        server.eventually(lambda: metric(self.decode, "num_decode_transfer_queue_reqs") == 0)
        for side in self.prefill, self.decode:
            side.flush()
            server.eventually(lambda side=side: metric(side, "hicache_host_used_tokens") == 0)
            assert side.load()["num_used_tokens"] == 0


@contextmanager
def launch_pair(folder, target, *flags, prefill=(), decode=()):
    """The keywords are flags for one side."""
    port = server.free_port()
    with (
        oracle.launch(folder, target, *flags_of("prefill", port), *flags, *prefill) as first,
        oracle.launch(folder, target, *flags_of("decode", port), *flags, *decode) as second,
    ):
        for side in first, second:
            server.eventually(lambda side=side: metric(side, "hicache_host_total_tokens") >= 8000)
        yield Pair(first, second, port)


def ask(tokens, new_tokens=8, **fields):
    settings = dict(temperature=0, max_new_tokens=new_tokens, ignore_eos=True)
    return dict(input_ids=tokens, sampling_params=settings, return_logprob=True, **fields)


def check_against_prefill_alone(pair, tolerance=0):
    """Without a room, the prefill server resumes from its own copy of the very same pages."""
    body = ask(prompt(LENGTH))
    first, second = pair.post(**body)
    assert len(first["output_ids"]) == 1
    assert second["meta_info"]["transferred_tokens"] == SENT
    assert second["meta_info"]["cached_tokens"] == 0
    alone = pair.prefill.generate(**body)["meta_info"]
    assert alone["cached_tokens"] == SENT
    scores = second["meta_info"]["output_token_logprobs"], alone["output_token_logprobs"]
    for together, single in zip(*scores, strict=True):
        assert together[:2] == pytest.approx(single[:2], rel=0, abs=tolerance)
    pair.check_no_leak()


@on(TARGETS)
@pytest.mark.parametrize(
    ("make", "family", "choices"),
    [
        (checkpoints.make, "gemma3_text", ""),
        (latents.make, "deepseek_v32", "--kv-cache-dtype fp8_e4m3"),
        (hybrids.make, "glm5_next", "--hicache-write-policy write_back"),
    ],
)
def test_every_kind_of_state_is_handed_over(tmp_path, make, family, choices, target):
    with launch_pair(make(family, tmp_path), target, *choices.split()) as pair:
        check_against_prefill_alone(pair)


@on(TARGETS)
def test_draft_planes_are_handed_over(target):
    drafted = pairs.named("eagle")
    with launch_pair(drafted.target, target, *drafted.flags()) as pair:
        check_against_prefill_alone(pair)


@pytest.fixture(scope="module")
def pair():
    with launch_pair(checkpoints.shared(), CPU) as launched:
        yield launched


def test_either_side_may_come_first(pair):
    for seed, order in enumerate([(pair.prefill, pair.decode), (pair.decode, pair.prefill)]):
        body = ask(prompt(LENGTH, f"order {seed}"), **pair.room())
        with ThreadPoolExecutor() as pool:
            early = pool.submit(order[0].generate, **body)
            time.sleep(0.3)
            replies = [order[1].generate(**body), early.result()]
        assert replies[seed]["meta_info"]["transferred_tokens"] == SENT
    pair.check_no_leak()


def test_only_what_the_decode_server_lacks_is_sent(pair):
    pair.post(**ask(prompt(LENGTH, "turn")))
    info = pair.post(**ask(prompt(LENGTH, "turn") + prompt(100)))[1]["meta_info"]
    assert (info["cached_tokens"], info["transferred_tokens"]) == (SENT, 96)
    assert pair.post(**ask(prompt(5)))[1]["meta_info"]["finish_reason"]["type"] == "length"
    pair.check_no_leak()


def test_a_prompt_of_many_megabytes_comes_over_several_connections(tmp_path):
    with launch_pair(checkpoints.make("llama", tmp_path, **WIDE), CPU) as wide_pair:
        check_against_prefill_alone(wide_pair)


@pytest.mark.parametrize("field", [dict(bootstrap_room=-1), dict(bootstrap_port=70000)])
def test_a_bad_room_is_refused(pair, field):
    assert pair.decode.post("/generate", **ask([1, 2]), **pair.room() | field).status_code == 400


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--api-key", "another"], "different API keys"),
        (["--json-model-override-args", '{"rope_theta": 7.0}'], "differ in weights"),
        (["--disaggregation-timeout", 0.2], "sent nothing for"),
    ],
)
def test_a_decode_server_that_is_refused_or_kept_waiting_fails_the_request(pair, flags, reason):
    with oracle.launch(checkpoints.shared(), CPU, *flags_of("decode", pair.port), *flags) as other:
        other.http.headers["Authorization"] = "Bearer another"
        room = pair.room()
        response = other.post("/generate", **ask(prompt(LENGTH)), **room)
        assert response.status_code == 500
        assert reason in response.json()["error"]["message"]
        assert reason in other.log()
    if "timeout" in flags[0]:
        pair.prefill.generate(**ask([1, 2]), **room)  # which closes the room
    pair.check_no_leak()


def test_the_next_turn_hits_what_the_decode_server_has_offloaded(tmp_path):
    settings = json.dumps({"file_storage_path": str(tmp_path), "prefetch_threshold": 16})
    flags = [
        "--hicache-storage-backend",
        "file",
        "--hicache-storage-backend-extra-config",
        settings,
    ]
    insist = ["--disaggregation-decode-enable-offload-kvcache"]
    with launch_pair(checkpoints.shared(), CPU, *flags, decode=insist) as stored:
        turn = prompt(LENGTH) + stored.post(**ask(prompt(LENGTH), 60))[1]["output_ids"]
        on_device = stored.decode.generate(**ask(turn))["meta_info"]
        await_stored(stored.decode, tmp_path, 22)
        loaded = stored.prefill.generate(**ask(turn))["meta_info"]
        assert loaded["cached_tokens_details"] == dict(device=SENT, host=0, storage=64)
        assert loaded["output_token_logprobs"] == on_device["output_token_logprobs"]


@pytest.fixture
def deaf_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def test_a_failure_ends_a_stream_with_an_error_and_metrics_name_each_side(pair, deaf_port):
    unheard = pair.room() | dict(bootstrap_port=deaf_port)
    chat = dict(messages=[dict(role="user", content="tea " * 60)], max_tokens=4, n=2)
    [event] = pair.decode.stream("/generate", **ask(prompt(LENGTH, "unheard")), **unheard)
    assert event["error"]["code"] == 500
    assert "refused" in event["error"]["message"]
    assert "error" in pair.decode.stream("/v1/chat/completions", **chat, **unheard)[-1]
    assert pair.decode.post("/v1/chat/completions", **chat, **unheard).status_code == 500
    pair.check_no_leak()
    for name in "prefill", "decode":
        assert metric(getattr(pair, name), "max_total_num_tokens", f'engine_type="{name}"') > 0


@contextmanager
def without_room_for_threads(running):
    """The stacks that glibc keeps from earlier threads still serve a few."""
    running.set_limit(resource.RLIMIT_DATA, running.memory("VmData") + (6 << 20))
    yield
    running.set_limit(resource.RLIMIT_DATA, resource.getrlimit(resource.RLIMIT_DATA)[0])


@pytest.mark.skipif("SAPWOOD_SANITIZER" in os.environ, reason="a sanitizer dies without memory")
def test_a_side_that_cannot_start_a_thread_refuses_that_transfer_and_goes_on():
    with launch_pair(checkpoints.shared(), CPU) as pair:
        with without_room_for_threads(pair.prefill), ExitStack() as callers:
            for _ in range(12):
                callers.enter_context(socket.create_connection(("127.0.0.1", pair.port)))
            server.eventually(lambda: "cannot start a thread" in pair.prefill.log())

        with ThreadPoolExecutor(12) as pool, without_room_for_threads(pair.decode):
            with socket.create_server(("127.0.0.1", 0)) as silent:
                elsewhere = dict(bootstrap_port=silent.getsockname()[1])
                bodies = [ask(prompt(40, seed)) | pair.room() | elsewhere for seed in range(12)]
                posts = [pool.submit(pair.decode.post, "/generate", **body) for body in bodies]
                server.eventually(lambda: pair.decode.log().count("cannot start a thread") >= 8)
            assert {post.result().status_code for post in posts} == {500}
        check_against_prefill_alone(pair)


@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_side_that_is_killed_under_load_leaks_nothing_and_is_replaced(victim):
    check_kill_under_load(victim)


def check_kill_under_load(victim, *more_flags):
    port = server.free_port()

    def start(role):
        flags = [*flags_of(role, port), "--disaggregation-timeout", 3, "--max-total-tokens", 4096]
        return stack.enter_context(server.launch_to_kill(checkpoints.shared(), *flags, *more_flags))

    def outcome(side, body):
        try:
            response = side.post("/generate", **body)
        except httpx.TransportError:
            return "dead"
        if response.status_code == 500:
            return "error"
        return response.json()["meta_info"]["finish_reason"]["type"]

    with ExitStack() as stack, ThreadPoolExecutor(32) as pool:
        both = Pair(start("prefill"), start("decode"), port)
        dying = getattr(both, victim)
        survivor = both.decode if victim == "prefill" else both.prefill
        check_against_prefill_alone(both)
        bodies = [ask(prompt(LENGTH, seed), **both.room()) for seed in range(12)]
        doomed = [pool.submit(outcome, dying, body) for body in bodies[:8]]
        ends = [pool.submit(outcome, survivor, body) for body in bodies]
        doomed[0].result()
        dying.process.send_signal(signal.SIGKILL)
        kinds = [end.result() for end in ends]
        assert set(kinds) <= {"length", "error"}
        assert set(kinds[8:]) == {"error" if victim == "prefill" else "length"}

        dying.process.wait()
        setattr(both, victim, start(victim))
        both.check_no_leak()
        check_against_prefill_alone(both)


def test_the_real_router_drives_a_pair(pair):
    settings = dict(prefill_urls=[[pair.prefill.url, pair.port]], decode_urls=[pair.decode.url])
    with router.launch(2, pd_disaggregation=True, **settings) as client:
        tokens = prompt(LENGTH, "routed")
        reply = client.post("/generate", json=ask(tokens, logprob_start_len=0)).json()
        assert reply["meta_info"]["transferred_tokens"] == SENT
        scores = (
            reply["meta_info"]["input_token_logprobs"] + reply["meta_info"]["output_token_logprobs"]
        )
        sequence = tokens + reply["output_ids"]
        assert [score[1] for score in scores] == sequence
        judge = oracle.of_family("llama", "float32")
        truth = judge._logprobs(judge._exact, sequence)
        for position, (logprob, token, _) in enumerate(scores[1:]):
            assert logprob == pytest.approx(
                truth[position, token].item(), abs=oracle.FLOAT32_TOLERANCE
            )

        batch = client.post(
            "/generate", json=ask([prompt(LENGTH, "a"), prompt(LENGTH, "b")])
        ).json()
        assert [item["meta_info"]["transferred_tokens"] for item in batch] == [SENT, SENT]

        chat = dict(messages=[dict(role="user", content="tea " * 60)], max_tokens=6, temperature=0)
        chat |= dict(model=str(checkpoints.shared()), n=2)
        choices = client.post("/v1/chat/completions", json=chat).json()["choices"]
        assert choices == pair.prefill.reply("/v1/chat/completions", **chat)["choices"]
        streamed = client.post("/v1/chat/completions", json=chat | dict(stream=True, n=1))
        deltas = [event["choices"][0]["delta"] for event in server.parse_events(streamed.content)]
        assert (
            "".join(delta.get("content") or "" for delta in deltas)
            == choices[0]["message"]["content"]
        )
    pair.check_no_leak()


def test_the_real_router_balances_two_workers():
    with (
        oracle.launch(checkpoints.shared(), CPU, "--enable-metrics") as first,
        oracle.launch(checkpoints.shared(), CPU, "--enable-metrics") as second,
        router.launch(2, worker_urls=[first.url, second.url], policy="round_robin") as client,
    ):
        replies = [client.post("/generate", json=ask(prompt(20))).json() for _ in range(6)]
        assert len({tuple(reply["output_ids"]) for reply in replies}) == 1
        assert [metric(side, "num_requests_total", '"false"') for side in (first, second)] == [3, 3]
