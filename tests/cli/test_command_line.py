"""The commands of the real binary: help, usage errors, render, chat and bench."""

import json
import os
import pty
import select
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import checkpoints, server

DOCS = Path(__file__).parents[2] / "docs"
EXACT = ["--dtype", "float32"]


def sapwood(*words, stdin="", status=0):
    done = subprocess.run(
        [server.BINARY, *map(str, words)],
        input=stdin.encode(),
        capture_output=True,
        timeout=server.PATIENCE_SECONDS,
        check=False,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, done.stderr
    assert not (status and done.stdout)
    return done


def say(role, content):
    return {"role": role, "content": content}


@pytest.fixture(scope="module")
def model():
    return checkpoints.shared()


@pytest.fixture(scope="module")
def running(model):
    with server.launch(model, *EXACT, "--context-length", 256) as running:
        yield running


def test_the_flag_reference_is_current():
    assert sapwood("flags").stdout == (DOCS / "flags.md").read_text(), "run `sapwood flags`"


def test_help_and_version_need_no_model():
    assert sapwood("--version").stdout.startswith("sapwood 0.")
    overview = sapwood("--help").stdout
    for command in "serve", "chat", "render", "bench", "plan":
        assert command in overview
        assert "--model-path" in sapwood(command, "--help").stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("srve", "did you mean 'serve'"),
        ("--model-path m", "a command must come"),
        ("serve", "name a model"),
        ("serve one two", "unexpected argument 'two'"),
        ("serve one --model-path two", "unexpected argument 'one'"),
        ("serve -m one", "unexpected argument '-m'"),
        ("render m --port 1", "unknown flag --port"),
        ("bench m --url http://127.0.0.1:1", "not both"),
    ],
)
def test_a_bad_command_line_has_status_2(words, message):
    assert message in sapwood(*words.split(), status=2).stderr


def test_a_busy_port_fails_before_the_model_is_looked_at(running, tmp_path):
    assert str(running.port) in sapwood("serve", tmp_path, "--port", running.port, status=1).stderr


def test_server_info_gives_the_flags(running):
    info = running.get("/server_info").json()
    assert (info["context_length"], info["schedule_policy"]) == (256, "fcfs")


def test_render_prints_the_prompt_and_nothing_else(model):
    request = "\ufeff" + json.dumps({"messages": [say("user", "Grüß")]}, indent=1)
    prompt = "<|begin|><|turn|>user\nGrüß<|end|><|turn|>assistant\n"
    assert sapwood("render", model, stdin=request.replace("\n", "\r\n")).stdout == prompt


@pytest.mark.parametrize(("text", "message"), [("", "input"), ("[]", "object"), ("{}", "messages")])
def test_render_names_what_is_wrong_with_a_request(model, text, message):
    assert message in sapwood("render", model, stdin=text, status=1).stderr


def test_chat_answers_as_the_server_does_with_the_same_history(model, running):
    def answer(*messages):
        body = {"messages": [say("system", "Be odd."), *messages], "max_tokens": 9}
        reply = running.reply("/v1/chat/completions", **body, temperature=0)
        return reply["choices"][0]["message"]["content"]

    first = answer(say("user", "one"))
    second = answer(say("user", "one"), say("assistant", first), say("user", "two"))
    afresh = answer(say("user", "two"))
    assert second != afresh
    flags = ["--system-prompt", "Be odd.", "--max-tokens", 9, "--temperature", 0, *EXACT]
    done = sapwood("chat", model, *flags, stdin="one\n\ntwo\r\n/clear\ntwo")
    assert done.stdout == f"{first}\n{second}\n{afresh}\n"


def test_a_long_chat_forgets_its_beginning_but_one_long_question_fails(model):
    flags = ["--context-length", 96, "--max-tokens", 4]
    assert "forgotten" in sapwood("chat", model, *flags, stdin="A QUESTION\n" * 9).stderr
    assert "96" in sapwood("chat", model, *flags, stdin="?" * 200, status=1).stderr


def test_in_a_terminal_ctrl_c_stops_a_reply_and_ctrl_d_exits(tmp_path):
    endless = checkpoints.make("llama", tmp_path, eos_token_id=None, max_position_embeddings=10**5)
    settings = {"chat_template": "{{ messages[-1].content }}"}
    (endless / "tokenizer_config.json").write_text(json.dumps(settings))
    keyboard, terminal = pty.openpty()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    chat = subprocess.Popen([server.BINARY, "chat", endless], stdin=terminal, **pipes)

    def read_until(stream, ending):
        text = b""
        while not (text and text.endswith(ending)):
            assert select.select([stream], [], [], server.PATIENCE_SECONDS)[0], text
            piece = stream.read(4096)
            assert piece, text
            text += piece
        return text

    try:
        assert b"Ctrl-C" in read_until(chat.stderr, b"> ")
        os.write(keyboard, b"Go on.\n")
        read_until(chat.stdout, b"")
        chat.send_signal(signal.SIGINT)
        assert b"limit" not in read_until(chat.stderr, b"> ")
        os.write(keyboard, b"\x04")
        assert chat.wait(server.PATIENCE_SECONDS) == 0
    finally:
        chat.kill()
        chat.communicate()
        os.close(keyboard)
        os.close(terminal)


WORKLOAD = ["--input-len", 20, "--output-len", 6, "--num-prompts", 9, "--max-concurrency", 4]


@pytest.mark.parametrize("over_http", [False, True])
def test_bench_reports_figures_that_agree(model, running, over_http):
    target = ["--url", running.url] if over_http else [model, "--page-size", 4]
    flags = [*WORKLOAD, "--request-rate", 500, "--temperature", 1, "--json"]
    report = server.strict_json(sapwood("bench", *target, *flags).stdout)
    assert report["model"] == str(model)
    assert report["input_tokens_per_s"] * report["duration_s"] == pytest.approx(9 * 20)
    assert report["output_tokens_per_s"] * report["duration_s"] == pytest.approx(9 * 6)
    first, whole = report["time_to_first_token_ms"], report["end_to_end_ms"]
    assert 0 < first["p50"] <= first["p99"] <= whole["max"] <= report["duration_s"] * 1000.001
    assert ("launch_to_first_token_s" in report) != over_http
    assert "Time to first token" in sapwood("bench", *target, *WORKLOAD).stdout


@pytest.mark.parametrize("way", ["offline", "cumulative", "incremental"])
def test_bench_conversations_hit_their_own_history(model, way):
    flags = ["--num-prompts", 3, "--num-turns", 3, "--input-len", 20, "--output-len", 13, "--json"]
    if way == "offline":
        done = sapwood("bench", model, "--page-size", 4, *flags)
    else:
        streaming = ["--incremental-streaming-output"] * (way == "incremental")
        with server.launch(model, "--page-size", 4, *streaming) as running:
            done = sapwood("bench", "--url", running.url, *flags)
    turns = server.strict_json(done.stdout)["turns"]
    assert [turn["prompt_len"] for turn in turns] == [20, 53, 86]
    # Whole pages of the last prompt and its reply, whose final token was never computed.
    assert [turn["cache_hit_rate"] for turn in turns] == pytest.approx([0, 32 / 53, 64 / 86])


def test_a_sweep_draws_what_it_reports(model, tmp_path):
    odd = tmp_path / "a <b> & c"
    odd.symlink_to(model)
    flags = ["--input-len", 20, "--output-len", 6, "--num-prompts", 40, "--json"]
    plot = tmp_path / "sweep.svg"
    done = sapwood("bench", odd, *flags, "--sweep-concurrency", "16,1,4", "--plot", plot)
    runs = server.strict_json(done.stdout)["runs"]
    loads = [(run["max_concurrency"], run["num_prompts"]) for run in runs]
    assert loads == [(1, 8), (4, 10), (16, 40)]
    picture = ElementTree.parse(plot)
    assert picture.find("{*}text").text.startswith(str(odd))
    keys = "time_to_first_token_ms", "time_between_tokens_ms", "end_to_end_ms"
    for key, panel in zip(keys, picture.findall("{*}g"), strict=True):
        # The last label of each axis gives the scale of the panel.
        labels = [(t.get("x"), t.get("y"), t.text) for t in panel.findall("{*}text")]
        width, _, fastest = map(float, [label for label in labels if label[1] == "297.0"][-1])
        slowest = float([label for label in labels if label[0] == "-7.0"][-1][2])
        for curve in panel.findall("{*}polyline"):
            for run, point in zip(runs, curve.get("points").split(), strict=True):
                x, y = map(float, point.split(","))
                assert x == pytest.approx(width * run["output_tokens_per_s"] / fastest, abs=0.1)
                assert y == pytest.approx(
                    280 * (1 - run[key][curve.get("class")] / slowest), abs=0.1
                )


def test_a_sweep_of_rates_needs_no_time_between_tokens(running, tmp_path):
    flags = ["--output-len", 1, "--sweep-request-rate", "250.5,1000", "--plot", tmp_path / "a.svg"]
    rows = sapwood("bench", "--url", running.url, "--input-len", 4, *flags).stdout.splitlines()
    assert [row.split()[:2] for row in rows[-2:]] == [["250.5", "8"], ["1000", "16"]]
    assert len(ElementTree.parse(tmp_path / "a.svg").findall("{*}g")) == 2


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--sweep-concurrency 1,,2", 2, "--sweep-concurrency must"),
        ("--sweep-concurrency 1 --sweep-request-rate 1", 1, "not both"),
        ("--sweep-concurrency 1 --max-concurrency 1", 1, "takes the place"),
        ("--plot a.svg", 1, "--plot needs"),
        ("--sweep-concurrency 1 --plot /no/such/a.svg", 1, "cannot write"),
    ],
)
def test_a_bad_sweep_is_refused_before_the_model_loads(flags, status, words):
    assert words in sapwood("bench", "/no/model", *flags.split(), status=status).stderr


def test_bench_sends_its_key_and_reads_incremental_streams(model):
    with server.launch(model, "--api-key", "k1", "--incremental-streaming-output") as locked:
        assert "401" in sapwood("bench", "--url", locked.url, *WORKLOAD, status=1).stderr
        sapwood("bench", "--url", locked.url, "--api-key", "k1", *WORKLOAD)


def test_bench_gives_no_figures_for_a_workload_that_the_server_changes(running):
    def failure(*flags):
        return sapwood("bench", "--url", running.url, "--num-prompts", 1, *flags, status=1).stderr

    assert "status 400" in failure("--input-len", 300)
    assert "7 of 20 tokens" in failure("--input-len", 250, "--output-len", 20)
