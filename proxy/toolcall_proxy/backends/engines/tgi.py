"""Text Generation Inference's /generate_stream. Its /v1/completions lacks grammars and logprobs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.backends.base import Backend, BackendInfo, ModelCard
from toolcall_proxy.backends.http import Http
from toolcall_proxy.backends.stream import Stream
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import CompletionRequest, Delta, Logprob, Support
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.core.events import Usage

_BROKEN_IMAGE = "![](data:image/png;base64,AAAA)"  # Only a vision model refuses this.
_ROUND_TOKENS = 1024  # TGI generates in rounds of this many tokens, and each round is a new internal request.
_STATUS_OF_ERROR = {"validation": 400, "overloaded": 429}


class _Token(Struct, gc=False):
    text: str
    logprob: float | None = None
    special: bool = False


class _Details(Struct):
    finish_reason: str
    generated_tokens: int = 0
    input_length: int = 0


class _Event(Struct, gc=False):
    token: _Token | None = None
    top_tokens: list[_Token] = []
    details: _Details | None = None
    error: Any = None
    error_type: str = ""


class _Info(Struct):
    model_id: str
    model_sha: str | None = None
    max_input_tokens: int | None = None
    max_input_length: int | None = None  # The same limit, under its name in older releases.
    max_total_tokens: int | None = None
    max_stop_sequences: int | None = None
    version: str = ""


class _TgiInfo(BackendInfo, frozen=True, kw_only=True):
    max_stops: int | None
    takes_grammars: bool


class _Rendered(Struct):
    templated_text: str


_decode = msgspec.json.Decoder(_Event).decode


class Tgi(Backend):
    name = "tgi"
    options: ClassVar[dict[str, str]] = {
        name: name for name in ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "repetition_penalty")
    }
    reserved_strings = ("![](",)  # With a vision model, TGI would fetch the URL that follows.
    own_fields = frozenset({"adapter_id"})
    renders = True
    renders_tools = False
    info: _TgiInfo

    @property
    def support(self) -> Support:
        return "regex" if self.info.takes_grammars else "nothing"

    @classmethod
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        info: _Info = await http.json("/info", kind=_Info)
        added = await _count_tokens(http, "")
        supports_images = added is not None and await _count_tokens(http, _BROKEN_IMAGE) is None
        # Clients compact by the context length, so it must be no more than a prompt may have, with one token to answer.
        max_input, total = info.max_input_tokens or info.max_input_length, info.max_total_tokens
        context = min(total, max_input + 1) if total and max_input else total
        needs_limit = info.version.startswith(("1.", "2."))  # These releases stop at 100 tokens unless given a limit.
        return _TgiInfo(
            max_stops=info.max_stop_sequences,
            takes_grammars=await _takes_grammars(http),
            context=context,
            answer_room=total - context if total and context else 0,
            hub_id=info.model_id,
            revision=info.model_sha,
            supports_images=supports_images,
            adds_bos=None if added is None else added > 0,
            count_prompt_first=needs_limit,
            # TGI always runs full rounds, so it would overshoot a larger limit, or stop where a round does not fit.
            largest_limit=None if needs_limit else _ROUND_TOKENS,
            constrained_tokens=_ROUND_TOKENS,
        )

    def applies_defaults(self, *, images: bool) -> bool:
        return False

    async def markers(self, completion: CompletionRequest) -> Iterable[str]:
        return (f"![]({image.url})" for image in completion.images)

    async def open(self, completion: CompletionRequest, headers: Mapping[str, str]) -> Stream:
        try:
            return await super().open(completion, headers)
        except RequestError as error:
            if "length limit exceeded" not in error.backend_text:
                raise
            message = "The prompt is larger than the backend takes; start TGI with a higher --payload-limit"
            raise RequestError(message, code=error.code) from error

    async def request(
        self, completion: CompletionRequest, prompt: str, limit: int | None, options: Json
    ) -> tuple[str, Json]:
        stops = completion.stops[: self.info.max_stops]  # `reader` enforces the other stop strings.
        parameters = {"details": True, "stop": stops, **_tgi_options(options)}
        if limit:
            parameters["max_new_tokens"] = limit
        if completion.top_logprobs:
            parameters["top_n_tokens"] = completion.top_logprobs
        if completion.constraint.regex:
            parameters["grammar"] = {"type": "regex", "value": completion.constraint.regex}
        return "/generate_stream", {"inputs": prompt, "parameters": parameters}

    def reader(self, completion: CompletionRequest) -> Callable[[bytes], Delta]:
        """Return a reader that ends the answer where TGI would go on.

        TGI takes only so many stop strings, and overlooks both a stop string and EOS in the last token of a round.
        """
        stops, tail, ended = completion.stops, "", False
        longest = max(map(len, stops), default=1)

        def read(event: bytes) -> Delta:
            nonlocal tail, ended
            if ended:  # After the finish reason, an error just ends the stream.
                raise RequestError("The answer has ended")
            delta = self.read(event)
            tail = (tail + delta.text)[-longest:]
            if tail.endswith(stops):
                delta = replace(delta, finish="stop")
            ended = bool(delta.finish)
            return delta

        return read

    def read(self, event: bytes) -> Delta:
        decoded = _decode(event)
        if decoded.error:
            raise self.http.refusal(decoded.error, _STATUS_OF_ERROR.get(decoded.error_type))
        token, details = decoded.token, decoded.details
        text, logprobs, reason = "", tuple[Logprob, ...](), details.finish_reason if details else None
        if token and token.special and token.text == self.template.tokens.get("eos_token"):
            reason = "eos_token"  # TGI checks the token limit first, and then reports `length` or nothing.
        if token and reason != "eos_token":
            top = tuple(Logprob(other.text, other.logprob) for other in decoded.top_tokens)
            text, logprobs = token.text, (Logprob(token.text, token.logprob, top_logprobs=top),)
        if reason is None:
            return Delta(text, logprobs)
        usage = Usage(details.input_length, details.generated_tokens) if details else None
        return Delta(text, logprobs, self.finish(reason), usage)

    async def tokenize(self, text: str) -> int | None:
        return await _count_tokens(self.http, text)

    async def render(self, body: Json) -> str:
        """Leave out tools and calls, so that the proxy writes them as it does for a template that has none.

        TGI would add a tool and an instruction of its own, and replace a past call with its own notation.
        """
        messages = [{"role": message["role"], "content": message.get("content") or ""} for message in body["messages"]]
        rendered: _Rendered = await self.http.json("/chat_tokenize", {"model": "tgi", "messages": messages}, _Rendered)
        return rendered.templated_text


async def _count_tokens(http: Http, text: str) -> int | None:
    tokens = await http.json_if_offered("/tokenize", {"inputs": text}, list[msgspec.Raw])
    return None if tokens is None else len(tokens)


async def _takes_grammars(http: Http) -> bool:
    """No route reports --disable-grammar-support. An invalid schema is refused either way, but in other words."""
    parameters = {"max_new_tokens": 1, "grammar": {"type": "json", "value": {"type": 0}}}
    try:
        await http.json("/generate", {"inputs": "a", "parameters": parameters}, object)
    except RequestError as error:
        if error.status != 400 and error.code != "backend_refused":
            raise
        return "grammar is not supported" not in error.backend_text
    return True


def _tgi_options(options: Json) -> Json:
    """TGI refuses the values that mean greedy or unlimited in other engines. Omitting them has that meaning."""
    options = dict(options)
    if "seed" in options:
        options["seed"] %= 2**64
    if 0 in (options.get("temperature"), options.get("top_p")):
        return {name: value for name, value in options.items() if name not in ("temperature", "top_p", "top_k")}
    if options.get("top_p") == 1:
        del options["top_p"]
    if options.get("top_k", 1) < 1:
        del options["top_k"]
    return options | {"do_sample": True}
