"""llama-cpp-python's server, which is a plain /v1/completions with a few traps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from cachetools import LRUCache
from msgspec import Struct

from proxy.backends.base import Card, Facts
from proxy.backends.engines.openai import OpenAI
from proxy.backends.http import Http
from proxy.backends.stream import Stream
from proxy.core.errors import StreamBroken
from proxy.core.plan import Plan

_MAX_COUNTS = 1024


class _Count(Struct):
    count: int


@dataclass(frozen=True)
class LlamaCppPython(OpenAI):
    name = "llama-cpp-python"
    options: ClassVar[dict[str, str]] = OpenAI.options | {
        "top_k": "top_k",
        "min_p": "min_p",
        "min_tokens": "min_tokens",
        "repetition_penalty": "repeat_penalty",
    }
    own_fields = frozenset({"repeat_penalty", "mirostat_mode", "mirostat_tau", "mirostat_eta"})

    _counts: LRUCache[int, int] = field(default_factory=lambda: LRUCache(_MAX_COUNTS))  # by the hash of a prompt

    @classmethod
    async def inspect(cls, http: Http, card: Card) -> Facts:
        http.one_at_a_time = True  # by default, any request that waits for the model ends the stream that has it
        bos = await cls(http, card, Facts()).tokenize("")
        return Facts(hub_id=card.hub_id, adds_bos=None if bos is None else bos > 0, drops_special_tokens=True)

    def limit(self, wanted: int | None, prompt: str) -> int | None:
        """It shrinks a limit to fit the context, and with none it writes until that is full."""
        return wanted

    async def open(self, plan: Plan, headers: Mapping[str, str]) -> Stream:
        """Its stream has no usage. Counting the prompt afterwards would wait for the next stream, so count it now."""
        await self.tokenize(await self._prompt(plan))
        # It answers an empty 400 to a request id that is no UUID.
        return await super().open(plan, {name: one for name, one in headers.items() if name != "X-Request-Id"})

    async def _open(self, plan: Plan, prompt: str, limit: int | None, headers: Mapping[str, str]) -> Stream:
        """It ends a stream that it refuses with no word. Without streaming, the same request brings the reason."""
        try:
            return await super()._open(plan, prompt, limit, headers)
        except StreamBroken:
            await self.http.json("/v1/completions", {"model": self.card.id, "prompt": prompt, "max_tokens": 1})
            raise

    async def tokenize(self, text: str) -> int | None:
        if hash(text) not in self._counts:
            body = {"model": self.card.id, "input": text}
            counted: _Count | None = await self.http.json_if_offered("/extras/tokenize/count", body, _Count)
            if not counted:
                return None
            self._counts[hash(text)] = counted.count
        return self._counts[hash(text)]
