"""llama-cpp-python's server, which is a plain /v1/completions with a few traps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from cachetools import LRUCache
from msgspec import Struct

from toolcall_proxy.backends.base import BackendInfo, ModelCard
from toolcall_proxy.backends.engines.openai import OpenAI
from toolcall_proxy.backends.http import Http
from toolcall_proxy.backends.stream import Stream
from toolcall_proxy.core.completion import CompletionRequest
from toolcall_proxy.core.errors import StreamBroken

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
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        http.one_at_a_time = True  # by default, any request that waits for the model ends the stream that has it
        bos = await cls(http, card, BackendInfo()).tokenize("")
        return BackendInfo(hub_id=card.hub_id, adds_bos=None if bos is None else bos > 0, drops_special_tokens=True)

    def limit(self, wanted: int | None, prompt: str) -> int | None:
        """It shrinks a limit to fit the context, and with none it writes until that is full."""
        return wanted

    async def open(self, completion: CompletionRequest, headers: Mapping[str, str]) -> Stream:
        """Its stream has no usage. Counting the prompt afterwards would wait for the next stream, so count it now."""
        await self.tokenize(await self._prompt(completion))
        # It answers an empty 400 to a request id that is no UUID.
        return await super().open(completion, {name: one for name, one in headers.items() if name != "X-Request-Id"})

    async def _open(
        self, completion: CompletionRequest, prompt: str, limit: int | None, headers: Mapping[str, str]
    ) -> Stream:
        """It ends a stream that it refuses with no word. Without streaming, the same request brings the reason."""
        try:
            return await super()._open(completion, prompt, limit, headers)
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
