"""The FastAPI application: its routes, its middleware, and how it starts and stops."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from types import FrameType
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from proxy.core.errors import RequestError
from proxy.core.wire import Json
from proxy.dialects.chat.reader import CHAT
from proxy.dialects.messages.reader import MESSAGES
from proxy.dialects.responses.reader import RESPONSES
from proxy.server.access import RefuseWebPages
from proxy.server.responses import ErrorResponse, dialect_of, json_response
from proxy.server.routes import SCHEMA_REFERENCE, generation_routes, lookup_routes
from proxy.server.service import Service


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        watchers = [asyncio.create_task(model.watch()) for model in service.models.all]
        _drain_on_signals(service, watchers)
        yield
        for watcher in watchers:
            watcher.cancel()
        await service.close()
        await service.memory.close()

    app = _App(title="toolcall-proxy", version=version("toolcall-proxy"), lifespan=lifespan)
    app.include_router(generation_routes(service, agent_mode=False), prefix="/v1")
    app.include_router(generation_routes(service, agent_mode=True), prefix="/agent/v1")
    for prefix in ("/v1", "/agent/v1"):
        app.include_router(lookup_routes(service), prefix=prefix)

    @app.get("/health")
    async def health() -> Response:
        """200 while the process is alive."""
        return json_response({"status": "ok"})

    @app.get("/ready")
    async def ready(owner: Annotated[str | None, Depends(service.keys.owner)]) -> Response:
        """200 once a model's backend is reached and its template and format are known; 503 again while draining."""
        models: list[Json] = [
            {"name": model.name, "ready": not model.problem}
            | ({"problem": model.problem} if model.problem and owner is not None else {})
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
        return ErrorResponse(dialect_of(request.url.path), refusal, dict(error.headers or {}), body_unread=True)

    settings = service.settings
    origins = [origin.lower().rstrip("/") for origin in settings.allowed_origins]  # as browsers write them
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Request-Id", "Retry-After"],
        )
    if not settings.api_key and not settings.allow_anonymous:
        app.add_middleware(RefuseWebPages, allowed_origins=origins)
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


def _drain_on_signals(service: Service, watchers: list[asyncio.Task[None]]) -> None:
    """Pass a signal on to uvicorn only after draining, since it stops listening at once and cuts open streams."""
    if threading.current_thread() is not threading.main_thread():
        return
    loop, stop_uvicorn = asyncio.get_running_loop(), signal.getsignal(signal.SIGTERM)

    async def drain(number: int, frame: FrameType | None) -> None:
        if service.draining:
            if number == signal.SIGINT:  # a second Ctrl-C does not wait
                await service.close()
            return
        for watcher in watchers:
            watcher.cancel()
        await service.drain()
        if callable(stop_uvicorn):
            stop_uvicorn(signal.SIGTERM, frame)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: asyncio.run_coroutine_threadsafe(drain(number, frame), loop))
