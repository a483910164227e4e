"""Handles one request that holds a conversation, from reading its body to writing its log line."""

import asyncio
import logging
import re
import time
from typing import NamedTuple

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from proxy.core.errors import RequestError
from proxy.core.wire import Json
from proxy.dialects.base import Dialect, Writer, new_id
from proxy.generation import capturing
from proxy.generation.captures import Failure
from proxy.generation.job import Caller, Job
from proxy.generation.stats import RequestStats
from proxy.models.served import ServedModel
from proxy.server.access import authorized
from proxy.server.disconnect import cancel_on_disconnect
from proxy.server.logs import log_request
from proxy.server.reader import RequestReader
from proxy.server.responses import ErrorResponse, json_response
from proxy.server.service import Service
from proxy.server.streaming import EventStream

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


class Route(NamedTuple):
    dialect: Dialect
    agent_mode: bool = False
    count_fields: Json | None = None  # set on a route that only counts tokens: the fields to send beside the count


def request_id(request: Request) -> str:
    """The client's own id, if it is safe to put in a header, a log line and a file name. Otherwise a new one."""
    given = request.headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else new_id("req_")


def id_headers(id: str) -> dict[str, str]:
    """OpenAI's SDK reads the first, and Anthropic's the second."""
    return {"X-Request-Id": id, "Request-Id": id}


class RequestHandler(Response):
    """A response that does all its work when it is sent, so that one block owns the backend stream to the end."""

    def __init__(self, service: Service, route: Route, request: Request, owner: str | None) -> None:
        self.background = None
        self._service, self._route, self._dialect, self._owner = service, route, route.dialect, owner
        self._reader = RequestReader(service, route.dialect, request)
        self._stats = RequestStats(request_id(request))
        self._reply_headers = id_headers(self._stats.request_id)
        self._model: ServedModel | None = None
        self._job: Job | None = None
        self._outcome, self._status = "client_gone", 499
        self._error_message = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, failure = time.monotonic(), None
        try:
            await self._answer(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            unread = not self._reader.received
            failure = ErrorResponse(self._dialect, self._failed(error), self._reply_headers, body_unread=unread)
        finally:
            self._report(started)
        if failure:
            await failure(scope, receive, send)
        if self._job and self._job.recorded and (folder := self._service.settings.capture_dir):
            ending = None if self._outcome == self._stats.finish else Failure(self._outcome, self._error_message)
            await asyncio.to_thread(capturing.save, folder, self._job, ending, self._service.settings.max_capture_bytes)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, reader, owner = self._service, self._reader, authorized(self._owner)
        await reader.receive()
        await (cancel_on_disconnect(receive, reader.read(owner)) if reader.large else reader.read(owner))
        self._model = model = service.models.find(reader.chat.model)
        chat = model.with_defaults(reader.chat, agent_mode=self._route.agent_mode)
        caller = Caller(owner, reader.session, service.turns)
        held, record = service.settings.max_call_characters, bool(service.settings.capture_dir)
        self._job = job = Job(
            model, chat, self._stats, caller, wait=model.wait(chat), max_held=held, large=reader.large, record=record
        )
        with service.reserve_streams(chat.n):
            if chat.stream and self._route.count_fields is None:
                await self._stream(job, model)(scope, receive, send)
            else:
                answer = await cancel_on_disconnect(receive, self._whole(job, model))
                self._status = 200
                await json_response(answer, headers=self._reply_headers)(scope, receive, send)

    async def _whole(self, job: Job, model: ServedModel) -> Json:
        await job.prepare()
        if self._route.count_fields is not None:
            count, self._outcome = await job.count(), "counted"
            return self._route.count_fields | {"input_tokens": count}
        choices, writer = await job.collect(), self._reader.writer(model)
        answer = writer.whole(choices)
        await self._reader.store(writer)
        self._outcome = str(self._stats.finish)
        return answer

    def _stream(self, job: Job, model: ServedModel) -> EventStream:
        def make_writer() -> Writer:
            self._status = 200
            return self._reader.writer(model)

        async def ending(writer: Writer, error: Exception | None) -> bytes:
            if error:
                return writer.fail(self._failed(error))
            await self._reader.store(writer)
            self._outcome = str(self._stats.finish)
            return writer.end()

        return EventStream(job, make_writer, ending, self._service.settings.keep_alive_interval, self._reply_headers)

    def _failed(self, error: Exception) -> RequestError:
        if not isinstance(error, RequestError):
            log.error("request %s failed on a bug in the proxy", self._stats.request_id, exc_info=error)
            error = RequestError("The proxy failed; its log has the details", status=500, code="internal_error")
        if self._model and error.code == "backend_refused":  # the backend may no longer have this model
            self._model.http.health.mark_lost()
        self._outcome, self._status = error.code or "invalid_request", error.status
        self._error_message = error.message
        return error

    def _report(self, started: float) -> None:
        stats, ended, model = self._stats, time.monotonic(), self._model.name if self._model else ""
        self._service.metrics.record(self._dialect.name, model, self._outcome, stats, started, ended)
        log_request(
            id=stats.request_id,
            api=self._dialect.name,
            model=model,
            status=self._status,
            outcome=self._outcome,
            ms=round((ended - started) * 1000),
            first_token_ms=stats.first_token_at and round((stats.first_token_at - started) * 1000),
            prompt_tokens=stats.usage.prompt,
            cached=None if stats.cached_share is None else round(stats.cached_share, 3),
            completion_tokens=stats.usage.completion,
            calls=stats.calls,
            again=",".join(stats.causes) or None,
            interventions=",".join(f"{one.cause}:{one.outcome}:{one.tokens}" for one in stats.receipts) or None,
            repairs=",".join(stats.repairs) or None,
        )
