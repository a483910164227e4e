"""Lets a model go on that has stopped without an answer, under verified delivery. It is never forced.

Such a turn has no call, and either has no content or ends in the remains of a call, such as closers that close nothing.
"""

from functools import partial

from toolcall_proxy.generation.actions import Retry
from toolcall_proxy.generation.continuation import open_reasoning_closer
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.generation.state import MAX_RETRIES, TurnState

_NOTE = "Your turn ended with neither an answer nor a tool call. Please go on."


def empty_turn(state: TurnState) -> Retry | None:
    chat, format, output = state.chat, state.format, state.output
    # Where the request demands a call or a format, the retry rule deals with such a turn.
    demands = chat.choice.mode == "required" or chat.answer_schema is not None
    if not state.verified or demands or chat.continue_final_message or output.reason != "stop" or output.calls:
        return None
    remains_start = output.parser.remains_start
    if remains_start is None and output.content.strip():
        return None
    keep = output.open_length if remains_start is None else remains_start
    kept = output.raw[:keep]
    if remains_start is None:
        content, add = "", open_reasoning_closer(state, keep)
    else:
        content, add = output.finished_version(kept, "stop").content.strip(), ""
    accepts = partial(_is_an_answer, kept_content=content)
    if add and not state.attempts("unfinished_thought"):
        return Retry(cause="unfinished_thought", keep=keep, add=add, accepts=accepts)
    if state.attempts("unfinished_thought") + state.attempts("empty_answer") >= MAX_RETRIES:
        return None
    if format.channels and not add and keep and not kept.endswith(format.message_start):
        add = format.message_start
    elif content and not kept.endswith("\n"):  # What the model writes next begins a line of its own.
        add = "\n"
    return Retry(cause="empty_answer", keep=keep, add=add, note=_NOTE, accepts=accepts)


def _is_an_answer(output: TurnOutput, kept_content: str) -> bool:
    """A call that cannot be read would turn an empty answer into an error, so it is no gain."""
    if output.calls:
        return all(call.complete for call in output.calls)
    return output.parser.remains_start is None and output.content.strip() != kept_content
