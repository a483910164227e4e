"""Makes a tool loop's next prompt from its last one, by rendering only what is new.

A short window of the history is rendered twice: without the new turns, and with them. If the first rendering ends as
the last prompt did, and the new turns changed nothing before that end, then the second rendering's end replaces it.
Otherwise the whole history is rendered. So it is after every user message, since templates then write earlier turns
differently.
"""

import datetime
import itertools
import sys
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from toolcall_proxy.core import caches
from toolcall_proxy.core.chat import Call, Chat, Message, ToolChoice
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.prompting.rendering import PROBE_TOOL, cached_probe, sample, variables_of
from toolcall_proxy.prompting.replay import render_with_replay
from toolcall_proxy.templates import probes
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.escaping import new_mark
from toolcall_proxy.templates.template import MAX_CHARACTERS

MIN_MESSAGES = 12  # a shorter history costs less than two windows
_CACHE_BYTES = 64 << 20
_MESSAGE_BYTES = 200  # without its texts
_WINDOW_START = new_mark()


class _LastPrompt(NamedTuple):
    inputs: bytes  # all that the prompt depends on besides the messages
    messages: list[Message]
    message_bytes: int
    text: str

    def size(self) -> int:
        return len(self.inputs) + self.message_bytes + sys.getsizeof(self.text)


_cache = caches.text_cache(_CACHE_BYTES, _LastPrompt.size)


def render_incrementally(capabilities: TemplateCapabilities, chat: Chat) -> str:
    messages = chat.messages
    open_ended = chat.add_generation_prompt and not chat.continue_final_message
    if len(messages) < MIN_MESSAGES or messages[-1].role != "tool" or not open_ended or capabilities.template.remote:
        return render_with_replay(capabilities, chat)
    key = capabilities, hash(tuple((one.content, one.call_id) for one in messages[:MIN_MESSAGES]))
    others = (
        chat.tools,
        chat.choice.mode == "none",
        chat.documents,
        chat.answer_schema,
        variables_of(capabilities, chat),
    )
    inputs = msgspec.json.encode([*others, datetime.date.today()])
    with caches.lock:
        last = _cache.get(key)
    text, known, known_bytes = None, 0, 0
    if last and last.inputs == inputs and last.messages == messages[: len(last.messages)]:
        known, known_bytes = len(last.messages), last.message_bytes
        text = _extended(capabilities, chat, known, last.text) if is_local(capabilities, chat) else None
    if text is None or len(text) > MAX_CHARACTERS:
        text = render_with_replay(capabilities, chat)
    entry = _LastPrompt(inputs, messages, known_bytes + sum(map(_bytes_of, messages[known:])), text)
    if entry.size() < _CACHE_BYTES / 4:
        with caches.lock:
            _cache[key] = entry
    return text


@cached_probe
def is_local(capabilities: TemplateCapabilities, chat: Chat) -> bool:
    """Whether the template renders the turns before the window the same, whatever turns follow."""
    messages = [Message("user", probes.QUESTION)]
    for number in range(MIN_MESSAGES + 1):
        call = Call(f"probe{number:04}", probes.TOOL, f'{{"first": "{number}"}}')
        messages += (
            Message("assistant", probes.ANSWER, probes.THOUGHT, [call]),
            Message("tool", probes.RESULT, call_id=call.id),
        )
    shorter, longer = (sample(capabilities, chat, some, [PROBE_TOOL]) for some in (messages[:-2], messages))
    try:
        return _extended(
            capabilities, longer, len(shorter.messages), render_with_replay(capabilities, shorter)
        ) == render_with_replay(capabilities, longer)
    except RequestError:
        return False


def _bytes_of(message: Message) -> int:
    """Counted in bytes, since one emoji makes Python store a whole string at four bytes a character."""
    texts = [message.content, message.reasoning, message.call_id, message.name]
    texts += (text for call in message.calls for text in (call.id, call.name, call.arguments))
    if message.written:
        texts.append(message.written.raw)
    return _MESSAGE_BYTES + sum(map(sys.getsizeof, texts)) + sum(tool.size_in_memory for tool in message.loads)


def _is_tool_loop(messages: list[Message]) -> bool:
    """Whether these are only calls and their results. A result that answers no call is rendered as a user message."""
    unanswered = 0
    for message in messages:
        unanswered = unanswered - 1 if message.role == "tool" else len(message.calls) or -1
        if unanswered < 0:
            return False
    return True


def _extended(capabilities: TemplateCapabilities, chat: Chat, known: int, text: str) -> str | None:
    """`text` is the prompt of the first `known` messages. Returns None if the whole history must be rendered."""
    old, new = chat.messages[:known], chat.messages[known:]
    if not new:
        return text
    backwards = range(known - 1, -1, -1)
    question = next((at for at in backwards if old[at].role == "user"), None)
    turns = [*itertools.islice((at for at in backwards if old[at].role == "assistant"), 2)]
    if question is None or len(turns) < 2 or new[0].role != "assistant" or old[turns[0] - 1].role != "tool":
        return None
    if not _is_tool_loop(old[turns[1] :] + new):
        return None
    earlier = old[turns[1] : turns[0]]
    earlier[1:] = (replace(result, content=_WINDOW_START) for result in earlier[1:])
    window = [*itertools.takewhile(lambda one: one.role == "system", old), old[question], *earlier, *old[turns[0] :]]
    called = {call.name for one in window + new for call in one.calls}
    tools = [tool for at, tool in enumerate(chat.tools) if tool.name in called or not at]
    choice = ToolChoice("auto" if chat.offered_tools else "none")
    try:
        (head, found, before), (new_head, _, after) = (
            render_with_replay(capabilities, replace(chat, messages=messages, tools=tools, choice=choice)).rpartition(
                _WINDOW_START
            )
            for messages in (window, window + new)
        )
    except RequestError:
        return None
    if not (found and head == new_head and text.endswith(before)):
        return None
    # The last prompt nearly always stays whole, and appending to it saves a copy.
    return text + after[len(before) :] if after.startswith(before) else text.removesuffix(before) + after
