"""Decides when to report a context overflow or a cut answer as "interrupted".

Codex and opencode end their task at either. But both ask again after an interrupted answer, and compact their history
first if its usage fills their context. The proxy keeps no count, so the history alone must stop an endless loop.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from toolcall_proxy.apis.base import Api, WriterFactory, new_id
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.apis.chat.writer import ChatWriter
from toolcall_proxy.apis.responses import reader as responses
from toolcall_proxy.apis.responses.writer import ResponsesWriter
from toolcall_proxy.core.chat import Chat, Message
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import OVERFLOW, RequestError
from toolcall_proxy.core.events import Event, Finish, Text, Usage
from toolcall_proxy.settings import ModelSettings

INTERRUPTED = "interrupted"
CUT_NOTE = (
    "Your last answer was cut by the length limit, and a call that it left open was not run. Go on in smaller steps."
)
MAX_CUTS = 2  # in a row

# An answer in this API is a single assistant message, so the note is appended to its content.
_NOTE = f"\n\n[{CUT_NOTE}]"

# More than any context. It goes in `total_tokens` alone, which Codex compacts by and does not count as spent.
_FULL_CONTEXT = 1 << 30


def read_request(api: Api, body: Any, history: Sequence[Json] = ()) -> tuple[Chat, WriterFactory]:
    """`history` holds the stored items that a Responses request names with `previous_response_id`."""
    if api is responses.RESPONSES:
        chat, make_writer = responses.read(body, history, CodexWriter if is_codex(body) else ResponsesWriter)
    else:
        chat, make_writer = api.read(body)
    if api is CHAT and (asked := body.get("interruptions")) is not None:
        chat, make_writer = allow_interruptions(chat, asked.get("context_window"))
    return chat, make_writer


def should_compact(chat: Chat, error: RequestError) -> bool:
    """Whether the error is an overflow that compacting can help. That needs an assistant message in the history."""
    compactable = any(message.role == "assistant" for message in chat.messages)
    return _is_agent_step(chat) and error.code == OVERFLOW and compactable


def should_continue(chat: Chat, finish: Finish) -> bool:
    """Whether to go on after a cut. The writer then adds CUT_NOTE, which comes back as a system message."""
    if not _is_agent_step(chat) or finish.reason != "length" or not finish.usage.completion:
        return False
    since_progress = itertools.takewhile(lambda one: one.role in ("assistant", "system"), reversed(chat.messages))
    return sum(message.content == CUT_NOTE for message in since_progress) < MAX_CUTS


def allow_interruptions(chat: Chat, context_window: int | None) -> tuple[Chat, WriterFactory]:
    """Turn the notes in the history back into system messages, and return the writer that adds them."""
    if chat.n > 1:
        raise RequestError("interruptions: n must be 1", param="interruptions")
    return replace(chat, messages=[*_split_off_notes(chat.messages)]), partial(InterruptingWriter, context_window)


class InterruptingWriter(ChatWriter):
    def __init__(self, context_window: int | None, chat: Chat, model: str, settings: ModelSettings) -> None:
        super().__init__(chat, model, settings)
        self._chat, self._window = chat, context_window

    @property
    def streams_overflow(self) -> bool:
        return bool(self._window and self._chat.agent_mode and self._chat.tools)

    def write(self, choice: int, events: list[Event]) -> bytes:
        if events and isinstance(finish := events[-1], Finish) and should_continue(self._chat, finish):
            return super().write(choice, [*events[:-1], Text(_NOTE)]) + self._finish(choice, finish, INTERRUPTED)
        return super().write(choice, events)

    def fail(self, error: RequestError) -> bytes:
        if self._window and should_compact(self._chat, error):
            self._wants_usage = True  # the usage is what makes the client compact, so it is sent even if unasked
            return self._finish(0, Finish("length", Usage(prompt=self._window)), INTERRUPTED) + self.end()
        return super().fail(error)


def is_codex(body: object) -> bool:
    metadata = body.get("client_metadata") if isinstance(body, dict) else None
    return isinstance(metadata, dict) and any(key.startswith("x-codex-") for key in metadata)


class CodexWriter(ResponsesWriter):
    @property
    def streams_overflow(self) -> bool:
        return self._chat.agent_mode

    def fail(self, error: RequestError) -> bytes:
        if should_compact(self._chat, error):
            self._end_prose("incomplete")
            self._end(INTERRUPTED, {"input_tokens": 0, "output_tokens": 0, "total_tokens": _FULL_CONTEXT})
            self.response["store"] = False
            return self.end()
        return super().fail(error)

    def _why_incomplete(self, finish: Finish) -> str | None:
        if not should_continue(self._chat, finish):
            return super()._why_incomplete(finish)
        content = [{"type": "input_text", "text": CUT_NOTE}]
        self._add({"type": "message", "id": new_id("msg_"), "role": "developer", "content": content})
        self._done(status="completed")
        return INTERRUPTED


def _is_agent_step(chat: Chat) -> bool:
    """False for a request for a summary, which has no tools. It needs the plain error, so that Codex trims it."""
    return chat.agent_mode and bool(chat.tools)


def _split_off_notes(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message.role == "assistant" and message.content.endswith(_NOTE.lstrip()):
            yield replace(message, content=message.content.removesuffix(_NOTE.lstrip()).removesuffix("\n\n"))
            yield Message("system", CUT_NOTE)
        else:
            yield message
