import pytest

from tests.support.prompting import say
from tests.support.proxy import HELLO, TOOLS, call
from toolcall_proxy.agents.interruptions import CUT_NOTE

PATH = "/agent/v1/responses"
CODEX = {"client_metadata": {"x-codex-window-id": "w:0"}, "tools": [{"name": "weather"}]}
WORK = [
    *HELLO,
    {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "Cold"},
]
TOO_MUCH = say("user", "x" * 100_000)


def ending(proxy, history, path=PATH, **changes):
    return proxy.events(path, input=history, **CODEX | changes)[-1]["response"]


def test_an_overflow_interrupts_codex_with_a_full_context(proxy, backend):
    response = ending(proxy, [*WORK, TOO_MUCH])
    assert response["incomplete_details"] == {"reason": "interrupted"}
    assert response["usage"]["total_tokens"] > 10**7


@pytest.mark.parametrize(("history", "changes"), [(HELLO, {}), (WORK, {"tools": []})])
def test_an_overflow_that_compacting_cannot_fix_is_an_error_event(proxy, backend, history, changes):
    assert ending(proxy, [*history, TOO_MUCH], **changes)["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(("path", "changes"), [("/v1/responses", {}), (PATH, {"client_metadata": None})])
def test_other_clients_get_the_usual_overflow_error_and_length_limit(proxy, backend, path, changes):
    response = proxy.http.post(path, json=CODEX | changes | {"input": [*WORK, TOO_MUCH], "stream": True})
    assert response.status_code == 400
    backend.say(call())
    assert ending(proxy, WORK, path, max_output_tokens=9, **changes)["incomplete_details"] == {
        "reason": "max_output_tokens"
    }


def test_codex_continues_twice_after_truncation_and_the_model_is_told(proxy, backend):
    backend.say(f"<think>Hm.</think>{call()}")
    history, reasons = [*WORK], []
    for _ in range(3):
        response = ending(proxy, history, max_output_tokens=9)
        history += response["output"]
        reasons.append(response["incomplete_details"]["reason"])
    assert reasons == ["interrupted", "interrupted", "max_output_tokens"]
    assert backend.prompt.count(CUT_NOTE) == 2
    assert ending(proxy, history + WORK[1:], max_output_tokens=9)["incomplete_details"] == {"reason": "interrupted"}


def chunks(proxy, history, path="/agent/v1/chat/completions", **body):
    asked = {"interruptions": {"context_window": 100_000}, "stream_options": {"include_usage": True}}
    return proxy.events(path, messages=history, tools=TOOLS, **asked | body)


def test_a_chat_client_that_opts_in_is_interrupted_by_an_overflow(proxy, backend):
    *_, last, usage = chunks(proxy, [*HELLO, say("assistant", "Hi."), TOO_MUCH])
    assert (last["choices"][0]["finish_reason"], usage["usage"]["prompt_tokens"]) == ("interrupted", 100_000)
    assert chunks(proxy, [TOO_MUCH])[-1]["error"]["code"] == "context_length_exceeded"


def test_an_interrupted_overflow_has_its_usage_even_if_none_was_asked_for(proxy, backend):
    last = chunks(proxy, [*HELLO, say("assistant", "Hi."), TOO_MUCH], stream_options=None)[-1]
    assert last["usage"]["prompt_tokens"] == 100_000


def test_a_chat_client_that_opts_in_continues_twice_after_truncation(proxy, backend):
    backend.say(f"Now.{call()}")
    history, reasons = [*HELLO], []
    for _ in range(3):
        choices = [choice for chunk in chunks(proxy, history, max_tokens=9) for choice in chunk["choices"]]
        history.append(say("assistant", "".join(choice["delta"].get("content", "") for choice in choices)))
        reasons.append(choices[-1]["finish_reason"])
    assert reasons == ["interrupted", "interrupted", "length"]
    assert backend.prompt.count(f"Now.<|im_end|>\n<|im_start|>system\n{CUT_NOTE}") == 2
    for options in ({"interruptions": None}, {"path": "/v1/chat/completions"}):
        assert chunks(proxy, HELLO, max_tokens=9, **options)[-2]["choices"][0]["finish_reason"] == "length"
