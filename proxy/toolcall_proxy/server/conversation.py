"""Answers a request that holds a conversation, in any of the three APIs: as JSON, or as server-sent events."""

import asyncio
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cached_property, partial
from typing import NamedTuple

from sse_starlette.sse import EventSourceResponse
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from toolcall_proxy.agents.interruptions import read_request
from toolcall_proxy.apis.base import Api, Writer, WriterFactory
from toolcall_proxy.apis.responses.store import ResponseStorage
from toolcall_proxy.captures import recording
from toolcall_proxy.captures.capture_file import Failure
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import OVERFLOW, RequestError
from toolcall_proxy.generation.request import Caller, RequestRunner
from toolcall_proxy.memory.turns import session_id
from toolcall_proxy.server.access import Client
from toolcall_proxy.server.http_io import cancel_on_disconnect, is_large, json_response
from toolcall_proxy.server.middleware import RequestRecord, RouteInfo, record_of
from toolcall_proxy.server.service import Service


class ConversationRoute(NamedTuple):
    path: str
    summary: str
    api: Api
    uses_storage: bool = False  # whether a request may refer to stored responses, and have its own response stored
    count_fields: Json | None = None  # On a route that only counts tokens, these fields are sent beside the count.
    agent_mode: bool = False


async def answer_conversation(
    service: Service, route: ConversationRoute, request: Request, client: Client | None
) -> Response:
    """The endpoint of every route that takes a conversation. RequestMiddleware handles whatever it raises."""
    record = record_of(request)
    owner = record.admit(RouteInfo("conversation", route.api.name, route.api), client).owner
    storage = ResponseStorage(service.responses(owner), service.settings.max_nesting) if route.uses_storage else None

    await record.body.receive()
    reading = _read(route.api, record, request.headers, owner, storage)
    if record.body.large:  # It is read in a thread, which should stop if the client leaves.
        reading = cancel_on_disconnect(request.receive, reading)
    body, chat, make_writer, session = await reading

    model = await service.models.select(chat.model)
    record.served_model, record.model = model, model.name
    chat = model.with_defaults(chat, agent_mode=route.agent_mode)
    runner = RequestRunner(
        model,
        chat,
        record.stats,
        Caller(owner, session, service.turns, {} if record.span else record.trace_headers, record.span),
        wait=model.wait(chat),
        max_held=service.settings.max_call_characters,
        large=record.body.large,
        record=bool(service.settings.capture_dir),
    )
    if service.settings.capture_dir:
        record.after_response = partial(_save_capture, service, request.scope["path"], route.api, body, runner)
    del body  # Without a capture, nothing needs it while the answer is generated.
    record.resources.enter_context(service.reserve_streams(chat.n))
    if route.count_fields is None:
        record.resources.enter_context(service.warmer.serving(runner, session))
    else:
        record.resources.enter_context(service.warmer.occupying(model.http.address))

    answer = Answer(record, runner, make_writer, storage)
    if route.count_fields is not None:
        count = await cancel_on_disconnect(request.receive, answer.count_prompt_tokens())
        return json_response(route.count_fields | {"input_tokens": count})
    if chat.stream:
        return EventStream(answer, service.settings.keep_alive_interval)
    return json_response(await cancel_on_disconnect(request.receive, answer.collect()))


class Answer:
    """Joins the runner that generates an answer to the writer that puts the answer in the shape of the client's API."""

    def __init__(
        self,
        record: RequestRecord,
        runner: RequestRunner,
        make_writer: WriterFactory,
        storage: ResponseStorage | None,
    ) -> None:
        self.record, self.runner = record, runner
        self._make_writer, self._storage = make_writer, storage

    @cached_property
    def writer(self) -> Writer:
        """The writer is made as late as possible, since the model's name may be unknown until its backend answers."""
        chat, model = self.runner.chat, self.runner.model
        writer = self._make_writer(chat, chat.adapter or model.name, model.settings)
        self.record.model, self.record.response_id = model.name, writer.id
        if self._storage:
            self._storage.announce(writer)
        return writer

    async def prepare(self) -> None:
        """Wait for the model, which also settles its name, and render the prompt."""
        await self.runner.prepare()
        self.record.model = self.runner.model.name

    async def count_prompt_tokens(self) -> int:
        await self.prepare()
        count = await self.runner.count()
        self.record.outcome = "counted"
        return count

    async def collect(self) -> Json:
        """Generate the body of a non-streaming response."""
        await self.prepare()
        choices = await self.runner.collect()
        body = self.writer.response_body(choices)
        await self.finish()
        return body

    async def finish(self) -> None:
        """Store a completed answer. This comes before its end is sent, since the client may then refer to it."""
        if self._storage:
            await self._storage.save(self.writer)
        self.record.outcome = str(self.record.stats.finish)


class EventStream(EventSourceResponse):
    """Streams an answer, and fills silences with keep-alive events.

    Nothing is written until the backend's first event or the first keep-alive event. A failure before then is raised,
    so that it keeps its HTTP status. A later failure is written as the stream's last event.

    sse-starlette's own pings are off. It lets other tasks run between building a ping and sending it, so a ping could
    arrive after the last event, or out of order in an API whose events are numbered.
    """

    def __init__(self, answer: Answer, keep_alive_interval: float) -> None:
        # With no grace period, sse-starlette would end the stream on SIGTERM, at once and with no error.
        super().__init__(self._events(), ping=0, shutdown_grace_period=math.inf)
        self._answer, self._keep_alive_interval = answer, keep_alive_interval
        self._has_begun = False
        self._is_idle = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        self._keep_alive = asyncio.create_task(self._fill_silence())
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._keep_alive.cancel()

    async def _events(self) -> AsyncGenerator[bytes]:
        answer, failure = self._answer, None
        try:
            await answer.prepare()
            async with aclosing(answer.runner.run()) as source:
                choice, events = await anext(source)
                write, send = answer.writer.write, self._send
                self._is_idle = False
                yield self._opening_events() + write(choice, events)
                async for choice, events in source:
                    # The client has left. anyio cannot cancel a task whose next read is always ready.
                    if not self.active:
                        return
                    if events:
                        self._is_idle = False
                        # For each event that it is given, sse-starlette opens a cancel scope. That would be a sixth of
                        # a token's cost, so the events between the first and the last go straight to the server.
                        await send({"type": "http.response.body", "body": write(choice, events), "more_body": True})
        except Exception as error:
            is_overflow = isinstance(error, RequestError) and error.code == OVERFLOW
            if not self._has_begun and not (is_overflow and answer.writer.streams_overflow):
                self._keep_alive.cancel()  # A keep-alive event would commit the response to status 200.
                raise
            failure = error
        last = self._opening_events()
        if failure:
            last += answer.writer.fail(answer.record.note_failure(failure))
        else:
            await answer.finish()
            last += answer.writer.end()
        self._keep_alive.cancel()  # Nothing may follow the last event, however long the client takes to read it.
        yield last

    async def _fill_silence(self) -> None:
        """Send keep-alive events while the stream is idle. Checking twice an interval saves a timer for each token."""
        while True:
            self._is_idle = True
            await asyncio.sleep(self._keep_alive_interval / 2)
            if self._is_idle and (body := self._opening_events() + self._answer.writer.keep_alive()):
                await self._send({"type": "http.response.body", "body": body, "more_body": True})

    def _opening_events(self) -> bytes:
        """Return the events that open the stream on the first call, and nothing after that."""
        if self._has_begun:
            return b""
        self._has_begun = True
        return self._answer.writer.begin(self._answer.runner.estimate_prompt_tokens())


async def _read(
    api: Api, record: RequestRecord, headers: Headers, owner: str, storage: ResponseStorage | None
) -> tuple[Json, Chat, WriterFactory, str]:
    """Read the received body, with any stored items that it refers to. The string returned is the session's id."""
    body = await record.body.decode()
    record.note_user(body)
    if storage:
        body = await storage.load(body)
        record.body.large |= is_large(storage.encoded_history)

    def read() -> tuple[Json, Chat, WriterFactory, str]:
        chat, make_writer = read_request(api, body, storage.decode_history() if storage else ())
        return body, chat, make_writer, session_id(owner, headers, body.get("prompt_cache_key"), chat)

    return await record.body.compute(read)


async def _save_capture(
    service: Service, path: str, api: Api, body: Json, runner: RequestRunner, record: RequestRecord
) -> None:
    settings = service.settings
    if runner.recorded and settings.capture_dir:
        failure = None if record.outcome == record.stats.finish else Failure(record.outcome, record.error_message or "")
        exchange = recording.Exchange(path, api, body, record.response_id, failure)
        await asyncio.to_thread(recording.save, settings.capture_dir, runner, exchange, settings.max_capture_bytes)
