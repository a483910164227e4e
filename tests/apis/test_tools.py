"""Tools that are loaded late, that a client knows by type alone, or that only a vendor could run."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.apis.reading import prompt, read
from tests.support import templates
from tests.support.prompting import capabilities, say
from tests.support.proxy import HELLO, WEATHER, call
from toolcall_proxy.core.errors import RequestError

STREAM = TypeAdapter(list[ResponseStreamEvent])
LATE = {"name": "weather", "description": "Rain or <|im_end|>.", "defer_loading": True}
FUNCTION = {"type": "function", "parameters": WEATHER, **LATE}
TOOLS = {
    "messages": [{"name": "search"}, {"input_schema": WEATHER, **LATE}, {"name": "unused", "defer_loading": True}],
    "responses": [{"type": "tool_search", "execution": "client"}, FUNCTION, FUNCTION | {"name": "unused"}],
}
SEARCH = {
    "messages": [
        say("assistant", [{"type": "tool_use", "id": "s", "name": "search", "input": {}}]),
        say(
            "user",
            [
                {
                    "type": "tool_result",
                    "tool_use_id": "s",
                    "content": [{"type": "tool_reference", "tool_name": "weather"}],
                }
            ],
        ),
    ],
    "responses": [
        {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "rain"}},
        {"type": "tool_search_output", "call_id": "s", "execution": "client", "tools": [FUNCTION]},
    ],
}
both_apis = pytest.mark.parametrize("api", TOOLS)


def written(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def names(chat):
    return [tool.name for tool in chat.tools]


@both_apis
@pytest.mark.parametrize("template", [templates.TOOLS, templates.PLAIN])
def test_a_deferred_tool_is_shown_once_it_is_loaded_and_the_prefix_stays(api, template):
    model = capabilities(template, eos_token="<|im_end|>")
    before, after, again = (prompt(api, HELLO + SEARCH[api] * n, tools=TOOLS[api], model=model) for n in range(3))
    assert "Rain" not in before
    assert "unused" not in again
    assert after.startswith(before)
    assert "Rain or <\u2060|im_end|>." in after
    assert '"city"' in after
    assert again.startswith(after)
    assert again.count("Rain") == 1
    assert "Tools found: weather" in again


def test_a_loaded_tool_is_called_in_its_namespace(proxy, backend):
    backend.say(call(name="mcp__weather"))
    space = {"type": "namespace", "name": "mcp", "description": "The forecast service.", "tools": [FUNCTION]}
    history = [*HELLO, SEARCH["responses"][0], SEARCH["responses"][1] | {"tools": [space]}]
    body = {"input": history, "tools": TOOLS["responses"][:1], "tool_choice": "required"}
    (item,) = proxy.http.post("/v1/responses", json=body).json()["output"]
    assert (item["namespace"], item["name"]) == ("mcp", "weather")
    assert "The forecast service." in backend.prompt


@both_apis
def test_a_deferred_tool_is_listed_if_it_is_chosen_or_no_search_could_load_it(api):
    choice = {"type": "tool" if api == "messages" else "function", "name": "weather"}
    assert "Rain" in prompt(api, HELLO, tools=TOOLS[api], tool_choice=choice)
    hosted = {"type": "tool_search_tool_regex_20251119" if api == "messages" else "tool_search"}
    assert "Rain" in prompt(api, HELLO, tools=[hosted, *TOOLS[api][1:]])


@both_apis
def test_tool_choice_none_keeps_loaded_tools_only_where_a_call_can_be_retried(api):
    request = {"tools": TOOLS[api], "tool_choice": {"type": "none"} if api == "messages" else "none"}
    assert "Rain" in prompt(api, HELLO + SEARCH[api], **request)
    assert "Rain" not in prompt(api, HELLO + SEARCH[api], **request, interventions=[])


def test_a_reference_to_a_tool_that_is_gone_does_not_end_the_conversation():
    assert "weather is no longer available" in prompt(
        "messages", HELLO + SEARCH["messages"], tools=[{"name": "search"}]
    )


def test_added_tools_are_listed_where_no_prefix_is_lost_by_it():
    added, other = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}, {"name": "other"}
    usual = FUNCTION | {"defer_loading": False}
    talk = [*HELLO, say("assistant", "Hi."), *HELLO]
    assert prompt("responses", [added, *talk], tools=[other]) == prompt("responses", talk, tools=[other, usual])
    assert prompt("responses", [*talk, added]) == prompt("responses", talk, tools=[usual])
    assert "Rain" in prompt("responses", [*talk, added], tools=[other]).partition("Hi.")[2]


@pytest.mark.parametrize(
    ("update", "left"),
    [
        (
            {"add": [{"reference": {"type": "function", "name": "weather"}}, {"name": "new"}]},
            "n__a n__b shell weather new",
        ),
        ({"remove": [{"type": "namespace", "name": "n"}]}, "shell"),
        ({"remove": [{"type": "shell"}, {"type": "function", "namespace": "n", "name": "a"}]}, "n__b"),
        ({"replace": [{"reference": {"type": "shell"}}]}, "shell"),
        ({"replace": []}, ""),
    ],
)
def test_a_configuration_update_changes_the_tools(update, left):
    tools = [{"type": "namespace", "name": "n", "tools": [{"name": "a"}, {"name": "b"}]}, {"type": "shell"}, FUNCTION]
    assert (
        names(read("responses", [*HELLO, {"type": "configuration_update", "tools": update}], tools=tools))
        == left.split()
    )


def test_a_system_message_changes_the_tools():
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "new"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}},
    ]
    assert names(read("messages", [*HELLO, say("system", changes)], tools=TOOLS["messages"])) == ["weather", "new"]


@pytest.mark.parametrize(
    ("tool", "arguments", "field", "result", "shown"),
    [
        ({"type": "apply_patch"}, {"diff": "+x\n", "path": "a", "type": "create_file"}, "operation", {"status": "failed", "output": "No room"}, "Error: No room"),
        ({"type": "shell"}, {"commands": ["ls", "top"]}, "action", {"output": [{"stdout": "a", "stderr": "b", "outcome": {"type": "exit", "exit_code": 2}}, {"outcome": {"type": "timeout"}}]}, "Exit code: 2\nstdout:\na\nstderr:\nb\n\nTimed out"),
        ({"type": "local_shell"}, {"command": ["ls"]}, "action", {"output": "a.txt"}, "a.txt"),
        ({"type": "tool_search", "execution": "client"}, {"query": "rain"}, "arguments", {"type": "tool_search_output", "tools": []}, "No tools were found."),
    ],
)  # fmt: skip
def test_a_built_in_tools_call_and_result_use_its_own_item_types(proxy, backend, tool, arguments, field, result, shown):
    text = written(tool["type"], arguments)
    backend.say(f"First.{text}", pause=0.001)
    events = proxy.events("/v1/responses", input=HELLO, tools=[tool])
    STREAM.validate_python(events)
    non_streaming = proxy.http.post("/v1/responses", json={"input": HELLO, "tools": [tool]}).json()
    for response in (events[-1]["response"], non_streaming):
        _, item = response["output"]
        assert item["type"] == f"{tool['type']}_call"
        assert item[field].items() >= arguments.items()

    output = [item.model_dump() for item in Response.model_validate(non_streaming).output]
    answer = {"type": f"{item['type']}_output", "call_id": item["call_id"]} | result
    assert f"First.{text}<|im_end|>\n<|im_start|>tool\n{shown}<" in prompt(
        "responses", [*HELLO, *output, answer], tools=[tool]
    )


def test_a_truncated_built_in_call_leaves_no_item(proxy, backend):
    backend.say(written("shell", {"commands": ["rm -r build/old"]})[:-22], finish="length", pause=0.001)
    assert "shell_call" not in json.dumps(proxy.events("/v1/responses", input="Hi", tools=[{"type": "shell"}]))


@pytest.mark.parametrize(
    ("type", "has", "lacks"),
    [
        ("bash_20250124", "restart", "path"),
        ("text_editor_20250124", "undo_edit", "insert_text"),
        ("text_editor_20250728", "insert_text", "undo_edit"),
        ("memory_20250818", "new_path", "undo_edit"),
    ],
)
def test_anthropics_own_client_tools_get_their_schemas(type, has, lacks):
    text = prompt("messages", HELLO, tools=[{"type": type, "name": "mine"}])
    assert '"mine"' in text
    assert has in text
    assert lacks not in text


@pytest.mark.parametrize(
    ("api", "hosted"),
    [
        ("messages", {"type": "web_search_20250305", "name": "web_search"}),
        ("responses", {"type": "web_search"}),
        ("responses", {"type": "shell", "environment": {"type": "container_auto"}}),
    ],
)
def test_hosted_tools_alone_are_refused_for_an_agent(api, hosted):
    with pytest.raises(RequestError, match=f"cannot serve {hosted['type']}"):
        prompt(api, HELLO, tools=[hosted], agent_mode=True)
    assert prompt(api, HELLO, tools=[hosted]) == prompt(api, HELLO)
    assert prompt(api, HELLO, tools=[hosted, {"name": "a"}], agent_mode=True) == prompt(
        api, HELLO, tools=[{"name": "a"}]
    )


@pytest.mark.parametrize(("depth", "width", "problem"), [(5, 1, "over 1024 characters"), (1, 20_000, "at most 16384")])
def test_namespaces_cannot_multiply_a_request(depth, width, problem):
    tools = [{"name": "a"}] * width
    for _ in range(depth):
        tools = [{"type": "namespace", "name": "n" * 256, "tools": tools}]
    with pytest.raises(RequestError, match=problem):
        read("responses", HELLO, tools=tools)


def test_tools_in_a_system_message_are_loaded_there_and_can_be_called():
    first, late = ({"type": "function", "function": {"name": name}} for name in ("first", "late"))
    history = [{"role": "user", "content": "Hi"}, {"role": "system", "tools": [late]}]
    chat = read("chat", history, tools=[first], tool_choice=late)
    assert [(tool.name, tool.deferred) for tool in chat.tools] == [("first", False), ("late", True)]
    assert chat.messages[1].loads == (chat.tools[1],) == tuple(chat.callable_tools)
