"""How a stream fails, as the official SDKs see it in each API."""

import anthropic
import openai
import pytest

from tests.support.proxy import HELLO, TOOLS, WEATHER, call

HALF = call("Tromsø")[:-18]


def chat(proxy):
    with proxy.openai.chat.completions.stream(model="any", messages=HELLO, tools=TOOLS) as stream:
        stream.get_final_completion()


def responses(proxy):
    tools = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]
    with proxy.openai.responses.stream(model="any", input="Hi", tools=tools) as stream:
        stream.get_final_response()


def messages(proxy):
    tools = [{"name": "weather", "input_schema": WEATHER}]
    with proxy.anthropic.messages.stream(model="any", max_tokens=500, messages=HELLO, tools=tools) as stream:
        stream.get_final_message()


def failure(ask, proxy):
    """Return the HTTP status, if the SDK reports it, and the error."""
    with pytest.raises((openai.APIError, anthropic.APIError)) as raised:
        ask(proxy)
    return getattr(raised.value, "status_code", 200), raised.value.body.get("error", raised.value.body)


@pytest.mark.parametrize("ask", [chat, responses, messages])
@pytest.mark.parametrize(
    ("text", "finish", "code", "retry"),
    [
        (HALF, "length", "tool_call_cut", False),
        (HALF, "stop", "malformed_tool_call", True),
        (call() + HALF, "stop", "malformed_tool_call", False),
    ],
    ids=["cut", "abandoned", "abandoned after a call"],
)
def test_an_incomplete_call_is_an_error_that_suggests_a_retry_only_if_that_can_help(
    proxy, backend, ask, text, finish, code, retry
):
    backend.say(text, finish=finish, pause=0.004)
    status, error = failure(ask, proxy)
    assert (status, error["code"], "try again" in error["message"]) == (200, code, retry)
    assert (error["type"] == "invalid_request_error") != retry


@pytest.mark.parametrize("ask", [chat, responses, messages])
@pytest.mark.parametrize("status", [400, 503])
def test_a_failure_before_the_first_event_keeps_its_status(proxy, backend, ask, status):
    backend.say("", status=status, error="No.")
    assert failure(ask, proxy)[0] == status


def test_a_messages_stream_never_begins_with_an_error(proxy, backend):
    backend.say(['<tool_call>{"name": "weather", "arguments": {"city": "Oslo" oops}}</tool_call>'])
    body = {"messages": HELLO, "tools": [{"name": "weather", "input_schema": WEATHER}], "stream": True}
    response = proxy.http.post("/v1/messages", json=body)
    assert response.status_code == 502 or response.text.startswith("event: message_start")
