"""The base class of the engine adapters.

An adapter says how its engine spells a request and an event. This class does the rest: it selects the request's
options, finishes the prompt, chooses a token limit that fits the context, and opens the stream.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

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

log = logging.getLogger(__name__)

_CONSTRAINT_FIELDS = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("json_schema", "regex", "ebnf", "grammar", "custom_logit_processor"),
)
# Request fields that are refused unless the engine supports them, because ignoring them would give a wrong result.
_REFUSED_FIELDS = {
    **dict.fromkeys(
        _CONSTRAINT_FIELDS, "the proxy writes the constraint itself; give a JSON schema as the answer's format"
    ),
    **dict.fromkeys(("lora", "adapter_id"), "this backend takes no adapter in that way"),
    **dict.fromkeys(
        ("return_token_ids", "return_prompt_token_ids", "return_input_ids_in_sglext", "return_output_ids_in_sglext"),
        "ask for token ids with return_token_ids on /v1/chat/completions",
    ),
    "input_ids": "the proxy renders the prompt itself",
}
_MAX_LOGGED_NAMES = 200
_logged_names: set[str] = set()  # The unknown request fields that have been logged.

# These values turn their option off, so they are accepted even if the engine lacks the option.
_NEUTRAL_VALUES = {"repetition_penalty": 1, "top_k": -1}
# The finish reasons of an aborted generation. Ollama's reason is empty when the connection to its runner has closed.
_ABORT_REASONS = frozenset({"abort", "aborted", "cancelled", "canceled", "error", ""})
# The token limit for an engine that needs one, when neither the request nor the context length suggests another.
_FALLBACK_LIMIT = 4096
_MAX_WAKINGS = 3  # A router may unload a model for another client before the proxy has inspected it.

# The token limit for a request that sets none: no limit, the context length, or the room that the prompt leaves.
DefaultLimit = Literal["none", "context", "room"]


class ModelCard(Struct, frozen=True):
    """An entry of the backend's /v1/models. A changed card means that the backend has loaded another model."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None  # The base model, if this card is a LoRA adapter.
    max_model_len: int | None = None
    created: Any = None  # Kept only for an engine that `dates_models`.
    # llama.cpp and llama-swap describe a model in these. Other servers use the same names for other shapes.
    meta: Any = None
    status: Any = None
    architecture: Any = None

    @property
    def hub_id(self) -> str:
        """The Hugging Face id or the folder that may hold the model's files. It is empty for a GGUF file."""
        place = self.root or self.id
        return "" if place.lower().endswith(".gguf") else place


class BackendInfo(Struct, frozen=True, kw_only=True):
    """What a backend reports about itself and its model."""

    context: int | None = None
    answer_room: int = 0  # An answer may pass the context by this many tokens, though a prompt may not.
    hub_id: str = ""
    revision: str | None = None
    source: TemplateSource | None = None  # The chat template and special tokens that the backend reports.
    gguf_file: str = ""  # The path of the model's file on the backend's machine, if the template is only there.
    adds_bos: bool | None = None  # None means unknown.
    drops_special_tokens: bool = False
    count_prompt_first: bool = False  # The token limit must fit beside the prompt, so the prompt is counted first.
    largest_limit: int | None = None  # A larger token limit is not sent, and the proxy enforces it instead.
    constrained_tokens: int | None = None  # After this many tokens, the engine restarts a grammar from its beginning.
    single_slot: bool = False  # llama.cpp has only one slot, so a request need never name a slot.
    supports_images: bool = False
    image_obstacle: str = ""  # Why the server takes no images, although its model supports them.
    sampling: Json = {}  # The server's sampling defaults, which its completions route does not apply.


class Asleep(Outage):
    """The model is not in memory, and a further query would load it. Only a client's request may cause that."""

    def __init__(self) -> None:
        super().__init__("The backend has not loaded the model", status=503, code="model_not_ready")


@dataclass(slots=True)
class _LearnedInfo:
    """The part of BackendInfo that shows only when the backend refuses a request."""

    count_prompt_first: bool = False


@dataclass(frozen=True)
class Backend:
    """One model on one engine. A subclass describes its engine in the class variables, and overrides the hooks."""

    name: ClassVar[str]
    options: ClassVar[dict[str, str]]  # Maps each supported sampling option to the engine's name for it.
    own_fields: ClassVar[frozenset[str]] = frozenset()  # Engine-specific request fields, which are sent unchanged.
    # The options that the engine's chat route takes from a generation_config.json.
    model_defaults: ClassVar[tuple[str, ...]] = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    default_limit: ClassVar[DefaultLimit] = "none"
    accepts_any_limit: ClassVar[bool] = False  # A token limit above the context length is no error.
    warms_by_default: ClassVar[bool] = True  # The setting `cache_warming: auto` applies to this engine.
    has_adapters: ClassVar[bool] = False  # The engine lists LoRA adapters among its models.
    dates_models: ClassVar[bool] = False  # A card's `created` is when the model last changed, and not just the time.
    reserved_strings: ClassVar[tuple[str, ...]] = ()  # Strings that the engine would interpret in a prompt.
    health_route: ClassVar[str] = "/health"  # It is polled, so it must cost the engine no work.
    image_types: ClassVar[frozenset[str]] = TYPES
    needs_placeholder: ClassVar[bool] = False  # The engine has no image marker, so the template must write one.
    renders: ClassVar[bool] = False  # The engine can apply its own chat template.
    renders_tools: ClassVar[bool] = True  # It then shows tools and past calls as that template does.

    http: Http
    card: ModelCard
    info: BackendInfo
    # The template in use, which tells whether a prompt already has its BOS token.
    template: TemplateSource = field(default_factory=lambda: TemplateSource(""))
    extra_body: Json = field(default_factory=dict)  # The setting `backend_extra_body`.
    _learned: _LearnedInfo = field(default_factory=_LearnedInfo)

    # The hooks that an adapter overrides.

    @property
    def support(self) -> Support:
        """The kind of constrained decoding that the engine offers."""
        return "nothing"

    @classmethod
    async def inspect(cls, http: Http, card: ModelCard) -> BackendInfo:
        """Query the backend without loading the model. Raises Asleep if the query would load it."""
        raise NotImplementedError

    @classmethod
    async def wake(cls, http: Http, card: ModelCard) -> None:
        """Make the backend load a model that is Asleep."""

    @classmethod
    async def connect(cls, http: Http, card: ModelCard, *, wake: bool) -> "Backend":
        """Inspect the model. If it is not in memory, `wake` chooses between loading it and raising Asleep."""
        for _ in range(_MAX_WAKINGS if wake else 0):
            try:
                return cls(http, card, await cls.inspect(http, card))
            except Asleep:
                await cls.wake(http, card)
        return cls(http, card, await cls.inspect(http, card))

    @classmethod
    async def describe(cls, http: Http, card: ModelCard) -> BackendInfo:
        """Return the context length and the support for images, as far as they can be told without loading."""
        return BackendInfo(context=card.max_model_len)

    @classmethod
    def swaps_models(cls, card: ModelCard) -> bool:
        """Whether the engine loads the model that a request names, and may unload another. Its list can grow too."""
        return False

    @classmethod
    async def is_loaded(cls, http: Http, card: ModelCard) -> bool:
        """Ask an engine that `swaps_models` whether the model is in memory now. The question must not load it."""
        raise NotImplementedError

    @classmethod
    async def load_adapter(cls, http: Http, name: str) -> None:
        """If the engine finds LoRA adapters by itself on their first use, make it look for this one."""

    @classmethod
    def metrics_path(cls, card: ModelCard) -> str:
        """Return the path of the engine's Prometheus metrics for this model. A request for it must load nothing."""
        return "/metrics"

    @classmethod
    def can_check_health(cls, http: Http) -> bool:
        """Return False to skip the health check that is due now."""
        return True

    @classmethod
    def model_name(cls, card: ModelCard) -> str:
        """Return the value of `model` by which a request reaches this model or LoRA adapter."""
        return card.id

    @classmethod
    def adapter_in(cls, name: str, base: ModelCard) -> str | None:
        """Return the LoRA adapter in a name such as `base:adapter`, if the engine has such a syntax."""
        return None

    async def request(
        self, completion: CompletionRequest, prompt: str, limit: int | None, options: Json
    ) -> tuple[str, Json]:
        """Return the path and the body of a request that streams a completion of the raw prompt."""
        raise NotImplementedError

    def read(self, event: bytes) -> Delta:
        """Decode one event of the stream. Raises RequestError for an error event."""
        raise NotImplementedError

    def reader(self, completion: CompletionRequest) -> Callable[[bytes], Delta]:
        """Return the event reader for one stream. Images may take another route, with other events."""
        return self.read

    async def markers(self, completion: CompletionRequest) -> Iterable[str]:
        """Return the text that marks each image's position in the prompt."""
        return (completion.prompt[image.start : image.end] for image in completion.images)

    def finish(self, reason: str) -> FinishReason:
        """Translate the engine's finish reason. An aborted generation is an error, so that it can be resumed."""
        if reason.lower() in _ABORT_REASONS:
            raise self.http.refusal(f"it ended the generation with the reason {reason!r}")
        return finish_reason(reason)

    def applies_defaults(self, *, images: bool) -> bool:
        """Return False if the proxy must send the defaults in the model's generation_config.json itself."""
        return True

    async def tokenize(self, text: str) -> int | None:
        """Count the tokens of a text. Return None if the backend has no route for that."""
        return None

    async def render(self, body: Json) -> str:
        """Apply the engine's chat template to a chat completions request. Called only if `renders` is set."""
        raise NotImplementedError

    async def probe(self) -> BackendInfo:
        """Check the engine's health, and return its current info. Raises RequestError if it is unhealthy."""
        try:
            if self.health_route:
                await self.http.json_if_offered(self.health_route, kind=object)
        except RequestError as error:
            if error.code != "backend_unauthorized":  # A gateway may deny access to this route only.
                raise
        return self.info

    # What all adapters share.

    def select_fields(self, fields: Json) -> Json:
        """Of the request fields that no API defines, return those that the engine supports.

        A field that must not be ignored raises RequestError. Any other is dropped, and its name is logged once.
        """
        selected = {}
        for name, value in fields.items():
            # A null in `backend_extra_body` declares a field that requests may set.
            if name in self.own_fields or self.extra_body.get(name, False) is None:
                selected[name] = value
            elif name in _REFUSED_FIELDS:
                if value or value == {}:
                    raise RequestError(f"{name}: {_REFUSED_FIELDS[name]}", code="unsupported_parameter", param=name)
            elif name[:64] not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
                _logged_names.add(name[:64])
                log.warning("ignoring the unknown request field %r", name[:64])
        return selected

    def check(self, completion: CompletionRequest) -> None:
        """Refuse an option that would change the answer, and that this backend would ignore."""
        if name := self.unsupported_option(completion.sampling):
            message = f"{name}: the {self.name} backend has no such option"
            raise RequestError(message, code="unsupported_parameter", param=name)
        if completion.images and completion.sampling.get("return_token_ids"):
            message = "return_token_ids: the backend returns no token ids for a prompt with images"
            raise RequestError(message, code="unsupported_parameter", param="return_token_ids")

    def unsupported_option(self, sampling: Json) -> str | None:
        """Return the name of the first option in `sampling` that is turned on, and that the engine lacks."""
        asked = (name for name, value in sampling.items() if value and value != _NEUTRAL_VALUES.get(name))
        return next((name for name in asked if not self._name_of(name) and name != "max_tokens"), None)

    async def count(self, prompt: str, images: tuple[Image, ...] = (), *, by_usage: bool = True) -> int:
        """Count a prompt's tokens, or return 0 if they cannot be counted.

        If no route can tokenize the prompt, `by_usage` allows generating one token to read the reported usage.
        """
        completion = CompletionRequest(prompt=prompt, images=images, sampling={"max_tokens": 1})
        count = None if images else await self.tokenize(await self._prompt(completion))
        if count is None and by_usage:
            count = await _prompt_usage(await self.open(completion, {}))
        return count or 0

    async def open(self, completion: CompletionRequest, headers: Mapping[str, str]) -> Stream:
        """Start a generation, and wait for its first event. The caller closes the stream."""
        backend = replace(self, card=ModelCard(completion.adapter, parent=self.card.id)) if completion.adapter else self
        try:
            return await (backend._open_with_images if completion.images else backend._open_to_fit)(completion, headers)
        except RequestError as error:
            if error.code == OVERFLOW:
                raise self.overflow(error.message) from error
            raise

    def limit(self, wanted: int | None, prompt: str) -> int | None:
        """Return the token limit to send to the engine, given the request's `max_tokens`. None means no limit."""
        context, largest = self.info.context, self.info.largest_limit
        if wanted and largest and wanted > largest:
            return None
        limit = wanted
        if not limit and self.default_limit == "context":
            limit = context or _FALLBACK_LIMIT
        elif not limit and self.default_limit == "room":
            # A token has at least one byte, so the prompt leaves at least this much room.
            limit = max(_FALLBACK_LIMIT, (context or 0) - len(prompt.encode()) - 2)
        if limit and context and not self.accepts_any_limit:
            return min(limit, context + self.info.answer_room)
        return limit

    def overflow(self, message: str) -> RequestError:
        """Make the error for a context overflow, in the wording by which agents recognise one."""
        known = f"This model's maximum context length is {self.info.context} tokens. " if self.info.context else ""
        return RequestError(known + message, code=OVERFLOW, param="messages")

    async def _open_to_fit(self, completion: CompletionRequest, headers: Mapping[str, str]) -> Stream:
        """Send the token limit as it is. If it overflows the context, count the prompt and send a smaller limit."""
        prompt = await self._prompt(completion)
        limit = self.limit(completion.sampling.get("max_tokens"), prompt)
        if not (self.info.count_prompt_first or self._learned.count_prompt_first):
            try:
                return await self._open(completion, prompt, limit, headers)
            except RequestError as error:
                if error.code != OVERFLOW or not limit or not self.info.context:
                    raise
        stream = await self._open(completion, prompt, await self._fit_limit(prompt, limit), headers)
        self._learned.count_prompt_first = True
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
        """Send one request, with the fields of `backend_extra_body` added as defaults."""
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
        """Return the engine's name for an option, or None if it lacks that option."""
        return self.options.get(option) or (option if option in self.own_fields or option in self.extra_body else None)

    async def _fit_limit(self, prompt: str, limit: int | None) -> int | None:
        """Shrink the token limit to the room that the prompt leaves in the context."""
        context = self.info.context and self.info.context + self.info.answer_room
        if not context or (limit and len(prompt.encode()) + limit < context):  # A token has at least one byte.
            return limit
        count = await self.tokenize(prompt) or await _prompt_usage(
            await self._open(CompletionRequest(prompt=prompt), prompt, 1, {})
        )
        return limit if count is None else max(1, min(limit or context, context - count - 1))

    async def _prompt(self, completion: CompletionRequest) -> str:
        """Insert the engine's image markers, escape its reserved strings, and avoid a second BOS token."""
        pieces, start = list[str](), 0
        markers = await self.markers(completion) if completion.images else ()
        for image, marker in zip(completion.images, markers, strict=True):
            pieces += self._escape_reserved(completion.prompt[start : image.start]), marker
            start = image.end
        pieces.append(self._escape_reserved(completion.prompt[start:]))
        return "".join([self._without_bos(pieces[0]), *pieces[1:]])

    def _escape_reserved(self, text: str) -> str:
        """Messages are already escaped. This catches reserved strings from the template or its variables."""
        for reserved in self.reserved_strings:
            text = text.replace(reserved, reserved[0] + JOINER + reserved[1:])
        return text

    def _without_bos(self, prompt: str) -> str:
        """Remove the BOS token if the engine adds one. If that is unknown, assume so if the template writes one."""
        adds = "bos_token" in self.template.text if self.info.adds_bos is None else self.info.adds_bos
        return prompt.removeprefix(self.template.tokens.get("bos_token", "")) if adds else prompt


async def _prompt_usage(stream: Stream) -> int | None:
    """Read the stream to its end, and return the prompt's token count if an event reports it."""
    count = None
    async with aclosing(stream):
        while deltas := await stream.read():
            count = next((delta.usage.prompt for delta in deltas if delta.usage), count)
    return count
