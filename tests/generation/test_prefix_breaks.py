"""Where a prompt is found to depart from the one before. test_warming.py has the causes, through the server."""

import pytest

from tests.support.prompting import calling, result, say
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.generation import prefix_breaks
from toolcall_proxy.generation.prefix_breaks import Conversation, PrefixBreak, PrefixTracker

PROMPT = "".join(f"{number:9} " for number in range(350))
ANSWER_OPENING = "x" * 48
MESSAGES = [say("system", "Be brief."), say("user", "Hi")]


def observe(tracker, prompt, messages=MESSAGES, session="session", **body):
    chat = CHAT.read({"messages": messages, **body})[0]
    return tracker.observe(Conversation.of(session, chat), chat, prompt)


@pytest.fixture
def tracker():
    observe(tracker := PrefixTracker(), PROMPT + ANSWER_OPENING)
    return tracker


@pytest.mark.parametrize(("at", "position"), [(0, 0), (999, 0), (1000, 1000), (2999, 2000), (3000, 3000), (3499, 3000)])
def test_a_change_is_placed_at_the_start_of_its_block(tracker, at, position):
    changed = f"{PROMPT[:at]}!{PROMPT[at + 1 :]}{ANSWER_OPENING} More."
    assert observe(tracker, changed) == PrefixBreak("reasoning_dropped", position)


def test_a_shorter_prompt_breaks_where_it_ends(tracker):
    assert observe(tracker, PROMPT[:2500]).position == 2000


def test_the_opening_of_the_answer_may_change(tracker):
    assert observe(tracker, PROMPT + "y" * 2000) is None


def test_sessions_are_kept_apart(tracker):
    assert observe(tracker, "Other. " * 20, session="other") is None
    assert observe(tracker, PROMPT + ANSWER_OPENING) is None


def test_a_prompt_is_compared_with_what_was_read_ahead(tracker):
    tracker.note_warmed(Conversation.of("session", CHAT.read({"messages": MESSAGES})[0]), PROMPT[::-1])
    assert observe(tracker, PROMPT[::-1] + "More.") is None


def test_changed_arguments_are_an_edit_of_the_history():
    tracker = PrefixTracker()
    for city in ("Oslo", "Rome"):
        messages = [*MESSAGES, calling(a=f'{{"city": "{city}"}}'), result("a", "Sunny.")]
        found = observe(tracker, city * 100, messages)
    assert found == PrefixBreak("history_edited", 0)


def test_a_prompt_that_would_crowd_out_the_others_is_not_remembered(monkeypatch):
    monkeypatch.setattr(prefix_breaks, "_CACHE_BYTES", 4000)
    for blocks, is_remembered in ((49, True), (51, False)):
        observe(tracker := PrefixTracker(), "a" * (1000 * blocks) + ANSWER_OPENING)
        assert bool(observe(tracker, "b" * 100)) == is_remembered


def test_the_oldest_conversations_are_forgotten_when_the_hashes_fill_their_room(monkeypatch):
    monkeypatch.setattr(prefix_breaks, "_CACHE_BYTES", 6000)
    tracker = PrefixTracker()
    for session in range(10):
        observe(tracker, PROMPT, session=session)
    assert [bool(observe(tracker, PROMPT[::-1], session=session)) for session in (9, 0)] == [True, False]
