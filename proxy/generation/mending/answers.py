"""A turn that lacks the call which `tool_choice` demands, or whose answer breaks `response_format`."""

from proxy.constraints.constraint import constrain
from proxy.core.events import Cause
from proxy.core.plan import Start
from proxy.generation.guarantees import is_forbidden
from proxy.generation.intervention import Intervention
from proxy.generation.reasoning import closer_after
from proxy.generation.state import MAX_TRIES, TurnState
from proxy.generation.text import TurnText


def rewrite_answer(state: TurnState) -> Intervention | None:
    """The reasoning stays, and the model answers again under the request's own constraint."""
    chat, text = state.chat, state.text
    forced = chat.choice.mode == "required"
    no_call = forced and (not text.calls or any(one.complete and is_forbidden(chat, one.name) for one in text.calls))
    cause: Cause = "no_call" if no_call else "invalid_answer"
    if not (no_call or text.answer_misfits) or state.delivery.answer_begun or state.tries(cause) >= MAX_TRIES:
        return None
    last = state.tries(cause) == MAX_TRIES - 1
    # A backend that has ignored its grammar twice gets the call's opening written for it.
    support = "nothing" if no_call and last and state.limits.support == "grammar" else state.limits.support
    if (keep := text.spans.reasoning_end) is None:
        keep, add, start = 0, "", state.prompt.plan.start
    else:
        add, start = closer_after(state, text.raw[:keep]), Start.AFTER_REASONING

    def accepts(new: TurnText) -> bool:
        if any(not one.complete or is_forbidden(chat, one.name) for one in new.calls):
            return False
        return bool(new.calls) or not (forced or new.answer_misfits or new.answer_unchecked)

    return Intervention(
        cause=cause,
        keep=keep,
        add=add,
        constraint=constrain(chat, state.format, start, False, support),
        accepts=accepts,
        note=f"Mind the schema of your answer. {text.answer_misfits[0].message}" if last and not no_call else "",
        note_at=keep + len(add),
    )
