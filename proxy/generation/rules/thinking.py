"""Closing reasoning that has gone on long enough: at its budget, or once it has fallen into an exact loop."""

import re

from proxy.constraints.constraint import constrain
from proxy.core.events import Cause
from proxy.core.plan import Constraint, Start
from proxy.generation.intervention import Intervention, allows
from proxy.generation.reasoning import closer_after
from proxy.generation.rules.nudges import adds_to
from proxy.generation.rules.repeats import repeated_unit
from proxy.generation.state import TurnState

_GRACE_TOKENS = 16  # past the budget, for the sentence to end
_SENTENCE_END = re.compile(r"""(?:(?<!\d)\.|[!?。！？\n])["'”’)*]* *\Z""")
# Closed in the middle of a sentence, a model often loses the call that it was about to make.
_OWN_ENDING = "... I have thought enough, and will answer now."
_LOOP_CHARACTERS = 2000
_WORDLESS_LOOP_CHARACTERS = 16_000  # a model may draft a grid or a table of numbers
_WORD = re.compile(r"[^\W\d_]{2}")
_WINDOW_CHARACTERS = 32_000
_MAX_CLOSINGS = 3  # in a channel format the model may begin to reason again


def thinking_budget(state: TurnState) -> Intervention | None:
    budget = state.chat.thinking_budget
    if budget is None or budget < 0 or not allows(state.chat, "budget"):
        return None
    over = sum(one.reasoning_events for one in state.transcript) - budget
    if over < 0 or (over < _GRACE_TOKENS and not _ends_sentence(state)):
        return None
    return _close(state, "thinking_budget")


def thinking_loop(state: TurnState) -> Intervention | None:
    if not state.text.parser.reasoning or not allows(state.chat, "loop"):
        return None
    tail = state.text.tail(_WINDOW_CHARACTERS)
    unit = repeated_unit(tail, _LOOP_CHARACTERS)
    if unit and (_WORD.search(unit + unit) or repeated_unit(tail, _WORDLESS_LOOP_CHARACTERS)):
        return _close(state, "thinking_loop")
    return None


def close_before_looping_draft(state: TurnState) -> Intervention:
    """A closer would become part of the open call. None of that call was sent, so the reasoning ends before it."""
    text = state.text
    keep = text.length - text.parser.undecided
    add = closer_after(state, text.raw[:keep])
    accepts = adds_to(text.finished_version(text.raw[:keep]))
    return Intervention(cause="thinking_loop", keep=keep, add=add, constraint=_for_answer(state), accepts=accepts)


def _for_answer(state: TurnState) -> Constraint:
    return constrain(state.chat, state.format, Start.AFTER_REASONING, False, state.limits.support)


def _ends_sentence(state: TurnState) -> bool:
    return bool(_SENTENCE_END.search(state.text.tail(8)))


def _close(state: TurnState, cause: Cause) -> Intervention | None:
    """Half a marker, or what may be a call, is first let finish."""
    text = state.text
    if not text.parser.reasoning or text.parser.undecided or state.tries(cause) >= _MAX_CLOSINGS:
        return None
    ending = "" if _ends_sentence(state) else _OWN_ENDING
    add = ending + closer_after(state, text.raw + ending)
    return Intervention(cause=cause, keep=text.length, add=add, constraint=_for_answer(state))
