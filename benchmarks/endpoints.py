"""The two servers beside the proxies: python -m benchmarks.endpoints backend PORT, or relay PORT BACKEND_PORT

The backend streams tokens that carry their time of sending. A request's text chooses how: `burst N` sends N at once,
`paced N` one every 20 ms, and `held N` one for each GET /step. The relay copies bytes, and parses nothing.
"""

import asyncio
import itertools
import json
import re
import sys
import time

import httptools
import uvloop

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_LISTING = json.dumps({"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 1 << 20}]}).encode()
_slots = itertools.cycle(range(20))


def _event(chat: bool, text: str, finish: str | None) -> bytes:
    choice = {
        "index": 0,
        **({"delta": {"content": text}} if chat else {"text": text}),
        "logprobs": None,
        "finish_reason": finish,
    }
    kind = "chat.completion.chunk" if chat else "text_completion"
    return (
        b"data: %b\n\n"
        % json.dumps(
            {"id": "cmpl-" + "0" * 32, "object": kind, "created": 1, "model": "m", "choices": [choice]}
        ).encode()
    )


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


# For each of the two routes: a token's bytes, with a place for the time, and the stream's end.
_SHAPES = {
    chat: (
        _chunk(_event(chat, " ~" + "T" * 16, None)).replace(b"T" * 16, b"%016d"),
        _chunk(_event(chat, "", "stop") + b"data: [DONE]\n\n") + _chunk(b""),
    )
    for chat in (False, True)
}


class Backend(asyncio.Protocol):
    def __init__(self, held: set["Backend"]) -> None:
        self._held, self._parser, self._request = held, httptools.HttpRequestParser(self), b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, data):
        self._request += data

    on_url = on_body

    def on_message_complete(self):
        request, self._request = self._request, b""
        order = re.search(rb"(burst|paced|held) (\d+)", request)
        if not order:
            for stream in [*self._held] if request == b"/step" else ():
                stream.send(1)
            head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(_LISTING)
            self._transport.write(head + _LISTING)
            return
        (self._token, self._end), self._left = _SHAPES[request.startswith(b"/v1/chat")], int(order[2])
        self._transport.write(_HEAD)
        if order[1] == b"held":
            self._held.add(self)
        if order[1] == b"paced":  # streams take turns, so that they do not all send in one instant
            asyncio.get_running_loop().call_later(next(_slots) / 1000, self._pace)
        else:
            self.send(self._left if order[1] == b"burst" else 1)

    def send(self, count: int) -> None:
        self._left = 0 if self._transport.is_closing() else self._left - count
        if not self._transport.is_closing():
            self._transport.write(
                self._token % (time.monotonic_ns() // 1000) * count + (b"" if self._left else self._end)
            )
        if not self._left:
            self._held.discard(self)

    def _pace(self) -> None:
        self.send(1)
        if self._left:
            asyncio.get_running_loop().call_later(0.02, self._pace)


class Relay(asyncio.Protocol):
    """One end of a pair. The client's end dials the backend, and keeps what comes until that is done."""

    def __init__(self, other: asyncio.Transport | int) -> None:
        self._other, self._early = other, b""

    def connection_made(self, transport):
        if isinstance(self._other, int):
            self._dialing = asyncio.ensure_future(self._dial(transport, self._other))

    async def _dial(self, transport, port):
        self._other, _ = await asyncio.get_running_loop().create_connection(lambda: Relay(transport), "127.0.0.1", port)
        self._other.write(self._early)

    def data_received(self, data):
        if isinstance(self._other, int):
            self._early += data
        elif not self._other.is_closing():
            self._other.write(data)

    def connection_lost(self, error):
        if not isinstance(self._other, int):
            self._other.close()


async def main(role: str, port: str, backend_port: str = "0") -> None:
    held: set[Backend] = set()
    protocol = (lambda: Backend(held)) if role == "backend" else (lambda: Relay(int(backend_port)))
    await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", int(port), backlog=4096)
    await asyncio.sleep(3600)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
