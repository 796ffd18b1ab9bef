"""Every API takes images, from where the rules allow. All URLs here lead to this file's servers."""

import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from support import checkpoints, server, tls, vision
from support.images import data_url, encode, noise, to_base64

CHAT = "/v1/chat/completions"
IMAGE, OTHER = noise(112, 84), noise(112, 84, seed=1)
FLAGS = ["--device", "cpu", "--dtype", "float32", "--disable-radix-cache"]
GREEDY = dict(temperature=0, max_tokens=12)


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits.append(self.path)
        _, kind, target = f"{self.path}/".split("/", 2)
        if kind == "slow":
            self.server.release.wait(server.PATIENCE_SECONDS)
        self.send_response(dict(to=302, circle=302, missing=404).get(kind, 200))
        self.send_header("Location", target[:-1] if kind == "to" else "/circle")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(bytes(2 << 20) if kind == "huge" else encode(IMAGE))

    def log_message(self, *_):
        pass


class HostServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def hosting(address, context=None):
    with HostServer((address, 0), Host) as running:
        running.visits, running.release = [], threading.Event()
        running.url = f"http{'s' if context else ''}://{address}:{running.server_port}"
        if context:
            running.socket = context.wrap_socket(running.socket, server_side=True)
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.release.set()
        running.shutdown()


@pytest.fixture
def host():
    with hosting("127.0.0.1") as running:
        yield running


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


@pytest.fixture(scope="module")
def lenient(folder):
    flags = ["--allowed-media-networks", "127.0.0.1", "--allowed-local-media-path", folder]
    with server.launch(vision.shared("qwen2_vl"), *FLAGS, *flags, "--max-media-mb", 1) as running:
        yield running


@pytest.fixture(scope="module")
def strict():
    flags = ["--max-images-per-request", 2, "--context-length", 100]
    with server.launch(vision.shared("qwen2_vl"), *FLAGS, *flags) as running:
        yield running


def messages(*urls, words="what?"):
    parts = [dict(type="image_url", image_url=dict(url=url)) for url in urls]
    return [dict(role="user", content=[dict(type="text", text="a"), *parts, text(words)])]


def text(words, kind="text"):
    return dict(type=kind, text=words)


def answer(running, *urls):
    return running.reply(CHAT, messages=messages(*urls), **GREEDY)["choices"][0]["message"][
        "content"
    ]


def refusal(running, *urls, **changes):
    response = running.post(CHAT, messages=messages(*urls, **changes), **GREEDY)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_all_apis_make_the_same_prompt(lenient):
    url = data_url(IMAGE)
    expected = answer(lenient, url)
    assert expected != answer(lenient, data_url(OTHER))

    prompt = f"<|turn|>user\na{vision.QWEN_IMAGE}what?<|end|><|turn|>assistant\n"
    sampling = dict(temperature=0, max_new_tokens=12)
    native = lenient.generate(text=prompt, image_data=url, sampling_params=sampling)
    tokens = native["meta_info"]["prompt_tokens"]
    assert native["text"] == expected
    assert lenient.reply("/tokenize", messages=messages(url))["count"] == tokens

    source = dict(type="base64", media_type="image/png", data=to_base64(IMAGE))
    blocks = [text("a"), dict(type="image", source=source), text("what?")]
    body = dict(messages=[dict(role="user", content=blocks)], **GREEDY)
    assert lenient.reply("/v1/messages", **body)["content"][0]["text"] == expected
    assert lenient.reply("/v1/messages/count_tokens", **body)["input_tokens"] == tokens

    parts = [text("a", "input_text"), dict(type="input_image", image_url=url), text("what?")]
    limits = dict(temperature=0, max_output_tokens=12)
    first = lenient.reply("/v1/responses", input=[dict(role="user", content=parts)], **limits)
    assert first["output"][0]["content"][0]["text"] == expected
    second = lenient.reply("/v1/responses", input="b", previous_response_id=first["id"], **limits)
    assert second["usage"]["input_tokens"] > tokens

    events = lenient.stream(CHAT, messages=messages(url), n=2, **GREEDY)
    deltas = [choice for event in events for choice in event["choices"] if choice["index"] == 1]
    assert "".join(choice["delta"].get("content") or "" for choice in deltas) == expected


def test_the_result_of_a_tool_may_hold_an_image(lenient):
    def count(*blocks):
        call = dict(type="tool_use", id="1", name="look", input={})
        result = dict(type="tool_result", tool_use_id="1", content=[text("here"), *blocks])
        turns = zip(["user", "assistant", "user"], [text("look"), call, result], strict=True)
        history = [dict(role=role, content=[block]) for role, block in turns]
        return lenient.reply("/v1/messages/count_tokens", messages=history)["input_tokens"]

    image = dict(type="image", source=dict(type="url", url=data_url(IMAGE)))
    assert count(image) == count() + 2 + 4 * 3


def test_a_line_of_a_batch_may_hold_an_image(lenient):
    body = dict(messages=messages(data_url(IMAGE)), **GREEDY)
    line = json.dumps(dict(custom_id="a", method="POST", url=CHAT, body=body))
    file = lenient.http.post("/v1/files", files=dict(file=line), data=dict(purpose="batch")).json()
    batch = lenient.reply(
        "/v1/batches", input_file_id=file["id"], endpoint=CHAT, completion_window="24h"
    )
    output = server.eventually(
        lambda: lenient.get(f"/v1/batches/{batch['id']}").json()["output_file_id"]
    )
    reply = lenient.get(f"/v1/files/{output}/content").json()["response"]["body"]
    assert reply["choices"][0]["message"]["content"] == answer(lenient, data_url(IMAGE))


def test_every_allowed_source_gives_the_same_image(lenient, host, folder):
    file = folder / "an image.png"
    IMAGE.save(file)
    bare, expected = to_base64(IMAGE), answer(lenient, data_url(IMAGE))
    wrapped = f"data:image/jpeg;base64,{bare[:76]}\r\n{bare[76:]}"
    for url in (
        bare,
        wrapped,
        f"{host.url}/a",
        f"{host.url}/to/{host.url}/b",
        str(file),
        file.as_uri(),
    ):
        assert answer(lenient, url) == expected
    assert host.visits.count("/a") == 1
    jpeg = encode(IMAGE, "JPEG")
    assert answer(lenient, to_base64(jpeg)) == answer(lenient, data_url(jpeg))


def test_https_needs_a_certificate_that_the_server_trusts(lenient, tmp_path):
    flags = [*FLAGS, "--allowed-media-networks", "127.0.0.1"]
    trust = dict(SSL_CERT_FILE=str(tmp_path / "certificate.pem"))
    with hosting("127.0.0.1", tls.server_context(tmp_path)) as secure:
        assert "certificate" in refusal(lenient, f"{secure.url}/a")
        assert not secure.visits
        with server.launch(vision.shared("qwen2_vl"), *flags, env=trust) as running:
            assert answer(running, f"{secure.url}/a") == answer(lenient, data_url(IMAGE))


def test_loopback_and_files_need_their_flags(strict, host, folder):
    for name in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"):
        assert "--allowed-media-networks" in refusal(strict, f"http://{name}:{host.server_port}/a")
    assert host.visits == []
    IMAGE.save(folder / "a.png")
    for url in (str(folder / "a.png"), (folder / "a.png").as_uri()):
        assert "--allowed-local-media-path" in refusal(strict, url)


def test_neither_a_redirect_nor_a_link_leads_out_of_what_is_allowed(lenient, host, folder):
    with hosting("127.0.0.2") as other:
        assert "--allowed-media-networks" in refusal(lenient, f"{host.url}/to/{other.url}/a")
        assert other.visits == []
    outside = folder.with_name(folder.name + "-outside.png")
    IMAGE.save(outside)
    (folder / "link.png").symlink_to(outside)
    for path in (outside, folder / "link.png", folder / ".." / outside.name, folder):
        assert "--allowed-local-media-path" in refusal(lenient, str(path))
    assert "download failed" in refusal(lenient, f"{host.url}/to/{outside.as_uri()}")


def test_a_bad_download_is_named(lenient, host):
    assert "404" in refusal(lenient, f"{host.url}/missing")
    assert "more than 1048576 bytes" in refusal(lenient, f"{host.url}/huge")
    assert "more than 1048576 bytes" in refusal(lenient, data_url(bytes(2 << 20)))
    assert "redirects" in refusal(lenient, f"{host.url}/circle")
    flags = ["--allowed-media-networks", "127.0.0.1", "--media-timeout", 0.2]
    with server.launch(vision.shared("qwen2_vl"), *FLAGS, *flags) as impatient:
        assert "Timeout" in refusal(impatient, f"{host.url}/slow")


def test_slow_hosts_hold_up_no_other_request(lenient, host):
    waiting = 20  # more than there are HTTP workers
    with ThreadPoolExecutor(waiting) as pool:
        slow = [pool.submit(answer, lenient, f"{host.url}/slow") for _ in range(waiting)]
        server.eventually(lambda: len(host.visits) == waiting)
        assert answer(lenient, data_url(IMAGE))
        assert not any(future.done() for future in slow)
        host.release.set()
        assert all(future.result() for future in slow)


def test_a_bad_image_is_a_400_that_names_it(strict):
    good = data_url(IMAGE)
    assert "messages[0].content[2]" in refusal(strict, good, data_url(encode(IMAGE)[:500]))
    assert "not a JPEG" in refusal(strict, data_url(b"plain text"))
    assert "base64" in refusal(strict, "data:image/png;base64,***")
    assert "URL" in refusal(strict, None)
    assert "at most 2 images" in refusal(strict, good, good, good)
    assert "100" in refusal(strict, data_url(noise(330, 330)))
    assert "2 image tokens for 1 images" in refusal(strict, good, words="<|image_pad|>")
    assert strict.post("/generate", text="no marker", image_data=good).status_code == 400
    assert strict.post("/generate", text=["a", "b"], image_data=[good]).status_code == 400
    ending = [dict(role="assistant", content=messages(good)[0]["content"][:2])]
    assert strict.post(CHAT, messages=ending, continue_final_message=True).status_code == 400
    assert answer(strict, good, good)


def test_the_processor_can_be_changed_by_flag():
    flags = ["--mm-process-config", json.dumps(dict(image=dict(max_pixels=5 * 28 * 28)))]
    with server.launch(vision.shared("qwen2_vl"), *FLAGS, *flags) as running:
        assert running.get("/model_info").json()["has_image_understanding"]
        tokens = running.reply("/tokenize", messages=messages(data_url(noise(300, 300))))["tokens"]
    assert tokens.count(vision.IMAGE_TOKEN) == 4


@pytest.mark.parametrize(
    "flags",
    [
        ["--enable-multimodal"],
        ["--allowed-media-networks", "intranet"],
        ["--allowed-local-media-path", "no such folder"],
    ],
)
def test_a_flag_that_cannot_hold_is_refused(flags):
    assert flags[0] in server.refusal(checkpoints.shared(), *flags)
