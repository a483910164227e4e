"""What all requests share: an id, one log line, the metrics, the span, and errors in the shape of their API.

The middleware gives each request a RequestRecord. An endpoint fills the record in, and raises an exception if it fails.
"""

import logging
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolcall_proxy.apis.base import Api
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.generation.actions import RequestStats
from toolcall_proxy.models.served import ServedModel
from toolcall_proxy.server.access import Client
from toolcall_proxy.server.http_io import ErrorResponse, RequestBody, without_addresses
from toolcall_proxy.server.logs import log_request
from toolcall_proxy.server.service import Service

if TYPE_CHECKING:
    from toolcall_proxy.server.tracing import RequestSpan

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")  # This is safe in a header, a log line and a file name.
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-[ -~]{0,200})?")
_TRACESTATE = re.compile(r"[\t -~]+")
_RECORD = "toolcall_proxy.record"  # A key of the ASGI scope. `request.state` is left to a host application.
_MAX_CLIENT_TEXT = 256
_CLIENT_GONE = 499  # nginx's status for a client that disconnected before it got a response


class RouteInfo(NamedTuple):
    """How the requests to a route are reported.

    A lookup reaches no backend, so it is left out of the metrics. Only a conversation has token counts in its log line.
    """

    kind: Literal["conversation", "passthrough", "lookup"]
    name: str  # the `api` field of the log line and of the metrics
    api: Api = CHAT  # the API in whose shape errors are written


class RequestMiddleware:
    """Runs a request, frees what it held, and reports it. An exception from the endpoint becomes an error response."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        scope[_RECORD] = record = RequestRecord(self._service, request)
        sender, failure = _Sender(send, record), None
        self._service.open_requests.add(record)
        try:
            async with record.resources:
                await self._app(scope, receive, sender.send)
        except ClientDisconnect:
            pass
        except Exception as error:
            api = record.route.api if record.route else CHAT
            failure = ErrorResponse(api, record.note_failure(error), body_unread=not record.body.received)
        finally:
            del scope[_RECORD]  # An idle connection keeps its last scope, which must not keep a prompt alive.
            self._service.open_requests.remove(record)
            record.report()
        # Once the response has begun, the only way to show a failure is to leave it unfinished. uvicorn then hangs up.
        if failure and not sender.has_begun:
            await failure(scope, receive, sender.send)
        if record.after_response:
            await record.after_response(record)


class RequestRecord:
    """All that is known about one request. Its log line, its metrics and its span are written from this."""

    def __init__(self, service: Service, request: Request) -> None:
        given_id = request.headers.get("x-request-id", "")
        self.id = given_id if _REQUEST_ID.fullmatch(given_id) else uuid.uuid4().hex
        self.body = RequestBody(request, service.settings, service.models.render_pool)
        self.trace_headers = _trace_headers(request.headers)
        self.stats = RequestStats(self.id)
        self.route: RouteInfo | None = None  # This stays None outside the APIs, as on /health, and nothing is reported.
        self.span: RequestSpan | None = None
        self.served_model: ServedModel | None = None  # the model that generates the answer to a conversation
        self.key = self.user = self.model = self.response_id = ""
        self.outcome, self.status = "client_gone", _CLIENT_GONE
        self.error_message: str | None = None  # None unless the request has failed
        self.resources = AsyncExitStack()  # It is closed when the response ends, however that happens.
        # Work that the client should not wait for. It runs last, and is given this record.
        self.after_response: Callable[[RequestRecord], Awaitable[None]] | None = None
        self._service, self._request, self._started = service, request, time.monotonic()

    def admit(self, route: RouteInfo, client: Client | None) -> Client:
        """Mark the request as one to report, and refuse it if it has no valid key. Every API route begins with this."""
        self.route = route
        if tracer := self._service.tracer:
            self.span = tracer.begin(self._request, self.trace_headers)
        if client is None:
            raise RequestError("The API key is missing or wrong", status=401, code="invalid_api_key")
        self.key = client.label
        return client

    def note_user(self, body: Any) -> None:
        """Note the end user whom the request's body names, in the field of any of the APIs."""
        if isinstance(body, dict):
            metadata = body.get("metadata")
            user = body.get("user") or body.get("safety_identifier")
            user = user or (metadata.get("user_id") if isinstance(metadata, dict) else None)
            self.user = str(user)[:_MAX_CLIENT_TEXT] if isinstance(user, str | int) else ""

    def note_failure(self, error: Exception) -> RequestError:
        """Note why the request failed, and return the error in the form that the client may see."""
        if not isinstance(error, RequestError):
            log.error("request %s failed on a bug in the proxy", self.id, exc_info=error)
            error = RequestError("The proxy failed; its log has the details", status=500, code="internal_error")
        if (error.code or "").startswith(("backend_", "model_not_ready")):
            error.message = without_addresses(error.message)
        if self.served_model and error.code == "backend_refused":  # The backend may no longer have this model.
            self.served_model.http.health.mark_lost()
        self.outcome, self.status = error.code or "invalid_request", error.status
        self.error_message = error.message
        return error

    def report(self) -> None:
        """Update the metrics, write the log line and end the span."""
        if not (route := self.route):
            return
        ended = time.monotonic()
        if route.kind != "lookup":
            self._service.metrics.record(route.name, self.model, self.outcome, self.stats, self._started, ended)
        fields: dict[str, object] = {
            "id": self.id,
            "route": self._request.scope["path"][:_MAX_CLIENT_TEXT],
            "api": route.name,
            "model": self.model or None,
            "key": self.key or None,
            "user": self.user or None,
            "response_id": self.response_id or None,
            "status": self.status,
            "outcome": self.outcome,
            "ms": round((ended - self._started) * 1000),
        }
        if route.kind == "conversation":
            fields |= self._generation_fields()
        log_request(fields)
        if self.span:
            self.span.end(fields, self.stats)

    def _generation_fields(self) -> dict[str, object]:
        stats, usage, cached_share = self.stats, self.stats.usage, self.stats.cached_share
        interventions = (f"{entry.cause}:{entry.outcome}:{entry.tokens}" for entry in stats.intervention_records)
        return {
            "first_token_ms": stats.first_token_at and round((stats.first_token_at - self._started) * 1000),
            "prompt_tokens": usage.prompt,
            "cached": None if cached_share is None else round(cached_share, 3),
            "prefix_break": stats.prefix_break and stats.prefix_break.cause,
            "prefix_break_at": stats.prefix_break and stats.prefix_break.position,
            "completion_tokens": usage.completion,
            "calls": stats.calls,
            "again": ",".join(stats.causes) or None,
            "interventions": ",".join(interventions) or None,
            "repairs": ",".join(stats.repairs) or None,
        }


def record_of(request: Request) -> RequestRecord:
    record: RequestRecord = request.scope[_RECORD]
    return record


class _Sender:
    """Adds the request's id to a response's headers, and holds the headers back until the body begins.

    sse-starlette sends status 200 before it asks for the first event. Because that is held back, a stream that fails
    before its first event can still be answered with the error's own status.
    """

    def __init__(self, send: Send, record: RequestRecord) -> None:
        self._send, self._record = send, record
        self._start: Message = {}
        self.has_begun = False

    def send(self, message: Message) -> Awaitable[None]:
        """This runs for every token, so it returns the server's own coroutine and adds none."""
        return self._send(message) if self.has_begun else self._begin(message)

    async def _begin(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        record, headers = self._record, [*self._start["headers"]]
        if record.route:  # OpenAI's SDKs read the first of these headers, and Anthropic's read the second.
            headers += [(b"x-request-id", record.id.encode()), (b"request-id", record.id.encode())]
        if record.error_message is None:  # A stream that reports a failure is logged with the failure's status.
            record.status = self._start["status"]
        self.has_begun = True
        await self._send({**self._start, "headers": headers})
        await self._send(message)


def _trace_headers(headers: Headers) -> Mapping[str, str]:
    """The client's W3C trace context, if it is well formed. It reaches the engine even if no spans are exported."""
    if not _TRACEPARENT.fullmatch(parent := headers.get("traceparent", "")):
        return {}
    state = ",".join(headers.getlist("tracestate"))
    return {"traceparent": parent} | ({"tracestate": state} if _TRACESTATE.fullmatch(state) else {})
