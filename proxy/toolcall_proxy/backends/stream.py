"""Reading a backend's stream: server-sent events, or JSON lines."""

import asyncio
import time
from collections.abc import Callable

import httpx

from toolcall_proxy.backends.http import TRANSPORT_ERRORS, Http
from toolcall_proxy.core.completion import Delta
from toolcall_proxy.core.errors import WITHHELD, RequestError, StreamBroken

_MAX_LINE_BYTES = 1 << 27  # llama.cpp's last event repeats the prompt.
_USAGE_SECONDS = 2.0  # How long to wait for the usage after the finish reason.
_END_SECONDS = 0.05  # How long to wait for the end of the body after that, so that the connection can be reused.


class Stream:
    """The events of one generation, as deltas. Every token passes through `read` and `_deltas`."""

    def __init__(self, http: Http, response: httpx.Response, read_event: Callable[[bytes], Delta]) -> None:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self._http, self._response, self._read_event = http, response, read_event
        self._chunks = aiter(response.stream)
        self._health, self._line = http.health, bytearray()
        self._unread: list[Delta] = []
        self._finished = False
        self._failure: RequestError | None = None  # It is raised once the events before it have been read.
        self._waiting_since = 0.0  # It is 0 between reads, since a slow client is no silence of the backend.
        self._timeout = http.silence_timeout
        self._timer = asyncio.get_running_loop().call_later(self._timeout, self._check_timeout)

    async def aclose(self) -> None:
        """Close the connection, which stops the engine."""
        self._timer.cancel()
        await self._response.aclose()

    async def begin(self) -> None:
        """Wait for the first event, since an engine may report a refusal in that event."""
        self._unread = await self.read()

    async def read(self) -> list[Delta]:
        """Wait for events, and return all that have arrived. An empty list marks the end.

        A stream that ends before its finish reason has failed, however cleanly it ends.
        """
        if self._unread:
            deltas, self._unread = self._unread, []
            return deltas
        cause, since = None, time.monotonic()
        try:
            while not self._failure:
                self._waiting_since = since  # Only an event ends a silence. A keep-alive comment does not.
                if not (chunk := await anext(self._chunks, b"")):
                    break
                self._waiting_since = 0
                if deltas := self._deltas(chunk):
                    self._health.heard_at = time.monotonic()
                    return deltas
        except TRANSPORT_ERRORS as error:
            cause = error
        if self._finished and not (self._failure and self._failure.code == WITHHELD):
            return []
        raise self._failure or self._http.failure(cause or EOFError()) from cause

    def _check_timeout(self) -> None:
        """Close a stream that has been silent for too long. A timer for each token would cost too much."""
        left = self._timeout - (time.monotonic() - self._waiting_since if self._waiting_since else 0)
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check_timeout)
        else:
            self._failure = self._http.failure(TimeoutError())
            self._closing = asyncio.create_task(self._response.aclose())  # This ends the pending read.

    def _shorten_timeout(self, seconds: float) -> None:
        self._timeout = min(seconds, self._timeout)
        self._timer.cancel()
        self._check_timeout()

    def _deltas(self, chunk: bytes) -> list[Delta]:
        """Parse each event that `chunk` completes."""
        *lines, rest = chunk.split(b"\n")  # Splitting decoded text into lines would also split at U+2028.
        if self._line and lines:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        if rest:
            self._line += rest
            if len(self._line) > _MAX_LINE_BYTES:
                self._failure = _garbled()
        deltas = []
        for line in lines:
            if not line:
                continue
            if line.startswith(b"data:"):
                line = line[5:]
            elif line.startswith(b"error:"):  # Older llama.cpp builds send errors this way.
                line = b'{"error":%b}' % line[6:]
            elif not line.startswith(b"{"):
                continue
            try:
                deltas.append(delta := self._read_event(line))
            except RequestError as error:
                broken = error.code == "backend_error"
                self._failure = StreamBroken(error.message, status=502, code=error.code) if broken else error
                break
            except (ValueError, RecursionError):
                if line.strip() == b"[DONE]":
                    self._shorten_timeout(_END_SECONDS)
                    self._failure = None if self._finished else self._http.failure(EOFError())
                elif line.strip():
                    self._failure = _garbled()
                    break
            else:
                if delta.finish or self._finished:
                    self._finished = True
                    self._shorten_timeout(_END_SECONDS if delta.usage else _USAGE_SECONDS)
        return deltas


def _garbled() -> StreamBroken:
    return StreamBroken("The backend sent an event that cannot be read", status=502, code="backend_stream_broken")
