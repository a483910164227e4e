"""Finds the exact place of a fault in a long text, so that the report can cut the text around that place."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from toolcall_proxy.captures.capture_file import Capture
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.events import Repair
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.parsing.emitter import ParsedCall
from toolcall_proxy.schema.validation import find_violations
from toolcall_proxy.schema.violations import Path

Span = tuple[int, int]

_STEP = 8  # The parser is fed this many characters at a time, which is how exact a place is.
_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder(strict=False, parse_int=str)


async def find_place(capture: Capture, format: Format, text: str, cause: str, span: Span) -> Span | None:
    """Return the part of `span` that holds the fault. None means the span as a whole, as for a missing argument."""
    if cause in ("invalid_arguments", "invalid_answer"):
        place = await _violation_place(capture, format, text, cause, span)
    else:
        kinds = (cause, "broken_json") if cause == "malformed_call" else (cause,)
        place = _repair_place(capture, format, text, kinds, span)
    if not place or place[1] < span[0] or place[0] > span[1]:
        return None
    return max(place[0], span[0]), min(place[1], span[1])


def value_span(call: ParsedCall, path: Path) -> Span | None:
    """The position of the top-level argument with which the path begins."""
    values = (argument for argument in reversed(call.arguments) if (argument.key,) == path[:1])
    return next(((value.start, value.end) for value in values if value.end), None)


def _repair_place(capture: Capture, format: Format, text: str, kinds: tuple[str, ...], span: Span) -> Span | None:
    """The fault lies between the last text that the parser passed on, and the place where it reports the fault."""
    parser, (since, end) = capture.parser(format), span
    parser.feed(text[:since])
    for at in range(since, min(end, len(text)), _STEP):
        events = parser.feed(text[at : at + _STEP])
        if any(type(event) is Repair and event.kind in kinds for event in events):
            return since, at + _STEP
        if events:
            since = at
    return None


async def _violation_place(capture: Capture, format: Format, text: str, cause: str, span: Span) -> Span | None:
    parser = capture.parser(format)
    answer = fold(parser.feed(text) + parser.finish("stop"))
    if cause == "invalid_answer":
        schema, start = capture.recording and capture.recording.options.answer_schema, text.rfind(answer.content)
        for violation in await find_violations(answer.content, schema, partial=True) if schema and start >= 0 else ():
            return _descend(text, (start, start + len(answer.content)), violation.path) if violation.path else None
        return None
    complete = (call for call in parser.calls if call.status == "complete")
    for parsed, call in zip(complete, answer.calls, strict=True):
        if (parsed.end or 0) > span[0]:
            for violation in await find_violations(call.arguments, capture.tools.get(call.name, {}), partial=True):
                value = value_span(parsed, violation.path)
                return value and _descend(text, value, violation.path[1:])
    return None


def _descend(text: str, value: Span, path: Path) -> Span:
    """Follow the path into a value, for as long as the value is plain JSON and has that member."""
    with suppress(ValueError, LookupError, RecursionError):
        for step in path:
            value = dict(_members(text, value[0]))[step]
    return value


def _members(text: str, start: int) -> Iterator[tuple[str | int, Span]]:
    """Yield the key or index, and the position, of each member of the JSON object or array that begins here."""

    def skip(at: int) -> int:
        gap = _BETWEEN_VALUES.match(text, at)
        return gap.end() if gap else at

    opener = text[at := skip(start)]
    at, index = skip(at + 1), 0
    while opener in "[{" and text[at] not in "]}":
        key, at = _DECODER.raw_decode(text, at) if opener == "{" else (index, at)
        _, end = _DECODER.raw_decode(text, at := skip(at))
        yield key if opener == "[" else str(key), (at, end)
        at, index = skip(end), index + 1
