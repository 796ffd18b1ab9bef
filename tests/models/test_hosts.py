"""A server of several processes answers as one rank does, and ends as a whole if one fails."""

import functools
import json
import os
import signal
import socket
from pathlib import Path

import pytest
import test_expert_families as experts
import test_mpi
from support import checkpoints, hosts, server
from support.stores import rerun_isolated

TP = "--tp-size", 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return experts.make("qwen3_moe", tmp_path_factory.mktemp("hosts"), num_key_value_heads=1)


@functools.cache
def answers(count, model, mesh=""):
    with hosts.nodes(count, model, *mesh.split()) as running:
        return hosts.answers(running)


@pytest.mark.parametrize("mode", hosts.MODES)
def test_nodes_equal_one_rank(model, mode):
    count, mesh = hosts.MODES[mode]
    hosts.assert_like(answers(count, model, mesh), answers(1, model))


@pytest.mark.parametrize("count", [2, 4])
def test_nodes_give_the_bits_of_threads(model, count):
    mesh = "--tp-size 4 --enable-deterministic-inference"
    assert answers(count, model, mesh) == answers(1, model, mesh)


def test_processes_of_mpirun(model, monkeypatch):
    monkeypatch.setenv(test_mpi.MODEL, str(model))
    monkeypatch.setenv(test_mpi.ANSWERS, json.dumps(answers(1, model)))
    rerun_isolated(test_mpi.__file__)


@pytest.mark.parametrize(
    ("number", "timeout", "words"),
    [
        (signal.SIGKILL, 600, "node 2 has died"),
        (signal.SIGSTOP, 2, "node 2 has been silent for 2 s"),
    ],
    ids=["killed", "stopped"],
)
def test_a_lost_node_fails_the_requests_and_ends_all(number, timeout, words):
    flags = "--tp-size", 4, "--device", "ref", "--dist-timeout", timeout
    with hosts.spawn_nodes(checkpoints.shared(), [flags] * 4) as servers:
        hosts.await_health(*servers)
        hosts.assert_open_requests_fail(servers[0], servers[2].process.pid, number, words)
        assert hosts.exit_statuses(servers) == [1, 1, -9 if number == signal.SIGKILL else 1, 1]
        assert words in servers[3].log()


def test_a_lost_node_ends_a_stream_as_its_client_expects():
    anthropic, openai = map(pytest.importorskip, ["anthropic", "openai"])
    flags = "--tp-size", 2, "--device", "ref", "--max-running-requests", 1
    with hosts.spawn_nodes(checkpoints.shared(), [flags] * 2) as (first, second):
        hosts.await_health(first, second)
        url, asked = first.http.base_url, dict(model="any", stream=True)
        with first.http.stream("POST", "/generate", json=hosts.ENDLESS | dict(stream=True)):
            server.eventually(lambda: first.load()["num_running_reqs"] == 1)
            message = anthropic.Anthropic(base_url=str(url), api_key="none").messages.create(
                messages=[dict(role="user", content="tea")], max_tokens=4, **asked
            )
            client = openai.OpenAI(base_url=str(url.join("/v1")), api_key="none")
            response = client.responses.create(input="tea", **asked)
            second.process.kill()
            with pytest.raises(anthropic.APIStatusError, match="node 1"):
                list(message)
            last = list(response)[-1]
    assert (last.type, last.response.status) == ("response.failed", "failed")
    assert "node 1" in last.response.error.message


def test_the_others_end_with_the_first_even_when_idle():
    with hosts.spawn_nodes(checkpoints.shared(), [TP, TP]) as (first, second):
        hosts.await_health(first, second)
        assert second.get("/health_generate").status_code == 200
        assert "send requests to node 0" in second.post("/generate", text="a").text
        first.process.kill()
        assert hosts.exit_statuses([second]) == [1]
        assert "node 0 has died" in second.log()


def test_another_node_outlives_the_reader_of_its_log():
    unread = "bash", "-c", 'exec 2> >(true); wait $!; exec "$@"', "-"
    with hosts.spawn_nodes(checkpoints.shared(), [TP, TP], [(), unread]) as (first, second):
        hosts.await_health(first, second)
        assert first.generate(input_ids=[5], sampling_params=dict(max_new_tokens=1))
        first.process.terminate()
        assert hosts.exit_statuses([first, second]) == [0, 0]


def test_only_a_second_signal_ends_another_node():
    with hosts.spawn_nodes(checkpoints.shared(), [TP, TP]) as (first, second):
        hosts.await_health(first, second)
        second.process.terminate()
        server.eventually(lambda: "stopping when node 0 does" in second.log())
        assert first.generate(input_ids=[5], sampling_params=dict(max_new_tokens=1))
        second.process.terminate()
        assert hosts.exit_statuses([first, second]) == [1, -signal.SIGTERM]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda _: ["--page-size", 4], "node 1 differs in --page-size: it has 4, not 16"),
        (lambda _: ["--dist-timeout", 7], "node 1 differs in --dist-timeout"),
        (
            lambda folder: ["--json-model-override-args", '{"rope_theta": 9}'],
            "node 1 has other weights or another config.json",
        ),
        (
            lambda folder: ["--model-path", checkpoints.make("llama", folder, seed=1)],
            "other weights",
        ),
        (lambda folder: ["--model-path", folder / "absent"], "node 1 cannot serve"),
    ],
    ids=["flag", "timeout", "config", "weights", "files"],
)
def test_nodes_that_disagree_all_say_why(tmp_path, change, words):
    with hosts.spawn_nodes(checkpoints.shared(), [TP, [*TP, *change(tmp_path)]]) as servers:
        assert hosts.exit_statuses(servers) == [1, 1]
        assert all(words in running.log() for running in servers)


def test_callers_that_do_not_belong_are_turned_away():
    model, port = checkpoints.shared(), server.free_port()
    flags = *hosts.SMALL, "--tp-size", 4, "--admin-api-key", "oak"
    second = *flags, *hosts.flags_of_node(1, 2, port)
    with server.spawn(model, [*flags, *hosts.flags_of_node(0, 2, port)]) as first:
        assert "different API keys" in server.refusal(model, *second, "--admin-api-key", "elm")
        assert "it has --nnodes 4" in server.refusal(model, *second, "--nnodes", 4)
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n" * 9)
        with server.launch_to_kill(model, *second):
            hosts.await_health(first)
            assert first.generate(input_ids=[5], sampling_params=dict(max_new_tokens=1))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--nnodes 2", "--nnodes 2 must divide the 1 ranks"),
        ("--tp-size 2 --nnodes 2", "needs --dist-init-addr"),
        ("--node-rank 1", "must be below --nnodes"),
        ("--tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1", "HOST:PORT"),
        ("--tp-size 2 --nnodes 2 --dist-init-addr {} --dist-timeout 0.1", "node 1 has not come"),
        ("--tp-size 2 --numa-node 0", "a node for each of this process's 2 ranks"),
        ("--numa-node 1023", "which this machine does not have"),
    ],
)
def test_what_cannot_meet_is_refused(flags, words):
    flags = flags.format(f"127.0.0.1:{server.free_port()}").split()
    assert words in server.refusal(checkpoints.shared(), "--device", "cpu", *flags)


@pytest.mark.skipif(not Path("/sys/devices/system/node/node0").exists(), reason="no NUMA in /sys")
def test_ranks_take_the_cores_and_memory_of_their_node(model):
    with hosts.nodes(1, model, *TP, "--numa-node", 0, 0) as running:
        hosts.assert_like(hosts.answers(running), answers(1, model))
        tasks = list(Path(f"/proc/{running.process.pid}/task").iterdir())
        [rank] = [task for task in tasks if (task / "comm").read_text() == "sapwood-rank\n"]
        cores = {
            int(path.name[3:]) for path in Path("/sys/devices/system/node/node0").glob("cpu[0-9]*")
        }
        assert os.sched_getaffinity(int(rank.name)) == cores & os.sched_getaffinity(0)
        assert "prefer:0" in (rank / "numa_maps").read_text() or "not fully bound" in running.log()
