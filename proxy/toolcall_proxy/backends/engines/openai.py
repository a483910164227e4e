"""Servers that offer a plain /v1/completions: the generic adapter, and its variant for llama-cpp-python."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import httpx
import msgspec
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.backends.base import Backend, BackendInfo, DefaultLimit, ModelCard
from toolcall_proxy.backends.http import Http, Send
from toolcall_proxy.backends.stream import Stream
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import CompletionRequest, Delta, Logprob
from toolcall_proxy.core.errors import WITHHELD, RequestError, StreamBroken
from toolcall_proxy.core.events import FinishReason, TokenIds, Usage

_MAX_SILENT_TOKENS = 8  # A few tokens without text are normal: special tokens, and the bytes of one character.
_MAX_CACHED_COUNTS = 1024


class _Logprobs(Struct):
    content: tuple[Logprob, ...] | None = None  # Some servers send the chat API's shape instead of the lists.
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _ChoiceIds(Struct):
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class _ChunkIds(Struct):
    choices: list[_ChoiceIds] | None = None


class _Count(Struct):
    count: int


_decode = msgspec.json.Decoder(_Chunk).decode
_decode_ids = msgspec.json.Decoder(_ChunkIds).decode


class OpenAI(Backend):
    """Any server with /v1/completions. The adapters for vLLM and SGLang extend this class."""

    name = "openai"
    warms_by_default = False  # An unknown server may charge for each request.
    health_route = ""  # No health route is standard, and on some gateways /health calls every model.
    default_limit: ClassVar[DefaultLimit] = "room"  # With no limit, this route stops after 16 tokens.
    image_types = frozenset[str]()
    has_continuous_usage: ClassVar[bool] = False  # The engine can report the usage in every event.
    options: ClassVar[dict[str, str]] = {
        name: name for name in ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "logit_bias")
    }

    @classmethod
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        return BackendInfo(context=card.max_model_len, hub_id=card.hub_id, drops_special_tokens=True)

    async def request(
        self, completion: CompletionRequest, prompt: str, limit: int | None, options: Json
    ) -> tuple[str, Json]:
        body = {"model": self.model_name(self.card), "prompt": prompt, "max_tokens": limit, **options}
        body |= {"stream": True, "stream_options": self._stream_options(completion)}
        if completion.stops:
            body["stop"] = completion.stops
        if completion.top_logprobs is not None:
            body["logprobs"] = completion.top_logprobs
        return "/v1/completions", body

    def _stream_options(self, completion: CompletionRequest) -> Json:
        continuous = self.has_continuous_usage and completion.counts_tokens
        return {"include_usage": True} | ({"continuous_usage_stats": True} if continuous else {})

    def read(self, event: bytes) -> Delta:
        chunk = _decode(event)
        if chunk.error:
            raise self.http.refusal(chunk.error)
        usage = _usage(chunk.usage) if chunk.usage else None
        if not chunk.choices:
            return Delta(usage=usage)
        choice = chunk.choices[0]
        logprobs = _logprobs(choice.logprobs) if choice.logprobs else ()
        return Delta(
            choice.text or "", logprobs, self.finish(choice.finish_reason) if choice.finish_reason else None, usage
        )

    def reader(self, completion: CompletionRequest) -> Callable[[bytes], Delta]:
        if completion.sampling.get("return_token_ids"):
            return self._reader_with_ids()
        return self._reader_with_loss_check() if self.info.drops_special_tokens else self.read

    def _reader_with_ids(self) -> Callable[[bytes], Delta]:
        """Return a reader that adds the token ids to each delta, and the prompt's ids to the first."""
        first = True

        def read(event: bytes) -> Delta:
            nonlocal first
            delta, choices = self.read(event), _decode_ids(event).choices
            if not choices:
                return delta
            if first and not choices[0].prompt_token_ids:
                message = f"return_token_ids: this {self.name} backend returns no token ids; it may be too old"
                raise RequestError(message, code="unsupported_parameter", param="return_token_ids")
            ids, first = TokenIds(choices[0].token_ids or [], choices[0].prompt_token_ids if first else None), False
            return replace(delta, ids=ids)

        return read

    def _reader_with_loss_check(self) -> Callable[[bytes], Delta]:
        """Return a reader that fails if the server removes the reasoning from the text.

        Such a server counts the removed tokens in its usage, and sends either an empty event for each or no event.
        """
        leading_empty = with_text = 0

        def read(event: bytes) -> Delta:
            nonlocal leading_empty, with_text
            delta = self.read(event)
            if delta.text:
                with_text += 1
            elif not with_text:
                leading_empty += 1
            if delta.usage and delta.usage.completion > _MAX_SILENT_TOKENS:
                tokens = delta.usage.completion
                if not with_text or (leading_empty > _MAX_SILENT_TOKENS and tokens >= leading_empty + with_text):
                    raise _withheld("tokens, probably of reasoning,")
            return delta

        return read

    def finish(self, reason: str) -> FinishReason:
        if reason == "tool_calls":
            raise _withheld("a tool call")
        return super().finish(reason)


@dataclass(frozen=True)
class LlamaCppPython(OpenAI):
    """llama-cpp-python's server. By default, any request that waits for its model ends the stream that is open.

    This adapter therefore makes the HTTP client send one request at a time, on every route.
    """

    name = "llama-cpp-python"
    warms_by_default = False  # This server cannot abandon a prompt that it is reading, so warming could not give way.
    options: ClassVar[dict[str, str]] = OpenAI.options | {
        "top_k": "top_k",
        "min_p": "min_p",
        "min_tokens": "min_tokens",
        "repetition_penalty": "repeat_penalty",
    }
    own_fields = frozenset({"repeat_penalty", "mirostat_mode", "mirostat_tau", "mirostat_eta"})
    default_limit = "none"  # With no limit, the server generates until the context is full.
    accepts_any_limit = True  # The server shrinks a limit to fit the context.

    # Token counts, by the hash of the prompt.
    _counts: LRUCache[int, int] = field(default_factory=lambda: LRUCache(_MAX_CACHED_COUNTS))

    @classmethod
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        if not isinstance(http.send, _OneAtATime):
            http.send = _OneAtATime(http.send)
            http.lookup_timeout = http.silence_timeout  # A lookup may now have to wait for an entire generation.
        bos = await cls(http, card, BackendInfo()).tokenize("")
        return BackendInfo(hub_id=card.hub_id, adds_bos=None if bos is None else bos > 0, drops_special_tokens=True)

    @classmethod
    def can_check_health(cls, http: Http) -> bool:
        """A check would have to wait for the open request, and that request itself shows whether the server works."""
        return not (isinstance(http.send, _OneAtATime) and http.send.lock.locked())

    async def open(self, completion: CompletionRequest, headers: Mapping[str, str]) -> Stream:
        """The stream reports no usage. Count the prompt now, since a later count would wait behind other streams."""
        await self.tokenize(await self._prompt(completion))
        # The server answers with an empty 400 if the request id is not a UUID.
        headers = {name: value for name, value in headers.items() if name != "X-Request-Id"}
        return await super().open(completion, headers)

    async def _open(
        self, completion: CompletionRequest, prompt: str, limit: int | None, headers: Mapping[str, str]
    ) -> Stream:
        """The server refuses a stream by closing it. Repeat the request without streaming to get the reason."""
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


class _OneAtATime:
    """Wraps `Http.send`, so that a request waits until the previous response is closed."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.lock = asyncio.Lock()

    async def __call__(self, request: httpx.Request) -> httpx.Response:
        await self.lock.acquire()
        try:
            response = await self._send(request)
        except BaseException:
            self.lock.release()
            raise
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _NotifyingStream(response.stream, self.lock.release)
        return response


class _NotifyingStream(httpx.AsyncByteStream):
    """A response body that calls `on_close` when it is closed. httpx closes a body only once."""

    def __init__(self, stream: httpx.AsyncByteStream, on_close: Callable[[], None]) -> None:
        self._stream, self._on_close = stream, on_close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            self._on_close()


def _withheld(what: str) -> RequestError:
    message = (
        f"The backend took {what} out of the model's text, as mlx-lm does. "
        "The proxy needs the raw text; use a server whose /v1/completions parses nothing"
    )
    return RequestError(message, status=502, code=WITHHELD)


def _usage(usage: _Usage) -> Usage:
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    return Usage(usage.prompt_tokens, usage.completion_tokens or 0, cached)


def _logprobs(logprobs: _Logprobs) -> tuple[Logprob, ...]:
    if logprobs.content:
        return logprobs.content
    tops = logprobs.top_logprobs or [None] * len(logprobs.tokens)
    return tuple(
        Logprob(token, logprob, top_logprobs=tuple(Logprob(*pair) for pair in (top or {}).items()))
        for token, logprob, top in zip(logprobs.tokens, logprobs.token_logprobs, tops, strict=True)
    )
