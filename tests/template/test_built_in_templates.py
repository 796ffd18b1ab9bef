"""DeepSeek-V3.2 is published with no template, and gets its chat format all the same."""

import json
import subprocess

import pytest
from support import server

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
TOOL = {"type": "function", "function": {"name": "look", "description": "Für 木"}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    return {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}


@pytest.fixture
def render(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32"}')

    def run(*messages, status=0, **fields):
        request = json.dumps({"messages": messages, **fields}).encode()
        done = subprocess.run(
            [server.BINARY, "render", tmp_path], input=request, capture_output=True, check=False
        )
        assert done.returncode == status, done.stderr.decode()
        return (done.stderr if status else done.stdout).decode()

    return run


@pytest.mark.parametrize(
    ("variables", "opening"),
    [({}, "</think>"), ({"thinking": True}, "<think>"), ({"enable_thinking": True}, "<think>")],
)
def test_only_the_latest_question_is_thought_about(render, variables, opening):
    history = [say("user", "A"), say("assistant", "B", reasoning_content="old")]
    prompt = render(say("system", "S"), *history, say("user", "C"), chat_template_kwargs=variables)
    assert prompt == (
        f"{BOS}S<｜User｜>A<｜Assistant｜></think>B{EOS}<｜User｜>C<｜Assistant｜>{opening}"
    )


@pytest.mark.parametrize("system", [[], [say("system", "S")], [say("developer", "S")]])
def test_tools_follow_the_system_message(render, system):
    prompt = render(*system, say("user", "A"), tools=[TOOL, TOOL])
    assert prompt.startswith(f"{BOS}{'S' * len(system)}\n\n## Tools\n\nYou have access to a set")
    assert "following as part of your reply to the user:\n<｜DSML｜function_calls>\n" in prompt
    schema = '{"name": "look", "description": "Für 木"}\n'
    assert prompt.endswith(
        f"format:\n<functions>\n{schema * 2}</functions>\n<｜User｜>A<｜Assistant｜></think>"
    )


@pytest.mark.parametrize("thinking", [False, True])
def test_calls_and_results_are_written_in_dsml(render, thinking):
    calls = [call('{"at": "<木> \\"x\\"", "items": [1, null, "é"]}'), call("")]
    turn = say("assistant", None, reasoning_content="R", tool_calls=calls)
    messages = [say("user", "A"), turn, say("tool", "one"), say("tool", "two")]
    assert render(*messages, chat_template_kwargs={"thinking": thinking}) == (
        f"{BOS}<｜User｜>A<｜Assistant｜>{'<think>R' * thinking}</think>\n\n"
        "<｜DSML｜function_calls>\n"
        '<｜DSML｜invoke name="look">\n'
        '<｜DSML｜parameter name="at" string="true"><木> "x"</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="items" string="false">[1, null, "é"]</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n"
        '<｜DSML｜invoke name="look">\n\n</｜DSML｜invoke>\n'
        f"</｜DSML｜function_calls>{EOS}\n\n"
        "<function_results>\n<result>one</result>\n<result>two</result>\n</function_results>\n\n"
        + ("<think>" if thinking else "</think>")
    )


def test_an_answer_can_be_continued(render):
    prompt = render(say("user", "A"), say("assistant", "B "), continue_final_message=True)
    assert prompt == f"{BOS}<｜User｜>A<｜Assistant｜></think>B "


def test_a_history_that_the_format_cannot_hold_is_refused(render):
    assert "must follow" in render(say("user", "A"), say("tool", "one"), status=1)
    cut_off = say("assistant", "", tool_calls=[call('{"at": ')])
    assert "no JSON object" in render(say("user", "A"), cut_off, status=1)


def test_a_template_in_the_folder_wins_and_other_models_get_none(render, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("own")
    assert render(say("user", "A")) == "own"
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v3"}')
    assert "no chat template" in render(say("user", "A"), status=1)
