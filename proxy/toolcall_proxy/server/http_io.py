"""The HTTP side of an endpoint: receiving a JSON body, noticing a disconnect, and sending JSON or an error."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from toolcall_proxy.apis.base import Api, encode
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.apis.messages.reader import MESSAGES
from toolcall_proxy.core.client_json import SMALL_BYTES, read_body, too_large, unzipped
from toolcall_proxy.core.cpu_budget import RenderPool
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.settings import Settings

T = TypeVar("T")

_MAX_INLINE_OBJECTS = 4000
_DISCARD_SECONDS = 10
_ADDRESS = re.compile(
    r"""\b[a-z]{2,8}://[^\s"',;)]+"""  # a URL
    r"|\[[0-9a-f:]*:[0-9a-f:]*:[0-9a-f.]*\](:\d+)?"  # IPv6
    r"|\b\d{1,3}(\.\d{1,3}){3}(:\d+)?\b"  # IPv4
    r"|(?<![\w.-])(localhost|[a-z][\w-]*(\.[\w-]+)*\.[a-z]+):\d{2,5}\b"  # a host name with a port
    r"|(?<![\w.-])[a-z][a-z\d-]*:\d{4,5}\b",  # a service's bare name, with a port in the range that engines use
    re.IGNORECASE,
)


class RequestBody:
    """A request's JSON body, which is received and decoded within the limits of the settings."""

    def __init__(self, request: Request, settings: Settings, pool: RenderPool) -> None:
        self._request, self._settings, self._pool = request, settings, pool
        self._encoding = request.headers.get("content-encoding", "").lower() or "identity"
        self._data = bytearray()
        self.received = False  # whether all of the body has arrived
        self.large = self._encoding == "gzip"  # A gzipped body may unpack to any size.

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
        """Return the decoded JSON. Call this once, after `receive`."""
        decoded = await self.compute(self._decoded)
        self._data = bytearray()  # Free the bytes before an image is copied out of its data URL.
        return decoded

    async def compute(self, work: Callable[[], T]) -> T:
        """Do work whose cost grows with the size of the body. If the body is large, the work is done in a thread."""
        return await self._pool.in_thread(work) if self.large else work()

    def _decoded(self) -> Any:
        data = unzipped(self._data, self._settings.max_body_bytes) if self._encoding == "gzip" else self._data
        return read_body(data, self._settings.max_nesting)


def is_large(data: bytes | bytearray) -> bool:
    """Whether this JSON should be read and rendered in a thread, so that other requests' streams keep flowing."""
    return len(data) > SMALL_BYTES or data.count(b"{") > _MAX_INLINE_OBJECTS


async def cancel_on_disconnect(receive: Receive, work: Awaitable[T]) -> T:
    """Return the work's result. If the client disconnects first, cancel the work and raise ClientDisconnect.

    The request's body must have been received, since only then does `receive` wait for a disconnect.
    """
    working = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(receive())
    both: list[asyncio.Future[Any]] = [working, disconnect]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


def json_response(body: object, status: int = 200) -> Response:
    return Response(encode(body), status, media_type="application/json")


def api_of(path: str) -> Api:
    """The API in whose shape an error is written, for a request that has not reached a route."""
    return MESSAGES if "/v1/messages" in path else CHAT


class ErrorResponse(Response):
    """An error in the shape of one of the APIs.

    Closing a socket with unread data resets it, and a client that is still sending then never sees the response.
    So with `body_unread` the error is sent at once, but the response ends only after the rest of the request's body
    has been discarded.
    """

    def __init__(
        self, api: Api, error: RequestError, headers: dict[str, str] | None = None, *, body_unread: bool = False
    ) -> None:
        headers = dict(headers or {})
        if error.status in (408, 429, 502, 503, 504) and error.code != "backend_unauthorized":
            headers["Retry-After"] = str(error.retry_after)
        if error.status in (408, 413) or error.code == "shutting_down":
            headers["Connection"] = "close"
        super().__init__(encode(api.error(error)), error.status, headers, "application/json")
        self._discards = body_unread and error.status != 408

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._discards:
            await super().__call__(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


def without_addresses(text: str) -> str:
    """Remove network addresses from a backend's message, since a router's errors name the engines behind it."""
    return _ADDRESS.sub("[address]", text)
