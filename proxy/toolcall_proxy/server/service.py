"""One worker's state: its settings, models and memory, its open streams, and whether it is draining."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from toolcall_proxy.core import caches
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.memory.memory import Memory, open_store
from toolcall_proxy.memory.responses import Responses
from toolcall_proxy.memory.turns import Turns
from toolcall_proxy.models.served import ServedModel, ServedModels
from toolcall_proxy.server import logs, reloading
from toolcall_proxy.server.access import ApiKeys
from toolcall_proxy.server.connection import Connection
from toolcall_proxy.server.metrics import Metrics
from toolcall_proxy.server.tracing import tracer_from_environment
from toolcall_proxy.settings import Settings

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 1


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.models = ServedModels(settings)
        self.metrics = Metrics()
        self.keys = ApiKeys(settings)
        self.tracer = tracer_from_environment()
        self.draining = False
        self.open_requests: set[object] = set()
        self._streams = 0
        self._watchers: dict[ServedModel, asyncio.Task[None]] = {}
        self._retired: dict[ServedModel, asyncio.Task[None]] = {}  # replaced by a reload, but still in use
        self._reloading = asyncio.Lock()
        store = open_store(settings.store, settings.store_lifetime, settings.store_bytes)
        self.memory = Memory(store, self.metrics.store_failures.inc, self.metrics.store_evictions.inc)
        self.turns = Turns(self.memory)

    def responses(self, owner: str) -> Responses:
        return Responses(self.memory, owner, self.settings.max_body_bytes)

    @contextmanager
    def reserve_streams(self, count: int) -> Iterator[None]:
        """Count that many backend streams as open for the block, or refuse the request at once."""
        if self.draining:
            raise RequestError("The proxy is shutting down", status=503, code="shutting_down")
        if self._streams + count > self.settings.max_streams:
            raise RequestError("The proxy has too many open streams", status=503, code="too_many_streams")
        self._streams += count
        self.metrics.open_streams.inc(count)
        try:
            yield
        finally:
            self._streams -= count
            self.metrics.open_streams.dec(count)

    def watch_models(self) -> None:
        for model in self.models.all:
            if model not in self._watchers:
                self._watchers[model] = asyncio.create_task(model.watch())

    async def sweep_caches(self) -> None:
        """Erase cached text as it expires, also in an idle worker. A shorter --store-lifetime holds for it too."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            caches.erase_expired(self.settings.store_lifetime)

    async def reload(self, read: reloading.ReadSettings) -> None:
        """Take on new settings. Requests that are open finish with the models that they began with."""
        async with self._reloading:
            found = await asyncio.to_thread(reloading.reread, read, self.settings)
            if not found or self.draining:
                return
            settings, models = found
            if models:
                self._replace_models(models, keep_unchanged=reloading.may_keep_models(self.settings, settings))
            self.settings = settings
            self.keys.update(settings)
            configure_process(settings)
            log.info("the settings are reloaded; API keys: %s", self.keys)

    def _replace_models(self, models: ServedModels, *, keep_unchanged: bool) -> None:
        """A model whose settings are the same stays, with its template, its caches and its connections."""
        old = self.models.all if keep_unchanged else []
        models.all[:] = [next((one for one in old if one.settings == new.settings), new) for new in models.all]
        for model in set(self.models.all).difference(models.all):
            self._watchers.pop(model).cancel()
            self._retired[model] = asyncio.create_task(self._retire(model, set(self.open_requests)))
        self.models = models
        self.watch_models()

    async def _retire(self, model: ServedModel, requests: set[object]) -> None:
        while requests := requests & self.open_requests:
            await asyncio.sleep(0.25)
        await model.http.close()
        del self._retired[model]

    async def drain(self) -> None:
        """Take no more requests, and let the open ones finish. At the deadline the rest end in an error."""
        self.draining = True
        self._stop_watching()
        log.info("draining %d open streams", self._streams)
        deadline = asyncio.get_running_loop().time() + self.settings.drain_timeout
        while self._streams and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.05)
        await self.close()

    async def close(self) -> None:
        """End the backend streams that are still open."""
        self._stop_watching()
        for model in [*self.models.all, *self._retired]:
            await model.http.close()

    def _stop_watching(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()


def configure_process(settings: Settings) -> None:
    """Apply the settings that hold for the whole process."""
    logs.configure(settings.log_format, settings.log_level)
    Connection.patience = settings.client_timeout
