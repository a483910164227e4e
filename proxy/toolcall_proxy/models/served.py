"""The served models: each one's backend, template and format, kept current as backends come and go."""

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
from toolcall_proxy.models.listing import Listing
from toolcall_proxy.models.loading import Loader, ReadyModel
from toolcall_proxy.models.render_pool import RenderPool
from toolcall_proxy.settings import ModelSettings, Settings

log = logging.getLogger(__name__)

_POLL_SECONDS = 2.0
_WAITING_SECONDS = 0.25  # while the backend is down
_SETUP_RETRY_SECONDS = 10.0  # finding a template may ask the Hub
_CHECK_SECONDS = 10.0  # how long a request waits for a health check that is under way
_REMOTE_THREADS = 16
_AGENT_WAIT_SECONDS = 120.0


class ServedModel:
    def __init__(self, settings: ModelSettings, server: Settings, catalogue: Catalogue, pool: RenderPool) -> None:
        """Raises SetupError for every mistake that shows without the backend."""
        self.settings, self.loader = settings, Loader(settings, catalogue)
        self.http = Http(
            settings.backend_url or "", settings.backend_api_key, server.connect_timeout, server.backend_timeout
        )
        self.listing = Listing(self.http, settings)
        self.loaded: ReadyModel | None = None
        self.name = settings.served_model_name or settings.backend_model or ""
        self._health = self.http.health
        self._pool, self._remote_pool = pool, RenderPool(_REMOTE_THREADS)  # a stalled backend blocks only its own
        self._last: ReadyModel | None = None
        self._asleep: ModelCard | None = None  # set while the backend has not loaded the model, but would on request
        self._check_task: asyncio.Task[None] | None = None
        self._next_check_at = 0.0

    @property
    def own_names(self) -> list[str]:
        return [name for name in (self.name, *self.settings.aliases) if name]

    def with_defaults(self, chat: Chat, *, agent_mode: bool = False) -> Chat:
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
        if self.settings.backend_wait is not None:
            return self.settings.backend_wait
        return _AGENT_WAIT_SECONDS if chat.agent_mode else 0

    @property
    def problem(self) -> str:
        """Why it is not in service; empty if it is."""
        return "" if (self.loaded or self._asleep) and self._health.in_service else self._health.problem

    async def ready(self) -> ReadyModel:
        """Return the loaded model. This waits for a health check if need be, so one worker's /ready speaks for all."""
        if self.http.closed:
            raise self.http.failure(ConnectionError())
        if not self.loaded or self._health.in_doubt:
            await self._await_health_check()
        if not self.loaded and self._asleep:
            await self._wake(self._asleep)
        if not self.loaded or (self._health.in_doubt and self._health.unreachable):
            problem = self._health.problem or "the backend has not loaded it"
            raise Outage(f"The model is not ready: {problem}", status=503, code="model_not_ready")
        return self.loaded

    async def listed_card(self) -> ModelCard:
        """The model as the backend lists it. Raises Outage while it does not."""
        if not self.listing.card:
            await self._await_health_check()
        if not self.listing.card:
            raise Outage(f"The model is not ready: {self._health.problem}", status=503, code="model_not_ready")
        return self.listing.card

    async def adapter(self, name: str | None) -> ModelCard | None:
        """The adapter that a request's `model` names, if it names one.

        One that is meant and is not loaded gets a 404, since the base model's answer would pass for the adapter's.
        """
        listing, card = self.listing, self.listing.card
        if not name or not card or name in (card.id, *self.own_names):
            return None
        spelled_out = listing.engine.adapter_in(name, card)
        adapter = await listing.adapter(spelled_out or name)
        if not adapter and (spelled_out or name in listing.ever_loaded):
            raise RequestError(f"model: {_not_loaded(name)}", status=404, code="model_not_found", param="model")
        return adapter

    async def choose_adapter(self, chat: Chat) -> str | None:
        """The LoRA adapter that is to answer, which the request names by `lora_path` or as its model."""
        card, named = self.listing.card, chat.lora_path
        if not named or (card and card.parent and named == card.id):
            adapter = await self.adapter(chat.model)
        elif not (adapter := await self.listing.adapter(named)):
            raise RequestError(f"lora_path: {_not_loaded(named)}", code="model_not_found", param="lora_path")
        return adapter.id if adapter else None

    def compute(self, loaded: ReadyModel, *, large: bool) -> Compute:
        if loaded.capabilities.template.remote:
            return self._remote_pool.in_thread
        return self._pool.in_thread if large else self._pool.inline_first

    async def watch(self) -> None:
        try:
            while True:
                await asyncio.shield(self._start_health_check())
                await asyncio.sleep(_WAITING_SECONDS if self._health.problem else _POLL_SECONDS)
        finally:
            if self._check_task:
                self._check_task.cancel()

    async def _await_health_check(self) -> None:
        """Wait only briefly while the backend is unreachable. A lost packet would otherwise hold every request."""
        check = self._start_health_check()
        await asyncio.wait([check], timeout=_WAITING_SECONDS)
        if not self._health.unreachable:
            await asyncio.wait([check], timeout=_CHECK_SECONDS)

    async def _wake(self, card: ModelCard) -> None:
        await discovery.wake(self.http, self.settings.backend, card)
        await self._await_health_check()
        if not self.loaded and self._asleep:  # that check began before the model was loaded
            self._next_check_at = 0
            await self._await_health_check()

    def _start_health_check(self) -> asyncio.Task[None]:
        """Start a health check, or return the one that is running or has just run."""
        if not self._check_task or (self._check_task.done() and time.monotonic() >= self._next_check_at):
            self._check_task = asyncio.create_task(self._health_check())
        return self._check_task

    async def _health_check(self) -> None:
        began, problem, self._next_check_at = time.monotonic(), "", time.monotonic() + _WAITING_SECONDS / 5
        try:
            await self._update()
        except (RequestError, SetupError) as error:
            problem = str(error)
        except Exception:  # otherwise the watch would end silently
            log.exception("the health check failed on a bug in the proxy")
            problem = "the proxy failed; its log has the details"
            self._next_check_at = time.monotonic() + _SETUP_RETRY_SECONDS
        if problem and problem != self._health.problem:
            log.warning("%s at %s: %s", self.name or "the model", self.http.address, problem)
        self._health.record_check(began, problem)

    async def _update(self) -> None:
        if self.http.occupied:  # by a request, which will show whether the backend works
            return
        serving = self._last.backend.card if self._last else None
        card = await self.listing.read(serving)
        if serving and card.id != serving.id:
            self.loaded = None
        if not self.loaded or card != serving or self._health.in_doubt:
            try:
                await self._load(card)
            except Asleep:
                self._asleep, self.name = card, self.settings.served_model_name or card.id
                if self._health.in_doubt:
                    self.loaded = None
        if (loaded := self.loaded) and (info := await loaded.backend.probe()) != loaded.backend.info:
            self.loaded = self._last = replace(loaded, backend=self.loader.with_info(loaded.backend, info))

    async def _load(self, card: ModelCard) -> None:
        backend, self._asleep = await self.loader.connect(self.http, card), None
        try:
            loaded = await self.loader.load(backend, await self.loader.template(backend), self._last)
        except SetupError:
            self._next_check_at = time.monotonic() + _SETUP_RETRY_SECONDS
            raise
        self.name = self.settings.served_model_name or card.id
        if not self._last or loaded.capabilities is not self._last.capabilities or self.problem:
            _announce(self.name, loaded)
        self.loaded = self._last = loaded


def _not_loaded(adapter: str) -> str:
    return f"the adapter {adapter[:200]!r} is not loaded, or is not served here"


def _announce(name: str, loaded: ReadyModel) -> None:
    capabilities = loaded.capabilities
    details = (
        loaded.backend.name,
        capabilities.template.source.origin,
        capabilities.format.name,
        capabilities.choice.reason,
    )
    log.info(
        "%s is ready: backend %s; template: %s; format %s (%s)%s",
        name,
        *details,
        "; sees images" * loaded.supports_images,
    )
    for warning in loaded.warnings():
        log.warning("%s: %s", name, warning)
    if loaded.obstacle:
        log.warning("%s: images cannot reach the model: %s", name, loaded.obstacle)


class ServedModels:
    def __init__(self, settings: Settings) -> None:
        catalogue = Catalogue(settings.format_file)
        self.render_pool = RenderPool()
        self.all = [ServedModel(one, settings, catalogue, self.render_pool) for one in settings.models]

    def find(self, name: str | None) -> ServedModel:
        """With one model served, any name reaches it."""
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
        """The model, and the backend's name for it or for its adapter. Any other name is a 404, even with one model.

        This needs no chat template, which a model for embeddings lacks.
        """
        by_id = (one for one in self.all if one.listing.card and one.listing.card.id == name)
        model = self._known(name) or next(by_id, None) or await self.select(name)
        card = await model.listed_card()
        adapter = await model.adapter(name)
        if not adapter and name not in (None, card.id, *model.own_names):
            raise self._not_found(name)
        return model, model.listing.engine.model_name(adapter or card)

    @property
    def names(self) -> list[str]:
        """The served names, and after them the adapters."""
        own = [name for model in self.all for name in model.own_names]
        return [*dict.fromkeys([*own, *(name for model in self.all for name in model.listing.adapters)])]

    def _known(self, name: str | None) -> ServedModel | None:
        own = next((model for model in self.all if name in model.own_names), None)
        return own or next((model for model in self.all if name in model.listing.adapters), None)

    def _not_found(self, name: str | None) -> RequestError:
        message = f"model: {name and name[:200]!r} is not served here; these are: {', '.join(self.names)}"
        return RequestError(message, status=404, code="model_not_found", param="model")
