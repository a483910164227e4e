"""The one kind of value by which a rule changes the course of a turn."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from proxy.core.chat import Chat, InterventionName
from proxy.core.events import Cause, FinishReason
from proxy.core.plan import Constraint
from proxy.generation.text import TurnText

MISSED = -1  # what `until` gives once the model can no longer write the part that was wanted

Until = Callable[[TurnText], int | None]


def allows(chat: Chat, name: InterventionName) -> bool:
    return chat.interventions is None or name in chat.interventions


@dataclass(frozen=True, kw_only=True)
class Intervention:
    """Keep the text up to here, add this, let the model write on as far as there, then go on with the old text.

    With `accepts` it is a try: the model writes into a copy of the text, which replaces the original only if it is
    accepted. With `finish` it ends the turn, and the model is not asked. Otherwise the text itself grows, and streams.
    """

    cause: Cause | None  # None for a turn's first generation
    fault: Hashable = None  # tells apart the faults that have one cause
    keep: int
    add: str = ""
    constraint: Constraint = field(default_factory=Constraint)  # its prefill follows `add`
    until: Until | None = None  # where the new text is to be cut, once that is known; None lets the model end the turn
    close: str = ""  # written after the cut
    resume: int | None = None  # where the old text goes on after that; None drops the rest of it
    accepts: Callable[[TurnText], bool] | None = None
    finish: FinishReason | None = None
    max_tokens: int | None = None
    note: str = ""  # a message that only the prompt gets
    note_at: int = 0  # where in the text the prompt has it
    overrides_sent: bool = False  # if the new text contradicts what a stream has sent, the stream is to fail

    @property
    def live(self) -> bool:
        """Whether the model writes into the turn's own text, and not into a copy."""
        return not (self.accepts or self.finish)
