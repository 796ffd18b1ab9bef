"""The web page, over HTTP and in headless Chromium against a real server.

The model is random, so a reply is dictated by adding a constraint to the page's request on its way.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from exchanges import CHAT, ENDLESS, TEXT, body_for, connect, post_bytes, user, wait_for_requests
from playwright.sync_api import expect, sync_playwright
from support import images, vision
from support.server import PATIENCE_SECONDS
from test_server_agents import CALLS, REPLY, TOOLS, agent_model, saying  # noqa: F401

SOURCES = Path(__file__).parents[2] / "src/server/page"
LOOPBACK_ONLY = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=1000 * PATIENCE_SECONDS)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY)


@pytest.fixture
def page(browser):
    """Fails the test if a script throws or the page breaks its own policy."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(1000 * PATIENCE_SECONDS)
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def agent(launch, agent_model):  # noqa: F811
    with launch(path=agent_model) as running:
        yield running


def visit(page, running, **fields):
    """Returns a list that gathers the page's chat requests. Each goes on with `fields` added."""
    bodies = []

    def amend(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | fields))

    page.route(running.url + CHAT, amend)
    page.goto(running.url)
    expect(page.locator("#status")).to_have_text("Ready")
    return bodies


def configure(page, values):
    page.click("#open-settings")
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Done").click()


def say(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def finished_reply(page, index=0):
    reply = page.locator(".assistant").nth(index)
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def test_the_binary_serves_each_source_file_under_a_strict_policy(served):
    files = {f"/page/{path.name}": path for path in SOURCES.iterdir() if path.suffix != ".h"}
    for address, path in (files | {"/": SOURCES / "index.html"}).items():
        response = served.get(address)
        assert response.content == path.read_bytes()
        policy = response.headers["content-security-policy"]
        sources = {source for rule in policy.split("; ") for source in rule.split()[1:]}
        assert policy.startswith("default-src 'none'")
        assert sources == {"'none'", "'self'", "data:", "'script'"}
    for address in "/page/", "/page/files.h", "/page/a/main.js":
        assert served.get(address).status_code == 404


def test_a_chat_shows_what_the_api_answers_and_sends_it_back_as_history(page, agent):
    bodies = visit(page, agent, **saying("Ash, é and 木."))
    configure(page, {"System prompt": "Be brief.", "Temperature": "0", "Token limit": "99"})
    say(page, "Trees?")
    expect(finished_reply(page).locator(".answer")).to_have_text("Ash, é and 木.")
    say(page, "More?")
    expect(finished_reply(page, 1).locator("footer")).to_contain_text("prompt tokens cached")
    system = {"role": "system", "content": "Be brief."}
    answer = {"role": "assistant", "content": "Ash, é and 木."}
    assert bodies[1]["messages"] == [system, user("Trees?"), answer, user("More?")]
    assert (bodies[1]["temperature"], bodies[1]["max_completion_tokens"]) == (0, 99)
    page.click("#new-chat")
    say(page, "Anew")
    finished_reply(page)
    assert bodies[2]["messages"] == [system, user("Anew")]


def test_text_stays_text(page, agent):
    markup = "<i>a</i> <img src=x> [b](c) &amp; 2**3 + 4**5"
    visit(page, agent, **saying(f"{markup} **<u>** `<s>`\n```html\n<p>\n\n**d**\n```\nEnd"))
    say(page, markup)
    answer = finished_reply(page).locator(".answer")
    nodes = answer.evaluate("node => [...node.childNodes].map(n => [n.nodeName, n.textContent])")
    assert nodes == [
        *(["#text", f"{markup} "], ["B", "<u>"], ["#text", " "], ["CODE", "<s>"]),
        *(["PRE", "<p>\n\n**d**"], ["#text", "End"]),
    ]
    assert page.locator(".user").text_content() == markup


def test_reasoning_and_calls_are_shown_and_go_back_with_their_results(page, agent):
    bodies = visit(page, agent, **saying(REPLY))
    configure(page, {"Tools, as": json.dumps(TOOLS)})
    say(page, "Paint.")
    reply = finished_reply(page)
    expect(reply.locator(".reasoning div")).to_have_text("Hm é.")
    expect(reply.locator(".answer")).to_have_text("On it.")
    expect(reply.locator(".call b")).to_have_text([name for name, _ in CALLS])
    shown = reply.locator(".call pre").all_text_contents()
    assert [json.loads(text) for text in shown] == [arguments for _, arguments in CALLS]
    for field, result in zip(reply.get_by_label("Result").all(), ["done", "pong"], strict=True):
        field.fill(result)
    page.get_by_role("button", name="Send results").click()
    expect(finished_reply(page, 1).locator(".answer")).to_have_text("On it.")
    _, message, *results = bodies[1]["messages"]
    assert message["reasoning_content"] == "Hm é."
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == shown
    assert [r["tool_call_id"] for r in results] == [call["id"] for call in message["tool_calls"]]
    assert [r["content"] for r in results] == ["done", "pong"]


def test_text_appears_while_it_is_written_and_stop_frees_the_slot(page, agent):
    visit(page, agent, regex="(oak ){50000}")
    say(page, "Go on.")
    expect(page.locator(".answer")).to_contain_text("oak oak")
    assert agent.load()["num_running_reqs"] == 1
    page.click("#stop")
    expect(finished_reply(page).locator("footer")).to_have_text("stopped")
    wait_for_requests(agent, 0)


def test_a_failed_message_returns_to_the_composer_with_the_reason(page, agent):
    visit(page, agent)
    for tools, reason in ("[", "not JSON"), ("[7]", "tools"):
        configure(page, {"Tools, as": tools})
        say(page, "Hello")
        expect(page.locator("#error")).to_contain_text(reason)
        expect(page.locator("#prompt")).to_have_value("Hello")
        expect(page.locator("article")).to_have_count(0)


def test_a_failure_within_a_stream_shows_the_servers_reason(page, agent):
    failure = agent.post(CHAT).json()
    visit(page, agent)
    stream = f"data: {json.dumps(failure)}\n\ndata: [DONE]\n\n"
    page.route(agent.url + CHAT, lambda route: route.fulfill(body=stream))
    say(page, "Hello")
    expect(page.locator("#error")).not_to_be_empty()
    assert page.locator("#error").text_content() == f"Failed: {failure['message']}"


def test_an_image_reaches_a_model_that_sees_and_no_other(page, agent, launch):
    png = images.encode(images.noise(64, 48))
    file = {"name": "leaf.png", "mimeType": "image/png", "buffer": png}
    with launch("--context-length", 1024, path=vision.shared("qwen3_vl")) as running:
        bodies = visit(page, running, regex="Seen")
        page.set_input_files("#files", [file, file])
        expect(page.locator("#attachments img")).to_have_count(2)
        page.locator("#attachments button").first.click()
        say(page, "What is it?")
        expect(finished_reply(page).locator(".answer")).to_have_text("Seen")
    image = {"type": "image_url", "image_url": {"url": images.data_url(png)}}
    assert bodies[0]["messages"] == [user([image, {"type": "text", "text": "What is it?"}])]
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 64)

    visit(page, agent)
    expect(page.locator("#attach")).to_be_hidden()
    page.set_input_files("#files", [file])
    expect(page.locator("#error")).to_contain_text("cannot read leaf.png")


def test_the_page_asks_for_a_key_keeps_it_and_notices_a_stop(page, launch):
    with launch("--api-key", "secret") as running:
        page.goto(running.url)
        expect(page.locator("#status")).to_have_text("Needs a key")
        page.get_by_label("API key").fill("secret")
        expect(page.locator("#status")).to_have_text("Ready")
        page.reload()
        expect(page.locator("#model")).to_contain_text("org/tiny")
        expect(page.locator("#no-metrics")).to_be_visible()
    expect(page.locator("#status")).to_have_text("Unreachable")


def test_the_live_view_follows_the_queue_the_latency_and_the_tiers(page, launch):
    flags = "--enable-metrics", "--enable-hierarchical-cache", "--max-total-tokens", 2**17
    with launch(*flags, "--max-running-requests", 1) as running:
        visit(page, running)
        expect(page.locator("#latencies td")).to_have_text(["–"] * 8)
        body = body_for(TEXT, "oak " * 40)
        first, second = (running.reply(TEXT, **body)["usage"] for _ in range(2))
        hits = second["prompt_tokens_details"]["cached_tokens"]
        share = int(100 * hits / (2 * first["prompt_tokens"]) + 0.5)
        expect(page.locator(".tier")).to_contain_text([f"{hits} hit, {share}%", "Host", "Storage"])
        expect(page.locator("#latencies td")).to_have_text([re.compile(r"\d m?s$")] * 8)
        endless = post_bytes(TEXT, body_for(TEXT, max_tokens=ENDLESS))
        with connect(running, endless), connect(running, endless), connect(running, endless):
            expect(page.locator("#running, #waiting")).to_have_text(["1", "2"])
            expect(page.locator("#output-rate")).to_have_text(re.compile("[1-9]"))
        running.reply("/pause_generation")
        expect(page.locator("#status")).to_have_text("Paused")


def test_a_quantile_is_of_what_a_histogram_has_gained_over_all_labels(page, agent):
    def text(*counts):
        return "".join(
            f'sglang:t_bucket{{model_name="a}} b",is_streaming="{kind}",le="{bound}"}} {count}\n'
            for kind in ("false", "true")
            for bound, count in zip(["1.0", "3.0", "+Inf"], counts, strict=True)
        )

    visit(page, agent)
    script = """async ([earlier, later]) => {
        const { Metrics } = await import("/page/metrics.js");
        const quantile = (share) => new Metrics(later).quantile("t", share, new Metrics(earlier));
        return [0.1, 0.5, 0.99].map(quantile);
    }"""
    assert page.evaluate(script, [text(50, 50, 50), text(52, 58, 60)]) == [0.5, 2, 3]


def test_a_phone_shows_one_view_at_a_time_and_nothing_sticks_out(page, agent):
    page.set_viewport_size({"width": 340, "height": 640})
    visit(page, agent, **saying(f"{'w' * 80}\n```\n{'x' * 80}\n```"))
    say(page, "y" * 200)
    finished_reply(page)
    expect(page.locator("aside")).to_be_hidden()
    for selector in "html", "#scroller":
        assert page.locator(selector).evaluate("node => node.scrollWidth <= node.clientWidth")
    page.get_by_text("Live", exact=True).click()
    expect(page.locator("aside")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()
