"""The HTTP client for one backend. Every failure becomes a RequestError with the status that a client should see.

It uses httpx over aiohttp, which costs less per token than httpx's own transport and scales to more streams.
"""

import asyncio
import errno
import functools
import ipaddress
import json
import math
import re
import ssl
import time
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from typing import Any
from urllib.parse import quote, quote_plus
from weakref import WeakSet

import aiohttp
import httpx
import msgspec
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError
from httpx_aiohttp import AiohttpTransport

from toolcall_proxy.core.errors import OVERFLOW, Outage, RequestError, StreamBroken

# What the transport may raise. It maps most of aiohttp's errors to httpx's, but not those about garbled HTTP.
TRANSPORT_ERRORS = (httpx.HTTPError, httpx.InvalidURL, aiohttp.ClientError, HttpProcessingError, OSError)

_OVERFLOW_WORDING = re.compile(
    r"context (length|size|window)|max_model_len|maximum model length|`inputs` (tokens|must have less)"
)
_LOOKUP_SECONDS = 30.0
_IDLE_SECONDS = 2  # Engines close an idle connection after 5 seconds.
_BUFFER_BYTES = 64 << 10  # If a client reads slowly, the backend is paused once twice this much is unread.
_MAX_FAILURES = 2  # This many failed health checks in a row take a backend out of service.
_ANSWER_SECONDS = 5.0  # How long an event counts as proof that the backend is alive.
_MAX_ERROR_BYTES = 1 << 16
_MAX_QUOTED_CHARACTERS = 1000
# A secret of this length does not occur inside ordinary words. A shorter one, such as the placeholder key "x", may.
_DISTINCT_LENGTH = 8
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-Fa-f]{2})|(?<=\\[nrt]))"  # An escaped space or newline ends a word too.


Send = Callable[[httpx.Request], Awaitable[httpx.Response]]


class Health:
    """Whether a backend is in service. A recent event from any stream outweighs a failed health check."""

    def __init__(self) -> None:
        self.problem = "the backend has not been reached yet"  # From the last health check, and empty if it passed.
        self.heard_at = -math.inf  # When a stream last delivered an event.
        self.unreachable = False  # The last attempt to connect failed.
        self._lost_at = -math.inf
        self._failures = _MAX_FAILURES

    def mark_lost(self, *, unreachable: bool = False) -> None:
        """Note that a connection was dropped or, with `unreachable`, that connecting failed."""
        self._lost_at, self.unreachable = time.monotonic(), unreachable

    def record_check(self, began: float, problem: str = "") -> None:
        """Note a health check's result. A passed check clears a lost connection only if it began after the loss."""
        self.problem, self._failures = problem, self._failures + 1 if problem else 0
        if not problem and began > self._lost_at:
            self._lost_at = -math.inf

    @property
    def may_have_restarted(self) -> bool:
        """Whether the backend may now serve another model, and so needs a health check before it gets a prompt."""
        return self._lost_at > self.heard_at

    @property
    def in_service(self) -> bool:
        answering = not self.unreachable and time.monotonic() - self.heard_at < _ANSWER_SECONDS
        return answering or self._failures < _MAX_FAILURES


class Http:
    """The connection pool for one backend. Its errors reach clients, so they hold no address and no secret."""

    def __init__(self, url: str, key: str | None, connect_timeout: float, silence_timeout: float) -> None:
        parsed = httpx.URL(url)
        # The address goes into the log, so it has neither the login nor the query, which may hold a key.
        bare = parsed.copy_with(userinfo=b"", query=None, fragment=None)
        self.address = str(bare).rstrip("/").removesuffix("/v1")
        self.on_loopback = _is_loopback(parsed.host)
        # A hosted API's base URL may hold its version elsewhere, as in /v1/openai. Its routes then have no /v1.
        self.may_omit_v1 = bool(bare.path.strip("/")) and not bare.path.rstrip("/").endswith("/v1")
        self.omits_v1 = bool(re.search(r"/v\d\w*/openai/?$", bare.path))
        self.send: Send = self._send  # Every request goes through this function, which an adapter may wrap.
        self.lookup_timeout = _LOOKUP_SECONDS  # For `json`. A generation has `silence_timeout` instead.
        self.health, self.silence_timeout, self.closed = Health(), silence_timeout, False
        self._url = functools.cache(lambda path: _with_params(httpx.URL(self.address + path), parsed.params))
        self._timeout = httpx.Timeout(None, connect=connect_timeout).as_dict()
        login = b64encode(f"{parsed.username}:{parsed.password}".encode()).decode() if parsed.userinfo else ""
        values = [value for _, value in parsed.params.multi_items()]
        self._secrets = _secret_pattern(filter(None, (key, login, parsed.password or parsed.username, *values)))
        self._headers = {
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
            "User-Agent": "toolcall-proxy",
        }
        if login or key:
            self._headers["Authorization"] = f"Basic {login}" if login else f"Bearer {key}"
        self._responses: WeakSet[httpx.Response] = WeakSet()
        tls = _tls_context(parsed)
        self._pooled, self._fresh = _make_transport(tls, pooled=True), _make_transport(tls, pooled=False)

    async def close(self) -> None:
        """Close the pool. Open streams end with an error."""
        self.closed = True
        for response in list(self._responses):  # Closing only the transports would leave their readers waiting.
            await response.aclose()
        await self._pooled.aclose()
        await self._fresh.aclose()

    async def relay(self, path: str, content: bytes | None, headers: Mapping[str, str]) -> httpx.Response:
        """POST the bytes, or GET if there are none. The response may have any status, and the caller closes it."""
        request = httpx.Request(
            "GET" if content is None else "POST",
            self._url(path.removeprefix("/v1") if self.omits_v1 else path),
            content=content,
            headers={**self._headers, **headers},
            extensions={"timeout": self._timeout},
        )
        try:
            async with asyncio.timeout(self.silence_timeout):
                response = await self.send(request)
        except TRANSPORT_ERRORS as error:
            raise self.failure(error, connecting=True) from error
        self.health.unreachable = False
        self._responses.add(response)
        return response

    async def open(self, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> httpx.Response:
        """Return a response with status 200, which the caller reads and closes. Any other status raises an error."""
        response = await self.relay(path, None if body is None else msgspec.json.encode(body), headers or {})
        if response.status_code == 200:
            return response
        try:
            async with asyncio.timeout(self.silence_timeout), aclosing(response):
                content = await _read_error_body(response)
        except TRANSPORT_ERRORS as error:
            raise self.failure(error, connecting=True) from error
        try:
            payload = msgspec.json.decode(content)
        except (ValueError, RecursionError):
            payload = content.decode(errors="replace")
        refusal = self.refusal(payload, response.status_code)
        if re.fullmatch("[0-9]{1,5}", seconds := response.headers.get("Retry-After", "")):
            refusal.retry_after = int(seconds)
        raise refusal

    async def json(self, path: str, body: object = None, kind: Any = dict[str, Any]) -> Any:
        """POST the body, or GET if there is none, and decode the response as the type `kind`."""
        try:
            async with asyncio.timeout(self.lookup_timeout), aclosing(await self.open(path, body)) as response:
                content = await response.aread()
            return msgspec.json.decode(content, type=kind)
        except TRANSPORT_ERRORS as error:
            raise self.failure(error) from error
        except (ValueError, RecursionError) as error:
            raise RequestError(
                f"The backend's {path} is not what was expected: {error}", status=502, code="backend_refused"
            ) from error

    async def json_if_offered(self, path: str, body: object = None, kind: Any = dict[str, Any]) -> Any:
        """Like `json`, but return None if the backend is up and has no such route."""
        try:
            return await self.json(path, body, kind)
        except RequestError as error:
            if error.status == 400 or error.code == "backend_refused":
                return None
            raise

    def refusal(self, payload: Any, status: int | None = None) -> RequestError:
        """Translate an error response or an error event, in any engine's shape."""
        error = payload.get("error", payload) if isinstance(payload, dict) else payload
        if isinstance(error, dict):
            status = status or (code if isinstance(code := error.get("code"), int) else None)
            error = error.get("message") or error.get("detail") or error
        original = str(error)[:_MAX_QUOTED_CHARACTERS]
        redacted = self._secrets.sub("[key]", str(error))[:_MAX_QUOTED_CHARACTERS]  # Cutting first could split a key.
        refusal = _client_error(status, redacted, overflow=bool(_OVERFLOW_WORDING.search(original)))
        if refusal.code == "backend_unauthorized" and "Authorization" not in self._headers:
            message = "The backend needs a key, and none was given; set --backend-api-key"
            refusal = RequestError(message, status=refusal.status, code=refusal.code)
        refusal.backend_text = original
        return refusal

    def failure(self, error: BaseException, *, connecting: bool = False) -> RequestError:
        """Translate a transport error, and note in `health` if the backend seems to be gone."""
        if self.closed:
            return RequestError("The proxy is shutting down", status=503, code="shutting_down")
        if isinstance(error, httpx.ReadTimeout | TimeoutError):
            return RequestError("The backend stayed silent for too long", status=504, code="backend_timeout")
        if getattr(error.__cause__ or error, "errno", None) in (errno.EMFILE, errno.ENFILE):
            message = "The proxy has run out of file descriptors; raise its limit, or lower --max-streams"
            return RequestError(message, status=503, code="too_many_streams")
        unreachable = isinstance(error.__cause__, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        self.health.mark_lost(unreachable=unreachable)
        if connecting and isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            message = "The backend cannot be reached"
            if isinstance(error.__cause__, aiohttp.ClientConnectorCertificateError):
                message += ": its certificate is not trusted; SSL_CERT_FILE may name the authority that signed it"
            elif isinstance(error.__cause__, aiohttp.ClientConnectorSSLError):
                message += ": the TLS handshake failed; if it serves plain HTTP, begin --backend-url with http://"
            return Outage(message, status=503, code="backend_unreachable")
        return StreamBroken("The backend's answer broke off", status=502, code="backend_stream_broken")

    async def _send(self, request: httpx.Request) -> httpx.Response:
        if self.closed:
            raise ConnectionError
        try:
            return await self._pooled.handle_async_request(request)
        except httpx.ConnectError:
            if self.closed:
                raise
            # No byte of a response has arrived, so try again. llama.cpp closes a keep-alive connection after
            # each stream. If one pooled connection is dead the others probably are too, so use a new connection.
            return await self._fresh.handle_async_request(request)


class _FramingHandler(ResponseHandler):
    """Raises an error in the body's reader at a garbled chunk. aiohttp closes the connection, but lets the reader hang.

    There is no public hook for this, so the class relies on internals, and pyproject.toml caps aiohttp's version.
    """

    def set_exception(self, exc: BaseException, *args: Any, **kwargs: Any) -> None:
        super().set_exception(exc, *args, **kwargs)
        if isinstance(exc, HttpProcessingError) and self._payload is not None and not self._payload.is_eof():
            self._payload.set_exception(aiohttp.ClientPayloadError("The body's framing is garbled"))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _tls_context(url: httpx.URL) -> ssl.SSLContext:
    """Loading certificates is slow, so a plain HTTP backend gets an empty context, which trusts no server."""
    return httpx.create_ssl_context() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _make_transport(tls: ssl.SSLContext, *, pooled: bool) -> httpx.AsyncBaseTransport:
    """The transport follows no redirects and keeps no cookies, so a load balancer cannot pin it to one engine."""

    def session() -> aiohttp.ClientSession:
        idle = _IDLE_SECONDS if pooled else None
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=idle, force_close=not pooled, ssl=tls)
        loop = asyncio.get_running_loop()
        connector._factory = functools.partial(_FramingHandler, loop=loop)  # type: ignore[assignment]
        return aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar(), read_bufsize=_BUFFER_BYTES
        )

    return AiohttpTransport(verify=tls, client=session)


def _client_error(status: int | None, text: str, *, overflow: bool) -> RequestError:
    """Map the backend's status to the error that the client gets, which quotes `text`."""
    if status in (400, 413, 422):
        code = OVERFLOW if overflow else "backend_rejected_request"
        return RequestError(f"The backend refused the request: {text}", code=code)
    kind = Outage if status in (502, 503, 504) else RequestError  # A gateway reports a dead backend with these.
    if status in (429, 503):
        return kind(f"The backend is busy or still loading: {text}", status=status, code="backend_busy")
    if status in (401, 403):
        message = "The backend refused the proxy's key; check --backend-api-key"
        return RequestError(message, status=502, code="backend_unauthorized")
    if status and status < 500:
        return RequestError(f"The backend answered {status}: {text}", status=502, code="backend_refused")
    return kind(f"The backend failed: {text}", status=502, code="backend_error")


def _secret_pattern(secrets: Iterable[str]) -> re.Pattern[str]:
    """Match each secret as it is, URL-encoded, or escaped in a string. A short secret matches only as a word."""
    spellings = {
        spelling
        for secret in secrets
        for spelling in (secret, quote(secret), quote_plus(secret), json.dumps(secret)[1:-1], repr(secret)[1:-1])
    }
    patterns = (
        re.escape(text) if len(text) >= _DISTINCT_LENGTH else f"{_WORD_START}{re.escape(text)}(?![A-Za-z0-9])"
        for text in sorted(spellings, key=len, reverse=True)  # One secret may begin with another.
    )
    return re.compile("|".join(patterns) or "(?!)")


def _with_params(url: httpx.URL, params: httpx.QueryParams) -> httpx.URL:
    return url.copy_merge_params(params) if params else url


async def _read_error_body(response: httpx.Response) -> bytes:
    content = b""
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > _MAX_ERROR_BYTES:
            break
    return content
