"""The two kinds of HTTP response: JSON, and a stream of server-sent events."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from sse_starlette.sse import EventSourceResponse
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from proxy.core.errors import RequestError
from proxy.dialects.base import Dialect, Writer, encode
from proxy.generation.job import Job
from proxy.server.disconnect import cancel_on_disconnect

Ending = Callable[[Writer, Exception | None], Awaitable[bytes]]


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def error_response(dialect: Dialect, error: RequestError, headers: dict[str, str] | None = None) -> Response:
    headers = dict(headers or {})
    if error.status in (408, 429, 502, 503, 504) and error.code != "backend_unauthorized":
        headers["Retry-After"] = str(error.retry_after)
    if error.status in (408, 413) or error.code == "shutting_down":
        headers["Connection"] = "close"
    return json_response(dialect.error(error), error.status, headers)


class EventStream(EventSourceResponse):
    """The head waits for the backend's first event, so that its errors keep their status; but for one interval at most.

    `ending` gives the last bytes, after a failure or none.
    """

    def __init__(
        self, job: Job, make_writer: Callable[[], Writer], ending: Ending, interval: float, headers: dict[str, str]
    ) -> None:
        self._make_writer, self._silent = make_writer, False
        self._writer: Writer | None = None  # made late, since a model's name may come with its backend
        self._head: Message | None = None
        self._frames = self._write(job, ending)
        super().__init__(self._frames, headers=headers, ping=interval)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Without the base class's task groups, which are a third of a small request's cost."""
        self._send = send
        try:
            # Looking twice an interval keeps every silence shorter than one, with no timer to reset for each token.
            await cancel_on_disconnect(
                receive, self._stream_response(self._hold_head), self._fill, self.ping_interval / 2
            )
        finally:
            await self._frames.aclose()

    def _send_with_timeout(self, send: Send, message: Message) -> Awaitable[None]:  # type: ignore[override]
        """Its cancel scope round each send adds a third to a token's cost, and no timeout is set."""
        self._silent = False
        return self._with_head(message) if self._head else self._send(message)

    async def _hold_head(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._head = message
        else:
            await self._send(message)

    async def _with_head(self, message: Message) -> None:
        head, self._head = self._head, None
        if head:
            await self._send(head)
        await self._send(message)

    async def _write(self, job: Job, ending: Ending) -> AsyncGenerator[bytes]:
        failure = None
        try:
            await job.prepare()
            async with aclosing(job.run()) as batches:
                first = await anext(batches)
                writer, beginning = self._begin()
                yield beginning + writer.write(*first)
                async for choice, events in batches:
                    if events:
                        yield writer.write(choice, events)
        except Exception as error:
            if not self._writer and not job.chat.streams(error):
                raise
            failure = error
        writer, beginning = self._begin()
        yield beginning + await ending(writer, failure)

    async def _fill(self) -> None:
        """A silence, with the dialect's own event, since some clients do not count comments as life."""
        silent, self._silent = self._silent, True
        if silent:
            writer, beginning = self._begin()
            body = beginning + writer.keep_alive()
            await self._with_head({"type": "http.response.body", "body": body, "more_body": True})

    def _begin(self) -> tuple[Writer, bytes]:
        """The bytes are empty if the answer has begun before."""
        if self._writer:
            return self._writer, b""
        self._writer = self._make_writer()
        return self._writer, self._writer.begin()
