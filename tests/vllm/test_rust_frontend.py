"""The proxy in front of `vllm-rs` from vLLM's official wheel. The engine behind it is scripted."""

import json
import os
import re
from contextlib import contextmanager
from importlib.metadata import distribution

import pytest

from examples.local import processes
from tests.support.parsing import CATALOGUE
from tests.support.prompting import result, say
from tests.support.proxy import HELLO, TOOLS, WEATHER, call, serving
from tests.vllm.engine import CONTEXT, SPECIAL, Engine, encode, matcher_for, write_model
from toolcall_proxy.formats.writing import write_calls

STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]


@contextmanager
def frontend(folder, *flags):
    port, handshake_port = processes.free_port(), processes.free_port()
    command = [
        *(distribution("vllm").locate_file("vllm/vllm-rs"), "serve", folder, "--host", "127.0.0.1", "--port", port),
        *("--data-parallel-size-local", 0, "--data-parallel-address", "127.0.0.1"),
        *("--data-parallel-rpc-port", handshake_port, *flags),
    ]
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    with Engine(handshake_port) as engine, processes.running(command, port, "/health", env) as server:
        engine.url = server.url
        yield engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with frontend(folder) as engine:
        yield engine


@pytest.fixture(scope="module")
def proxy(engine):
    with serving(engine) as proxy:
        yield proxy


def test_a_call_whose_markers_are_special_tokens_streams_to_the_sdk(proxy, engine):
    engine.say(written := call("Tromsø"))
    options = {"model": "any", "tools": TOOLS, "stream_options": {"include_usage": True}}
    with proxy.openai.chat.completions.stream(messages=HELLO, **options) as stream:
        answer = stream.get_final_completion()
    (made,) = answer.choices[0].message.tool_calls
    assert made.function.arguments == '{"city": "Tromsø"}'
    assert answer.usage.completion_tokens == len(encode(written)) + 1
    history = [*HELLO, answer.choices[0].message.model_dump(), result(made.id, "Sunny")]
    assert proxy.choice(messages=history, tools=TOOLS)["message"]["content"] == "Fine."


@pytest.mark.parametrize(
    "body", [{"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}, {"tools": TOOLS, "tool_choice": TOOLS[0]}]
)
def test_a_grammar_allows_the_special_tokens_of_reasoning_and_calls(proxy, engine, body):
    generation = engine.say("Hm.\n</think>\n" + call("New\nYork"))
    message = proxy.choice(**body, reasoning_effort="high", interventions=[])["message"]
    assert generation.sampling["structured_outputs"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "New\nYork"}


@pytest.mark.parametrize("format", ["hermes", "gpt_oss", "gemma4"])
def test_the_same_grammar_outside_a_structural_tag_would_mask_a_formats_markers(engine, format):
    with serving(engine, tool_call_parser=format) as proxy:
        generation = engine.say("")
        proxy.post(tools=STRICT, interventions=[])
    in_tag = generation.sampling["structured_outputs"]
    plain = {"grammar": json.loads(in_tag["structural_tag"])["format"]["grammar"]}
    written = write_calls(CATALOGUE.find(format), [("weather", {"city": "Oslo"})])
    special = (SPECIAL[0], *set(re.findall("<[^<>]+>", written)))
    ids = encode(written, special)
    assert all(map(matcher_for(in_tag, special).accept_token, ids))
    assert not all(map(matcher_for(plain, special).accept_token, ids))


def test_a_grammar_still_masks_an_invalid_value(proxy, engine):
    generation = engine.say(call(5))
    assert proxy.post(tools=STRICT, interventions=[]).status_code == 502
    assert generation.masked == "5"


def test_a_response_format_is_enforced(proxy, engine):
    generation = engine.say('{"city": "Oslo"}')
    choice = proxy.choice(response_format={"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}})
    assert (choice["message"]["content"], bool(generation.sampling["structured_outputs"])) == (generation.text, True)


def test_a_server_with_the_guidance_backend_gets_a_plain_grammar(folder):
    with frontend(folder, "--structured-outputs-config", '{"backend": "guidance"}') as engine, serving(engine) as proxy:
        generation = engine.say('{"city": "Oslo"}')
        assert proxy.choice(response_format={"type": "json_object"})["message"]["content"] == generation.text
        assert "root ::=" in generation.sampling["structured_outputs"]["grammar"]


def test_the_thinking_budget_counts_tokens_when_an_event_holds_several(proxy, engine):
    engine.say("hm " * 500, tokens_per_step=4, pause=0.002)
    answer = proxy.post(reasoning_effort="high", thinking_token_budget=100).json()
    assert answer["choices"][0]["message"]["content"] == "Fine."
    assert 100 <= answer["usage"]["completion_tokens_details"]["reasoning_tokens"] < 200
    assert answer["choices"][0]["message"]["reasoning_content"].count("hm ") < 200 / 3


def test_an_overflow_is_named_and_a_limit_beyond_the_context_is_shrunk(proxy):
    assert proxy.error(messages=[say("user", "a" * CONTEXT)]) == (400, "context_length_exceeded")
    assert proxy.choice(max_tokens=10**6)["finish_reason"] == "stop"


def test_a_client_that_leaves_frees_the_engine(proxy, engine):
    generation = engine.say("word " * 700, pause=0.02)
    with proxy.openai.chat.completions.create(model="any", messages=HELLO, stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    assert generation.aborted.wait(10)


def test_token_ids_are_the_engines(proxy, engine):
    engine.say(call())
    assert proxy.choice(tools=TOOLS, return_token_ids=True)["token_ids"] == encode(call() + "<|im_end|>")


def test_keep_alive_comments_do_not_hide_a_silent_engine(folder):
    with frontend(folder, "--sse-keep-alive-interval", 1) as engine, serving(engine, backend_timeout=2.5) as proxy:
        engine.say("Late.", pause=30)
        assert proxy.error() == (504, "backend_timeout")
