"""Puts remembered turns back into a prompt exactly as the model wrote them, so that the prefix cache stays valid.

A turn is replayed only if the client has not edited it. Differences in spelling alone, such as whitespace or the order
of keys, are not edits.

The template renders a placeholder message instead of the turn. The placeholder has unique marks for its reasoning, its
first call's name and its last argument value. A probe shows which text the template writes around those marks. If the
prompt contains exactly that text, the model's raw text replaces the placeholder. Otherwise the turn is rendered from
its fields, like any other message.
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
from toolcall_proxy.prompting.rendering import PROBE_TOOL, cached_probe, internal_chat, render_once
from toolcall_proxy.schema.alternatives import properties_of
from toolcall_proxy.templates import probes
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.control_tokens import marker_tokens
from toolcall_proxy.templates.escaping import JOINER, new_mark

# A mark is this prefix, one digit for its kind, and seven digits for the index of its message.
_MARK_PREFIX = new_mark()
_THOUGHT, _NAME, _VALUE = "123"
_MARKS = re.compile(rf"{_MARK_PREFIX}[1-3][0-9]{{7}}")
_CONTEXT_CHARACTERS = 8  # This many characters before a turn must match the probe too.

_PARSE_CACHE_BYTES = 4 << 20


class _Frame(NamedTuple):
    """The text that a template writes around the marks of a placeholder message."""

    before: str  # The text up to the first mark.
    replaced: int  # The number of characters at the end of `before` that are replaced.
    opening: str  # Their replacement: the end of the prompt from which the model generated this turn.
    start: Start  # The parser's state at the end of that prompt.
    # The text from the calls' opener to the first name. It is empty if the format allows no plain text before the
    # opener.
    before_name: str
    after: str  # The text from the last mark to the end of the turn.


class _Recognised(NamedTuple):
    """The result of comparing a client's message with the remembered turn."""

    message: Message  # Unless the client edited the turn, this has the model's reasoning and its order of calls.
    exact: bool  # The raw text can be rendered in the message's place.


def render_with_replay(capabilities: TemplateCapabilities, chat: Chat) -> str:
    """Render the chat, with the model's raw text for each remembered turn that can be replayed."""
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
    # Each pass drops the placeholders that the template did not render as the probe predicted, and renders again.
    while True:
        with_placeholders = [
            _placeholder(message, at) if at in frames else message for at, message in enumerate(messages)
        ]
        text = render_once(capabilities, replace(chat, messages=with_placeholders))
        mark_offsets = {hit[0]: hit.start() for hit in reversed([*_MARKS.finditer(text)])}
        spans = {
            at: _replacement(text, mark_offsets, at, frame, messages[at], capabilities) for at, frame in frames.items()
        }
        if all(spans.values()):
            break
        frames = {at: frame for at, frame in frames.items() if spans[at]}
    pieces, position = list[str](), 0
    for start, end, raw in sorted(filter(None, spans.values())):
        # Marks can remain outside a turn, because a result's header may repeat its call's name.
        pieces += _MARKS.sub("", text[position:start]), raw
        position = end
    return "".join(pieces) + _MARKS.sub("", text[position:])


@functools.lru_cache(maxsize=64)
def own_markers(format: Format) -> frozenset[str]:
    """Return the control tokens that a model's turn may contain unescaped.

    The turn may start a further message only in the model's own role, so a mere prefix of that marker is excluded.
    """
    start = format.message_start
    return frozenset(filter(None, (start, *(token for token in marker_tokens(format) if not start.startswith(token)))))


def _mark(kind: str, at: int) -> str:
    return f"{_MARK_PREFIX}{kind}{at:07}"


def _placeholder(message: Message, at: int) -> Message:
    """Return the message that the template renders instead of the remembered turn at index `at`."""
    calls = [Call(call.id, call.name, "{}") for call in message.calls]
    calls[0].name = _mark(_NAME, at) + calls[0].name
    calls[-1].arguments = f'{{"value": "{_mark(_VALUE, at)}"}}'
    return Message("assistant", reasoning=message.reasoning and _mark(_THOUGHT, at), calls=calls)


def _replacement(
    text: str,
    mark_offsets: dict[str, int],
    at: int,
    frame: _Frame,
    message: Message,
    capabilities: TemplateCapabilities,
) -> tuple[int, int, str] | None:
    """Return the start and end of a placeholder in the prompt, and the raw text that replaces it.

    Return None if the template did not render the placeholder as `frame` predicts.
    """
    thought, name, value = (mark_offsets.get(_mark(kind, at)) for kind in (_THOUGHT, _NAME, _VALUE))
    if name is None or value is None or not text.startswith(frame.after, value := value + len(_mark(_VALUE, at))):
        return None
    assert message.written
    raw, first = _replayable_text(message.written, capabilities), thought if message.reasoning else name
    if first is not None and frame.start is message.written.start and text.endswith(frame.before, 0, first):
        return first - frame.replaced, value + len(frame.after), frame.opening + raw
    # If the template rendered no reasoning for this turn, only the raw text after the reasoning is replayed.
    if thought is None and frame.before_name and text.endswith(frame.before_name, 0, name):
        return (
            name - len(frame.before_name),
            value + len(frame.after),
            _without_reasoning(raw, message, capabilities.format),
        )
    return None


def _replayable_text(written: RawTurn, capabilities: TemplateCapabilities) -> str:
    """Return the raw text without its end token, which the template adds, and with other control tokens escaped."""
    raw = written.raw
    while end := next((end for end in _end_tokens(capabilities.format) if raw.rstrip().endswith(end)), None):
        raw = raw.rstrip().removesuffix(end)
    return capabilities.escaper.quote(raw, own_markers(capabilities.format))


def _without_reasoning(raw: str, message: Message, format: Format) -> str:
    """Return the raw text after the reasoning, for a turn whose reasoning the template leaves out."""
    closers = (fill(marker).strip() for pair in format.reasoning for marker in pair.close)
    at, closer = min(((raw.find(candidate), candidate) for candidate in closers if candidate in raw), default=(0, ""))
    in_answer = closer and closer in "".join([message.content, *(call.arguments for call in message.calls)])
    return raw if in_answer and not message.reasoning else raw[at + len(closer) :].lstrip("\n")


def _end_tokens(format: Format) -> tuple[str, ...]:
    """Return the tokens that end a turn.

    In a channel format these include a call's closer, unless a wrapper follows.
    """
    closers = format.call[0].close if format.channels and not format.group else ()
    return *format.end, *filter(None, (fill(marker).strip() for marker in closers))


@cached_probe
def _frame(capabilities: TemplateCapabilities, chat: Chat, after_result: bool, thinks: bool) -> _Frame | None:
    """Probe how the template renders a placeholder. Return None if such a turn cannot be replayed.

    `after_result` says that the turn follows a tool result, and `thinks` that it has reasoning.
    """
    format, call = capabilities.format, Call(probes.SHORT_ID, probes.TOOL, "{}")
    turn = [Message("assistant", calls=[call]), Message("tool", probes.RESULT, call_id=call.id)]
    earlier = [Message("user", probes.QUESTION), *(turn if after_result else ())]
    placeholder = _placeholder(Message("assistant", reasoning=probes.THOUGHT * thinks, calls=[call]), 0)
    following = [placeholder, Message("tool", probes.FOLLOW_UP, call_id=call.id)]

    def text_after_earlier(messages: list[Message]) -> str:
        prompt = render_once(capabilities, internal_chat(capabilities, chat, messages, [PROBE_TOOL]))
        return prompt.partition(earlier[-1].content)[2]

    try:
        asked, answered = text_after_earlier(earlier), text_after_earlier(earlier + following)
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
        before[max(0, shared - _CONTEXT_CHARACTERS) :],
        len(before) - shared,
        asked[shared:],
        start_of(format, asked),
        before_name,
        after,
    )


def _to_the_end_of_the_turn(tail: str, format: Format) -> str | None:
    """Cut the text before the first end token, or else after the calls' closer. Return None if it has neither."""
    if ends := [tail.index(end) for end in _end_tokens(format) if end in tail]:
        return tail[: min(ends)]
    closers = (fill(marker).strip() for marker in (format.group or format.call[0]).close)
    return next((tail[: tail.index(closer) + len(closer)] for closer in closers if closer and closer in tail), None)


def _recognise(message: Message, format: Format, tools: Mapping[str, Schema]) -> _Recognised:
    """Decide whether a message is still the turn that the model wrote, however the client has respelled it."""
    written, by_id = message.written, {call.own_id: call for call in message.calls}
    if not written or message.forgotten or len(message.calls) != len(written.ids) or by_id.keys() != {*written.ids}:
        return _Recognised(message, False)
    calls = [by_id[id] for id in written.ids]
    answer = _parse(written, format, {call.name: tools.get(call.name, {}) for call in calls})
    if message.reasoning and _normalised(message.reasoning) != _normalised(answer.reasoning):
        return _Recognised(message, False)
    # If only a part of the turn was delivered, the message must be a subsequence of what the raw text parses to.
    sent_text, parsed_text, parsed_calls = _normalised(message.content), _normalised(answer.content), iter(answer.calls)
    if written.fully_delivered:
        unedited = sent_text == parsed_text and len(calls) == len(answer.calls)
    else:
        parsed_characters = iter(parsed_text)
        unedited = all(character in parsed_characters for character in sent_text)
    if not unedited or not all(any(_is_same_call(call, parsed, tools) for parsed in parsed_calls) for call in calls):
        return _Recognised(message, False)
    restored = replace(message, reasoning=message.reasoning or answer.reasoning, calls=calls)
    return _Recognised(restored, written.fully_delivered and not answer.repairs)


def _size_in_memory(answer: Answer) -> int:
    texts = answer.reasoning, answer.content, *(call.arguments for call in answer.calls)
    return 1000 + sum(map(sys.getsizeof, texts))


def _cache_key(written: RawTurn, format: Format, schemas: dict[str, Schema]) -> Hashable:
    return format, hashlib.blake2b(msgspec.json.encode([written, schemas])).digest()


@cached(caches.text_cache(_PARSE_CACHE_BYTES, _size_in_memory), _cache_key, caches.lock)
def _parse(written: RawTurn, format: Format, schemas: dict[str, Schema]) -> Answer:
    """Parse a remembered turn. The result is cached, because each turn is rendered again in several later prompts."""
    parser = FormatParser(format, schemas, written.start, respell_names=True)
    return fold(parser.feed(written.raw) + parser.finish("stop"))


def _normalised(text: str) -> str:
    """Remove whitespace, which clients trim and add in their own ways, and the joiners that escape control tokens."""
    return "".join(text.replace(JOINER, "").split())


def _is_same_call(sent: Call, written: CompleteCall, tools: Mapping[str, Schema]) -> bool:
    if sent.name != written.name or sent.arguments == written.arguments:
        return sent.name == written.name
    try:
        sent_values, written_values = (
            _comparable(json.loads(call.arguments.strip() or "{}")) for call in (sent, written)
        )
    except (ValueError, RecursionError):
        return False
    return isinstance(sent_values, dict) and _equal_but_for_defaults(sent_values, written_values, tools.get(sent.name))


def _equal_but_for_defaults(sent: Any, parsed: Any, schema: object) -> bool:
    """Whether the values are equal, apart from keys that the client added with their default from the schema."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(sent, list) and isinstance(parsed, list) and len(sent) == len(parsed):
        return all(_equal_but_for_defaults(*pair, schema.get("items")) for pair in zip(sent, parsed, strict=True))
    if not (isinstance(sent, dict) and isinstance(parsed, dict)):
        return bool(sent == parsed)
    declared = properties_of(schema)
    return parsed.keys() <= sent.keys() and all(
        _equal_but_for_defaults(value, parsed[key], declared.get(key))
        if key in parsed
        else _is_default(value, declared.get(key))
        for key, value in sent.items()
    )


def _is_default(value: object, schema: object) -> bool:
    return isinstance(schema, dict) and "default" in schema and value == _comparable(schema["default"])


def _comparable(value: Any) -> Any:
    """Prepare a JSON value for comparing: wrap booleans, since True == 1 in Python, and remove escaping joiners."""
    if isinstance(value, dict):
        return {_comparable(key): _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_comparable, value)]
    return value.replace(JOINER, "") if isinstance(value, str) else (value,) if isinstance(value, bool) else value
