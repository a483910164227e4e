"""uvicorn's httptools protocol, with limits on slow or endless clients, and fixes for two kinds of request.

The stock protocol drops the body of a request that offers an upgrade, sends chunks to HTTP/1.0 clients, accepts headers
of any size, and waits for ever on a stalled client. It has no public hook for any of this, so this class relies on its
internals, and pyproject.toml caps uvicorn's version. uvicorn's h11 protocol has only the last of these faults, but it
adds about 12% to the proxy's CPU time for each token.
"""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 64 << 10
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class _HeadTooLarge(Exception):
    """Stops the parser if the headers are complete but over the limit, as when they all arrive in one read."""


class Connection(HttpToolsProtocol):
    """One client's connection. A timer closes it if the client stops reading, or never finishes sending its headers."""

    client_timeout = 60.0  # seconds; the setting of the same name replaces this value
    _timer: asyncio.TimerHandle | None = None
    # The bytes received since the last complete headers or the last piece of a body. Trailers therefore count too.
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def data_received(self, data: bytes) -> None:
        if self.cycle and self.cycle.response_complete:
            self._start_timer()
        self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, _HeadTooLarge):
                self._refuse_head()
            else:
                self.send_400_response("Invalid HTTP request received.")
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self._refuse_head()

    def _refuse_head(self) -> None:
        self.transport.write(_TOO_LARGE)
        self.transport.close()

    def _parse(self, data: bytes) -> bytes:
        """Parse the data, and return what is left to parse.

        The parser stops before the body of a request that offers an upgrade, as `curl --http2` does. Such a request
        is returned without its Upgrade header, to be parsed again.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            if len(headers) == len(self.headers):  # There is no Upgrade header, so this is a CONNECT request.
                raise httptools.HttpParserError from offer
            line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([line, *headers, b"", data[offer.args[0] :]])
        return b""

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > MAX_HEAD_BYTES:
            raise _HeadTooLarge
        if self.parser.should_upgrade():
            return
        if not self.flow.write_paused:
            self._stop_timer()
        super().on_headers_complete()
        if self.scope["http_version"] == "1.0":
            _never_chunk(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        """After draining, drop a client that is not reading. It would delay the exit until uvicorn's timeout."""
        super().shutdown()
        if self.flow.write_paused:
            self._stop_timer()
            self._timer = self.loop.call_later(1, self.transport.abort)

    def _start_timer(self) -> None:
        self._timer = self._timer or self.loop.call_later(self.client_timeout, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None


def _never_chunk(cycle: RequestResponseCycle) -> None:
    """Turn chunks off for HTTP/1.0, which nginx speaks by default. There a body ends when the connection closes."""
    send, cycle.chunked_encoding = cycle.send, False

    async def unframed(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = unframed  # type: ignore[method-assign]
