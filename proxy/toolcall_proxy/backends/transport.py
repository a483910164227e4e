"""An httpx transport over aiohttp, which costs less per token than httpx's own and scales to more streams."""

import asyncio
import ssl
from functools import partial
from typing import Any

import aiohttp
import httpx
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError
from httpx_aiohttp import AiohttpTransport

_IDLE_SECONDS = 2  # engines close idle connections after 5
_BUFFER_BYTES = 64 << 10  # for a stream whose client is slow; the backend waits when twice this is unread


def tls_context(url: httpx.URL) -> ssl.SSLContext:
    """Loading certificates is slow, so a plain HTTP backend gets a context with none, which trusts no one."""
    return httpx.create_ssl_context() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def make_transport(tls: ssl.SSLContext, *, pooled: bool) -> httpx.AsyncBaseTransport:
    """It follows no redirects and keeps no cookies, so a load balancer cannot tie all requests to one engine."""

    def session() -> aiohttp.ClientSession:
        idle = _IDLE_SECONDS if pooled else None
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=idle, force_close=not pooled, ssl=tls)
        connector._factory = partial(_FramingHandler, loop=asyncio.get_running_loop())  # type: ignore[assignment]
        return aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar(), read_bufsize=_BUFFER_BYTES
        )

    return AiohttpTransport(verify=tls, client=session)


class _FramingHandler(ResponseHandler):
    """Fails the body's reader at a garbled chunk. aiohttp closes the connection, but leaves that reader waiting.

    There is no public hook for this, so it relies on aiohttp's internals, and pyproject.toml caps its version.
    """

    def set_exception(self, exc: BaseException, *args: Any, **kwargs: Any) -> None:
        super().set_exception(exc, *args, **kwargs)
        if isinstance(exc, HttpProcessingError) and self._payload is not None and not self._payload.is_eof():
            self._payload.set_exception(aiohttp.ClientPayloadError("The body's framing is garbled"))
