"""What a dialect is, and the pieces that the dialects share."""

import logging
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Struct

from proxy.core.chat import Chat, InterventionName, Message
from proxy.core.errors import OVERFLOW, RequestError, problem_and_place
from proxy.core.events import Event
from proxy.core.wire import Json
from proxy.settings import ModelSettings

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Struct)

encode = msgspec.json.Encoder().encode
_LASTING = ("backend_unauthorized", "backend_refused")  # only the operator can mend these
_MAX_UNKNOWN_FIELDS = 200
_unknown_fields: set[str] = set()


class Writer(Protocol):
    """One answer on the wire. A stream is `begin`, any number of `write` and `keep_alive`, then `end` or `fail`."""

    def begin(self) -> bytes: ...
    def write(self, choice: int, events: list[Event]) -> bytes: ...
    def keep_alive(self) -> bytes: ...
    def end(self) -> bytes: ...
    def fail(self, error: RequestError) -> bytes: ...
    def whole(self, choices: list[list[Event]]) -> Json: ...


WriterFactory = Callable[[str, ModelSettings], Writer]  # given the served model's name and settings


@dataclass(frozen=True)
class Dialect:
    name: str
    request: type[Struct]
    read: Callable[[Any], tuple[Chat, WriterFactory]]
    error: Callable[[RequestError], Json]


def convert(body: object, kind: type[T], *, refused: Mapping[str, str], ignored: Iterable[str]) -> T:
    """`refused` gives, for each field that would change the answer and is not supported, the reason."""
    try:
        request = msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        problem, place = problem_and_place(error)
        place = place or (problem.split("'")[1] if "missing required field" in problem else "")
        raise RequestError(f"{place or 'body'}: {problem}", param=place or None) from error
    assert isinstance(body, dict)
    for name in body.keys() - kind.__struct_fields__:
        if name in refused and (body[name] or body[name] == {} or type(body[name]) is int):
            raise unsupported(name, refused[name])
        if (
            name not in refused
            and name not in ignored
            and name[:64] not in _unknown_fields
            and len(_unknown_fields) < _MAX_UNKNOWN_FIELDS
        ):
            _unknown_fields.add(name[:64])
            log.warning("ignoring the unknown request field %r", name[:64])
    return request


def unsupported(place: str, reason: str) -> RequestError:
    return RequestError(f"{place}: {reason}", code="unsupported_parameter", param=place)


def forget_reasoning(messages: list[Message], turns_kept: int) -> None:
    """Only turns with reasoning count. A turn is all that the assistant does between two messages of the user's."""
    counted = False
    for message in reversed(messages):
        if message.role == "user":
            counted = False
        elif message.role == "assistant":
            if not counted and turns_kept <= 0:
                message.reasoning, message.forgotten = "", True
            elif not counted and message.reasoning:
                turns_kept, counted = turns_kept - 1, True


def allowed_interventions(
    names: list[InterventionName] | None, thinking_budget: int | None
) -> frozenset[InterventionName] | None:
    """Read the field `interventions`. None leaves the choice to the model's settings."""
    if names is None:
        return None
    if "budget" not in names and thinking_budget not in (None, -1):
        message = "interventions: the request names a thinking budget, which needs 'budget' in this list"
        raise RequestError(message, param="interventions")
    return frozenset(names)


def answer_schema(type: str, schema: Json | None, place: str) -> Json | None:
    """What OpenAI's three kinds of response format demand."""
    if type == "json_schema" and schema is None:
        raise RequestError(f"{place}: json_schema needs a schema", param=place)
    return {"json_object": {"type": "object"}, "json_schema": schema}.get(type)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))


def wording(error: RequestError) -> str:
    """Agents decide by an error's words whether to try again or to shorten their history. A stream has no status."""
    if error.code == OVERFLOW:
        return f"prompt is too long: it exceeds the context window (context_length_exceeded). {error.message}"
    if error.status == 429:
        return f"{error.message} (429 rate limit; try again)"
    if error.status >= 500 and error.code not in _LASTING:
        return f"{error.message} ({error.status} server error; try again)"
    return error.message


def openai_error(error: RequestError) -> Json:
    types = {401: "authentication_error", 429: "rate_limit_error"}
    type = types.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": wording(error), "type": type, "param": error.param, "code": error.code}}
