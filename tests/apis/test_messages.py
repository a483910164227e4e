import math

import pytest

from tests.support import proxy as chat
from tests.support.prompting import calling, result, say
from tests.support.proxy import HELLO, WEATHER, call

TOOLS = [{"name": "weather", "description": "The weather.", "input_schema": WEATHER}]
ASK = {"model": "any", "max_tokens": 500, "messages": HELLO, "tools": TOOLS}


def test_the_sdk_receives_thinking_text_and_tool_use(proxy, backend):
    backend.say(f"<think>Hm.</think>Wait.{call()}")
    with proxy.anthropic.messages.stream(**ASK) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, proxy.anthropic.messages.create(**ASK)):
        thinking, text, use = message.content
        assert (thinking.thinking, text.text, use.input, message.stop_reason) == (
            "Hm.",
            "Wait.",
            {"city": "Oslo"},
            "tool_use",
        )
        assert thinking.signature
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == len(backend.prompt)
    assert proxy.anthropic.messages.count_tokens(model="any", messages=HELLO, tools=TOOLS).input_tokens == len(
        backend.prompt
    )


def test_a_final_assistant_message_is_continued_and_a_stop_sequence_is_named(proxy, backend):
    backend.say(" blue. END")
    message = proxy.anthropic.messages.create(
        **ASK | {"messages": [*HELLO, say("assistant", "It is")]}, stop_sequences=[" END"]
    )
    assert backend.prompt.endswith("assistant\nIt is")
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" blue.", "stop_sequence", " END")


def test_message_start_estimates_the_prompt(proxy, backend):
    backend.say("Fine.")
    usage = proxy.events("/v1/messages", **ASK)[0]["message"]["usage"]
    assert usage["input_tokens"] == math.ceil(len(backend.prompt) / 4)


@pytest.mark.parametrize(("max_tokens", "reason"), [(5, "max_tokens"), (500, "model_context_window_exceeded")])
def test_a_full_context_is_told_from_the_token_limit(proxy, backend, max_tokens, reason):
    backend.say(["a"] * 5, finish="length")
    ask = {"model": "any", "max_tokens": max_tokens, "messages": [say("user", "x" * (backend.context - 75))]}
    with proxy.anthropic.messages.stream(**ask) as stream:
        assert stream.get_final_message().stop_reason == proxy.anthropic.messages.create(**ask).stop_reason == reason


def test_errors_have_anthropics_shape(proxy):
    image = {"role": "user", "content": [{"type": "image"}]}
    response = proxy.http.post("/v1/messages", json=ASK | {"messages": [image]})
    assert (response.status_code, response.json()["type"], response.json()["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert "only text" in response.text


def test_the_same_conversation_gives_the_same_prompt_through_all_three_apis(proxy, backend):
    arguments = '{"city":"Oslo"}'
    assistant = calling(c1=arguments) | {"content": "Wait.", "reasoning_content": "Hm."}
    proxy.events(messages=[say("system", "Be brief."), *HELLO, assistant, result("c1", "Cold")], tools=chat.TOOLS)
    proxy.events(
        "/v1/responses",
        instructions="Be brief.",
        input=[
            *HELLO,
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            say("assistant", [{"type": "output_text", "text": "Wait."}]),
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": arguments},
            {"type": "function_call_output", "call_id": "c1", "output": "Cold"},
        ],
        tools=[{"type": "function", "strict": False, **chat.TOOLS[0]["function"]}],
    )
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Wait."}]
    proxy.events(
        "/v1/messages",
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: cch=41;"},
            {"type": "text", "text": "Be brief.", "cache_control": {}},
        ],
        messages=[
            *HELLO,
            say("assistant", [*blocks, {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}]),
            say("user", [{"type": "tool_result", "tool_use_id": "c1", "content": "Cold"}]),
        ],
        tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
    )
    assert [request["prompt"] for request in backend.requests] == [backend.prompt] * 3
    assert all(part in backend.prompt for part in ("Be brief.", "Hm.", "Wait.", "Oslo", "Cold", "The weather."))
