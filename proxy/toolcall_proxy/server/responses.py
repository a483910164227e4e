"""Whole HTTP responses: JSON answers and errors."""

import asyncio
import contextlib
import re

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from toolcall_proxy.apis.base import Api, encode
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.apis.messages.reader import MESSAGES
from toolcall_proxy.core.errors import RequestError

_DISCARD_SECONDS = 10
_ADDRESS = re.compile(
    r"""\b[a-z]{2,8}://[^\s"',;)]+"""  # a URL
    r"|\[[0-9a-f:]*:[0-9a-f:]*:[0-9a-f.]*\](:\d+)?"  # IPv6
    r"|\b\d{1,3}(\.\d{1,3}){3}(:\d+)?\b"  # IPv4
    r"|(?<![\w.-])(localhost|[a-z][\w-]*(\.[\w-]+)*\.[a-z]+):\d{2,5}\b"  # a host name with a port
    r"|(?<![\w.-])[a-z][a-z\d-]*:\d{4,5}\b",  # the bare name of a service, with a port such as engines use
    re.IGNORECASE,
)


def without_addresses(text: str) -> str:
    """For a backend's words on their way to a client. A router's errors name the engines behind it."""
    return _ADDRESS.sub("[address]", text)


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def api_of(path: str) -> Api:
    """The API in whose shape to write an error that comes before routing."""
    return MESSAGES if "/v1/messages" in path else CHAT


class ErrorResponse(Response):
    """An error in a dialect's shape.

    Closing a socket with unread data resets it, and a client that is still sending then never sees the response.
    So with `body_unread` the error is sent at once, but ends only when the rest of the request has been discarded.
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
