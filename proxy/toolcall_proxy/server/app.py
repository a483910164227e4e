"""The FastAPI application: its routes, its middleware, and how it starts and stops."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from toolcall_proxy import __version__
from toolcall_proxy.apis.base import unsupported
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.apis.messages.reader import MESSAGES
from toolcall_proxy.apis.responses.reader import RESPONSES
from toolcall_proxy.apis.responses.store import input_items_page
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.models.served import ServedModel
from toolcall_proxy.server.access import BrowserRules, Client
from toolcall_proxy.server.conversation import ConversationRoute, answer_conversation
from toolcall_proxy.server.http_io import ErrorResponse, api_of, json_response, without_addresses
from toolcall_proxy.server.middleware import RequestMiddleware, RouteInfo, record_of
from toolcall_proxy.server.passthrough import passthrough_routes
from toolcall_proxy.server.service import Service

_SCHEMA_REFERENCE = "#/components/schemas/{name}"
_CONVERSATION_ROUTES = (
    ConversationRoute("/chat/completions", "OpenAI chat completions", CHAT),
    ConversationRoute("/responses", "OpenAI responses", RESPONSES, uses_storage=True),
    ConversationRoute(
        "/responses/input_tokens",
        "Count a response's input tokens",
        RESPONSES,
        uses_storage=True,
        count_fields={"object": "response.input_tokens"},
    ),
    ConversationRoute("/messages", "Anthropic messages", MESSAGES),
    ConversationRoute("/messages/count_tokens", "Count a message's tokens", MESSAGES, count_fields={}),
)


def build_app(service: Service, on_startup: Callable[[], None] = lambda: None) -> FastAPI:
    """Build the application. Its lifespan runs the service's background tasks, and closes the service at the end."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.watch_models()
        sweeping = asyncio.create_task(service.sweep_caches())
        try:
            on_startup()
            yield
        finally:
            sweeping.cancel()
            await service.close()
            await service.memory.close()
            if service.tracer:
                await asyncio.to_thread(service.tracer.close)

    app = _App(title="toolcall-proxy", version=__version__, lifespan=lifespan)
    app.include_router(_conversation_routes(service, agent_mode=False), prefix="/v1")
    app.include_router(_conversation_routes(service, agent_mode=True), prefix="/agent/v1")
    for prefix in ("/v1", "/agent/v1"):
        app.include_router(_lookup_routes(service), prefix=prefix)
    app.include_router(passthrough_routes(service))
    app.include_router(_status_routes(service))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        docs = request.scope.get("root_path", "") + "/docs"
        message = f"{error.detail}: {request.method} {request.url.path}; {docs} lists the routes"
        refusal = RequestError(message, status=error.status_code)
        return ErrorResponse(api_of(request.url.path), refusal, dict(error.headers or {}), body_unread=True)

    # The middleware that is added last runs first, so error responses get CORS headers too.
    app.add_middleware(RequestMiddleware, service=service)
    app.add_middleware(BrowserRules, settings=lambda: service.settings)
    return app


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the schemas of the request bodies, which are msgspec types and so are unknown to FastAPI."""
        description = super().openapi()
        _, schemas = msgspec.json.schema_components(
            [api.request for api in (CHAT, RESPONSES, MESSAGES)], ref_template=_SCHEMA_REFERENCE
        )
        description.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return description


def _conversation_routes(service: Service, *, agent_mode: bool) -> APIRouter:
    router = APIRouter()

    def add(route: ConversationRoute) -> None:
        async def endpoint(
            request: Request, client: Annotated[Client | None, Depends(service.keys.client)]
        ) -> Response:
            return await answer_conversation(service, route, request, client)

        # Each API reads its own request bodies with msgspec, so FastAPI is only told their shape.
        schema = {"$ref": _SCHEMA_REFERENCE.format(name=route.api.request.__name__)}
        body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        responses: dict[int | str, Json] = {
            "4XX": {"description": "The request is at fault"},
            "5XX": {"description": "The backend or the model failed"},
        }
        if route.count_fields is None:
            responses[200] = {"content": {"text/event-stream": {}}}
        router.add_api_route(
            route.path, endpoint, methods=["POST"], name=route.summary, openapi_extra=body, responses=responses
        )

    for route in _CONVERSATION_ROUTES:
        add(route._replace(agent_mode=agent_mode))
    return router


def _lookup_routes(service: Service) -> APIRouter:
    """The routes for stored responses and for the list of models."""

    async def admit(request: Request, client: Annotated[Client | None, Depends(service.keys.client)]) -> str:
        """Check the key, and return the name under which the client's responses are stored."""
        record = record_of(request)
        record.outcome = "ok"  # A failure replaces this.
        return record.admit(RouteInfo("lookup", request.scope["route"].name), client).owner

    router = APIRouter(dependencies=[Depends(admit)])

    @router.get("/responses/{id}")
    async def get_response(request: Request, id: str, owner: Annotated[str, Depends(admit)]) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise unsupported("stream", "a stored response cannot be fetched as a stream")
        return json_response(await service.responses(owner).get(id))

    @router.delete("/responses/{id}")
    async def delete_response(id: str, owner: Annotated[str, Depends(admit)]) -> Response:
        await service.responses(owner).delete(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    @router.get("/responses/{id}/input_items")
    async def list_input_items(request: Request, id: str, owner: Annotated[str, Depends(admit)]) -> Response:
        # The items need no limits here, since they were checked when their requests arrived.
        items = await service.responses(owner).input(id)
        return await service.models.render_pool.in_thread(
            lambda: json_response(input_items_page(msgspec.json.decode(items), id, request.query_params))
        )

    @router.get("/models")
    async def list_models() -> Response:
        names = service.models.names
        paging = {"has_more": False, "first_id": next(iter(names), None), "last_id": next(reversed(names), None)}
        cards = await asyncio.gather(*[_model_card(service.models.find(name), name) for name in names])
        return json_response({"object": "list", "data": cards, **paging})

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(await _model_card(service.models.find(name), name))

    return router


async def _model_card(model: ServedModel, name: str) -> Json:
    """Describe a model with the fields that OpenAI's and Anthropic's SDKs require.

    The context size is given under each of the names that clients look for.
    """
    context, supports_images = await model.describe()
    card: Json = {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "toolcall-proxy",
        "input_modalities": ["text", "image"] if supports_images else ["text"],
    }
    card |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    if model.adapter(name):
        card["parent"] = model.name
    elif name in model.own_names[1:]:
        card["root"] = model.name
    if context:
        card |= dict.fromkeys(("max_model_len", "context_window", "max_input_tokens"), context)
    return card


def _status_routes(service: Service) -> APIRouter:
    """The routes for probes and for Prometheus. They need no key, and are not logged."""
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        """200 while the process is alive."""
        return json_response({"status": "ok"})

    @router.get("/ready")
    async def ready(client: Annotated[Client | None, Depends(service.keys.client)]) -> Response:
        """200 once a backend's only model is set up, or its list of several is read; 503 again while draining."""
        models: list[Json] = [
            {"name": model.name, "ready": not model.problem}
            | ({"problem": without_addresses(model.problem)} if model.problem and client else {})
            for model in service.models.all
        ]
        in_service = any(not backend.problem for backend in service.models.backends)
        status = "draining" if service.draining else "ready" if in_service else "waiting"
        return json_response({"status": status, "models": models}, 200 if status == "ready" else 503)

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    return router
