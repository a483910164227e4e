"""Going on after a backend's stream has broken."""

from msgspec.structs import replace

from proxy.core.plan import Constraint
from proxy.generation.intervention import Intervention
from proxy.generation.state import TurnState

MAX_RESUMES = 2


def resume(state: TurnState) -> Intervention | None:
    last = state.transcript[-1]
    if sum(one.error is not None for one in state.transcript) > MAX_RESUMES:
        return None
    # A grammar would begin at its root, knowing nothing of the text so far.
    constraint = Constraint() if last.events else replace(last.step.constraint, prefill="")
    return Intervention(cause="resume", fault=len(state.transcript), keep=state.text.length, constraint=constraint)
