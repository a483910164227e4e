"""Reads a request's decoded body into a Chat, together with the stored responses that it refers to."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.datastructures import Headers

from toolcall_proxy.agents.interruptions import read_request
from toolcall_proxy.apis.base import Api, Writer
from toolcall_proxy.apis.responses.reader import RESPONSES
from toolcall_proxy.apis.responses.writer import ResponsesWriter
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import Json, read_body
from toolcall_proxy.core.errors import OVERFLOW, RequestError
from toolcall_proxy.memory.responses import Responses
from toolcall_proxy.memory.turns import session_id
from toolcall_proxy.models.served import ServedModel
from toolcall_proxy.server.body import RequestBody, is_large
from toolcall_proxy.server.service import Service


class RequestReader:
    """`read` sets `chat` and `session`."""

    chat: Chat
    session: str

    def __init__(self, service: Service, api: Api, headers: Headers, body: RequestBody) -> None:
        self._service, self._api, self._headers, self._body = service, api, headers, body
        self._save: Callable[[Json], Awaitable[bool]] | None = None  # set if the response is to be stored

    async def read(self, body: Any, owner: str) -> None:
        history = list[Json]()
        if self._api is RESPONSES and isinstance(body, dict):
            body, history = await self._load_stored(body, self._service.responses(owner))

        def read() -> None:
            self.chat, self._make_writer = read_request(self._api, body, history)
            self.session = session_id(owner, self._headers, body.get("prompt_cache_key"), self.chat)

        await self._body.compute(read)

    def writer(self, chat: Chat, model: ServedModel) -> Writer:
        writer = self._make_writer(chat, chat.adapter or model.name, model.settings)
        if isinstance(writer, ResponsesWriter):
            writer.response["store"] = self._save is not None
        return writer

    async def store(self, writer: Writer) -> None:
        """Store a finished response. If that fails, the response says that it is not stored."""
        if self._save and isinstance(writer, ResponsesWriter):
            writer.response["store"] = await self._save(writer.response)

    def _decode_history(self, data: bytes) -> Any:
        try:
            return read_body(data, self._service.settings.max_nesting)
        except RequestError as error:
            message = f"The stored history is past a limit: {error.message.removeprefix('body: ')}"
            raise RequestError(message, code=OVERFLOW, param="previous_response_id") from error

    async def _load_stored(self, body: Json, responses: Responses) -> tuple[Json, list[Json]]:
        """Return the body with its item references resolved, and the items of `previous_response_id`."""
        previous = body.get("previous_response_id")
        given = body.get("input", [] if previous else None)
        if not isinstance(given, str | list):  # the dialect refuses this, and names the field
            return body, []
        own = [{"role": "user", "content": given}] if isinstance(given, str) else await responses.resolved(given)
        history, ancestors = [], list[str]()
        if previous and isinstance(previous, str):
            data, ancestors = await responses.history(previous)
            self._body.large |= is_large(data)
            history = await self._body.compute(partial(self._decode_history, data))
        if body.get("store") is not False and self._service.memory.on:
            self._save = lambda response: responses.save(response, own, ancestors)
        return body | {"input": own}, history
