"""Reads a request of any API, and picks the writer that its client needs."""

from collections.abc import Sequence
from typing import Any

from proxy.agents.chat import allow_interruptions
from proxy.agents.codex import CodexWriter, is_codex
from proxy.core.chat import Chat
from proxy.core.wire import Json
from proxy.dialects.base import Dialect, WriterFactory
from proxy.dialects.chat.reader import CHAT
from proxy.dialects.responses import reader as responses
from proxy.dialects.responses.writer import ResponsesWriter


def read_request(dialect: Dialect, body: Any, history: Sequence[Json] = ()) -> tuple[Chat, WriterFactory]:
    """`history` holds the stored items that a Responses request names with `previous_response_id`."""
    if dialect is responses.RESPONSES:
        chat, make_writer = responses.read(body, history, CodexWriter if is_codex(body) else ResponsesWriter)
    else:
        chat, make_writer = dialect.read(body)
    if dialect is CHAT and (asked := body.get("interruptions")) is not None:
        make_writer = allow_interruptions(chat, asked.get("context_window"))
    # The writer is made once the model is ready, when it is known whether an adapter answers.
    return chat, lambda model, settings: make_writer(chat.adapter or model, settings)
