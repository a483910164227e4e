"""One worker's state: its settings, models, store and open streams, and how they change on a reload or a shutdown."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from msgspec.structs import replace

from toolcall_proxy.apis.responses.store import ResponseStore
from toolcall_proxy.captures import capture_file
from toolcall_proxy.core import caches
from toolcall_proxy.core.errors import RequestError, SetupError
from toolcall_proxy.generation.warming import CacheWarmer
from toolcall_proxy.memory.memory import Memory, open_store
from toolcall_proxy.memory.turns import Turns
from toolcall_proxy.models.registry import ServedModels
from toolcall_proxy.models.served import ServedBackend
from toolcall_proxy.server import logs
from toolcall_proxy.server.access import ApiKeys
from toolcall_proxy.server.connection import Connection
from toolcall_proxy.server.metrics import Metrics
from toolcall_proxy.settings import Settings

if TYPE_CHECKING:
    from toolcall_proxy.server.tracing import Tracer

log = logging.getLogger(__name__)

ReadSettings = Callable[[], Settings]

_SWEEP_SECONDS = 1
_SETTINGS_THAT_NEED_A_RESTART = ("host", "port", "workers", "store", "store_lifetime", "store_bytes")
_SETTINGS_OF_EVERY_MODEL = ("format_file", "connect_timeout", "backend_timeout")
_TRACING_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


class Service:
    """Everything that the requests to one worker share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.models = ServedModels(settings)
        self.metrics = Metrics()
        self.warmer = CacheWarmer(self.metrics.record_warming)
        self.keys = ApiKeys(settings)
        self.tracer = _tracer_from_environment()
        self.draining = False
        self.open_requests: set[object] = set()
        self._streams = 0
        self._watchers: dict[ServedBackend, asyncio.Task[None]] = {}
        self._retired: dict[ServedBackend, asyncio.Task[None]] = {}  # those that a reload replaced while in use
        self._reloading = asyncio.Lock()
        store = open_store(settings.store, settings.store_lifetime, settings.store_bytes)
        self.memory = Memory(store, self.metrics.store_failures.inc, self.metrics.store_evictions.inc)
        self.turns = Turns(self.memory)

    def responses(self, owner: str) -> ResponseStore:
        return ResponseStore(self.memory, owner, self.settings.max_body_bytes)

    @contextmanager
    def reserve_streams(self, count: int) -> Iterator[None]:
        """Count that many backend streams as open inside the `with` block, or refuse the request at once."""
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
        for backend in self.models.backends:
            if backend not in self._watchers:
                self._watchers[backend] = asyncio.create_task(backend.watch())

    async def sweep_caches(self) -> None:
        """Erase cached text as it expires, even in an idle worker. No text is kept longer than --store-lifetime."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            caches.erase_expired(self.settings.store_lifetime)

    async def reload(self, read: ReadSettings) -> None:
        """Apply new settings. Open requests finish with the models that they began with."""
        async with self._reloading:
            found = await asyncio.to_thread(read_new_settings, read, self.settings)
            if not found or self.draining:
                return
            settings, models = found
            self.warmer.cancel_all()
            if models:
                self._replace_models(models, keep_unchanged=_may_keep_models(self.settings, settings))
            self.settings = settings
            self.keys.update(settings)
            configure_process(settings)
            log.info("the settings are reloaded; API keys: %s", self.keys)

    def _replace_models(self, models: ServedModels, *, keep_unchanged: bool) -> None:
        """With `keep_unchanged`, a model whose settings are the same keeps its template, caches and connections."""
        running = self.models.backends if keep_unchanged else []
        models.backends = [
            next((old for old in running if old.settings == new.settings), new) for new in models.backends
        ]
        for backend in set(self.models.backends).difference(models.backends):
            self._watchers.pop(backend).cancel()
            self._retired[backend] = asyncio.create_task(self._retire(backend, set(self.open_requests)))
        self.models = models
        self.watch_models()

    async def _retire(self, backend: ServedBackend, requests: set[object]) -> None:
        """Close a replaced backend's connections once the requests that were open at the reload have ended."""
        while requests := requests & self.open_requests:
            await asyncio.sleep(0.25)
        await backend.http.close()
        del self._retired[backend]

    async def drain(self) -> None:
        """Refuse new requests, and let open streams finish. Those still open at the deadline end with an error."""
        self.draining = True
        self.warmer.close()
        self._stop_watching()
        log.info("draining %d open streams", self._streams)
        deadline = asyncio.get_running_loop().time() + self.settings.drain_timeout
        while self._streams and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.05)
        await self.close()

    async def close(self) -> None:
        """End the backend streams that are still open."""
        self.warmer.close()
        self._stop_watching()
        for backend in [*self.models.backends, *self._retired]:
            await backend.http.close()

    def _stop_watching(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()


def configure_process(settings: Settings) -> None:
    """Apply the settings that hold for the whole process."""
    logs.configure(settings.log_format, settings.log_level)
    Connection.client_timeout = settings.client_timeout


def read_new_settings(read: ReadSettings, running: Settings) -> tuple[Settings, ServedModels | None] | None:
    """Read and check the settings for a reload. This blocks.

    Returns the settings, together with new models if any setting of a model has changed. If the settings have a
    mistake, it is logged and None is returned.
    """
    try:
        settings = read()
        if running.api_key and not settings.api_key:  # A config file that is only half written can look like this.
            raise SetupError("no API key would be left; serving without one needs a restart")
        for name in _SETTINGS_THAT_NEED_A_RESTART:
            if getattr(settings, name) != getattr(running, name):
                log.warning("the new %s needs a restart, and is ignored until then", name)
        settings = replace(settings, **{name: getattr(running, name) for name in _SETTINGS_THAT_NEED_A_RESTART})
        if settings.capture_dir:
            capture_file.prepare(settings.capture_dir)
        same_models = settings.models == running.models and _may_keep_models(running, settings)
        return settings, None if same_models else ServedModels(settings)
    except SetupError as error:
        log.error("the settings were not reloaded, and stay as they were: %s", error)
    except Exception:
        log.exception("the settings were not reloaded, because of a bug in the proxy")
    return None


def _may_keep_models(old: Settings, new: Settings) -> bool:
    """Whether a model whose own settings are unchanged can stay as it is."""
    return all(getattr(old, name) == getattr(new, name) for name in _SETTINGS_OF_EVERY_MODEL)


def _tracer_from_environment() -> "Tracer | None":
    """Return a tracer if the OTEL_* variables ask for traces. Otherwise the OpenTelemetry SDK is not even imported.

    Clusters set those variables for every pod, so a value that cannot be used causes only a warning.
    """
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or "otlp"
    disabled = exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if disabled or not any(map(os.environ.get, _TRACING_VARIABLES)):
        return None
    if not (find_spec("opentelemetry.sdk") and find_spec("opentelemetry.exporter")):
        log.warning("no spans are exported: the OTEL_* variables need the extra toolcall-proxy[otel]")
        return None
    from toolcall_proxy.server.tracing import Tracer

    try:
        return Tracer(exporter)
    except (ValueError, OSError, ImportError) as error:
        log.warning("no spans are exported: %s", error)
        return None
