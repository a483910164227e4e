"""uvloop, made to accept more than one connection in a turn."""

import socket
from typing import Any

import uvloop

_ACCEPTS_PER_TURN = 32


class Loop(uvloop.Loop):
    """libuv accepts one connection for each listener in a turn, and a busy worker's turn serves all its streams.

    New clients and health probes would then queue for minutes, so each socket is listened on several times over.
    """

    async def create_server(self, protocol_factory: Any, *args: Any, **options: Any) -> Any:
        create = super().create_server
        first: Any = await create(protocol_factory, *args, **options)
        copies = [
            await create(
                protocol_factory,
                sock=socket.fromfd(one.fileno(), one.family, one.type),
                backlog=options.get("backlog", 100),
                ssl=options.get("ssl"),
            )
            for one in first.sockets
            for _ in range(_ACCEPTS_PER_TURN - 1)
        ]
        return _Servers([first, *copies])


class _Servers:
    """As much of a server as uvicorn uses."""

    def __init__(self, servers: list[Any]) -> None:
        self._servers, self.sockets = servers, servers[0].sockets

    def close(self) -> None:
        for server in self._servers:
            server.close()

    async def wait_closed(self) -> None:
        for server in self._servers:
            await server.wait_closed()
