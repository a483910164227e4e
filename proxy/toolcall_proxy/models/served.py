"""The served models: which model a request names, and keeping each model current as its backend comes and goes."""

import asyncio
import logging
import time
from dataclasses import replace

from msgspec import structs

from toolcall_proxy.backends import discovery
from toolcall_proxy.backends.base import Asleep, ModelCard
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.cpu_budget import Compute
from toolcall_proxy.core.errors import Outage, RequestError, SetupError
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.models import loading
from toolcall_proxy.models.loading import ReadyModel
from toolcall_proxy.models.render_pool import RenderPool
from toolcall_proxy.settings import ModelSettings, Settings

log = logging.getLogger(__name__)

_POLL_SECONDS = 2.0
_WAITING_SECONDS = 0.25  # The poll interval while the backend is down.
_SETUP_RETRY_SECONDS = 10.0  # A failed setup is retried slowly, since finding a template may query the Hub.
_CHECK_SECONDS = 10.0  # How long a request waits for a health check that is under way.
_REMOTE_THREADS = 16
_AGENT_WAIT_SECONDS = 120.0


class ServedModel:
    """One model of the settings, which lives as long as those settings do.

    `watch` polls the backend, and replaces `loaded` when the backend restarts or changes its model. A request calls
    `resolve`, and keeps the snapshot that it gets until it ends.
    """

    def __init__(self, settings: ModelSettings, server: Settings, catalogue: Catalogue, pool: RenderPool) -> None:
        """Raises SetupError for every mistake that can be found without the backend."""
        self.settings, self.catalogue = settings, catalogue
        self.named_template = loading.check_settings(settings, catalogue)
        self.http = Http(
            settings.backend_url or "", settings.backend_api_key, server.connect_timeout, server.backend_timeout
        )
        self.listing = discovery.Listing(self.http, settings)
        self.loaded: ReadyModel | None = None
        self.name = settings.served_model_name or settings.backend_model or ""
        self._health = self.http.health
        self._pool = pool
        self._remote_pool = RenderPool(_REMOTE_THREADS)  # It is not shared, so a stalled backend blocks no other model.
        self._last_loaded: ReadyModel | None = None  # Unlike `loaded`, this is never cleared.
        self._asleep: ModelCard | None = None  # Set while the backend has not loaded the model, but would on request.
        self._check_task: asyncio.Task[None] | None = None
        self._next_check_at = 0.0

    @property
    def own_names(self) -> list[str]:
        """The served name and its aliases, without the names of LoRA adapters."""
        return [name for name in (self.name, *self.settings.aliases) if name]

    @property
    def problem(self) -> str:
        """Why the model is not in service, or an empty string if it is."""
        return "" if (self.loaded or self._asleep) and self._health.in_service else self._health.problem

    def with_defaults(self, chat: Chat, *, agent_mode: bool = False) -> Chat:
        """Fill in what the request leaves to the settings.

        This needs no backend, so that a stream can send keep-alive events while it waits for one.
        """
        settings = self.settings
        allowed = frozenset(name for name in settings.interventions if name != "none")
        return structs.replace(
            chat,
            sampling=settings.sampling.options() | chat.sampling if settings.sampling else chat.sampling,
            default_variables=settings.chat_template_kwargs,
            agent_mode=agent_mode,
            delivery=chat.delivery or ("verified" if agent_mode else settings.tool_call_delivery),
            interventions=allowed if chat.interventions is None else chat.interventions,
            thinking_budget=settings.thinking_budget if chat.thinking_budget is None else chat.thinking_budget,
        )

    def wait(self, chat: Chat) -> float:
        """Return the number of seconds that the request waits for a backend that is down or loading."""
        if self.settings.backend_wait is not None:
            return self.settings.backend_wait
        return _AGENT_WAIT_SECONDS if chat.agent_mode else 0

    async def resolve(self, chat: Chat) -> tuple[ReadyModel, Chat]:
        """Return the snapshot that will serve the request, and the request as it is to be rendered for that snapshot.

        Raises Outage while the model is not ready.
        """
        loaded = await self.ready()
        return loaded, loaded.resolve(chat, await self._choose_adapter(chat))

    async def ready(self) -> ReadyModel:
        """Return the current snapshot. Raises Outage while the model is not ready.

        It waits for a health check if need be, so every worker can serve once any worker's /ready has succeeded.
        """
        if self.http.closed:
            raise self.http.failure(ConnectionError())
        if not self.loaded or self._health.may_have_restarted:
            await self._await_health_check()
        if not self.loaded and self._asleep:
            await self._wake(self._asleep)
        if not self.loaded or (self._health.may_have_restarted and self._health.unreachable):
            problem = self._health.problem or "the backend has not loaded it"
            raise Outage(f"The model is not ready: {problem}", status=503, code="model_not_ready")
        return self.loaded

    async def listed_card(self) -> ModelCard:
        """Return the model's card. Raises Outage while the backend does not list the model."""
        if not self.listing.card:
            await self._await_health_check()
        if not self.listing.card:
            raise Outage(f"The model is not ready: {self._health.problem}", status=503, code="model_not_ready")
        return self.listing.card

    async def adapter(self, name: str | None) -> ModelCard | None:
        """Return the LoRA adapter that a request's `model` names, if it names one.

        A name that clearly means an adapter which is not loaded gets a 404. Otherwise the client would take the base
        model's answer for the adapter's.
        """
        listing, card = self.listing, self.listing.card
        if not name or not card or name in (card.id, *self.own_names):
            return None
        spelled_out = listing.engine.adapter_in(name, card)
        adapter = await listing.adapter(spelled_out or name)
        if not adapter and (spelled_out or name in listing.ever_loaded):
            raise RequestError(f"model: {_not_loaded(name)}", status=404, code="model_not_found", param="model")
        return adapter

    def compute(self, loaded: ReadyModel, *, large: bool) -> Compute:
        """Choose where to render prompts. `large` says that the request is too large for the event loop."""
        if loaded.capabilities.template.remote:
            return self._remote_pool.in_thread
        return self._pool.in_thread if large else self._pool.inline_first

    async def watch(self) -> None:
        """Check the backend's health at intervals, until cancelled."""
        try:
            while True:
                await asyncio.shield(self._start_health_check())
                await asyncio.sleep(_WAITING_SECONDS if self._health.problem else _POLL_SECONDS)
        finally:
            if self._check_task:
                self._check_task.cancel()

    async def _choose_adapter(self, chat: Chat) -> str | None:
        """Return the id of the LoRA adapter that the request names in `lora_path` or in `model`, if any."""
        card, named = self.listing.card, chat.lora_path
        if not named or (card and card.parent and named == card.id):
            adapter = await self.adapter(chat.model)
        elif not (adapter := await self.listing.adapter(named)):
            raise RequestError(f"lora_path: {_not_loaded(named)}", code="model_not_found", param="lora_path")
        return adapter.id if adapter else None

    async def _await_health_check(self) -> None:
        """Wait only briefly while the backend is unreachable. A lost packet would otherwise hold every request."""
        check = self._start_health_check()
        await asyncio.wait([check], timeout=_WAITING_SECONDS)
        if not self._health.unreachable:
            await asyncio.wait([check], timeout=_CHECK_SECONDS)

    async def _wake(self, card: ModelCard) -> None:
        await discovery.wake(self.http, self.settings.backend, card)
        await self._await_health_check()
        if not self.loaded and self._asleep:  # That check began before the model was loaded.
            self._next_check_at = 0
            await self._await_health_check()

    def _start_health_check(self) -> asyncio.Task[None]:
        """Start a health check, unless a check is running or has just run, and return its task."""
        if not self._check_task or (self._check_task.done() and time.monotonic() >= self._next_check_at):
            self._check_task = asyncio.create_task(self._health_check())
        return self._check_task

    async def _health_check(self) -> None:
        began, problem = time.monotonic(), ""
        self._next_check_at = began + _WAITING_SECONDS / 5
        try:
            await self._update()
        except (RequestError, SetupError) as error:
            problem = str(error)
        except Exception:  # Otherwise `watch` would end silently.
            log.exception("the health check failed on a bug in the proxy")
            problem = "the proxy failed; its log has the details"
            self._next_check_at = time.monotonic() + _SETUP_RETRY_SECONDS
        if problem and problem != self._health.problem:
            log.warning("%s at %s: %s", self.name or "the model", self.http.address, problem)
        self._health.record_check(began, problem)

    async def _update(self) -> None:
        """Query the backend, and load the model again if it may have changed."""
        if not self.listing.engine.can_check_health(self.http):
            return
        serving = self._last_loaded.backend.card if self._last_loaded else None
        card = await self.listing.read(serving)
        if serving and card.id != serving.id:
            self.loaded = None
        if not self.loaded or card != serving or self._health.may_have_restarted:
            try:
                await self._load(card)
            except Asleep:
                self._asleep, self.name = card, self.settings.served_model_name or card.id
                if self._health.may_have_restarted:
                    self.loaded = None
        if (loaded := self.loaded) and (info := await loaded.backend.probe()) != loaded.backend.info:
            backend = loading.with_info(self.settings, loaded.backend, info)
            self.loaded = self._last_loaded = replace(loaded, backend=backend)

    async def _load(self, card: ModelCard) -> None:
        backend = await loading.connect(self.settings, self.http, card)
        self._asleep = None
        try:
            template = await loading.find_template(self.settings, backend, self.named_template)
            loaded = await loading.load(self.settings, self.catalogue, backend, template, self._last_loaded)
        except SetupError:
            self._next_check_at = time.monotonic() + _SETUP_RETRY_SECONDS
            raise
        self.name = self.settings.served_model_name or card.id
        if not self._last_loaded or loaded.capabilities is not self._last_loaded.capabilities or self.problem:
            _log_ready(self.name, loaded)
        self.loaded = self._last_loaded = loaded


class ServedModels:
    """All the served models, and the lookup of a model by the name in a request."""

    def __init__(self, settings: Settings) -> None:
        catalogue = Catalogue(settings.format_file)
        self.render_pool = RenderPool()
        self.all = [ServedModel(entry, settings, catalogue, self.render_pool) for entry in settings.models]

    def find(self, name: str | None) -> ServedModel:
        """Find a model by a known name. If only one model is served, any name reaches it."""
        if len(self.all) == 1:
            return self.all[0]
        if model := self._known(name):
            return model
        raise self._not_found(name)

    async def select(self, name: str | None) -> ServedModel:
        """Like `find`, but it also finds the model of an adapter that has only just been loaded."""
        if len(self.all) > 1 and not self._known(name):
            adapters = await asyncio.gather(*(model.adapter(name) for model in self.all), return_exceptions=True)
            for model, adapter in zip(self.all, adapters, strict=True):
                if isinstance(adapter, ModelCard):
                    return model
        return self.find(name)

    async def resolve(self, name: str | None) -> tuple[ServedModel, str]:
        """Return the model for a passed route, and the backend's name for that model or for the named adapter.

        An unknown name gets a 404, even with one model. No chat template is needed, since embedding models have none.
        """
        by_id = (model for model in self.all if model.listing.card and model.listing.card.id == name)
        model = self._known(name) or next(by_id, None) or await self.select(name)
        card = await model.listed_card()
        adapter = await model.adapter(name)
        if not adapter and name not in (None, card.id, *model.own_names):
            raise self._not_found(name)
        return model, model.listing.engine.model_name(adapter or card)

    @property
    def names(self) -> list[str]:
        """The served names, followed by the names of the LoRA adapters."""
        own = [name for model in self.all for name in model.own_names]
        return [*dict.fromkeys([*own, *(name for model in self.all for name in model.listing.adapters)])]

    def _known(self, name: str | None) -> ServedModel | None:
        own = next((model for model in self.all if name in model.own_names), None)
        return own or next((model for model in self.all if name in model.listing.adapters), None)

    def _not_found(self, name: str | None) -> RequestError:
        message = f"model: {name and name[:200]!r} is not served here; these are: {', '.join(self.names)}"
        return RequestError(message, status=404, code="model_not_found", param="model")


def _not_loaded(adapter: str) -> str:
    return f"the adapter {adapter[:200]!r} is not loaded, or is not served here"


def _log_ready(name: str, loaded: ReadyModel) -> None:
    capabilities = loaded.capabilities
    log.info(
        "%s is ready: backend %s; template: %s; format %s (%s)%s",
        name,
        loaded.backend.name,
        capabilities.template.source.origin,
        capabilities.format.name,
        capabilities.choice.reason,
        "; supports images" if loaded.supports_images else "",
    )
    for warning in loaded.warnings():
        log.warning("%s: %s", name, warning)
    if loaded.image_obstacle:
        log.warning("%s: images cannot reach the model: %s", name, loaded.image_obstacle)
