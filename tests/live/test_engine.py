"""What every engine must do through the proxy. It runs on llama.cpp, or with LIVE_BACKEND_URL on a server of your own.

The model must be able to call a tool, and its context must be under 100,000 tokens. Give the proxy further settings
in its own variables, such as TOOLCALL_PROXY_CHAT_TEMPLATE.
"""

import json
import os
import time
from contextlib import ExitStack

import pytest

from examples.local import downloads, processes
from tests.support.prompting import result, say
from tests.support.proxy import Clients, eventually

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "A city's weather.", "parameters": CITY}}
]
ASK = {"model": "any", "messages": [say("user", "What is the weather in Paris?")], "tools": TOOLS, "temperature": 0}
COUNTING = [say("user", "Count from 1 to 500."), say("assistant", ", ".join(map(str, range(1, 21))) + ",", prefix=True)]
ENDLESS = {"model": "any", "messages": COUNTING, "temperature": 0}


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    return tmp_path_factory.mktemp("captures")


@pytest.fixture(scope="module")
def live(captures):
    with ExitStack() as stack:
        if not (url := os.environ.get("LIVE_BACKEND_URL")):
            flags = "--ctx-size", 2048, "--parallel", 1
            url = stack.enter_context(processes.llama_cpp(downloads.llama_server(), downloads.granite(), *flags)).url
        flags = "--backend-url", url, "--interventions", "none", "--capture-dir", captures, "--pass-routes", "all"
        yield Clients(stack.enter_context(processes.proxy(*flags)).url)


def capture_of(request_id, captures):
    return json.loads(eventually(lambda: next(captures.glob(f"{request_id}-*.json"), None)).read_text())


def test_a_call_streams_to_the_sdk_and_its_result_goes_back(live):
    with live.openai.chat.completions.stream(**ASK, max_tokens=100, stream_options={"include_usage": True}) as stream:
        answer = stream.get_final_completion()
    (call,) = answer.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
    assert answer.usage.prompt_tokens > 50
    assert answer.usage.completion_tokens > 5
    history = [*ASK["messages"], answer.choices[0].message.model_dump(), result(call.id, "Sunny")]
    assert live.choice(**ASK | {"messages": history}, max_tokens=4)["message"]["content"]


def test_a_call_can_be_forced(live):
    ask = ASK | {"messages": [say("user", "Hello! I live in Oslo.")], "tool_choice": TOOLS[0], "max_tokens": 100}
    (call,) = live.choice(**ask)["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["city"] in ("Paris", "Oslo")


def test_an_overflow_is_named(live):
    assert live.error(messages=[say("user", "word " * 100_000)]) == (400, "context_length_exceeded")


def test_a_limit_beyond_the_context_is_shrunk(live):
    assert live.choice(**ASK, max_tokens=10**6)["finish_reason"] == "tool_calls"


def test_a_client_that_leaves_frees_the_engine(live, captures):
    """On an engine that serves one request at a time, the next answer would otherwise wait for 1,000 tokens."""
    client = live.openai.with_options(default_headers={"X-Request-Id": "left"})
    with client.chat.completions.create(**ENDLESS, max_tokens=1000, stream=True) as stream:
        times = [time.monotonic() for _ in zip(range(12), stream, strict=False)]
    assert capture_of("left", captures)["finish"] is None
    assert live.choice(**ENDLESS, max_tokens=2)["finish_reason"] == "length"
    assert time.monotonic() - times[-1] < 5 + 20 * (times[-1] - times[1])


def test_token_ids_decode_to_the_raw_text(live, captures):
    response = live.http.post(
        "/v1/chat/completions",
        json=ASK | {"return_token_ids": True, "max_tokens": 100},
        headers={"X-Request-Id": "ids"},
    )
    if response.status_code == 400 and response.json()["error"]["param"] == "return_token_ids":
        pytest.skip("this engine gives no true token ids")
    answer = response.json()
    capture = capture_of("ids", captures)

    def decoded(ids):
        text = live.http.post("/detokenize", json={"tokens": ids, "skip_special_tokens": False}).json()
        return text.get("prompt") or text["text"]  # vLLM's name, or SGLang's

    *ids, end_token = answer["choices"][0]["token_ids"]
    assert len(ids) + 1 == answer["usage"]["completion_tokens"]
    assert decoded([end_token])
    assert decoded(ids) == capture["raw"]
    assert "get_weather" in capture["raw"]
    assert decoded(answer["prompt_token_ids"]) == capture["prompt"]
    chunks = live.events(**ASK, return_token_ids=True, max_tokens=100)
    assert chunks[0]["prompt_token_ids"] == answer["prompt_token_ids"]
    assert [id for chunk in chunks for id in chunk["choices"][0].get("token_ids", ())] == [*ids, end_token]
