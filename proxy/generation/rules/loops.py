"""Ending loops under verified delivery: in a value or the content, of one call in a turn, and of one turn."""

import itertools
import json
import re
from collections.abc import Iterator

from proxy.core.chat import Message
from proxy.generation.intervention import Intervention
from proxy.generation.mending.malformed import rewrite_looping_value
from proxy.generation.mending.parts import closing_text
from proxy.generation.rules.nudges import adds_to, with_note
from proxy.generation.rules.repeats import repeated_unit
from proxy.generation.state import TurnState
from proxy.generation.text import TurnText

_LOOP_CHARACTERS = 16_000
# Real files hold long runs of a short text, as in a table of zeros.
_SHORT_UNIT, _SHORT_LOOP_CHARACTERS = 16, 64_000
_LAYOUT = re.compile(r"\s|\\[nrt]")
_FLOOD_CALLS = 16
_VAIN_TURNS = 3
# Some agents put a random id and the time taken before a command's output.
_RESULT_HEADER = re.compile(r"\A(?:Chunk ID: \w+\n)?Wall time: [\d.]+ seconds\n")


def text_loop(state: TurnState) -> Intervention | None:
    text = state.text
    if not state.verified or text.parser.reasoning or not _ends_in_loop(text):
        return None
    if step := rewrite_looping_value(state):
        return step
    return Intervention(cause="content_loop", keep=text.length, finish="length")


def call_flood(state: TurnState) -> Intervention | None:
    """The turn ends after the first of the equal calls."""
    if not state.verified or (first := _flood_start(state.text)) is None or state.tries("call_flood"):
        return None
    call = state.text.spans.ended[first]
    assert call.arguments and call.arguments.end
    close = closing_text(call, last=True)
    return Intervention(cause="call_flood", keep=call.arguments.end, add=close, finish="stop")


def repeated_call(state: TurnState) -> Intervention | None:
    """The history shows that a longer run has had its question, so the proxy need remember nothing."""
    text = state.text
    if not state.verified or not text.calls or state.tries("repeated_call"):
        return None
    past = [*itertools.islice(_turns_backwards(state.chat.messages), _VAIN_TURNS + 1)]
    calls = _calls_of(text)
    if len([*itertools.takewhile(lambda turn: turn == past[0], past)]) != _VAIN_TURNS or past[0][0] != calls:
        return None
    names = ", ".join(dict.fromkeys(call.name for call in text.calls))
    note = (
        f"You have called {names} {_VAIN_TURNS} times with the same arguments, and got the same result each time. "
        "Call it again only if you are waiting for that result to change. Otherwise take a different step."
    )
    keep = text.spans.ended[0].opening
    adds = adds_to(text.finished_version(text.raw[:keep]))
    return with_note(state, "repeated_call", keep, note, lambda new: adds(new) and _calls_of(new) != calls)


def runs_away(text: TurnText) -> bool:
    """Whether a try has fallen into a loop, and is to be given up."""
    return _flood_start(text) is not None or _ends_in_loop(text)


def _ends_in_loop(text: TurnText) -> bool:
    """A loop counts only within one call, or between two."""
    length = min(text.length - text.call_edge, _SHORT_LOOP_CHARACTERS)
    if length < _LOOP_CHARACTERS or not (unit := repeated_unit(tail := text.tail(length), _LOOP_CHARACTERS)):
        return False
    unit = _LAYOUT.sub("", unit)  # a row of a table is many repeats of one cell
    return (unit + unit).find(unit, 1) >= _SHORT_UNIT or bool(repeated_unit(tail, _SHORT_LOOP_CHARACTERS))


def _flood_start(text: TurnText) -> int | None:
    """The index of the first call in a flood. While the text grows, only its latest calls can make a new one."""
    start = 0 if text.finish else max(0, len(text.calls) - 8 * _FLOOD_CALLS)
    for (name, _), run in itertools.groupby(text.calls[start:], lambda call: (call.name, call.arguments)):
        if (length := len([*run])) >= _FLOOD_CALLS and name:
            return start
        start += length
    return None


def _calls_of(text: TurnText) -> list[tuple[str, object]]:
    return [(call.name, _decoded(call.arguments)) for call in text.calls]


def _turns_backwards(messages: list[Message]) -> Iterator[tuple[list[tuple[str, object]], list[object]]]:
    """The calls and results of each turn since the user last spoke. Some agents put reminders between them."""
    results: list[object] = []
    for message in reversed(messages):
        if message.role == "tool":
            results.append((_RESULT_HEADER.sub("", message.content), [one.data for one in message.attachments]))
        elif message.calls and results:
            yield [(call.name, _decoded(call.arguments)) for call in message.calls], results
            results = []
        elif message.role != "system":
            return


def _decoded(arguments: str) -> object:
    """Clients spell past arguments in their own ways."""
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
