"""A request that is wrong, or asks for what is not supported, gets a 400 that names the field."""

import openai
import pytest
from exchanges import CHAT, GENERATE, PATHS, TEXT, body_for, texts_of, user
from support.checkpoints import VOCABULARY

BAD_SETTINGS = {
    "temperature": [-1, 1e300, "hot", [1], True],
    "top_p": [-0.1, 1.5],
    "top_k": [-2, 1.5, "3"],
    "min_p": [-1, 2],
    "max_tokens": [-1, 0.5, "many", 1e30],
    "seed": [0.5, 2**64 - 1, "x"],
    "n": [0, -1, 10**6],
    "stop": [5, [5], ["x"] * 33, "x" * 5000, {}],
    "stop_token_ids": [[-1], [VOCABULARY], [2**40], ["5"], 5, [5] * 2000],
    "ignore_eos": [1, "yes"],
    "frequency_penalty": [2.5, "1"],
    "presence_penalty": [-2.5],
    "repetition_penalty": [0, 1e-300, 2.5],
    "logit_bias": [[5], {"-1": 1}, {VOCABULARY: 1}, {"": 1}, {"5": 1e31}, {"5": 1, "05": 1}],
    "min_tokens": [-1, 9],
    "stop_regex": ["(a", [5], ["a"] * 33],
    "regex": ["(a", {}],
    "ebnf": [5],
    "json_schema": [5, " " * 2**21],
    "structural_tag": [[]],
}
UNSUPPORTED_SETTINGS = {"beam_width": [2], "custom_params": [{"a": 1}]}
UNSUPPORTED_EVERYWHERE = {
    "lora_path": ["adapter"],
    "session_params": [{"id": "s"}],
    "input_embeds": [[[0.0, 0.0]]],
    "image_data": ["data:image/png;base64,"],
    "return_hidden_states": ["yes"],
    "priority": [0.5, 2**62],
    "stream": ["yes"],
    "rid": [5, "x" * 2000],
    "cache_salt": [5, "x" * 2000],
}
BAD_FOR_OPENAI = {
    "response_format": [{"type": "yaml"}, {"type": "json_schema"}, "json"],
    "model": ["org/tiny:adapter", 5],
    "best_of": [2],
    "stream_options": [True, {"include_usage": 1}],
}
BAD_FOR_ROUTE = {
    CHAT: BAD_FOR_OPENAI
    | {
        "messages": [None, [], "Hi", [5], [{"content": "Hi"}]],
        "tool_choice": ["required", {"type": "function", "function": {"name": "f"}}],
        "functions": [[{"name": "f"}]],
        "modalities": [["text", "audio"]],
        "top_logprobs": [2, -1, 65],
        "logprobs": [3],
        "max_completion_tokens": [-1],
        "input_ids": [[], [VOCABULARY], "Hi"],
    },
    TEXT: BAD_FOR_OPENAI
    | {
        "prompt": [None, "", [], [[]], [-1], [5, VOCABULARY], [5, "x"], ["x", 5], {}, ["x"] * 5000],
        "logprobs": [-1, 65, True],
        "suffix": ["end"],
    },
    GENERATE: {
        "text": [None, "", [], 1.5],
        "input_ids": [[5]],
        "sampling_params": [5, [{}], {"max_new_token": 5}],
    },
}
NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": {},
    "regex": "",
    "stop": [],
    "top_k": -1,
    "n": 1.0,
}


def cases(*tables):
    return [(name, value) for table in tables for name, values in table.items() for value in values]


def refusal(response):
    assert response.status_code == 400, response.request.content[:200]
    return response.json()["error"]["message"]


@pytest.mark.parametrize("path", PATHS)
def test_bad_and_unsupported_settings_are_named(served, path):
    for name, value in cases(BAD_SETTINGS, UNSUPPORTED_SETTINGS):
        message = refusal(served.post(path, **body_for(path, **{name: value})))
        assert name.removeprefix("max") in message


@pytest.mark.parametrize("path", PATHS)
def test_bad_and_unsupported_top_level_fields_are_named(served, path):
    for name, value in cases(UNSUPPORTED_EVERYWHERE, BAD_FOR_ROUTE[path]):
        assert name in refusal(served.post(path, **body_for(path) | {name: value})), value


def test_logprob_ranges_and_images_are_checked(served):
    for name, value in cases({"logprob_start_len": [-2, 99], "top_logprobs_num": [-1, 65]}):
        body = body_for(GENERATE) | {"return_logprob": True, name: value}
        assert name in refusal(served.post(GENERATE, **body))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    assert "image" in refusal(served.post(CHAT, messages=[user([image])]))


@pytest.mark.parametrize("path", PATHS)
def test_null_and_neutral_values_mean_absent(served, path):
    expected = texts_of(path, served.reply(path, **body_for(path)))
    top_level = dict.fromkeys([*UNSUPPORTED_EVERYWHERE, *BAD_FOR_ROUTE[path], "tools"])
    names = {*BAD_SETTINGS, *UNSUPPORTED_SETTINGS} - {"temperature", "max_tokens", "ignore_eos"}
    for settings in dict.fromkeys(names), NEUTRAL:
        reply = served.reply(path, **top_level | body_for(path, **settings))
        assert texts_of(path, reply) == expected
    harmless = {
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "user": "u",
    }
    assert texts_of(path, served.reply(path, **body_for(path), **harmless)) == expected


@pytest.mark.parametrize("path", [*PATHS, "/tokenize", "/detokenize", "/abort_request"])
def test_a_body_that_is_no_request_gets_a_message(served, path):
    for content in b"", b"{", b"[]", b"null", b"{}", b'{"a": "\xff"}', b'{"a": NaN}', b"[" * 99999:
        assert refusal(served.http.post(path, content=content))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_cannot_fit_is_refused_before_any_stream(coarse, path, stream):
    assert "128" in refusal(coarse.post(path, **body_for(path, "x" * 129), stream=stream))


def test_one_bad_prompt_refuses_its_whole_batch(coarse):
    coarse.flush()
    refusal(coarse.post(TEXT, **body_for(TEXT, ["x" * 100, "x" * 129])))
    assert coarse.load()["num_cached_tokens"] == 0


def test_a_request_is_limited_in_its_choices_fields_and_tokens(served):
    assert "4096" in refusal(served.post(TEXT, **body_for(TEXT, ["x"] * 33, n=128)))
    assert "256" in refusal(
        served.post(TEXT, **body_for(TEXT), **dict.fromkeys(map(str, range(256))))
    )
    assert "together" in refusal(served.post(GENERATE, **body_for(GENERATE, "x" * 9000, n=4096)))


def test_an_oversized_token_limit_is_clamped(coarse):
    for limit in 10**6, 2**62:
        reply = coarse.reply(TEXT, **body_for(TEXT, "x" * 120, max_tokens=limit))
        assert reply["usage"]["total_tokens"] == 129
        assert reply["choices"][0]["finish_reason"] == "length"


def test_a_long_prompt_is_cut_only_with_the_flag(launch):
    with launch("--context-length", 64, "--allow-auto-truncate") as running:
        reply = running.reply(TEXT, **body_for(TEXT, "x" * 64 + "y" * 9, echo=True, max_tokens=0))
    assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["text"]) == (64, "x" * 64)


def test_errors_have_the_nested_and_the_flat_shape(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="any", messages=[user("Hi")], top_p=7)
    assert (raised.value.param, raised.value.type) == ("top_p", "invalid_request_error")
    flat = raised.value.response.json()
    nested = flat.pop("error")
    assert flat == nested | {"object": "error"}
