"""The parser takes text in pieces and returns events, in one pass. A whole answer is parsed as a single piece."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.events import Event, Finish, FinishReason, Text
from toolcall_proxy.formats.definition import ABSENT, Format, fill
from toolcall_proxy.parsing.arguments.coercion import Shapes
from toolcall_proxy.parsing.arguments.literals import AT_END
from toolcall_proxy.parsing.content import AnswerReader
from toolcall_proxy.parsing.context import ParseState
from toolcall_proxy.parsing.emitter import Output
from toolcall_proxy.parsing.lexer.compiled_format import syntax_of
from toolcall_proxy.parsing.lexer.patterns import NAME, Markers, Next
from toolcall_proxy.parsing.lexer.scanner import Reader, Scanner, Sink
from toolcall_proxy.parsing.reasoning import read_opener, read_reasoning
from toolcall_proxy.parsing.tool_calls import read_calls

_USUAL_SPACE = 1000  # Most tokens leave a little whitespace held. That is no sign of an open call.


class FormatParser:
    """`tools` maps each offered tool's name to its parameters' schema. With none, nothing is a call.

    With `respell_names`, a name that differs from one offered name only in its spelling becomes that name.
    With `stop_at_malformed`, all after a malformed call is text, since a later call may depend on the lost one.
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
        self._out = Output(trim_spaces=format.trim_spaces)
        self.calls = self._out.records  # One for each call that has ended.
        self.reasoning_spans = self._out.reasoning_spans
        syntax = syntax_of(format, calls=bool(tools))
        turn = ParseState(self._scan, syntax, tools, Shapes(tools), self._out, respell_names, stop_at_malformed)
        self._scan.start(read_turn(turn, start))
        initials = {token.strip()[:1] for token in format.end}
        self._end_initial = initials.pop() if len(initials) == 1 else ""
        if format.end:
            self._end_filter = Scanner()
            self._end_filter.start(_without_end_tokens(self._end_filter, format.end, self._scan.feed))

    def feed(self, text: str) -> list[Event]:
        if (
            self._end_initial not in text and self._end_filter.idle and text
        ):  # Most deltas can bypass the filter for end tokens.
            self._scan.feed(text)
        elif text:
            self._end_filter.feed(text)
        out = self._out
        events, out.events = out.events, []
        return events

    def finish(self, reason: FinishReason) -> list[Event]:
        """The remaining events, of which the last is a Finish."""
        if self._end_filter is not self._scan:
            self._end_filter.finish()
        self._scan.finish(truncated=reason == "length")
        self._out.finish()
        return [*self._out.events, Finish("tool_calls" if self._out.calls and reason == "stop" else reason)]

    @property
    def reasoning(self) -> bool:
        """Whether the text so far ends in open reasoning."""
        return self._out.reasoning

    @property
    def undecided(self) -> int:
        """How many of the last characters depend on what follows, such as half a marker or an open call."""
        return self._scan.held + (self._end_filter.held if self._end_filter is not self._scan else 0)

    @property
    def held(self) -> int:
        """How many characters are held back: undecided ones, and an unusually long run of whitespace."""
        space = self._out.held
        return self.undecided + (space if space > _USUAL_SPACE else 0)


@functools.lru_cache(maxsize=256)
def _end_markers(tokens: tuple[str, ...]) -> tuple[Markers, Markers]:
    return Markers(end=tokens), Next(end=tokens)


def _without_end_tokens(scan: Scanner, tokens: tuple[str, ...], sink: Sink) -> Reader[None]:
    """Drops end-of-turn tokens at the end of the turn. Anywhere else they are text."""
    first, further = _end_markers(tokens)
    while (yield from scan.until(first, sink)):
        with scan.recording() as start:
            while (yield from scan.accept(further)):
                pass
            if (yield from scan.peek(AT_END)):
                return
            sink(scan.text_since(start))


# MERGED parsing.turn: The states of a turn. Each has a reader that returns what it found, and two tables give the next state.


_MAX_HEADER_TOKENS = 48


class States(NamedTuple):
    first: dict[Start, str]
    next: dict[str, str | dict[str, str]]  # The next state, which may depend on what the reader found.


_PLAIN = States(
    first={
        Start.TURN: "opening",
        Start.AFTER_REASONING: "opening",
        Start.REASONING: "opened",
        Start.WRAPPED: "wrapped",
        Start.MIDWAY: "wrapped",
    },
    next={
        "opening": "answer",  # Reasoning, if the model opens it.
        "opened": "answer",  # Reasoning that the prompt opened.
        "answer": "end",
        "wrapped": "end",  # The answer, inside its wrapper.
    },
)
_CHANNELS = States(
    first={
        Start.TURN: "header",
        Start.AFTER_REASONING: "header",
        Start.REASONING: "reasoning",
        Start.WRAPPED: "wrapped",
        Start.MIDWAY: "wrapped",
    },
    next={
        "header": {
            "reasoning": "reasoning",
            "content": "wrapped",
            "calls": "header",
            "hidden": "hidden",
            "garbled": "garbled",
            "end": "end",
        },
        "reasoning": "header",
        "wrapped": "header",
        "hidden": "header",  # A message to a built-in tool.
        "garbled": "header",  # A message with an unreadable header. All of it is content.
    },
)


def read_turn(turn: ParseState, start: Start) -> Reader[None]:
    states = _CHANNELS if turn.syntax.format.channels else _PLAIN
    if start in (Start.AFTER_REASONING, Start.WRAPPED):
        turn.out.begin(Text)
    state = states.first[start]
    while state != "end":
        found = yield from _READERS[state](turn)
        after = states.next[state]
        state = after if isinstance(after, str) else after[str(found)]


def start_of(format: Format, prompt: str, continued: str = "") -> Start:
    """The first state, judged by the prompt's end. `continued` is the client's own text that the prompt ends in."""
    ending = _prompt_endings(format).last(prompt.rstrip().removesuffix(continued.strip())[-200:])
    openers = tuple(fill(marker).strip() for pair in format.reasoning for marker in pair.open)
    closers = (fill(marker).strip() for pair in format.reasoning for marker in pair.close)
    if ending == Start.REASONING or continued.lstrip().startswith(openers):
        return Start.MIDWAY if any(closer in continued for closer in closers) else Start.REASONING
    return Start.MIDWAY if continued else Start(ending or Start.TURN)


@functools.lru_cache(maxsize=256)
def _prompt_endings(format: Format) -> Markers:
    return Markers(
        reasoning=[marker for pair in format.reasoning for marker in pair.open],
        wrapped=(format.content or ABSENT).open,
        after_reasoning=[marker for pair in format.reasoning for marker in pair.close],
    )


def _read_opening(turn: ParseState, *, opened: bool) -> Reader[None]:
    if kind := (yield from read_opener(turn, opened=opened)):
        yield from read_reasoning(turn, kind)


def _read_header(turn: ParseState) -> Reader[str]:
    scan, out = turn.scan, turn.out
    while (hit := (yield from scan.peek(turn.syntax.header))) and hit.lastgroup in ("start", "close"):
        scan.take(hit)
    kind, position = hit and hit.lastgroup, scan.position
    if hit and kind in ("reasoning", "content", "end"):
        scan.take(hit)
        return kind
    if kind not in ("call", "named") and (meant := (yield from _read_irregular_header(turn))):
        return meant
    if turn.tools and turn.takes_calls:
        yield from read_calls(turn, "call" if kind in ("call", "garbled") else "bare")
        if scan.position > position:
            return "calls"
    if not hit or (kind == "named" and hit["name"] not in turn.tools):
        return "content"
    header = scan.take(hit)
    if kind in ("hidden", "unknown") and not any(name in turn.tools for name in re.findall(NAME, header)):
        out.repair("hidden_message" if kind == "hidden" else "unknown_message")
        return "hidden" if kind == "hidden" else "content"
    out.write(header)
    return "garbled"


def _read_irregular_header(turn: ParseState) -> Reader[str | None]:
    """Reads a header of reasoning or content that lacks or repeats pieces. The last kind that it names counts."""
    scan, syntax, kind = turn.scan, turn.syntax, None
    with scan.recording() as start:
        for _ in range(_MAX_HEADER_TOKENS):
            hit = yield from scan.accept(syntax.header_token)
            if not hit or hit["token"] in turn.tools:
                break
            kind = syntax.header_kinds.get(hit["token"], kind)
            if hit["token"] == syntax.header_end:
                if not kind:
                    break
                turn.out.repair("irregular_header")
                return kind
        scan.rewind(start)
    return None


_READERS: dict[str, Callable[[ParseState], Reader[object]]] = {
    "opening": functools.partial(_read_opening, opened=False),
    "opened": functools.partial(_read_opening, opened=True),
    "answer": lambda turn: AnswerReader(turn, wrapped=False).read(),
    "wrapped": lambda turn: AnswerReader(turn, wrapped=True).read(),
    "header": _read_header,
    "reasoning": read_reasoning,
    "hidden": lambda turn: turn.scan.until(turn.syntax.in_hidden, lambda _: None),
    "garbled": lambda turn: turn.scan.until(turn.syntax.in_garbled, turn.out.write),
}
