"""Any plain /v1/completions server. vLLM's and SGLang's adapters add to this one."""

from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from proxy.backends.base import Backend, Card, Facts
from proxy.backends.http import Http
from proxy.core.delta import Delta, Logprob
from proxy.core.events import FinishReason, Usage
from proxy.core.plan import Plan
from proxy.core.wire import Json

# The route's own default is 16 tokens, so this is sent when neither the client nor the context gives a limit.
_DEFAULT_LIMIT = 4096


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


_decode = msgspec.json.Decoder(_Chunk).decode


class OpenAI(Backend):
    name = "openai"
    health_route = ""  # no such route is standard, and on some gateways it calls every model
    image_types = frozenset[str]()
    options: ClassVar[dict[str, str]] = {
        name: name for name in ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "logit_bias")
    }

    @classmethod
    async def inspect(cls, http: Http, card: Card) -> Facts:
        return Facts(context=card.max_model_len, hub_id=card.hub_id, drops_special_tokens=True)

    def limit(self, wanted: int | None) -> int | None:
        return super().limit(wanted) or _DEFAULT_LIMIT

    async def request(self, plan: Plan, prompt: str, limit: int | None, options: Json) -> tuple[str, Json]:
        body = {"model": self.card.id, "prompt": prompt, "max_tokens": limit, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if plan.stops:
            body["stop"] = plan.stops
        if plan.top_logprobs is not None:
            body["logprobs"] = plan.top_logprobs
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

    def finish(self, reason: str) -> FinishReason:
        if reason in ("abort", "error"):
            raise self.http.refusal(f"it ended the generation with {reason!r}")
        # vLLM's "repetition" cuts the model short, as a length limit does.
        return "length" if reason in ("length", "repetition") else "stop"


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
