"""The FastAPI application: its routes, its middleware, and how it starts and stops."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.apis.messages.reader import MESSAGES
from toolcall_proxy.apis.responses.reader import RESPONSES
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.server.access import BrowserRules, Client
from toolcall_proxy.server.passing import passed_routes
from toolcall_proxy.server.reloading import ReadSettings
from toolcall_proxy.server.responses import ErrorResponse, api_of, json_response, without_addresses
from toolcall_proxy.server.routes import SCHEMA_REFERENCE, generation_routes, lookup_routes
from toolcall_proxy.server.service import Service


def create_app(service: Service, reread: ReadSettings | None = None) -> FastAPI:
    """`reread` gives the settings anew on SIGHUP."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.watch_models()
        sweeping = asyncio.create_task(service.sweep_caches())
        if threading.current_thread() is threading.main_thread():
            _drain_on_signals(service)
            if reread and hasattr(signal, "SIGHUP"):
                _on_signal(signal.SIGHUP, lambda: service.reload(reread))
        yield
        sweeping.cancel()
        await service.close()
        await service.memory.close()
        if service.tracer:
            await asyncio.to_thread(service.tracer.close)

    app = _App(title="toolcall-proxy", version=version("toolcall-proxy"), lifespan=lifespan)
    app.state.service = service
    app.include_router(generation_routes(service, agent_mode=False), prefix="/v1")
    app.include_router(generation_routes(service, agent_mode=True), prefix="/agent/v1")
    for prefix in ("/v1", "/agent/v1"):
        app.include_router(lookup_routes(service), prefix=prefix)
    app.include_router(passed_routes(service))

    @app.get("/health")
    async def health() -> Response:
        """200 while the process is alive."""
        return json_response({"status": "ok"})

    @app.get("/ready")
    async def ready(client: Annotated[Client | None, Depends(service.keys.client)]) -> Response:
        """200 once a model's backend is reached and its template and format are known; 503 again while draining."""
        models: list[Json] = [
            {"name": model.name, "ready": not model.problem}
            | ({"problem": without_addresses(model.problem)} if model.problem and client else {})
            for model in service.models.all
        ]
        status = "draining" if service.draining else "ready" if any(model["ready"] for model in models) else "waiting"
        return json_response({"status": status, "models": models}, 200 if status == "ready" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}; /docs lists the routes"
        refusal = RequestError(message, status=error.status_code)
        return ErrorResponse(api_of(request.url.path), refusal, dict(error.headers or {}), body_unread=True)

    app.add_middleware(BrowserRules, settings=lambda: service.settings)
    return app


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the schemas of the request bodies, which are msgspec's types and unknown to FastAPI."""
        description = super().openapi()
        _, schemas = msgspec.json.schema_components(
            [one.request for one in (CHAT, RESPONSES, MESSAGES)], ref_template=SCHEMA_REFERENCE
        )
        description.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return description


def _drain_on_signals(service: Service) -> None:
    """Pass a signal on to uvicorn only after draining, since it stops listening at once and cuts open streams."""
    stop_uvicorn = signal.getsignal(signal.SIGTERM)

    async def drain(number: int) -> None:
        if service.draining:
            if number == signal.SIGINT:  # a second Ctrl-C does not wait
                await service.close()
            return
        await service.drain()
        if callable(stop_uvicorn):
            stop_uvicorn(signal.SIGTERM, None)

    for number in (signal.SIGTERM, signal.SIGINT):
        _on_signal(number, partial(drain, number))


def _on_signal(number: int, act: Callable[[], Coroutine[Any, Any, None]]) -> None:
    loop = asyncio.get_running_loop()
    signal.signal(number, lambda *_: asyncio.run_coroutine_threadsafe(act(), loop))
