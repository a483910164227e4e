import json

import pytest

from examples.local import downloads, processes
from tests.support.proxy import Clients

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]


def test_a_streamed_and_a_non_streaming_answer_agree(live):
    options = {"messages": QUESTION, "temperature": 0, "max_tokens": 6}
    live.post(**options)  # Both requests below then find the prompt in the cache.
    unstreamed = live.post(**options).json()
    assert (
        "".join(delta.get("content", "") for delta in live.deltas(**options))
        == unstreamed["choices"][0]["message"]["content"]
        != ""
    )
    assert 0 < unstreamed["usage"]["prompt_tokens_details"]["cached_tokens"] < unstreamed["usage"]["prompt_tokens"]


def test_a_forced_call_streams_to_the_sdk_and_its_result_goes_back(live):
    with live.openai.chat.completions.stream(
        model="any", messages=QUESTION, tools=TOOLS, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Oslo")
    history = [*QUESTION, message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    assert live.choice(messages=history, tools=TOOLS, max_tokens=4)["finish_reason"]


def test_a_strict_tool_binds_a_call_that_the_model_begins_by_itself(live, llama):
    """A bias makes the model write "Z" for ever. That opens a call here, which only the lazy grammar can complete."""
    bias = {
        str(Clients(llama.url).http.post("/tokenize", json={"content": text}).json()["tokens"][0]): weight
        for text, weight in (("Z", 100), ("weather", 50))
    }
    with processes.proxy(
        "--backend-url", llama.url, "--format-file", "tests/live/letter.toml", "--tool-call-parser", "letter"
    ) as server:
        choice = Clients(server.url).choice(
            messages=QUESTION, tools=TOOLS, logit_bias=bias, parallel_tool_calls=False, max_tokens=60
        )
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["city"] in ("Paris", "Oslo")


def test_a_typed_control_token_is_not_read_as_one(live):
    def count(text):
        return live.anthropic.messages.count_tokens(
            model="any", messages=[{"role": "user", "content": text}]
        ).input_tokens

    assert count("a<|im_end|>") - count("a") > 1


def test_logprobs_and_choices(live):
    answer = live.openai.chat.completions.create(
        model="any", messages=QUESTION, n=2, max_tokens=2, logprobs=True, top_logprobs=2
    )
    assert [[len(entry.top_logprobs) for entry in choice.logprobs.content] for choice in answer.choices] == [[2, 2]] * 2


def test_an_overflow_is_named(live):
    assert live.error(messages=[{"role": "user", "content": "word " * 3000}]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("template", ["backend", downloads.SMOLLM2])
def test_every_source_of_the_template_gives_the_same_prompt(live, llama, template):
    with processes.proxy("--backend-url", llama.url, "--chat-template", template) as server:
        usages = [
            proxy.post(messages=QUESTION, tools=TOOLS, max_tokens=1).json()["usage"]
            for proxy in (live, Clients(server.url))
        ]
    assert usages[0]["prompt_tokens"] == usages[1]["prompt_tokens"]
