"""The parser's entry point, and the top-level structure of a turn.

The parser takes text in pieces and returns events, in one pass. A non-streaming answer is parsed as a single piece.
"""

import functools
import re
from collections.abc import Mapping
from enum import Enum

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.events import Event, Finish, FinishReason, Text
from toolcall_proxy.formats.definition import ABSENT, Format, fill
from toolcall_proxy.parsing.arguments.coercion import Shapes
from toolcall_proxy.parsing.arguments.literals import AT_END
from toolcall_proxy.parsing.content import AnswerReader
from toolcall_proxy.parsing.context import ParseState
from toolcall_proxy.parsing.emitter import Emitter
from toolcall_proxy.parsing.lexer.compiled_format import CallLead, compile_format
from toolcall_proxy.parsing.lexer.patterns import NAME, Markers, Next
from toolcall_proxy.parsing.lexer.scanner import Reader, Scanner, Sink, discard
from toolcall_proxy.parsing.reasoning import read_reasoning, read_reasoning_opener
from toolcall_proxy.parsing.recovery.openers import read_irregular_message_header
from toolcall_proxy.parsing.tool_calls import read_calls

# Most tokens leave a little whitespace held. Up to this much is not reported in `FormatParser.held`.
_USUAL_SPACE = 1000


class _Message(Enum):
    """The kinds of message in a channel format."""

    REASONING = "reasoning"
    CONTENT = "content"
    CALLS = "calls"  # The calls are read together with their header, so nothing of the message is left to read.
    HIDDEN = "hidden"  # A message to a built-in tool, which is dropped.
    UNREADABLE = "unreadable"  # A message whose header cannot be read. All of it is content, including the header.


_OPENED_BY_PROMPT = {
    Start.REASONING: _Message.REASONING,
    Start.WRAPPED: _Message.CONTENT,
    Start.MIDWAY: _Message.CONTENT,
}


class FormatParser:
    """Parses one turn of raw model text in one format.

    `tools` maps each offered tool's name to the schema of its parameters. If it is empty, nothing is a call. With
    `respell_names`, a name that differs from exactly one offered name only in its spelling becomes that name. With
    `stop_at_malformed`, everything after a malformed call is text, since a later call may depend on the lost call.
    """

    def __init__(
        self,
        format: Format,
        tools: Mapping[str, Schema],
        start: Start = Start.TURN,
        *,
        respell_names: bool = False,
        stop_at_malformed: bool = True,
    ) -> None:
        self._end_filter = self._scan = Scanner()
        self._emitter = Emitter(trim_spaces=format.trim_spaces)
        self.calls = self._emitter.calls  # There is one record for each call that has ended.
        self.reasoning_spans = self._emitter.reasoning_spans
        compiled = compile_format(format, calls=bool(tools))
        turn = ParseState(self._scan, compiled, tools, Shapes(tools), self._emitter, respell_names, stop_at_malformed)
        self._scan.start(_read_turn(turn, start))
        # A second scanner in front of the first removes end-of-turn tokens, if the format has any.
        initials = {token.strip()[:1] for token in format.end}
        self._end_initial = initials.pop() if len(initials) == 1 else ""
        if format.end:
            self._end_filter = Scanner()
            self._end_filter.start(_without_end_tokens(self._end_filter, format.end, self._scan.feed))

    def feed(self, text: str) -> list[Event]:
        """Takes the next piece of text, and returns the events that have become certain."""
        # Most deltas cannot begin an end token, and so bypass the filter.
        if self._end_initial not in text and self._end_filter.idle and text:
            self._scan.feed(text)
        elif text:
            self._end_filter.feed(text)
        emitter = self._emitter
        events, emitter.events = emitter.events, []
        return events

    def finish(self, reason: FinishReason) -> list[Event]:
        """Ends the text, and returns the remaining events, of which the last is a Finish."""
        if self._end_filter is not self._scan:
            self._end_filter.finish()
        self._scan.finish(truncated=reason == "length")
        self._emitter.finish()
        return [
            *self._emitter.events,
            Finish("tool_calls" if self._emitter.complete_calls and reason == "stop" else reason),
        ]

    @property
    def reasoning(self) -> bool:
        """Whether the text so far ends in open reasoning."""
        return self._emitter.reasoning

    @property
    def calls_start(self) -> int:
        """Where the markup of the first call begins. It has a meaning only once a call has begun."""
        return self._emitter.calls_start

    @property
    def remains_start(self) -> int | None:
        """Where the remains of a call begin, such as closers that close nothing, if the finished turn ends in them."""
        return self._emitter.remains_start

    @property
    def undecided(self) -> int:
        """How many of the last characters depend on what follows, such as half a marker or an open call."""
        return self._scan.held + (self._end_filter.held if self._end_filter is not self._scan else 0)

    @property
    def held(self) -> int:
        """How many characters are held back: the undecided characters, and an unusually long run of whitespace."""
        space = self._emitter.held
        return self.undecided + (space if space > _USUAL_SPACE else 0)


def start_of(format: Format, prompt: str, continued: str = "") -> Start:
    """Where the prompt leaves the model, judged by the prompt's end.

    `continued` is the client's own assistant text, if the prompt ends in such text.
    """
    ending = _prompt_endings(format).last(prompt.rstrip().removesuffix(continued.strip())[-200:])
    openers = tuple(fill(marker).strip() for pair in format.reasoning for marker in pair.open)
    closers = (fill(marker).strip() for pair in format.reasoning for marker in pair.close)
    if ending == Start.REASONING or continued.lstrip().startswith(openers):
        return Start.MIDWAY if any(closer in continued for closer in closers) else Start.REASONING
    return Start.MIDWAY if continued else Start(ending or Start.TURN)


def _read_turn(turn: ParseState, start: Start) -> Reader[None]:
    if start in (Start.AFTER_REASONING, Start.WRAPPED):
        turn.emitter.begin(Text)
    if turn.compiled.format.channels:
        yield from _read_messages(turn, start)
    else:
        yield from _read_plain_turn(turn, start)


def _read_plain_turn(turn: ParseState, start: Start) -> Reader[None]:
    """Reads optional reasoning, and then the answer with the calls in it."""
    in_answer = start in (Start.WRAPPED, Start.MIDWAY)
    if not in_answer and (pair := (yield from read_reasoning_opener(turn, opened=start == Start.REASONING))):
        yield from read_reasoning(turn, pair)
    yield from AnswerReader(turn, wrapped=in_answer).read()


def _read_messages(turn: ParseState, start: Start) -> Reader[None]:
    """Reads a turn in a channel format, which is a series of messages that each begin with a header."""
    message = _OPENED_BY_PROMPT.get(start) or (yield from _read_message_header(turn))
    while message:
        match message:
            case _Message.REASONING:
                yield from read_reasoning(turn)
            case _Message.CONTENT:
                yield from AnswerReader(turn, wrapped=True).read()
            case _Message.HIDDEN:
                yield from turn.scan.until(turn.compiled.in_hidden, discard)
            case _Message.UNREADABLE:
                yield from turn.scan.until(turn.compiled.in_garbled, turn.emitter.write)
        message = yield from _read_message_header(turn)


def _read_message_header(turn: ParseState) -> Reader[_Message | None]:
    """Reads the next header, and returns the kind of its message, or None at the end of the turn."""
    scan, emitter = turn.scan, turn.emitter
    while (hit := (yield from scan.peek(turn.compiled.message_header))) and hit.lastgroup in ("message_start", "close"):
        scan.take(hit)
    kind, position = hit and hit.lastgroup, scan.position
    if hit and kind in ("reasoning", "content", "end"):
        scan.take(hit)
        return None if kind == "end" else _Message(kind)
    if kind not in ("call", "named_recipient") and (repaired := (yield from read_irregular_message_header(turn))):
        return _Message(repaired)
    if turn.tools and turn.accepts_calls:
        yield from read_calls(turn, CallLead.OPENER if kind in ("call", "unreadable") else CallLead.BARE_OPENER)
        if scan.position > position:
            return _Message.CALLS
    if not hit or (kind == "named_recipient" and hit["name"] not in turn.tools):
        return _Message.CONTENT
    header = scan.take(hit)
    if kind in ("hidden", "unknown_kind") and not any(name in turn.tools for name in re.findall(NAME, header)):
        emitter.repair("hidden_message" if kind == "hidden" else "unknown_message")
        return _Message.HIDDEN if kind == "hidden" else _Message.CONTENT
    emitter.write(header)
    return _Message.UNREADABLE


def _without_end_tokens(scan: Scanner, tokens: tuple[str, ...], sink: Sink) -> Reader[None]:
    """Passes the text to `sink` without the end-of-turn tokens at its end. Anywhere else those tokens are text."""
    first, further = _end_markers(tokens)
    while (yield from scan.until(first, sink)):
        with scan.recording() as start:
            while (yield from scan.accept(further)):
                pass
            if (yield from scan.peek(AT_END)):
                return
            sink(scan.text_since(start))


@functools.lru_cache(maxsize=256)
def _end_markers(tokens: tuple[str, ...]) -> tuple[Markers, Markers]:
    return Markers(end=tokens), Next(end=tokens)


@functools.lru_cache(maxsize=256)
def _prompt_endings(format: Format) -> Markers:
    return Markers(
        reasoning=[marker for pair in format.reasoning for marker in pair.open],
        wrapped=(format.content or ABSENT).open,
        after_reasoning=[marker for pair in format.reasoning for marker in pair.close],
    )
