"""The engine's own routes, such as /v1/embeddings, passed on with the engine's status and body."""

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

from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.backends.engines.tgi import Tgi
from toolcall_proxy.backends.http import TRANSPORT_ERRORS, Http
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.server.access import Client
from toolcall_proxy.server.disconnect import cancel_on_disconnect
from toolcall_proxy.server.handler import Handler
from toolcall_proxy.server.service import Service
from toolcall_proxy.server.tracing import trace_headers
from toolcall_proxy.settings import PASSED_ROUTES

_METRICS = "/backend/metrics"
_RELAYED_HEADERS = (b"content-type", b"cache-control", b"retry-after")
_UUID = re.compile(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}")

# vLLM, SGLang and llama.cpp download a URL, or open a path, that stands in one of these fields.
_MEDIA_FIELD = re.compile(r"(input_)?(image|video|audio|file)s?(_url|_data)?")
_MEDIA_OPTIONS = frozenset({"detail", "format", "type", "uuid", "filename", "file_id"})
# With these, vLLM and SGLang connect to another engine that the request names.
_PEER_FIELDS = ("kv_transfer_params", "ec_transfer_params", "bootstrap_host")
# These hold the client's own names, which may look like media fields.
_SCHEMA_FIELDS = ("tools", "response_format", "structured_outputs", "json_schema", "guided_json", "logit_bias")
_MARKDOWN_IMAGE = re.compile(rb"!\[\]\((?!data:)")  # TGI downloads such an image from anywhere in a prompt


def passed_routes(service: Service) -> APIRouter:
    """Every route is there even while closed, so that a reload can open it, and so that its 404 can say how."""
    router = APIRouter(tags=["Passed on to the engine, if --pass-routes names it"])

    def add(path: str, route: str) -> None:
        async def endpoint(
            request: Request, client: Annotated[Client | None, Depends(service.keys.client)]
        ) -> Response:
            return PassingHandler(service, route, request, client)

        router.add_api_route(path, endpoint, methods=["GET" if route == _METRICS else "POST"], name=route)

    for route in PASSED_ROUTES:
        add(route, route)
        if route.startswith("/v1/"):
            add(f"/agent{route}", route)
    return router


class PassingHandler(Handler):
    """The engine's path comes from the allow-list and never from the request, so no spelling reaches another."""

    def __init__(self, service: Service, route: str, request: Request, client: Client | None) -> None:
        super().__init__(service, request, client, CHAT, api_name="passed")
        self._route, self._request = route, request

    async def _answer(self, scope: Scope, receive: Receive, send: Send, client: Client) -> None:
        if not {"all", self._route}.intersection(self._service.settings.pass_routes):
            message = f"{self._route} is closed; to pass it on to the engine, name it in --pass-routes"
            raise RequestError(message, status=404, code="route_closed")
        await self._body.receive()
        with self._service.reserve_streams(1):
            await cancel_on_disconnect(receive, self._relay(send))
        await send({"type": "http.response.body"})

    async def _relay(self, send: Send) -> None:
        http, path, content = await self._prepare()
        async with aclosing(await http.relay(path, content, self._engine_headers())) as response:
            if response.status_code == 401:  # it is about the proxy's key and not the client's, and may quote it
                raise http.refusal("", 401)
            await self._send_head(response, send)
            await _send_body(http, response, send)
        self._record.outcome = "ok" if response.is_success else http.refusal("", response.status_code).code or ""

    async def _prepare(self) -> tuple[Http, str, bytes | None]:
        """The engine's connection pool, its path, and the body for it."""
        if self._route == _METRICS:
            model, _ = await self._service.models.resolve(self._request.query_params.get("model"))
            self._record.model = model.name
            return model.http, "/metrics", None
        body = await self._body.decode()
        self._record.note_user(body)
        if not isinstance(body, dict):
            raise RequestError("body: expected a JSON object", code="invalid_json")
        if not isinstance(name := body.pop("model", None), str | None):
            raise RequestError("model: expected a string", param="model")
        model, engine_name = await self._service.models.resolve(name or None)
        self._record.model = model.name
        may_be_tgi = not model.loaded or isinstance(model.loaded.backend, Tgi)
        # `model` comes last, since Ollama reads keys in any case, and takes the last of them.
        encode = partial(_checked_json, body | {"model": engine_name}, may_be_tgi=may_be_tgi)
        return model.http, self._route, await self._body.compute(encode)

    def _engine_headers(self) -> dict[str, str]:
        record = self._record
        headers = dict(record.span.headers() if record.span else trace_headers(self._request.headers))
        if _UUID.fullmatch(record.id):  # llama-cpp-python refuses any other id
            headers["X-Request-Id"] = record.id
        return headers

    async def _send_head(self, response: httpx.Response, send: Send) -> None:
        relayed = [(name.lower(), value) for name, value in response.headers.raw if name.lower() in _RELAYED_HEADERS]
        ours = [(name.lower().encode(), value.encode()) for name, value in self._record.id_headers.items()]
        self._record.status, self._begun = response.status_code, True
        await send({"type": "http.response.start", "status": response.status_code, "headers": relayed + ours})


async def _send_body(http: Http, response: httpx.Response, send: Send) -> None:
    try:
        async with aclosing(response.aiter_bytes()) as chunks:  # type: ignore[type-var]
            while True:
                async with asyncio.timeout(http.silence_timeout):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    break
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
    except TRANSPORT_ERRORS as error:
        raise http.failure(error) from error
    if http.closed:  # closing the pool can look like the end of a body
        raise http.failure(ConnectionError())


def _checked_json(body: Json, *, may_be_tgi: bool) -> bytes:
    """Refuse a body that would make the engine fetch an address. Encoded anew, it can be read in only one way."""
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
    """The media fields, at any depth, that hold anything but their content."""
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
        bare_base64 = media_field == "input_audio" and ":" not in value  # as OpenAI's API has it
        if not bare_base64:
            yield media_field
