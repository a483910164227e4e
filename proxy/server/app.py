"""The FastAPI application: its routes and their description."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from types import FrameType
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.core.errors import RequestError
from proxy.core.wire import Json, read_body
from proxy.dialects.base import Dialect, unsupported
from proxy.dialects.chat.reader import CHAT
from proxy.dialects.messages.reader import MESSAGES
from proxy.dialects.responses.items import page
from proxy.dialects.responses.reader import RESPONSES
from proxy.server.handler import RequestHandler, Route
from proxy.server.responses import error_response, json_response
from proxy.server.service import Service

_PREFIXES = {"/v1": False, "/agent/v1": True}  # and whether their clients run unattended
_GENERATING: list[tuple[str, str, Dialect, Json | None]] = [
    ("/chat/completions", "OpenAI chat completions", CHAT, None),
    ("/responses", "OpenAI responses", RESPONSES, None),
    ("/responses/input_tokens", "Count a response's input tokens", RESPONSES, {"object": "response.input_tokens"}),
    ("/messages", "Anthropic messages", MESSAGES, None),
    ("/messages/count_tokens", "Count a message's tokens", MESSAGES, {}),
]
_SCHEMAS = "#/components/schemas/{name}"


def create_app(service: Service) -> ASGIApp:
    framework = _framework(service)
    routes = {
        prefix + path: Route(dialect, agent_mode, counted)
        for prefix, agent_mode in _PREFIXES.items()
        for path, _, dialect, counted in _GENERATING
    }

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        """An Exchange needs nothing of the framework's layers, which would add a tenth to a request's cost."""
        if scope.get("method") == "POST" and (route := routes.get(scope["path"])):
            await RequestHandler(service, route, Request(scope, receive))(scope, receive, send)
        else:
            await framework(scope, receive, send)

    if not (origins := service.settings.allowed_origins):
        return app
    return CORSMiddleware(
        app,
        allow_origins=[origin.lower().rstrip("/") for origin in origins],  # as browsers write them
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["X-Request-Id", "Retry-After"],
    )


def _framework(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(model.watch()) for model in service.models.all]
        _drain_on_signals(service, tasks)
        yield
        for task in tasks:
            task.cancel()
        await service.close()
        await service.memory.close()

    app = _App(title="toolcall-proxy", version=version("toolcall-proxy"), lifespan=lifespan)

    for prefix, agent_mode in _PREFIXES.items():
        app.include_router(_api(service, agent_mode=agent_mode), prefix=prefix)

    @app.get("/health")
    async def health() -> Response:
        """The process lives."""
        return json_response({"status": "ok"})

    @app.get("/ready")
    async def ready(request: Request) -> Response:
        """200 once a model's backend is reached and its template and format are known; 503 again while draining."""
        trusted = service.owner(request.headers) is not None
        models: list[Json] = [
            {"name": model.name, "ready": not model.problem}
            | ({"problem": model.problem} if model.problem and trusted else {})
            for model in service.models.all
        ]
        status = "draining" if service.draining else "ready" if any(model["ready"] for model in models) else "waiting"
        return json_response({"status": status, "models": models}, 200 if status == "ready" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        return error_response(CHAT, error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        dialect = MESSAGES if "/v1/messages" in request.url.path else CHAT
        message = f"{error.detail}: {request.method} {request.url.path}; /docs lists the routes"
        return error_response(dialect, RequestError(message, status=error.status_code), dict(error.headers or {}))

    return app


def _api(service: Service, *, agent_mode: bool) -> APIRouter:
    router = APIRouter()

    def generating(path: str, summary: str, dialect: Dialect, counted: Json | None = None) -> None:
        route = Route(dialect, agent_mode, counted)

        async def endpoint(request: Request) -> Response:
            return RequestHandler(service, route, request)

        # The dialects read bodies themselves, with msgspec, so FastAPI is only told of their shape.
        schema = {"$ref": _SCHEMAS.format(name=dialect.request.__name__)}
        body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        responses: dict[int | str, Json] = {
            "4XX": {"description": "The request is at fault"},
            "5XX": {"description": "The backend is"},
        }
        if counted is None:
            responses[200] = {"content": {"text/event-stream": {}}}
        router.add_api_route(path, endpoint, methods=["POST"], name=summary, openapi_extra=body, responses=responses)

    for generates in _GENERATING:
        generating(*generates)

    @router.get("/responses/{id}")
    async def get_response(request: Request, id: str) -> Response:
        responses = service.responses(service.authorize(request.headers))
        if request.query_params.get("stream", "false").lower() != "false":
            raise unsupported("stream", "a stored response can be fetched only whole")
        return json_response(await responses.get(id))

    @router.delete("/responses/{id}")
    async def delete_response(request: Request, id: str) -> Response:
        await service.responses(service.authorize(request.headers)).delete(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    @router.get("/responses/{id}/input_items")
    async def list_input_items(request: Request, id: str) -> Response:
        items = await service.responses(service.authorize(request.headers)).input(id)
        return await service.models.lanes.in_thread(
            lambda: json_response(page(read_body(items, service.settings.max_nesting), id, request.query_params))
        )

    @router.get("/models")
    async def list_models(request: Request) -> Response:
        service.authorize(request.headers)
        names = service.models.names
        page = {"has_more": False, "first_id": next(iter(names), None), "last_id": next(reversed(names), None)}
        return json_response({"object": "list", "data": [_card(service, name) for name in names], **page})

    @router.get("/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        service.authorize(request.headers)
        return json_response(_card(service, name))

    return router


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        description = super().openapi()
        _, schemas = msgspec.json.schema_components(
            [one.request for one in (CHAT, RESPONSES, MESSAGES)], ref_template=_SCHEMAS
        )
        description.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return description


def _card(service: Service, name: str) -> Json:
    """What OpenAI's and Anthropic's SDKs require, and the context size under each name that clients read."""
    loaded = service.models.find(name).loaded
    card: Json = {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "toolcall-proxy",
        "input_modalities": ["text", "image"] if loaded and loaded.sees else ["text"],
    }
    card |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    if loaded and (context := loaded.backend.facts.context):
        card |= dict.fromkeys(("max_model_len", "context_window", "max_input_tokens"), context)
    return card


def _drain_on_signals(service: Service, tasks: list[asyncio.Task[None]]) -> None:
    """uvicorn stops listening at once, and cuts streams with no error event. So it hears of the signal only later."""
    if threading.current_thread() is not threading.main_thread():
        return
    loop, stop_uvicorn = asyncio.get_running_loop(), signal.getsignal(signal.SIGTERM)

    async def drain(number: int, frame: FrameType | None) -> None:
        if service.draining:
            if number == signal.SIGINT:  # a second Ctrl-C does not wait
                await service.close()
            return
        for watcher in tasks[: len(service.models.all)]:
            watcher.cancel()
        await service.drain()
        if callable(stop_uvicorn):
            stop_uvicorn(signal.SIGTERM, frame)

    def on_signal(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(drain(number, frame))))

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
