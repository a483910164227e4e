"""Values in a store: apart for each API key, with a version and a checksum, and never in a request's way."""

import asyncio
import logging
import time
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

import msgspec

from proxy.core.errors import SetupError
from proxy.memory.sqlite import IN_PROCESS, Sqlite
from proxy.memory.store import EntryTooLarge, Store, StoreDown

log = logging.getLogger(__name__)
T = TypeVar("T")

_VERSION = b"\x01"
_SECONDS = 3.0  # for one use of the store
_REST_SECONDS = 2.0  # after a failure, so that not every request waits for the next


def open_store(place: str, lifetime: float, max_bytes: int) -> Store | None:
    """`place` is the value of --store."""
    if place == "off":
        return None
    if place == "memory":
        return Sqlite(IN_PROCESS, lifetime, max_bytes)
    scheme, is_url, rest = place.partition("://")
    if not is_url:
        (store := Sqlite(place, lifetime, max_bytes)).check()
        return store
    if scheme.lower() not in ("redis", "rediss"):
        raise SetupError("store: expected memory, off, the path of an SQLite file, or a redis:// or rediss:// URL")
    from proxy.memory.valkey import Valkey  # its client costs start-up time and memory

    return Valkey(f"{scheme.lower()}://{rest}", lifetime)


class Memory:
    """`owner` stands for the API key. Reading and deleting raise StoreDown."""

    def __init__(self, store: Store | None, on_failure: Callable[[], object] = lambda: None) -> None:
        self._store, self._on_failure = store, on_failure
        self._resting: dict[str, tuple[float, StoreDown]] = {}  # by kind of use, since a full store can still be read

    @property
    def on(self) -> bool:
        return self._store is not None

    async def read(self, owner: str, keys: Sequence[str], kind: type[T]) -> list[T | None]:
        """None for what is unknown, has expired or is damaged."""
        if not (store := self._store) or not keys:
            return [None] * len(keys)
        found = await self._using("read", lambda: store.get([f"{owner}:{key}" for key in keys]))
        return [None if data is None else _unpacked(data, kind) for data in found]

    async def write(self, owner: str, values: Mapping[str, object]) -> bool:
        """Whether they are stored."""
        if not (store := self._store):
            return False
        try:
            await self._using(
                "write", lambda: store.put({f"{owner}:{key}": _packed(one) for key, one in values.items()})
            )
        except (StoreDown, EntryTooLarge):
            return False
        return True

    async def delete(self, owner: str, keys: Sequence[str]) -> None:
        if store := self._store:
            await self._using("delete", lambda: store.delete([f"{owner}:{key}" for key in keys]))

    async def close(self) -> None:
        if self._store:
            await self._store.close()

    async def _using(self, use: str, work: Callable[[], Awaitable[T]]) -> T:
        if (resting := self._resting.get(use)) and time.monotonic() < resting[0]:
            raise StoreDown(*resting[1].args)
        try:
            async with asyncio.timeout(_SECONDS):
                result = await work()
        except (StoreDown, TimeoutError) as error:
            down = StoreDown(str(error) or "it is too slow")
            if not resting:
                log.warning("the store failed at a %s: %s", use, down)
            self._resting[use] = time.monotonic() + _REST_SECONDS, down
            self._on_failure()
            raise down from error
        self._resting.pop(use, None)
        return result


def _packed(value: object) -> bytes:
    data = msgspec.json.encode(value)
    return _VERSION + zlib.crc32(data).to_bytes(4) + data


def _unpacked(entry: object, kind: type[T]) -> T | None:
    try:
        if isinstance(entry, bytes) and entry[:5] == _VERSION + zlib.crc32(data := memoryview(entry)[5:]).to_bytes(4):
            return msgspec.json.decode(data, type=kind)
    except msgspec.MsgspecError:
        pass
    log.warning("an entry of the store is damaged, or of a later release, and is taken as missing")
    return None
