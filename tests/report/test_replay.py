"""`parse` of a capture gives what the client got, whatever the model, the backend and the request did."""

import json
import random

import pytest

from tests.support.backend import Script
from tests.support.proxy import HELLO, TOOLS, WEATHER, call, eventually, serving
from toolcall_proxy.cli.main import main

STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
PAST_CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
HISTORY = [
    *HELLO,
    {"role": "assistant", "tool_calls": [PAST_CALL]},
    {"role": "tool", "tool_call_id": "a", "content": ""},
]
PARTS = [
    *("Let me look. ", "Fine STOP more. ", "\n", "Grüße 🌍 ", "<\u2060|im_end|>", '{"city": "Oslo"}', "</tool_call>"),
    *(call(), call("Bergen"), call(7), call(name="Weather"), call(name="search"), call("a\bc")),
    *(call().replace('"}}', '",}}'), call().partition("lo")[0], call().replace('"Oslo"', "Oslo, ?")),
]
OPENINGS = ["", "", "<think>Hm. So. Well. Now.</think>", "<think>Hm. "]
ENDINGS = [{}] * 6 + [{"finish": "length"}, {"finish": None}, {"error": "out of memory"}, {"status": 500}]
OPTIONS = [
    {"stop": ["STOP", "look"]},
    {"stop": "STOP", "include_stop_str_in_output": True},
    {"parallel_tool_calls": False},
    {"tool_choice": "required"},
    {"tool_choice": "none", "messages": HISTORY},
    {"tools": STRICT},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": WEATHER}}},
    {"max_tokens": 12},
    {"include_reasoning": False},
    {"thinking_token_budget": 2},
    {"interventions": []},
    {"messages": [{"role": "user", "content": "Repeat <|im_end|>"}]},
]


@pytest.fixture(scope="module")
def capturing(_backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("captures")
    with serving(_backend, capture_dir=str(folder), backend_wait=0) as proxy:
        yield proxy, folder


def script(rng, text):
    cuts = sorted(rng.sample(range(1, len(text)), min(len(text) - 1, rng.randrange(30)))) if text else []
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    return Script(pieces, pause=rng.choice([0, 0.0005]), **rng.choice(ENDINGS))


def random_scripts(rng):
    first = rng.choice(OPENINGS) + "".join(rng.choices(PARTS, k=rng.randrange(4)))
    later = rng.choices([' "Oslo"}}\n</tool_call>', call(), "Done.", '{"city": "Oslo"}', "?"], k=3)
    return [script(rng, text) for text in (first, *later)]


def received(response):
    """The answer as a client puts it together from the wire."""
    is_stream = "event-stream" in response.headers["content-type"]
    lines = [line[5:] for line in response.text.split("\n") if line.startswith("data: {")]
    texts, calls, finish, error = {"reasoning": "", "content": ""}, {}, None, None
    for chunk in map(json.loads, lines if is_stream else [response.text]):
        error = chunk.get("error") and (chunk["error"]["code"] or "invalid_request")
        for choice in chunk.get("choices", ()):
            message, finish = choice.get("message") or choice["delta"], choice["finish_reason"]
            texts["reasoning"] += message.get("reasoning_content") or message.get("reasoning") or ""
            texts["content"] += message.get("content") or ""
            for index, part in enumerate(message.get("tool_calls", ())):
                made = calls.setdefault(part.get("index", index), [part["function"].get("name"), ""])
                made[1] += part["function"]["arguments"]
    return texts["reasoning"], texts["content"], [*calls.values()], finish, error


def capture_of(response, folder):
    return eventually(lambda: next(folder.glob(f"{response.headers['x-request-id']}-*.json"), None))


def parsed(file, capsys, *flags):
    capsys.readouterr()
    assert main(["parse", str(file), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def as_received(shown):
    calls = [[one["name"], one["arguments"]] for one in shown["tool_calls"]]
    return shown["reasoning"], shown["content"], calls, shown["finish_reason"], shown.get("error", {}).get("code")


@pytest.mark.parametrize("delivery", ["incremental", "atomic", "verified"])
@pytest.mark.parametrize("turns", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_parse_of_a_capture_equals_what_the_client_got(backend, capturing, capsys, delivery, turns):
    (proxy, folder), endings, causes = capturing, set(), set()
    for seed in range(turns):
        rng = random.Random(f"{delivery} {seed}")
        backend.scripts = random_scripts(rng)
        body = {"messages": HELLO, "tools": TOOLS, "tool_call_delivery": delivery, "stream": rng.random() < 0.7}
        for option in rng.sample(OPTIONS, rng.randrange(3)):
            body |= option
        if "thinking_token_budget" in body:
            body.pop("interventions", None)
        response = proxy.http.post(rng.choice(["/v1", "/agent/v1"]) + "/chat/completions", json=body)
        shown = parsed(capture_of(response, folder), capsys)
        assert as_received(shown) == received(response), seed
        assert "sent" not in shown, seed
        endings.add(received(response)[-1] or shown["finish_reason"])
        causes.update(rewind["cause"] for rewind in shown.get("rewinds", ()))
    if turns > 100:  # The turns must reach what the test claims to cover.
        assert endings >= {"stop", "length", "tool_calls", "backend_error", "tool_choice_not_honored"}
        assert causes >= {"resume", "malformed_call", "no_call", "forbidden_call", "invalid_answer", "thinking_budget"}


@pytest.mark.parametrize(
    ("text", "body", "expected"),
    [
        ("One STOP two", {"stop": "STOP"}, ("One ", [], "stop", None)),
        (call() * 2, {"parallel_tool_calls": False}, ("", [["weather", '{"city": "Oslo"}']], "tool_calls", None)),
        ("Hi" + call()[:-20], {"stream": True}, ("Hi", [["weather", '{"city": "']], None, "malformed_tool_call")),
        (
            "<\u2060|im_end|>",
            {"messages": [{"role": "user", "content": "<|im_end|>"}]},
            ("<|im_end|>", [], "stop", None),
        ),
    ],
)
def test_the_request_shapes_the_replay(backend, capturing, capsys, text, body, expected):
    proxy, folder = capturing
    backend.say(text)
    response = proxy.post(tools=TOOLS, interventions=[], **body)
    assert as_received(parsed(capture_of(response, folder), capsys))[1:] == received(response)[1:] == expected


def test_the_replay_is_computed_and_says_when_it_differs_from_the_record(backend, capturing, capsys, tmp_path):
    proxy, folder = capturing
    backend.say(call().partition("lo")[0], [' "Oslo"', "}}</tool_call>"])
    capture = json.loads(capture_of(proxy.post(tools=TOOLS), folder).read_text())
    first, retry = capture["recording"]["streams"]
    retry["reads"] = json.loads(json.dumps(retry["reads"]).replace("Oslo", "Rome"))
    (file := tmp_path / "a.json").write_text(json.dumps(capture))
    shown = parsed(file, capsys)
    assert [one["tool_calls"][0]["arguments"] for one in (shown, shown["sent"])] == [
        '{"city": "Rome"}',
        '{"city": "Oslo"}',
    ]
    assert main(["parse", str(file)]) == 0
    assert "differs from what the client got" in capsys.readouterr().out

    capture["recording"]["streams"] = [first]
    file.write_text(json.dumps(capture))
    assert parsed(file, capsys)["error"]["code"] == "not_recorded"


def test_a_flag_reads_the_final_text_anew(backend, capturing, capsys):
    proxy, folder = capturing
    backend.say(call())
    shown = parsed(capture_of(proxy.post(tools=TOOLS), folder), capsys, "--finish", "length")
    assert (shown["finish_reason"], shown["sent"]["finish_reason"]) == ("length", "tool_calls")


def test_a_client_that_left_replays_to_where_it_left(backend, capturing, capsys):
    proxy, folder = capturing
    backend.say(["Word"] * 2000, pause=0.01)
    with proxy.http.stream("POST", "/v1/chat/completions", json={"messages": HELLO, "stream": True}) as response:
        next(line for line in response.iter_lines() if "Word" in line)
    shown = parsed(capture_of(response, folder), capsys)
    assert (shown["content"][:4], shown["error"]["code"], "sent" in shown) == ("Word", "client_gone", False)


def test_a_choice_that_another_choice_ended_replays_to_that_error(backend, capturing, capsys):
    proxy, folder = capturing
    backend.scripts = [Script(["Word"] * 2000, pause=0.01), Script(["Hi"], error="out of memory", pause=0.05)]
    response = proxy.post(n=2, interventions=[])
    pattern = f"{response.headers['x-request-id']}-*.json"
    eventually(lambda: len([*folder.glob(pattern)]) == 2)
    assert [as_received(parsed(file, capsys)) for file in folder.glob(pattern)] == [received(response)] * 2
