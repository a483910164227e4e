"""Shares the `memory` store between workers. Their parent process holds it, so users' text never reaches a disk."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from toolcall_proxy.memory.store import NoRoom, Store, StoreDown

SCHEME = "parent://"


@contextlib.contextmanager
def serve_to_workers(store: Store, socket_path: str) -> Iterator[str]:
    """Serve the store on a Unix socket, and yield the `store` setting with which workers reach it.

    The socket's folder must be private.
    """

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve_worker, args=[listener.accept()], daemon=True).start()

    def serve_worker(worker: Connection) -> None:
        with worker, contextlib.suppress(OSError, EOFError):
            while True:
                method, arguments = worker.recv()
                try:
                    worker.send(getattr(store, method)(*arguments))
                except (NoRoom, StoreDown) as error:
                    worker.send(error)

    with Listener(socket_path, backlog=128) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield SCHEME + socket_path


class ParentStoreClient:
    """A worker's Store, which forwards each call to the parent process over a pooled connection."""

    def __init__(self, location: str) -> None:
        self._path, self._idle = location.removeprefix(SCHEME), list[Connection]()

    def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        return list(self._call("get", owner, keys))

    def put(self, owner: str, group: str, entries: Mapping[str, bytes]) -> int:
        return int(self._call("put", owner, group, entries))

    def delete(self, owner: str, keys: Sequence[str]) -> bool:
        return bool(self._call("delete", owner, keys))

    def close(self) -> None:
        self._idle.clear()

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            try:
                parent = self._idle.pop()
            except IndexError:
                parent = Client(self._path)
            parent.send((method, arguments))
            result = parent.recv()
        except (OSError, EOFError) as error:
            raise StoreDown(type(error).__name__) from error
        self._idle.append(parent)
        if isinstance(result, Exception):
            raise result
        return result
