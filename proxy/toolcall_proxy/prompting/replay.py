"""Puts remembered turns back into a prompt as the model wrote them, so that the engine's prefix cache still holds.

Such a turn goes through the template as a stand-in: a message with marks for its reasoning, its first call's name and
its last value. A probe shows what the template writes around those marks. Where the prompt has exactly that text, the
raw turn replaces it. Anywhere else the turn is rendered from its values.
"""

import functools
import hashlib
import json
import os
import re
import sys
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import msgspec
from cachetools import cached
from msgspec.structs import replace

from toolcall_proxy.core import caches
from toolcall_proxy.core.answers import Answer, CompleteCall, fold
from toolcall_proxy.core.chat import Call, Chat, Message, RawTurn
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.cpu_budget import checkpoint
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.formats.definition import Format, fill, lead
from toolcall_proxy.formats.writing import call_frame, turn_frame
from toolcall_proxy.parsing.parser import FormatParser, start_of
from toolcall_proxy.prompting.rendering import PROBE_TOOL, cached_probe, render_once, sample
from toolcall_proxy.schema.alternatives import properties_of
from toolcall_proxy.templates import probes
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.control_tokens import marker_tokens
from toolcall_proxy.templates.escaping import JOINER, new_mark

_MARK_PREFIX = new_mark()
_THOUGHT, _NAME, _VALUE = "123"
_MARKS = re.compile(rf"{_MARK_PREFIX}[1-3][0-9]{{7}}")
_CONTEXT = 8  # characters before a turn that are compared too

_CACHE_BYTES = 4 << 20


class _Frame(NamedTuple):
    """What a template writes around a stand-in."""

    before: str  # the text up to the first mark
    replaced: int  # how many characters at the end of `before` are replaced
    opening: str  # what replaces them: the end of the prompt from which the model wrote this turn
    start: Start
    before_name: str  # from the calls' opener to the first name; empty if no text may stand before that opener
    after: str  # from the last mark to the end of the turn


class _Recognised(NamedTuple):
    message: Message  # with the model's reasoning and its order of calls, unless the client edited the turn
    exact: bool  # the raw text can be rendered in the message's place


def render_with_replay(capabilities: TemplateCapabilities, chat: Chat) -> str:
    if not any(message.written for message in chat.messages):
        return render_once(capabilities, chat)
    loaded = [tool for message in chat.messages for tool in message.loads]
    tools = {tool.name: tool.parameters for tool in chat.tools + loaded}
    messages, frames = [*chat.messages], dict[int, _Frame]()
    for at, message in enumerate(chat.messages):
        if message.written:
            checkpoint()
            messages[at], exact = _recognise(message, capabilities.format, tools)
            if exact and at and (len(message.calls) == 1 or capabilities.traits.parallel_calls):
                after_result, thinks = messages[at - 1].role == "tool", bool(messages[at].reasoning)
                if frame := _frame(capabilities, chat, after_result, thinks):
                    frames[at] = frame
    while True:  # each pass gives up the stand-ins that the template did not write as the probe showed
        standing = [_stand_in(one, at) if at in frames else one for at, one in enumerate(messages)]
        text = render_once(capabilities, replace(chat, messages=standing))
        places = {hit[0]: hit.start() for hit in reversed([*_MARKS.finditer(text)])}
        spans = {at: _span(text, places, at, frame, messages[at], capabilities) for at, frame in frames.items()}
        if all(spans.values()):
            break
        frames = {at: frame for at, frame in frames.items() if spans[at]}
    pieces, position = list[str](), 0
    for start, end, raw in sorted(filter(None, spans.values())):
        pieces += _MARKS.sub("", text[position:start]), raw  # a result's header may repeat its call's name
        position = end
    return "".join(pieces) + _MARKS.sub("", text[position:])


@functools.lru_cache(maxsize=64)
def own_markers(format: Format) -> frozenset[str]:
    """The control tokens that may stand in a model's turn. It may begin a further message only in its own role."""
    start = format.message_start
    return frozenset(filter(None, (start, *(token for token in marker_tokens(format) if not start.startswith(token)))))


def _mark(kind: str, at: int) -> str:
    return f"{_MARK_PREFIX}{kind}{at:07}"


def _stand_in(message: Message, at: int) -> Message:
    calls = [Call(call.id, call.name, "{}") for call in message.calls]
    calls[0].name = _mark(_NAME, at) + calls[0].name
    calls[-1].arguments = f'{{"value": "{_mark(_VALUE, at)}"}}'
    return Message("assistant", reasoning=message.reasoning and _mark(_THOUGHT, at), calls=calls)


def _span(
    text: str, places: dict[str, int], at: int, frame: _Frame, message: Message, capabilities: TemplateCapabilities
) -> tuple[int, int, str] | None:
    """The start and end of a stand-in, and the text that replaces it. None if the template wrote it unexpectedly."""
    thought, name, value = (places.get(_mark(kind, at)) for kind in (_THOUGHT, _NAME, _VALUE))
    if name is None or value is None or not text.startswith(frame.after, value := value + len(_mark(_VALUE, at))):
        return None
    assert message.written
    raw, first = _cleaned(message.written, capabilities), thought if message.reasoning else name
    if first is not None and frame.start is message.written.start and text.endswith(frame.before, 0, first):
        return first - frame.replaced, value + len(frame.after), frame.opening + raw
    if thought is None and frame.before_name and text.endswith(frame.before_name, 0, name):
        return (
            name - len(frame.before_name),
            value + len(frame.after),
            _without_reasoning(raw, message, capabilities.format),
        )
    return None


def _cleaned(written: RawTurn, capabilities: TemplateCapabilities) -> str:
    """The raw text without its end token, which the template writes, and with other control tokens escaped."""
    raw = written.raw
    while end := next((end for end in _end_tokens(capabilities.format) if raw.rstrip().endswith(end)), None):
        raw = raw.rstrip().removesuffix(end)
    return capabilities.escaper.quote(raw, own_markers(capabilities.format))


def _without_reasoning(raw: str, message: Message, format: Format) -> str:
    """The raw text after the reasoning, for a turn whose reasoning the template leaves out."""
    closers = (fill(marker).strip() for pair in format.reasoning for marker in pair.close)
    at, closer = min(((raw.find(one), one) for one in closers if one in raw), default=(0, ""))
    in_answer = closer and closer in "".join([message.content, *(call.arguments for call in message.calls)])
    return raw if in_answer and not message.reasoning else raw[at + len(closer) :].lstrip("\n")


def _end_tokens(format: Format) -> tuple[str, ...]:
    """The tokens that end a turn. In a channel format a call's closer is one, unless a wrapper follows it."""
    closers = format.call[0].close if format.channels and not format.group else ()
    return *format.end, *filter(None, (fill(marker).strip() for marker in closers))


@cached_probe
def _frame(capabilities: TemplateCapabilities, chat: Chat, after_result: bool, thinks: bool) -> _Frame | None:
    format, call = capabilities.format, Call(probes.SHORT_ID, probes.TOOL, "{}")
    turn = [Message("assistant", calls=[call]), Message("tool", probes.RESULT, call_id=call.id)]
    earlier = [Message("user", probes.QUESTION), *(turn if after_result else ())]
    stand_in = _stand_in(Message("assistant", reasoning=probes.THOUGHT * thinks, calls=[call]), 0)
    following = [stand_in, Message("tool", probes.FOLLOW_UP, call_id=call.id)]
    try:
        asked, answered = (
            render_once(capabilities, sample(capabilities, chat, messages, [PROBE_TOOL])).partition(
                earlier[-1].content
            )[2]
            for messages in (earlier, earlier + following)
        )
    except RequestError:
        return None
    head, found, _ = answered.partition(_mark(_NAME, 0))
    tail = answered.partition(_mark(_VALUE, 0))[2].partition(probes.FOLLOW_UP)[0]
    after = _to_the_end_of_the_turn(tail, format)
    if not found or after is None or (thinks and _mark(_THOUGHT, 0) in tail):
        return None
    before = head.partition(_mark(_THOUGHT, 0))[0]
    shared = len(os.path.commonprefix([asked, before]))  # noqa: RUF071
    opener = lead(turn_frame(format).around(call_frame(format, probes.TOOL)).before.partition(probes.TOOL)[0])
    plain = opener and opener in head and not format.content and not format.channels
    before_name = head[head.rindex(opener) :] if plain else ""
    return _Frame(
        before[max(0, shared - _CONTEXT) :],
        len(before) - shared,
        asked[shared:],
        start_of(format, asked),
        before_name,
        after,
    )


def _to_the_end_of_the_turn(tail: str, format: Format) -> str | None:
    if ends := [tail.index(end) for end in _end_tokens(format) if end in tail]:
        return tail[: min(ends)]
    closers = (fill(marker).strip() for marker in (format.group or format.call[0]).close)
    return next((tail[: tail.index(closer) + len(closer)] for closer in closers if closer and closer in tail), None)


def _recognise(message: Message, format: Format, tools: Mapping[str, Schema]) -> _Recognised:
    written, by_id = message.written, {call.own_id: call for call in message.calls}
    if not written or message.forgotten or len(message.calls) != len(written.ids) or by_id.keys() != {*written.ids}:
        return _Recognised(message, False)
    calls = [by_id[id] for id in written.ids]
    answer = _read(written, format, {call.name: tools.get(call.name, {}) for call in calls})
    if message.reasoning and _words(message.reasoning) != _words(answer.reasoning):
        return _Recognised(message, False)
    # What was delivered of a turn that is not whole is a part of what its text parses to, in the same order.
    their_text, our_text, our_calls = _words(message.content), _words(answer.content), iter(answer.calls)
    if written.whole:
        unedited = their_text == our_text and len(calls) == len(answer.calls)
    else:
        our_characters = iter(our_text)
        unedited = all(character in our_characters for character in their_text)
    if not unedited or not all(any(_is_same(call, ours, tools) for ours in our_calls) for call in calls):
        return _Recognised(message, False)
    restored = replace(message, reasoning=message.reasoning or answer.reasoning, calls=calls)
    return _Recognised(restored, written.whole and not answer.repairs)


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
