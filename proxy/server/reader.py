"""Reads a request's body into a Chat, within the limits, together with the stored responses that it refers to."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from proxy.agents.requests import read_request
from proxy.core.chat import Chat
from proxy.core.errors import OVERFLOW, RequestError
from proxy.core.wire import SMALL_BYTES, Json, read_body, too_large, unzipped
from proxy.dialects.base import Dialect, Writer
from proxy.dialects.responses.reader import RESPONSES
from proxy.dialects.responses.writer import ResponsesWriter
from proxy.memory.responses import Responses
from proxy.memory.sessions import session_id
from proxy.models.served import ServedModel
from proxy.server.service import Service

T = TypeVar("T")

# A large body, or one with more objects than this, is read and rendered in a thread, so that others keep flowing.
_INLINE_OBJECTS = 4000


class RequestReader:
    """Call `receive`, then `read`, which sets `chat` and `session`."""

    chat: Chat
    session: str

    def __init__(self, service: Service, dialect: Dialect, request: Request) -> None:
        self._service, self._settings, self._dialect, self._request = service, service.settings, dialect, request
        self._encoding = request.headers.get("content-encoding", "").lower() or "identity"
        self._body = bytearray()
        self.received = False  # the whole body has arrived
        self.large = self._encoding == "gzip"
        self._save: Callable[[Json], Awaitable[bool]] | None = None  # set if the response is to be stored

    async def receive(self) -> None:
        settings = self._settings
        if self._encoding not in ("identity", "gzip"):
            problem = f"Content-Encoding: {self._encoding[:40]} is not supported; send gzip, or the body as it is"
            raise RequestError(problem, status=415, code="unsupported_content")
        if int(self._request.headers.get("content-length", 0)) > settings.max_body_bytes:
            raise too_large(settings.max_body_bytes)
        while not self.received:
            try:
                async with asyncio.timeout(settings.client_timeout):
                    message = await self._request.receive()
            except TimeoutError:
                raise RequestError("The request body stopped coming", status=408, code="request_timeout") from None
            if message["type"] != "http.request":
                raise ClientDisconnect
            self._body += message.get("body", b"")
            self.received = not message.get("more_body")
            if len(self._body) > settings.max_body_bytes:
                raise too_large(settings.max_body_bytes)
        self.large |= _is_large(self._body)

    async def read(self, owner: str) -> None:
        body, history = await self._run(self._decode_body), list[Json]()
        self._body = bytearray()  # free the bytes before an image is copied out of its data URL
        if self._dialect is RESPONSES and isinstance(body, dict):
            body, history = await self._load_stored(body, self._service.responses(owner))

        def read() -> None:
            self.chat, self._make_writer = read_request(self._dialect, body, history)
            self.session = session_id(owner, self._request.headers, body.get("prompt_cache_key"), self.chat)

        await self._run(read)

    def writer(self, model: ServedModel) -> Writer:
        writer = self._make_writer(model.name, model.settings)
        if isinstance(writer, ResponsesWriter):
            writer.response["store"] = self._save is not None
        return writer

    async def store(self, writer: Writer) -> None:
        """Store a finished response. If that fails, the response says that it is not stored."""
        if self._save and isinstance(writer, ResponsesWriter):
            writer.response["store"] = await self._save(writer.response)

    async def _run(self, work: Callable[[], T]) -> T:
        return await self._service.models.render_pool.in_thread(work) if self.large else work()

    def _decode_body(self) -> Any:
        data = unzipped(self._body, self._settings.max_body_bytes) if self._encoding == "gzip" else self._body
        return read_body(data, self._settings.max_nesting)

    def _decode_history(self, data: bytes) -> Any:
        try:
            return read_body(data, self._settings.max_nesting)
        except RequestError as error:
            message = f"The stored history is past a limit: {error.message.removeprefix('body: ')}"
            raise RequestError(message, code=OVERFLOW, param="previous_response_id") from error

    async def _load_stored(self, body: Json, responses: Responses) -> tuple[Json, list[Json]]:
        """Return the body with its item references resolved, and the items of `previous_response_id`."""
        previous = body.get("previous_response_id")
        given = body.get("input", [] if previous else None)
        if not isinstance(given, str | list):  # the dialect refuses this, and names the field
            return body, []
        own = [{"role": "user", "content": given}] if isinstance(given, str) else await responses.resolved(given)
        history, ancestors = [], list[str]()
        if previous and isinstance(previous, str):
            data, ancestors = await responses.history(previous)
            self.large |= _is_large(data)
            history = await self._run(partial(self._decode_history, data))
        if body.get("store") is not False and self._service.memory.on:
            self._save = lambda response: responses.save(response, own, ancestors)
        return body | {"input": own}, history


def _is_large(data: bytes | bytearray) -> bool:
    return len(data) > SMALL_BYTES or data.count(b"{") > _INLINE_OBJECTS
