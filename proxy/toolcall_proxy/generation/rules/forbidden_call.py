"""Lets a model answer in text that has begun a call under `tool_choice: "none"`.

Such a request keeps its tools in the prompt for the sake of the prefix cache. This rule gives that prefix up: every
later generation of the turn has a prompt without tools.
"""

from toolcall_proxy.generation.actions import Continue, Stop
from toolcall_proxy.generation.continuation import open_reasoning_closer
from toolcall_proxy.generation.state import MAX_RETRIES, TurnState


def forbidden_call(state: TurnState) -> Continue | Stop | None:
    if (keep := state.output.forbidden_call_at) is None:
        return None
    is_cut = state.output.reason == "length" or state.tokens_left <= 0
    if is_cut or state.attempts("forbidden_call") >= MAX_RETRIES:
        return Stop(cause="forbidden_call", keep=keep, reason="length" if is_cut else "stop", gives_up=True)
    return Continue(cause="forbidden_call", keep=keep, add=open_reasoning_closer(state, keep))
