"""Keeps a conversation's prefix cached in the engine, by remembering its raw turns and by giving it a session id."""

import contextlib
import hashlib
import itertools
from collections.abc import Mapping

from msgspec.structs import replace

from toolcall_proxy.core.chat import Chat, RawTurn
from toolcall_proxy.memory.memory import Memory
from toolcall_proxy.memory.store import StoreDown, turn_group

_MAX_TURNS = 5000  # Only the latest turns of a longer history are recalled.

_SESSION_HEADERS = ("x-session-id", "session-id", "session_id", "x-session-affinity", "x-claude-code-session-id")


class Turns:
    """Stores the raw text of each turn that made tool calls, under the smallest of the calls' ids."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    async def remember(self, owner: str, model: str, turn: RawTurn) -> None:
        await self._memory.write(owner, turn_group(turn.ids), {_key(model, min(turn.ids)): turn})

    async def recall(self, owner: str, model: str, chat: Chat) -> Chat:
        """Return the chat with each remembered turn's raw text attached. If the store is down, none is attached."""
        if not self._memory.on:
            return chat
        positions: dict[str, int] = {}
        for position, message in enumerate(chat.messages):
            if message.calls and (id := min([call.own_id for call in message.calls])):
                positions.setdefault(_key(model, id), position)
        keys, messages = [*positions][-_MAX_TURNS:], [*chat.messages]
        with contextlib.suppress(StoreDown):
            for key, turn in zip(keys, await self._memory.read(owner, keys, RawTurn), strict=True):
                messages[positions[key]] = replace(messages[positions[key]], written=turn)
        return replace(chat, messages=messages)


def session_id(owner: str, headers: Mapping[str, str], cache_key: object, chat: Chat) -> str:
    """Return the id by which a router sends all turns of a conversation to the engine that has it cached.

    The id is a hash, which keeps the client's text out of headers. If the client names no session, the messages before
    the first answer are hashed. System messages are left out if there are others, because they may contain the time.
    """
    named = next(filter(None, map(headers.get, _SESSION_HEADERS)), None) or cache_key
    if isinstance(named, str) and named:
        texts = [named]
    else:
        opening = [*itertools.takewhile(lambda message: message.role != "assistant", chat.messages)]
        texts = [message.content for message in opening if message.role != "system"] or [
            message.content for message in opening
        ]
    return hashlib.blake2b("\0".join([owner, *texts]).encode(), digest_size=16).hexdigest()


def _key(model: str, id: str) -> str:
    """Return a turn's key. It includes the model, because another model's text would be in another syntax."""
    return f"turn:{id}:{model}"
