"""From a request's bytes to a Chat, within the limits, and with what it names of stored responses."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from proxy.core.chat import Chat
from proxy.core.errors import RequestError
from proxy.core.wire import SMALL_BYTES, Json, read_body, too_large, unzipped
from proxy.dialects.base import Dialect, Writer, WriterFactory
from proxy.dialects.chat.reader import CHAT
from proxy.dialects.chat.rereading import MIN_BYTES
from proxy.dialects.responses.reader import RESPONSES
from proxy.dialects.responses.writer import ResponsesWriter
from proxy.memory.sessions import session_id
from proxy.models.served import ServedModel
from proxy.server.service import Service

T = TypeVar("T")

# A body that is not small, or has more objects, is read and rendered in a thread, so that other streams keep flowing.
_INLINE_OBJECTS = 4000


class RequestReader:
    chat: Chat
    make_writer: WriterFactory
    session: str

    def __init__(self, service: Service, dialect: Dialect, request: Request) -> None:
        self._service, self._settings, self._dialect, self._request = service, service.settings, dialect, request
        self.owner = service.authorize(request.headers)
        self._encoding = request.headers.get("content-encoding", "").lower() or "identity"
        self._body = bytearray()
        self.large = self._encoding == "gzip"
        self._to_store: tuple[list[Any], list[str]] | None = None  # the request's own input, and its ancestors

    async def receive(self) -> None:
        settings = self._settings
        if self._encoding not in ("identity", "gzip"):
            problem = f"Content-Encoding: {self._encoding[:40]} is not supported; send gzip, or the body as it is"
            raise RequestError(problem, status=415, code="unsupported_content")
        if int(self._request.headers.get("content-length", 0)) > settings.max_body_bytes:
            raise too_large(settings.max_body_bytes)
        while True:
            try:
                async with asyncio.timeout(settings.client_timeout):
                    message = await self._request.receive()
            except TimeoutError:
                raise RequestError("The request body stopped coming", status=408, code="request_timeout") from None
            if message["type"] != "http.request":
                raise ClientDisconnect
            self._body += message.get("body", b"")
            if len(self._body) > settings.max_body_bytes:
                raise too_large(settings.max_body_bytes)
            if not message.get("more_body"):
                break
        self.large |= _is_large(self._body)

    async def read(self) -> None:
        if self._dialect is CHAT and not self.large and len(self._body) >= MIN_BYTES:
            self._take(*self._service.rereader.read(self.owner, self._body))
            self._body = bytearray()
            return
        body = await self._run(self._decoded)
        self._body = bytearray()  # freed before an image is copied out of its URL
        if self._dialect is RESPONSES and isinstance(body, dict):
            body = await self._with_history(body)
        await self._run(partial(self._read, body))

    def _read(self, body: Any) -> None:
        self._take(body, *self._dialect.read(body))

    def _take(self, body: Json, chat: Chat, make_writer: WriterFactory) -> None:
        self.chat, self.make_writer = chat, make_writer
        self.session = session_id(self.owner, self._request.headers, body.get("prompt_cache_key"), chat)

    def writer(self, model: ServedModel) -> Writer:
        writer = self.make_writer(model.name, model.settings)
        if isinstance(writer, ResponsesWriter):
            writer.response["store"] = self._to_store is not None
        return writer

    async def store(self, writer: Writer) -> None:
        """For a finished answer. If this fails, the response says that it is not stored."""
        if self._to_store and isinstance(writer, ResponsesWriter):
            writer.response["store"] = await self._service.responses(self.owner).save(writer.response, *self._to_store)

    async def _run(self, work: Callable[[], T]) -> T:
        return await self._service.models.lanes.in_thread(work) if self.large else work()

    def _decoded(self) -> Any:
        data = unzipped(self._body, self._settings.max_body_bytes) if self._encoding == "gzip" else self._body
        return read_body(data, self._settings.max_nesting)

    async def _with_history(self, body: Json) -> Json:
        """What is not of the right type is left for the dialect to refuse."""
        responses, previous = self._service.responses(self.owner), body.get("previous_response_id")
        given = body.get("input", [] if previous else None)
        if not isinstance(given, str | list):
            return body
        own = [{"role": "user", "content": given}] if isinstance(given, str) else await responses.resolved(given)
        earlier, ancestors = [], list[str]()
        if previous and isinstance(previous, str):
            history, ancestors = await responses.history(previous)
            self.large |= _is_large(history)
            earlier = await self._run(partial(read_body, history, self._settings.max_nesting))
        if body.get("store") is not False and self._service.memory.on:
            self._to_store = own, ancestors
        return body | {"input": earlier + own}


def _is_large(data: bytes | bytearray) -> bool:
    """Taking a rare byte out is seven times as fast as counting it."""
    return len(data) > SMALL_BYTES or len(data) - len(data.replace(b"{", b"")) > _INLINE_OBJECTS
