"""Stored Responses. Each holds only its own input and output, so a chain's storage grows linearly."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import OVERFLOW, RequestError
from toolcall_proxy.memory.memory import Memory
from toolcall_proxy.memory.store import StoreDown, response_group, response_keys

_ANCESTORS = 32  # Each entry names this many, so that a chain is read in few round trips.
_MAX_ID = 100
_MAX_REFERENCES = 10_000


class ChainEntry(Struct):
    """What a later request needs of a response."""

    input: Raw  # JSON arrays of items
    output: Raw
    ancestors: list[str]  # the nearest first


class Responses:
    """The responses of one API key. A chain's items are given as one JSON array, for the caller to decode."""

    def __init__(self, memory: Memory, owner: str, max_bytes: int) -> None:
        self._memory, self._owner, self._max_bytes = memory, owner, max_bytes

    async def save(self, response: Json, input: list[Any], ancestors: list[str]) -> bool:
        id, output, encode = response["id"], response["output"], msgspec.json.encode
        link = ChainEntry(Raw(encode(input)), Raw(encode(output)), ancestors[:_ANCESTORS])
        values = dict(zip(response_keys(id, output), [response, link, *output], strict=True))
        return await self._memory.write(self._owner, response_group(id, output), values)

    async def get(self, id: str) -> Json:
        (response,) = await self._read("response", [id], dict)
        if response is None:
            raise _unknown(id)
        with contextlib.suppress(RequestError):
            await self._chain(id)  # This renews its ancestors, so that what can be read can also be continued.
        return dict(response)

    async def delete(self, id: str) -> None:
        (link,) = await self._read("link", [id], ChainEntry)
        keys = response_keys(id[:_MAX_ID], msgspec.json.decode(link.output) if link else [])
        with _store_down_as_503():
            if not await self._memory.delete(self._owner, keys):
                raise _unknown(id)

    async def history(self, id: str) -> tuple[bytes, list[str]]:
        """All items up to the end of this response's output, and the ancestors of a response that follows it."""
        links = await self._chain(id)
        if not links:
            why = "" if self._memory.on else " The proxy stores none, since --store is off."
            message = f"Previous response with id {id[:_MAX_ID]!r} not found.{why}"
            raise RequestError(message, code="previous_response_not_found", param="previous_response_id")
        return _joined([part for link in links for part in (link.input, link.output)]), [id, *links[-1].ancestors]

    async def input(self, id: str) -> bytes:
        """All the items that this response answered."""
        if not (links := await self._chain(id)):
            raise _unknown(id)
        return _joined([part for link in links for part in (link.input, link.output)][:-1])

    async def resolved(self, items: list[Any]) -> list[Any]:
        """The items, with each reference replaced by the item that it names."""
        ids = {at: item["id"] for at, item in enumerate(items) if _is_reference(item)}
        if len(ids) > _MAX_REFERENCES:
            raise RequestError(f"input: at most {_MAX_REFERENCES} item references", param="input")
        items, size, waiting = [*items], 0, [*ids.items()]
        while batch := waiting[:_ANCESTORS]:
            del waiting[:_ANCESTORS]
            for (at, id), item in zip(batch, await self._read("item", [id for _, id in batch], Raw), strict=True):
                if item is None:
                    raise RequestError(f"Item with id {id[:_MAX_ID]!r} not found.", status=404, param=f"input[{at}]")
                self._check_size(size := size + len(item))
                items[at] = msgspec.json.decode(item)
        return items

    async def _chain(self, id: str) -> list[ChainEntry]:
        """The chain from its oldest entry. It is empty if any is missing, so that no history is silently cut."""
        links, wanted, size = list[ChainEntry](), [id], 0
        while wanted:
            for link in await self._read("link", wanted, ChainEntry):
                if link is None:
                    return []
                self._check_size(size := size + len(link.input) + len(link.output))
                links.append(link)
            wanted = links[-1].ancestors
        return links[::-1]

    async def _read(self, kind: str, ids: list[str], type: Any) -> list[Any]:
        with _store_down_as_503():
            return await self._memory.read(self._owner, [f"{kind}:{id[:_MAX_ID]}" for id in ids], type)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            message = f"The stored history is larger than {self._max_bytes} bytes"
            raise RequestError(message, code=OVERFLOW, param="input")


def _is_reference(item: object) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("id"), str):
        return False
    return item.get("type") == "item_reference" or (not item.get("type") and not item.get("role"))


def _joined(arrays: list[Raw]) -> bytes:
    return b"[%b]" % b",".join(memoryview(array)[1:-1] for array in arrays if len(array) > 2)


def _unknown(id: str) -> RequestError:
    return RequestError(f"Response with id {id[:_MAX_ID]!r} not found.", status=404)


@contextlib.contextmanager
def _store_down_as_503() -> Iterator[None]:
    try:
        yield
    except StoreDown as error:
        raise RequestError(f"The store of responses failed: {error}", status=503, code="store_unavailable") from error
