"""What all engines share: writing the prompt, fitting the length, and opening a stream."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from msgspec import Struct

from toolcall_proxy.backends.http import Http
from toolcall_proxy.backends.stream import Stream
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import CompletionRequest, Delta, Image, Support, finish_reason
from toolcall_proxy.core.errors import OVERFLOW, Outage, RequestError
from toolcall_proxy.core.events import FinishReason
from toolcall_proxy.prompting.attachments import TYPES
from toolcall_proxy.templates.escaping import JOINER
from toolcall_proxy.templates.sources import TemplateSource

# MERGED backends.fields: What becomes of the request fields that no API defines: they reach the engine, are refused, or are ignored.


log = logging.getLogger(__name__)

_CONSTRAINTS = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("json_schema", "regex", "ebnf", "grammar", "custom_logit_processor"),
)
# Ignoring one of these would give a wrong result.
_REFUSED = {
    **dict.fromkeys(_CONSTRAINTS, "the proxy writes the constraint itself; give a JSON schema as the answer's format"),
    **dict.fromkeys(("lora", "adapter_id"), "this backend takes no adapter in that way"),
    **dict.fromkeys(
        ("return_token_ids", "return_prompt_token_ids", "return_input_ids_in_sglext", "return_output_ids_in_sglext"),
        "ask for token ids with return_token_ids on /v1/chat/completions",
    ),
    "input_ids": "the proxy renders the prompt itself",
}
_MAX_LOGGED_NAMES = 200
_logged_names: set[str] = set()


# Values that ask for nothing, and so are no reason to refuse a request.
_NEUTRAL = {"repetition_penalty": 1, "top_k": -1}
# Finish reasons of a generation that broke off. Ollama's is empty when the connection to its runner has closed.
_BROKEN_OFF = frozenset({"abort", "aborted", "cancelled", "canceled", "error", ""})


class ModelCard(Struct, frozen=True):
    """A model as the backend lists it. When this changes, another model has been loaded."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None  # the base model, if this is an adapter
    max_model_len: int | None = None
    meta: Any = None

    @property
    def hub_id(self) -> str:
        """Where the model's own files may be. A GGUF file's path leads to none."""
        place = self.root or self.id
        return "" if place.lower().endswith(".gguf") else place


class BackendInfo(Struct, frozen=True, kw_only=True):
    """What a backend reports about itself and its model."""

    context: int | None = None
    hub_id: str = ""
    revision: str | None = None
    source: TemplateSource | None = None  # the template and tokens that it reports
    adds_bos: bool | None = None
    drops_special_tokens: bool = False
    counts_first: bool = False  # it refuses a limit that does not fit beside the prompt
    constrained_tokens: int | None = None  # after this many tokens it restarts a constraint from its beginning
    supports_images: bool = False
    obstacle: str = ""  # why the server takes no images, though its model supports them
    sampling: Json = {}  # defaults of its own, which its raw route ignores


class Asleep(Outage):
    """The model is not in memory, and asking more would load it. Only a request may do that."""

    def __init__(self) -> None:
        super().__init__("The backend has not loaded the model", status=503, code="model_not_ready")


@dataclass(slots=True)
class _Learned:
    """Facts that show only when the backend refuses a request."""

    counts_first: bool = False


@dataclass(frozen=True)
class Backend:
    name: ClassVar[str]
    support: ClassVar[Support] = "nothing"
    options: ClassVar[dict[str, str]]  # the sampling options that it takes, and its names for them
    own_fields: ClassVar[frozenset[str]] = frozenset()  # request fields that only it knows, which go to it as they are
    # The options that its chat route takes from a generation_config.json.
    model_defaults: ClassVar[tuple[str, ...]] = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    has_adapters: ClassVar[bool] = False  # it lists LoRA adapters among its models
    reserved_strings: ClassVar[tuple[str, ...]] = ()  # texts that it would act on in a prompt
    health_route: ClassVar[str] = "/health"  # one that costs the engine no work
    image_types: ClassVar[frozenset[str]] = TYPES
    needs_placeholder: ClassVar[bool] = False  # it has no marker of its own for an image
    renders: ClassVar[bool] = False  # it can apply its own chat template

    http: Http
    card: ModelCard
    info: BackendInfo
    # The template in use, which tells whether a prompt already has its BOS.
    template: TemplateSource = field(default_factory=lambda: TemplateSource(""))
    extra_body: Json = field(default_factory=dict)  # the setting `backend_extra_body`
    _learned: _Learned = field(default_factory=_Learned)

    @classmethod
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        """Ask the backend for its facts without loading the model. Raises Asleep if that cannot be done."""
        raise NotImplementedError

    @classmethod
    async def wake(cls, http: Http, card: ModelCard) -> None:
        """Make the backend load a model that is Asleep."""

    @classmethod
    def model_name(cls, card: ModelCard) -> str:
        """What a request's `model` must be to reach that model or adapter."""
        return card.id

    @classmethod
    def adapter_in(cls, name: str, base: ModelCard) -> str | None:
        """The adapter, if the engine has a way to write one into a model's name and `name` uses it."""
        return None

    async def request(
        self, completion: CompletionRequest, prompt: str, limit: int | None, options: Json
    ) -> tuple[str, Json]:
        """Return the path and the body of a request that streams a completion of the raw prompt."""
        raise NotImplementedError

    def read(self, event: bytes) -> Delta:
        raise NotImplementedError

    def reader(self, completion: CompletionRequest) -> Callable[[bytes], Delta]:
        """Return the event reader for one stream. Images may take another route, with other events."""
        return self.read

    async def markers(self, completion: CompletionRequest) -> Iterable[str]:
        """What stands in the prompt for each image."""
        return (completion.prompt[image.start : image.end] for image in completion.images)

    def finish(self, reason: str) -> FinishReason:
        """Translate the engine's finish reason. A generation that broke off is an error, so that it can be resumed."""
        if reason.lower() in _BROKEN_OFF:
            raise self.http.refusal(f"it ended the generation with the reason {reason!r}")
        return finish_reason(reason)

    def applies_defaults(self, *, images: bool) -> bool:
        """False if the proxy must send the defaults in the model's generation_config.json itself."""
        return True

    async def tokenize(self, text: str) -> int | None:
        """The number of tokens, if the backend has a route for that."""
        return None

    async def render(self, body: Json) -> str:
        """The prompt for a chat completions request, if it `renders`."""
        raise NotImplementedError

    def check(self, completion: CompletionRequest) -> None:
        """Refuse an option that would change the answer, and that this backend would ignore."""
        if name := self.lacks(completion.sampling):
            message = f"{name}: the {self.name} backend has no such option"
            raise RequestError(message, code="unsupported_parameter", param=name)
        if completion.images and completion.sampling.get("return_token_ids"):
            message = "return_token_ids: the backend returns no token ids for a prompt with images"
            raise RequestError(message, code="unsupported_parameter", param="return_token_ids")

    def lacks(self, sampling: Json) -> str | None:
        asked = (name for name, value in sampling.items() if value and value != _NEUTRAL.get(name))
        return next((name for name in asked if not self._name_of(name) and name != "max_tokens"), None)

    def knows(self, name: str) -> bool:
        """Whether a request field that no API defines is to reach this backend."""
        return name in self.own_fields or self.extra_body.get(name, False) is None

    async def probe(self) -> BackendInfo:
        """Check the engine's health, and return the current facts. Raises RequestError if it is unhealthy."""
        try:
            if self.health_route:
                await self.http.json_if_offered(self.health_route, kind=object)
        except RequestError as error:
            if error.code != "backend_unauthorized":  # a gateway may keep this route to itself
                raise
        return self.info

    async def count(self, prompt: str, images: tuple[Image, ...] = (), *, by_usage: bool = True) -> int:
        """The prompt's tokens. Where no route counts them, `by_usage` lets the backend read it and report them."""
        completion = CompletionRequest(prompt=prompt, images=images, sampling={"max_tokens": 1})
        count = None if images else await self.tokenize(await self._prompt(completion))
        if count is None and by_usage:
            count = await _prompt_usage(await self.open(completion, {}))
        return count or 0

    async def open(self, completion: CompletionRequest, headers: Mapping[str, str]) -> Stream:
        """A stream whose first event has come. The caller closes it."""
        backend = replace(self, card=ModelCard(completion.adapter, parent=self.card.id)) if completion.adapter else self
        try:
            return await (backend._open_with_images if completion.images else backend._open_to_fit)(completion, headers)
        except RequestError as error:
            if error.code == OVERFLOW:
                raise self.overflow(error.message) from error
            raise

    def limit(self, wanted: int | None, prompt: str) -> int | None:
        """The length limit to send, where the client's is `wanted`."""
        return min(wanted, self.info.context) if wanted and self.info.context else wanted

    def overflow(self, message: str) -> RequestError:
        """Make the error for a context overflow, in the wording by which agents recognise one."""
        known = f"This model's maximum context length is {self.info.context} tokens. " if self.info.context else ""
        return RequestError(known + message, code=OVERFLOW, param="messages")

    async def _open_to_fit(self, completion: CompletionRequest, headers: Mapping[str, str]) -> Stream:
        """Send the length limit as it is. If that overflows the context, count the prompt and send one that fits."""
        prompt = await self._prompt(completion)
        limit = self.limit(completion.sampling.get("max_tokens"), prompt)
        if not (self.info.counts_first or self._learned.counts_first):
            try:
                return await self._open(completion, prompt, limit, headers)
            except RequestError as error:
                if error.code != OVERFLOW or not limit or not self.info.context:
                    raise
        stream = await self._open(completion, prompt, await self._fitted(prompt, limit), headers)
        self._learned.counts_first = True
        return stream

    async def _open_with_images(self, completion: CompletionRequest, headers: Mapping[str, str]) -> Stream:
        """Images cannot be counted first, so a limit that overflows is dropped. The context then ends the answer."""
        prompt = await self._prompt(completion)
        if limit := completion.sampling.get("max_tokens"):
            try:
                return await self._open(completion, prompt, limit, headers)
            except RequestError as error:
                if error.code != OVERFLOW:
                    raise
        return await self._open(completion, prompt, None, headers)

    async def _open(
        self, completion: CompletionRequest, prompt: str, limit: int | None, headers: Mapping[str, str]
    ) -> Stream:
        options = {own: value for name, value in completion.sampling.items() if (own := self._name_of(name))}
        path, body = await self.request(completion, prompt, limit, options)
        for name, value in self.extra_body.items():
            if isinstance(value, dict) and isinstance(body.get(name), dict):
                body[name] = value | body[name]
            elif value is not None:
                body.setdefault(name, value)
        stream = Stream(self.http, await self.http.open(path, body, headers), self.reader(completion))
        try:
            await stream.begin()
        except BaseException:
            await stream.aclose()
            raise
        return stream

    def _name_of(self, option: str) -> str | None:
        """The backend's name for an option, or None if it lacks that option."""
        return self.options.get(option) or (option if option in self.own_fields or option in self.extra_body else None)

    async def _fitted(self, prompt: str, limit: int | None) -> int | None:
        context = self.info.context
        if not context or (limit and len(prompt.encode()) + limit < context):  # a token has at least a byte
            return limit
        count = await self.tokenize(prompt) or await _prompt_usage(
            await self._open(CompletionRequest(prompt=prompt), prompt, 1, {})
        )
        return limit if count is None else max(1, min(limit or context, context - count - 1))

    async def _prompt(self, completion: CompletionRequest) -> str:
        """The prompt as this engine needs it: with its marker for each image, no hazards, and no second BOS."""
        pieces, start = list[str](), 0
        for image, marker in zip(
            completion.images, await self.markers(completion) if completion.images else (), strict=True
        ):
            pieces += self._escape_hazards(completion.prompt[start : image.start]), marker
            start = image.end
        pieces.append(self._escape_hazards(completion.prompt[start:]))
        return "".join([self._without_bos(pieces[0]), *pieces[1:]])

    def _escape_hazards(self, text: str) -> str:
        """The guard has already escaped those in messages. This catches any from a template or its variables."""
        for hazard in self.reserved_strings:
            text = text.replace(hazard, hazard[0] + JOINER + hazard[1:])
        return text

    def _without_bos(self, prompt: str) -> str:
        adds = "bos_token" in self.template.text if self.info.adds_bos is None else self.info.adds_bos
        return prompt.removeprefix(self.template.tokens.get("bos_token", "")) if adds else prompt


async def _prompt_usage(stream: Stream) -> int | None:
    """Read the stream to its end, and return the prompt's tokens if it reports them."""
    count = None
    async with aclosing(stream):
        while deltas := await stream.read():
            count = next((delta.usage.prompt for delta in deltas if delta.usage), count)
    return count


def engine_options(backend: Backend, fields: Json) -> Json:
    """Pick the fields that the backend knows. The name of any that is ignored is logged once."""
    options = {}
    for name, value in fields.items():
        if backend.knows(name):
            options[name] = value
        elif name in _REFUSED:
            if value or value == {}:
                raise RequestError(f"{name}: {_REFUSED[name]}", code="unsupported_parameter", param=name)
        elif name[:64] not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
            _logged_names.add(name[:64])
            log.warning("ignoring the unknown request field %r", name[:64])
    return options
