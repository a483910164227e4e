import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.proxy import HELLO, TOOLS, call, serving


def test_the_sdk_receives_reasoning_text_and_calls(proxy, backend):
    backend.say(f"<think>Hm.</think>Both.\n{call('Oslo')}\n{call('Åre')}")
    with proxy.openai.chat.completions.stream(model="any", messages=HELLO, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for completion in (streamed, ChatCompletion.model_validate(proxy.post(tools=TOOLS).json())):
        choice = completion.choices[0]
        assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
            "Hm.",
            "Both.",
            "tool_calls",
        )
        assert [json.loads(one.function.arguments)["city"] for one in choice.message.tool_calls] == ["Oslo", "Åre"]
        assert len({one.id for one in choice.message.tool_calls}) == 2


def test_chunks_have_the_shape_that_every_client_reads(proxy, backend):
    backend.say(call("a long name, in pieces"), pause=0.003)
    *chunks, usage = proxy.events(tools=TOOLS, stream_options={"include_usage": True})
    for chunk in (*chunks, usage):
        ChatCompletionChunk.model_validate(chunk)
    first, opening, *pieces, last = (chunk["choices"][0] for chunk in chunks)
    assert first["delta"]["role"] == "assistant"
    assert last == {"index": 0, "delta": {}, "finish_reason": "tool_calls"}
    assert opening["delta"]["tool_calls"][0].keys() == {"index", "id", "type", "function"}
    assert len(pieces) > 2
    assert all(piece["delta"]["tool_calls"][0].keys() == {"index", "function"} for piece in pieces)
    assert usage["choices"] == []
    assert usage["usage"]["total_tokens"]


def test_atomic_delivery_sends_only_complete_calls(proxy, backend):
    repeated = '<tool_call>{"name": "weather", "arguments": {"city": "A", "n": 1.0, "city": "B"}}</tool_call>'
    backend.say(repeated + call()[:-20], finish="length")
    calls = [
        call for delta in proxy.deltas(tools=TOOLS, tool_call_delivery="atomic") for call in delta.get("tool_calls", ())
    ]
    assert [one["function"] for one in calls] == [{"name": "weather", "arguments": '{"city":"B","n":1.0}'}]


@pytest.mark.parametrize("pieces", [["one E", "N", "D two", "x"], ["one END two"], [*"one END"]])
def test_a_stop_string_ends_the_content_and_usage_is_still_given(proxy, backend, pieces):
    backend.say(["<think>", "END", "</think>", *pieces, *["more"] * 50], pause=0.002)
    answer = proxy.post(stop=["END", "ENDING"]).json()
    assert answer["choices"][0]["message"] == {
        "role": "assistant",
        "content": "one ",
        "reasoning_content": "END",
        "refusal": None,
    }
    assert answer["usage"]["prompt_tokens"] == len(backend.prompt)
    assert answer["usage"]["completion_tokens"]


def test_text_held_as_a_possible_stop_string_is_not_lost(proxy, backend):
    backend.say(f"E{call()}EN")
    assert proxy.choice(stop="END", tools=TOOLS)["message"]["content"] == "EEN"


def test_without_parallel_calls_the_second_ends_the_answer(proxy, backend):
    backend.say(call("A") + call("B") + "more")
    choice = proxy.choice(tools=TOOLS, parallel_tool_calls=False)
    assert (len(choice["message"]["tool_calls"]), choice["message"]["content"], choice["finish_reason"]) == (
        1,
        None,
        "tool_calls",
    )


def test_each_choice_has_its_own_stream_and_seed(proxy, backend):
    backend.say("one", "two", "three")
    answer = proxy.post(n=3, seed=5).json()
    assert {choice["message"]["content"] for choice in answer["choices"]} == {"one", "two", "three"}
    assert {request["seed"] for request in backend.requests} == {5, 6, 7}
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (len(backend.prompt), 4)
    assert sorted(
        choice["index"] for chunk in proxy.events(n=2) for choice in chunk["choices"] if choice["finish_reason"]
    ) == [0, 1]


def test_a_choice_that_fails_stops_the_others(proxy, backend):
    slow = backend.say(["word"] * 1000, ["a"] * 3, pause=0.02)
    backend.scripts[1].error = "engine died"
    assert proxy.error(n=2) == (502, "backend_error")
    assert slow.abandoned.wait(10)


def test_the_prompt_decides_whether_output_begins_in_reasoning(proxy, backend):
    backend.say("Hm.</think>Yes.")
    assert proxy.choice(reasoning_effort="low")["message"]["reasoning_content"] == "Hm."
    assert proxy.choice(reasoning_effort="low", include_reasoning=False)["message"].keys() == {
        "role",
        "content",
        "refusal",
    }
    assert proxy.choice(reasoning_effort="none")["message"]["content"] == "Hm.</think>Yes."


def test_the_reasoning_field_and_the_models_name_are_settings(backend):
    backend.say("<think>Hm.</think>")
    with serving(backend, reasoning_field="reasoning", served_model_name='100% "mine"') as proxy:
        _, chunk, _ = proxy.events()
    assert (chunk["model"], chunk["choices"][0]["delta"]) == ('100% "mine"', {"reasoning": "Hm."})


def test_nulls_and_unknown_fields_are_harmless(proxy, backend):
    message = {"role": "assistant", "content": None, "tool_calls": None, "audio": None, "parsed": 1}
    assert proxy.choice(messages=[*HELLO, message, *HELLO], functions=None, echo=False, user="u", novelty=1, n=None)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{}]}, "messages[0]"),
        ({"messages": [{"role": "wizard"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "hologram"}]}]}, "messages[0].content[0]"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 17}, "n"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"tools": [{"type": "custom"}]}, "tools[0]"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"functions": [{}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_field(proxy, body, param):
    response = proxy.post(**body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert error["message"].startswith(param)


def test_the_delivery_setting_holds_unless_the_request_names_one(backend):
    backend.say(call()[:-16], finish="length")
    with serving(backend, tool_call_delivery="atomic") as proxy:
        assert "tool_calls" not in str(proxy.deltas(tools=TOOLS))
        assert "tool_calls" in str(proxy.deltas(tools=TOOLS, tool_call_delivery="incremental"))


def test_a_stop_string_after_a_call_still_reports_the_call(proxy, backend):
    backend.say(call() + "END more")
    assert proxy.choice(tools=TOOLS, stop="END")["finish_reason"] == "tool_calls"
