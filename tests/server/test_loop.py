"""The event loop that the workers run on."""

import asyncio
import socket
from contextlib import ExitStack

import pytest

from toolcall_proxy.server.loop import Loop


def test_waiting_connections_are_accepted_within_a_few_turns_and_closing_stops_every_listener():
    accepted = []

    class Counting(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport)
            transport.close()

    async def serve():
        server = await asyncio.get_running_loop().create_server(Counting, "127.0.0.1", 0, backlog=128)
        address = server.sockets[0].getsockname()
        with ExitStack() as clients:
            for _ in range(100):
                clients.enter_context(socket.create_connection(address))
            for _ in range(10):
                await asyncio.sleep(0)
        server.close()
        await server.wait_closed()
        return address

    with asyncio.Runner(loop_factory=Loop) as runner:
        address = runner.run(serve())
        assert len(accepted) == 100
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
