"""Cache warming and the explanation of lost prefixes, through real sockets."""

import logging
import re
import threading
import time
from contextlib import ExitStack

import pytest

from tests.support import templates
from tests.support.backend import SPECIAL, FakeBackend, Script
from tests.support.pictures import RED, image
from tests.support.proxy import HELLO, TOOLS, call, eventually, serving
from tests.support.swapping import Ollama, Router, Swap

FINAL = "<think>\nEnough.\n</think>\nBoth are sunny."
THANKS = {"role": "user", "content": "Thanks."}


def tool_loop(question="Compare them."):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    for city in ("Oslo", "Bern"):
        function = {"name": "weather", "arguments": f'{{"city": "{city}"}}'}
        turn = {"role": "assistant", "reasoning_content": f"Now {city}."}
        messages.append(turn | {"tool_calls": [{"id": city, "type": "function", "function": function}]})
        messages.append({"role": "tool", "tool_call_id": city, "content": f"Sunny in {city}. " * 100})
    return messages


class Setup:
    def __init__(self, backend, proxy):
        self.backend, self.proxy = backend, proxy

    def answer(self, messages, *, warming=None, **body):
        """Get a final answer. `warming` is the script for the next request that reaches the backend."""
        self.backend.say([FINAL])
        self.backend.scripts += [warming or Script(["x"]), Script([FINAL])]
        return self.proxy.choice(messages=messages, tools=TOOLS, **body)["message"]

    def warmed(self):
        def limits(body):
            return body.get("max_tokens"), body.get("n_predict"), body.get("options", {}).get("num_predict")

        return [body for body in self.backend.requests if 1 in limits(body)]

    def count(self, metric, label):
        found = re.search(rf'{metric}_total{{.*"{label}".*}} (\d+)', self.proxy.http.get("/metrics").text)
        return int(found[1]) if found else 0

    def await_outcome(self, outcome):
        eventually(lambda: self.count("warming_requests", outcome))

    def assert_not_warmed(self):
        time.sleep(0.25)
        assert self.warmed() == []
        assert not self.count("warming_requests", "failed")


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(engine="vllm", flags=None, **options):
            backend = stack.enter_context(FakeBackend(engine, **{"template": templates.DROPS_REASONING} | options))
            return Setup(backend, stack.enter_context(serving(backend, **{"cache_warming": "auto"} | (flags or {}))))

        yield start


def test_the_next_prompt_is_read_ahead_as_the_client_would_send_it(start):
    setup, options = start(adapters=["tuned"]), {"model": "tuned", "cache_salt": "tenant", "min_tokens": 2}
    message = setup.answer(tool_loop(), **options)
    setup.await_outcome("completed")
    (warming,) = setup.warmed()
    setup.answer([*tool_loop(), message, THANKS], **options)
    assert setup.backend.prompt == warming["prompt"] + "Thanks.<|im_end|>\n<|im_start|>assistant\n"
    assert (warming["model"], warming["cache_salt"], warming.get("min_tokens")) == ("tuned", "tenant", None)
    assert len({headers["X-Session-Id"] for headers in setup.backend.headers}) == 1
    assert setup.count("warming_tokens", "prompt") == len(warming["prompt"])
    assert "prefix_breaks_total{" not in setup.proxy.http.get("/metrics").text


@pytest.mark.parametrize("returns_reasoning", [True, False])
def test_a_long_answer_is_read_ahead_only_if_the_client_will_drop_its_reasoning(start, returns_reasoning):
    setup = start(template=templates.TOOLS)
    earlier = {"role": "assistant", "content": "Hi."} | ({"reasoning_content": "Hm."} if returns_reasoning else {})
    setup.backend.say([FINAL + " Really." * 400])
    setup.proxy.choice(messages=[*HELLO, earlier, THANKS])
    if returns_reasoning:
        setup.assert_not_warmed()
    else:
        assert "Enough." not in eventually(setup.warmed)[0]["prompt"]


def test_a_stored_response_is_continued_from_what_was_read_ahead(start):
    setup = start()
    tools = [{"type": "function"} | TOOLS[0]["function"]]
    setup.backend.say([f"<think>\nLook.\n</think>\n{call()}"], [FINAL])
    client = setup.proxy.openai.responses
    first = client.create(model="fake", input="Go.", tools=tools)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Sunny. " * 400}
    second = client.create(model="fake", input=[result], tools=tools, previous_response_id=first.id)
    (warming,) = eventually(setup.warmed)
    client.create(model="fake", input="Thanks.", tools=tools, previous_response_id=second.id)
    assert setup.backend.prompt.startswith(warming["prompt"] + "Thanks.")


def test_a_streamed_message_is_continued_from_what_was_read_ahead(start):
    setup = start()
    tools = [{"name": "weather", "input_schema": TOOLS[0]["function"]["parameters"]}]
    setup.backend.say([f"<think>\nLook.\n</think>\n{call()}"], [FINAL])
    messages = [*HELLO]

    def ask():
        with setup.proxy.anthropic.messages.stream(
            model="fake", max_tokens=99, tools=tools, messages=messages
        ) as stream:
            messages.append({"role": "assistant", "content": stream.get_final_message().content})

    ask()
    result = {"type": "tool_result", "tool_use_id": messages[-1]["content"][-1].id, "content": "Sunny. " * 400}
    messages.append({"role": "user", "content": [result]})
    ask()
    (warming,) = eventually(setup.warmed)
    messages.append(THANKS)
    ask()
    assert setup.backend.prompt.startswith(warming["prompt"] + "Thanks.")


def test_images_are_read_ahead_in_their_places(start):
    setup = start("llamacpp", supports_images=True)
    setup.answer(tool_loop([image()]))
    setup.await_outcome("completed")
    assert setup.warmed()[0]["prompt"]["multimodal_data"] == [RED]


@pytest.mark.parametrize(
    ("engine", "setting", "messages", "body"),
    [
        ("vllm", "auto", HELLO, {}),
        ("vllm", "auto", tool_loop(), {"n": 2}),
        ("vllm", "off", tool_loop(), {}),
        ("openai", "auto", tool_loop(), {}),
    ],
)
def test_nothing_is_read_ahead_where_it_gains_little_or_may_cost_money(
    start, tmp_path, engine, setting, messages, body
):
    (template := tmp_path / "template.jinja").write_text(templates.DROPS_REASONING)
    setup = start(engine, {"cache_warming": setting, "chat_template": str(template)})
    setup.answer(messages, **body)
    setup.assert_not_warmed()


def test_nothing_is_read_ahead_after_a_call(start):
    setup = start()
    setup.backend.say(call())
    setup.proxy.choice(messages=tool_loop(), tools=TOOLS)
    setup.assert_not_warmed()


@pytest.mark.parametrize("setting", ["auto", "on"])
def test_auto_waits_until_the_backend_is_idle(start, setting):
    setup = start(flags={"cache_warming": setting})
    slow = setup.backend.say(["a"] * 10_000, pause=0.01)
    (other := threading.Thread(target=setup.proxy.post)).start()
    eventually(lambda: slow.sent)
    setup.answer(tool_loop())
    if setting == "auto":
        setup.assert_not_warmed()
    else:
        setup.await_outcome("completed")
    slow.pause = 0
    other.join()
    assert len(eventually(setup.warmed)) == 1


def test_warming_gives_way_to_another_request_and_then_continues(start):
    setup, reading = start(), Script(["x"], pause=30)
    setup.answer(tool_loop(), warming=reading)
    eventually(setup.warmed)
    assert setup.proxy.choice()["message"]["content"] == "Both are sunny."
    assert reading.abandoned.wait(5)
    setup.await_outcome("completed")
    first, second = setup.warmed()
    assert first == second
    assert setup.count("warming_requests", "cancelled") == 1


@pytest.mark.parametrize("kind", [Router, Swap, pytest.param(Ollama, marks=pytest.mark.slow)])
def test_a_request_for_another_model_cancels_warming_and_is_not_displaced_by_it(kind, tmp_path):
    template, reading = templates.DROPS_REASONING, Script(["x"], pause=30)
    engine = Ollama(tmp_path, a=template, b=template) if kind is Ollama else kind("a", "b", template=template)
    with engine as backend, serving(backend, cache_warming="auto") as proxy:
        (setup := Setup(backend, proxy)).answer(tool_loop(), warming=reading, model="a")
        eventually(setup.warmed)
        proxy.choice(model="b")
        assert reading.abandoned.wait(5)
        time.sleep(0.25)
        assert [body["model"][0] for body in backend.requests] == ["a", "a", "b"]


def test_on_waits_for_an_open_request_where_models_displace_each_other():
    with Router("a", "b", template=templates.DROPS_REASONING) as backend, serving(backend, cache_warming="on") as proxy:
        slow, setup = backend.say(["a"] * 10_000, pause=0.01), Setup(backend, proxy)
        (other := threading.Thread(target=proxy.post, kwargs={"model": "b"})).start()
        eventually(lambda: slow.sent)
        setup.answer(tool_loop(), model="a")
        setup.assert_not_warmed()
        slow.pause = 0
        other.join()


def test_warming_ends_at_shutdown():
    reading = Script(["x"], pause=30)
    with FakeBackend(template=templates.DROPS_REASONING) as backend:
        with serving(backend, cache_warming="auto") as proxy:
            (setup := Setup(backend, proxy)).answer(tool_loop(), warming=reading)
            eventually(setup.warmed)
        assert reading.abandoned.wait(5)


def test_a_failure_is_only_counted(start):
    setup = start()
    message = setup.answer(tool_loop(), warming=Script([], status=500))
    setup.await_outcome("failed")
    assert setup.answer([*tool_loop(), message, THANKS])["content"] == "Both are sunny."
    assert eventually(lambda: setup.count("prefix_breaks", "reasoning_dropped")) == 1
    assert "backend_errors_total{" not in setup.proxy.http.get("/metrics").text


def test_a_bug_in_warming_is_logged_and_the_next_conversation_is_still_warmed(start, monkeypatch, caplog):
    setup = start()
    with monkeypatch.context() as patch:
        patch.setattr("toolcall_proxy.generation.warming.fold", None)
        setup.answer(tool_loop())
        setup.await_outcome("failed")
    assert caplog.messages == ["cache warming failed on a bug in the proxy"]
    setup.answer(tool_loop("Again."))
    setup.await_outcome("completed")


def test_warming_asks_for_no_logprobs_and_stops_an_engine_that_ignores_its_limit(start):
    setup, endless = start(), Script(["x"] * 1000, pause=0.01)
    setup.backend._accept = lambda body, used: (None, SPECIAL)
    setup.answer(tool_loop(), warming=endless, logprobs=True)
    assert endless.abandoned.wait(10)
    assert endless.sent < 100
    assert "logprobs" not in setup.warmed()[0]


def test_only_the_four_latest_conversations_wait_for_a_busy_backend(start):
    setup = start()
    busy = setup.backend.say(["word"] * 1000, pause=0.05)
    with setup.proxy.http.stream("POST", "/v1/chat/completions", json={"messages": HELLO, "stream": True}):
        setup.backend.say([FINAL])
        for number in range(6):
            setup.proxy.choice(messages=tool_loop(f"Question {number}."), tools=TOOLS)
    assert busy.abandoned.wait(10)
    eventually(lambda: setup.count("warming_requests", "completed") == 4)
    assert [re.search(r"Question (\d)", body["prompt"])[1] for body in setup.warmed()] == [*"2345"]


def test_a_follow_up_during_warming_takes_the_slot_that_is_being_warmed(start):
    setup = start("llamacpp", server={"total_slots": 4})
    message = setup.answer(tool_loop(), warming=Script(["x"], pause=30))
    eventually(setup.warmed)
    setup.answer([*tool_loop(), message, THANKS])
    assert [body.get("id_slot") for body in setup.backend.requests] == [None, 3, 3]


def test_no_slot_is_named_once_another_request_may_have_taken_it(start):
    setup = start("llamacpp", server={"total_slots": 4})
    message = setup.answer(tool_loop(), warming=Script(["x"], pause=30))
    eventually(setup.warmed)
    setup.proxy.choice()
    time.sleep(0.25)
    setup.answer([*tool_loop(), message, THANKS])
    assert [body.get("id_slot") for body in setup.backend.requests] == [None, 3, None, None]


def test_llama_cpp_is_told_where_user_messages_begin(start):
    wrapping = templates.TOOLS.replace("{{ m.role }}", "{{ 'user\\n<result>' if m.role == 'tool' else m.role }}")
    setup = start("llamacpp", template=wrapping)
    setup.proxy.choice()
    assert setup.backend.requests[0]["message_delimiters"] == [
        {"role": "tool", "delimiter": "<|im_start|>user\n<result>"},
        {"role": "user", "delimiter": "<|im_start|>user"},
    ]


def two_log_lines(caplog):
    def lines():
        return [record.fields for record in caplog.records if hasattr(record, "fields")]

    eventually(lambda: len(lines()) == 2, seconds=5)
    return lines()


def edited(index, content):
    messages = tool_loop()
    messages[index]["content"] = content
    return messages


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"messages": tool_loop() + tool_loop()[-2:]}, None),
        ({"messages": [{"role": "system", "content": "You are a subagent."}, THANKS]}, None),
        ({"tools": [{"type": "function", "function": {"name": "clock"}}, *TOOLS]}, "tools_changed"),
        ({"messages": edited(0, "Be terse.")}, "system_changed"),
        ({"messages": edited(1, "A summary.")}, "history_edited"),
        ({"messages": edited(3, "Rainy in Oslo. " * 100)}, "history_edited"),
        ({"messages": tool_loop()[:4]}, "history_edited"),
        ({"response_format": {"type": "json_object"}}, "options_changed"),
        ({"messages": [*tool_loop(), {"role": "assistant", "content": "So."}, THANKS]}, "reasoning_dropped"),
    ],
)
def test_the_log_names_the_cause_of_a_lost_prefix(tracking, caplog, request, change, cause):
    caplog.set_level(logging.INFO)
    tracking.backend.say(call())
    headers, body = {"X-Session-Id": request.node.name}, {"messages": tool_loop(), "tools": TOOLS}
    for sent in (body, body | change):
        tracking.proxy.http.post("/v1/chat/completions", json=sent, headers=headers).raise_for_status()
    assert [fields.get("prefix_break") for fields in two_log_lines(caplog)] == [None, cause]


def test_the_log_says_from_where_the_prefix_was_lost(tracking, caplog):
    caplog.set_level(logging.INFO)
    prompts = []
    for messages in (tool_loop(), edited(5, "Rainy.")):
        tracking.proxy.choice(messages=messages, tools=TOOLS)
        prompts.append(tracking.backend.prompt)
    position = two_log_lines(caplog)[1]["prefix_break_at"]
    assert prompts[0][:position] == prompts[1][:position]
    assert prompts[0][: position + 1000] != prompts[1][: position + 1000]
    assert position > 0


@pytest.fixture(scope="module")
def tracking():
    with FakeBackend(template=templates.DROPS_REASONING) as backend, serving(backend) as proxy:
        yield Setup(backend, proxy)
