"""A capture agrees with the answer and the interventions that the client received."""

import json
from pathlib import Path

import msgspec
import pytest

from tests.support.backend import Script, tokens
from tests.support.proxy import HELLO, TOOLS, call, eventually, serving
from toolcall_proxy.captures import capture_file, cases
from toolcall_proxy.captures.capture_file import RecordedFault, Sent, SentCall
from toolcall_proxy.cli.main import main
from toolcall_proxy.formats.catalogue import Catalogue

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
    (fault,) = cases.load(file, Catalogue()).faults
    assert (fault.cause, fault.tool, capture.sent.calls) == (cause, tool, [OSLO])
    intervention = {"cause": cause, "outcome": fault.outcome, "tokens": fault.tokens}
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
