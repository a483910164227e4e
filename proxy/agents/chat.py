"""Interrupted answers for a chat completions client that asks for them with the field `interruptions`."""

from collections.abc import Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from proxy.agents.interruptions import CUT_NOTE, INTERRUPTED, should_compact, should_continue
from proxy.core.chat import Chat, Message
from proxy.core.errors import RequestError
from proxy.core.events import Event, Finish, Text, Usage
from proxy.dialects.base import WriterFactory
from proxy.dialects.chat.writer import ChatWriter
from proxy.settings import ModelSettings

# An answer in this API is a single assistant message, so the note is appended to its content.
_NOTE = f"\n\n[{CUT_NOTE}]"


def allow_interruptions(chat: Chat, context_window: int | None) -> WriterFactory:
    """Turn the notes in the history back into system messages, and return the writer that adds them."""
    if chat.n > 1:
        raise RequestError("interruptions: n must be 1", param="interruptions")
    chat.messages = [*_split_off_notes(chat.messages)]
    return partial(InterruptingWriter, chat, context_window)


def _split_off_notes(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message.role == "assistant" and message.content.endswith(_NOTE.lstrip()):
            yield replace(message, content=message.content.removesuffix(_NOTE.lstrip()).removesuffix("\n\n"))
            yield Message("system", CUT_NOTE)
        else:
            yield message


class InterruptingWriter(ChatWriter):
    def __init__(self, chat: Chat, context_window: int | None, model: str, settings: ModelSettings) -> None:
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
