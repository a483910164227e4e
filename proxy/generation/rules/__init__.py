"""The rules that may intervene in a turn. Each is a pure function of its state, which gives an Intervention or None."""

from proxy.core.chat import InterventionName
from proxy.generation.intervention import Intervention, allows
from proxy.generation.mending import mend
from proxy.generation.rules.loops import call_flood, repeated_call, text_loop
from proxy.generation.rules.nudges import announced_step, empty_turn
from proxy.generation.rules.resuming import resume
from proxy.generation.state import Rule, TurnState

Rules = list[tuple[InterventionName, Rule]]

# These run after a generation. The two that close reasoning run during one, in feeding.py.
_UNFINISHED: Rules = [("loop", call_flood), ("loop", text_loop), ("resume", resume)]
_CUT: Rules = [("loop", call_flood)]
_FINISHED: Rules = [
    ("loop", call_flood),
    ("loop", repeated_call),
    ("mend", mend),
    ("nudge", empty_turn),
    ("nudge", announced_step),
]


def after_generation(state: TurnState) -> Intervention | None:
    if not state.text.finish:
        return _first(_UNFINISHED, state)
    return _first(_CUT if state.text.finish.reason == "length" else _FINISHED, state)


def _first(rules: Rules, state: TurnState) -> Intervention | None:
    return next((step for name, rule in rules if allows(state.chat, name) and (step := rule(state))), None)
