"""Everything that a generation needs, as a pure value."""

from typing import Any

from msgspec import Struct

from proxy.chat import Chat
from proxy.constraints.constraint import Constraint, Support, constrain
from proxy.parsing.turn import Start
from proxy.prompting.prompter import Prompter


class Plan(Struct, frozen=True, kw_only=True):
    prompt: str  # ends with the constraint's prefill
    start: Start = Start.TURN
    guarded: bool = False
    constraint: Constraint = Constraint()
    preserved: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    sampling: dict[str, Any] = {}
    top_logprobs: int | None = None


def make_plan(chat: Chat, prompter: Prompter, support: Support) -> Plan:
    prompt = prompter.render(chat)
    constraint = constrain(chat, prompter.format, prompt.start, prompter.thinks, support)
    return Plan(
        prompt=prompt.text + constraint.prefill,
        start=prompt.start,
        guarded=prompt.guarded,
        constraint=constraint,
        preserved=prompter.preserved,
        stops=prompter.stops,
        sampling=chat.sampling,
        top_logprobs=chat.top_logprobs,
    )
