"""SGLang's own routes: /generate, /tokenize, /detokenize and those that describe the server."""

import pytest
from exchanges import CHAT, GENERATE, TEXT, body_for, user

SCORED = {
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 2,
    "return_text_in_logprobs": True,
}
LISTS = [f"{side}_{kind}_logprobs" for side in ("input", "output") for kind in ("token", "top")]


def sampled(**settings):
    return body_for(GENERATE, temperature=1, seed=3, max_tokens=60, **settings)


def without_logprobs(entries):
    """Leaves the ids and texts, which rounding cannot change."""
    if entries is None:
        return None
    if isinstance(entries[0], float) or isinstance(entries[-1], str):
        return entries[1:]
    return [without_logprobs(entry) for entry in entries]


def test_a_stream_repeats_all_so_far_and_ends_as_the_whole_reply(served, tokenizer):
    whole = served.generate(**sampled(), **SCORED)
    *events, last = served.stream(GENERATE, **sampled(), **SCORED)
    assert whole["text"] == tokenizer.decode(whole["output_ids"], skip_special_tokens=True)
    assert (last["text"], last["output_ids"]) == (whole["text"], whole["output_ids"])
    assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 60}
    for name in LISTS:
        assert without_logprobs(last["meta_info"][name]) == without_logprobs(
            whole["meta_info"][name]
        )
    for event in events:
        meta = event["meta_info"]
        assert meta["finish_reason"] is None
        assert whole["text"].startswith(event["text"])
        assert event["output_ids"] == whole["output_ids"][: meta["completion_tokens"]]
        assert [entry[1] for entry in meta["output_token_logprobs"]] == event["output_ids"]


def test_an_incremental_stream_sends_everything_once(coarse):
    whole = coarse.generate(**sampled(), **SCORED)
    events = coarse.stream(GENERATE, **sampled(stream_interval=9), **SCORED)
    assert "".join(event["text"] for event in events) == whole["text"]
    assert [token for event in events for token in event["output_ids"]] == whole["output_ids"]
    assert all(len(event["output_ids"]) >= 9 for event in events[1:-1])
    assert events[-1]["meta_info"]["completion_tokens"] == 60
    for name in LISTS:
        joined = [entry for event in events for entry in event["meta_info"][name]]
        assert without_logprobs(joined) == without_logprobs(whole["meta_info"][name])


@pytest.mark.parametrize("start", [-1, 0, 4, 9, 10])
def test_prompt_logprobs_begin_with_an_unscored_token(served, start):
    ids = list(range(70, 80))
    body = SCORED | {"logprob_start_len": start, "sampling_params": {"max_new_tokens": 0}}
    meta = served.generate(input_ids=ids, **body)["meta_info"]
    entries, tops = meta["input_token_logprobs"], meta["input_top_logprobs"]
    assert [entry[1] for entry in entries] == ids[start:]
    assert "".join(entry[2] for entry in entries) == "defghijklm"[start:]
    unscored = [index == 0 for index in range(len(entries))]
    assert [entry[0] is None for entry in entries] == [top is None for top in tops] == unscored
    assert all(len(top) == 2 for top in tops[1:])
    assert meta["output_token_logprobs"] == []


def test_a_batch_takes_each_field_once_or_for_each_item(served):
    body = {
        "text": ["one", "two", "three"],
        "rid": ["a", "b", "c"],
        "return_logprob": [False, True, False],
        "lora_path": [None, None, None],
        "sampling_params": [
            {"max_new_tokens": count, "temperature": 0, "ignore_eos": True} for count in (3, 1, 5)
        ],
    }
    replies = served.generate(**body)
    metas = [reply["meta_info"] for reply in replies]
    assert [(meta["id"], meta["completion_tokens"]) for meta in metas] == [
        ("a", 3),
        ("b", 1),
        ("c", 5),
    ]
    assert ["output_token_logprobs" in meta for meta in metas] == body["return_logprob"]
    ends = {event["index"]: event["output_ids"] for event in served.stream(GENERATE, **body)}
    assert ends == {index: reply["output_ids"] for index, reply in enumerate(replies)}

    replies = served.generate(**body_for(GENERATE, ["one", "two"], n=2), rid="x")
    assert [reply["meta_info"]["id"] for reply in replies] == ["x_0_0", "x_0_1", "x_1_0", "x_1_1"]
    assert len(served.generate(**body_for(GENERATE, ["one"]))) == 1
    assert served.post(GENERATE, **body | {"rid": ["a", "b"]}).json()["param"] == "rid"


def test_a_reply_with_very_many_logprobs_is_whole(served):
    ids = [5 + index % 300 for index in range(600)]
    body = SCORED | {"input_ids": ids, "top_logprobs_num": 64, "return_prompt_token_ids": True}
    body["sampling_params"] = {"max_new_tokens": 3, "ignore_eos": True}
    for reply in served.generate(**body), served.stream(GENERATE, **body)[-1]:
        assert [len(top) for top in reply["meta_info"]["input_top_logprobs"][1:]] == [64] * 599
        assert (reply["prompt_token_ids"], len(reply["output_ids"])) == (ids, 3)


def test_max_new_tokens_is_128_if_absent_and_unlimited_if_null(served, coarse):
    params = {"ignore_eos": True}
    assert len(served.generate(input_ids=[5], sampling_params=params)["output_ids"]) == 128
    with_null = coarse.generate(
        input_ids=[5] * 100, sampling_params=params | {"max_new_tokens": None}
    )
    assert len(with_null["output_ids"]) == 29


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_tokenize_and_detokenize_take_one_input_or_a_list(served, tokenizer, prefix):
    texts = ["<|begin|>the 鹦鹉 ate", "", "tea"]
    ids = [tokenizer.encode(text) for text in texts]
    reply = served.reply(f"{prefix}/tokenize", prompt=texts)
    assert (reply["tokens"], reply["count"]) == (ids, list(map(len, ids)))
    assert served.reply(f"{prefix}/tokenize", prompt=texts[0])["tokens"] == ids[0]
    assert served.reply(f"{prefix}/detokenize", tokens=ids[0])["text"] == "the 鹦鹉 ate"
    reply = served.reply(f"{prefix}/detokenize", tokens=ids, skip_special_tokens=False)
    assert reply["text"] == texts

    chat = served.reply(CHAT, **body_for(CHAT, "Hi", return_token_ids=True))["choices"][0]
    reply = served.reply(f"{prefix}/tokenize", messages=[user("Hi")])
    assert reply["tokens"] == chat["prompt_token_ids"]


def test_the_server_describes_itself(coarse, model):
    for prefix in "/", "/get_":
        info = coarse.get(f"{prefix}model_info").json()
        assert (info["model_path"], info["model_type"]) == (str(model), "llama")
        info = coarse.get(f"{prefix}server_info").json()
        assert (info["stream_interval"], info["context_length"]) == (5, 128)
        assert (info["served_model_name"], info["port"]) == ("org/tiny", coarse.port)
    assert coarse.load()["max_total_num_tokens"] == info["max_total_num_tokens"]
    for path in "/health", "/health_generate", "/ready":
        response = coarse.get(path)
        assert (response.status_code, response.content) == (200, b"")


def test_without_a_tokenizer_ids_work_and_text_is_refused(launch, served):
    body = {"input_ids": [5, 6, 7], "sampling_params": body_for(GENERATE)["sampling_params"]}
    expected = served.generate(**body)["output_ids"]
    with launch("--skip-tokenizer-init") as bare:
        assert bare.stream(GENERATE, **body)[-1]["output_ids"] == expected
        [choice] = bare.reply(TEXT, **body_for(TEXT, [5, 6, 7], echo=True, logprobs=1))["choices"]
        assert (choice["text"], choice["token_ids"]) == ("", expected)
        assert choice["logprobs"]["tokens"][0] == "token_id:5"
        assert bare.get("/health_generate").status_code == 200
        for path, needs_text in [
            *((path, body_for(path)) for path in (CHAT, TEXT, GENERATE)),
            (TEXT, body_for(TEXT, [5], stop="x")),
            (GENERATE, body | SCORED),
            ("/tokenize", {"prompt": "x"}),
            ("/detokenize", {"tokens": [5]}),
        ]:
            response = bare.post(path, **needs_text)
            assert response.status_code == 400
            assert "tokenizer" in response.json()["message"]
