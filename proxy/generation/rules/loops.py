"""Ending loops under verified delivery: in a value or the content, of one call in a turn, and of one turn."""

import itertools
import json
import re
from collections.abc import Iterator

from proxy.core.chat import Message
from proxy.generation.intervention import Intervention, allows
from proxy.generation.mending.malformed import rewrite_looping_value
from proxy.generation.mending.parts import closing_text
from proxy.generation.rules.nudges import adds_to, with_note
from proxy.generation.rules.repeats import repeated_unit
from proxy.generation.rules.thinking import close_before_looping_draft
from proxy.generation.state import TurnState
from proxy.generation.text import TurnText

_LOOP_CHARACTERS = 16_000
# Real files hold long runs of a short text, as in a table of zeros.
_SHORT_UNIT, _SHORT_LOOP_CHARACTERS = 16, 64_000
_LAYOUT = re.compile(r"\s|\\[nrt]")
_FLOOD_CALLS, _WATCHED_CALLS = 16, 128
_VAIN_TURNS = 3
# Some agents put a random id and the time taken before a command's output.
_RESULT_HEADER = re.compile(r"\A(?:Chunk ID: \w+\n)?Wall time: [\d.]+ seconds\n")


def is_looping(state: TurnState) -> bool:
    """Whether to stop the generation, for `call_flood` or `text_loop`. Unlike them, it parses nothing again."""
    return state.verified and allows(state.chat, "loop") and runs_away(state.text)


def runs_away(text: TurnText) -> bool:
    """Only the latest calls of a growing text can make a new flood, so watching takes linear time."""
    return _flood_start(text, since=max(0, len(text.calls) - _WATCHED_CALLS)) is not None or _ends_in_loop(text)


def text_loop(state: TurnState) -> Intervention | None:
    text = state.text
    if not state.verified or not _ends_in_loop(text):
        return None
    # Calls in reasoning or in a code block are known only once the text has ended, and so is a malformed one's end.
    if step := _end_flood(state, text.finished_version(text.raw, "length")):
        return step
    if text.parser.reasoning:
        return close_before_looping_draft(state)
    step = rewrite_looping_value(state) if text.parser.undecided >= _LOOP_CHARACTERS else None
    return step or Intervention(cause="content_loop", keep=text.length, finish="length")


def call_flood(state: TurnState) -> Intervention | None:
    return _end_flood(state, state.text) if state.verified else None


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


def _ends_in_loop(text: TurnText) -> bool:
    """A few equal calls may be meant, so a loop counts only after the last complete one."""
    length = min(text.length - text.last_call_end, _SHORT_LOOP_CHARACTERS)
    if length < _LOOP_CHARACTERS or not (unit := repeated_unit(tail := text.tail(length), _LOOP_CHARACTERS)):
        return False
    unit = _LAYOUT.sub("", unit)  # a row of a table is many repeats of one cell
    return (unit + unit).find(unit, 1) >= _SHORT_UNIT or bool(repeated_unit(tail, _SHORT_LOOP_CHARACTERS))


def _end_flood(state: TurnState, text: TurnText) -> Intervention | None:
    """The turn ends after the first of the equal calls. A malformed one gets no closer, which could make it whole."""
    if state.tries("call_flood") or (first := _flood_start(text)) is None:
        return None
    if not text.calls[first].complete:
        return Intervention(cause="call_flood", keep=text.extent(first)[1], finish="stop")
    call = text.spans.ended[first]
    assert call.arguments and call.arguments.end
    return Intervention(cause="call_flood", keep=call.arguments.end, add=closing_text(call, last=True), finish="stop")


def _flood_start(text: TurnText, since: int = 0) -> int | None:
    """The index of the first call in a flood."""
    if len(text.calls) < _FLOOD_CALLS:
        return None
    groups = itertools.groupby(_comparable_calls(text, since), lambda one: one[1])
    runs = ([index for index, _ in run] for _, run in groups)
    return next((run[0] for run in runs if len(run) >= _FLOOD_CALLS), None)


def _comparable_calls(text: TurnText, since: int) -> Iterator[tuple[int, object]]:
    """Each call's index, and a value that equal calls share."""
    for index in range(since, len(text.calls)):
        if (call := text.calls[index]).complete:
            yield index, (call.name, call.arguments)
        elif not text.finish:
            yield index, index  # to find a malformed call's text would cost a parse at each look
        elif (span := text.spans.ended[index]).name:
            yield index, text.raw[span.start : text.extent(index)[1]].strip()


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
