"""Closes reasoning that has reached its token budget, or has fallen into an exact loop."""

import re

from toolcall_proxy.constraints.constraint import constrain
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.events import Cause
from toolcall_proxy.generation.actions import Continue
from toolcall_proxy.generation.continuation import closer_after
from toolcall_proxy.generation.rules.repetition import find_run
from toolcall_proxy.generation.state import TurnState

_GRACE_TOKENS = 16  # The model may pass its budget by this many tokens, to end its sentence.
_SENTENCE_END = re.compile(r"""(?:(?<!\d)\.|[!?。！？\n])["'”’)*]* *\Z""")
# If its reasoning is closed in the middle of a sentence, a model often loses the call that it was about to make.
_OWN_ENDING = "... I have thought enough, and will answer now."
_LOOP_CHARACTERS = 2000
_WORDLESS_LOOP_CHARACTERS = 16_000  # A model may sketch a grid or a table of numbers.
_WORD = re.compile(r"[^\W\d_]{2}")
_WINDOW_CHARACTERS = 32_000
_MAX_CLOSINGS = 3  # In a channel format the model may begin to reason again.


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
