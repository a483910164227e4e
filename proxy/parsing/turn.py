"""The states of a turn. Each has a reader that returns what it found, and two tables give the next state."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from proxy.core.events import Text
from proxy.core.plan import Start
from proxy.formats.schema import ABSENT, Format, fill
from proxy.parsing.answer import AnswerReader
from proxy.parsing.groups import read_calls
from proxy.parsing.markers import NAME, Markers
from proxy.parsing.reasoning import read_opener, read_reasoning
from proxy.parsing.scanner import Reader
from proxy.parsing.state import ParseState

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
