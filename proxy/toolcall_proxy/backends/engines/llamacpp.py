"""llama.cpp's native /completion, which reports why a generation stopped, and llama-swap in front of it.

llama-swap starts a server for each model on request, and usually stops the previous one. Each of its routes that names
a model starts that model, so only a client's request may lead to one.
"""

import re
from collections.abc import Iterable
from contextlib import aclosing
from itertools import pairwise
from typing import Any, ClassVar
from urllib.parse import quote

import msgspec
from msgspec import Struct

from toolcall_proxy.backends.base import Asleep, Backend, BackendInfo, ModelCard
from toolcall_proxy.backends.engines.openai import OpenAI
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import CompletionRequest, Delta, Logprob
from toolcall_proxy.core.errors import Outage, RequestError
from toolcall_proxy.core.events import Usage
from toolcall_proxy.templates.sources import from_config

_PATTERN_TRIGGER = 2  # llama.cpp's number for a grammar trigger that is a regular expression.


class _Timings(Struct, frozen=True):
    cache_n: int | None = None


class _Event(Struct, gc=False):
    content: str = ""
    stop: bool = False
    stop_type: str = ""
    stopped_limit: bool = False  # Older builds have this in place of `stop_type`.
    id_slot: int = -1  # Only the last event has the true slot.
    tokens_evaluated: int = 0
    tokens_predicted: int = 0
    timings: _Timings = _Timings()
    completion_probabilities: tuple[Logprob, ...] | None = None
    error: Any = None


class _Settings(Struct):
    n_ctx: int | None = None


class _Props(Struct):
    chat_template: str = ""
    chat_template_tool_use: str = ""
    bos_token: str | None = None
    eos_token: str | None = None
    default_generation_settings: _Settings | None = None
    modalities: dict[str, bool] = {}
    media_marker: str = "<__media__>"
    total_slots: int | None = None
    is_sleeping: bool = False
    models_autoload: bool = False  # Only a server in router mode sets this.


class _Status(Struct):
    args: list[str] = []  # The command with which a router starts the model's server.


class _Architecture(Struct):
    input_modalities: list[str] = []


class _Listed(Struct):
    """What a model card says of a model, which need not be loaded."""

    meta: _Settings | None = None
    status: _Status | None = None
    architecture: _Architecture | None = None


class _Tokens(Struct):
    tokens: list[int]


class _Prompt(Struct):
    prompt: str


_decode = msgspec.json.Decoder(_Event).decode


class LlamaCpp(Backend):
    name = "llamacpp"
    support = "grammar"
    options: ClassVar[dict[str, str]] = {"repetition_penalty": "repeat_penalty"} | {
        name: name
        for name in (
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "seed",
            "frequency_penalty",
            "presence_penalty",
            "logit_bias",
            "ignore_eos",
        )
    }
    own_fields = frozenset(
        {
            *("repeat_penalty", "repeat_last_n", "typical_p", "top_n_sigma", "min_keep", "samplers"),
            *("dynatemp_range", "dynatemp_exponent", "xtc_probability", "xtc_threshold"),
            *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
            *("mirostat", "mirostat_tau", "mirostat_eta", "adaptive_target", "adaptive_decay"),
            *("lora", "cache_prompt", "n_cache_reuse", "id_slot", "n_keep", "n_indent", "t_max_predict_ms"),
        }
    )
    reserved_strings = ("<__media_",)
    image_types = Backend.image_types - {"image/webp"}
    renders = True

    @classmethod
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        try:
            props: _Props = await http.json(_props_path(card), kind=_Props)
            if props.is_sleeping:
                raise Asleep
            path = cls._path("/tokenize?autoload=false", card)
            bos: _Tokens = await http.json(path, _tokenize_body(card, ""), _Tokens)
        except RequestError as error:
            if error.status != 400 or "not loaded" not in error.backend_text:
                raise
            if (await http.json("/props", kind=_Props)).models_autoload:
                raise Asleep from error
            message = f"the router has not loaded {card.id}, and loads no model on request"
            raise Outage(message, status=503, code="model_not_ready") from error
        templates = {"default": props.chat_template, "tool_use": props.chat_template_tool_use}
        config = {"chat_template": templates, "bos_token": props.bos_token, "eos_token": props.eos_token}
        return BackendInfo(
            context=props.default_generation_settings.n_ctx if props.default_generation_settings else None,
            hub_id=card.hub_id,
            source=from_config("the backend's /props", config),
            adds_bos=bool(bos.tokens),
            single_slot=props.total_slots == 1,
            supports_images=props.modalities.get("vision", False),
        )

    @classmethod
    async def wake(cls, http: Http, card: ModelCard) -> None:
        # Loading may be slow, and `open` has the long timeout of a generation.
        async with aclosing(await http.open(cls._path("/tokenize", card), _tokenize_body(card, ""))):
            pass

    @classmethod
    async def describe(cls, http: Http, card: ModelCard) -> BackendInfo:
        try:
            listed = msgspec.convert(card, _Listed, from_attributes=True)
        except msgspec.ValidationError:
            return BackendInfo()
        context = (listed.meta and listed.meta.n_ctx) or (listed.status and _context_in(listed.status.args))
        images = bool(listed.architecture and "image" in listed.architecture.input_modalities)
        return BackendInfo(context=context or None, supports_images=images)

    @classmethod
    def swaps_models(cls, card: ModelCard) -> bool:
        return card.status is not None  # Only a router gives a status.

    @classmethod
    async def is_loaded(cls, http: Http, card: ModelCard) -> bool:
        props: _Props | None = await http.json_if_offered(_props_path(card), kind=_Props)
        return props is not None and not props.is_sleeping

    @classmethod
    def metrics_path(cls, card: ModelCard) -> str:
        return "/metrics" if card.status is None else f"/metrics?model={quote(card.id)}&autoload=false"

    @classmethod
    def _path(cls, route: str, card: ModelCard) -> str:
        """Return the path of a route that llama-swap does not forward by the model in the request."""
        return route

    async def markers(self, completion: CompletionRequest) -> Iterable[str]:
        """Ask for the marker each time, since it changes at each start and whenever a router reloads the model."""
        await self.wake(self.http, self.card)
        props: _Props = await self.http.json(f"/props?model={quote(self.card.id)}", kind=_Props)
        return [props.media_marker] * len(completion.images)

    async def request(
        self, completion: CompletionRequest, prompt: str, limit: int | None, options: Json
    ) -> tuple[str, Json]:
        body = {"model": self.card.id, "prompt": prompt, "stream": True, "n_predict": limit or -1, **options}
        body |= {"stop": completion.stops, "preserved_tokens": completion.preserved}
        # Hybrid and sliding-window models can go back only to a checkpoint. Older builds ignore this field.
        body["message_delimiters"] = [{"role": role, "delimiter": text} for role, text in completion.message_delimiters]
        if completion.slot is not None:
            body.setdefault("id_slot", completion.slot)
        if completion.images:
            body["prompt"] = {"prompt_string": prompt, "multimodal_data": [image.data for image in completion.images]}
        if "logit_bias" in options:
            body["logit_bias"] = [[int(token), bias] for token, bias in options["logit_bias"].items()]
        if completion.top_logprobs is not None:
            body["n_probs"] = max(completion.top_logprobs, 1)
        if completion.constraint.grammar:
            body["grammar"] = completion.constraint.grammar
        if completion.constraint.triggers:
            patterns = (re.sub(r"[\\^$.*+?()\[\]{}|]", r"\\\g<0>", text) for text in completion.constraint.triggers)
            body["grammar_lazy"] = True
            body["grammar_triggers"] = [{"type": _PATTERN_TRIGGER, "value": pattern} for pattern in patterns]
        return "/completion", body

    def read(self, event: bytes) -> Delta:
        decoded = _decode(event)
        if decoded.error:
            raise self.http.refusal(decoded.error)
        if not decoded.stop:
            return Delta(decoded.content, decoded.completion_probabilities or ())
        usage = Usage(decoded.tokens_evaluated, decoded.tokens_predicted, decoded.timings.cache_n)
        reason = decoded.stop_type or ("limit" if decoded.stopped_limit else "eos")
        slot = None if self.info.single_slot or decoded.id_slot < 0 else decoded.id_slot
        return Delta(decoded.content, (), self.finish(reason), usage, slot=slot)

    async def tokenize(self, text: str) -> int | None:
        tokens: _Tokens = await self.http.json(
            self._path("/tokenize", self.card), _tokenize_body(self.card, text), _Tokens
        )
        return len(tokens.tokens)

    async def render(self, body: Json) -> str:
        rendered: _Prompt = await self.http.json(self._path("/apply-template", self.card), body, _Prompt)
        return rendered.prompt


def _context_in(arguments: list[str]) -> int:
    """Return the context of one slot under a server's arguments, or 0 if they leave it to the model."""
    numbers = {flag: int(value) for flag, value in pairwise(arguments) if value.isdecimal()}
    slots = 1 if "--kv-unified" in arguments else numbers.get("--parallel") or 1
    return numbers.get("--ctx-size", 0) // slots


def _props_path(card: ModelCard) -> str:
    """A router answers this with a 400 if it has not loaded the model."""
    return f"/props?model={quote(card.id)}&autoload=false"


def _tokenize_body(card: ModelCard, text: str) -> Json:
    return {"model": card.id, "content": text, "add_special": True}


class _Process(Struct):
    model: str = ""
    state: str = ""


class _Processes(Struct):
    running: list[_Process] = []


class LlamaSwap(LlamaCpp):
    """A llama.cpp server behind llama-swap. The route /health is llama-swap's own, and starts no model."""

    name = "llama-swap"

    @classmethod
    async def connect(cls, http: Http, card: ModelCard, *, wake: bool) -> Backend:
        """A model that is not served by llama.cpp has no /props, and gets the adapter for plain servers."""
        if not wake:  # Even a model that is listed as loaded may be stopped by now, and a query would restart it.
            raise Asleep
        try:
            await (await http.open(f"/props?model={quote(card.id)}")).aclose()
        except RequestError as error:
            if error.code != "backend_refused":
                raise
            return await OpenAI.connect(http, card, wake=True)
        return await super().connect(http, card, wake=True)

    @classmethod
    def swaps_models(cls, card: ModelCard) -> bool:
        return True

    @classmethod
    async def is_loaded(cls, http: Http, card: ModelCard) -> bool:
        processes: _Processes = await http.json("/running", kind=_Processes)
        return _Process(card.id, "ready") in processes.running

    @classmethod
    def metrics_path(cls, card: ModelCard) -> str:
        return "/metrics"

    @classmethod
    def _path(cls, route: str, card: ModelCard) -> str:
        return f"/upstream/{quote(card.id)}{route}"
