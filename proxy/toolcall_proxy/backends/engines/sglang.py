"""SGLang's /v1/completions. Its native route repeats all the text in every event, so it is used only for images."""

from collections.abc import Callable
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from toolcall_proxy.backends.base import Backend, BackendInfo, ModelCard
from toolcall_proxy.backends.engines.openai import OpenAI
from toolcall_proxy.backends.engines.vllm import Tokens
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import CompletionRequest, Delta, Logprob
from toolcall_proxy.core.events import Usage

_NATIVE_NAMES = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}
# The engine-specific fields that the native route takes outside `sampling_params`.
_REQUEST_FIELDS = ("session_id", "extra_key", "routed_dp_rank")
_Scored = tuple[float | None, int, str | None]  # A token's logprob, id and text.


class _Model(Struct):
    tokenizer_path: str | None = None
    has_image_understanding: bool = False
    preferred_sampling_params: Any = None


class _Server(Struct):
    max_req_input_len: int | None = None
    revision: str | None = None
    sampling_defaults: str = "model"
    schedule_low_priority_values_first: bool = False
    incremental_streaming_output: bool = False


class _SglangInfo(BackendInfo, frozen=True, kw_only=True):
    server: _Server


class _Finish(Struct):
    type: str
    message: str = ""
    status_code: int | None = None


class _Meta(Struct):
    finish_reason: _Finish | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = None
    output_token_logprobs: list[_Scored] = []
    output_top_logprobs: list[list[_Scored] | None] = []


class _Event(Struct):
    text: str = ""
    meta_info: _Meta = msgspec.field(default_factory=_Meta)
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Sglang(OpenAI):
    name = "sglang"
    warms_by_default = True
    support = "grammar"
    options: ClassVar[dict[str, str]] = OpenAI.options | {
        name: name
        for name in (
            "top_k",
            "min_p",
            "repetition_penalty",
            "min_tokens",
            "stop_token_ids",
            "ignore_eos",
            "priority",
            "cache_salt",
            "return_token_ids",
        )
    }
    own_fields = frozenset({"stop_regex", "custom_params", "watermark", *_REQUEST_FIELDS})
    default_limit = "context"
    has_adapters = True
    has_continuous_usage = True
    health_route = "/ready"  # /health generates a token, and takes at least a second.
    image_types = Backend.image_types
    needs_placeholder = True
    info: _SglangInfo

    @classmethod
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        model: _Model = await http.json_if_offered("/model_info", kind=_Model) or _Model()
        server: _Server = await http.json_if_offered("/server_info", kind=_Server) or _Server()
        backend = cls(http, card, BackendInfo())
        with_bos, without = await backend.tokenize("a"), await backend.tokenize("a", special=False)
        preferred = model.preferred_sampling_params if isinstance(model.preferred_sampling_params, dict) else {}
        return _SglangInfo(
            # A small KV pool, and the draft tokens of EAGLE, make the real limit lower than the card's.
            context=min(filter(None, (card.max_model_len, server.max_req_input_len)), default=None),
            hub_id=model.tokenizer_path or card.hub_id,
            revision=server.revision,
            adds_bos=with_bos > without if with_bos and without else None,
            count_prompt_first=True,
            supports_images=model.has_image_understanding,
            sampling={name: value for name, value in preferred.items() if name in cls.options},
            server=server,
        )

    @classmethod
    def model_name(cls, card: ModelCard) -> str:
        """SGLang answers with the base model if a request gives only the adapter's name."""
        return f"{card.parent}:{card.id}" if card.parent else card.id

    @classmethod
    def adapter_in(cls, name: str, base: ModelCard) -> str | None:
        return name.removeprefix(f"{base.id}:") if name.startswith(f"{base.id}:") else None

    def applies_defaults(self, *, images: bool) -> bool:
        return self.info.server.sampling_defaults != "model"

    async def request(
        self, completion: CompletionRequest, prompt: str, limit: int | None, options: Json
    ) -> tuple[str, Json]:
        options = options | {"skip_special_tokens": False}
        if options.get("top_k") == 0:  # Other engines take 0 to mean no limit.
            options["top_k"] = -1
        if "priority" in options and not self.info.server.schedule_low_priority_values_first:
            # The proxy follows vLLM, which schedules lower values first.
            options["priority"] = min(-options["priority"], 2**63 - 1)
        if completion.constraint.grammar:
            options["ebnf"] = completion.constraint.grammar
        if completion.images:
            return "/generate", self._image_request_body(completion, prompt, limit, options)
        return await super().request(completion, prompt, limit, options)

    def _image_request_body(self, completion: CompletionRequest, prompt: str, limit: int | None, options: Json) -> Json:
        body: Json = {
            name: options.pop(name) for name in ("priority", "cache_salt", *_REQUEST_FIELDS) if name in options
        }
        options = {_NATIVE_NAMES.get(name, name): value for name, value in options.items()}
        options |= {"max_new_tokens": limit, "stop": completion.stops, "spaces_between_special_tokens": False}
        # Send data URLs, since a JPEG's bare base64 begins with a slash, and SGLang would first try it as a path.
        body |= {"text": prompt, "image_data": [image.url for image in completion.images]}
        if self.card.parent:
            body["lora_path"] = self.card.id
        if completion.top_logprobs is not None:
            body |= {
                "return_logprob": True,
                "top_logprobs_num": completion.top_logprobs,
                "return_text_in_logprobs": True,
            }
        return body | {"sampling_params": options, "stream": True}

    def reader(self, completion: CompletionRequest) -> Callable[[bytes], Delta]:
        characters = tokens = 0  # How much of the next event repeats earlier events.

        def read_native(event: bytes) -> Delta:
            nonlocal characters, tokens
            decoded = _decode(event)
            meta, finish = decoded.meta_info, decoded.meta_info.finish_reason
            if decoded.error:
                raise self.http.refusal(decoded.error)
            if finish and finish.type == "abort":
                raise self.http.refusal(finish.message, finish.status_code)
            text, logprobs = decoded.text[characters:], _logprobs(meta, tokens)
            if not self.info.server.incremental_streaming_output:
                characters, tokens = characters + len(text), tokens + len(logprobs)
            if not finish and not completion.counts_tokens:
                return Delta(text, logprobs)
            usage = Usage(meta.prompt_tokens, meta.completion_tokens, meta.cached_tokens)
            return Delta(text, logprobs, self.finish(finish.type) if finish else None, usage)

        return read_native if completion.images else super().reader(completion)

    async def tokenize(self, text: str, *, special: bool = True) -> int | None:
        body = {"model": self.card.id, "prompt": text, "add_special_tokens": special}
        tokens: Tokens | None = await self.http.json_if_offered("/tokenize", body, Tokens)
        return tokens.count if tokens else None


def _logprobs(meta: _Meta, skipped: int) -> tuple[Logprob, ...]:
    chosen = meta.output_token_logprobs[skipped:]
    tops = meta.output_top_logprobs[skipped:] or [None] * len(chosen)
    return tuple(
        Logprob(text or "", logprob, top_logprobs=tuple(Logprob(other[2] or "", other[0]) for other in top or ()))
        for (logprob, _, text), top in zip(chosen, tops, strict=True)
    )
