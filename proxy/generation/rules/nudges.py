"""Letting a model go on that has stopped too soon, under verified delivery. It is never made to call."""

from collections.abc import Callable

from proxy.core.events import Cause
from proxy.generation.intervention import Intervention
from proxy.generation.reasoning import open_reasoning_closer
from proxy.generation.state import MAX_TRIES, TurnState
from proxy.generation.text import TurnText

_EMPTY_NOTE = "Your turn ended with neither an answer nor a tool call. Please go on."


def empty_turn(state: TurnState) -> Intervention | None:
    text = state.text
    if not _stopped_without_a_call(state) or text.content.strip() or state.chat.continue_final_message:
        return None
    keep = text.open_length
    closer = open_reasoning_closer(state, keep)
    if closer and not state.tries("unfinished_thought"):
        return Intervention(cause="unfinished_thought", keep=keep, add=closer, accepts=adds_to(text))
    if state.tries("unfinished_thought") + state.tries("empty_answer") < MAX_TRIES:
        return with_note(state, "empty_answer", keep, _EMPTY_NOTE, adds_to(text))
    return None


def announced_step(state: TurnState) -> Intervention | None:
    text = state.text
    if not _stopped_without_a_call(state) or not state.chat.callable_tools or state.tries("announced_step"):
        return None
    if not text.content.rstrip().endswith((":", "：")):
        return None
    kept = text.raw[: text.open_length]
    newlines = len(kept) - len(kept.rstrip("\n"))
    return Intervention(cause="announced_step", keep=len(kept), add="\n" * (2 - newlines), accepts=adds_to(text))


def with_note(
    state: TurnState, cause: Cause, keep: int, note: str, accepts: Callable[[TurnText], bool]
) -> Intervention:
    """Ends the model's turn in the prompt after `keep`, and has it answer a message."""
    add = open_reasoning_closer(state, keep)
    if state.format.channels and not add and keep and not state.text.raw.endswith(state.format.message_start, 0, keep):
        add = state.format.message_start
    return Intervention(cause=cause, keep=keep, add=add, note=note, note_at=keep + len(add), accepts=accepts)


def adds_to(old: TurnText) -> Callable[[TurnText], bool]:
    """A call that cannot be read would turn an answer into an error, so it is no gain."""

    def accepts(new: TurnText) -> bool:
        gained = bool(new.calls) or new.content.strip() != old.content.strip()
        return gained and all(call.complete for call in new.calls)

    return accepts


def _stopped_without_a_call(state: TurnState) -> bool:
    """Where the request demands a call or a format, such a turn is mended instead."""
    chat, text = state.chat, state.text
    free = chat.choice.mode != "required" and chat.answer_schema is None
    return state.verified and free and text.reason == "stop" and not text.calls
