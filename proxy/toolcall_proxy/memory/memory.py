"""Typed values in the store that --store names. A store that fails never holds a request up for long."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from toolcall_proxy.memory import shared
from toolcall_proxy.memory.sqlite import IN_PROCESS, Sqlite
from toolcall_proxy.memory.store import NoRoom, Store, StoreDown, pack, unpack

log = logging.getLogger(__name__)
T = TypeVar("T")

_TIMEOUT_SECONDS = 3.0
_PAUSE_SECONDS = 2.0  # After a failure the store is left alone, so that not every request waits for its timeout.
_THREADS = 8


def open_store(place: str, lifetime: float, max_bytes: int) -> Store | None:
    """`place` is the setting `store`."""
    if place == "off":
        return None
    if place.startswith(shared.SCHEME):
        return shared.ParentsStore(place)
    if place.startswith(("redis://", "rediss://")):
        from toolcall_proxy.memory.valkey import Valkey  # Importing its client costs start-up time and memory.

        return Valkey(place, lifetime)
    return Sqlite(IN_PROCESS if place == "memory" else place, lifetime, max_bytes)


class Memory:
    """`owner` stands for the API key. Reading and deleting may raise StoreDown."""

    def __init__(
        self,
        store: Store | None,
        on_failure: Callable[[], object] = lambda: None,
        on_evictions: Callable[[int], object] = lambda count: None,
    ) -> None:
        self._store, self._on_failure, self._on_evictions = store, on_failure, on_evictions
        # A store in this process waits for nothing, and a thread would cost more than its work does.
        in_process = isinstance(store, Sqlite) and store.path == IN_PROCESS
        self._threads = None if in_process else ThreadPoolExecutor(_THREADS, "store")
        # The end of each pause, and its cause. They are kept by operation, since a full disk can still be read.
        self._pauses: dict[str, tuple[float, str]] = {}

    @property
    def on(self) -> bool:
        return self._store is not None

    async def read(self, owner: str, keys: Sequence[str], kind: type[T]) -> list[T | None]:
        """None for what is unknown, has expired or is damaged."""
        if not (store := self._store) or not keys:
            return [None] * len(keys)
        found = await self._run("read", lambda: store.get(owner, keys))
        return [None if entry is None else unpack(entry, kind) for entry in found]

    async def write(self, owner: str, group: str, values: Mapping[str, object]) -> bool:
        """Gives whether they are stored."""
        if not (store := self._store):
            return False
        entries = {key: pack(value) for key, value in values.items()}
        try:
            self._on_evictions(await self._run("write", lambda: store.put(owner, group, entries)))
        except StoreDown:
            return False
        except NoRoom:
            log.warning("the store has no room for %d bytes", sum(map(len, entries.values())))
            self._on_failure()
            return False
        return True

    async def delete(self, owner: str, keys: Sequence[str]) -> bool:
        """Gives whether any was there."""
        if not (store := self._store):
            return False
        return await self._run("delete", lambda: store.delete(owner, keys))

    async def close(self) -> None:
        if self._store:
            await asyncio.to_thread(self._store.close)

    async def _run(self, operation: str, work: Callable[[], T]) -> T:
        if (pause := self._pauses.get(operation)) and time.monotonic() < pause[0]:
            raise StoreDown(pause[1])
        try:
            if self._threads:
                running = asyncio.get_running_loop().run_in_executor(self._threads, work)
                result = await asyncio.wait_for(running, _TIMEOUT_SECONDS)
            else:
                result = work()
        except (StoreDown, TimeoutError) as error:
            cause = str(error) or "it is too slow"
            if operation not in self._pauses:
                log.warning(
                    "the store failed at a %s: %s", operation, "; ".join([cause, *getattr(error, "__notes__", ())])
                )
            self._pauses[operation] = time.monotonic() + _PAUSE_SECONDS, cause
            self._on_failure()
            raise StoreDown(cause) from error
        self._pauses.pop(operation, None)
        return result
