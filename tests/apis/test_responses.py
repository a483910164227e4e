import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.proxy import HELLO, WEATHER, call

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]
EVENT = TypeAdapter(ResponseStreamEvent)


def test_the_stream_is_the_full_event_sequence(proxy, backend):
    backend.say(f"<think>Hm.</think>Wait.{call()}")
    events = proxy.events(PATH, input="Hi", tools=TOOLS)
    for event in events:
        EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    steps = [event["type"].removeprefix("response.") for event in events if not event["type"].endswith("delta")]
    assert " ".join(steps) == (
        "created in_progress output_item.added content_part.added reasoning_text.done content_part.done output_item.done "
        "output_item.added content_part.added output_text.done content_part.done output_item.done "
        "output_item.added function_call_arguments.done output_item.done completed"
    )
    assert events[-1]["response"]["output"] == [
        event["item"] for event in events if event["type"].endswith("item.done")
    ]


def test_a_non_streaming_answer(proxy, backend):
    backend.say(f"<think>Hm.</think>Wait.{call()}")
    response = Response.model_validate(proxy.http.post(PATH, json={"input": "Hi", "tools": TOOLS}).json())
    reasoning, _, called = response.output
    assert (reasoning.content[0].text, response.output_text, called.arguments) == ("Hm.", "Wait.", '{"city": "Oslo"}')
    assert response.usage.input_tokens_details.cached_tokens == 3


@pytest.mark.parametrize("field", ["summary", "generate_summary"])
def test_reasoning_is_sent_once_as_a_summary_that_is_asked_for_and_is_read_back(proxy, backend, field):
    backend.say("<think>Hm, yes.</think>Wait.")
    events = proxy.events(PATH, input="Hi", reasoning={field: "auto"})
    for event in events:
        EVENT.validate_python(event)
    steps = dict.fromkeys(event["type"].removeprefix("response.reasoning_") for event in events[3:])
    assert [*steps][:4] == ["summary_part.added", "summary_text.delta", "summary_text.done", "summary_part.done"]
    assert "".join(event["delta"] for event in events if "summary_text.delta" in event["type"]) == "Hm, yes."
    reasoning, _ = output = events[-1]["response"]["output"]
    assert (reasoning["summary"], reasoning["content"]) == ([{"type": "summary_text", "text": "Hm, yes."}], [])
    proxy.events(PATH, input=[*HELLO, *output, *HELLO])
    assert backend.prompt.count("Hm, yes.") == 1


def test_automatic_truncation_is_served_until_the_prompt_overflows(proxy, backend):
    backend.say("Fine.")
    assert proxy.openai.responses.create(model="any", input="Hi", truncation="auto").output_text == "Fine."
    response = proxy.http.post(PATH, json={"input": "x" * backend.context, "truncation": "auto"})
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_custom_and_namespace_tools_survive_a_round_trip(proxy, backend):
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "mcp", "tools": TOOLS},
    ]
    backend.say('<tool_call>{"name": "patch", "arguments": {"input": "a\\nb"}}</tool_call>' + call(name="mcp__weather"))
    custom, namespaced = output = proxy.events(PATH, input="Hi", tools=tools)[-1]["response"]["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "a\nb")
    assert (namespaced["namespace"], namespaced["name"]) == ("mcp", "weather")
    assert "web_search" not in backend.prompt

    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in output]
    proxy.events(PATH, input=[{"role": "user", "content": "Hi"}, *output, *results], tools=tools)
    assert '{"input": "a\\nb"}' in backend.prompt
    assert '"mcp__weather", "arguments"' in backend.prompt


@pytest.mark.parametrize(
    ("before", "ending", "code"),
    [
        ("", {"finish": "length"}, "invalid_prompt"),
        (call(), {}, "invalid_prompt"),
        ("", {}, "server_error"),
        ("", {"finish": None}, "server_error"),
    ],
)
def test_a_cut_or_broken_call_fails_with_a_code_that_tells_codex_whether_to_retry(proxy, backend, before, ending, code):
    backend.say(before + call()[:-16], pause=0.002, **ending)
    *events, last = proxy.events(PATH, input="Hi", tools=TOOLS, interventions=[])
    assert EVENT.validate_python(last).response.error.code == code
    assert sum(event["type"] == "response.output_item.done" for event in events) == bool(before)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"multi_agent": {"enabled": True}}, "multi_agent.enabled"),
        ({"context_management": [{"type": "compaction"}]}, "context_management: the proxy shortens no history"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"tools": [{"type": "computer"}]}, "tools[0]: a tool of type 'computer'"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "'compaction' is not supported"),
        ({"background": True}, "background: "),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
    ],
)
def test_what_cannot_be_served_is_a_400(proxy, body, message):
    response = proxy.http.post(PATH, json={"input": "Hi"} | body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_the_output_limit_holds(proxy, backend):
    backend.say(["a"] * 9)
    response = Response.model_validate(proxy.http.post(PATH, json={"input": "Hi", "max_output_tokens": 4}).json())
    assert (response.output_text, response.status) == ("aaaa", "incomplete")
