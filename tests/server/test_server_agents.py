"""Tool calls and reasoning through the official clients, in all three conversational APIs.

The model is random, so each reply is dictated by a constraint or shaped by a grammar.
"""

import json
import shutil

import anthropic
import jsonschema
import openai
import pytest
import tokenizers
from exchanges import CHAT, user
from support import checkpoints, server

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function | tojson }}{% endfor -%}
{%- for message in messages -%}
  <|turn|>{{ message.role }} {{ message.tool_call_id or '' }}:
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif -%}
  {{- message.content or '' -}}
  {%- for call in message.tool_calls or [] -%}
    {{- '<tool_call>\\n' ~ call.function | tojson ~ '\\n</tool_call>' -}}
  {%- endfor -%}
{%- endfor -%}
<|turn|>assistant :{{ {true: '<think>', false: '<think></think>'}.get(enable_thinking, '') }}
"""
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FORMATS = ["hermes", "qwen", "qwen3_coder", "llama3", "pythonic", "mistral", "glm", "glm47"]
FORMATS += ["kimi_k2", "gpt-oss", "deepseekv3", "deepseekv31", "deepseekv32", "deepseekv4"]
SCHEMA = {
    "type": "object",
    "$defs": {"color": {"enum": ["red", "7"]}},
    "properties": {
        "size": {"type": "integer", "minimum": 3, "maximum": 9},
        "color": {"$ref": "#/$defs/color"},
        "on": {"type": "boolean"},
    },
    "required": ["color"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "paint", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "ping"}},
]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [{"name": "paint", "input_schema": SCHEMA}, {"name": "ping"}]
CALLS = [("paint", {"color": "red", "size": 4}), ("ping", {})]
REPLY = "<think>Hm é.</think>On it.\n" + "\n".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    for name, arguments in CALLS
)
HISTORY = [
    {"role": "system", "content": "Be brief."},
    user("Paint."),
    {
        "role": "assistant",
        "reasoning_content": "Hm é.",
        "content": "On it.",
        "tool_calls": [{"function": {"name": n, "arguments": json.dumps(a)}} for n, a in CALLS],
    },
    {"role": "tool", "tool_call_id": "one", "content": "Done."},
]


@pytest.fixture(scope="module")
def agent_model(model, tmp_path_factory):
    """Its markers are special tokens, which take the place of its last four pairs of letters."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("agent") / "model")
    saved = json.loads((folder / "tokenizer.json").read_text())
    for _ in MARKERS:
        del saved["model"]["vocab"]["".join(saved["model"]["merges"].pop())]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def token(marker):
    return checkpoints.VOCABULARY - len(MARKERS) + MARKERS.index(marker)


@pytest.fixture(scope="module")
def agent(launch, agent_model):
    with launch("--api-key", "key", path=agent_model) as running:
        running.http.headers["Authorization"] = "Bearer key"
        yield running


@pytest.fixture(scope="module")
def gpt(agent):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="key", http_client=direct) as client:
        yield client


@pytest.fixture(scope="module")
def claude(agent):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=agent.url, api_key="key", http_client=direct) as client:
        yield client.messages


def saying(text):
    """Fields that make the model write `text`, with each marker as its special token."""
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": text}}
    bias = {token(marker): 100 for marker in MARKERS}
    return {"structural_tag": json.dumps(tag), "logit_bias": bias, "temperature": 0}


def calls_of(message):
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


def summary(choice):
    message = choice.message.model_dump()
    calls = [call["function"] for call in message["tool_calls"] or []]
    texts = message.get("reasoning_content"), message["content"]
    return *texts, [(call["name"], call["arguments"]) for call in calls], choice.finish_reason


def chat_both_ways(gpt, **body):
    ask = dict(model="any", messages=[user("Paint.")], tools=TOOLS, extra_body=body)
    whole = gpt.chat.completions.create(**ask)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in gpt.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
    assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details
    return whole


def history_tokens(agent, messages=HISTORY):
    return agent.reply("/tokenize", messages=messages, tools=TOOLS)["count"]


def test_markers_that_are_special_tokens_reach_the_parsers_of_the_template(agent, gpt):
    info = agent.get("/model_info").json()
    assert (info["tool_call_parser"], info["reasoning_parser"]) == ("qwen", "qwen3")
    reply = chat_both_ways(gpt, **saying(REPLY), n=2, return_token_ids=True)
    for choice in reply.choices:
        assert set(map(token, MARKERS)) <= set(choice.token_ids)
        assert summary(choice)[:2] == ("Hm é.", "On it.")
        assert (calls_of(choice.message.model_dump()), choice.finish_reason) == (
            CALLS,
            "tool_calls",
        )
    assert len({call.id for c in reply.choices for call in c.message.tool_calls}) == 4
    thought = reply.choices[0].token_ids.index(token("</think>")) + 1
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2 * thought


def test_a_call_that_is_not_whole_ends_with_length(gpt):
    total = chat_both_ways(gpt, **saying(REPLY)).usage.completion_tokens
    for limit in range(1, total - 1, 9):
        [choice] = chat_both_ways(gpt, **saying(REPLY), max_tokens=limit).choices
        assert choice.finish_reason == "length"
    [choice] = chat_both_ways(gpt, **saying(REPLY[: REPLY.index("red") + 2])).choices
    assert summary(choice)[2:] == ([("paint", '{"color": "re"}')], "length")


def test_fields_that_switch_parsing_off(agent, gpt):
    def parsed(**fields):
        return summary(chat_both_ways(gpt, **saying(REPLY), **fields).choices[0])

    assert parsed(separate_reasoning=False)[:2] == (None, "<think>Hm é.</think>On it.")
    assert parsed(tool_choice="none")[2:] == ([], "stop")
    assert len(parsed(parallel_tool_calls=False)[2]) == 1
    events = agent.stream(CHAT, messages=[user("Hi")], **saying(REPLY), stream_reasoning=False)
    thoughts = [event["choices"][0]["delta"].get("reasoning_content") for event in events]
    assert list(filter(None, thoughts)) == ["Hm é."]


@pytest.mark.parametrize("parser", FORMATS)
def test_grammars_hold_any_model_to_valid_calls_in_each_format(launch, parser):
    reasoning = ("--reasoning-parser", "gpt-oss") if parser == "gpt-oss" else ()
    named = {"type": "function", "function": {"name": "paint"}}
    body = dict(messages=[user("Paint.")], tools=TOOLS, n=3, seed=1, temperature=2, max_tokens=9000)
    body |= dict(reasoning_effort="none", logit_bias={checkpoints.EOS: 100})
    with launch("--tool-call-parser", parser, *reasoning) as running:
        for choice in "required", named:
            for reply in running.reply(CHAT, **body, tool_choice=choice)["choices"]:
                assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)
                for name, arguments in calls_of(reply["message"]):
                    assert name == "paint" or choice == "required"
                    jsonschema.validate(arguments, SCHEMA if name == "paint" else {"const": {}})
        [free] = running.reply(CHAT, **body | {"n": 1}, parallel_tool_calls=False)["choices"]
        assert (free["finish_reason"], free["message"]["content"]) == ("stop", "")


def test_a_strict_tool_binds_a_call_once_the_model_begins_one(gpt):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    body = dict(logit_bias={token("<tool_call>"): 100}, seed=1, parallel_tool_calls=False)
    [choice] = chat_both_ways(gpt, **body, tools=strict, reasoning_effort="none").choices
    [(_, arguments)] = calls_of(choice.message.model_dump())
    jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("kind", ["schema", "tool"])
def test_a_constraint_binds_only_the_answer(agent, kind, thinks):
    body = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    if kind == "tool":
        body = dict(tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)
    body |= dict(messages=[user("Paint.")], chat_template_kwargs={"enable_thinking": thinks})
    body |= dict(n=4, seed=1, temperature=100, max_tokens=4000, logit_bias={token("</think>"): 100})
    choices = agent.reply(CHAT, **body)["choices"]
    for message in (choice["message"] for choice in choices):
        answer = calls_of(message)[0][1] if kind == "tool" else json.loads(message["content"])
        jsonschema.validate(answer, SCHEMA)
    assert any("reasoning_content" in choice["message"] for choice in choices) == thinks


def test_an_unknown_parser_is_refused(model):
    assert "qwen3_coder" in server.refusal(model, "--tool-call-parser", "qwen9")


def test_responses_stream_typed_events_that_add_up_to_the_reply(gpt):
    ask = dict(model="any", input="Paint.", tools=FLAT_TOOLS, extra_body=saying(REPLY))
    events = list(gpt.responses.create(**ask, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for event in events:
        type(event).model_validate(event.to_dict())
    deltas = [
        [e.delta for e in events if e.type.endswith("delta") and e.output_index == index]
        for index in range(4)
    ]
    with gpt.responses.stream(**ask) as stream:
        folded = stream.get_final_response()
    for reply in folded, events[-1].response, gpt.responses.create(**ask):
        thought, _, *calls = reply.output
        texts = [thought.content[0].text, reply.output_text, *(call.arguments for call in calls)]
        assert texts == ["".join(parts) for parts in deltas]
        assert texts[:2] == ["Hm é.", "On it."]
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert reply.status == "completed"
    cut = gpt.responses.create(**ask, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_response_is_continued_by_its_id_or_by_its_items(agent, gpt):
    ask = dict(model="any", tools=FLAT_TOOLS, instructions="Be brief.")
    first = gpt.responses.create(**ask, input="Paint.", extra_body=saying(REPLY))
    assert gpt.responses.retrieve(first.id) == first
    result = {"type": "function_call_output", "call_id": "one", "output": "Done."}
    ask |= dict(max_output_tokens=1, store=False)
    chained = gpt.responses.create(**ask, input=[result], previous_response_id=first.id)
    resent = gpt.responses.create(**ask, input=[user("Paint."), *first.output, result])
    assert chained.usage.input_tokens == resent.usage.input_tokens == history_tokens(agent)
    gpt.responses.delete(first.id)
    for gone in first, chained:
        with pytest.raises(openai.NotFoundError):
            gpt.responses.create(**ask, input="More.", previous_response_id=gone.id)


def test_messages_carry_thinking_and_tool_use_and_take_them_back(agent, claude):
    ask = dict(model="any", tools=ANTHROPIC_TOOLS, system="Be brief.", messages=[user("Paint.")])
    with claude.stream(**ask, max_tokens=400, extra_body=saying(REPLY)) as stream:
        streamed = stream.get_final_message()
    for reply in streamed, claude.create(**ask, max_tokens=400, extra_body=saying(REPLY)):
        thought, text, *calls = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == ("Hm é.", "On it.", "tool_use")
        assert [(call.name, call.input) for call in calls] == CALLS
        prompt_tokens = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        assert prompt_tokens == claude.count_tokens(**ask).input_tokens
    result = {
        "type": "tool_result",
        "tool_use_id": "one",
        "content": [{"type": "text", "text": "Done."}],
    }
    ask["messages"] += [{"role": "assistant", "content": reply.content}, user([result])]
    ask["system"] = [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be brief.")
    ]
    assert claude.count_tokens(**ask).input_tokens == history_tokens(agent)


def test_messages_obey_thinking_tool_choice_prefills_and_stops(claude):
    ask = dict(model="any", max_tokens=400, messages=[user("Paint.")])
    thinking = {"type": "enabled", "budget_tokens": 1024}
    noise = {"temperature": 100, "seed": 1, "min_tokens": 20}
    thought = claude.create(**ask, thinking=thinking, extra_body=noise).content[0]
    assert thought.type == "thinking"
    named = dict(tools=ANTHROPIC_TOOLS, tool_choice={"type": "tool", "name": "paint"})
    [call] = claude.create(**ask, **named, thinking={"type": "disabled"}).content
    jsonschema.validate(call.input, SCHEMA)
    ask["messages"] += [{"role": "assistant", "content": "One,"}]
    reply = claude.create(**ask, stop_sequences=["ee"], extra_body=saying(" two, three"))
    assert (reply.content[0].text, reply.stop_reason) == (" two, thr", "stop_sequence")
    assert reply.stop_sequence == "ee"


IMAGE = [user([{"type": "image"}])]
BAD = [
    (CHAT, {"tools": TOOLS * 2}, "tools[2].function.name"),
    (CHAT, {"tools": [{"function": {"name": "two words"}}]}, "tools[0].function.name"),
    (CHAT, {"tools": TOOLS, "tool_choice": "required", "regex": "a"}, "tool_choice"),
    (RESPONSES, {"input": None}, "input"),
    (RESPONSES, {"input": IMAGE}, "input[0].content[0].type"),
    (RESPONSES, {"input": [{"type": "function_call"}]}, "input[0]."),
    (RESPONSES, {"input": [7]}, "input[0]"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    (RESPONSES, {"background": True, "store": False}, "background"),
    (RESPONSES, {"n": 2}, "n"),
    (MESSAGES, {"max_tokens": None}, "max_tokens"),
    (MESSAGES, {"messages": []}, "messages"),
    (MESSAGES, {"messages": IMAGE}, "messages[0].content[0].source"),
    (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice"),
    (MESSAGES, {"thinking": True}, "thinking"),
]


@pytest.mark.parametrize(("path", "fields", "param"), BAD)
def test_a_bad_field_is_named(agent, path, fields, param):
    body = {"messages": [user("Hi")], "input": "Hi", "max_tokens": 1, "stream": True}
    response = agent.post(path, **body | fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(param)
    assert (response.json()["type"] == "error") == (path == MESSAGES)
