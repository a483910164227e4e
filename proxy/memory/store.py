"""The contract of a store.

An entry is bytes under a key. It belongs to one owner, which stands for an API key, and to one group. A group's entries
are renewed, expired, evicted and deleted together. A full store evicts the least recently used group of the owner that
holds the most.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

# A group is kept this share of its lifetime longer, so that a read need not renew what was renewed just before.
GRACE = 0.01
ENTRY_OVERHEAD = 300  # about the bytes that a store needs for an entry beside its value


class StoreDown(Exception):
    """The message goes to clients, so it holds no address and no secret. Notes go only to the log."""


class NoRoom(Exception):
    """The entries would take too much of the store, or push out those of an owner that holds less."""


class Store(Protocol):
    """The methods block, may be called from any thread, and may raise StoreDown."""

    def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        """Reading an entry renews its group."""

    def put(self, owner: str, group: str, entries: Mapping[str, bytes]) -> int:
        """Add all the entries to the group, or none. Gives the number of groups evicted. May raise NoRoom."""

    def delete(self, owner: str, keys: Sequence[str]) -> bool:
        """Erase these entries with their groups. Gives whether there were any."""

    def close(self) -> None: ...


def stored_size(entries: Mapping[str, bytes], at_most: float) -> int:
    size = sum(len(value) + ENTRY_OVERHEAD for value in entries.values())
    if size > at_most:
        raise NoRoom
    return size
