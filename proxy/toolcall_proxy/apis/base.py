"""The interface that each client API implements, and the helpers that the APIs' readers and writers share."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.core.chat import Chat, InterventionName, Message, Tool, ToolChoice
from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.core.errors import OVERFLOW, WITHHELD, RequestError, problem_and_place
from toolcall_proxy.core.events import Event, Finish
from toolcall_proxy.settings import ModelSettings

T = TypeVar("T", bound=Struct)

encode = msgspec.json.Encoder().encode
# Errors with these codes persist until an operator acts, so retrying the request cannot help.
_NEEDS_OPERATOR = ("backend_unauthorized", "backend_refused", WITHHELD)
_CUSTOM_INPUT = "input"  # The model is shown a custom tool as a function with this single parameter.


class Writer(ABC):
    """Writes one answer in an API's wire format.

    A stream is `begin`, any number of `write` and `keep_alive`, and then `end` or `fail`. Each returns the bytes to
    send.
    """

    id: str  # The id of the answer.

    @property
    def streams_overflow(self) -> bool:
        """Whether the client needs a context overflow as an event in the stream, and not as a 400."""
        return False

    @abstractmethod
    def begin(self, prompt_tokens: int) -> bytes:
        """Open the stream. `prompt_tokens` is an estimate, since backends report usage only at the end."""

    @abstractmethod
    def write(self, choice: int, events: list[Event]) -> bytes: ...
    @abstractmethod
    def keep_alive(self) -> bytes: ...
    @abstractmethod
    def end(self) -> bytes: ...
    @abstractmethod
    def fail(self, error: RequestError) -> bytes: ...
    @abstractmethod
    def response_body(self, choices: list[list[Event]]) -> Json:
        """Return the non-streaming response, given all events of each choice."""


# A factory is called with the resolved request, the name of the model or adapter that answers, and the model's
# settings.
WriterFactory = Callable[[Chat, str, ModelSettings], Writer]


@dataclass(frozen=True)
class Api:
    """A client API: the type of its request body, its reader, and the function that builds its error body."""

    name: str
    request: type[Struct]
    read: Callable[[Any], tuple[Chat, WriterFactory]]
    error: Callable[[RequestError], Json]
    call_prefix: str = "call_"  # What its writer puts before a call's id.


class Toolbox:
    """Tracks which tools are available while a request's history loads, adds and removes them."""

    def __init__(self) -> None:
        # These are the types of the offered tools that only their vendor's servers can run.
        self.hosted: list[str] = []
        self._known: dict[str, Tool] = {}
        self._available: dict[str, Tool] = {}

    def offer(self, tools: Iterable[Tool]) -> None:
        """Set the request's own tools.

        If the request relies on a hosted tool search, no tool is deferred, because the proxy never runs that search.
        """
        self._known = {tool.name: tool for tool in tools}
        if any(name.startswith("tool_search") for name in self.hosted):
            self._known = {name: replace(tool, deferred=False) for name, tool in self._known.items()}
        self._available = {name: tool for name, tool in self._known.items() if not tool.deferred}

    def add(self, tool: Tool) -> Tool:
        """Add a tool that is defined in the history."""
        known = self._known.get(tool.name)
        tool = replace(tool, deferred=known.deferred if known else True)
        self._known[tool.name] = self._available[tool.name] = tool
        return tool

    def load(self, name: str) -> Tool | None:
        """Make a deferred tool available. An unknown name returns None and is no error: its MCP server may be gone."""
        if tool := self._known.get(name):
            self._available[name] = tool
        return tool

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._available.pop(name, None)

    def available(self, choice: ToolChoice) -> list[Tool]:
        """Return the tools that are available at the end of the history, plus any deferred tool that `choice` names."""
        named = (self._known.get(name) for name in choice.names or () if name not in self._available)
        late = {tool.name: replace(tool, deferred=False) for tool in named if tool and tool.deferred}
        return [*self._available.values(), *late.values()]


def convert(body: object, kind: type[T], *, refused: Mapping[str, str]) -> T:
    """Validate a request body.

    `refused` lists the unsupported fields that would change the answer, each with the reason for rejecting it.
    """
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
    return request


def other_fields(body: Json, request: Struct, ignored: Collection[str]) -> Json:
    """Return the fields that the API does not define, but that an engine may understand."""
    names = body.keys() - request.__struct_fields__
    return {name: body[name] for name in names if name not in ignored and body[name] is not None}


def unsupported(place: str, reason: str) -> RequestError:
    return RequestError(f"{place}: {reason}", code="unsupported_parameter", param=place)


def forget_reasoning(messages: list[Message], turns_kept: int) -> None:
    """Drop past reasoning, except in the last `turns_kept` turns that have any. Only a user message ends a turn."""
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
    """Return the schema that an OpenAI response format asks for, or None for plain text."""
    if type == "json_schema" and schema is None:
        raise RequestError(f"{place}: json_schema needs a schema", param=place)
    return {"json_object": {"type": "object"}, "json_schema": schema}.get(type)


def interventions_field(*finishes: Finish) -> Json:
    """Return the response field that lists the answer's interventions, or an empty dict if there were none."""
    records = [record for finish in finishes for record in finish.interventions]
    return {"toolcall_proxy": {"interventions": msgspec.to_builtins(records)}} if records else {}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_event(data: Json) -> bytes:
    """Encode a server-sent event whose name is the `type` of its data."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))


def is_transient(error: RequestError) -> bool:
    """Whether sending the same request again may succeed."""
    return error.status == 429 or (error.status >= 500 and error.code not in _NEEDS_OPERATOR)


def error_message(error: RequestError) -> str:
    """Return the error's message, with the phrases that agents search for.

    An error in a stream has no HTTP status, so agents decide from its text whether to retry or to compact.
    """
    if error.code == OVERFLOW:
        return f"prompt is too long: it exceeds the context window (context_length_exceeded). {error.message}"
    if is_transient(error):
        return f"{error.message} ({error.status} {'rate limit' if error.status == 429 else 'server error'}; try again)"
    return error.message


def openai_error(error: RequestError) -> Json:
    types = {401: "authentication_error", 429: "rate_limit_error"}
    type = types.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error_message(error), "type": type, "param": error.param, "code": error.code}}


def computer_use_error(type: str, place: str) -> RequestError:
    return unsupported(place, f"a tool of type {type!r} needs a model that its vendor trained for it; offer a function")


class InputFormat(Struct):
    """The `format` of a custom tool. Chat completions nest its fields in `grammar`, and Responses do not."""

    syntax: str | None = None
    definition: str | None = None
    grammar: "InputFormat | None" = None


def custom_function(description: str | None, format: InputFormat | None) -> tuple[str, Schema]:
    """Return the description and parameters of the function that stands for a custom tool, whose input is free text."""
    texts, grammar = [description], format and (format.grammar or format)
    if grammar and grammar.definition:
        texts.append(f"The input follows this {grammar.syntax} grammar:\n{grammar.definition}")
    return "\n\n".join(filter(None, texts)), object_of([_CUSTOM_INPUT], **{_CUSTOM_INPUT: {"type": "string"}})


def custom_arguments(input: object) -> str:
    """Return the arguments of the function call that stands for a past call of a custom tool."""
    return encode({_CUSTOM_INPUT: input}).decode()


def custom_input(arguments: str) -> str:
    """Return a custom tool's input, which is the call's single string argument.

    Arguments of any other shape are returned unchanged, so that the tool can tell the model what is wrong.
    """
    try:
        (text,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except ValueError:
        return arguments
    return text


def object_of(required: Iterable[str], **properties: Schema) -> Schema:
    """Return the JSON Schema of an object with these properties."""
    return {"type": "object", "properties": properties, "required": [*required]}


def string(description: str) -> Schema:
    """Return the JSON Schema of a string with this description."""
    return {"type": "string", "description": description}


class _Option(NamedTuple):
    """An option's place in each API, which is empty if the API lacks the option."""

    chat: str
    responses: str
    messages: str
    aliases: tuple[str, ...] = ()  # Further spellings, which only one API accepts.
    default: object = None  # A value that asks for nothing.


_OPTIONS = (
    _Option(
        "response_format",
        "text.format",
        "output_config.format",
        ("structured_outputs", "guided_json", "json_schema", "output_format"),
        default={"type": "text"},
    ),
    _Option("reasoning_effort", "reasoning.effort", "output_config.effort"),
    _Option("thinking", "reasoning.effort", "thinking", ("enable_thinking", "think")),
    _Option("max_completion_tokens", "max_output_tokens", "max_tokens"),
    _Option("stop", "", "stop_sequences"),
    _Option("a system message", "instructions", "system"),
    _Option("tools", "tools", "tools", ("functions",)),
    _Option("parallel_tool_calls", "parallel_tool_calls", "tool_choice.disable_parallel_tool_use", default=True),
    _Option("n", "", "", default=1),
    _Option("logprobs", "", "", default=False),
    _Option("", "previous_response_id", ""),
)
_SPELLINGS = [(place, option) for option in _OPTIONS for place in (*option[:3], *option.aliases) if place]
_OPTION_NAMES = frozenset(place.partition(".")[0] for place, _ in _SPELLINGS)


def refuse_foreign_fields(body: Json, request: Struct, api: Literal["chat", "responses", "messages"]) -> None:
    """Raise an error that names the API's own field, if an option is spelled as in another of the three APIs.

    Unknown fields are ignored. These must not be, because the client would believe that its schema or its limit held.
    A client may send both spellings, and the API's own then holds.
    """
    if not (foreign := (body.keys() & _OPTION_NAMES).difference(request.__struct_fields__)):
        return
    for place, option in _SPELLINGS:
        own = getattr(option, api)
        is_set = place.partition(".")[0] in foreign and _value(body, place) not in (None, "", [], option.default)
        if is_set and _value(body, own) is None:
            raise unsupported(place, "this field belongs to another API" + (f"; use {own}" if own else ""))


def _value(body: Json, place: str) -> object:
    name, _, inner = place.partition(".")
    value = body.get(name)
    if not inner:
        return value
    return value.get(inner) if isinstance(value, dict) else None
