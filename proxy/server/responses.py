"""The two kinds of HTTP response: JSON, and a stream of server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable

from sse_starlette.sse import AppStatus, EventSourceResponse
from starlette.responses import Response
from starlette.types import Message, Send

from proxy.dialects.base import Dialect, encode
from proxy.errors import RequestError

# Left on, sse-starlette ends every stream at SIGTERM, and cleanly, so that a client takes half an answer for whole.
AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]

# A stream whose reads and writes never have to wait would keep the others waiting.
_SENDS_PER_TURN = 16


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def error_response(dialect: Dialect, error: RequestError, headers: dict[str, str] | None = None) -> Response:
    headers = dict(headers or {})
    if error.status in (429, 503):
        headers["Retry-After"] = "1"
    if error.status in (408, 413) or error.code == "shutting_down":
        headers["Connection"] = "close"
    return json_response(dialect.error(error), error.status, headers)


class EventStream(EventSourceResponse):
    """Fills silence with the dialect's own events, since some clients do not count comments as life."""

    def __init__(
        self, chunks: AsyncIterator[bytes], keep_alive: Callable[[], bytes], interval: float, headers: dict[str, str]
    ) -> None:
        self._keep_alive = keep_alive
        self._sends = self._sends_at_ping = 0
        # Looking twice an interval keeps every silence shorter than one, with no timer to reset for each token.
        super().__init__(chunks, headers=headers, ping=interval / 2, ping_message_factory=self._ping_message)  # type: ignore[arg-type]

    def _ping_message(self) -> bytes:
        silent, self._sends_at_ping = self._sends == self._sends_at_ping, self._sends
        return self._keep_alive() if silent else b""

    async def _send_with_timeout(self, send: Send, message: Message) -> None:
        """The inherited method enters a cancel scope for each send, which costs more than all else in a token."""
        await send(message)
        if message["body"]:
            self._sends += 1
            if not self._sends % _SENDS_PER_TURN:
                await asyncio.sleep(0)
