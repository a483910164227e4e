"""What all requests that reach a backend share: the key check, error responses, the metrics and the log line."""

import time

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from toolcall_proxy.apis.base import Api
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.server.access import Client, authorized
from toolcall_proxy.server.body import RequestBody
from toolcall_proxy.server.record import RequestRecord
from toolcall_proxy.server.responses import ErrorResponse
from toolcall_proxy.server.service import Service


class Handler(Response):
    """A response that does all its work when it is sent, so that one block owns the backend stream to the end."""

    def __init__(self, service: Service, request: Request, client: Client | None, api: Api, api_name: str) -> None:
        self.background = None
        self._service, self._client, self._api = service, client, api
        self._body = RequestBody(service, request)
        self._record = RequestRecord(service, request, api_name)
        self._record.key = client.label if client else ""
        self._begun = False  # The status is sent, so a failure can only be shown by cutting the connection.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, failure = self._record, None
        self._service.open_requests.add(record)
        try:
            await self._answer(scope, receive, send, authorized(self._client))
        except ClientDisconnect:
            pass
        except Exception as error:
            unread = not self._body.received
            failure = ErrorResponse(self._api, self._failed(error), record.id_headers, body_unread=unread)
        finally:
            self._service.open_requests.remove(record)
            self._service.metrics.record(
                record.api, record.model, record.outcome, record.stats, record.started, time.monotonic()
            )
            record.write(**self._log_fields())
        if failure and not self._begun:
            await failure(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send, client: Client) -> None:
        raise NotImplementedError

    def _failed(self, error: Exception) -> RequestError:
        return self._record.note_failure(error)

    def _log_fields(self) -> dict[str, object]:
        return {}
