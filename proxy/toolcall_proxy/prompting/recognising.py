"""Decides whether a turn in a history is still the one that the model wrote, however a client has respelled it."""

import hashlib
import json
import sys
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import msgspec
from cachetools import cached
from msgspec.structs import replace

from toolcall_proxy.core import caches
from toolcall_proxy.core.answers import Answer, CompleteCall, fold
from toolcall_proxy.core.chat import Call, Message, RawTurn
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.parsing.parser import FormatParser
from toolcall_proxy.schema.alternatives import properties_of
from toolcall_proxy.templates.escaping import JOINER

_CACHE_BYTES = 4 << 20


class Recognised(NamedTuple):
    message: Message  # with the model's reasoning and its order of calls, unless the client edited the turn
    exact: bool  # the raw text can be rendered in the message's place


def recognise(message: Message, format: Format, tools: Mapping[str, Schema]) -> Recognised:
    written, by_id = message.written, {call.own_id: call for call in message.calls}
    if not written or message.forgotten or len(message.calls) != len(written.ids) or by_id.keys() != {*written.ids}:
        return Recognised(message, False)
    calls = [by_id[id] for id in written.ids]
    answer = _read(written, format, {call.name: tools.get(call.name, {}) for call in calls})
    if message.reasoning and _words(message.reasoning) != _words(answer.reasoning):
        return Recognised(message, False)
    # What was delivered of a turn that is not whole is a part of what its text parses to, in the same order.
    their_text, our_text, our_calls = _words(message.content), _words(answer.content), iter(answer.calls)
    if written.whole:
        unedited = their_text == our_text and len(calls) == len(answer.calls)
    else:
        our_characters = iter(our_text)
        unedited = all(character in our_characters for character in their_text)
    if not unedited or not all(any(_is_same(call, ours, tools) for ours in our_calls) for call in calls):
        return Recognised(message, False)
    restored = replace(message, reasoning=message.reasoning or answer.reasoning, calls=calls)
    return Recognised(restored, written.whole and not answer.repairs)


def _size(answer: Answer) -> int:
    texts = answer.reasoning, answer.content, *(call.arguments for call in answer.calls)
    return 1000 + sum(map(sys.getsizeof, texts))


def _key(written: RawTurn, format: Format, schemas: dict[str, Schema]) -> Hashable:
    return format, hashlib.blake2b(msgspec.json.encode([written, schemas])).digest()


@cached(caches.text_cache(_CACHE_BYTES, _size), _key, caches.lock)
def _read(written: RawTurn, format: Format, schemas: dict[str, Schema]) -> Answer:
    """Cached, since each turn is rendered again in several later prompts."""
    parser = FormatParser(format, schemas, written.start, respell_names=True)
    return fold(parser.feed(written.raw) + parser.finish("stop"))


def _words(text: str) -> str:
    """Without whitespace, which clients trim and add in their own ways, and without the guard's joiners."""
    return "".join(text.replace(JOINER, "").split())


def _is_same(sent: Call, written: CompleteCall, tools: Mapping[str, Schema]) -> bool:
    if sent.name != written.name or sent.arguments == written.arguments:
        return sent.name == written.name
    try:
        theirs, ours = (_comparable(json.loads(one.arguments.strip() or "{}")) for one in (sent, written))
    except (ValueError, RecursionError):
        return False
    return isinstance(theirs, dict) and _equal_but_for_defaults(theirs, ours, tools.get(sent.name))


def _equal_but_for_defaults(theirs: Any, ours: Any, schema: object) -> bool:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        return all(_equal_but_for_defaults(*pair, schema.get("items")) for pair in zip(theirs, ours, strict=True))
    if not (isinstance(theirs, dict) and isinstance(ours, dict)):
        return bool(theirs == ours)
    declared = properties_of(schema)
    return ours.keys() <= theirs.keys() and all(
        _equal_but_for_defaults(value, ours[key], declared.get(key))
        if key in ours
        else _is_default(value, declared.get(key))
        for key, value in theirs.items()
    )


def _is_default(value: object, schema: object) -> bool:
    return isinstance(schema, dict) and "default" in schema and value == _comparable(schema["default"])


def _comparable(value: Any) -> Any:
    """Wraps booleans, since Python takes True for 1, and removes the guard's joiners."""
    if isinstance(value, dict):
        return {_comparable(key): _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_comparable, value)]
    return value.replace(JOINER, "") if isinstance(value, str) else (value,) if isinstance(value, bool) else value
