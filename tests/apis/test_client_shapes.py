"""Request shapes that particular clients send: Codex's subagents, LangChain's parts, and Cursor's custom tools."""

import json

import pytest

from tests.apis.reading import prompt, read
from tests.support.prompting import calling, result, say
from tests.support.proxy import HELLO, TOOLS, WEATHER, call
from toolcall_proxy.core.errors import RequestError

OSLO = {"city": "Oslo"}
GRAMMAR = {"syntax": "lark", "definition": "start: hunk+"}
NESTED = {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}
FLAT = {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}}
PATCH = '*** Begin\n+"é\\n"\n'
PATCH_CALL = (
    f"<tool_call>{json.dumps({'name': 'patch', 'arguments': {'input': PATCH}}, ensure_ascii=False)}</tool_call>"
)
SCHEMA = {"type": "json_schema", "json_schema": {"schema": WEATHER}}


@pytest.mark.parametrize(
    ("payload", "shown"), [("Count the ropes.", "Count the ropes."), ("gAAAAA" + "Bq_-" * 30, "[An encrypted message")]
)
def test_a_message_from_another_agent_is_shown_under_its_author(payload, shown):
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": payload}]
    (message,) = read("responses", [{"type": "agent_message", "author": "/main", "content": parts}]).messages
    assert message.role == "user"
    assert message.content.startswith(f"Message from the agent /main:\nTask:\n{shown}")


def test_a_configuration_update_defines_a_wrapped_tool():
    update = {"type": "configuration_update", "tools": {"add": [{"definition": {"type": "function", "name": "ring"}}]}}
    assert [tool.name for tool in read("responses", [*HELLO, update]).tools] == ["ring"]


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize(
    "part",
    [
        {"type": "tool_call", "id": "a", "args": OSLO},
        {"type": "tool_call", "args": OSLO},
        {"type": "invalid_tool_call", "id": "a", "args": json.dumps(OSLO), "error": None},
        {"type": "tool_use", "id": "a", "input": OSLO},
        {"type": "function_call", "id": "fc_1", "call_id": "a", "arguments": json.dumps(OSLO)},
    ],
)
def test_a_call_in_a_content_part_is_rendered_exactly_once(part, is_listed):
    listed = calling(a=json.dumps(OSLO))
    turn = (listed if is_listed else say("assistant", None)) | {"content": [part | {"name": "weather"}]}
    as_part, plain = (prompt("chat", [*HELLO, message, result("a", "ok")], tools=TOOLS) for message in (turn, listed))
    assert as_part == plain


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        (NESTED, {"type": "custom", "custom": {"name": "patch", "input": PATCH}}),
        (FLAT, {"type": "function", "function": {"name": "patch", "arguments": PATCH}}),
    ],
)
def test_a_custom_tool_survives_a_round_trip_in_chat_completions(proxy, backend, tool, expected):
    backend.say(PATCH_CALL + call())
    tools = [tool, {"type": "function", **TOOLS[0]["function"]}]
    with proxy.openai.chat.completions.stream(model="any", messages=HELLO, tools=[tool, *TOOLS]) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot.choices[0].message.model_dump(warnings=False)
    for message in (streamed, proxy.choice(tools=tools)["message"]):
        patch, weather = message["tool_calls"]
        assert patch["type"] == expected["type"]
        assert patch[patch["type"]].items() >= expected[patch["type"]].items()
        assert json.loads(weather["function"]["arguments"]) == OSLO
    assert "start: hunk+" in backend.prompt
    history = [*HELLO, say("assistant", None, tool_calls=[expected | {"id": "a"}]), result("a", "ok")]
    assert json.loads(read("chat", history, tools=tools).messages[1].calls[0].arguments) == {"input": PATCH}


@pytest.mark.parametrize("choice", [NESTED, FLAT, {"type": "allowed_tools", "allowed_tools": {"tools": [NESTED]}}])
def test_tool_choice_names_a_custom_tool(choice):
    assert read("chat", HELLO, tools=[NESTED, *TOOLS], tool_choice=choice).choice.names == ("patch",)


@pytest.mark.parametrize(
    ("status", "label"), [("completed", ""), ("failed", "Error: "), ("running", "Still running: "), ("lost", None)]
)
def test_a_messages_result_shows_its_status(status, label):
    history = [say("user", [{"type": "tool_result", "tool_use_id": "a", "content": "Rope.", "status": status}])]
    if label is None:
        with pytest.raises(RequestError, match=r"messages\[0\].content\[0\].status"):
            read("messages", history)
    else:
        assert read("messages", history).messages[0].content == f"{label}Rope."


@pytest.mark.parametrize(
    ("status", "label"), [("completed", ""), ("failed", "Error: "), ("incomplete", "Incomplete: ")]
)
def test_a_responses_result_shows_its_status(status, label):
    item = {"type": "function_call_output", "call_id": "a", "output": "Rope.", "status": status}
    assert read("responses", [item]).messages[0].content == f"{label}Rope."


@pytest.mark.parametrize(
    ("api", "body", "message"),
    [
        ("responses", {"response_format": SCHEMA}, "response_format: .*; use text.format"),
        ("responses", {"reasoning_effort": "low"}, "reasoning_effort: .*; use reasoning.effort"),
        ("responses", {"stop": ["."]}, "stop: this field belongs to another API$"),
        ("messages", {"response_format": SCHEMA}, "response_format: .*; use output_config.format"),
        ("messages", {"stop": "."}, "stop: .*; use stop_sequences"),
        ("messages", {"parallel_tool_calls": False}, "parallel_tool_calls: "),
        ("chat", {"text": {"format": {"type": "json_object"}}}, "text.format: .*; use response_format"),
        ("chat", {"max_output_tokens": 9}, "max_output_tokens: .*; use max_completion_tokens"),
        ("chat", {"system": "Be brief."}, "system: .*; use a system message"),
    ],
)
def test_an_option_of_another_api_is_refused_by_name(api, body, message):
    with pytest.raises(RequestError, match=message):
        read(api, HELLO, **body)


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("responses", {"n": 1, "stop": [], "logprobs": False, "response_format": {"type": "text"}}),
        ("responses", {"reasoning_effort": "low", "reasoning": {"effort": "low"}}),
        ("messages", {"parallel_tool_calls": True, "stop": None}),
        ("chat", {"text": {"verbosity": "low"}}),
    ],
)
def test_an_option_of_another_api_that_changes_nothing_is_accepted(api, body):
    assert read(api, HELLO, **body).messages
