"""HTTP to one backend. Every failure becomes a RequestError with the status that a client should see."""

import asyncio
import errno
import functools
import json
import math
import re
import time
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing
from typing import Any
from urllib.parse import quote, quote_plus
from weakref import WeakSet

import aiohttp
import httpx
import msgspec

from toolcall_proxy.backends.transport import make_transport, tls_context
from toolcall_proxy.core.errors import OVERFLOW, Outage, RequestError, StreamBroken

# What the transport may raise. It maps most of aiohttp's errors to httpx's, but not those about garbled HTTP.
TRANSPORT_ERRORS = (httpx.HTTPError, httpx.InvalidURL, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

_OVERFLOW_WORDING = re.compile(
    r"context (length|size|window)|max_model_len|maximum model length|`inputs` (tokens|must have less)"
)
_LOOKUP_SECONDS = 30
_MAX_ERROR_BYTES = 1 << 16
_MAX_QUOTED_CHARACTERS = 1000
# A secret this long is no part of an ordinary word. A shorter one, such as the placeholder key "x", may well be.
_DISTINCT_LENGTH = 8
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-Fa-f]{2})|(?<=\\[nrt]))"  # An escaped space or newline ends a word too.


# MERGED backends.health: Whether a backend is in service. A recent reply overrides a failed health check.


_MAX_FAILURES = 2  # failed health checks in a row
_ANSWER_SECONDS = 5.0  # how long a reply counts as proof that the backend is alive


class Health:
    def __init__(self) -> None:
        self.problem = "the backend has not been reached yet"  # from the last health check; empty if it passed
        self.heard_at = -math.inf  # when a stream last delivered an event
        self.unreachable = False  # the last attempt to connect failed
        self._lost_at = -math.inf
        self._failures = _MAX_FAILURES

    def mark_lost(self, *, unreachable: bool = False) -> None:
        """Note that a connection was dropped, or with `unreachable` that none could be made."""
        self._lost_at, self.unreachable = time.monotonic(), unreachable

    def record_check(self, began: float, problem: str = "") -> None:
        self.problem, self._failures = problem, self._failures + 1 if problem else 0
        if not problem and began > self._lost_at:
            self._lost_at = -math.inf

    @property
    def in_doubt(self) -> bool:
        """Whether it may have restarted with another model, and so needs a health check before it gets a prompt."""
        return self._lost_at > self.heard_at

    @property
    def in_service(self) -> bool:
        answering = not self.unreachable and time.monotonic() - self.heard_at < _ANSWER_SECONDS
        return answering or self._failures < _MAX_FAILURES


class Http:
    """The connection pool for one backend. Its errors go to clients, so they hold neither the address nor a secret."""

    def __init__(self, url: str, key: str | None, connect_timeout: float, silence_timeout: float) -> None:
        parsed = httpx.URL(url)
        # The address goes into the log, so it has neither the login nor the query, which may hold a key.
        bare = parsed.copy_with(userinfo=b"", query=None, fragment=None)
        self.address = str(bare).rstrip("/").removesuffix("/v1")
        # A hosted API's base URL may hold its version elsewhere, as in /v1/openai. Its routes then have no /v1.
        self.may_omit_v1 = bool(bare.path.strip("/")) and not bare.path.rstrip("/").endswith("/v1")
        self.omits_v1 = bool(re.search(r"/v\d\w*/openai/?$", bare.path))
        self.one_at_a_time = False  # if set, a request waits until the last one's response is closed
        self._turn = asyncio.Lock()
        self.health, self.silence_timeout, self.closed = Health(), silence_timeout, False
        self._url = functools.cache(lambda path: _with_params(httpx.URL(self.address + path), parsed.params))
        self._timeout = httpx.Timeout(None, connect=connect_timeout).as_dict()
        login = b64encode(f"{parsed.username}:{parsed.password}".encode()).decode() if parsed.userinfo else ""
        values = [value for _, value in parsed.params.multi_items()]
        self._secrets = _pattern_of(filter(None, (key, login, parsed.password or parsed.username, *values)))
        self._headers = {
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
            "User-Agent": "toolcall-proxy",
        }
        if login or key:
            self._headers["Authorization"] = f"Basic {login}" if login else f"Bearer {key}"
        self._responses: WeakSet[httpx.Response] = WeakSet()
        tls = tls_context(parsed)
        self._pooled, self._fresh = make_transport(tls, pooled=True), make_transport(tls, pooled=False)

    @property
    def occupied(self) -> bool:
        """Whether a request would have to wait for another."""
        return self._turn.locked()

    async def close(self) -> None:
        """Close the pool. Open streams end with an error."""
        self.closed = True
        for response in list(self._responses):  # closing the client alone would leave their readers waiting
            await response.aclose()
        await self._pooled.aclose()
        await self._fresh.aclose()

    async def relay(self, path: str, content: bytes | None, headers: Mapping[str, str]) -> httpx.Response:
        """POST the bytes, or GET if there are none. The response has any status, and the caller reads and closes it."""
        request = httpx.Request(
            "GET" if content is None else "POST",
            self._url(path.removeprefix("/v1") if self.omits_v1 else path),
            content=content,
            headers={**self._headers, **headers},
            extensions={"timeout": self._timeout},
        )
        try:
            async with asyncio.timeout(self.silence_timeout):
                response = await (self._send_in_turn if self.one_at_a_time else self._send)(request)
        except TRANSPORT_ERRORS as error:
            raise self.failure(error, connecting=True) from error
        self.health.unreachable = False
        self._responses.add(response)
        return response

    async def open(self, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> httpx.Response:
        """A response with status 200 and its body unread, which the caller closes. Redirects are not followed."""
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
        seconds = self.silence_timeout if self.one_at_a_time else _LOOKUP_SECONDS  # it may wait for a whole answer
        try:
            async with asyncio.timeout(seconds), aclosing(await self.open(path, body)) as response:
                content = await response.aread()
            return msgspec.json.decode(content, type=kind)
        except TRANSPORT_ERRORS as error:
            raise self.failure(error) from error
        except (ValueError, RecursionError) as error:
            raise RequestError(
                f"The backend's {path} is not what was expected: {error}", status=502, code="backend_refused"
            ) from error

    async def json_if_offered(self, path: str, body: object = None, kind: Any = dict[str, Any]) -> Any:
        """None where the backend is up but has no such route."""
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
        redacted = self._secrets.sub("[key]", str(error))[:_MAX_QUOTED_CHARACTERS]  # Cutting first could halve a key.
        refusal = _classified(status, redacted, overflow=bool(_OVERFLOW_WORDING.search(original)))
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
            return Outage(message, status=503, code="backend_unreachable")
        return StreamBroken("The backend's answer broke off", status=502, code="backend_stream_broken")

    async def _send_in_turn(self, request: httpx.Request) -> httpx.Response:
        await self._turn.acquire()
        try:
            response = await self._send(request)
        except BaseException:
            self._turn.release()
            raise
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _NotifyingStream(response.stream, self._turn.release)
        return response

    async def _send(self, request: httpx.Request) -> httpx.Response:
        if self.closed:
            raise ConnectionError
        try:
            return await self._pooled.handle_async_request(request)
        except httpx.ConnectError:
            if self.closed:
                raise
            # No byte has come. llama.cpp closes a connection after each stream, though it promised to keep it,
            # and where one in the pool is dead the others are likely to be.
            return await self._fresh.handle_async_request(request)


class _NotifyingStream(httpx.AsyncByteStream):
    """A response's body that tells when it is closed, which httpx does only once."""

    def __init__(self, stream: httpx.AsyncByteStream, on_close: Callable[[], None]) -> None:
        self._stream, self._on_close = stream, on_close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            self._on_close()


def _classified(status: int | None, text: str, *, overflow: bool) -> RequestError:
    """The error for a client, which quotes `text`."""
    if status in (400, 413, 422):
        code = OVERFLOW if overflow else "backend_rejected_request"
        return RequestError(f"The backend refused the request: {text}", code=code)
    kind = Outage if status in (502, 503, 504) else RequestError  # how a gateway reports a backend that is down
    if status in (429, 503):
        return kind(f"The backend is busy or still loading: {text}", status=status, code="backend_busy")
    if status in (401, 403):
        message = "The backend refused the proxy's key; check --backend-api-key"
        return RequestError(message, status=502, code="backend_unauthorized")
    if status and status < 500:
        return RequestError(f"The backend answered {status}: {text}", status=502, code="backend_refused")
    return kind(f"The backend failed: {text}", status=502, code="backend_error")


def _pattern_of(secrets: Iterable[str]) -> re.Pattern[str]:
    """Matches each secret as it is, URL-encoded, or escaped in a string. A short one counts only as a whole word."""
    spellings = {
        spelling
        for secret in secrets
        for spelling in (secret, quote(secret), quote_plus(secret), json.dumps(secret)[1:-1], repr(secret)[1:-1])
    }
    patterns = (
        re.escape(one) if len(one) >= _DISTINCT_LENGTH else f"{_WORD_START}{re.escape(one)}(?![A-Za-z0-9])"
        for one in sorted(spellings, key=len, reverse=True)  # One secret may begin with another.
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
