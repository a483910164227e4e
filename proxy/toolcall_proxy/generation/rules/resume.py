"""Goes on after a backend's stream has broken."""

from msgspec.structs import replace

from toolcall_proxy.core.completion import Constraint
from toolcall_proxy.generation.actions import Continue
from toolcall_proxy.generation.state import TurnState

MAX_RESUMES = 2


def resume(state: TurnState) -> Continue | None:
    last = state.transcript[-1]
    if not isinstance(last.action, Continue) or sum(one.error is not None for one in state.transcript) > MAX_RESUMES:
        return None
    # A grammar would begin at its root, knowing nothing of the text so far.
    constraint = Constraint() if last.streamed_tokens else replace(last.action.constraint, assistant_prefix="")
    return Continue(cause="resume", fault=len(state.transcript), keep=state.output.length, constraint=constraint)
