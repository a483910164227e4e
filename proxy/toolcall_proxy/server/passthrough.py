"""Passes requests through to the engine's own routes, such as /v1/embeddings, and relays the response unchanged."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any

import httpx
import msgspec
from fastapi import APIRouter, Depends, Request, Response
from starlette.types import Receive, Scope, Send

from toolcall_proxy.backends.engines.tgi import Tgi
from toolcall_proxy.backends.http import TRANSPORT_ERRORS, Http
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.server.access import Client
from toolcall_proxy.server.http_io import cancel_on_disconnect
from toolcall_proxy.server.middleware import RequestRecord, RouteInfo, record_of
from toolcall_proxy.server.service import Service
from toolcall_proxy.settings import PASSED_ROUTES

_METRICS = "/backend/metrics"
_RELAYED_HEADERS = (b"content-type", b"cache-control", b"retry-after")
_UUID = re.compile(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}")

# vLLM, SGLang and llama.cpp download any URL, or open any path, that is given in a field with such a name.
_MEDIA_FIELD = re.compile(r"(input_)?(image|video|audio|file)s?(_url|_data)?")
_MEDIA_OPTIONS = frozenset({"detail", "format", "type", "uuid", "filename", "file_id"})
# These fields make vLLM and SGLang connect to another engine, which the request names.
_PEER_FIELDS = ("kv_transfer_params", "ec_transfer_params", "bootstrap_host")
# These fields hold names that the client chose, which may look like media fields.
_SCHEMA_FIELDS = ("tools", "response_format", "structured_outputs", "json_schema", "guided_json", "logit_bias")
# TGI downloads such an image from anywhere in a prompt.
_MARKDOWN_IMAGE = re.compile(rb"!\[\]\((?!data:)")


def passthrough_routes(service: Service) -> APIRouter:
    """A closed route is registered too, so that a reload can open it, and so that its 404 can say how to open it."""
    router = APIRouter(tags=["Passed on to the engine, if --pass-routes names it"])

    def add(path: str, route: str) -> None:
        async def endpoint(
            request: Request, client: Annotated[Client | None, Depends(service.keys.client)]
        ) -> Response:
            return await _pass_through(service, route, request, client)

        router.add_api_route(path, endpoint, methods=["GET" if route == _METRICS else "POST"], name=route)

    for route in PASSED_ROUTES:
        add(route, route)
        if route.startswith("/v1/"):
            add(f"/agent{route}", route)
    return router


async def _pass_through(service: Service, route: str, request: Request, client: Client | None) -> Response:
    """`route` comes from the list of allowed routes, so no spelling of a URL can reach another path of the engine."""
    record = record_of(request)
    record.admit(RouteInfo("passthrough", "passed"), client)
    if not {"all", route}.intersection(service.settings.pass_routes):
        message = f"{route} is closed; to pass it on to the engine, name it in --pass-routes"
        raise RequestError(message, status=404, code="route_closed")
    await record.body.receive()
    record.resources.enter_context(service.reserve_streams(1))

    async def ask_engine() -> Response:
        http, path, content = await _engine_request(service, route, request, record)
        if route != _METRICS:  # A scrape costs the engine nothing, and would otherwise cancel most warming.
            record.resources.enter_context(service.warmer.occupying(http.address))
        response = await http.relay(path, content, _engine_headers(record))
        record.resources.push_async_callback(response.aclose)
        if response.status_code == 401:  # This is about the proxy's key for the backend, and may even quote that key.
            raise http.refusal("", 401)
        return _RelayedResponse(http, response, record)

    return await cancel_on_disconnect(request.receive, ask_engine())


class _RelayedResponse(Response):
    """The engine's status and body, with a few of its headers. The body is copied as it arrives."""

    def __init__(self, http: Http, response: httpx.Response, record: RequestRecord) -> None:
        super().__init__(status_code=response.status_code)
        self.raw_headers = [
            (name.lower(), value) for name, value in response.headers.raw if name.lower() in _RELAYED_HEADERS
        ]
        self._http, self._response, self._record = http, response, record

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "more_body": True})  # This makes the middleware send the headers now.
        await cancel_on_disconnect(receive, self._copy_body(send))
        succeeded = self._response.is_success
        self._record.outcome = "ok" if succeeded else self._http.refusal("", self.status_code).code or ""
        await send({"type": "http.response.body"})

    async def _copy_body(self, send: Send) -> None:
        http = self._http
        try:
            async with aclosing(self._response.aiter_bytes()) as chunks:  # type: ignore[type-var]
                while True:
                    async with asyncio.timeout(http.silence_timeout):
                        chunk = await anext(chunks, None)
                    if chunk is None:
                        break
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except TRANSPORT_ERRORS as error:
            raise http.failure(error) from error
        if http.closed:  # Closing the connection pool can look like the normal end of a body.
            raise http.failure(ConnectionError())


async def _engine_request(
    service: Service, route: str, request: Request, record: RequestRecord
) -> tuple[Http, str, bytes | None]:
    """Return the connection pool of the engine that serves the request, and the path and body to send there."""
    if route == _METRICS:
        model, card = await service.models.resolve(request.query_params.get("model"))
        record.model = model.name
        return model.http, model.engine.metrics_path(card), None
    body = await record.body.decode()
    record.note_user(body)
    if not isinstance(body, dict):
        raise RequestError("body: expected a JSON object", code="invalid_json")
    if not isinstance(name := body.pop("model", None), str | None):
        raise RequestError("model: expected a string", param="model")
    model, card = await service.models.resolve(name or None)
    record.model = model.name
    may_be_tgi = issubclass(model.engine, Tgi)
    # `model` comes last, since Ollama ignores the case of keys and uses the last match, which could be `Model`.
    encode = partial(_checked_json, body | {"model": model.engine.model_name(card)}, may_be_tgi=may_be_tgi)
    return model.http, route, await record.body.compute(encode)


def _engine_headers(record: RequestRecord) -> dict[str, str]:
    headers = dict(record.span.headers() if record.span else record.trace_headers)
    if _UUID.fullmatch(record.id):  # llama-cpp-python refuses any other kind of id.
        headers["X-Request-Id"] = record.id
    return headers


def _checked_json(body: Json, *, may_be_tgi: bool) -> bytes:
    """Encode the body, or refuse it if it would make the engine fetch an address.

    The client's own bytes are never sent, since the engine's JSON parser might read them differently from ours.
    """
    searched = {name: value for name, value in body.items() if name not in _SCHEMA_FIELDS}
    content = msgspec.json.encode(body)
    if field := next((name for name in _PEER_FIELDS if body.get(name)), None):
        problem = f"{field}: it would make the engine connect to another address"
    elif field := next(_fetched_fields(searched), None):
        problem = f"{field}: the engine would fetch this address; send the content as a data: URL"
    elif may_be_tgi and _MARKDOWN_IMAGE.search(content):
        problem = "body: the engine would fetch the address in ![](...); send the image as a data: URL"
    else:
        return content
    raise RequestError(problem, code="unsupported_content", param=field)


def _fetched_fields(value: Any, media_field: str = "") -> Iterator[str]:
    """Yield the names of the media fields, at any depth, that hold something other than inline content."""
    if isinstance(value, dict):
        for name, item in value.items():
            if media_field and name in _MEDIA_OPTIONS and isinstance(item, str):
                continue
            yield from _fetched_fields(item, media_field or (name if _MEDIA_FIELD.fullmatch(name.lower()) else ""))
    elif isinstance(value, list):
        for item in value:
            if media_field or isinstance(item, dict | list):
                yield from _fetched_fields(item, media_field)
    elif media_field and isinstance(value, str) and value and not value.startswith("data:"):
        bare_base64 = media_field == "input_audio" and ":" not in value  # OpenAI's API sends audio this way.
        if not bare_base64:
            yield media_field
