"""Rejects an option that is spelled as in another of the three APIs.

Unknown fields are ignored. These must not be, because the client would believe that its schema or its limit held.
"""

from typing import Literal, NamedTuple

from msgspec import Struct

from toolcall_proxy.apis.base import unsupported
from toolcall_proxy.core.client_json import Json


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
_NAMES = frozenset(place.partition(".")[0] for place, _ in _SPELLINGS)


def refuse_foreign_fields(body: Json, request: Struct, api: Literal["chat", "responses", "messages"]) -> None:
    """Raise an error that names the API's own field. A client may send both spellings, and the API's own then holds."""
    if not (foreign := (body.keys() & _NAMES).difference(request.__struct_fields__)):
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
