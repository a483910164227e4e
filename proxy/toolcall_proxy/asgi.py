"""The proxy as an ASGI application, for a server or an application of the user's own, which is called the host.

The process is the host's, so nothing here installs a signal handler, configures logging or tunes the interpreter.
"""

import asyncio
import contextvars
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from toolcall_proxy.captures import capture_file
from toolcall_proxy.config import OPTIONS, load_for_host
from toolcall_proxy.core import caches
from toolcall_proxy.memory.memory import open_store
from toolcall_proxy.models.registry import ServedModels
from toolcall_proxy.server.app import build_app
from toolcall_proxy.server.service import Service
from toolcall_proxy.settings import Settings

__all__ = ["App", "create_app"]

log = logging.getLogger(__name__)

_LEFT_TO_THE_HOST = ("host", "port", "workers", "log_format", "log_level", "drain_timeout")


def create_app(*, config: str | os.PathLike[str] | None = None, **settings: Any) -> "App":
    """Return the proxy as an ASGI application. Raises SetupError for a mistake that can be found without the backend.

    The keywords are the keys of a config file. They beat the environment, which beats the file that `config` names.
    """
    loaded, unknown_variables = load_for_host({"config": config, **settings})
    for name in unknown_variables:
        log.warning("the variable %s is not a setting, and is ignored", name)
    for name in _LEFT_TO_THE_HOST:
        if getattr(loaded, name) != OPTIONS[name].default:
            log.warning("the setting %s is ignored, since only `toolcall-proxy serve` applies it", name)
    _check(loaded)
    return App(loaded)


class App:
    """Runs the proxy from the lifespan's startup or the first request, until the lifespan or the event loop ends.

    Starlette sends no lifespan events to a mounted application, so the proxy cannot rely on them. It holds no thread or
    connection before it starts, so the host may fork. Each event loop gets a proxy of its own, since tasks and
    connections belong to their loop, and a host's tests may run one application in many loops.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._instances: dict[asyncio.AbstractEventLoop, _Instance] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = Router(lifespan=self.lifespan) if scope["type"] == "lifespan" else await self._instance().started()
        await app(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, host: object = None, /) -> AsyncIterator[None]:
        """Run the proxy inside the `async with` block. This can also be given to FastAPI as its `lifespan`."""
        instance = self._instance()
        try:
            await instance.started()
            yield
        finally:
            await instance.stop()

    def _instance(self) -> "_Instance":
        loop = asyncio.get_running_loop()
        if loop not in self._instances:
            self._instances[loop] = instance = _Instance(self._settings)
            instance.task.add_done_callback(lambda _: self._instances.pop(loop))
        return self._instances[loop]


class _Instance:
    """A running proxy. It lives in a task, and closes when that is cancelled, as `asyncio.run` does at its end."""

    def __init__(self, settings: Settings) -> None:
        self._app: asyncio.Future[ASGIApp] = asyncio.Future()
        # The task outlives the request that started it, so it must not inherit that request's context variables.
        self.task = asyncio.create_task(self._run(settings), name="toolcall-proxy", context=contextvars.Context())

    async def started(self) -> ASGIApp:
        """Wait for the application, or raise the error that kept it from starting."""
        if not self._app.done():
            outcomes: list[asyncio.Future[Any]] = [self._app, self.task]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not self._app.done():
            await self.task  # It has failed, so this raises its error.
        return self._app.result()

    async def stop(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])

    async def _run(self, settings: Settings) -> None:
        # This reads files and may download a template, which must not hold up the host's other requests.
        building = asyncio.get_running_loop().run_in_executor(None, lambda: build_app(Service(settings)))
        try:
            app = await asyncio.shield(building)
        except asyncio.CancelledError:  # A thread cannot be cancelled, so wait for it, and close what it has opened.
            app = await building
            async with app.router.lifespan_context(app):
                raise
        try:
            async with app.router.lifespan_context(app):
                self._app.set_result(app)
                await asyncio.Future()
        finally:
            caches.erase_expired(0)  # The process may live on, with no task left to erase users' text when it expires.


def _check(settings: Settings) -> None:
    """Set up once what the proxy will need, so that a mistake is raised now and not in the first request."""
    ServedModels(settings)
    if store := open_store(settings.store, settings.store_lifetime, settings.store_bytes):
        store.close()
    if settings.capture_dir:
        capture_file.prepare(settings.capture_dir)
