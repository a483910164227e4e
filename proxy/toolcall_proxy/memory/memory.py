"""Reads and writes typed values in the store that --store names. A failing store delays a request only briefly."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from toolcall_proxy.memory.sqlite import IN_PROCESS, PARENT_SCHEME, ParentStoreClient, Sqlite
from toolcall_proxy.memory.store import NoRoom, Store, StoreDown, pack, unpack

log = logging.getLogger(__name__)
T = TypeVar("T")

_TIMEOUT_SECONDS = 3.0
# After a failure the store is not used for this long, so that not every request has to wait for the timeout.
_PAUSE_SECONDS = 2.0
_THREADS = 8


def open_store(location: str, lifetime: float, max_bytes: int) -> Store | None:
    """Open the store at `location`, which is the value of the setting `store`. Return None if that is "off"."""
    if location == "off":
        return None
    if location.startswith(PARENT_SCHEME):
        return ParentStoreClient(location)
    if location.startswith(("redis://", "rediss://")):
        from toolcall_proxy.memory.valkey import Valkey  # Importing its client costs start-up time and memory.

        return Valkey(location, lifetime)
    return Sqlite(IN_PROCESS if location == "memory" else location, lifetime, max_bytes)


class Memory:
    """An asynchronous front for a Store, which adds encoding, a timeout, and a pause after each failure.

    In every method, `owner` stands for the API key. Reading and deleting may raise StoreDown.
    """

    def __init__(
        self,
        store: Store | None,
        on_failure: Callable[[], object] = lambda: None,
        on_evictions: Callable[[int], object] = lambda count: None,
    ) -> None:
        self._store, self._on_failure, self._on_evictions = store, on_failure, on_evictions
        # A store in this process never waits for I/O, and using a thread would cost more than the operation itself.
        in_process = isinstance(store, Sqlite) and store.path == IN_PROCESS
        self._threads = None if in_process else ThreadPoolExecutor(_THREADS, "store")
        # Each operation has its own pause, as an end time and a cause, because a full disk can still be read.
        self._pauses: dict[str, tuple[float, str]] = {}

    @property
    def on(self) -> bool:
        return self._store is not None

    async def read(self, owner: str, keys: Sequence[str], kind: type[T]) -> list[T | None]:
        """Return each key's value, or None if it is unknown, expired or damaged."""
        if not (store := self._store) or not keys:
            return [None] * len(keys)
        found = await self._run("read", lambda: store.get(owner, keys))
        return [None if entry is None else unpack(entry, kind) for entry in found]

    async def write(self, owner: str, group: str, values: Mapping[str, object]) -> bool:
        """Store the values in one group, and return whether that succeeded."""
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
        """Delete these entries with their groups, and return whether any of them existed."""
        if not (store := self._store):
            return False
        return await self._run("delete", lambda: store.delete(owner, keys))

    async def close(self) -> None:
        if self._store:
            await asyncio.to_thread(self._store.close)
        if self._threads:
            self._threads.shutdown(wait=False)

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
