"""vLLM's /v1/completions. That route takes no images, so a prompt with images goes to the route for token ids."""

import dataclasses
import re
from collections.abc import Mapping
from typing import ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.backends.base import Backend, BackendInfo, ModelCard
from toolcall_proxy.backends.engines.openai import OpenAI
from toolcall_proxy.backends.http import Http
from toolcall_proxy.backends.stream import Stream
from toolcall_proxy.core.chat import Sampling
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import CompletionRequest
from toolcall_proxy.core.errors import Outage, RequestError
from toolcall_proxy.templates.sources import from_config

_GENERATE = "/inference/v1/generate"
_BLACK_SQUARE = (  # It is 64 pixels wide, since some models refuse a smaller image.
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
)
# The engine-specific fields that the route for token ids takes outside `sampling_params`.
_REQUEST_FIELDS = ("session_id", "return_tokens_as_token_ids")
_RAW_TEXT = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
# From this minor version, xgrammar compiles a plain grammar against a vocabulary without the special tokens, which
# would mask the model's own markers. The same grammar inside a structural tag gets the full vocabulary.
_FIRST_TO_NEED_TAG = 33
# The guidance backend knows only an older kind of structural tag, which has `triggers`.
_TAG_REFUSAL = re.compile(r"structural[ _]tag|triggers", re.IGNORECASE)


class Tokens(Struct):
    """The answer of /tokenize, in vLLM and in SGLang."""

    count: int
    tokens: list[int] = []


class _Text(Struct):
    prompt: str


class _VllmInfo(BackendInfo, frozen=True, kw_only=True):
    grammar_in_tag: bool


class Vllm(OpenAI):
    name = "vllm"
    warms_by_default = True
    support = "grammar"
    options: ClassVar[dict[str, str]] = {
        name: name for name in (*Sampling.__struct_fields__, "return_token_ids") if name != "max_tokens"
    }
    own_fields = frozenset({"watermarking", "stream_interval", "logprob_token_ids", *_REQUEST_FIELDS})
    model_defaults = (*Backend.model_defaults, "presence_penalty", "frequency_penalty")
    default_limit = "context"
    has_adapters = True
    has_continuous_usage = True
    health_route = "/health"
    image_types = Backend.image_types
    needs_placeholder = True
    renders = True
    info: _VllmInfo

    @classmethod
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        info = await http.json_if_offered("/tokenizer_info")
        source = from_config("the backend's /tokenizer_info", info) if info else None
        supports_images = await _supports_images(http, card)
        return _VllmInfo(
            grammar_in_tag=await _needs_grammar_in_tag(http),
            context=card.max_model_len,
            hub_id=card.hub_id,
            source=source,
            adds_bos=False,
            supports_images=supports_images,
            image_obstacle=await _image_obstacle(http) if supports_images else "",
        )

    @classmethod
    async def load_adapter(cls, http: Http, name: str) -> None:
        """vLLM's resolver plugins look for an adapter when any route gets an unknown model name."""
        try:
            await http.json("/tokenize", {"model": name, "prompt": " "})
        except RequestError as error:
            # The adapter failed to load, or may still be loading. Any other error means that there is none.
            if error.status == 504 or (error.status == 400 and "lora" in error.backend_text.lower()):
                raise

    @property
    def _needs_bos(self) -> bool:
        """Whether to ask vLLM to add the BOS token. That is needed if the template uses it and its text is unknown."""
        return "bos_token" in self.template.text and "bos_token" not in self.template.tokens

    async def probe(self) -> BackendInfo:
        """vllm-router fails /health if any of its engines is down, and /readiness only if all are."""
        try:
            return await super().probe()
        except RequestError as error:
            if error.code != "backend_busy" or await self.http.json_if_offered("/readiness", kind=object) is None:
                raise
        return self.info

    def applies_defaults(self, *, images: bool) -> bool:
        return not images

    async def request(
        self, completion: CompletionRequest, prompt: str, limit: int | None, options: Json
    ) -> tuple[str, Json]:
        options = options | _RAW_TEXT
        if completion.constraint.grammar:
            options["structured_outputs"] = self._structured_outputs(completion.constraint.grammar)
        if completion.images:
            return _GENERATE, await self._image_request_body(completion, prompt, limit, options)
        return await super().request(completion, prompt, limit, options | {"add_special_tokens": self._needs_bos})

    def _structured_outputs(self, grammar: str) -> Json:
        if not self.info.grammar_in_tag:
            return {"grammar": grammar}
        tag = {"type": "structural_tag", "format": {"type": "grammar", "grammar": grammar}}
        return {"structural_tag": msgspec.json.encode(tag).decode()}

    async def _open(
        self, completion: CompletionRequest, prompt: str, limit: int | None, headers: Mapping[str, str]
    ) -> Stream:
        """No route tells which structured outputs backend runs, so a refused tag is sent again as a plain grammar."""
        try:
            return await super()._open(completion, prompt, limit, headers)
        except RequestError as error:
            sent_tag = completion.constraint.grammar and self.info.grammar_in_tag
            if not (sent_tag and _TAG_REFUSAL.search(error.backend_text)):
                raise
        plain = dataclasses.replace(self, info=replace(self.info, grammar_in_tag=False))
        return await plain._open(completion, prompt, limit, headers)

    async def _image_request_body(
        self, completion: CompletionRequest, prompt: str, limit: int | None, options: Json
    ) -> Json:
        tokens: Tokens = await self.http.json("/tokenize", self._tokenize_body(prompt), Tokens)
        body = {name: options.pop(name) for name in ("priority", "cache_salt", *_REQUEST_FIELDS) if name in options}
        options |= {
            "stop": completion.stops,
            "logprobs": completion.top_logprobs,
            "extra_args": options.pop("vllm_xargs", None),
        }
        return body | {
            "model": self.card.id,
            "token_ids": tokens.tokens,
            "content_parts": [{"type": "image_url", "url": image.url} for image in completion.images],
            "sampling_params": options | ({"max_tokens": limit} if limit else {}),
            "output_mode": "text",
            "stream": True,
            "stream_options": self._stream_options(completion),
        }

    async def tokenize(self, text: str) -> int | None:
        tokens: Tokens | None = await self.http.json_if_offered("/tokenize", self._tokenize_body(text), Tokens)
        return tokens.count if tokens else None

    def _tokenize_body(self, text: str) -> Json:
        return {"model": self.card.id, "prompt": text, "add_special_tokens": self._needs_bos}

    async def render(self, body: Json) -> str:
        tokens: Tokens = await self.http.json("/tokenize", body, Tokens)
        text: _Text = await self.http.json("/detokenize", {"model": self.card.id, "tokens": tokens.tokens}, _Text)
        return text.prompt


async def _needs_grammar_in_tag(http: Http) -> bool:
    """A router may hide the version, and a build from source may report 0.1.dev. Both count as a recent release."""
    version = (await http.json_if_offered("/version") or {}).get("version")
    release = re.match(r"0\.(\d{1,4})\.\d", str(version))
    return not release or int(release[1]) >= _FIRST_TO_NEED_TAG


async def _supports_images(http: Http, card: ModelCard) -> bool:
    """No route reports this, but only a vision model can count an image's tokens."""
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": _BLACK_SQUARE}}]}
    try:
        await http.json("/tokenize", {"model": card.id, "messages": [message]}, Tokens)
    except RequestError as error:
        if isinstance(error, Outage) or error.status in (429, 504):  # These errors say nothing about images.
            raise
        return False
    return True


async def _image_obstacle(http: Http) -> str:
    """Return why the route for images cannot be used, or an empty string if it can.

    The probe sends an invalid `output_mode`. A release that can answer in text names that mode in its 400.
    """
    try:
        await http.json(_GENERATE, {"token_ids": [], "sampling_params": {}, "output_mode": "?"})
    except Outage:
        raise
    except RequestError as error:
        if error.code == "backend_unauthorized":
            return "start vLLM with --enable-scale-out"
        if re.search("['`]text['`]", error.backend_text):  # The Rust front end quotes with backticks.
            return ""
    return f"{_GENERATE} is missing or too old; start vLLM 0.32 or later with --enable-scale-out"
