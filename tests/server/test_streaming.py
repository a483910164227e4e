"""The races between a stream's keep-alive events and its first and last events."""

import asyncio
import time
from unittest import mock

from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.server.conversation import EventStream
from toolcall_proxy.server.middleware import RequestMiddleware

KEEP_ALIVE_INTERVAL = 0.02


def messages_sent_for(answer):
    answer.writer.begin.return_value, answer.writer.keep_alive.return_value = b"begin", b"keep-alive"
    answer.writer.write.return_value, answer.writer.end.return_value = b"token", b"end"
    sent = []

    async def send(message):
        sent.append(message)
        if message.get("body", b"").endswith(b"end"):  # The client is slow to read the last event.
            await asyncio.sleep(3 * KEEP_ALIVE_INTERVAL)

    async def run():
        requests = asyncio.Queue()
        requests.put_nowait({"type": "http.request"})
        app = RequestMiddleware(EventStream(answer, KEEP_ALIVE_INTERVAL), mock.Mock())
        with mock.patch("toolcall_proxy.server.middleware.RequestBody"):  # Its body then counts as received.
            await app({"type": "http", "method": "POST", "headers": []}, requests.get, send)

    asyncio.run(run())
    return sent


def test_a_failure_just_as_the_first_keep_alive_falls_due_keeps_its_status():
    async def prepare():
        time.sleep(KEEP_ALIVE_INTERVAL)  # This blocks the loop, so the keep-alive is due when the error is raised.
        raise RequestError("No.")

    start, body = messages_sent_for(mock.Mock(prepare=prepare))
    assert start["status"] == 400
    assert b"No." in body["body"]


def test_no_keep_alive_follows_the_last_event():
    async def run():
        yield 0, []

    answer = mock.Mock(prepare=mock.AsyncMock(), finish=mock.AsyncMock(), runner=mock.Mock(run=run))
    assert b"".join(message.get("body", b"") for message in messages_sent_for(answer)).endswith(b"tokenend")
