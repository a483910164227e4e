"""A capture agrees with the answer and the interventions that the client received."""

import json
import re
from pathlib import Path

import msgspec
import pytest

from tests.support.backend import Script, tokens
from tests.support.captures import load, write, write_fixed
from tests.support.proxy import HELLO, TOOLS, WEATHER, call, eventually, serving
from toolcall_proxy import __version__
from toolcall_proxy.captures import capture_file
from toolcall_proxy.captures.capture_file import RecordedFault, Sent, SentCall
from toolcall_proxy.cli.main import main

AGENT, PLAIN = "/agent/v1/chat/completions", "/v1/chat/completions"
OSLO = SentCall("weather", '{"city": "Oslo"}')


@pytest.fixture(scope="module")
def capturing(_backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("captures")
    with serving(_backend, capture_dir=str(folder)) as proxy:
        yield proxy, folder


@pytest.fixture
def ask(capturing):
    """Return the response, and then the capture of each choice."""
    proxy, folder = capturing

    def ask(path=AGENT, **body):
        response = proxy.http.post(path, json={"messages": HELLO, "tools": TOOLS} | body)
        pattern = f"{response.headers['x-request-id']}-*.json"
        eventually(lambda: len([*folder.glob(pattern)]) == body.get("n", 1))
        return response, *(capture_file.read(file.read_text(), file) for file in folder.glob(pattern))

    return ask


def test_rewinds_name_their_fault_tool_and_argument_and_add_up_to_the_interventions(backend, ask):
    backend.say(call(name="Weather") + call().partition("lo")[0], ' "Os', ' "Oslo"}}\n</tool_call>')
    response, capture = ask()
    assert [(one.cause, one.fault, one.tool, one.argument, one.outcome) for one in capture.rewinds] == [
        ("malformed_call", 0, "weather", ["city"], "failed"),
        ("malformed_call", 0, "weather", ["city"], "helped"),
    ]
    first, second = capture.rewinds
    assert response.json()["toolcall_proxy"]["interventions"] == [
        {"cause": "malformed_call", "outcome": "helped", "tokens": first.tokens + second.tokens},
        {"cause": "unknown_tool", "outcome": "helped", "tokens": 0},
    ]
    assert capture.tokens == response.json()["usage"]["completion_tokens"]
    assert (capture.attempts()[0].raw, capture.delivery) == (call(name="Weather") + call(), "verified")
    assert capture.sent == Sent(calls=[OSLO, OSLO], finish="tool_calls")


def test_a_respelled_name_is_respelled_in_the_replay_too(backend, ask, tmp_path, capsys):
    backend.say(call(name="functions.Weather"))
    (file := tmp_path / "a.json").write_bytes(msgspec.json.encode(ask()[1]))
    assert main(["parse", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tool_calls"] == [{"name": OSLO.name, "arguments": OSLO.arguments}]


def test_faults_that_needed_no_intervention_or_got_none_are_kept_with_their_tools(backend, ask):
    backend.say(call().replace('"}}', '",}}') + call(7))
    _, capture = ask(interventions=[])
    repair, violation = capture.faults
    assert (capture.rewinds, repair) == ([], RecordedFault("trailing_comma", "weather", span=(0, len(call()) + 1)))
    assert capture.raw[slice(*violation.span)].strip() == "7"
    assert (violation.kind, violation.tool, "string" in violation.message) == ("invalid_arguments", "weather", True)


def test_a_client_that_got_an_error_got_nothing_else(backend, ask):
    backend.say("Look. " + call().partition("lo")[0], "?")
    response, capture = ask()
    error = response.json()["error"]
    assert capture.sent == Sent(error=capture_file.Failure(error["code"], capture.sent.error.message))
    assert error["message"].startswith(capture.sent.error.message)
    assert "incomplete" in capture.sent.error.message


def test_a_stream_that_failed_keeps_what_had_gone_out(backend, ask):
    backend.scripts = [Script(tokens("Look." + call().partition("lo")[0]), finish="length")]
    _, capture = ask(PLAIN, stream=True)
    assert (capture.sent.content, capture.sent.error.code, capture.sent.finish) == ("Look.", "tool_call_cut", None)
    assert capture.sent.calls == [SentCall("weather", '{"city": "Os', complete=False)]


def test_each_choice_has_what_the_request_let_through(backend, ask):
    backend.say("One STOP more", "Two STOP more")
    _, *choices = ask(n=2, stop="STOP")
    assert sorted(one.sent.content.strip() for one in choices) == ["One", "Two"]


def test_a_format_that_is_not_built_in_travels_in_the_capture(backend, tmp_path, capsys):
    backend.say('<actions><do tool="weather"><with name="city">Oslo</with></do></actions>')
    own = {"format_file": [str(Path("config/my-format.toml").resolve())], "tool_call_parser": "my_model"}
    with serving(backend, capture_dir=str(tmp_path), **own) as proxy:
        proxy.choice(tools=TOOLS)
        (file,) = eventually(lambda: [*tmp_path.glob("*.json")])
    capsys.readouterr()
    assert main(["parse", str(file), "--json"]) == 0
    (replayed,) = json.loads(capsys.readouterr().out)["tool_calls"]
    assert json.loads(replayed["arguments"]) == {"city": "Oslo"}


@pytest.mark.parametrize(
    ("cause", "tool", "scripts", "body"),
    [
        ("malformed_call", "weather", [call().partition("lo")[0], call().partition('"city":')[2]], {}),
        ("call_flood", "weather", [call() * 1000], {}),
        ("unfinished_thought", "", ["<think>Hm.", call()], {}),
        ("empty_answer", "", [" ", call()], {}),
        ("thinking_budget", "", [["<think>", *["Hm."] * 9], call()], {"thinking_token_budget": 3}),
        ("resume", "", [Script([call()[:30]], finish=None), call()[30:]], {}),
        ("no_call", "", ["No.", call()], {"tool_choice": "required"}),
    ],
)
def test_each_kind_of_intervention_replays_to_what_was_sent(backend, ask, tmp_path, capsys, cause, tool, scripts, body):
    scripts = [tokens(one) if isinstance(one, str) else one for one in scripts]
    backend.scripts = [Script(one) if isinstance(one, list) else one for one in scripts]
    response, capture = ask(**body)
    (file := tmp_path / "a.json").write_bytes(msgspec.json.encode(capture))
    (fault,) = load(file).faults
    assert (fault.cause, fault.tool, capture.sent.calls) == (cause, tool, [OSLO])
    intervention = {"cause": cause, "outcome": fault.outcome, "tokens": fault.tokens - fault.runaway_tokens}
    assert response.json()["toolcall_proxy"]["interventions"] == [intervention]
    assert main(["parse", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tool_calls"] == [{"name": OSLO.name, "arguments": OSLO.arguments}]


def test_a_discarded_retry_changes_nothing_in_the_replay(backend, tmp_path, capsys):
    backend.say("I will look. " + call("\bOslo"), "Elsewhere")
    with serving(backend, capture_dir=str(tmp_path)) as proxy:
        message = proxy.choice(tools=TOOLS, tool_call_delivery="verified")["message"]
        (capture,) = eventually(lambda: [*tmp_path.glob("*.json")])
    assert main(["parse", str(capture), "--json"]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert [rewind["outcome"] for rewind in replayed["rewinds"]] == ["failed"]
    assert replayed["content"] == message["content"] == "I will look."


def test_a_capture_that_cannot_be_saved_is_named_in_the_log(backend, tmp_path, caplog):
    backend.say(call())
    (folder := tmp_path / "captures").mkdir()
    with serving(backend, capture_dir=str(folder)) as proxy:
        folder.rmdir()
        assert proxy.choice(tools=TOOLS)["finish_reason"] == "tool_calls"
        eventually(lambda: "cannot save the capture" in caplog.text)
    assert str(folder) in caplog.text


REQUESTS = {
    "/v1/chat/completions": {"messages": HELLO, "tools": TOOLS},
    "/agent/v1/responses": {"input": HELLO, "tools": [{"type": "function", **TOOLS[0]["function"]}]},
    "/v1/messages": {"messages": HELLO, "max_tokens": 99, "tools": [{"name": "weather", "input_schema": WEATHER}]},
}


@pytest.mark.parametrize("route", REQUESTS)
def test_a_capture_is_found_by_any_id_and_can_be_rendered_and_sent_again(backend, capturing, capsys, route):
    (proxy, folder), body = capturing, {"model": "fake", "temperature": 0.25} | REQUESTS[route]
    backend.say(call())
    response = proxy.http.post(route, json=body)
    request_id, call_id = response.headers["x-request-id"], re.search(r'"((call|toolu)_\w{24})"', response.text)[1]
    (file,) = eventually(lambda: [*folder.glob(f"{request_id}-*.json")])
    capture, first = json.loads(file.read_text()), backend.requests[-1]
    assert (capture["proxy_version"], capture["sampling"]["temperature"]) == (__version__, 0.25)
    assert (capture["route"], capture["request"]) == (route, body)
    assert proxy.http.post(capture["route"], json=capture["request"]).status_code == 200
    assert backend.requests[-1] == first

    quoting = proxy.post(messages=[{"role": "user", "content": call_id}]).headers["x-request-id"]
    eventually(lambda: [*folder.glob(f"{quoting}-*.json")])
    for id in (response.json()["id"], call_id, request_id):
        capsys.readouterr()
        assert main(["parse", str(folder), "--id", id, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["file"] == str(file)
    assert main(["render", str(folder), "--id", call_id, "--backend-url", backend.url]) == 0
    assert capsys.readouterr().out == capture["prompt"]


def test_an_id_that_names_no_capture_or_several_is_an_error(backend, ask, capturing, capsys):
    response, *_ = ask(n=2)
    for flags, message in [
        ([], "--id"),
        (["--id", "x"], "no capture"),
        (["--id", response.json()["id"]], "2 captures"),
    ]:
        assert main(["parse", str(capturing[1]), *flags]) == 2
        assert message in capsys.readouterr().err


def test_a_capture_holds_no_key(backend, tmp_path):
    login = {"type": "object", "properties": {"api_key": {"type": "string"}}}
    mcp = {
        "type": "mcp",
        "server_label": "a",
        "server_url": "SECRET",
        "authorization": "SECRET",
        "headers": {"a": "SECRET"},
    }
    body = {"input": "Hello", "tools": [{"type": "function", "name": "login", "parameters": login}, mcp]}
    keys = {"api_key": ["SECRET-ours"], "backend_api_key": "SECRET-theirs", "backend_extra_body": '{"user": "SECRET"}'}
    with serving(backend, capture_dir=str(tmp_path), **keys) as proxy:
        proxy.http.headers["Authorization"] = "Bearer SECRET-ours"
        assert proxy.http.post("/v1/responses?key=SECRET", json=body).status_code == 200
        assert proxy.post(cache_salt="SECRET", api_key="SECRET", metadata={"access_token": "SECRET"}).status_code == 200
        eventually(lambda: len([*tmp_path.glob("*.json")]) == 2)
    texts = [file.read_text() for file in tmp_path.glob("*.json")]
    assert "SECRET" not in "".join(texts)
    kept = [tool for text in texts for tool in json.loads(text)["request"].get("tools", ())]
    assert kept == [body["tools"][0], {"type": "mcp", "server_label": "a"}]


def test_a_capture_sheds_its_request_to_stay_within_the_limit(backend, tmp_path, capsys, caplog):
    with serving(backend, capture_dir=str(tmp_path), max_capture_bytes=10_000) as proxy:
        proxy.choice(messages=[{"role": "user", "content": "a" * 6000}])
        (file,) = eventually(lambda: [*tmp_path.glob("*.json")])
        proxy.choice(messages=[{"role": "user", "content": "a" * 12_000}])
        eventually(lambda: "larger than max_capture_bytes" in caplog.text)
    assert [*tmp_path.iterdir()] == [file]
    assert file.stat().st_size <= 10_000
    assert main(["parse", str(file)]) == 0
    assert "Fine." in capsys.readouterr().out
    assert main(["render", str(file), "--backend-url", backend.url]) == 2
    assert "holds no request" in capsys.readouterr().err


def test_a_capture_of_version_2_is_parsed_and_shows_what_its_client_got(tmp_path, capsys):
    assert main(["parse", str(write_fixed(tmp_path, "a")), "--json", "--finish", "stop"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["tool_calls"], "sent" in shown) == ([{"name": OSLO.name, "arguments": OSLO.arguments}], False)
    failed = write(tmp_path, "b", finish="stop", sent={"error": {"code": "backend_timeout", "message": "Too slow"}})
    assert main(["parse", str(failed)]) == 0
    assert capsys.readouterr().out.endswith("got at the time:\nerror       backend_timeout Too slow\n")


@pytest.mark.parametrize("delivery", ["incremental", "atomic", "verified"])
def test_the_report_checks_each_call_against_the_tools_whatever_the_delivery(backend, ask, tmp_path, delivery):
    backend.say(call() + call(name="search") + call(7) + call(8))
    _, capture = ask(PLAIN, stream=True, tool_call_delivery=delivery)
    (file := tmp_path / "a.json").write_bytes(msgspec.json.encode(capture))
    found = {
        (one.cause, one.tool, one.count, one.before.text[slice(*one.before.span)].strip()) for one in load(file).faults
    }
    (search,) = (marked for cause, *_, marked in found if cause == "unknown_tool")
    assert found == {("unknown_tool", "search", 1, search), ("invalid_arguments", "weather", 2, "7")}
    assert "search" in search
    assert "weather" not in search


@pytest.mark.parametrize(
    ("text", "stream"), [("Again. " * 10_000, True), (call("ab" * 40_000), False)], ids=["text", "value"]
)
def test_a_runaway_costs_the_tokens_of_its_repeats(backend, ask, tmp_path, text, stream):
    backend.say([text[at : at + 100] for at in range(0, len(text), 100)])
    _, capture = ask(stream=stream)
    (file := tmp_path / "a.json").write_bytes(msgspec.json.encode(capture))
    assert 630 <= load(file).faults[0].tokens <= capture.tokens


def test_a_capture_says_where_and_why_the_prefix_broke(backend, ask):
    messages = [{"role": "system", "content": "Rules. " * 400}, *HELLO, {"role": "assistant", "content": "Hi"}]
    session = {"prompt_cache_key": "breaks"}
    _, first = ask(messages=[*messages, {"role": "user", "content": "One " * 50}], **session)
    response, second = ask(messages=[*messages, {"role": "user", "content": "Two " * 50}], **session)
    assert (first.reading.prefix_break, second.reading.prefix_break) == (None, "history_edited")
    assert 0 <= second.prompt.index("Two") - second.reading.prefix_break_at < 1000
    assert second.reading.tokens == response.json()["usage"]["prompt_tokens"]
