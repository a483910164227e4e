"""Any plain /v1/completions server. The classes for vLLM, SGLang and llama-cpp-python add to this one."""

from collections.abc import Callable
from typing import Any, ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.backends.base import Backend, BackendInfo, ModelCard
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import CompletionRequest, Delta, Logprob
from toolcall_proxy.core.errors import WITHHELD, RequestError
from toolcall_proxy.core.events import FinishReason, TokenIds, Usage

# The route's own default is 16 tokens, so this is sent when neither the client nor the context gives a limit.
_DEFAULT_LIMIT = 4096
_MAX_SILENT_TOKENS = 8  # special tokens and the parts of one character bring no text


class _Logprobs(Struct):
    content: tuple[Logprob, ...] | None = None  # the chat API's shape, in place of the lists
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


_decode = msgspec.json.Decoder(_Chunk).decode
_decode_ids = msgspec.json.Decoder(_ChunkIds).decode


class OpenAI(Backend):
    name = "openai"
    health_route = ""  # no such route is standard, and on some gateways it calls every model
    image_types = frozenset[str]()
    options: ClassVar[dict[str, str]] = {
        name: name for name in ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "logit_bias")
    }

    @classmethod
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        return BackendInfo(context=card.max_model_len, hub_id=card.hub_id, drops_special_tokens=True)

    def limit(self, wanted: int | None, prompt: str) -> int | None:
        """With no limit wanted, this is room that the prompt surely leaves, since a token has at least a byte."""
        return super().limit(wanted or max(_DEFAULT_LIMIT, (self.info.context or 0) - len(prompt.encode()) - 2), prompt)

    async def request(
        self, completion: CompletionRequest, prompt: str, limit: int | None, options: Json
    ) -> tuple[str, Json]:
        body = {"model": self.model_name(self.card), "prompt": prompt, "max_tokens": limit, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if completion.stops:
            body["stop"] = completion.stops
        if completion.top_logprobs is not None:
            body["logprobs"] = completion.top_logprobs
        return "/v1/completions", body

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
        return self._reader_that_notices_loss() if self.info.drops_special_tokens else self.read

    def _reader_with_ids(self) -> Callable[[bytes], Delta]:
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

    def _reader_that_notices_loss(self) -> Callable[[bytes], Delta]:
        """A server that takes reasoning out of the text sends an empty event for each of its tokens, or none."""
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
        Logprob(token, logprob, top_logprobs=tuple(Logprob(*one) for one in (top or {}).items()))
        for token, logprob, top in zip(logprobs.tokens, logprobs.token_logprobs, tops, strict=True)
    )
