"""The parser takes text in pieces and returns events, in one pass. A whole answer is parsed as a single piece."""

import functools
from collections.abc import Mapping

from proxy.core.events import Event, Finish, FinishReason
from proxy.core.plan import Start
from proxy.core.schemas import Schema
from proxy.formats.schema import Format
from proxy.parsing.literals import AT_END
from proxy.parsing.markers import Markers, Next
from proxy.parsing.output import Output
from proxy.parsing.scanner import Reader, Scanner, Sink
from proxy.parsing.shapes import Shapes
from proxy.parsing.state import ParseState
from proxy.parsing.syntax import syntax_of
from proxy.parsing.turn import read_turn

_USUAL_SPACE = 1000  # Most tokens leave a little whitespace held. That is no sign of an open call.


class FormatParser:
    """`tools` maps each offered tool's name to its parameters' schema. With none, nothing is a call.

    With `respell_names`, a name that differs from one offered name only in its spelling becomes that name.
    """

    def __init__(
        self, format: Format, tools: Mapping[str, Schema], start: Start = Start.TURN, *, respell_names: bool = False
    ) -> None:
        self._end_filter = self._scan = Scanner()
        self._out = Output(trim_spaces=format.trim_spaces)
        self.calls = self._out.records  # One for each call that has ended. Only the last can be malformed or cut.
        self.reasoning_spans = self._out.reasoning_spans
        syntax = syntax_of(format, calls=bool(tools))
        turn = ParseState(self._scan, syntax, tools, Shapes(tools), self._out, respell_names)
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
