"""The rules that may intervene in a turn. Each is a pure function of the turn's state, and gives an action or None."""

from toolcall_proxy.core.chat import InterventionName
from toolcall_proxy.generation.actions import Action, Rule, TurnState
from toolcall_proxy.generation.rules.retry import retry
from toolcall_proxy.generation.rules.runaways import runaway
from toolcall_proxy.generation.rules.unanswered import empty_turn, forbidden_call, resume

Rules = list[tuple[InterventionName, Rule]]

# These run after a generation. The two rules that close reasoning run during one, in feeding.py.
_UNFINISHED: Rules = [("loop", runaway), ("resume", resume)]
_FINISHED: Rules = [("mend", forbidden_call), ("mend", retry), ("nudge", empty_turn)]


def after_generation(state: TurnState) -> Action | None:
    finish = state.output.finish
    rules = _UNFINISHED if not finish else [] if finish.reason == "length" else _FINISHED
    return next((action for name, rule in rules if state.chat.allows(name) and (action := rule(state))), None)
