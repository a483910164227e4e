"""Ollama's /api/generate in raw mode. Its /v1/completions would apply a template a second time."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.backends.base import Backend, BackendInfo, ModelCard
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import CompletionRequest, Delta, Logprob
from toolcall_proxy.core.events import Usage
from toolcall_proxy.templates.sources import TemplateSource

# The last release that is known to keep special tokens in raw mode. 0.33 drops them, and has no switch.
_KEEPS_SPECIAL_TOKENS = (0, 24)
# A Modelfile's first instruction names the model's GGUF file. A later FROM is a projector, or part of some text.
_MODEL_FILE = re.compile(r"\A(?:#.*\n|\n)*FROM (.+[/\\]sha256-[0-9a-f]{64})$", re.MULTILINE)


class _Event(Struct, gc=False):
    response: str = ""
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int = 0
    eval_count: int = 0
    logprobs: tuple[Logprob, ...] | None = None
    error: Any = None


class _Shown(Struct):
    modelfile: str = ""
    template: str = ""
    parameters: str = ""  # The Modelfile's parameters, one on each line.
    capabilities: list[str] | None = None
    model_info: Json | None = None


class _Running(Struct):
    name: str = ""
    context_length: int | None = None


class _Processes(Struct):
    models: list[_Running] | None = None


class _OllamaInfo(BackendInfo, frozen=True, kw_only=True):
    fixed_context: bool  # The Modelfile sets the context length.


_decode = msgspec.json.Decoder(_Event).decode


class Ollama(Backend):
    name = "ollama"
    support = "schema"
    reserved_strings = ("[img-",)
    image_types = Backend.image_types - {"image/gif", "image/webp"}  # Some runners cannot decode these.
    options: ClassVar[dict[str, str]] = {"repetition_penalty": "repeat_penalty"} | {
        name: name
        for name in ("temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty")
    }
    own_fields = frozenset({"repeat_penalty"})
    # The limit is never capped, since the context length that Ollama reports may come from another client's request.
    accepts_any_limit = True
    dates_models = True
    info: _OllamaInfo

    @classmethod
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        version = str((await http.json("/api/version")).get("version"))
        shown: _Shown = await http.json("/api/show", {"model": card.id}, _Shown)
        info, asked = shown.model_info or {}, re.search(r"^num_ctx\s+([1-9]\d*)$", shown.parameters, re.MULTILINE)
        trained = info.get(f"{info.get('general.architecture')}.context_length")
        file = _MODEL_FILE.search(shown.modelfile)
        return _OllamaInfo(
            context=min(int(asked[1]), trained or int(asked[1])) if asked else None,
            fixed_context=bool(asked),
            supports_images="vision" in (shown.capabilities or ()),
            hub_id=card.hub_id,
            # Most models carry a Go template, which is of no use here.
            source=TemplateSource("the backend's /api/show", shown.template) if "{%" in shown.template else None,
            gguf_file=file[1] if file else "",
            adds_bos=info.get("tokenizer.ggml.add_bos_token"),
            drops_special_tokens=tuple(map(int, re.findall(r"\d+", version)[:2])) > _KEEPS_SPECIAL_TOKENS,
        )

    @classmethod
    async def describe(cls, http: Http, card: ModelCard) -> BackendInfo:
        return await (await cls.connect(http, card, wake=False)).probe()

    @classmethod
    def swaps_models(cls, card: ModelCard) -> bool:
        return True

    @classmethod
    async def is_loaded(cls, http: Http, card: ModelCard) -> bool:
        return await _running(http, card) is not None

    async def probe(self) -> BackendInfo:
        """Unless the Modelfile sets the context length, Ollama reports it only while the model is loaded."""
        running = await _running(self.http, self.card)
        if not running or not running.context_length or self.info.fixed_context:
            return self.info
        return replace(self.info, context=running.context_length)

    async def markers(self, completion: CompletionRequest) -> Iterable[str]:
        return (f"[img-{index}]" for index in range(len(completion.images)))

    async def request(
        self, completion: CompletionRequest, prompt: str, limit: int | None, options: Json
    ) -> tuple[str, Json]:
        # An explicit stop list replaces the model's own, which could cut a call. Unless `truncate` and `shift` are
        # false, Ollama silently drops the start of a long prompt.
        options = options | {"stop": completion.stops, "num_predict": limit or -1}
        body = {
            "model": self.card.id,
            "prompt": prompt,
            "raw": True,
            "think": False,  # Otherwise Ollama removes the reasoning from the text, even in raw mode.
            "truncate": False,
            "shift": False,
            "options": options,
        }
        if completion.images:
            body["images"] = [image.data for image in completion.images]
        if completion.top_logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": completion.top_logprobs}
        if completion.constraint.schema is not None:
            body["format"] = completion.constraint.schema
        return "/api/generate", body

    def read(self, event: bytes) -> Delta:
        decoded = _decode(event)
        if decoded.error:
            raise self.http.refusal(decoded.error)
        if not decoded.done:
            return Delta(decoded.response, decoded.logprobs or ())
        usage = Usage(decoded.prompt_eval_count, decoded.eval_count)
        return Delta(decoded.response, decoded.logprobs or (), self.finish(decoded.done_reason), usage)


async def _running(http: Http, card: ModelCard) -> _Running | None:
    processes: _Processes | None = await http.json_if_offered("/api/ps", kind=_Processes)
    return next((model for model in (processes and processes.models) or () if model.name == card.id), None)
