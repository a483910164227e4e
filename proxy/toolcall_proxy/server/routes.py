"""The routes of the three APIs. Each stands under /v1 and under /agent/v1."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute

from toolcall_proxy.apis.base import Api, unsupported
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.apis.messages.reader import MESSAGES
from toolcall_proxy.apis.responses.items import page
from toolcall_proxy.apis.responses.reader import RESPONSES
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.server.access import Client, authorized
from toolcall_proxy.server.conversation import ConversationHandler, Route
from toolcall_proxy.server.record import RequestRecord
from toolcall_proxy.server.responses import ErrorResponse, json_response
from toolcall_proxy.server.service import Service

SCHEMA_REFERENCE = "#/components/schemas/{name}"
_POST_ROUTES: list[tuple[str, str, Api, Json | None]] = [
    ("/chat/completions", "OpenAI chat completions", CHAT, None),
    ("/responses", "OpenAI responses", RESPONSES, None),
    ("/responses/input_tokens", "Count a response's input tokens", RESPONSES, {"object": "response.input_tokens"}),
    ("/messages", "Anthropic messages", MESSAGES, None),
    ("/messages/count_tokens", "Count a message's tokens", MESSAGES, {}),
]


def generation_routes(service: Service, *, agent_mode: bool) -> APIRouter:
    """The routes that take a conversation."""
    router = APIRouter()

    def add(path: str, summary: str, route: Route) -> None:
        async def endpoint(
            request: Request, client: Annotated[Client | None, Depends(service.keys.client)]
        ) -> Response:
            return ConversationHandler(service, route, request, client)

        # The dialects read bodies themselves, with msgspec, so FastAPI is only told their shape.
        schema = {"$ref": SCHEMA_REFERENCE.format(name=route.api.request.__name__)}
        body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        responses: dict[int | str, Json] = {
            "4XX": {"description": "The request is at fault"},
            "5XX": {"description": "The backend or the model failed"},
        }
        if route.count_fields is None:
            responses[200] = {"content": {"text/event-stream": {}}}
        router.add_api_route(path, endpoint, methods=["POST"], name=summary, openapi_extra=body, responses=responses)

    for path, summary, api, count_fields in _POST_ROUTES:
        add(path, summary, Route(api, agent_mode, count_fields))
    return router


def lookup_routes(service: Service) -> APIRouter:
    """The routes for stored responses and for the list of models."""

    async def require_key(request: Request, client: Annotated[Client | None, Depends(service.keys.client)]) -> str:
        """Returns the owner of the client's stored responses."""
        owner, request.state.record.key = authorized(client)
        return owner

    router = APIRouter(route_class=_LoggedRoute, dependencies=[Depends(require_key)])

    @router.get("/responses/{id}")
    async def get_response(request: Request, id: str, owner: Annotated[str, Depends(require_key)]) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise unsupported("stream", "a stored response can be fetched only whole")
        return json_response(await service.responses(owner).get(id))

    @router.delete("/responses/{id}")
    async def delete_response(id: str, owner: Annotated[str, Depends(require_key)]) -> Response:
        await service.responses(owner).delete(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    @router.get("/responses/{id}/input_items")
    async def list_input_items(request: Request, id: str, owner: Annotated[str, Depends(require_key)]) -> Response:
        items = await service.responses(owner).input(id)  # they were checked against the limits when they came
        return await service.models.render_pool.in_thread(
            lambda: json_response(page(msgspec.json.decode(items), id, request.query_params))
        )

    @router.get("/models")
    async def list_models() -> Response:
        names = service.models.names
        paging = {"has_more": False, "first_id": next(iter(names), None), "last_id": next(reversed(names), None)}
        return json_response({"object": "list", "data": [_model_card(service, name) for name in names], **paging})

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(_model_card(service, name))

    return router


class _LoggedRoute(APIRoute):
    """Gives a request an id and a log line, as Handler does on the routes that reach a backend."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def logged(request: Request) -> Response:
            request.state.record = record = RequestRecord(request.app.state.service, request, self.name)
            try:
                response = await handle(request)
                record.outcome, record.status = "ok", response.status_code
            except Exception as error:
                response = ErrorResponse(CHAT, record.note_failure(error))
            response.headers.update(record.id_headers)
            record.write()
            return response

        return logged


def _model_card(service: Service, name: str) -> Json:
    """The fields that OpenAI's and Anthropic's SDKs require, and the context size under each name that clients read."""
    model = service.models.find(name)
    loaded = model.loaded
    card: Json = {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "toolcall-proxy",
        "input_modalities": ["text", "image"] if loaded and loaded.supports_images else ["text"],
    }
    card |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    if name in model.listing.adapters and name not in model.own_names:
        card["parent"] = model.name
    if loaded and (context := loaded.backend.info.context):
        card |= dict.fromkeys(("max_model_len", "context_window", "max_input_tokens"), context)
    return card
