"""How a value is written in a store, and which entries form a group."""

import logging
import zlib
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from proxy.core.chat import Call
from proxy.core.wire import Json

log = logging.getLogger(__name__)
T = TypeVar("T")

_VERSION = b"\x01"


def pack(value: object) -> bytes:
    """A version, a checksum, and the value as JSON."""
    data = msgspec.json.encode(value)
    return _VERSION + zlib.crc32(data).to_bytes(4) + data


def unpack(entry: object, kind: type[T]) -> T | None:
    try:
        if isinstance(entry, bytes) and entry[:5] == _VERSION + zlib.crc32(data := memoryview(entry)[5:]).to_bytes(4):
            return msgspec.json.decode(data, type=kind)
    except msgspec.MsgspecError:
        pass
    log.warning("an entry of the store is damaged, or of a later release, and is taken as missing")
    return None


def turn_group(call_ids: Iterable[str]) -> str:
    return f"calls:{min(call_ids)}"


def response_group(id: str, output: list[Json]) -> str:
    """A response that made calls joins the group of its remembered turn."""
    call_ids = [Call(item["call_id"], "", "").own_id for item in output if "call_id" in item]
    return turn_group(call_ids) if call_ids and all(call_ids) else id


def response_keys(id: str, output: list[Json]) -> list[str]:
    """The keys of the whole response, of its chain entry, and of each output item."""
    return [f"response:{id}", f"link:{id}", *(f"item:{item['id']}" for item in output)]
