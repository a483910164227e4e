"""The logprobs that are still to be sent, kept in step with the text as parts of it are written again."""

from proxy.core.delta import Delta
from proxy.core.events import Event, Logprobs
from proxy.core.wire import Json


class PendingLogprobs:
    def __init__(self, alternatives: int | None) -> None:
        self._alternatives = alternatives
        self._entries: list[tuple[int, Json]] = []  # each with its token's offset in the text

    def add(self, offset: int, delta: Delta) -> None:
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
        if not self._entries:
            return []
        entries, self._entries = self._entries, []
        return [Logprobs([entry for _, entry in entries])]
