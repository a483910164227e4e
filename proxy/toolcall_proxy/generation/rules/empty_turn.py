"""Lets a model go on that has stopped with neither content nor a call, under verified delivery. It is never forced."""

from toolcall_proxy.generation.actions import Retry
from toolcall_proxy.generation.continuation import open_reasoning_closer
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.generation.state import MAX_RETRIES, TurnState

_NOTE = "Your turn ended with neither an answer nor a tool call. Please go on."


def empty_turn(state: TurnState) -> Retry | None:
    chat, format, output = state.chat, state.format, state.output
    # Where the request demands a call or a format, the retry rule deals with such a turn.
    demands = chat.choice.mode == "required" or chat.answer_schema is not None
    is_empty = output.reason == "stop" and not output.calls and not output.content.strip()
    if not state.verified or demands or not is_empty or chat.continue_final_message:
        return None
    keep = output.open_length
    add = open_reasoning_closer(state, keep)
    if add and not state.attempts("unfinished_thought"):
        return Retry(cause="unfinished_thought", keep=keep, add=add, accepts=_is_an_answer)
    if state.attempts("unfinished_thought") + state.attempts("empty_answer") >= MAX_RETRIES:
        return None
    if format.channels and not add and keep and not output.raw.endswith(format.message_start, 0, keep):
        add = format.message_start
    return Retry(cause="empty_answer", keep=keep, add=add, note=_NOTE, accepts=_is_an_answer)


def _is_an_answer(output: TurnOutput) -> bool:
    """A call that cannot be read would turn an empty answer into an error, so it is no gain."""
    return bool(output.calls or output.content.strip()) and all(call.complete for call in output.calls)
