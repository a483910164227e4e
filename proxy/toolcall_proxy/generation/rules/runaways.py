"""The rules that end output which would otherwise go on for too long.

Reasoning is closed when it reaches its token budget or falls into an exact loop. Content, a value or calls are cut when
they repeat one text far beyond what anyone would mean.
"""

import functools
import re
from typing import NamedTuple

from toolcall_proxy.constraints.constraint import constrain
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.events import Cause
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.formats.writing import ANY_NAME, call_frame
from toolcall_proxy.generation.actions import Continue, Stop, TurnState
from toolcall_proxy.generation.continuation import closer_after
from toolcall_proxy.generation.output import TurnOutput

RUNAWAY_CHARACTERS = 64_000  # Real files hold long runs too, as in a table of equal rows.
_MIN_COPIES = 4
_NUMBER = "\ue001"
_GRACE_TOKENS = 16  # The model may pass its budget by this many tokens, to end its sentence.
_SENTENCE_END = re.compile(r"""(?:(?<!\d)\.|[!?。！？\n])["'”’)*]* *\Z""")
# If its reasoning is closed in the middle of a sentence, a model often loses the call that it was about to make.
_OWN_ENDING = "... I have thought enough, and will answer now."
_LOOP_CHARACTERS = 2000
_WORDLESS_LOOP_CHARACTERS = 16_000  # A model may sketch a grid or a table of numbers.
_WORD = re.compile(r"[^\W\d_]{2}")
_WINDOW_CHARACTERS = 32_000
_MAX_CLOSINGS = 3  # In a channel format the model may begin to reason again.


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


def thinking_budget(state: TurnState) -> Continue | None:
    budget = state.chat.thinking_budget
    if budget is None or budget < 0 or not state.chat.allows("budget"):
        return None
    over = sum(one.reasoning_tokens for one in state.transcript) - budget
    if over < 0 or (over < _GRACE_TOKENS and not _ends_sentence(state)):
        return None
    return _close(state, "thinking_budget")


def thinking_loop(state: TurnState) -> Continue | None:
    if not state.output.parser.reasoning or not state.chat.allows("loop"):
        return None
    tail = state.output.tail(_WINDOW_CHARACTERS)
    run = find_run(tail, _LOOP_CHARACTERS)
    if run and (_WORD.search(run.unit * 2) or find_run(tail, _WORDLESS_LOOP_CHARACTERS)):
        return _close(state, "thinking_loop")
    return None


def _ends_sentence(state: TurnState) -> bool:
    return bool(_SENTENCE_END.search(state.output.tail(8)))


def _close(state: TurnState, cause: Cause) -> Continue | None:
    """Do not close the reasoning in the middle of a marker or of a possible tool call."""
    output = state.output
    if not output.parser.reasoning or output.parser.undecided or state.attempts(cause) >= _MAX_CLOSINGS:
        return None
    ending = "" if _ends_sentence(state) else _OWN_ENDING
    add = ending + closer_after(state, output.raw + ending)
    constraint = constrain(state.chat, state.format, Start.AFTER_REASONING, False, state.limits.support)
    return Continue(cause=cause, keep=output.length, add=add, constraint=constraint)
