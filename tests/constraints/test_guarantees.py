"""What a client is promised, whatever the backend enforces."""

import pytest

from tests.support.backend import FakeBackend
from tests.support.proxy import HELLO, TOOLS, WEATHER, call, serving

STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
BOTH = [
    *TOOLS,
    {"type": "function", "function": {"name": "clock", "parameters": {"properties": {"zone": {"$ref": "#/$defs/z"}}}}},
]
NAMED = {"type": "function", "function": {"name": "weather"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}


@pytest.mark.parametrize(
    ("written", "body", "code"),
    [
        ("No.", {"tools": TOOLS, "tool_choice": "required"}, "tool_choice_not_honored"),
        (call(name="clock"), {"tools": BOTH, "tool_choice": NAMED}, "tool_choice_not_honored"),
        (
            call(name="clock"),
            {"tools": BOTH, "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [NAMED]}}},
            "tool_choice_not_honored",
        ),
        (call(5), {"tools": STRICT, "tool_choice": "required"}, "invalid_tool_arguments"),
        ('{"city": 5}', {"response_format": FORMAT}, "invalid_structured_output"),
        ("[1]", {"response_format": {"type": "json_object"}}, "invalid_structured_output"),
    ],
)
def test_a_broken_guarantee_is_an_error_with_its_own_code(proxy, backend, written, body, code):
    backend.say(written, pause=0.002)
    assert proxy.error(**body) == (502, code)
    stream = proxy.post(stream=True, **body).text
    assert code in stream
    assert "No." not in stream
    assert '"finish_reason":"' not in stream
    assert '"arguments":"}"' not in stream


def test_an_invalid_strict_call_is_an_error_under_auto_too_and_with_no_interventions(proxy, backend):
    backend.say(call(5))
    assert proxy.error(tools=STRICT) == (502, "invalid_tool_arguments")
    assert proxy.error(tools=STRICT, interventions=[]) == (502, "invalid_tool_arguments")
    assert 'repairs_total{kind="invalid_arguments",model="fake"}' in proxy.http.get("/metrics").text


def test_a_forced_call_or_answer_truncated_by_max_tokens_finishes_with_length(proxy, backend):
    backend.say(call(), '{"city": "Oslo"}')
    assert proxy.choice(tools=STRICT, tool_choice="required", max_tokens=9)["finish_reason"] == "length"
    assert proxy.choice(response_format=FORMAT, max_tokens=2)["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("engine", "field"), [("vllm", "structured_outputs"), ("llamacpp", "grammar"), ("sglang", "ebnf")]
)
def test_a_backend_that_takes_grammars_gets_one(engine, field, template_file):
    with FakeBackend(engine) as backend, serving(backend, chat_template=template_file) as proxy:
        backend.say(["<tool_call>", call().removeprefix("<tool_call>")])
        assert proxy.choice(tools=TOOLS, tool_choice=NAMED)["finish_reason"] == "tool_calls"
        proxy.choice(tools=STRICT)
        proxy.choice(tools=TOOLS)
    forced, strict, plain = backend.requests
    assert "root ::=" in str(forced[field])
    assert "root ::=" in str(strict[field])
    assert field not in plain
    assert ("grammar_lazy" in forced, "grammar_lazy" in strict) == (False, engine == "llamacpp")


@pytest.mark.parametrize("engine", ["tgi", "ollama"])
def test_a_backend_that_takes_schemas_gets_the_calls_opening_and_a_schema(engine, template_file):
    def schema(request):
        return request.get("format") or request["parameters"]["grammar"]["value"]

    with FakeBackend(engine) as backend, serving(backend, chat_template=template_file) as proxy:
        backend.say('{"city": "Oslo"}', '{"name": "clock", "arguments": {}}', '{"city": "Oslo"}')
        named = proxy.choice(tools=BOTH, tool_choice=NAMED, reasoning_effort="high")
        assert named["message"]["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
        assert backend.prompt.endswith('<think>\n</think><tool_call>\n{"name": "weather", "arguments": ')
        assert "city" in str(schema(backend.requests[-1]))

        clock = {"properties": {"zone": {"$ref": "#/$defs/z"}}, "$defs": {"z": {"type": "string"}}}
        strict = [*STRICT, {"type": "function", "function": {"name": "clock", "parameters": clock, "strict": True}}]
        (made,) = proxy.choice(tools=strict, tool_choice="required")["message"]["tool_calls"]
        assert made["function"]["name"] == "clock"
        expected = "#/anyOf/1/properties/arguments/$defs/z" if engine == "ollama" else '"zone": ?"('
        assert expected in str(schema(backend.requests[-1]))

        assert proxy.choice(response_format=FORMAT, reasoning_effort="high")["message"]["content"] == '{"city": "Oslo"}'


def test_a_backend_that_takes_nothing_gets_the_calls_opening(template_file):
    with (
        FakeBackend("openai") as backend,
        serving(backend, chat_template=template_file, tool_call_parser="qwen3_xml") as proxy,
    ):
        backend.say("<parameter=city>\nOslo\n</parameter>\n</function>")
        assert (
            proxy.choice(tools=TOOLS, tool_choice="required")["message"]["tool_calls"][0]["function"]["arguments"]
            == '{"city": "Oslo"}'
        )
        assert backend.prompt.endswith("<tool_call>\n<function=weather>\n")


def test_a_named_choice_gives_one_call(proxy, backend):
    backend.say(call("A") + call("B"))
    assert len(proxy.choice(tools=TOOLS, tool_choice=NAMED)["message"]["tool_calls"]) == 1


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        (
            "/v1/messages",
            {"messages": HELLO, "tools": [{"name": "weather"}], "tool_choice": {"type": "any"}},
            "tool_choice_not_honored",
        ),
        ("/v1/responses", {"input": "Hi", "text": {"format": {"type": "json_object"}}}, "invalid_structured_output"),
    ],
)
def test_the_other_apis_give_the_same_guarantees(proxy, backend, path, body, code):
    backend.say("No.")
    assert proxy.http.post(path, json=body).json()["error"]["code"] == code


DOUBLING = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {"type": "string"}}


@pytest.mark.parametrize(
    ("awkward", "error"),
    [
        pytest.param(
            {"not": {"$ref": "#/$defs/d0"}, "$defs": DOUBLING},
            (502, "invalid_structured_output"),
            marks=pytest.mark.slow,
        ),
        ({"properties": {"city": {"$ref": "https://example.invalid/city"}}}, (400, "invalid_schema")),
    ],
    ids=["costly", "remote"],
)
def test_an_answer_that_cannot_be_checked_is_refused(proxy, backend, awkward, error):
    backend.say('{"city": "Oslo"}')
    assert proxy.error(response_format=FORMAT | {"json_schema": {"schema": {"type": "object"} | awkward}}) == error


def test_a_strict_call_that_cannot_be_checked_is_refused_and_a_non_strict_call_is_delivered(proxy, backend):
    backend.say(call())
    function = {"name": "weather", "parameters": {"properties": {"city": {"$ref": "https://example.invalid/city"}}}}
    assert proxy.error(tools=[{"function": function | {"strict": True}}]) == (400, "invalid_schema")
    assert '"arguments":"}"' not in proxy.post(tools=[{"function": function | {"strict": True}}], stream=True).text
    assert proxy.choice(tools=[{"function": function}], tool_call_delivery="verified")["finish_reason"] == "tool_calls"
