"""A request whose images are sent from where they lie. Encoded with the rest, each would be copied up to four times."""

from collections.abc import AsyncIterator

import msgspec
from msgspec.structs import replace

from proxy.core.plan import Plan
from proxy.core.wire import Json
from proxy.templates.guard import new_mark

_CHUNK = 1 << 18


class Splicer:
    """Write the request for its `plan`, whose images have a mark for their data, each once and in order."""

    def __init__(self, plan: Plan) -> None:
        self._mark, self._data = new_mark(), [image.data for image in plan.images]
        self.plan = replace(plan, images=tuple(replace(image, data=self._mark) for image in plan.images))

    def spliced(self, body: Json) -> "Spliced":
        return Spliced(msgspec.json.encode(body).split(self._mark.encode()), self._data)


class Spliced:
    """JSON with base64, which needs no escapes, between its pieces. It can be sent again."""

    def __init__(self, pieces: list[bytes], data: list[str]) -> None:
        self._pairs = [*zip(pieces, [*data, ""], strict=True)]

    def __len__(self) -> int:
        return sum(len(piece) + len(data) for piece, data in self._pairs)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece, data in self._pairs:
            yield piece
            for start in range(0, len(data), _CHUNK):
                yield data[start : start + _CHUNK].encode()
