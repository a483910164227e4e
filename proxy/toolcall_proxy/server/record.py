"""The record of one request, from which its log line and its span are written."""

import logging
import re
import time
import uuid
from typing import Any

from starlette.requests import Request

from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.generation.actions import RequestStats
from toolcall_proxy.server.logs import log_request
from toolcall_proxy.server.responses import without_addresses
from toolcall_proxy.server.service import Service

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")  # safe in a header, a log line and a file name
_MAX_CLIENT_TEXT = 256


class RequestRecord:
    def __init__(self, service: Service, request: Request, api: str) -> None:
        given = request.headers.get("x-request-id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        self.id_headers = {"X-Request-Id": self.id, "Request-Id": self.id}  # for OpenAI's SDK and for Anthropic's
        self.api, self.route = api, request.scope["path"]
        self.started, self.stats = time.monotonic(), RequestStats(self.id)
        self.span = service.tracer.begin(request) if service.tracer else None
        self.key = self.user = self.model = self.response_id = ""
        self.outcome, self.status = "client_gone", 499

    def note_user(self, body: Any) -> None:
        """Find the end user whom the client names, in any API's field."""
        if isinstance(body, dict):
            metadata = body.get("metadata")
            user = body.get("user") or body.get("safety_identifier")
            user = user or (metadata.get("user_id") if isinstance(metadata, dict) else None)
            self.user = str(user)[:_MAX_CLIENT_TEXT] if isinstance(user, str | int) else ""

    def note_failure(self, error: Exception) -> RequestError:
        """Return the error that the client is to see."""
        if not isinstance(error, RequestError):
            log.error("request %s failed on a bug in the proxy", self.id, exc_info=error)
            error = RequestError("The proxy failed; its log has the details", status=500, code="internal_error")
        if (error.code or "").startswith(("backend_", "model_not_ready")):
            error.message = without_addresses(error.message)
        self.outcome, self.status = error.code or "invalid_request", error.status
        return error

    def write(self, **further: object) -> None:
        fields = {
            "id": self.id,
            "route": self.route[:_MAX_CLIENT_TEXT],
            "api": self.api,
            "model": self.model or None,
            "key": self.key or None,
            "user": self.user or None,
            "response_id": self.response_id or None,
            "status": self.status,
            "outcome": self.outcome,
            "ms": round((time.monotonic() - self.started) * 1000),
            **further,
        }
        log_request(fields)
        if self.span:
            self.span.end(fields, self.stats)
