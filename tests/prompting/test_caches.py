"""Text that a worker caches is erased when it expires, with no further request."""

import gc
import sys
import time

import pytest

from tests.support.prompting import calling, result, say
from tests.support.proxy import HELLO, TOOLS, call, eventually, serving
from toolcall_proxy.core import caches
from toolcall_proxy.prompting import incremental, replay


@pytest.fixture
def watch(monkeypatch):
    """Record what a function returns, and provide a check of whether anything else still refers to that value."""

    def watch(module, name):
        returned, original = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: returned.append(original(*args)) or returned[-1])

        def is_held():
            gc.collect()
            return sys.getrefcount(returned[-1]) > 2  # The list and the argument are two references.

        return is_held

    return watch


def tool_loop(question):
    turns = [(calling(**{id: "{}"}), result(id, "ok")) for id in "abcdef"]
    return [say("user", question), *(message for turn in turns for message in turn)]


def test_an_idle_worker_erases_a_tool_loops_prompt_when_it_expires(backend, watch, monkeypatch):
    is_held = watch(incremental, "render_with_replay")
    with serving(backend, store="off") as proxy:
        proxy.choice(messages=tool_loop("A secret."), tools=TOOLS)
        caches.erase_expired(max_age=86_400)
        assert is_held()
        monkeypatch.setattr(caches, "monotonic", lambda: time.monotonic() + caches.LIFETIME_SECONDS)
        eventually(lambda: not is_held())


def test_a_parsed_turn_does_not_outlive_the_stores_lifetime(backend, watch, monkeypatch):
    is_held = watch(replay, "fold")
    with serving(backend, store_lifetime=600) as proxy:
        backend.say(call("A secret place"), "Fine.")
        message = proxy.choice(tools=TOOLS)["message"]
        proxy.choice(messages=[*HELLO, message, result(message["tool_calls"][0]["id"], "ok")], tools=TOOLS)
        assert is_held()
        monkeypatch.setattr(caches, "monotonic", lambda: time.monotonic() + 600)
        eventually(lambda: not is_held())
