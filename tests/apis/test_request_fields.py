"""Each vendor's spelling of an option either reaches the Chat, or is rejected with an error that names it."""

import pytest

from tests.apis.reading import APIS, prompt, read
from tests.support.prompting import say
from tests.support.proxy import HELLO
from toolcall_proxy.core.errors import RequestError


@pytest.mark.parametrize(
    ("body", "effort", "budget"),
    [
        ({}, None, None),
        ({"enable_thinking": False, "reasoning_effort": "high"}, "none", None),
        ({"enable_thinking": True, "thinking_budget": 0}, "medium", 0),
        ({"reasoning": {"effort": "low", "max_tokens": 9}}, "low", 9),
        ({"reasoning": {"enabled": False}}, "none", None),
        ({"thinking": {"type": "disabled"}}, "none", None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "medium", 9),
        ({"thinking": {"type": "auto"}}, None, None),
        ({"think": False}, "none", None),
        ({"think": "high"}, "high", None),
    ],
)
def test_the_thinking_switches_of_chat(body, effort, budget):
    chat = read("chat", HELLO, **body)
    assert (chat.effort, chat.thinking_budget) == (effort, budget)


def test_further_options_of_chat():
    chat = read("chat", HELLO, reasoning={"exclude": True}, include_stop_str_in_output=True)
    assert chat.include_stop
    assert not chat.include_reasoning


@pytest.mark.parametrize(
    "message",
    [
        say("assistant", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]),
        say("assistant", [{"type": "thinking", "thinking": [{"text": "H"}, {"text": "m."}]}, {"text": "Yes."}]),
        say("assistant", "Yes.", reasoning_details=[{"summary": "Short"}, {"text": "Hm."}, {"data": "sealed"}]),
        say("assistant", [{"type": "reasoning", "reasoning": "Hm."}, {"text": "Yes."}]),
        say("assistant", [{"type": "reasoning", "summary": [{"text": "Hm."}]}, {"text": "Yes."}]),
        say("assistant", [{"type": "redacted_thinking"}, {"text": "Yes."}], reasoning_details=[{"text": "Hm."}]),
        say("assistant", "Yes.", reasoning="Hm.", reasoning_details=[{"text": "Hm."}]),
    ],
)
def test_past_reasoning_reaches_the_prompt_once(message):
    assert "<think>\nHm.\n</think>\nYes.<" in prompt("chat", [*HELLO, message, *HELLO])


def test_an_assistants_texts_do_not_run_together():
    texts = [say("assistant", text) for text in ("One.", "", "Two.", "\nThree.")]
    assert read("responses", HELLO + texts).messages[-1].content == "One.\n\nTwo.\nThree."
    blocks = [
        {"text": "One."},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {
            "type": "web_search_tool_result",
            "tool_use_id": "s",
            "content": [{"type": "web_search_result", "title": "T"}],
        },
        {"type": "web_fetch_tool_result", "tool_use_id": "s", "content": {"type": "web_fetch_tool_result_error"}},
        {"text": "Tw"},
        {"text": "o."},
    ]
    assert read("messages", [*HELLO, say("assistant", blocks)]).messages[-1].content == "One.\n\nTwo."


def test_settings_in_the_history_override_the_requests():
    updates = [
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        {"type": "configuration_update", "text": {"format": {"type": "json_object"}}},
    ]
    chat = read("responses", HELLO + updates, reasoning={"effort": "low"})
    assert (chat.effort, chat.answer_schema, len(chat.messages)) == ("high", {"type": "object"}, 1)
    chat = read(
        "messages", [*HELLO, say("system", [], output_config={"effort": "high"})], output_config={"effort": "low"}
    )
    assert (chat.effort, len(chat.messages)) == ("high", 1)


def test_a_system_message_can_be_for_one_turn_only():
    history = [*HELLO, say("system", "Just now.", clear_at="next_user_message")]
    assert "Just now." in prompt("messages", history)
    assert "Just now." not in prompt("messages", [*history, say("assistant", "Hi."), *HELLO])


@pytest.mark.parametrize(("keep", "kept"), [("all", "ABC"), ({"type": "all"}, "ABC"), ({"type": "thinking_turns", "value": 2}, "BC"), (None, "C")])  # fmt: skip
def test_old_thinking_is_cleared_on_request(keep, kept):
    history = [one for text in "ABC" for one in (*HELLO, say("assistant", [{"type": "thinking", "thinking": text}]))]
    management = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    for ending in ([], HELLO):
        chat = read("messages", history + ending, context_management=management)
        assert sum(message.forgotten for message in chat.messages) == 3 - len(kept)
        assert "".join(message.reasoning for message in chat.messages) == kept


def test_reasoning_can_be_kept_to_the_current_turn():
    history = [one for text in "AB" for one in (*HELLO, {"type": "reasoning", "content": [{"text": text}]})]
    for ending, kept in (([], "B"), (HELLO, "")):
        chat = read("responses", history + ending, reasoning={"context": "current_turn"})
        assert "".join(message.reasoning for message in chat.messages) == kept


def test_a_request_may_only_fill_the_cache():
    assert read("messages", HELLO, max_tokens=0).sampling == {"max_tokens": 0}
    assert read("responses", HELLO, prompt_cache_options={"prewarm": True}).sampling == {"max_tokens": 0}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"thread": {"type": "create"}}, "thread"),
        ({"compaction": {}}, "compaction"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0]"),
        ({"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        ({"tools": [{"type": "computer_20251124", "name": "computer"}]}, "tools[0]"),
    ],
)
def test_what_messages_cannot_honour_is_refused_by_name(body, param):
    with pytest.raises(RequestError) as refusal:
        read("messages", HELLO, **body)
    assert (refusal.value.param, refusal.value.code) == (param, "unsupported_parameter")


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (502, "backend_stream_broken", "Cause (502 server error; try again)"),
        (429, "backend_busy", "Cause (429 rate limit; try again)"),
        (502, "backend_unauthorized", "Cause"),
        (
            400,
            "context_length_exceeded",
            "prompt is too long: it exceeds the context window (context_length_exceeded). Cause",
        ),
    ],
)
def test_an_error_message_says_whether_a_retry_can_help(api, status, code, words):
    error = api.error(RequestError("Cause", status=status, code=code))["error"]
    assert (error["message"], error["code"]) == (words, code)


def test_an_outage_is_not_called_an_overload():
    assert APIS["messages"].error(RequestError("Down", status=503))["error"]["type"] == "api_error"
