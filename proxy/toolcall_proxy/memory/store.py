"""The interface of a store, and the encoding and grouping of its entries.

An entry is bytes under a key. It belongs to one owner, which stands for an API key, and to one group. A group's entries
are renewed, expired, evicted and deleted together. A full store evicts the least recently used group of the owner that
holds the most bytes.
"""

import logging
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import msgspec

from toolcall_proxy.core.chat import Call
from toolcall_proxy.core.client_json import Json

# A group is kept longer than its lifetime by this fraction, so that a read need not renew a recently renewed group.
GRACE = 0.01
ENTRY_OVERHEAD = 300  # About this many bytes are needed for an entry besides its value.

log = logging.getLogger(__name__)
T = TypeVar("T")

_VERSION = b"\x01"


class StoreDown(Exception):
    """The store cannot be used.

    The message goes to clients, so it must contain no address or secret. The exception's notes go only to the log.
    """


class NoRoom(Exception):
    """The entries would take too much of the store, or would evict those of an owner that holds less."""


class Store(Protocol):
    """A key-value store. Its methods block, may be called from any thread, and may raise StoreDown."""

    def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        """Return each key's value, or None if it is missing. Reading an entry renews its group."""

    def put(self, owner: str, group: str, entries: Mapping[str, bytes]) -> int:
        """Add all the entries to the group, or none. Return the number of groups evicted. May raise NoRoom."""

    def delete(self, owner: str, keys: Sequence[str]) -> bool:
        """Erase these entries and the rest of their groups. Return whether any of them existed."""

    def close(self) -> None: ...


def stored_size(entries: Mapping[str, bytes], at_most: float) -> int:
    """Return the bytes that the entries take in a store. Raise NoRoom if that exceeds `at_most`."""
    size = sum(len(value) + ENTRY_OVERHEAD for value in entries.values())
    if size > at_most:
        raise NoRoom
    return size


def pack(value: object) -> bytes:
    """Encode a value as a version byte, a CRC-32 checksum, and JSON."""
    data = msgspec.json.encode(value)
    return _VERSION + zlib.crc32(data).to_bytes(4) + data


def unpack(entry: object, kind: type[T]) -> T | None:
    """Decode what `pack` encoded. Return None if the entry is damaged or has another version."""
    try:
        if isinstance(entry, bytes) and entry[:5] == _VERSION + zlib.crc32(data := memoryview(entry)[5:]).to_bytes(4):
            return msgspec.json.decode(data, type=kind)
    except msgspec.MsgspecError:
        pass
    log.warning("an entry of the store is damaged, or of a later release, and is taken as missing")
    return None


def turn_group(call_ids: Iterable[str]) -> str:
    """Return the group name of the remembered turn that made these calls."""
    return f"calls:{min(call_ids)}"


def response_group(id: str, output: list[Json]) -> str:
    """Return a response's group name. A response that made calls joins the group of its remembered turn."""
    call_ids = [Call(item["call_id"], "", "").own_id for item in output if "call_id" in item]
    return turn_group(call_ids) if call_ids and all(call_ids) else id


def response_keys(id: str, output: list[Json]) -> list[str]:
    """Return the keys of the complete response, of its link in the chain of responses, and of each output item."""
    return [f"response:{id}", f"link:{id}", *(f"item:{item['id']}" for item in output)]
