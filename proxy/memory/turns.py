"""The raw text of each turn that made calls, under the calls' ids."""

import time

from msgspec.structs import replace

from proxy.core.chat import Chat, Message, RawTurn
from proxy.memory.memory import Memory
from proxy.memory.store import StoreDown

# Every request asks for its whole history, so a worker keeps what it has read, or failed to find, for a while.
_KEPT_SECONDS = 600
_KEPT_CHARACTERS = 16_000_000
_OVERHEAD = 400
_MAX_TURNS = 5000  # the latest ones of a history


class Turns:
    def __init__(self, memory: Memory, lifetime: float) -> None:
        self._memory, self._kept_seconds = memory, min(_KEPT_SECONDS, lifetime / 2)
        # Emptied all at once, since a cache that orders its entries would double what recalling costs.
        self._kept: dict[tuple[str, str, str], RawTurn | None] = {}
        self._room, self._kept_until = 0, 0.0

    async def remember(self, owner: str, model: str, written: RawTurn) -> None:
        if await self._memory.write(owner, {_key(model, id := min(written.ids)): written}):
            self._keep((owner, model, id), written)

    async def recall(self, owner: str, model: str, chat: Chat) -> None:
        """Give the messages their `written`. A store that is down costs only that."""
        if not self._memory.on:
            return
        self._expire()
        messages, missing = chat.messages, {}
        for at in [at for at, message in enumerate(messages) if message.calls][-_MAX_TURNS:]:
            calls = messages[at].calls
            if id := calls[0].own_id if len(calls) == 1 else min(call.own_id for call in calls):
                if (key := (owner, model, id)) not in self._kept:
                    missing[id] = at
                _give(messages, at, self._kept.get(key))
        try:
            found = await self._memory.read(owner, [_key(model, id) for id in missing], RawTurn)
        except StoreDown:
            return
        for (id, at), written in zip(missing.items(), found, strict=True):
            _give(messages, at, written)
            self._keep((owner, model, id), written)

    def _keep(self, key: tuple[str, str, str], written: RawTurn | None) -> None:
        self._expire()
        self._kept[key] = written
        self._room -= _OVERHEAD + (len(written.raw) if written else 0)

    def _expire(self) -> None:
        if self._room < 0 or time.monotonic() > self._kept_until:
            self._kept.clear()
            self._room, self._kept_until = _KEPT_CHARACTERS, time.monotonic() + self._kept_seconds


def _give(messages: list[Message], at: int, written: RawTurn | None) -> None:
    """In a copy, since other requests of the conversation may hold the same message."""
    if messages[at].written is not written:
        messages[at] = replace(messages[at], written=written)


def _key(model: str, id: str) -> str:
    """Another model's text would be in another syntax."""
    return f"turn:{id}:{model}"
