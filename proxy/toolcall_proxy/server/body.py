"""Receives a request's JSON body and decodes it, within the limits."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from toolcall_proxy.core.client_json import SMALL_BYTES, read_body, too_large, unzipped
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.server.service import Service

T = TypeVar("T")

# A large body, or one with more objects than this, is read and rendered in a thread, so that others keep flowing.
_INLINE_OBJECTS = 4000


class RequestBody:
    def __init__(self, service: Service, request: Request) -> None:
        self._settings, self._pool, self._request = service.settings, service.models.render_pool, request
        self._encoding = request.headers.get("content-encoding", "").lower() or "identity"
        self._data = bytearray()
        self.received = False  # the whole body has arrived
        self.large = self._encoding == "gzip"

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
            self._data += message.get("body", b"")
            self.received = not message.get("more_body")
            if len(self._data) > settings.max_body_bytes:
                raise too_large(settings.max_body_bytes)
        self.large |= is_large(self._data)

    async def decode(self) -> Any:
        """Call this once, after `receive`."""
        decoded = await self.compute(self._decoded)
        self._data = bytearray()  # free the bytes before an image is copied out of its data URL
        return decoded

    async def compute(self, work: Callable[[], T]) -> T:
        """Do work whose cost grows with the body: in a thread if that is large."""
        return await self._pool.in_thread(work) if self.large else work()

    def _decoded(self) -> Any:
        data = unzipped(self._data, self._settings.max_body_bytes) if self._encoding == "gzip" else self._data
        return read_body(data, self._settings.max_nesting)


def is_large(data: bytes | bytearray) -> bool:
    return len(data) > SMALL_BYTES or data.count(b"{") > _INLINE_OBJECTS
