"""Mending a bad call or answer: the prompt goes back to the start of the faulty part, and the model writes only that.

Shown its own bad call, a model copies it. So it is never shown one, and all that was sound stays as it was written.
"""

from proxy.generation.guarantees import is_forbidden
from proxy.generation.intervention import Intervention
from proxy.generation.mending.answers import rewrite_answer
from proxy.generation.mending.doubtful import rewrite_doubtful
from proxy.generation.mending.malformed import rewrite_malformed
from proxy.generation.mending.misfits import rewrite_misfit
from proxy.generation.mending.names import rewrite_name
from proxy.generation.state import TurnState


def mend(state: TurnState) -> Intervention | None:
    """The try for the first fault that has one left."""
    steps = (_mend_call(state, index) for index in range(state.delivery.calls_passed, len(state.text.calls)))
    return next(filter(None, steps), None) or rewrite_answer(state)


def _mend_call(state: TurnState, index: int) -> Intervention | None:
    call = state.text.calls[index]
    if call.state == "malformed":
        return rewrite_malformed(state, index)
    unknown = state.verified and all(tool.name != call.name for tool in state.chat.offered_tools)
    if call.complete and (unknown or is_forbidden(state.chat, call.name)):
        return rewrite_name(state, index)
    return (rewrite_doubtful(state, index) if call.doubtful else None) or rewrite_misfit(state, index)
