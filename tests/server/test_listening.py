"""The sockets on which a worker accepts connections."""

import asyncio
import socket
from contextlib import ExitStack

import httpx
import pytest
import uvloop

from examples.local import processes
from toolcall_proxy.server.run import with_duplicates


def test_waiting_connections_are_accepted_within_a_few_iterations_of_the_loop():
    accepted = []

    class Counting(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport)
            transport.close()

    async def serve():
        loop, sockets = asyncio.get_running_loop(), with_duplicates([socket.create_server(("127.0.0.1", 0))])
        address = sockets[0].getsockname()
        with ExitStack() as stack:
            for listener in sockets:
                stack.callback((await loop.create_server(Counting, sock=listener, backlog=128)).close)
            for _ in range(100):
                stack.enter_context(socket.create_connection(address))
            for _ in range(10):
                await asyncio.sleep(0)

    uvloop.run(serve())
    assert len(accepted) == 100


@pytest.mark.slow
def test_a_host_name_is_served_until_the_proxy_stops(backend):
    with processes.proxy("--backend-url", backend.url, "--host", "localhost") as server:
        assert httpx.get(f"http://localhost:{server.port}/health", trust_env=False).status_code == 200
        server.process.terminate()
        assert server.process.wait(10) == 0
        assert "Traceback" not in server.log
    with socket.socket() as client:
        assert client.connect_ex(("127.0.0.1", server.port)) != 0
