"""Chat and text completions, as OpenAI's clients see them."""

import json
import shutil

import openai
import pytest
from exchanges import CHAT, PATHS, TEXT, body_for, texts_of, user

SAMPLED = {"temperature": 1, "seed": 7, "max_tokens": 40}
LOGPROBS = {CHAT: {"logprobs": True, "top_logprobs": 3}, TEXT: {"logprobs": 3, "echo": True}}


def merge(into, piece):
    """Joins strings and lists, as a client joins deltas."""
    for name, value in piece.items():
        if isinstance(value, dict):
            merge(into.setdefault("message" if name == "delta" else name, {}), value)
        elif isinstance(into.get(name), str | list):
            into[name] += value
        else:
            into[name] = value


def fold(events):
    choices = {}
    for event in events:
        for piece in event["choices"]:
            choice = choices.setdefault(piece["index"], {})
            assert choice.get("finish_reason") is None, "a choice went on after its end"
            merge(choice, piece)
    return [choices[index] for index in range(len(choices))]


def approximately(value):
    """Batching changes the rounding of logprobs."""
    if isinstance(value, dict):
        return {name: approximately(item) for name, item in value.items()}
    if isinstance(value, list):
        return [approximately(item) for item in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def test_the_official_client_chats(client, tokenizer):
    ask = {"model": "any", "messages": [user("Hello")], "temperature": 0, "max_tokens": 6}
    reply = client.chat.completions.create(**ask, extra_body={"return_token_ids": True})
    [choice] = reply.choices
    prompt = tokenizer.apply_chat_template(
        ask["messages"], add_generation_prompt=True, return_dict=False
    )
    assert (reply.object, reply.model) == ("chat.completion", "org/tiny")
    assert choice.prompt_token_ids == prompt
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + 6)

    with client.chat.completions.stream(**ask) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
    assert "".join(pieces) == choice.message.content

    history = [*ask["messages"], choice.message.model_dump(), user("More")]
    assert client.chat.completions.create(**ask | {"messages": history}).choices


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_official_client_completes_and_lists_models(client):
    ask = {"model": "org/tiny", "prompt": "Once", "temperature": 0}
    reply = client.completions.create(**ask, extra_body={"ignore_eos": True})
    chunks = client.completions.create(**ask, stream=True, extra_body={"ignore_eos": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text
    assert (reply.object, reply.usage.completion_tokens) == ("text_completion", 16)
    assert list(client.models.list()) == [client.models.retrieve("org/tiny")]
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        client.models.retrieve("other")


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize("extra", [{}, {"n": 3}, {"n": 2, "stop": ["e", " t"]}], ids=str)
def test_a_stream_adds_up_to_the_whole_reply_however_it_is_grouped(served, coarse, path, extra):
    body = body_for(path, **SAMPLED, **LOGPROBS[path], **extra, return_token_ids=True)
    whole = served.reply(path, **body)
    for running in served, coarse:
        *events, last = running.stream(path, **body, stream_options={"include_usage": True})
        assert fold(events) == approximately(whole["choices"])
        for count in "prompt_tokens", "completion_tokens", "total_tokens":
            assert last["usage"][count] == whole["usage"][count]


def test_the_stream_interval_groups_all_but_the_first_and_last_tokens(coarse):
    events = coarse.stream(TEXT, **body_for(TEXT, max_tokens=60, return_token_ids=True))
    sizes = [len(event["choices"][0]["token_ids"]) for event in events]
    assert sum(sizes) == 60
    assert all(size >= 5 for size in sizes[1:-1])


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_usage_is_streamed_only_on_request(served, path):
    body = body_for(path, n=2)
    assert not any("usage" in event for event in served.stream(path, **body))

    *events, last = served.stream(path, **body, stream_options={"include_usage": True})
    assert not any("usage" in event for event in events)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 16)
    assert {event["id"] for event in events} == {last["id"]}

    events = served.stream(path, **body_for(path), stream_options={"continuous_usage_stats": True})
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert (counts, counts[-1]) == (sorted(counts), 8)


@pytest.mark.parametrize("path", PATHS)
def test_a_seed_repeats_and_its_choices_differ(served, path):
    def sample(**changes):
        return texts_of(path, served.reply(path, **body_for(path, **SAMPLED | changes)))

    four = sample(n=4)
    assert len(set(four)) == 4
    assert sample(n=4) == four
    assert sample() == four[:1]
    assert sample(seed=8) != four[:1]
    assert sample(seed=None) != sample(seed=None)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "narrow",
    [{"temperature": 1e-9}, {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-300}, {"min_p": 1}],
    ids=str,
)
def test_the_narrowest_sampling_is_greedy(served, path, narrow):
    sampled = served.reply(path, **body_for(path, **{"temperature": 1} | narrow))
    assert texts_of(path, sampled) == texts_of(path, served.reply(path, **body_for(path)))


def test_prompts_may_be_texts_or_ids_and_choices_follow_their_order(served, tokenizer):
    texts = ["one", "another one"]
    ids = [tokenizer.encode(text) for text in texts]

    def complete(prompt, **settings):
        return served.reply(TEXT, **body_for(TEXT, prompt, **settings))

    first, second = (texts_of(TEXT, complete(prompt))[0] for prompt in (texts[0], ids[1]))
    assert first != second
    for prompts in texts, ids:
        reply = complete(prompts, n=2)
        assert texts_of(TEXT, reply) == [first, first, second, second]
        assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
        assert reply["usage"]["prompt_tokens"] == sum(map(len, ids))


def test_a_stop_is_reported_and_trimmed_unless_kept(served):
    def choice(**settings):
        body = body_for(TEXT, **SAMPLED, **settings, return_token_ids=True)
        return served.reply(TEXT, **body)["choices"][0]

    free = choice()
    stop = next(free["text"][at : at + 2] for at in range(4, 40) if free["text"][at].isalpha())
    before = free["text"][: free["text"].index(stop)]
    stopped = choice(stop=["", "never in the text", stop])
    assert (stopped["text"], stopped["matched_stop"]) == (before, stop)
    assert (stopped["finish_reason"], free["finish_reason"]) == ("stop", "length")
    assert choice(stop=stop, no_stop_trim=True)["text"] == before + stop

    token = free["token_ids"][5]
    stopped = choice(stop_token_ids=[token])
    assert stopped["token_ids"] == free["token_ids"][: free["token_ids"].index(token) + 1]
    assert (stopped["finish_reason"], stopped["matched_stop"]) == ("stop", token)


def test_chat_logprobs_carry_the_true_bytes_of_every_token(client):
    extra = {"ignore_eos": True, "skip_special_tokens": False}
    reply = client.chat.completions.create(
        model="any", messages=[user("Hi")], **SAMPLED, **LOGPROBS[CHAT], extra_body=extra
    )
    [choice] = reply.choices
    entries = choice.logprobs.content
    assert len(entries) == SAMPLED["max_tokens"]
    data = b"".join(bytes(entry.bytes) for entry in entries)
    assert data.decode(errors="replace") == choice.message.content
    assert any(entry.token.startswith("bytes:\\x") for entry in entries)
    for entry in entries:
        scores = [top.logprob for top in entry.top_logprobs]
        assert (len(scores), scores) == (3, sorted(scores, reverse=True))
        assert entry.logprob <= scores[0] <= 0


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_echo_covers_the_whole_prompt_even_when_it_is_cached(served, tokenizer, new_tokens):
    text = "<|begin|>the café sat on the mat. " * 12
    ids = tokenizer.encode(text)
    native = served.generate(
        input_ids=ids,
        return_logprob=True,
        logprob_start_len=0,
        sampling_params={"max_new_tokens": 0},
    )
    expected = [entry[0] for entry in native["meta_info"]["input_token_logprobs"]]
    for prompt, shown in (text, text), (ids, text.replace("<|begin|>", "")):
        body = body_for(TEXT, prompt, echo=True, logprobs=0, max_tokens=new_tokens)
        [choice] = served.reply(TEXT, **body)["choices"]
        scores = choice["logprobs"]
        assert choice["text"].startswith(shown)
        assert {len(column) for column in scores.values()} == {len(ids) + new_tokens}
        assert scores["token_logprobs"][: len(ids)] == approximately(expected)
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        assert scores["top_logprobs"][1] == {scores["tokens"][1]: scores["token_logprobs"][1]}
        for token, offset in zip(scores["tokens"][: len(ids)], scores["text_offset"], strict=False):
            assert shown.startswith(token, offset) or token.startswith(("bytes:", "<|"))


def test_cached_tokens_follow_the_salt_and_end_with_a_flush(served):
    def cached(**salts):
        reply = served.reply(TEXT, **body_for(TEXT, list(range(5, 205)), **salts))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    served.flush()
    assert cached() == 0
    assert cached() >= 128
    assert cached(cache_salt="ab", extra_key="c") == 0
    assert cached(cache_salt="a", extra_key="bc") == 0
    assert cached(cache_salt="a", extra_key="bc") >= 128
    served.flush()
    assert cached() == 0


def test_max_completion_tokens_wins_over_max_tokens(served):
    for older in None, 2, 9:
        reply = served.reply(CHAT, **body_for(CHAT, max_tokens=older, max_completion_tokens=5))
        assert reply["usage"]["completion_tokens"] == 5


def test_chat_defaults_come_from_the_model_and_the_flags(launch, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    template = tmp_path / "template.jinja"
    template.write_text("{{ mood }} {{ tone }} {{ tools[0].function.name if tools }}")
    flags = "--chat-template", template, "--default-chat-template-kwargs", '{"mood":1,"tone":2}'
    unset = body_for(CHAT, temperature=None, max_tokens=30, n=2)

    with launch(*flags, path=folder) as running:
        assert len(set(texts_of(CHAT, running.reply(CHAT, **unset)))) == 1
        tools = [{"type": "function", "function": {"name": "look"}}]
        body = body_for(CHAT, tools=tools, chat_template_kwargs={"tone": 3}, return_token_ids=True)
        ids = running.reply(CHAT, **body)["choices"][0]["prompt_token_ids"]
        assert running.reply("/detokenize", tokens=ids)["text"] == "1 3 look"
    with launch("--sampling-defaults", "openai", path=folder) as running:
        assert len(set(texts_of(CHAT, running.reply(CHAT, **unset)))) == 2
