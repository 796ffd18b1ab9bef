"""Models named by a hub id: downloads, the shared cache, and all that can go wrong with them."""

import base64
import json
import os
import pty
import re
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import huggingface_hub
import pytest
import safetensors.torch
from support import checkpoints, server, tls
from support.mock_hub import MODEL, MockHub, etag

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CHAT = json.dumps({"messages": [{"role": "user", "content": "hello"}]})


@pytest.fixture
def files():
    return {path.name: path.read_bytes() for path in checkpoints.shared().iterdir()}


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """An empty HF_HOME, and no other setting from outside."""
    for name in list(os.environ):
        if re.match("HF_|HUGGING|TRANSFORMERS_|SSL_|.*_PROXY|.*_CA_BUNDLE", name.upper()):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture(autouse=True)
def hub(home, monkeypatch, files):
    with MockHub() as mock:
        mock.publish(files)
        monkeypatch.setenv("HF_ENDPOINT", mock.url + "/")
        yield mock


@pytest.fixture
def dead_url():
    """A port of our own on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def cache(home):
    return home / "hub/models--acme--tiny"


def serve(*flags, **env):
    """Starts a server, which loads every weight, and returns its log."""
    with server.launch(MODEL, *flags, env=env) as running:
        return running.log()


def render(**env):
    command = [server.BINARY, "render", "--model-path", MODEL]
    return subprocess.run(command, input=CHAT, capture_output=True, text=True, env=os.environ | env)


@contextmanager
def started(stderr=subprocess.PIPE):
    command = [server.BINARY, "serve", MODEL, "--port", str(server.free_port())]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=stderr, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def snapshot(cache, revision="main"):
    folder = cache / "snapshots" / (cache / "refs" / revision).read_text()
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def ranges(hub, name=WEIGHTS):
    return [wanted for fetched, wanted in hub.downloads() if fetched == name]


def test_only_the_needed_files_are_fetched_and_only_once(hub, files, cache):
    others = ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"]
    hub.publish(files | dict.fromkeys(others, b"unwanted"))
    assert "hello" in render().stdout
    assert WEIGHTS not in snapshot(cache)
    assert "\r" not in serve()
    assert snapshot(cache) == files
    assert sorted(name for name, _ in hub.downloads()) == sorted(files)

    hub.requests.clear()
    serve()
    assert len(hub.requests) == 1


def test_a_tiktoken_file_is_fetched_but_not_the_python_beside_it(hub, files, cache):
    del files["tokenizer.json"]
    lines = [b"%s %d\n" % (base64.b64encode(bytes([byte])), byte) for byte in range(256)]
    files["tiktoken.model"] = b"".join(lines)
    files["tokenizer_config.json"] = b'{"added_tokens_decoder": {}}'
    hub.publish(files | {"tokenization_kimi.py": b"unwanted"})
    with server.launch(MODEL) as running:
        assert running.reply("/tokenize", prompt="hi")["tokens"] == list(b"hi")
    assert snapshot(cache) == files


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "rwkv"}, "rwkv"),
        ({"intermediate_size": 2**24, "num_hidden_layers": 400}, "not enough memory"),
    ],
)
def test_no_weights_are_fetched_for_a_model_that_cannot_be_served(
    hub, files, cache, changes, message
):
    serve()
    config = json.dumps(json.loads(files["config.json"]) | changes).encode()
    hub.publish(files | {"config.json": config, WEIGHTS: b"newer"})
    hub.requests.clear()
    assert message in server.refusal(MODEL)
    assert not ranges(hub)
    assert snapshot(cache) == files


def test_a_plan_needs_no_weights(hub, cache):
    subprocess.run([server.BINARY, "plan", MODEL], capture_output=True, check=True)
    assert WEIGHTS not in snapshot(cache)


def test_the_shards_of_the_index_download_side_by_side(hub, files, cache):
    tensors = safetensors.torch.load(files.pop(WEIGHTS))
    places = {name: f"part {index % 2}.safetensors" for index, name in enumerate(tensors)}
    files[INDEX] = json.dumps({"weight_map": places}).encode()
    for shard in set(places.values()):
        files[shard] = safetensors.torch.save({n: tensors[n] for n in places if places[n] == shard})
        hub.faults[shard] = ["hold"]
    hub.publish(files | {"stale.safetensors": b"unwanted"})
    with started():
        server.eventually(lambda: all(ranges(hub, shard) for shard in places.values()))
    serve()
    assert snapshot(cache) == files


def test_huggingface_hub_reads_our_cache(hub, home, files):
    serve()
    (repository,) = huggingface_hub.scan_cache_dir(home / "hub").repos
    assert {file.file_name for file in repository.refs["main"].files} == set(files)
    hub.requests.clear()
    for name in files:
        huggingface_hub.hf_hub_download(MODEL, name, cache_dir=home / "hub", endpoint=hub.url)
    assert hub.downloads() == []


def test_we_read_the_cache_of_huggingface_hub(hub, home, files):
    for name in files:
        huggingface_hub.hf_hub_download(MODEL, name, cache_dir=home / "theirs", endpoint=hub.url)
    hub.requests.clear()
    serve(HF_HUB_CACHE=str(home / "theirs"), HF_HUB_OFFLINE="1")
    assert hub.requests == []
    serve(HF_HUB_CACHE=str(home / "theirs"))
    assert hub.downloads() == []


def test_revisions_share_the_files_that_they_have_in_common(hub, files, cache):
    changed = files | {"config.json": files["config.json"] + b"\n"}
    commit = hub.publish(changed, "refs/pr/1")
    serve()
    serve("--revision", "refs/pr/1")
    serve("--revision", commit, HF_HUB_OFFLINE="true")
    assert (snapshot(cache), snapshot(cache, "refs/pr/1")) == (files, changed)
    assert ranges(hub) == [None]


def test_broken_connections_resume_where_they_stopped(hub, files, cache):
    hub.faults[WEIGHTS] = ["cut"] * 6 + [503, 429, "ignore range"]
    serve()
    assert snapshot(cache) == files
    assert ranges(hub)[:2] == [None, f"bytes={len(files[WEIGHTS]) // 2}-"]
    assert len(ranges(hub)) == 9


def test_a_silent_connection_is_given_up(hub):
    hub.faults[WEIGHTS] = ["hold"]
    assert f"resuming {WEIGHTS}" in serve(HF_HUB_DOWNLOAD_TIMEOUT="1")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_download_stays_invisible_and_resumes(hub, files, cache, ending):
    hub.faults[WEIGHTS] = ["hold"]
    partial = cache / "blobs" / f"{etag(WEIGHTS, files[WEIGHTS])}.incomplete"
    half = len(files[WEIGHTS]) // 2
    with started() as process:
        server.eventually(lambda: partial.exists() and partial.stat().st_size == half)
        process.send_signal(ending)
        process.wait(server.PATIENCE_SECONDS)
    assert list(cache.glob(f"snapshots/*/{WEIGHTS}")) == []
    serve()
    assert ranges(hub) == [None, f"bytes={half}-"]
    assert snapshot(cache) == files


@pytest.mark.parametrize("cause", ["hub", "disk"])
def test_a_download_that_cannot_go_on_says_why_and_resumes_later(hub, files, cache, cause):
    half = len(files[WEIGHTS]) // 2
    if cause == "hub":
        hub.faults[WEIGHTS] = ["cut"] + [503] * 100
        message, words = server.refusal(MODEL), "503"
    else:
        message = server.refusal(MODEL, launcher=["prlimit", f"--fsize={half}"])
        words = "File too large"
    assert words in message.splitlines()[-1]
    hub.faults.clear()
    serve()
    assert ranges(hub)[-1] == f"bytes={half}-"
    assert snapshot(cache) == files


@pytest.mark.parametrize("surplus", [-100, 0, 100])
def test_a_damaged_partial_file_is_replaced(files, cache, surplus):
    (cache / "blobs").mkdir(parents=True)
    partial = cache / "blobs" / f"{etag(WEIGHTS, files[WEIGHTS])}.incomplete"
    partial.write_bytes(bytes(len(files[WEIGHTS]) + surplus))
    serve()
    assert snapshot(cache) == files


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_a_file_that_keeps_arriving_damaged_is_refused(hub, files, cache, name):
    hub.faults[name] = ["damage"] * 2
    assert f"{name} arrives damaged" in server.refusal(MODEL)
    assert not (cache / "blobs" / etag(name, files[name])).exists()


def test_a_second_process_waits_for_the_first(hub, files, cache):
    hub.faults[WEIGHTS] = ["hold"]
    with started() as first:
        server.eventually(hub.holding.is_set)
        with started() as second:
            assert any("waiting for another process" in line for line in second.stderr)
            hub.released.set()
            server.eventually(lambda: list(cache.glob(f"snapshots/*/{WEIGHTS}")))
            assert (first.poll(), second.poll()) == (None, None)
    serve()
    assert ranges(hub) == [None]


def test_a_terminal_gets_a_bar():
    screen, terminal = pty.openpty()
    shown = b""
    with started(stderr=terminal), suppress(OSError):
        os.close(terminal)
        while b"=] 100% of" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert b"=] 100% of" in shown


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_opens_the_gate_and_goes_nowhere_else(hub, home, source):
    hub.token = "hf_secret"
    assert "is gated" in (message := server.refusal(MODEL)) and "HF_TOKEN" in message
    assert "hf_wrong" not in server.refusal(MODEL, env={"HF_TOKEN": "hf_wrong"})
    (home / "token").write_text("hf_secret\r\n" if source == "file" else "hf_stale")
    assert "hf_secret" not in serve(HF_TOKEN="hf_secret" if source == "variable" else "")
    at_storage = [request for request in hub.requests if request.at_storage]
    assert [request.headers["Authorization"] for request in at_storage] == [None]


def test_the_cache_stands_in_for_a_failing_hub(hub, files, dead_url):
    serve()
    assert "using the cached copy" in serve(HF_ENDPOINT=dead_url)
    hub.status = 503
    assert "using the cached copy" in serve()


def test_a_failed_update_leaves_the_old_commit_in_use(hub, files, cache):
    serve()
    hub.publish(files | {WEIGHTS: b"newer"})
    hub.faults[WEIGHTS] = [403]
    assert "using the cached copy" in serve()
    assert snapshot(cache) == files


def test_without_a_hub_the_message_says_what_the_cache_lacks(dead_url):
    assert "HF_HUB_OFFLINE" in server.refusal(MODEL, env={"HF_HUB_OFFLINE": "1"})
    assert render().returncode == 0
    message = server.refusal(MODEL, env={"HF_ENDPOINT": dead_url})
    assert f"cannot reach {dead_url}" in message and f"lacks {WEIGHTS}" in message


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_requests_go_through_the_proxy(hub, dead_url, variable):
    assert render(HF_ENDPOINT=dead_url, **{variable: hub.url}).returncode == 0
    hub.requests.clear()
    assert render(no_proxy="127.0.0.1", **{variable: dead_url}).returncode == 0
    assert hub.requests


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_private_certificate_is_trusted_only_when_named(home, files, variable):
    with MockHub(tls.server_context(home)) as secure:
        secure.publish(files)
        assert "SSL_CERT_FILE" in render(HF_ENDPOINT=secure.url).stderr
        trust = {variable: str(home / "certificate.pem")}
        assert render(HF_ENDPOINT=secure.url, **trust).returncode == 0


def test_unusable_weights_are_refused_before_they_download(hub, files):
    config = json.loads(files["config.json"]) | {"quantization_config": {"quant_method": "aqlm"}}
    hub.publish(files | {"config.json": json.dumps(config).encode()})
    assert "aqlm" in server.refusal(MODEL)
    hub.publish({"config.json": files["config.json"], "pytorch_model.bin": b"pickle"})
    assert "pytorch_model.bin is a pickle" in server.refusal(MODEL)
    assert not any(request.at_storage for request in hub.requests)


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        ({"X-Linked-Size": 1 << 60}, "make room, or set HF_HOME"),
        ({"X-Linked-Size": 1000}, "more of model.safetensors than it announced"),
        ({"X-Linked-Etag": '"../../escaped"'}, "no usable size and ETag"),
    ],
)
def test_what_the_hub_announces_is_checked(hub, headers, words):
    hub.announced[WEIGHTS] = headers
    assert words in server.refusal(MODEL)


def test_names_from_the_hub_stay_inside_the_cache(hub, files, home):
    hub.publish(files | {"additional_chat_templates/../../escaped.jinja": b"text"})
    assert render().returncode == 0
    assert list(home.rglob("escaped*")) == []
    hub.publish(files | {INDEX: b'{"weight_map": {"w": "../escaped.safetensors"}}'})
    assert "not a file of the model's folder" in server.refusal(MODEL)


def test_a_mistyped_name_gets_its_own_message(hub, home):
    assert "check the spelling" in server.refusal("acme/tinny")
    assert "has no revision v9" in server.refusal(MODEL, "--revision", "v9")
    hub.requests.clear()
    assert "no branch, tag or commit" in server.refusal(MODEL, "--revision", "../main")
    for path in (home / "gone", "./gone", "~/gone", "models/acme/gone"):
        assert f"there is no folder '{path}'" in server.refusal(path)
    assert "is a file" in server.refusal(checkpoints.shared() / WEIGHTS)
    assert hub.requests == []
