"""No request hurts another: costly work ends at a limit, or when its client leaves."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import templates
from tests.support.backend import FakeBackend
from tests.support.proxy import HELLO, TOOLS, eventually, serving
from toolcall_proxy.core import cpu_budget
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.client_json import SMALL_BYTES
from toolcall_proxy.core.cpu_budget import RenderPool
from toolcall_proxy.core.events import Finish, Text
from toolcall_proxy.generation.feeding import Feeder
from toolcall_proxy.generation.output import StopStrings, TurnOutput
from toolcall_proxy.templates import probes, template

CHAT = "/v1/chat/completions"
ENDLESS = "{% if loops %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
BROKEN_CALLS = "<tool_call>\n{] and so on, and so on\n" * 3000
LOOPS = {"chat_template_kwargs": {"loops": True}}


@pytest.mark.slow
def test_a_template_that_loops_holds_up_no_one_and_stops_when_its_client_leaves(monkeypatch):
    rendering, render = set(), template.JinjaTemplate.render

    def watched(*arguments):
        rendering.add(threading.current_thread())
        try:
            return render(*arguments)
        finally:
            rendering.discard(threading.current_thread())

    monkeypatch.setattr(template.JinjaTemplate, "render", watched)
    monkeypatch.setattr(cpu_budget, "_THREAD_SECONDS", (0.05, 600))
    with (
        FakeBackend(template=ENDLESS + templates.PLAIN) as backend,
        serving(backend) as proxy,
        ThreadPoolExecutor(1) as pool,
    ):
        looping = pool.submit(proxy.http.post, CHAT, json={"messages": HELLO} | LOOPS, timeout=3)
        eventually(lambda: rendering)
        assert proxy.choice()
        assert proxy.choice(metadata="x" * 1_100_000)
        with pytest.raises(httpx.ReadTimeout):
            looping.result()
        eventually(lambda: not rendering)


def test_a_template_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(cpu_budget, "_THREAD_SECONDS", (0.05, 0.1))
    with FakeBackend(template=ENDLESS + templates.PLAIN) as backend, serving(backend) as proxy:
        assert proxy.error(**LOOPS) == (400, "template_error")


def test_a_template_that_loops_under_a_probed_variable_is_still_served(monkeypatch):
    monkeypatch.setattr(probes, "_PROBE_SECONDS", 0.2)
    with FakeBackend(template=ENDLESS + templates.DROPS_REASONING) as backend, serving(backend) as proxy:
        assert proxy.choice()["finish_reason"] == "stop"


def ask_for_a_loop(proxy):
    choice = proxy.choice(tools=TOOLS, tool_call_delivery="verified")
    return choice["finish_reason"], choice["message"]["content"][:12]


def test_a_looping_turn_is_parsed_again_off_the_event_loop(monkeypatch, proxy, backend):
    on_the_loop, loop_threads, version, feed = [], set(), TurnOutput.version, Feeder.feed

    def fed(*arguments):
        loop_threads.add(threading.current_thread())
        return feed(*arguments)

    def watched(*arguments, **options):
        text = version(*arguments, **options)
        if text.length > 1000:  # The first copy, which is all that stays, is read at once.
            on_the_loop.append(threading.current_thread() in loop_threads)
        return text

    monkeypatch.setattr(TurnOutput, "version", watched)
    monkeypatch.setattr(Feeder, "feed", fed)
    monkeypatch.setattr(cpu_budget, "_INLINE_SECONDS", -1)
    backend.say(BROKEN_CALLS)
    assert ask_for_a_loop(proxy) == ("length", "<tool_call>\n")
    assert on_the_loop
    assert not any(on_the_loop)


def test_a_turn_that_takes_too_long_to_parse_again_stays_as_it_was(monkeypatch, proxy, backend):
    monkeypatch.setattr(cpu_budget, "_THREAD_SECONDS", (0.001,))
    backend.say(BROKEN_CALLS)
    assert ask_for_a_loop(proxy) == ("length", "<tool_call>\n")


@pytest.mark.parametrize(
    ("body", "refusal"),
    [
        ({"metadata": "[" * 1_100_000}, (413, "request_too_large")),
        ({"metadata": "," * 1_100_000}, (413, "request_too_large")),
        ({"metadata": ['\\"'] * 150_001}, (413, "request_too_large")),
        ({"metadata": ["é" + "x" * 5_000_000] * 2}, (413, "request_too_large")),
        ({"messages": [{"role": "user", "content": "x" * 10_000_001}]}, (400, "context_length_exceeded")),
        ({"messages": [{"role": "user", "content": "< " * 1_000_000}]}, (400, "context_length_exceeded")),
    ],
    ids=["brackets", "commas", "values", "wide", "text", "marks"],
)
def test_what_no_context_holds_is_refused(proxy, body, refusal):
    assert proxy.error(**body) == refusal


def test_a_large_table_in_a_string_is_one_value(proxy, backend):
    assert proxy.choice(metadata='"a\\",[1],' * 150_000)


@given(
    st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=4),
    st.lists(st.text("abc", min_size=1, max_size=4)),
)
def test_the_earliest_stop_string_counts_however_the_text_is_cut(stops, pieces):
    text, stop, events = "".join(pieces), StopStrings(stops, keep=False), []
    for event in [*map(Text, pieces), Finish("stop")]:
        events += [] if events and isinstance(events[-1], Finish) else stop([event])
    at, found = min(((text.find(string), string) for string in stops if string in text), default=(None, None))
    assert (fold(events).content, fold(events).finish.stop_string) == (text[:at], found)


def test_a_stop_string_may_be_kept_and_in_the_last_event_costs_no_usage(proxy, backend):
    last = {"choices": [{"text": " END two", "finish_reason": "stop"}]}
    backend.say(["one"], garbage=b"data: %b\n\n" % json.dumps(last).encode(), finish=None)
    answer = proxy.post(stop="END", include_stop_str_in_output=True).json()
    assert answer["choices"][0]["message"]["content"] == "one END"
    assert answer["usage"]["prompt_tokens"] == len(backend.prompt)


@pytest.fixture
def threads(monkeypatch):
    """Gets an entry for each piece of work that is done in a thread."""
    entries, run = [], RenderPool.in_thread
    monkeypatch.setattr(RenderPool, "in_thread", lambda *given, **more: entries.append(1) or run(*given, **more))
    return entries


@pytest.mark.parametrize(
    ("content", "encoding", "in_thread"),
    [
        ("Hi", "identity", False),
        ("Hi", "gzip", True),
        ("x" * SMALL_BYTES, "identity", True),
        ("{" * 3998, "identity", False),
        ("{" * 3999, "identity", True),
    ],
    ids=["small", "gzip", "long", "4000 objects", "4001 objects"],
)
def test_only_a_body_that_may_be_costly_is_read_and_rendered_in_a_thread(
    proxy, backend, monkeypatch, threads, content, encoding, in_thread
):
    monkeypatch.setattr(backend, "context", 10**7)
    body = json.dumps({"messages": [{"role": "user", "content": content}]}).encode()
    sent = gzip.compress(body) if encoding == "gzip" else body
    proxy.http.post("/v1/chat/completions", content=sent, headers={"Content-Encoding": encoding})
    assert len(threads) >= 3 if in_thread else not threads  # The three steps are decoding, reading and rendering.


def test_a_small_request_that_continues_a_large_stored_response_is_read_in_a_thread(proxy, backend, threads):
    first = proxy.http.post("/v1/responses", json={"input": "{" * 5000}).json()
    threads.clear()
    assert proxy.http.post("/v1/responses", json={"input": "More", "previous_response_id": first["id"]}).is_success
    assert threads
