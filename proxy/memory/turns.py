"""The raw text of each turn that made calls, stored under the least of the calls' ids."""

import contextlib

from proxy.core.chat import Chat, Message, RawTurn
from proxy.memory.entries import turn_group
from proxy.memory.memory import Memory
from proxy.memory.store import StoreDown

_MAX_TURNS = 5000  # Only the latest turns of a longer history are recalled.


class Turns:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    async def remember(self, owner: str, model: str, turn: RawTurn) -> None:
        await self._memory.write(owner, turn_group(turn.ids), {_key(model, min(turn.ids)): turn})

    async def recall(self, owner: str, model: str, chat: Chat) -> None:
        """Set `written` on each message whose turn is remembered. If the store is down, none is."""
        if not self._memory.on:
            return
        messages: dict[str, Message] = {}
        for message in chat.messages:
            if message.calls and (id := min([call.own_id for call in message.calls])):
                messages.setdefault(_key(model, id), message)
        keys = [*messages][-_MAX_TURNS:]
        with contextlib.suppress(StoreDown):
            for key, turn in zip(keys, await self._memory.read(owner, keys, RawTurn), strict=True):
                messages[key].written = turn


def _key(model: str, id: str) -> str:
    """The key names the model, since another model's text would be in another syntax."""
    return f"turn:{id}:{model}"
