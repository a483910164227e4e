"""From a model's settings to a model that is ready: its backend, its template, its profile."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from proxy.backends import discovery
from proxy.backends.base import Asleep, Backend, Card, Facts
from proxy.backends.http import Http
from proxy.backends.rendering import BackendTemplate
from proxy.core.errors import SetupError
from proxy.core.wire import Json
from proxy.formats.catalogue import Catalogue
from proxy.library.model import Model
from proxy.models.ready import ReadyModel
from proxy.settings import ModelSettings
from proxy.templates import sources
from proxy.templates.profile import Profile
from proxy.templates.template import JinjaTemplate, Template
from proxy.templates.vision import VisionSupport, vision_support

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

    async def connect(self, http: Http, card: Card) -> Backend:
        """Raises Asleep if the backend has not loaded the model."""
        backend = await discovery.connect(http, self._settings.backend, card)
        backend = replace(backend, extra_body=self._settings.backend_extra_body)
        return self.with_facts(backend, backend.facts)

    def with_facts(self, backend: Backend, facts: Facts) -> Backend:
        """The setting `context_length` overrides what the backend reports."""
        return replace(backend, facts=structs.replace(facts, context=self._settings.context_length or facts.context))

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
        facts, why = backend.facts, ""
        source = self._source or (None if self._settings.chat_template else facts.source)
        source = source.completed_by(facts.source) if source and source.text else None
        wants_files = source.lacks_eos if source else not self._settings.chat_template
        if wants_files and _has_files(facts.hub_id):
            try:
                found = await asyncio.to_thread(sources.load, facts.hub_id, facts.revision)
                source = source.completed_by(found) if source else found.completed_by(facts.source)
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
        return ReadyModel(backend, self._model(template, vision, backend.hazards), obstacle, self._sampling(backend))

    def _vision(self, backend: Backend, template: Template) -> tuple[VisionSupport | None, str]:
        """How images reach the model. If they cannot, although the model reads them, the text says why."""
        vision = self._settings.vision
        if vision == "off" or (vision == "auto" and not backend.facts.sees):
            return None, ""
        if not backend.image_types:
            return None, f"the {backend.name} backend takes only text"
        if vision == "auto" and backend.facts.obstacle:
            return None, backend.facts.obstacle
        support = vision_support(template, backend.image_types)
        if backend.needs_placeholder and not support.placeholder:
            return None, "the template writes no placeholder for one; give --chat-template the model's own"
        return support, ""

    def _sampling(self, backend: Backend) -> Json:
        """The model's defaults, for a backend that would ignore them."""
        facts, found = backend.facts, None
        if not backend.applies_defaults(images=facts.sees or self._settings.vision == "on"):
            try:
                if self._source and self._settings.chat_template:
                    found = sources.sampling_defaults(self._settings.chat_template)
                if found is None and _has_files(facts.hub_id):
                    found = sources.sampling_defaults(facts.hub_id, facts.revision)
            except SetupError as error:
                log.warning("the model's sampling defaults are unknown, so set --sampling: %s", error)
        taken = backend.options.keys() & backend.model_defaults
        return {name: value for name, value in (found or {}).items() if name in taken}

    def _model(self, template: Template, vision: VisionSupport | None, hazards: tuple[str, ...] = ()) -> Model:
        settings, hazards = self._settings, hazards + (vision.tokens if vision else ())
        profile = Profile(template, self._catalogue, settings.tool_call_parser, settings.reasoning_parser, hazards)
        return Model(profile, vision, settings.thinking)


def _has_files(hub_id: str) -> bool:
    return sources.is_hub_id(hub_id) or (Path(hub_id).is_absolute() and Path(hub_id).is_dir())


def _identity(backend: Backend) -> object:
    return backend.name, backend.card.id, backend.template, backend.facts.sees, backend.facts.obstacle
