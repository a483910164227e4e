"""The ways to one model that are compared: its engine's chat route, and a proxy that runs in this process.

One client reads both over HTTP, so the same code times and judges both.
"""

import asyncio
import json
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import msgspec
import uvicorn
from msgspec import Struct
from msgspec.structs import replace
from starlette.types import ASGIApp

from toolcall_proxy.backends.http import TRANSPORT_ERRORS, Http
from toolcall_proxy.backends.stream import Stream
from toolcall_proxy.captures import capture_file
from toolcall_proxy.core.answers import CompleteCall
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import Delta
from toolcall_proxy.core.errors import RequestError, SetupError
from toolcall_proxy.core.events import Usage
from toolcall_proxy.generation.warming import CacheWarmer, Outcome
from toolcall_proxy.models.loading import ReadyModel
from toolcall_proxy.models.served import ServedModel
from toolcall_proxy.server.app import build_app
from toolcall_proxy.server.run import UVICORN_OPTIONS
from toolcall_proxy.server.service import Service
from toolcall_proxy.settings import Settings


class _Function(Struct):
    name: str | None = None
    arguments: Any = None  # TGI and some builds of llama.cpp send an object in place of a string.


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function = msgspec.field(default_factory=_Function)


class _Message(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    """A chunk of a stream, or a complete response."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


@dataclass
class Reply:
    """What a client got for one request."""

    content: str = ""
    reasoning: dict[str, str] = field(default_factory=dict)  # By the name of its field, on which engines differ.
    calls: dict[int, CompleteCall] = field(default_factory=dict)  # By index.
    finish: str | None = None
    usage: Usage | None = None
    wait: float | None = None  # The seconds until the first text, reasoning or call arrived.
    error: str = ""

    @property
    def decoded_calls(self) -> list[tuple[str, Any]]:
        """Each call's name and arguments. Arguments that are not JSON stay a string."""
        return [(call.name, _decoded(call.arguments)) for call in self.calls.values()]

    @property
    def message(self) -> Json:
        """The reply as a client sends it back in the next request."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.calls.values()
        ]
        return {"role": "assistant", "content": self.content, **self.reasoning} | (
            {"tool_calls": calls} if calls else {}
        )

    def add(self, chunk: _Chunk) -> None:
        if usage := chunk.usage:
            cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
            self.usage = Usage(usage.prompt_tokens, usage.completion_tokens, cached)
        for choice in chunk.choices:
            message = choice.delta or choice.message or _Message()
            self.finish = choice.finish_reason or self.finish
            self.content += message.content or ""
            for name in ("reasoning_content", "reasoning"):
                if text := getattr(message, name):
                    self.reasoning[name] = self.reasoning.get(name, "") + text
            for position, call in enumerate(message.tool_calls or ()):
                self._add_call(call.index if choice.delta and call.index is not None else position, call)

    def _add_call(self, index: int, piece: _Call) -> None:
        call, arguments = self.calls.get(index, CompleteCall("", "")), piece.function.arguments
        text = "" if arguments is None else arguments if isinstance(arguments, str) else json.dumps(arguments)
        self.calls[index] = CompleteCall(
            call.name or piece.function.name or "", call.arguments + text, call.id or piece.id or ""
        )


@dataclass(frozen=True)
class Route:
    """A chat completions endpoint. `fields` are added to each request, and `path` leads to it from `http`."""

    http: Http
    fields: Json
    path: str = "/v1/chat/completions"

    async def ask(self, request: Json, *, stream: bool = False, on_chunk: Callable[[], None] = lambda: None) -> Reply:
        """A failure becomes the reply's `error`. Only a server that cannot be reached raises RequestError."""
        reply, began = Reply(), monotonic()

        def read(data: bytes) -> Delta:
            chunk = msgspec.json.decode(data, type=_Chunk)
            if chunk.error:
                raise self.http.refusal(chunk.error)
            reply.add(chunk)
            if reply.wait is None and (reply.content or reply.reasoning or reply.calls):
                reply.wait = monotonic() - began
            on_chunk()
            return Delta("", finish="stop" if reply.finish else None, usage=reply.usage)

        streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        try:
            await self._exchange(self.fields | request | streaming, read)
        except RequestError as error:
            if error.code == "backend_unreachable":
                raise
            # The message begins by blaming "the backend", which is wrong if the server is the proxy.
            reply.error, reply.calls = error.message.partition(": ")[2] or error.message, {}
        return reply

    async def _exchange(self, body: Json, read: Callable[[bytes], Delta]) -> None:
        response = await self.http.open(self.path, body)
        if body.get("stream"):
            async with aclosing(Stream(self.http, response, read)) as stream:
                while await stream.read():
                    pass
            return
        try:
            async with asyncio.timeout(self.http.silence_timeout), aclosing(response):
                read(await response.aread())
        except TRANSPORT_ERRORS as error:
            raise self.http.failure(error) from error
        except ValueError as error:
            raise RequestError("the response is not a chat completion") from error


@dataclass(frozen=True)
class Routes:
    model: ServedModel
    loaded: ReadyModel
    engine: Route
    proxy: Route
    warmings: list[tuple[Outcome, Usage]]  # Each request by which the proxy has had the engine read ahead so far.


@asynccontextmanager
async def open_routes(settings: Settings) -> AsyncIterator[Routes]:
    """Load the one model that the settings name, and serve it on a free loopback port inside the `with` block."""
    # Other users of this machine must not reach the backend through the port, nor test turns a real proxy's store.
    key = secrets.token_hex()
    service = Service(replace(settings, api_key=(key,), store="memory"))
    warmings: list[tuple[Outcome, Usage]] = []
    service.warmer = CacheWarmer(lambda _, outcome, usage: warmings.append((outcome, usage)))
    if settings.capture_dir:
        capture_file.prepare(settings.capture_dir)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(service.close)
        model = await _only_model(service)
        loaded = await model.ready()
        url = await stack.enter_async_context(_listening(build_app(service)))
        http = Http(url, key, settings.connect_timeout, settings.backend_timeout)
        stack.push_async_callback(http.close)
        # The proxy applies these settings by itself, so the engine must be sent them to get the same request.
        variables = model.settings.chat_template_kwargs
        fields = {"chat_template_kwargs": variables} if variables else {}
        fields |= model.settings.sampling.options() if model.settings.sampling else {}
        engine = Route(model.http, fields | {"model": loaded.backend.model_name(loaded.backend.card)})
        yield Routes(model, loaded, engine, Route(http, fields | {"model": model.name}), warmings)


async def _only_model(service: Service) -> ServedModel:
    if len(service.models.backends) > 1:
        raise SetupError("one model is compared at a time; give --backend-url in place of a file with several")
    await service.models.backends[0].read_list()
    model, *others = service.models.all
    if others:
        raise SetupError(f"the backend lists {len(others) + 1} models; choose one, as in --backend-model {model.name}")
    return model


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Ctrl-C is to stop the whole command at once, and not only the server."""
        return nullcontext()


@asynccontextmanager
async def _listening(app: ASGIApp) -> AsyncIterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = _Server(uvicorn.Config(app, **UVICORN_OPTIONS))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


def _decoded(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
