"""The models of one backend: following its list, and keeping each model current as the backend comes and goes."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace

from cachetools import TTLCache
from msgspec import structs

from toolcall_proxy.backends.base import Asleep, Backend, BackendInfo, ModelCard
from toolcall_proxy.backends.discovery import Listing
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.cpu_budget import Compute, RenderPool
from toolcall_proxy.core.errors import Outage, RequestError, SetupError
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.models import loading
from toolcall_proxy.models.loading import ReadyModel
from toolcall_proxy.settings import ModelSettings, Settings
from toolcall_proxy.templates.sources import HubOutage

log = logging.getLogger(__name__)

_POLL_SECONDS = 2.0
_WAITING_SECONDS = 0.25  # The poll interval while the backend is down.
_PAUSE_SECONDS = 0.05  # The least time between two health checks, or two attempts at a setup.
_SETUP_RETRY_SECONDS = 10.0  # A failed setup is retried slowly, since finding a template may query the Hub.
_CHECK_SECONDS = 10.0  # How long a request waits for a health check that is under way.
_BRIEF_SECONDS = 2.0  # How long a request waits for a query that it can do without.
_REMOTE_THREADS = 16
_AGENT_WAIT_SECONDS = 120.0
_MAX_NAMES_SHOWN = 50


class ServedModel:
    """One model, for as long as its backend lists it.

    Setting it up makes the snapshot `loaded`. That is done again when the model's card changes or its backend
    restarts. A request calls `resolve`, and keeps the snapshot that it gets until it ends.
    """

    def __init__(self, host: "ServedBackend") -> None:
        self.host, self.settings, self.http = host, host.settings, host.http
        self.name = host.settings.name
        self.own_names = [name for name in (self.name, *self.settings.aliases) if name]  # Without LoRA adapters.
        self.card: ModelCard | None = None  # None while the backend does not list the model.
        self.adapters: dict[str, ModelCard] = {}
        self.loaded: ReadyModel | None = None
        self._health = self.http.health
        self._last_loaded: ReadyModel | None = None  # Unlike `loaded`, this is never cleared.
        self._loaded_for: object = None  # The `_version` that `loaded` is good for.
        self._setting_up = asyncio.Lock()
        self._asleep = False  # The backend has not loaded the model, but would on request.
        self._failure: RequestError | SetupError | None = None  # Why the last setup failed.
        self._retry_at = 0.0
        self._described: tuple[ModelCard | None, BackendInfo] = None, BackendInfo()

    @property
    def engine(self) -> type[Backend]:
        return self.host.listing.engine(self.card) if self.card else Backend

    @property
    def may_be_swapped(self) -> bool:
        return self.card is not None and self.engine.swaps_models(self.card)

    async def is_in_memory(self) -> bool:
        """Whether the backend could answer a request for this model without loading it."""
        return self.card is not None and (not self.may_be_swapped or await self.engine.is_loaded(self.http, self.card))

    @property
    def problem(self) -> str:
        """Why the model is not in service, or an empty string if it is or has not been tried."""
        return self.host.problem or (str(self._failure) if self._failure and not self.loaded else "")

    @property
    def _version(self) -> object:
        return self.card, self.host.restarts

    def follow(self, card: ModelCard | None) -> None:
        """Take the model's card from a new list, or None if the model has left the list."""
        if card != self.card:
            self._failure = None
        self.card, self.adapters = card, self.host.listing.adapters_of(card) if card else {}
        if card:
            names = self.host.listing.names_of(card)
            if self is self.host.main:
                given = self.settings.served_model_name
                names = [*([given] if given else names), *self.settings.aliases]
            self.name, self.own_names = names[0], names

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
        """Return the current snapshot, for which the backend may have to load the model. Raises Outage if not ready.

        It waits for a health check if need be, so every worker can serve once any worker's /ready has succeeded.
        """
        if self.http.closed:
            raise self.http.failure(ConnectionError())
        if not self.card or self._health.may_have_restarted:
            await self.host.await_health_check()
        if not self.card or (self._health.may_have_restarted and self._health.unreachable):
            raise not_ready(self._health.problem or "the backend does not list it")
        if self._loaded_for != self._version:
            await self._set_up(wake=True)
        if self.loaded:
            return self.loaded
        if isinstance(self._failure, SetupError) and not isinstance(self._failure, HubOutage) and self.host.others:
            # Waiting would not help, and the backend's other models can be used at once.
            raise RequestError(f"{self.name} cannot be served: {self._failure}", code="model_unusable", param="model")
        raise not_ready(str(self._failure or "the backend has not loaded it"))

    async def describe(self) -> tuple[int | None, bool]:
        """Return the context length, if it is known, and whether images are supported. This loads no model."""
        card, loaded = self.card, self.loaded
        if loaded and (self._loaded_for == self._version or not card):
            return loaded.backend.info.context, loaded.supports_images
        if card and (card != self._described[0] or not self._described[1].context):
            with suppress(RequestError, TimeoutError):
                async with asyncio.timeout(_BRIEF_SECONDS):
                    self._described = card, await self.engine.describe(self.http, card)
        info, vision = self._described[1], self.settings.vision
        context = self.settings.context_length or info.context or (loaded.backend.info.context if loaded else None)
        return context, loaded.supports_images if loaded else info.supports_images and vision != "off"

    def adapter(self, name: str | None) -> ModelCard | None:
        """Return the LoRA adapter that a request's `model` names, if it names one."""
        if not name or not self.card or name in self.own_names:
            return None
        return self.adapters.get(self.engine.adapter_in(name, self.card) or name)

    def compute(self, loaded: ReadyModel, *, large: bool) -> Compute:
        """Choose where to render prompts. `large` says that the request is too large for the event loop."""
        if loaded.capabilities.template.remote:
            return self.host.remote_pool.in_thread
        return self.host.pool.in_thread if large else self.host.pool.inline_first

    def adopt(self, loaded: ReadyModel) -> None:
        """Serve with a snapshot that the caller has made from the current card."""
        self.loaded, self._last_loaded, self._loaded_for = loaded, loaded, self._version

    async def set_up_ahead(self) -> None:
        """Set the model up before any request, unless that would load it. Raises the reason if it fails."""
        being_woken = self._asleep and self._setting_up.locked()
        if self._loaded_for != self._version and not being_woken:
            await self._set_up(wake=False)
            if self._failure:
                raise self._failure.with_traceback(None)

    async def probe(self) -> None:
        """Check the health of a model that is set up, and note what the backend now reports about it."""
        if loaded := self.loaded:
            info = await loaded.backend.probe()
            if info != loaded.backend.info and self.loaded is loaded:
                backend = loading.with_info(self.settings, loaded.backend, info)
                self.loaded = self._last_loaded = replace(loaded, backend=backend)

    async def _choose_adapter(self, chat: Chat) -> str | None:
        """Return the id of the LoRA adapter that the request names in `lora_path` or in `model`, if any."""
        card, named = self.card, chat.lora_path
        if not named or (card and card.parent and named == card.id):
            adapter = self.adapter(chat.model)
        else:
            if named not in self.adapters:
                await self.host.look_for(named)
            if not (adapter := self.adapters.get(named)):
                raise RequestError(f"lora_path: {_not_loaded(named)}", code="model_not_found", param="lora_path")
        return adapter.id if adapter else None

    async def _set_up(self, *, wake: bool) -> None:
        """Make a new snapshot, or leave the reason in `_failure`. Requests that arrive together share one attempt."""
        async with self._setting_up:
            card, version = self.card, self._version
            if not card or self._loaded_for == version or (self._failure and time.monotonic() < self._retry_at):
                return
            try:
                await self._load(card, wake=wake)
                self._loaded_for, self._failure, self._asleep = version, None, False
            except (RequestError, SetupError) as error:
                self._asleep = isinstance(error, Asleep) and not wake
                if self._asleep:
                    self._failure = None
                    return
                if self.host.others and str(error) != str(self._failure):  # Otherwise the health check logs it.
                    log.warning("%s at %s: %s", self.name, self.http.address, error)
                pause = _SETUP_RETRY_SECONDS if isinstance(error, SetupError) else _PAUSE_SECONDS
                self._failure, self._retry_at = error, time.monotonic() + pause
                if self.loaded and self.loaded.backend.card != card:  # The snapshot may be that of another model.
                    self.loaded = None

    async def _load(self, card: ModelCard, *, wake: bool) -> None:
        host, previous = self.host, self._last_loaded
        backend = await loading.connect(self.settings, host.listing.engine(card), self.http, card, wake=wake)
        template = await loading.find_template(self.settings, backend, host.named_template)
        loaded = await loading.load(self.settings, host.catalogue, backend, template, previous)
        if not previous or loaded.capabilities is not previous.capabilities or self.problem:
            _log_ready(self.name, loaded)
        self.loaded = self._last_loaded = loaded


class ServedBackend:
    """One entry of the settings: a backend, and those of its models that are served.

    A model that is served alone is the `main` one. It is set up ahead of requests, and any name that is not another
    model's reaches it. It stays the main model if others appear. Among several, each is set up by its first request.
    """

    def __init__(self, settings: ModelSettings, server: Settings, catalogue: Catalogue, pool: RenderPool) -> None:
        """Raises SetupError for every mistake that can be found without the backend."""
        self.settings, self.catalogue, self.pool = settings, catalogue, pool
        self.named_template = loading.check_settings(settings, catalogue)
        self.http = Http(
            settings.backend_url or "", settings.backend_api_key, server.connect_timeout, server.backend_timeout
        )
        self.listing = Listing(self.http, settings)
        self.remote_pool = RenderPool(_REMOTE_THREADS)  # It is not shared, so a stalled backend blocks no other.
        self.main: ServedModel | None = ServedModel(self)  # Requests wait on this one until the list has been read.
        self.others: dict[str, ServedModel] = {}  # By the backend's name.
        self.restarts = 0  # How often the backend may have restarted.
        self._health = self.http.health
        self._wanted = settings.backend_model
        self._by_name = dict.fromkeys(self.main.own_names, self.main)
        self._taken_names: set[str] = set()  # Every name that was listed beside another model's.
        self._past_adapters: set[str] = set()  # The names of all adapters so far, including those since unloaded.
        self._no_such_adapter: TTLCache[str, bool] = TTLCache(1024, _SETUP_RETRY_SECONDS)
        self._check_task: asyncio.Task[None] | None = None
        self._next_check_at = 0.0

    @property
    def models(self) -> list[ServedModel]:
        return [*filter(None, [self.main]), *self.others.values()]

    @property
    def problem(self) -> str:
        """Why the backend is not in service, or an empty string if it is."""
        return "" if self._health.in_service else self._health.problem

    def known(self, name: str | None) -> ServedModel | None:
        """Find the model that has this name, or that has a LoRA adapter of this name."""
        if not name:
            return None
        model = self._by_name.get(name) or self._by_name.get(f"{name}:latest")
        return model or (self.main if self.main and self.main.adapter(name) else None)

    def find(self, name: str | None) -> ServedModel:
        """Like `known`, but an unknown name reaches the main model, unless it clearly means another model.

        A client would otherwise take the main model's answer for that of the model or the adapter that it named.
        """
        if model := self.known(name):
            return model
        main = self.main
        if main and not main.card:  # Nothing is served yet, and this model will say why.
            return main
        if name and (name in self._past_adapters or (main and main.card and main.engine.adapter_in(name, main.card))):
            raise RequestError(f"model: {_not_loaded(name)}", status=404, code="model_not_found", param="model")
        if not main or self._taken_names & {name, f"{name}:latest"}:
            raise not_found(name, self.models)
        return main

    async def route(self, name: str | None) -> ServedModel:
        """Like `find`, but first bring the list up to date if that may change the result."""
        if (self.main and not self.main.card) or self._health.may_have_restarted:
            await self.await_health_check()
        if name and not self.known(name):
            await self.look_for(name)
        return self.find(name)

    async def look_for(self, name: str, *, load: bool = True) -> None:
        """Read the list again if it may have gained this name. A trainer samples right after loading an adapter.

        `load` lets the engine load an adapter that it can find by itself.
        """
        main = self.main
        if main:
            if not (card := main.card) or card.parent:
                return
            if not main.engine.has_adapters and (self._wanted or not main.engine.swaps_models(card)):
                return
            if load and name not in self._no_such_adapter and not self._health.unreachable:
                await main.engine.load_adapter(self.http, name)
                self._no_such_adapter[name[:200]] = True
        try:
            # A backend that has never had an adapter goes on serving while its list is slow or failing.
            async with asyncio.timeout(None if self._past_adapters else _BRIEF_SECONDS):
                await self.read_list()
        except (RequestError, SetupError, TimeoutError) as error:
            if self._past_adapters:
                raise Outage(f"The adapters cannot be listed: {error}", status=503, code="model_not_ready") from error
        if self.known(name):
            self._no_such_adapter.pop(name, None)

    async def read_list(self) -> None:
        """Read the backend's list, and serve the models that are now in it. Raises SetupError if that leaves none."""
        await self.listing.read()
        listed, before = self.listing.models, self.models
        cards = [*filter(None, map(self.listing.find, self._wanted))] if self._wanted else listed
        if len(listed) > 1:
            self._taken_names.update(self.listing.cards)
        try:
            self._assign({card.id: card for card in cards})
        except SetupError:
            self.others = {}
            for model in before:
                model.follow(None)
            raise
        finally:
            self._index()
        for model in set(before).difference(self.models):
            model.follow(None)

    async def watch(self) -> None:
        """Check the backend's health at intervals, until cancelled."""
        try:
            while True:
                await asyncio.shield(self._start_health_check())
                await asyncio.sleep(_WAITING_SECONDS if self._health.problem else _POLL_SECONDS)
        finally:
            if self._check_task:
                self._check_task.cancel()

    async def await_health_check(self) -> None:
        """Wait only briefly while the backend is unreachable. A lost packet would otherwise hold every request."""
        check = self._start_health_check()
        await asyncio.wait([check], timeout=_WAITING_SECONDS)
        if not self._health.unreachable:
            await asyncio.wait([check], timeout=_CHECK_SECONDS)

    def _assign(self, cards: dict[str, ModelCard]) -> None:
        """Give each card to its model. A model that replaces the main one takes its place."""
        settings, main, names = self.settings, self.main, _some([card.id for card in self.listing.models])
        if not cards and self._wanted:
            reason = "" if settings.backend_model else ", which the settings are for"
            raise SetupError(f"the backend has no model {self._wanted[0]!r}{reason}; it lists {names or 'none'}")
        if not cards:
            raise SetupError("the backend lists no models yet; give it one, as with `ollama pull`")
        own = cards.pop(main.card.id, None) if main and main.card else None
        if not own and len(cards) == 1 and len(self._wanted) < 2:
            _, own = cards.popitem()
            main = self.others.get(own.id) or main or ServedModel(self)
        one_models_flag = _parsing_flag(settings) if not settings.backend_model else ""
        if not own and (flag := one_models_flag or _naming_flag(settings)):
            raise SetupError(f"{flag} is for one model, but the backend lists {names}; choose with --backend-model")
        self.main = main if own else None
        if main and own:
            main.follow(own)
            if one_models_flag:
                self._wanted, cards = (own.id,), {}
        self.others = {name: self.others.get(name) or ServedModel(self) for name in cards}
        for name, card in cards.items():
            self.others[name].follow(card)

    def _index(self) -> None:
        """Map the names to their models. A served name beats the backend's own names, and those beat an adapter's."""
        models = self.models[::-1]
        self._by_name = {name: model for model in models for name in model.adapters}
        self._past_adapters.update(self._by_name)
        self._by_name |= {name: model for model in models if model.card for name in self.listing.names_of(model.card)}
        self._by_name |= {name: model for model in models for name in model.own_names}

    def _start_health_check(self) -> asyncio.Task[None]:
        """Start a health check, unless a check is running or has just run, and return its task."""
        if not self._check_task or (self._check_task.done() and time.monotonic() >= self._next_check_at):
            self._check_task = asyncio.create_task(self._health_check())
        return self._check_task

    async def _health_check(self) -> None:
        began, problem = time.monotonic(), ""
        self._next_check_at = began + _PAUSE_SECONDS
        try:
            await self._update()
        except (RequestError, SetupError) as error:
            problem = str(error)
        except Exception:  # Otherwise `watch` would end silently.
            log.exception("the health check failed on a bug in the proxy")
            problem = "the proxy failed; its log has the details"
            self._next_check_at = time.monotonic() + _SETUP_RETRY_SECONDS
        if problem and problem != self._health.problem:
            log.warning("%s at %s: %s", (self.main and self.main.name) or "the backend", self.http.address, problem)
        elif not problem and self._health.problem and self.others:
            log.info("serving %s, each from its first request", _some([model.name for model in self.models]))
        self._health.record_check(began, problem)

    async def _update(self) -> None:
        """Query the backend. Among several models, the failure of one says nothing about the backend."""
        if not all(model.engine.can_check_health(self.http) for model in self.models):
            return
        await self.read_list()
        self.restarts += self._health.may_have_restarted
        if self.main and not self.others:
            main = self.main
            await main.set_up_ahead()
            await main.probe()
            return
        for model in self.models:
            with suppress(RequestError):
                await model.probe()


def _parsing_flag(settings: ModelSettings) -> str:
    """Return the flag of a template or a parser that the settings name. It would be wrong for another model."""
    if settings.chat_template and settings.chat_template != "backend":
        return "--chat-template"
    if settings.tool_call_parser.lower() != "auto":
        return "--tool-call-parser"
    return "--reasoning-parser" if settings.reasoning_parser.lower() not in ("auto", "none") else ""


def _naming_flag(settings: ModelSettings) -> str:
    return "--served-model-name" if settings.served_model_name else "--aliases" if settings.aliases else ""


def names_of(models: list[ServedModel]) -> list[str]:
    """Return the served names, followed by the names of the LoRA adapters."""
    own = [name for model in models for name in model.own_names]
    return [*dict.fromkeys([*own, *(name for model in models for name in model.adapters)])]


def _some(names: list[str]) -> str:
    """Join names for a message. A hosted API may list hundreds."""
    rest = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def not_ready(problem: str) -> Outage:
    return Outage(f"The model is not ready: {problem}", status=503, code="model_not_ready")


def not_found(name: str | None, models: list[ServedModel]) -> RequestError:
    message = f"model: {name and name[:200]!r} is not served here; these are: {_some(names_of(models))}"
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
