"""Whether a turn in a history is still the one that the model wrote, whatever a client did to its spelling."""

import hashlib
import json
import threading
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache, cached
from msgspec.structs import replace

from proxy.core.answers import Answer, CompleteCall, fold
from proxy.core.chat import Call, Message, RawTurn
from proxy.core.schemas import Schema, properties_of
from proxy.formats.schema import Format
from proxy.parsing.parser import Parser
from proxy.templates.guard import JOINER

_KEPT_CHARACTERS = 2_000_000


def _size(answer: Answer) -> int:
    texts = answer.reasoning, answer.content, *(call.arguments for call in answer.calls)
    return 1000 + sum(map(len, texts))


class Recognised(NamedTuple):
    message: Message  # with the model's reasoning, and its order of calls
    exact: bool  # its raw text may stand for it


def recognise(message: Message, format: Format, tools: Mapping[str, Schema]) -> Recognised:
    written, by_id = message.written, {call.own_id: call for call in message.calls}
    if not written or message.forgotten or len(message.calls) != len(written.ids) or by_id.keys() != {*written.ids}:
        return Recognised(message, False)
    calls = [by_id[id] for id in written.ids]
    answer = _read(written, format, {call.name: tools.get(call.name, {}) for call in calls})
    if message.reasoning and _words(message.reasoning) != _words(answer.reasoning):
        return Recognised(message, False)
    kept = (
        len(calls) == len(answer.calls)
        and _words(message.content) == _words(answer.content)
        and all(_is_same(*pair, tools.get(pair[0].name, {})) for pair in zip(calls, answer.calls, strict=True))
    )
    if written.whole and not kept:
        return Recognised(message, False)
    restored = replace(message, reasoning=message.reasoning or answer.reasoning, calls=calls)
    return Recognised(restored, written.whole and not answer.repairs)


def _key(written: RawTurn, format: Format, schemas: dict[str, Schema]) -> Hashable:
    return format, hashlib.blake2b(msgspec.json.encode([written, schemas])).digest()


@cached(LRUCache(_KEPT_CHARACTERS, getsizeof=_size), _key, threading.Lock())
def _read(written: RawTurn, format: Format, schemas: dict[str, Schema]) -> Answer:
    """Kept, since each turn stands in the windows of several prompts."""
    parser = Parser(format, schemas, written.start)
    return fold(parser.feed(written.raw) + parser.finish("stop"))


def _words(text: str) -> str:
    """Clients trim and join a turn's texts in their own ways. The raw text has the guard's joiners."""
    return "".join(text.replace(JOINER, "").split())


def _is_same(sent: Call, written: CompleteCall, schema: Schema) -> bool:
    try:
        theirs, ours = (_comparable(json.loads(one.arguments.strip() or "{}")) for one in (sent, written))
    except (ValueError, RecursionError):
        return False
    return sent.name == written.name and isinstance(theirs, dict) and _but_for_defaults(theirs, ours, schema)


def _but_for_defaults(theirs: Any, ours: Any, schema: object) -> bool:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        return all(_but_for_defaults(*pair, schema.get("items")) for pair in zip(theirs, ours, strict=True))
    if not (isinstance(theirs, dict) and isinstance(ours, dict)):
        return bool(theirs == ours)
    declared = properties_of(schema)
    return ours.keys() <= theirs.keys() and all(
        _but_for_defaults(value, ours[key], declared.get(key)) if key in ours else _is_default(value, declared.get(key))
        for key, value in theirs.items()
    )


def _is_default(value: object, schema: object) -> bool:
    return isinstance(schema, dict) and "default" in schema and value == _comparable(schema["default"])


def _comparable(value: Any) -> Any:
    """Python takes true for 1."""
    if isinstance(value, dict):
        return {_comparable(key): _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_comparable, value)]
    return value.replace(JOINER, "") if isinstance(value, str) else (value,) if isinstance(value, bool) else value
