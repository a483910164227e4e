"""uvloop, changed to accept several connections in one iteration of the event loop."""

import socket
from typing import Any

import uvloop

_ACCEPTS_PER_ITERATION = 32


class Loop(uvloop.Loop):
    """libuv accepts one connection per listener in an iteration, and on a busy worker an iteration takes long.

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
            for _ in range(_ACCEPTS_PER_ITERATION - 1)
        ]
        return _Servers([first, *copies])


class _Servers:
    """Several listeners behind the part of asyncio's Server interface that uvicorn uses."""

    def __init__(self, servers: list[Any]) -> None:
        self._servers, self.sockets = servers, servers[0].sockets

    def close(self) -> None:
        for server in self._servers:
            server.close()

    async def wait_closed(self) -> None:
        for server in self._servers:
            await server.wait_closed()
