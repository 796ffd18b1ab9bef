"""Penalties, biases, stops, scores and constraints, against transformers and real validators."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from exchanges import CHAT, ENDLESS, GENERATE, PATHS, TEXT, body_for, texts_of, wait_for_requests
from support import checkpoints
from support.checkpoints import EOS, VOCABULARY

HOST_AS_GPU = "--enable-cpu-graph", "--enable-cpu-overlap-schedule"
PROMPT = list(range(40, 80))
CODE = "([a-z][0-9]){30}"
SCHEMA = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/size"}, "color": {"enum": ["red", "green"]}},
    "required": ["size", "color"],
    "$defs": {"size": {"type": "integer", "minimum": 3, "maximum": 70}},
}
ADJUSTED = [
    {},
    {"frequency_penalty": 1.5},
    {"presence_penalty": -0.7, "repetition_penalty": 1.8},
    {"repetition_penalty": 0.6, "frequency_penalty": 0.4},
    {"logit_bias": {"300": 7, "9": -3.5}, "frequency_penalty": 0.5},
]


@pytest.fixture(scope="module")
def oracle(model):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model).float().requires_grad_(False)
    return lambda tokens: loaded(torch.tensor([tokens]), output_hidden_states=True)


@pytest.fixture(scope="module")
def cramped(launch):
    """Overlaps steps, pads and replays them as a GPU does, and soon runs out of pages."""
    flags = "--max-total-tokens", 192, "--schedule-conservativeness", 0, "--max-running-requests", 8
    with launch(*flags, "--chunked-prefill-size", 32, *HOST_AS_GPU) as running:
        yield running


@pytest.fixture(params=["served", "cramped"])
def either(request):
    return request.getfixturevalue(request.param)


def greedy(count, prompt=PROMPT, **settings):
    params = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True} | settings
    return {"input_ids": prompt, "sampling_params": params, "return_logprob": True}


def assert_follows(oracle, body, reply):
    """Each token has the best adjusted logit, and the logprob of the model's own distribution."""
    prompt, params, output = body["input_ids"], body["sampling_params"], reply["output_ids"]
    assert len(output) == params["max_new_tokens"]
    rows = oracle(prompt + output[:-1]).logits[0, len(prompt) - 1 :]
    repetition = transformers.RepetitionPenaltyLogitsProcessor(
        params.get("repetition_penalty", 1.0)
    )
    for step, (row, token) in enumerate(zip(rows, output, strict=True)):
        counts = torch.tensor(output[:step], dtype=torch.long).bincount(minlength=VOCABULARY)
        adjusted = repetition(torch.tensor([prompt + output[:step]]), row[None].clone())[0]
        adjusted -= counts * params.get("frequency_penalty", 0)
        adjusted -= (counts > 0) * params.get("presence_penalty", 0)
        for biased, bias in params.get("logit_bias", {}).items():
            adjusted[int(biased)] += bias
        assert adjusted[token] > adjusted.max() - 1e-3, step
        logprob = reply["meta_info"]["output_token_logprobs"][step][0]
        assert logprob == pytest.approx(row.log_softmax(-1)[token].item(), abs=1e-3)


def test_each_request_keeps_its_own_penalties_and_grammar_through_retractions(cramped, oracle):
    bodies = [greedy(60, PROMPT[index:][:12], **more) for index, more in enumerate(ADJUSTED)]
    bodies += [greedy(70, PROMPT[:9], regex=CODE, temperature=1, frequency_penalty=1.0)] * 3
    batch = {name: [body[name] for body in bodies] for name in bodies[0]}
    replies = cramped.generate(**batch)
    retractions = [reply["meta_info"]["num_retractions"] for reply in replies]
    assert sum(retractions[1:5]) > 0 and sum(retractions[5:]) > 0
    for body, reply in zip(bodies[:5], replies, strict=False):
        assert_follows(oracle, body, reply)
    for reply in replies[5:]:
        assert re.fullmatch(CODE, reply["text"])
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": EOS}


def test_a_large_batch_adjusts_just_the_rows_that_ask(launch, oracle):
    bodies = [greedy(5, [3 + index], **ADJUSTED[index < 100 and 4]) for index in range(260)]
    bodies[-1] = greedy(5, [7], **ADJUSTED[3])
    with launch("--max-running-requests", 260, *HOST_AS_GPU) as running:
        replies = running.generate(**{name: [body[name] for body in bodies] for name in bodies[0]})
    for index in 0, 63, 64, 99, 100, 200, 259:
        assert_follows(oracle, bodies[index], replies[index])


def test_chat_takes_its_repetition_penalty_from_the_checkpoint(launch, served, tmp_path):
    folder = checkpoints.make("llama", tmp_path)
    (folder / "generation_config.json").write_text('{"repetition_penalty": 2.0}')

    def text(running, **settings):
        return texts_of(CHAT, running.reply(CHAT, **body_for(CHAT, max_tokens=60, **settings)))

    with launch(path=folder) as running:
        assert text(running) == text(served, repetition_penalty=2) != text(served)
        assert text(running, repetition_penalty=1) == text(served)


def test_min_tokens_bans_stop_tokens_unless_a_grammar_leaves_nothing_else(either):
    eager = {"logit_bias": {EOS: 1e30, 50: 100}, "stop_token_ids": [50], "ignore_eos": False}
    for least in 0, 1, 5:
        output = either.generate(**greedy(9, min_new_tokens=least, **eager))["output_ids"]
        assert output[least:] == [EOS] and 50 not in output
    reply = either.generate(**greedy(9, min_new_tokens=5, regex="xy?", **eager))
    assert (reply["text"], reply["output_ids"][-1]) == ("xy", EOS)


@pytest.mark.parametrize("path", PATHS)
def test_a_stop_pattern_ends_the_text_before_its_match(served, path):
    forced = {"regex": "one 12 two 345 three", "max_tokens": 30}
    for settings, expected in [
        ({"stop_regex": r"\d{3}"}, "one 12 two "),
        ({"stop_regex": ["zzz", r"t\w+ \d"], "no_stop_trim": True}, "one 12 two 3"),
        ({"stop_regex": r"three\d"}, "one 12 two 345 three"),
        ({"stop_regex": r"two.*x", "stop": "45"}, "one 12 two 3"),
    ]:
        assert texts_of(path, served.reply(path, **body_for(path, **forced, **settings))) == [
            expected
        ]


def test_a_stream_holds_back_what_a_stop_pattern_may_take(served):
    events = served.stream(TEXT, **body_for(TEXT, regex="x1y123z", stop_regex=r"\d\d\d"))
    choices = [event["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices) == "x1y"
    assert (choices[-1]["finish_reason"], choices[-1]["matched_stop"]) == ("stop", r"\d\d\d")


def test_watched_tokens_are_scored_at_every_position(either, oracle):
    lists = [[5, 383, 0], None, [7]]
    body = greedy(4, [PROMPT] * 3, logit_bias={"5": 50}) | {"logprob_start_len": 2}
    replies = either.generate(**body, token_ids_logprob=lists)
    rows = oracle(PROMPT + [5] * 3).logits[0, 2:].log_softmax(-1)
    assert "output_token_ids_logprobs" not in replies[1]["meta_info"]
    for watched, reply in zip(lists[::2], replies[::2], strict=True):
        meta = reply["meta_info"]
        first, *scored = meta["input_token_ids_logprobs"] + meta["output_token_ids_logprobs"]
        assert first is None
        for entries, row in zip(scored, rows, strict=True):
            assert [entry[1] for entry in entries] == watched
            assert [entry[0] for entry in entries] == pytest.approx(row[watched].tolist(), abs=1e-3)
    for bad in [VOCABULARY], [1] * 129, [[1]]:
        assert either.post(GENERATE, **body, token_ids_logprob=bad).status_code == 400


def test_hidden_states_are_those_that_the_head_reads(either, oracle):
    reply = either.generate(**greedy(4), return_hidden_states=True)
    [first], *rest = reply["meta_info"]["hidden_states"]
    expected = oracle(PROMPT + reply["output_ids"][:-1]).hidden_states[-1][0, -4:]
    torch.testing.assert_close(torch.tensor([first, *rest]), expected, atol=1e-3, rtol=1e-3)
    body = body_for(TEXT, PROMPT, max_tokens=4, return_hidden_states=True)
    last = either.reply(TEXT, **body)["choices"][0]["hidden_states"]
    assert last == pytest.approx(rest[-1], abs=1e-3)
    assert either.post(GENERATE, **greedy(9000), return_hidden_states=True).status_code == 400


def test_the_choices_of_a_prompt_share_its_prefill(served):
    replies = served.generate(**greedy(2, PROMPT * 5, n=4), cache_salt="choices")
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 192, 192, 192]


def test_a_much_higher_priority_takes_a_running_request_s_slot(served):
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(served.generate, **greedy(ENDLESS, n=4), rid="low")
        wait_for_requests(served, 4)
        assert len(served.generate(**greedy(3), priority=11)["output_ids"]) == 3
        served.post("/abort_request", rid="low")
        assert {reply["meta_info"]["finish_reason"]["type"] for reply in endless.result()} == {
            "abort"
        }


def assert_fits_schema(text):
    value = json.loads(text)
    assert list(value) == ["size", "color"]
    assert 3 <= value["size"] <= 70 and value["color"] in ("red", "green")


@pytest.mark.parametrize("path", PATHS)
def test_every_choice_follows_each_kind_of_constraint(either, path, tokenizer):
    def sample(**settings):
        body = body_for(path, temperature=1, n=3, seed=1, max_tokens=165)
        (body if path != GENERATE else body["sampling_params"]).update(settings)
        return texts_of(path, either.reply(path, **body))

    def bias(text, amount):
        return {token: amount for character in text for token in tokenizer.encode(character)}

    for text in sample(json_schema=json.dumps(SCHEMA), logit_bias=bias(" ", 100)):
        assert_fits_schema(text)
    for text in sample(ebnf='root ::= "<" ("é" | "🦜") [0-9] ">"'):
        assert re.fullmatch("<[é🦜][0-9]>", text)
    # A special token would be skipped, and so leave the text too short.
    assert sample(regex=r"<\|turn\|>", logit_bias={2: 100}) == ["<|turn|>"] * 3
    content = {"type": "json_schema", "json_schema": SCHEMA}
    tag = {"type": "tag", "begin": "<f>", "content": content, "end": "</f>"}
    for text in sample(structural_tag={"type": "structural_tag", "format": tag}):
        assert_fits_schema(re.fullmatch("<f>(.*)</f>", text, re.DOTALL)[1])


def test_response_formats(served, tokenizer):
    def text(wanted, favorites=""):
        bias = {tokenizer.encode(c)[0]: 90 - 20 * place for place, c in enumerate(favorites)}
        body = body_for(CHAT, response_format=wanted, logit_bias=bias, max_tokens=150)
        return texts_of(CHAT, served.reply(CHAT, **body))[0]

    assert_fits_schema(
        text({"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}})
    )
    assert json.loads(text({"type": "json_object"}, '}"')) == {}
    structure = {"begin": "@(", "schema": SCHEMA, "end": ")"}
    older = text({"type": "structural_tag", "structures": [structure], "triggers": ["@"]}, "@")
    assert_fits_schema(re.match(r"@\((.*?)\)", older, re.DOTALL)[1])


@pytest.mark.parametrize("stream", [False, True])
def test_a_constraint_that_cannot_be_enforced_is_a_400(served, stream):
    for settings, words in [
        ({"ebnf": "root ::= missing"}, "EBNF grammar cannot be compiled"),
        ({"json_schema": '{"type": "strnig"}'}, "JSON schema cannot be compiled"),
        ({"json_schema": '{"type": "number", "multipleOf": 3}'}, "would not be enforced"),
        ({"structural_tag": "{"}, "structural tag cannot be compiled"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "another constraint"),
    ]:
        response = served.post(TEXT, **body_for(TEXT, **settings), stream=stream)
        assert response.status_code == 400
        assert words in response.json()["error"]["message"]
