"""The states of a turn. Each has a reader, which says what it met; the tables say which state that leads to."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from proxy.core.events import Text
from proxy.core.plan import Start
from proxy.formats.schema import ABSENT, Format, fill
from proxy.parsing.answer import AnswerReader
from proxy.parsing.calls import read_calls
from proxy.parsing.markers import NAME, Markers
from proxy.parsing.reasoning import read_opener, read_reasoning
from proxy.parsing.scanner import Reader
from proxy.parsing.state import ParseState


class States(NamedTuple):
    first: dict[Start, str]
    next: dict[str, str | dict[str, str]]  # the state after each, or one for each thing that its reader may meet


_PLAIN = States(
    first={
        Start.TURN: "opening",
        Start.AFTER_REASONING: "opening",
        Start.REASONING: "opened",
        Start.WRAPPED: "wrapped",
        Start.MIDWAY: "wrapped",
    },
    next={
        "opening": "answer",  # reasoning, if the model opens it
        "opened": "answer",  # reasoning that the prompt opened
        "answer": "end",
        "wrapped": "end",  # the answer, inside its wrapper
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
        "hidden": "header",  # a message to a built-in tool
        "garbled": "header",  # one whose header cannot be read is content, header and all
    },
)


def read_turn(turn: ParseState, start: Start) -> Reader[None]:
    states = _CHANNELS if turn.syntax.format.channels else _PLAIN
    if start in (Start.AFTER_REASONING, Start.WRAPPED):
        turn.out.begin(Text)
    state = states.first[start]
    while state != "end":
        met = yield from _READERS[state](turn)
        after = states.next[state]
        state = after if isinstance(after, str) else after[str(met)]


def start_of(format: Format, prompt: str, continued: str = "") -> Start:
    """Read the first state from the end of the prompt. `continued` is the client's own text that the prompt ends in."""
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
    if turn.tools and position >= turn.barrier:
        yield from read_calls(turn, bare=kind not in ("call", "garbled"))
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
