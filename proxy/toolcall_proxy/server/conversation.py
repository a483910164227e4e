"""Handles one request that holds a conversation, in any of the three APIs."""

import asyncio
from typing import NamedTuple

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from toolcall_proxy.apis.base import Api, Writer
from toolcall_proxy.captures import recording
from toolcall_proxy.captures.capture_file import Failure
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.generation.request import Caller, RequestRunner
from toolcall_proxy.models.served import ServedModel
from toolcall_proxy.server.access import Client
from toolcall_proxy.server.disconnect import cancel_on_disconnect
from toolcall_proxy.server.handler import Handler
from toolcall_proxy.server.reader import RequestReader
from toolcall_proxy.server.responses import json_response
from toolcall_proxy.server.service import Service
from toolcall_proxy.server.streaming import EventStream
from toolcall_proxy.server.tracing import trace_headers


class Route(NamedTuple):
    api: Api
    agent_mode: bool = False
    count_fields: Json | None = None  # set on a route that only counts tokens: the fields to send beside the count


class ConversationHandler(Handler):
    def __init__(self, service: Service, route: Route, request: Request, client: Client | None) -> None:
        super().__init__(service, request, client, route.api, route.api.name)
        self._route, self._stats = route, self._record.stats
        self._reader = RequestReader(service, route.api, request.headers, self._body)
        self._trace = {} if self._record.span else trace_headers(request.headers)
        self._model: ServedModel | None = None
        self._runner: RequestRunner | None = None
        self._error_message = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await super().__call__(scope, receive, send)
        settings, outcome = self._service.settings, self._record.outcome
        if self._runner and self._runner.recorded and settings.capture_dir:
            failure = None if outcome == self._stats.finish else Failure(outcome, self._error_message)
            await asyncio.to_thread(
                recording.save, settings.capture_dir, self._runner, failure, settings.max_capture_bytes
            )

    async def _answer(self, scope: Scope, receive: Receive, send: Send, client: Client) -> None:
        service, reader, record, body = self._service, self._reader, self._record, self._body
        await body.receive()
        await (cancel_on_disconnect(receive, self._read(client)) if body.large else self._read(client))
        self._model = model = await service.models.select(reader.chat.model)
        record.model = model.name
        chat = model.with_defaults(reader.chat, agent_mode=self._route.agent_mode)
        caller = Caller(client.owner, reader.session, service.turns, self._trace, record.span)
        held, captured = service.settings.max_call_characters, bool(service.settings.capture_dir)
        self._runner = runner = RequestRunner(
            model, chat, self._stats, caller, wait=model.wait(chat), max_held=held, large=body.large, record=captured
        )
        with service.reserve_streams(chat.n):
            if chat.stream and self._route.count_fields is None:
                await self._stream(runner, model)(scope, receive, send)
            else:
                answer = await cancel_on_disconnect(receive, self._whole(runner, model))
                record.status = 200
                await json_response(answer, headers=record.id_headers)(scope, receive, send)

    async def _read(self, client: Client) -> None:
        decoded = await self._body.decode()
        self._record.note_user(decoded)
        await self._reader.read(decoded, client.owner)

    async def _whole(self, runner: RequestRunner, model: ServedModel) -> Json:
        await runner.prepare()
        self._record.model = model.name  # it is unknown until the backend has answered once
        if self._route.count_fields is not None:
            count, self._record.outcome = await runner.count(), "counted"
            return self._route.count_fields | {"input_tokens": count}
        choices, writer = await runner.collect(), self._writer(runner, model)
        answer = writer.whole(choices)
        await self._finish(writer)
        return answer

    def _stream(self, runner: RequestRunner, model: ServedModel) -> EventStream:
        def make_writer() -> Writer:
            self._record.status = 200
            return self._writer(runner, model)

        async def ending(writer: Writer, error: Exception | None) -> bytes:
            if error:
                return writer.fail(self._failed(error))
            await self._finish(writer)
            return writer.end()

        interval = self._service.settings.keep_alive_interval
        return EventStream(runner, make_writer, ending, interval, self._record.id_headers)

    def _writer(self, runner: RequestRunner, model: ServedModel) -> Writer:
        writer = self._reader.writer(runner.chat, model)
        self._record.model, self._record.response_id = model.name, writer.id
        return writer

    async def _finish(self, writer: Writer) -> None:
        await self._reader.store(writer)
        self._record.outcome = str(self._stats.finish)

    def _failed(self, error: Exception) -> RequestError:
        error = super()._failed(error)
        if self._model and error.code == "backend_refused":  # the backend may no longer have this model
            self._model.http.health.mark_lost()
        self._error_message = error.message
        return error

    def _log_fields(self) -> dict[str, object]:
        stats = self._stats
        return {
            "first_token_ms": stats.first_token_at and round((stats.first_token_at - self._record.started) * 1000),
            "prompt_tokens": stats.usage.prompt,
            "cached": None if stats.cached_share is None else round(stats.cached_share, 3),
            "completion_tokens": stats.usage.completion,
            "calls": stats.calls,
            "again": ",".join(stats.causes) or None,
            "interventions": ",".join(f"{one.cause}:{one.outcome}:{one.tokens}" for one in stats.intervention_records)
            or None,
            "repairs": ",".join(stats.repairs) or None,
        }
