"""Ends a runaway: content, a value or calls that repeat one text far beyond what anyone would mean."""

import functools
import re
from typing import NamedTuple

from toolcall_proxy.core.events import Cause
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.formats.writing import ANY_NAME, call_frame
from toolcall_proxy.generation.actions import Stop
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.generation.state import TurnState

RUNAWAY_CHARACTERS = 64_000  # Real files hold long runs too, as in a table of equal rows.
_MIN_COPIES = 4
_NUMBER = "\ue001"


class Run(NamedTuple):
    """The end of a text, in which one unit repeats."""

    start: int
    unit: str


def find_run(text: str, length: int) -> Run | None:
    """The run that fills at least the last `length` characters with at least four copies. It takes linear time."""
    if len(text) < length:
        return None
    backwards = text[::-1]  # Searching forwards takes linear time, and searching backwards does not.
    # The nearest earlier place of the text's end gives the only period that is worth trying.
    period = backwards.find(backwards[: length // 2], 1)
    size = max(length, _MIN_COPIES * period)
    if period < 0 or size > len(text) or backwards[: size - period] != backwards[period:size]:
        return None
    while size < len(text) and backwards[size] == backwards[size - period]:
        size += 1
    return Run(len(text) - size, text[-period:])


def runs_away(state: TurnState, output: TurnOutput) -> bool:
    if not (state.verified and state.chat.allows("loop")) or output.length < RUNAWAY_CHARACTERS:
        return False
    tail = _call_numbers(state.format).sub("", output.tail(2 * RUNAWAY_CHARACTERS))
    return find_run(tail, RUNAWAY_CHARACTERS) is not None


def runaway(state: TurnState) -> Stop | None:
    """Cuts the answer after the first copy. Nothing is written again."""
    if not state.transcript[-1].ran_away:
        return None
    raw = state.output.raw
    ended = state.output.finished_version(raw, "length")  # The parser may be holding calls back, as in reasoning.
    if (end := _end_of_first_calls(ended)) is not None:
        return Stop(cause="call_flood", keep=end, reason="stop")
    run = find_run(raw, RUNAWAY_CHARACTERS)
    keep = run.start + len(run.unit) if run else len(raw)
    if state.holdback.unsent(state.output.finished_version(raw[:keep], "length")) is None:
        keep = len(raw)  # Text that was already sent stays.
    cause: Cause = "value_loop" if any(call.parsed.status == "cut" for call in ended.calls) else "content_loop"
    return Stop(cause=cause, keep=keep, reason="length")


def _end_of_first_calls(output: TurnOutput) -> int | None:
    """Where the first copy ends, if it is complete calls that repeat. Each distinct call stands as one character."""
    calls, letters = [call for call in output.calls if call.complete], dict[tuple[str, str], str]()
    spelled = "".join(letters.setdefault((call.name, call.arguments), chr(len(letters))) for call in calls)
    recent = sum(call.parsed.start > output.length - RUNAWAY_CHARACTERS for call in calls)
    run = find_run(spelled, max(recent, 2)) if recent else None
    return calls[run.start + len(run.unit) - 1].parsed.end if run else None


@functools.lru_cache(maxsize=64)
def _call_numbers(format: Format) -> re.Pattern[str]:
    """Finds the index or id that some formats give each call, by which equal calls differ."""
    frame = call_frame(format, ANY_NAME, _NUMBER) if format.call else None
    before, numbered, after = frame.holding("").partition(_NUMBER) if frame else ("", "", "")
    lead, follower = before.rpartition(ANY_NAME)[2][-8:], after.partition(ANY_NAME)[0][:8]
    return re.compile(rf"(?<={re.escape(lead)})\w{{1,64}}(?={re.escape(follower)})" if numbered else "(?!)")
