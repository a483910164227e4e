"""The rules that let the model go on when its turn has ended without an answer."""

from functools import partial

from msgspec.structs import replace

from toolcall_proxy.core.completion import Constraint
from toolcall_proxy.generation.actions import MAX_RETRIES, Continue, Retry, Stop, TurnState
from toolcall_proxy.generation.continuation import open_reasoning_closer
from toolcall_proxy.generation.output import TurnOutput

MAX_RESUMES = 2

_NOTE = "Your turn ended with neither an answer nor a tool call. Please go on."


def resume(state: TurnState) -> Continue | None:
    """Go on after the backend's stream has broken."""
    last = state.transcript[-1]
    if not isinstance(last.action, Continue) or sum(one.error is not None for one in state.transcript) > MAX_RESUMES:
        return None
    # A grammar would begin at its root, knowing nothing of the text so far.
    constraint = Constraint() if last.streamed_tokens else replace(last.action.constraint, assistant_prefix="")
    return Continue(cause="resume", fault=len(state.transcript), keep=state.output.length, constraint=constraint)


def forbidden_call(state: TurnState) -> Continue | Stop | None:
    """Let a model answer in text after it has begun a call under `tool_choice: "none"`.

    Such a request keeps its tools in the prompt for the sake of the prefix cache. This rule gives that prefix up: every
    later generation of the turn has a prompt without tools.
    """
    if (keep := state.output.forbidden_call_at) is None:
        return None
    is_cut = state.output.reason == "length" or state.tokens_left <= 0
    if is_cut or state.attempts("forbidden_call") >= MAX_RETRIES:
        return Stop(cause="forbidden_call", keep=keep, reason="length" if is_cut else "stop", gives_up=True)
    return Continue(cause="forbidden_call", keep=keep, add=open_reasoning_closer(state, keep))


def empty_turn(state: TurnState) -> Retry | None:
    """Under verified delivery, ask the model to go on after an empty turn. It is never forced to call.

    Such a turn has no call, and either has no content or ends in the remains of a call, such as stray closers.
    """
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
