"""Stored responses: saving them, continuing from `previous_response_id`, and listing a response's input.

Each stored response holds only its own input and output, so the storage for a chain of responses grows linearly.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from toolcall_proxy.apis.base import Writer
from toolcall_proxy.apis.responses.writer import ResponsesWriter
from toolcall_proxy.core.client_json import Json, read_body
from toolcall_proxy.core.errors import OVERFLOW, RequestError
from toolcall_proxy.memory.memory import Memory
from toolcall_proxy.memory.store import StoreDown, response_group, response_keys

_ANCESTORS = 32  # Each entry lists this many of its ancestors, so that a chain is read in few round trips.
_MAX_ID = 100
_MAX_REFERENCES = 10_000
_MAX_PAGE_ITEMS = 100


class ChainEntry(Struct):
    """The part of a response that a later request needs in order to continue from it."""

    input: Raw  # This and `output` are JSON arrays of items.
    output: Raw
    ancestors: list[str]  # the ids of earlier responses in the chain, the nearest first


class ResponseStore:
    """The stored responses of one API key. A chain's items are returned as one JSON array, for the caller to decode."""

    def __init__(self, memory: Memory, owner: str, max_bytes: int) -> None:
        self._memory, self._owner, self._max_bytes = memory, owner, max_bytes

    @property
    def is_on(self) -> bool:
        return self._memory.on

    async def save(self, response: Json, input: list[Any], ancestors: list[str]) -> bool:
        """Store a response with its request's own input, and return whether that succeeded."""
        id, output, encode = response["id"], response["output"], msgspec.json.encode
        link = ChainEntry(Raw(encode(input)), Raw(encode(output)), ancestors[:_ANCESTORS])
        values = dict(zip(response_keys(id, output), [response, link, *output], strict=True))
        return await self._memory.write(self._owner, response_group(id, output), values)

    async def get(self, id: str) -> Json:
        (response,) = await self._read("response", [id], dict)
        if response is None:
            raise _unknown(id)
        with contextlib.suppress(RequestError):
            await self._chain(id)  # This renews its ancestors, so a response that can be read can be continued.
        return dict(response)

    async def delete(self, id: str) -> None:
        (link,) = await self._read("link", [id], ChainEntry)
        keys = response_keys(id[:_MAX_ID], msgspec.json.decode(link.output) if link else [])
        with _store_down_as_503():
            if not await self._memory.delete(self._owner, keys):
                raise _unknown(id)

    async def history(self, id: str) -> tuple[bytes, list[str]]:
        """Return all items up to the end of this response's output, and the ancestors of a response that follows it."""
        links = await self._chain(id)
        if not links:
            why = "" if self._memory.on else " The proxy stores none, since --store is off."
            message = f"Previous response with id {id[:_MAX_ID]!r} not found.{why}"
            raise RequestError(message, code="previous_response_not_found", param="previous_response_id")
        return _joined([part for link in links for part in (link.input, link.output)]), [id, *links[-1].ancestors]

    async def input(self, id: str) -> bytes:
        """Return all the items that came before this response's output, including those of its ancestors."""
        if not (links := await self._chain(id)):
            raise _unknown(id)
        return _joined([part for link in links for part in (link.input, link.output)][:-1])

    async def resolved(self, items: list[Any]) -> list[Any]:
        """Return the items, with each item reference replaced by the stored item that it names."""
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
        """Return the chain, oldest entry first. If any entry is missing it is empty, so no history is silently cut."""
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


class ResponseStorage:
    """One request's use of the store: it loads what the request refers to, and later saves the request's response."""

    def __init__(self, store: ResponseStore, max_nesting: int) -> None:
        self._store, self._max_nesting = store, max_nesting
        self.encoded_history = b"[]"  # the items of `previous_response_id`, as JSON
        self._input: list[Any] = []
        self._ancestors: list[str] = []
        self._will_save = False

    async def load(self, body: Any) -> Any:
        """Load the history, and return the request's body with its item references resolved.

        A malformed body is returned as it is, since the reader refuses it and names the field.
        """
        if not isinstance(body, dict):
            return body
        previous = body.get("previous_response_id")
        given = body.get("input", [] if previous else None)
        if isinstance(given, str):
            self._input = [{"role": "user", "content": given}]
        elif isinstance(given, list):
            self._input = await self._store.resolved(given)
        else:
            return body
        if previous and isinstance(previous, str):
            self.encoded_history, self._ancestors = await self._store.history(previous)
        self._will_save = body.get("store") is not False and self._store.is_on
        return body | {"input": self._input}

    def decode_history(self) -> list[Json]:
        """This is separate from `load` so that the caller can decode a long history in a thread."""
        try:
            history: list[Json] = read_body(self.encoded_history, self._max_nesting)
        except RequestError as error:
            message = f"The stored history is past a limit: {error.message.removeprefix('body: ')}"
            raise RequestError(message, code=OVERFLOW, param="previous_response_id") from error
        return history

    def announce(self, writer: Writer) -> None:
        """Make the response say, from its first event on, whether it will be stored."""
        assert isinstance(writer, ResponsesWriter)
        writer.response["store"] = self._will_save

    async def save(self, writer: Writer) -> None:
        """Store the finished response. If that fails, the response says that it is not stored."""
        assert isinstance(writer, ResponsesWriter)
        if self._will_save:
            writer.response["store"] = await self._store.save(writer.response, self._input, self._ancestors)


def input_items_page(items: list[Json], response_id: str, query: Mapping[str, str]) -> Json:
    """Return the page of GET /v1/responses/{id}/input_items that the query asks for."""
    limit, order, after = query.get("limit", "20"), query.get("order", "desc"), query.get("after")
    if limit not in map(str, range(1, _MAX_PAGE_ITEMS + 1)):
        raise RequestError(f"limit: expected a number from 1 to {_MAX_PAGE_ITEMS}", param="limit")
    if order not in ("asc", "desc"):
        raise RequestError("order: expected asc or desc", param="order")
    stem = hashlib.blake2b(response_id.encode(), digest_size=9).hexdigest()
    by_id: dict[str, Json] = {}
    for at, item in enumerate(items):
        id = item.get("id")  # Clients page by id, so an item whose id is missing or repeated gets a new id.
        by_id[id if id and id not in by_id else f"item_{stem}{at:06x}"] = item
    listed = [*by_id.items()]
    if order == "desc":
        listed.reverse()
    if after is not None:
        ids = [id for id, _ in listed]
        if after not in ids:
            raise RequestError(f"after: there is no item {after[:100]!r}", status=404, param="after")
        del listed[: ids.index(after) + 1]
    data = [_in_full(item) | {"id": id} for id, item in listed[: int(limit)]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(listed) > len(data)}


def _in_full(item: Json) -> Json:
    """Fill in the fields that a request may leave out but a listing must have."""
    item = item | {"type": item.get("type") or "message", "status": item.get("status") or "completed"}
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        part: Json = (
            {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        )
        item["content"] = [part | {"text": text}]
    return item


def _is_reference(item: object) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("id"), str):
        return False
    return item.get("type") == "item_reference" or (not item.get("type") and not item.get("role"))


def _joined(arrays: list[Raw]) -> bytes:
    """Concatenate encoded JSON arrays without decoding them."""
    return b"[%b]" % b",".join(memoryview(array)[1:-1] for array in arrays if len(array) > 2)


def _unknown(id: str) -> RequestError:
    return RequestError(f"Response with id {id[:_MAX_ID]!r} not found.", status=404)


@contextlib.contextmanager
def _store_down_as_503() -> Iterator[None]:
    try:
        yield
    except StoreDown as error:
        raise RequestError(f"The store of responses failed: {error}", status=503, code="store_unavailable") from error
