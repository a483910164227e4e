"""Builds a tool loop's next prompt from its previous one, by rendering only the new turns.

A short window of the history is rendered twice: without the new turns, and with them. The end of the first rendering
must match the end of the previous prompt, and the new turns must change nothing before that part. If so, the end of the
second rendering replaces that part of the previous prompt.

Otherwise the entire history is rendered. That also happens after a user message, because templates then render earlier
turns differently. Some do so after a system message too, which a probe finds out. Cache warming does that rendering
ahead of time, with a mark for the user's words, so the user's request only has to fill the words in.
"""

import datetime
import itertools
import sys
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from toolcall_proxy.core import caches
from toolcall_proxy.core.chat import Chat, Message, ToolChoice
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.prompting.rendering import PROBE_TOOL, cached_probe, internal_chat, probe_loop, variables_of
from toolcall_proxy.prompting.replay import render_with_replay
from toolcall_proxy.templates import probes
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.escaping import new_mark
from toolcall_proxy.templates.template import MAX_CHARACTERS

MIN_MESSAGES = 12  # Rendering a shorter history costs less than rendering two windows.
_CACHE_BYTES = 64 << 20
_MESSAGE_BYTES = 200  # This is the size of a Message without its strings.
# This mark replaces what follows the window's first calls. The text after it is the end that is compared and replaced.
_WINDOW_START = new_mark()
# Cache warming renders the next prompt with this message in place of the one that the user has not written yet.
NEXT_QUESTION = Message("user", new_mark())


class _LastPrompt(NamedTuple):
    """A conversation's previous prompt, and the inputs from which it was rendered."""

    inputs: bytes  # Everything except the messages that the prompt depends on.
    messages: list[Message]
    message_bytes: int
    text: str

    def size(self) -> int:
        return len(self.inputs) + self.message_bytes + sys.getsizeof(self.text)


_cache = caches.text_cache(_CACHE_BYTES, _LastPrompt.size)


def render_incrementally(capabilities: TemplateCapabilities, chat: Chat) -> str:
    """Render the chat, reusing the conversation's previous prompt where that gives the same text."""
    messages = chat.messages
    open_ended = chat.add_generation_prompt and not chat.continue_final_message
    if len(messages) < MIN_MESSAGES or not open_ended or capabilities.template.remote:
        return render_with_replay(capabilities, chat)
    key = capabilities, hash(tuple((message.content, message.call_id) for message in messages[:MIN_MESSAGES]))
    other_inputs = (
        chat.tools,
        chat.choice.mode == "none",
        chat.documents,
        chat.answer_schema,
        variables_of(capabilities, chat),
    )
    inputs = msgspec.json.encode([*other_inputs, datetime.date.today()])
    with caches.lock:
        last = _cache.get(key)
    text, known, known_bytes = None, 0, 0
    if last and last.inputs == inputs:
        if last.messages == messages[: len(last.messages)]:
            known, known_bytes = len(last.messages), last.message_bytes
            with_system = any(message.role == "system" for message in messages[known:])
            if renders_incrementally(capabilities, chat, with_system):
                text = _extended(capabilities, chat, known, last.text)
        elif messages[-1].role == "user" and last.messages == [*messages[:-1], NEXT_QUESTION]:
            text = _with_question(capabilities, chat, last.text)
    if text is None or len(text) > MAX_CHARACTERS:
        text = render_with_replay(capabilities, chat)
    if messages[-1].role not in ("tool", "system") and messages[-1] != NEXT_QUESTION:
        return text  # No later prompt can be built from this one.
    entry = _LastPrompt(inputs, messages, known_bytes + sum(map(_size_in_memory, messages[known:])), text)
    if entry.size() < _CACHE_BYTES / 4:
        with caches.lock:
            _cache[key] = entry
    return text


@cached_probe
def renders_incrementally(capabilities: TemplateCapabilities, chat: Chat, with_system: bool = False) -> bool:
    """Probe whether extending a prompt gives the same text as rendering it in full.

    That is so if the template renders the turns before the window in the same way, whatever turns follow them.
    `with_system` probes a loop in which the new turn ends with a system message.
    """
    messages = probe_loop(MIN_MESSAGES + 1)
    histories = messages[:-2], messages + [Message("system", probes.SYSTEM)] * with_system
    shorter, longer = (internal_chat(capabilities, chat, history, [PROBE_TOOL]) for history in histories)
    try:
        previous = render_with_replay(capabilities, shorter)
        extended = _extended(capabilities, longer, len(shorter.messages), previous)
        return extended == render_with_replay(capabilities, longer)
    except RequestError:
        return False


def _size_in_memory(message: Message) -> int:
    """Measure in bytes, not characters: one emoji makes Python store an entire string at four bytes a character."""
    texts = [message.content, message.reasoning, message.call_id, message.name, *message.notes]
    texts += (text for call in message.calls for text in (call.id, call.name, call.arguments))
    if message.written:
        texts.append(message.written.raw)
    return _MESSAGE_BYTES + sum(map(sys.getsizeof, texts)) + sum(tool.size_in_memory for tool in message.loads)


def _is_tool_loop(messages: list[Message]) -> bool:
    """Whether the messages are only calls, their results, and system messages after the results.

    A result that answers no call does not qualify, because it is rendered as a user message.
    """
    unanswered = 0
    for message in messages:
        if message.role == "system" and not message.loads and not unanswered:
            continue
        unanswered = unanswered - 1 if message.role == "tool" else len(message.calls) or -1
        if unanswered < 0:
            return False
    return True


def _with_question(capabilities: TemplateCapabilities, chat: Chat, text: str) -> str | None:
    """Put the chat's last message where `text` has the mark. Return None if the entire history must be rendered.

    Some templates read the user's words, for a switch such as `/no_think`. So a short history is rendered with the mark
    and with the words, and the two renderings must agree before and after them.
    """
    history = [*probe_loop(1), Message("assistant", probes.ANSWER, probes.THOUGHT)]

    def render(question: Message) -> str:
        tools = [PROBE_TOOL] if chat.offered_tools else []
        return render_with_replay(capabilities, internal_chat(capabilities, chat, [*history, question], tools))

    try:
        head, _, tail = render(NEXT_QUESTION).partition(NEXT_QUESTION.content)
        with_words = render(chat.messages[-1])
    except RequestError:
        return None
    earlier, found, end = text.partition(NEXT_QUESTION.content)
    words_and_tail = with_words[len(head) :]
    if found and end == tail and with_words.startswith(head) and words_and_tail.endswith(tail):
        return earlier + words_and_tail
    return None


def _extended(capabilities: TemplateCapabilities, chat: Chat, known: int, text: str) -> str | None:
    """Extend `text`, the prompt of the first `known` messages. Return None if the entire history must be rendered."""
    old, new = chat.messages[:known], chat.messages[known:]
    if not new:
        return text
    backwards = range(known - 1, -1, -1)
    question = next((at for at in backwards if old[at].role == "user"), None)
    turns = [*itertools.islice((at for at in backwards if old[at].role == "assistant"), 2)]
    if question is None or len(turns) < 2 or new[0].role != "assistant" or old[turns[1] + 1].role != "tool":
        return None
    if not _is_tool_loop(old[turns[1] :] + new):
        return None
    earlier = old[turns[1] : turns[0]]
    earlier[1:] = (replace(result, content=_WINDOW_START) for result in earlier[1:])
    window = [
        *itertools.takewhile(lambda message: message.role == "system", old),
        old[question],
        *earlier,
        *old[turns[0] :],
    ]
    called = {call.name for message in window + new for call in message.calls}
    tools = [tool for at, tool in enumerate(chat.tools) if tool.name in called or not at]
    choice = ToolChoice("auto" if chat.offered_tools else "none")

    def render(messages: list[Message]) -> str:
        return render_with_replay(capabilities, replace(chat, messages=messages, tools=tools, choice=choice))

    try:
        head, found, before = render(window).rpartition(_WINDOW_START)
        new_head, _, after = render(window + new).rpartition(_WINDOW_START)
    except RequestError:
        return None
    if not (found and head == new_head and text.endswith(before)):
        return None
    # The previous prompt is nearly always a prefix of the new one, and appending to it saves a copy.
    return text + after[len(before) :] if after.startswith(before) else text.removesuffix(before) + after
