"""An answer as a stream of server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import cached_property

from sse_starlette.sse import AppStatus, EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from toolcall_proxy.apis.base import Writer
from toolcall_proxy.core.errors import OVERFLOW, RequestError
from toolcall_proxy.generation.request import RequestRunner

# On SIGTERM sse-starlette would end every stream at once, with no error. Service.drain lets them finish instead.
AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]

Ending = Callable[[Writer, Exception | None], Awaitable[bytes]]


class EventStream:
    """Runs a job and streams its events. `ending` returns the last bytes, given the failure if there was one.

    The headers wait for the backend's first event, or for the first keep-alive event. A failure before that is
    raised to the caller, so that it keeps its HTTP status.
    """

    def __init__(
        self,
        runner: RequestRunner,
        make_writer: Callable[[], Writer],
        ending: Ending,
        interval: float,
        headers: dict[str, str],
    ) -> None:
        self._runner, self._make_writer, self._ending = runner, make_writer, ending
        self._interval, self._headers = interval, headers
        self._head: Message = {}
        self._head_sent = False
        self._idle = False
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        self._keep_alive = asyncio.create_task(self._fill_silence())
        try:
            # The library's pings are off: they are comments, and some clients time out unless they get real events.
            await EventSourceResponse(self._frames(), headers=self._headers, ping=0)(scope, receive, self._forward)
        finally:
            self._keep_alive.cancel()

    @cached_property
    def _writer(self) -> Writer:
        """Made as late as possible, since the model's name may be unknown until its backend answers."""
        return self._make_writer()

    async def _frames(self) -> AsyncGenerator[bytes]:
        failure = None
        try:
            await self._runner.prepare()
            async with aclosing(self._runner.run()) as batches:
                first = await anext(batches)
                write = self._writer.write
                yield self._beginning() + write(*first)
                async for choice, events in batches:
                    if events:
                        yield write(choice, events)
        except Exception as error:
            overflow = isinstance(error, RequestError) and error.code == OVERFLOW
            if not self._started and not (overflow and self._writer.streams_overflow):
                self._keep_alive.cancel()  # the caller sends the error, with headers of its own
                raise
            failure = error
        last = self._beginning() + await self._ending(self._writer, failure)
        self._keep_alive.cancel()  # nothing may follow the last event, however long the client takes to read it
        yield last

    async def _fill_silence(self) -> None:
        """Send a keep-alive event if the stream is idle. Checking twice an interval needs no timer for each token."""
        while True:
            self._idle = True
            await asyncio.sleep(self._interval / 2)
            if self._idle and (body := self._beginning() + self._writer.keep_alive()):
                await self._forward({"type": "http.response.body", "body": body, "more_body": True})

    def _beginning(self) -> bytes:
        """The answer's opening events the first time, and nothing after that."""
        started, self._started = self._started, True
        return b"" if started else self._writer.begin()

    def _forward(self, message: Message) -> Awaitable[None]:
        """Send an ASGI message. This runs for every token, so it adds no coroutine of its own."""
        self._idle = False
        return self._send(message) if self._head_sent else self._hold_head(message)

    async def _hold_head(self, message: Message) -> None:
        """Hold the headers back until there is a body to send with them."""
        if message["type"] == "http.response.start":
            self._head = message
        else:
            self._head_sent = True
            await self._send(self._head)
            await self._send(message)
