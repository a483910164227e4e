"""Explains why a conversation's prompt did not extend its previous prompt, so that the engine had to read it again.

Only hashes are kept, never text.
"""

import datetime
from array import array
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
from cachetools import LRUCache

from toolcall_proxy.core.chat import Chat, Message

BreakCause = Literal["tools_changed", "system_changed", "history_edited", "options_changed", "reasoning_dropped"]

BLOCK_CHARACTERS = 1000  # A break's position is known to within one block.
# A prompt ends with the opening of the answer, which many templates spell differently once the answer is history.
_IGNORED_END_CHARACTERS = 48
_CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 600  # The size of an entry without its blocks.


class PrefixBreak(NamedTuple):
    cause: BreakCause
    position: int  # The prompt was the same at least up to this character.


class Conversation(NamedTuple):
    """Names one conversation. An agent's subagents share its session, but each begins with another user message."""

    session: Hashable
    opening: int

    @classmethod
    def of(cls, session: Hashable, chat: Chat) -> "Conversation":
        return cls(session, hash(next((message.content for message in chat.messages if message.role != "system"), "")))


class _PromptHashes:
    def __init__(self, prompt: str) -> None:
        self._length = max(0, len(prompt) - _IGNORED_END_CHARACTERS)
        self._tail_start = self._length - self._length % BLOCK_CHARACTERS
        starts = range(0, self._tail_start, BLOCK_CHARACTERS)
        self.blocks = array("q", [hash(prompt[start : start + BLOCK_CHARACTERS]) for start in starts])
        self._tail = hash(prompt[self._tail_start : self._length])

    def first_difference(self, prompt: str, hashes: "_PromptHashes") -> int | None:
        """Return the position at which `prompt` departs from this prompt, or None if it extends this prompt."""
        if hashes.blocks[: len(self.blocks)] == self.blocks:
            return None if hash(prompt[self._tail_start : self._length]) == self._tail else self._tail_start
        differing = (at for at, (old, new) in enumerate(zip(self.blocks, hashes.blocks, strict=False)) if old != new)
        return next(differing, len(hashes.blocks)) * BLOCK_CHARACTERS


@dataclass(slots=True)
class _LastRequest:
    """The hashes of a conversation's last prompt, and of each input from which that prompt was rendered."""

    prompt: _PromptHashes
    tools: int
    system: int
    history: int
    history_length: int
    options: int


class PrefixTracker:
    """Remembers the last request of each recent conversation that this worker has served."""

    def __init__(self) -> None:
        self._last: LRUCache[Hashable, _LastRequest] = LRUCache(_CACHE_BYTES, _size_in_memory)

    def observe(self, conversation: Conversation, chat: Chat, prompt: str) -> PrefixBreak | None:
        """Note a prompt that the engine has read, and return where and why it departs from the previous prompt."""
        messages = chat.messages
        start = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
        request = _LastRequest(
            prompt=_PromptHashes(prompt),
            tools=_hash_json([tool for tool in chat.tools if not tool.deferred]),
            # Many templates write the date into the system message.
            system=hash((_hash_messages(messages[:start]), datetime.date.today())),
            history=_hash_messages(messages[start:]),
            history_length=len(messages) - start,
            options=_hash_json([chat.effort, chat.template_variables, chat.choice, chat.answer_schema, chat.documents]),
        )
        # If a client rewrites the first message, as in a compaction, the tools and system message still identify it.
        by_setup = conversation.session, request.tools, request.system
        last = self._last.get(conversation) or self._last.get(by_setup)
        if _size_in_memory(request) < _CACHE_BYTES / 4:
            self._last[conversation] = self._last[by_setup] = request
        if not last or (position := last.prompt.first_difference(prompt, request.prompt)) is None:
            return None
        return PrefixBreak(_cause(last, request, messages[start:]), position)

    def note_warmed(self, conversation: Conversation, prompt: str) -> None:
        """The engine has read this prompt ahead, so a request that extends it has lost nothing."""
        if last := self._last.get(conversation):
            last.prompt = _PromptHashes(prompt)


def _cause(last: _LastRequest, request: _LastRequest, history: list[Message]) -> BreakCause:
    if request.tools != last.tools:
        return "tools_changed"
    if request.system != last.system:
        return "system_changed"
    if _hash_messages(history[: last.history_length]) != last.history:
        return "history_edited"
    if request.options != last.options:
        return "options_changed"
    # Only reasoning is left out of the hashes, so either the client or the template has dropped some.
    return "reasoning_dropped"


def _hash_messages(messages: list[Message]) -> int:
    calls = [call.arguments for message in messages for call in message.calls]
    return hash((*[message.content for message in messages], *calls))


def _hash_json(value: object) -> int:
    return hash(msgspec.json.encode(value))


def _size_in_memory(request: _LastRequest) -> int:
    return _ENTRY_BYTES + 8 * len(request.prompt.blocks)
