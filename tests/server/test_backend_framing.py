"""A backend whose HTTP framing breaks in the middle of a body."""

import asyncio

import pytest

from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.errors import RequestError


@pytest.mark.parametrize("pause", [None, 0, 0.05], ids=["with the headers", "just after them", "later"])
def test_a_garbled_chunk_is_an_error_and_not_an_endless_wait(pause):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n")
        if pause is not None:
            await asyncio.sleep(pause)
        writer.write(b"not a chunk's length\r\n")
        await reader.read()
        writer.close()

    async def ask():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server, asyncio.timeout(5):
            http = Http(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None, 5, 5)
            try:
                await http.json("/v1/models")
            finally:
                await http.close()

    with pytest.raises(RequestError) as raised:
        asyncio.run(ask())
    assert raised.value.code == "backend_stream_broken"
