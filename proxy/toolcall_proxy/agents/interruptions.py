"""Reports a context overflow or a truncated answer as "interrupted", so that a coding agent continues its task.

Codex and opencode end their task on an overflow or a truncated answer. After an interrupted answer they send another
request instead, and first compact their history if the reported usage fills their context. The proxy keeps no count
between requests, so it must prevent an endless loop from the history alone.

Codex is recognised by its `client_metadata`. A chat completions client opts in with the field `interruptions`.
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
MAX_CUTS = 2  # At most this many truncated answers in a row are continued.

# A chat completion is a single assistant message, so the note is appended to its content.
_CHAT_NOTE = f"\n\n[{CUT_NOTE}]"

# This exceeds any context window. It is reported only in `total_tokens`, which makes Codex compact, and which Codex
# does not count as tokens spent.
_FULL_CONTEXT = 1 << 30


def read_request(api: Api, body: Any, history: Sequence[Json] = ()) -> tuple[Chat, WriterFactory]:
    """Read a request of any API, and pick the writer that its client needs.

    `history` holds the stored items that a Responses request refers to with `previous_response_id`.
    """
    if api is responses.RESPONSES:
        chat, make_writer = responses.read(body, history, CodexWriter if is_codex(body) else ResponsesWriter)
    else:
        chat, make_writer = api.read(body)
    if api is CHAT and (options := body.get("interruptions")) is not None:
        chat, make_writer = allow_interruptions(chat, options.get("context_window"))
    return chat, make_writer


def should_compact(chat: Chat, error: RequestError) -> bool:
    """Whether the error is a context overflow that compacting can fix, which needs an assistant message to compact."""
    compactable = any(message.role == "assistant" for message in chat.messages)
    return _is_agent_step(chat) and error.code == OVERFLOW and compactable


def should_continue(chat: Chat, finish: Finish) -> bool:
    """Whether the agent should continue after an answer that hit the length limit.

    If so, the writer adds CUT_NOTE, which the next request brings back as a system message.
    """
    if not _is_agent_step(chat) or finish.reason != "length" or not finish.usage.completion:
        return False
    since_progress = itertools.takewhile(
        lambda message: message.role in ("assistant", "system"), reversed(chat.messages)
    )
    return sum(message.content == CUT_NOTE for message in since_progress) < MAX_CUTS


def allow_interruptions(chat: Chat, context_window: int | None) -> tuple[Chat, WriterFactory]:
    """Turn the notes in the history back into system messages, and return the writer that adds them."""
    if chat.n > 1:
        raise RequestError("interruptions: n must be 1", param="interruptions")
    return replace(chat, messages=[*_split_off_notes(chat.messages)]), partial(InterruptingWriter, context_window)


class InterruptingWriter(ChatWriter):
    """Writes chat completions for a client that has set the field `interruptions`."""

    def __init__(self, context_window: int | None, chat: Chat, model: str, settings: ModelSettings) -> None:
        super().__init__(chat, model, settings)
        self._chat, self._window = chat, context_window

    @property
    def streams_overflow(self) -> bool:
        return bool(self._window and self._chat.agent_mode and self._chat.tools)

    def write(self, choice: int, events: list[Event]) -> bytes:
        if events and isinstance(finish := events[-1], Finish) and should_continue(self._chat, finish):
            return super().write(choice, [*events[:-1], Text(_CHAT_NOTE)]) + self._finish(choice, finish, INTERRUPTED)
        return super().write(choice, events)

    def fail(self, error: RequestError) -> bytes:
        if self._window and should_compact(self._chat, error):
            self._wants_usage = True  # The usage makes the client compact, so it is sent even if not requested.
            return self._finish(0, Finish("length", Usage(prompt=self._window)), INTERRUPTED) + self.end()
        return super().fail(error)


def is_codex(body: object) -> bool:
    metadata = body.get("client_metadata") if isinstance(body, dict) else None
    return isinstance(metadata, dict) and any(key.startswith("x-codex-") for key in metadata)


class CodexWriter(ResponsesWriter):
    """Writes responses for Codex, with "interrupted" as the reason why a response is incomplete."""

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
    """Whether this is a normal step of an agent, and not a request for a summary, which has no tools.

    A request for a summary needs the plain overflow error, because that makes Codex trim the request.
    """
    return chat.agent_mode and bool(chat.tools)


def _split_off_notes(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message.role == "assistant" and message.content.endswith(_CHAT_NOTE.lstrip()):
            yield replace(message, content=message.content.removesuffix(_CHAT_NOTE.lstrip()).removesuffix("\n\n"))
            yield Message("system", CUT_NOTE)
        else:
            yield message
