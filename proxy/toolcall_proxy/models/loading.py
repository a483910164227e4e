"""From a model's settings to a model that is ready: its backend, its template, its profile."""

import asyncio
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from msgspec import structs

from toolcall_proxy.backends import discovery
from toolcall_proxy.backends.base import Asleep, Backend, BackendInfo, ModelCard, engine_options
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.cpu_budget import Compute
from toolcall_proxy.core.errors import RequestError, SetupError
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.library.model import Model
from toolcall_proxy.library.prompt import Prompt
from toolcall_proxy.settings import ModelSettings
from toolcall_proxy.templates import sources
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.sources import TemplateSource
from toolcall_proxy.templates.template import JinjaTemplate, Refusal, Template
from toolcall_proxy.templates.traits import VisionSupport, vision_support

# MERGED backends.rendering: A template that the backend applies, for models that have no Jinja one.


class BackendTemplate:
    """Create it on the event loop. `render` blocks until the backend answers, so call it from another thread."""

    remote = True

    def __init__(self, backend: Backend) -> None:
        self.source = TemplateSource("rendered by the backend").completed_by(backend.info.source)
        self._backend = backend
        self._loop = asyncio.get_running_loop()

    def render(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        variables = dict(variables)
        body: Json = {"model": self._backend.card.id, "messages": messages}
        body |= {"add_generation_prompt": variables.pop("add_generation_prompt"), "chat_template_kwargs": variables}
        if tools:
            body["tools"] = tools
        try:
            return asyncio.run_coroutine_threadsafe(self._backend.render(body), self._loop).result()
        except RequestError as error:
            # llama.cpp answers a template's refusal with a 500.
            if error.status == 400 or error.code == "backend_error":
                raise Refusal(error.message) from error
            raise


# MERGED models.ready: A model that is ready to generate, and where a request gets one.


@dataclass(frozen=True)
class ReadyModel:
    """A model together with its backend. A request keeps the one that it began with."""

    backend: Backend
    model: Model
    obstacle: str = ""  # why images cannot reach the model, although it reads them
    sampling: Json = field(default_factory=dict)  # the model's defaults

    @property
    def capabilities(self) -> TemplateCapabilities:
        return self.model.capabilities

    @property
    def supports_images(self) -> bool:
        return self.model.vision is not None

    def adapt(self, chat: Chat, adapter: str | None = None) -> Chat:
        """Add the sampling defaults that the backend would not apply by itself, and the fields that only it knows."""
        images = self.supports_images and any(
            one.kind == "image" for message in chat.messages for one in message.attachments
        )
        ignored = {} if self.backend.applies_defaults(images=images) else self.sampling
        options = engine_options(self.backend, chat.other_fields)
        sampling = ignored | self.backend.info.sampling | chat.sampling | options
        return structs.replace(chat, sampling=sampling, adapter=adapter)

    def render(self, chat: Chat) -> Prompt:
        prompt = self.model.render_chat(chat, self.backend.support)
        self.backend.check(prompt.completion)
        return (
            replace(prompt, completion=structs.replace(prompt.completion, adapter=chat.adapter))
            if chat.adapter
            else prompt
        )

    def warnings(self) -> list[str]:
        found = self.model.warnings
        drops = (
            self.backend.info.drops_special_tokens and self.backend.extra_body.get("skip_special_tokens") is not False
        )
        if drops and (self.capabilities.thinks or not self.capabilities.describes_tools):
            found.append(
                f"this {self.backend.name} backend cannot be asked to keep special tokens, "
                f"so calls and reasoning are lost if the markers of {self.capabilities.format.name} are such tokens"
            )
        return found


class Served(Protocol):
    async def ready(self) -> ReadyModel:
        """Raises Outage while the model is not ready."""

    async def choose_adapter(self, chat: Chat) -> str | None:
        """The LoRA adapter that is to answer."""

    def compute(self, loaded: ReadyModel, *, large: bool) -> Compute:
        """Where to render a prompt. `large` says that the request is too large to render on the event loop."""


log = logging.getLogger(__name__)

_OWN_FIELDS = ("model", "prompt", "inputs", "stream", "stop", "n", "max_tokens")


class Loader:
    def __init__(self, settings: ModelSettings, catalogue: Catalogue) -> None:
        """Raises SetupError for every mistake that shows without the backend."""
        self._settings, self._catalogue = settings, catalogue
        if own := sorted(settings.backend_extra_body.keys() & _OWN_FIELDS):
            raise SetupError(f"backend_extra_body: the proxy sets {own[0]} itself; take it out")
        if settings.tool_call_parser.lower() != "auto":
            catalogue.find(settings.tool_call_parser)
        catalogue.with_reasoning(catalogue.formats[0], settings.reasoning_parser)
        self._source = sources.load(settings.chat_template) if settings.chat_template not in (None, "backend") else None
        self.own_model: Model | None = None  # for rendering with no backend
        if self._source:
            template = JinjaTemplate(self._source)
            vision = vision_support(template, Backend.image_types) if settings.vision == "on" else None
            self.own_model = self._model(template, vision)

    async def connect(self, http: Http, card: ModelCard) -> Backend:
        """Raises Asleep if the backend has not loaded the model."""
        backend = await discovery.connect(http, self._settings.backend, card)
        backend = replace(backend, extra_body=self._settings.backend_extra_body)
        return self.with_info(backend, backend.info)

    def with_info(self, backend: Backend, info: BackendInfo) -> Backend:
        """The setting `context_length` overrides what the backend reports."""
        return replace(backend, info=structs.replace(info, context=self._settings.context_length or info.context))

    async def wake(self, http: Http) -> Backend:
        """Connect, and have the backend load the model if it has not yet."""
        card = await discovery.find_card(http, self._settings.backend_model)
        try:
            return await self.connect(http, card)
        except Asleep:
            await discovery.wake(http, self._settings.backend, card)
        return await self.connect(http, card)

    async def template(self, backend: Backend) -> Template:
        """The named template, else the backend's, else that of its model id. With none, the backend renders."""
        info, why = backend.info, ""
        source = self._source or (None if self._settings.chat_template else info.source)
        source = source.completed_by(info.source) if source and source.text else None
        wants_files = source.lacks_eos if source else not self._settings.chat_template
        if wants_files and _has_files(info.hub_id):
            try:
                found = await asyncio.to_thread(sources.load, info.hub_id, info.revision)
                source = source.completed_by(found) if source else found.completed_by(info.source)
            except sources.HubOutage:  # going on without the files would leave their special tokens unguarded
                raise
            except SetupError as error:
                log.info("the model's own files are not used: %s", error)
                why = f" ({error})"
        if source:
            return JinjaTemplate(source)
        if not backend.renders:
            raise SetupError(
                f"the {backend.name} backend neither offers nor applies a chat template{why}; set --chat-template"
            )
        return BackendTemplate(backend)

    async def load(self, backend: Backend, template: Template, before: ReadyModel | None = None) -> ReadyModel:
        """The profile from `before` is kept if it still holds, which lets open answers go on after a restart."""
        backend = replace(backend, template=template.source)
        if self._settings.sampling and (option := backend.lacks(self._settings.sampling.options())):
            raise SetupError(f"sampling: the {backend.name} backend has no option {option}; take it out")
        if before and _identity(before.backend) == _identity(backend):
            return replace(before, backend=backend, sampling=await asyncio.to_thread(self._sampling, backend))
        return await asyncio.to_thread(self._ready, backend, template)

    def _ready(self, backend: Backend, template: Template) -> ReadyModel:
        vision, obstacle = self._vision(backend, template)
        return ReadyModel(
            backend, self._model(template, vision, backend.reserved_strings), obstacle, self._sampling(backend)
        )

    def _vision(self, backend: Backend, template: Template) -> tuple[VisionSupport | None, str]:
        """How images reach the model. If they cannot, although the model reads them, the text says why."""
        vision = self._settings.vision
        if vision == "off" or (vision == "auto" and not backend.info.supports_images):
            return None, ""
        if not backend.image_types:
            return None, f"the {backend.name} backend takes only text"
        if vision == "auto" and backend.info.obstacle:
            return None, backend.info.obstacle
        support = vision_support(template, backend.image_types)
        if backend.needs_placeholder and not support.placeholder:
            return None, "the template writes no placeholder for one; give --chat-template the model's own"
        return support, ""

    def _sampling(self, backend: Backend) -> Json:
        """The model's defaults, for a backend that would ignore them."""
        info, found = backend.info, None
        if not backend.applies_defaults(images=info.supports_images or self._settings.vision == "on"):
            try:
                if self._source and self._settings.chat_template:
                    found = sources.sampling_defaults(self._settings.chat_template)
                if found is None and _has_files(info.hub_id):
                    found = sources.sampling_defaults(info.hub_id, info.revision)
            except SetupError as error:
                log.warning("the model's sampling defaults are unknown, so set --sampling: %s", error)
        taken = backend.options.keys() & backend.model_defaults
        return {name: value for name, value in (found or {}).items() if name in taken}

    def _model(self, template: Template, vision: VisionSupport | None, reserved_strings: tuple[str, ...] = ()) -> Model:
        settings, reserved_strings = self._settings, reserved_strings + (vision.tokens if vision else ())
        capabilities = TemplateCapabilities(
            template, self._catalogue, settings.tool_call_parser, settings.reasoning_parser, reserved_strings
        )
        return Model(capabilities, vision, settings.thinking)


def _has_files(hub_id: str) -> bool:
    return sources.is_hub_id(hub_id) or (Path(hub_id).is_absolute() and Path(hub_id).is_dir())


def _identity(backend: Backend) -> object:
    return backend.name, backend.card.id, backend.template, backend.info.supports_images, backend.info.obstacle
