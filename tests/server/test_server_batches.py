"""Files and batches through the official client, their storage, and `sapwood run-batch`."""

import codecs
import gzip
import json
import os
import pty
import random
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
from exchanges import CHAT, ENDLESS, GENERATE, PATHS, TEXT, body_for, texts_of, wait_for_requests
from support import hosts, server
from support.server import eventually


def client_of(running):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{running.url}/v1", api_key="-", http_client=direct)


def line(name, body, url=TEXT, **changes):
    row = {"custom_id": name, "method": "POST", "url": url, "body": body} | changes
    return json.dumps(row, ensure_ascii=False) + "\n"


def numbered(count, **settings):
    return "".join(line(f"n{n}", body_for(TEXT, f"Line {n}", **settings)) for n in range(count))


def start(client, data, url=TEXT):
    data = data.encode() if isinstance(data, str) else data
    file = client.files.create(file=("input.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h").id


def final(client, batch):
    def state():
        found = client.batches.retrieve(batch)
        return found.status in ("completed", "failed", "cancelled") and found

    return eventually(state)


def parse_rows(data):
    return [server.strict_json(text) for text in data.splitlines()]


def rows(client, file):
    return parse_rows(client.files.content(file).content)


def texts(found, url=TEXT):
    return [(row["custom_id"], texts_of(url, row["response"]["body"])) for row in found]


def answers(client, batch, url=TEXT):
    state = final(client, batch)
    assert (state.status, state.error_file_id) == ("completed", None), state
    return texts(rows(client, state.output_file_id), url)


@pytest.mark.parametrize("size", [0, 1, 2**19, 65 * 2**20 + 1])
def test_a_file_comes_back_byte_for_byte_until_it_is_deleted(client, size):
    data = (b"\r\n--\r\n" + random.Random(size).randbytes(size))[:size]
    file = client.files.create(file=("../é; a=b.jsonl", data), purpose="user_data")
    assert (file.filename, file.bytes, file.purpose) == ("../é; a=b.jsonl", size, "user_data")
    assert client.files.retrieve(file.id) == file
    assert client.files.content(file.id).content == data
    assert client.files.delete(file.id).deleted
    for use in client.files.retrieve, client.files.content, client.files.delete:
        with pytest.raises(openai.NotFoundError):
            use(file.id)


def test_lists_come_in_pages_even_while_their_items_are_deleted(client):
    made = [client.files.create(file=("f", b"x"), purpose="vision").id for _ in range(5)]
    assert [file.id for file in client.files.list(purpose="vision", order="asc", limit=2)] == made
    listed = client.files.list(purpose="vision", limit=2)
    assert [client.files.delete(file.id).id for file in listed] == made[::-1]
    batches = [start(client, numbered(1)) for _ in range(3)]
    assert [batch.id for batch in client.batches.list(limit=2)][:3] == batches[::-1]
    assert all(answers(client, batch) for batch in batches)


def test_each_bad_call_is_told_its_mistake(served):
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    batch = {"input_file_id": "../format", "endpoint": TEXT}
    calls = [
        (served.post("/v1/files"), 400, "multipart/form-data"),
        (served.http.post("/v1/files", content=b"--b\r\n", headers=form), 400, "last boundary"),
        (served.http.post("/v1/files", content=b"--b\r\n--b--", headers=form), 400, "Disposition"),
        (served.http.post("/v1/files", files={"file": b"x"}), 400, "purpose"),
        (served.http.post("/v1/files", files={"other": b"x"}), 400, "file must be"),
        (served.get("/v1/files?limit=0"), 400, "limit"),
        (served.get("/v1/files/..%2Fformat/content"), 404, "no route"),
        (served.post("/v1/batches", **batch), 404, "no file"),
        (served.post("/v1/batches", **batch | {"endpoint": "/flush_cache"}), 400, "endpoint"),
        (served.post("/v1/batches", **batch, metadata={"a": 1}), 400, "metadata"),
        (served.post("/v1/batches/none/cancel"), 404, "no batch"),
    ]
    for response, status, words in calls:
        assert (response.status_code, words in response.text) == (status, True), response.text


@pytest.mark.parametrize("url", PATHS)
def test_a_batch_gives_the_replies_of_its_route_in_the_order_of_its_input(served, client, url):
    bodies = {f"n{n}": body_for(url, f"Line {n}", max_tokens=12 - n, n=1 + n % 2) for n in range(9)}
    batch = start(client, "".join(line(name, body, url) for name, body in bodies.items()), url)
    expected = [(name, texts_of(url, served.reply(url, **body))) for name, body in bodies.items()]
    assert answers(client, batch, url) == expected
    tokens = sum((12 - n) * (1 + n % 2) for n in range(9))
    assert final(client, batch).usage.output_tokens == tokens
    with pytest.raises(openai.BadRequestError, match="completed"):
        client.batches.cancel(batch)


def test_a_bad_body_fails_only_its_own_line(client):
    changes = {"first": {}, "top_p": {"top_p": 7}, "stream": {"stream": True}, "last": {}}
    data = "".join(line(name, body_for(TEXT) | change) for name, change in changes.items())
    state = final(client, start(client, data))
    assert state.request_counts.to_dict() == {"total": 4, "completed": 2, "failed": 2}
    assert [row["custom_id"] for row in rows(client, state.output_file_id)] == ["first", "last"]
    for row in rows(client, state.error_file_id):
        assert row["response"]["status_code"] == 400
        assert row["custom_id"] in row["error"]["message"]


GOOD = line("good", body_for(TEXT)).encode()
MALFORMED = {
    "repeats that of line 1": (GOOD + b"\r\n" + GOOD, 3),
    "one whole JSON object": (GOOD + GOOD[:30], 2),
    "not a list": (b"[]", 1),
    "custom_id must be": (line(7, {}), 1),
    "method must be": (line("a", {}, method="GET"), 1),
    "url must be /v1/completions": (line("a", {}, CHAT), 1),
    "body must be": (line("a", "text"), 1),
    "save the file as UTF-8": (line("é", {}).encode("cp1252"), 1),
    "compressed": (gzip.compress(GOOD, mtime=0), 1),
    "no requests": (b"\n \n", None),
}


@pytest.mark.parametrize("words", MALFORMED)
def test_a_malformed_input_fails_with_its_line_and_cause(client, words):
    data, number = MALFORMED[words]
    state = final(client, start(client, data))
    assert (state.status, state.errors.data[0].line) == ("failed", number)
    assert words in state.errors.data[0].message


def test_an_input_means_the_same_however_it_was_saved(client):
    # In UTF-16, both bytes of U+0A0D look like line endings. The padding crosses a block.
    text = line("\u0a0d🦜", body_for(TEXT, "é\u0a0d🦜"), padding="é" * 40_000) + numbered(2)
    windows = text.replace("\n", "\r\n")
    expected = answers(client, start(client, text))
    for data in [
        codecs.BOM_UTF8 + windows.encode() + b"\x1a",
        "\n" + text.replace("\n", "\n \t\n\n").rstrip(),
        text.replace("\n", "\r"),
        codecs.BOM_UTF16_LE + windows.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        text.encode("utf-16-le"),
    ]:
        assert answers(client, start(client, data)) == expected


def test_a_batch_yields_to_other_requests_and_keeps_its_answers_when_cancelled(served, client):
    batch = start(client, GOOD.decode() + numbered(8, max_tokens=ENDLESS))
    eventually(lambda: client.batches.retrieve(batch).request_counts.completed == 1)
    eventually(lambda: served.load()["num_running_reqs"] == 4)
    assert served.post("/abort_request", abort_all=True).status_code == 200
    assert len(served.reply(TEXT, **body_for(TEXT, n=2))["choices"]) == 2
    assert client.batches.cancel(batch).status == "cancelling"
    state = final(client, batch)
    assert client.batches.cancel(batch).status == state.status == "cancelled"
    assert [row["custom_id"] for row in rows(client, state.output_file_id)] == ["good"]
    wait_for_requests(served, 0)


def test_a_pause_holds_a_batch_and_cuts_no_answer_short(served, client):
    batch = start(client, numbered(40, max_tokens=200))
    eventually(lambda: client.batches.retrieve(batch).request_counts.completed > 0)
    served.reply("/pause_generation")
    assert served.post("/flush_cache").status_code == 200
    served.reply("/continue_generation")
    assert len(answers(client, batch)) == 40
    assert final(client, batch).usage.output_tokens == 40 * 200


def wait_for_rows(journal, count):
    eventually(lambda: journal.exists() and journal.read_bytes().count(b"}\n") >= count)


def test_a_killed_batch_resumes_with_each_line_answered_once(launch, model, tmp_path):
    flags = "--file-storage-path", tmp_path, "--max-running-requests", 4, "--max-queued-requests", 1
    count, batch, kept = 600, None, []
    for tail in b'{"id": "batch', b"\0" * 100 + b"\n", b"":
        with server.launch_to_kill(model, *flags, "--served-model-name", "org/tiny") as running:
            client = client_of(running)
            if not batch:
                batch = start(client, numbered(count))
                client.files.delete(client.batches.retrieve(batch).input_file_id)
            journal = tmp_path / "batches" / f"{batch}.journal"
            wait_for_rows(journal, len(kept) + 1)
        whole = journal.read_bytes().rpartition(b"\n")[0]
        kept = parse_rows(whole)
        journal.write_bytes(whole + b"\n" + tail)
    assert 0 < len(kept) < count
    (tmp_path / "files" / "file-torn.data.draft").touch()

    with launch(*flags) as running:
        client = client_of(running)
        state = final(client, batch)
        found = rows(client, state.output_file_id)
        assert "another server" in server.refusal(model, *flags)
    assert [row["custom_id"] for row in found] == [f"n{n}" for n in range(count)]
    assert all(row in found for row in kept)  # each reply has a random id, so none was made again
    assert state.usage.output_tokens == 8 * count
    assert sorted(path.suffix for path in tmp_path.glob("*/*")) == [".data", ".json", ".json"]
    with launch(*flags) as running:
        assert final(client_of(running), batch) == state


def test_a_lost_node_fails_no_line_of_a_batch(launch, model, tmp_path):
    storage = "--file-storage-path", tmp_path
    flags = "--tp-size", 2, "--max-running-requests", 2, "--served-model-name", "org/tiny"
    with hosts.spawn_nodes(model, [[*flags, *storage], flags]) as nodes:
        hosts.await_health(*nodes)
        batch = start(client_of(nodes[0]), numbered(300))
        journal = tmp_path / "batches" / f"{batch}.journal"
        wait_for_rows(journal, 1)
        nodes[1].process.kill()
        assert hosts.exit_statuses(nodes[:1]) == [1]
    assert len(parse_rows(journal.read_bytes())) < 300
    with launch(*storage) as running:
        assert len(answers(client_of(running), batch)) == 300


def test_storage_of_version_1_is_read_and_a_later_one_is_refused(launch, model, tmp_path):
    row = {"id": "batch_1-req_1", "custom_id": "n1", "error": None}
    row["response"] = {"status_code": 200, "body": {"choices": [{"text": "from before"}]}}
    batch = {"id": "batch_1", "object": "batch", "model": "org/tiny", "endpoint": TEXT}
    batch |= {"status": "in_progress", "request_counts": {"total": 2}}
    contents = {
        "format.json": '{"format": "sapwood-storage", "version": 1}',
        "files/file-1.json": '{"id": "file-1", "object": "file", "bytes": 2, "filename": "a"}',
        "files/file-1.data": "hi",
        "batches/batch_1.json": json.dumps(batch),
        "batches/batch_1.input": numbered(2),
        "batches/batch_1.journal": json.dumps(row) + "\n",
        "batches/batch_2.json": json.dumps(batch | {"id": "batch_2", "model": "another"}),
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    with launch("--file-storage-path", tmp_path) as running:
        client = client_of(running)
        assert client.files.content("file-1").text == "hi"
        assert answers(client, "batch_1")[1:] == [("n1", ["from before"])]
        assert "the model 'another'" in final(client, "batch_2").errors.data[0].message
    (tmp_path / "format.json").write_text('{"format": "sapwood-storage", "version": 2}')
    assert "version 2" in server.refusal(model, "--file-storage-path", tmp_path)


def run_batch(model, folder, stderr=subprocess.PIPE, output="out.jsonl"):
    words = [server.BINARY, "run-batch", model, "-i", "in.jsonl", "-o", output]
    words += ["--dtype", "float32", "--max-total-tokens", "8192"]
    return subprocess.Popen(words, cwd=folder, stderr=stderr, text=True)


def test_run_batch_answers_as_the_server_does_and_draws_a_bar(served, model, tmp_path):
    lines = [line(url, body_for(url), url) for url in PATHS] + [line("bad", {}, GENERATE)]
    (tmp_path / "in.jsonl").write_text("".join(lines), "utf-16", newline="\r\n")
    with ExitStack() as stack:
        screen, terminal = (stack.enter_context(os.fdopen(end, "rb", 0)) for end in pty.openpty())
        assert run_batch(model, tmp_path, terminal).wait(server.PATIENCE_SECONDS) == 0
        terminal.close()
        shown = b""
        while b"wrote" not in shown:
            shown += screen.read(4096)
    assert b"[================] 4/4, 1 failed" in shown
    *good, bad = parse_rows((tmp_path / "out.jsonl").read_bytes())
    for url, row in zip(PATHS, good, strict=True):
        assert texts([row], url) == [(url, texts_of(url, served.reply(url, **body_for(url))))]
    assert bad["response"]["status_code"] == 400
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_run_batch_finds_mistakes_before_it_loads_a_model(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(GOOD * 2)
    mistakes = {"out": "line 2: custom_id", "in.jsonl": "overwrite", "no/out": "cannot write in"}
    for output, words in mistakes.items():
        process = run_batch("./no-model", tmp_path, output=output)
        assert words in process.communicate()[1]
        assert process.returncode == 1


@pytest.mark.skipif("SAPWOOD_SANITIZER" in os.environ, reason="a sanitizer holds on to memory")
def test_run_batch_resumes_and_needs_far_less_memory_than_its_files(model, tmp_path):
    count, journal = 50_000, tmp_path / "out.jsonl.journal"
    body = {"prompt": [5], "max_tokens": 1, "user": "x" * 2000}
    with (tmp_path / "in.jsonl").open("w") as file:
        file.writelines(line(str(number), body) for number in range(count))

    def peak_bytes_at(process, journal_bytes):
        eventually(lambda: journal.exists() and journal.stat().st_size > journal_bytes)
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    with run_batch(model, tmp_path) as process:
        try:
            peak = peak_bytes_at(process, 200 * count)
        finally:
            process.kill()
    assert peak < (tmp_path / "in.jsonl").stat().st_size * 0.75
    assert "resuming" in run_batch(model, tmp_path).communicate()[1]
    found = parse_rows((tmp_path / "out.jsonl").read_bytes())
    assert [(row["custom_id"], row["error"]) for row in found] == [
        (str(number), None) for number in range(count)
    ]
