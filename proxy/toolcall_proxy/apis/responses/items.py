"""A stored response's input, as a page of GET /v1/responses/{id}/input_items."""

import hashlib
from collections.abc import Mapping

from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import RequestError

_MAX_LIMIT = 100


def page(items: list[Json], response_id: str, query: Mapping[str, str]) -> Json:
    limit, order, after = query.get("limit", "20"), query.get("order", "desc"), query.get("after")
    if limit not in map(str, range(1, _MAX_LIMIT + 1)):
        raise RequestError(f"limit: expected a number from 1 to {_MAX_LIMIT}", param="limit")
    if order not in ("asc", "desc"):
        raise RequestError("order: expected asc or desc", param="order")
    stem = hashlib.blake2b(response_id.encode(), digest_size=9).hexdigest()
    by_id: dict[str, Json] = {}
    for at, item in enumerate(items):
        id = item.get("id")  # clients page by id, so an item whose id is missing or repeated gets one of ours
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
