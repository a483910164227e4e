"""The logprobs and token ids that are still to be sent. Logprobs follow the text as parts of it are written again."""

from proxy.core.delta import Delta
from proxy.core.events import Event, Logprobs, TokenIds
from proxy.core.wire import Json


class PendingLogprobs:
    def __init__(self, alternatives: int | None) -> None:
        self._alternatives = alternatives
        self._entries: list[tuple[int, Json]] = []  # each with its token's offset in the text
        self._ids: list[TokenIds] = []  # a turn with these has one generation, so none is ever replaced

    def add(self, offset: int, delta: Delta) -> None:
        if delta.ids:
            self._ids.append(delta.ids)
        if self._alternatives is not None:
            self._entries += ((offset, one.entry(self._alternatives)) for one in delta.logprobs)

    def splice(self, start: int, end: int, length: int, new: "PendingLogprobs") -> None:
        """The text from `start` to `end` has been replaced by `length` characters, whose tokens are in `new`."""
        self._entries = [
            *(entry for entry in self._entries if entry[0] < start),
            *(entry for entry in new._entries if entry[0] < start + length),
            *((offset - end + start + length, entry) for offset, entry in self._entries if offset >= end),
        ]

    def take(self) -> list[Event]:
        events: list[Event] = []
        if self._ids:
            events.append(TokenIds([id for ids in self._ids for id in ids.output], self._ids[0].prompt))
            self._ids = []
        if self._entries:
            events.append(Logprobs([entry for _, entry in self._entries]))
            self._entries = []
        return events
