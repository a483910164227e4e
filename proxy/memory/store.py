"""Bytes under keys, for a lifetime that each reading renews."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class StoreDown(Exception):
    """The message holds no address and no secret."""


class EntryTooLarge(Exception):
    """These entries would push out most of the others."""


class Store(Protocol):
    """Each method but `close` may raise StoreDown."""

    async def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    async def put(self, entries: Mapping[str, bytes]) -> None:
        """All or none. Once it returns, they outlive this process, if the store does. May raise TooLarge."""

    async def delete(self, keys: Sequence[str]) -> None: ...

    async def close(self) -> None: ...
