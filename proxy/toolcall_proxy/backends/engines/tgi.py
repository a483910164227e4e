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
from toolcall_proxy.core.completion import CompletionRequest, Delta, Logprob
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.core.events import Usage

_BROKEN_IMAGE = "![](data:image/png;base64,AAAA)"  # Only a vision model refuses this.
_ROUND_TOKENS = 1024  # TGI generates in rounds of this many tokens, and each round is a new internal request.
_STATUS_OF_ERROR = {"validation": 400, "overloaded": 429}


class _Token(Struct, gc=False):
    text: str
    logprob: float | None = None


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
    max_total_tokens: int | None = None
    max_stop_sequences: int | None = None
    version: str = ""


class _TgiInfo(BackendInfo, frozen=True, kw_only=True):
    max_stops: int | None


class _Span(Struct):
    stop: int


class _Rendered(Struct):
    templated_text: str


_decode = msgspec.json.Decoder(_Event).decode


class Tgi(Backend):
    name = "tgi"
    support = "properties"
    options: ClassVar[dict[str, str]] = {
        name: name for name in ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "repetition_penalty")
    }
    reserved_strings = ("![](",)  # With a vision model, TGI would fetch the URL that follows.
    own_fields = frozenset({"adapter_id"})
    renders = True
    info: _TgiInfo

    @classmethod
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        info: _Info = await http.json("/info", kind=_Info)
        spans: list[_Span] | None = await http.json_if_offered("/tokenize", {"inputs": "a"}, list[_Span])
        supports_images = (
            spans is not None and await http.json_if_offered("/tokenize", {"inputs": _BROKEN_IMAGE}, object) is None
        )
        needs_limit = info.version.startswith(("1.", "2."))  # These releases stop at 100 tokens unless given a limit.
        return _TgiInfo(
            max_stops=info.max_stop_sequences,
            context=info.max_total_tokens,
            hub_id=info.model_id,
            revision=info.model_sha,
            supports_images=supports_images,
            adds_bos=spans[0].stop == 0 if spans else None,  # A token that the tokenizer added covers no text.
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
        if completion.constraint.schema:
            parameters["grammar"] = {"type": "json", "value": completion.constraint.schema}
        return "/generate_stream", {"inputs": prompt, "parameters": parameters}

    def reader(self, completion: CompletionRequest) -> Callable[[bytes], Delta]:
        """Return a reader that also stops at the stop strings that exceed TGI's --max-stop-sequences."""
        if self.info.max_stops is None or not (stops := completion.stops[self.info.max_stops :]):
            return self.read
        tail, longest = "", max(map(len, stops))

        def read(event: bytes) -> Delta:
            nonlocal tail
            if tail.endswith(stops):  # After the finish reason, an error just ends the stream.
                raise RequestError("The answer has ended")
            delta = self.read(event)
            tail = (tail + delta.text)[-longest:]
            return replace(delta, finish="stop") if tail.endswith(stops) else delta

        return read

    def read(self, event: bytes) -> Delta:
        decoded = _decode(event)
        if decoded.error:
            raise self.http.refusal(decoded.error, _STATUS_OF_ERROR.get(decoded.error_type))
        token, details = decoded.token, decoded.details
        text, logprobs = "", tuple[Logprob, ...]()
        if token and not (details and details.finish_reason == "eos_token"):
            top = tuple(Logprob(other.text, other.logprob) for other in decoded.top_tokens)
            text, logprobs = token.text, (Logprob(token.text, token.logprob, top_logprobs=top),)
        if not details:
            return Delta(text, logprobs)
        usage = Usage(details.input_length, details.generated_tokens)
        return Delta(text, logprobs, self.finish(details.finish_reason), usage)

    async def tokenize(self, text: str) -> int | None:
        spans = await self.http.json_if_offered("/tokenize", {"inputs": text}, list[_Span])
        return None if spans is None else len(spans)

    async def render(self, body: Json) -> str:
        rendered: _Rendered = await self.http.json("/chat_tokenize", body | {"model": "tgi"}, _Rendered)
        return rendered.templated_text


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
