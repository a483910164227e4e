"""The rules that may intervene in a turn. Each is a pure function of its state, which gives an Intervention or None."""

from proxy.core.chat import InterventionName
from proxy.generation.intervention import Intervention, allows
from proxy.generation.mending import mend
from proxy.generation.rules.loops import call_flood, repeated_call, text_loop
from proxy.generation.rules.nudges import announced_step, empty_turn
from proxy.generation.rules.resuming import resume
from proxy.generation.rules.thinking import thinking_loop
from proxy.generation.state import Rule, TurnState

Rules = list[tuple[InterventionName, Rule]]

# The thinking budget watches too, but after each token of reasoning.
_WHILE_WRITING: Rules = [("loop", thinking_loop), ("loop", call_flood), ("loop", text_loop)]
_UNFINISHED: Rules = [("resume", resume)]
_FINISHED: Rules = [
    ("loop", call_flood),
    ("loop", repeated_call),
    ("mend", mend),
    ("nudge", empty_turn),
    ("nudge", announced_step),
]


def while_writing(state: TurnState) -> Intervention | None:
    return _first(_WHILE_WRITING, state)


def after_generation(state: TurnState) -> Intervention | None:
    if not state.text.finish:
        return _first(_UNFINISHED, state)
    return None if state.text.finish.reason == "length" else _first(_FINISHED, state)


def _first(rules: Rules, state: TurnState) -> Intervention | None:
    return next((step for name, rule in rules if allows(state.chat, name) and (step := rule(state))), None)
