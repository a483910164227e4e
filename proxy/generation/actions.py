"""The three actions by which a rule changes the course of a turn. Old text is only ever kept as a prefix."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from proxy.core.events import Cause, FinishReason
from proxy.core.plan import Constraint
from proxy.generation.text import TurnText


@dataclass(frozen=True, kw_only=True)
class _Action:
    cause: Cause | None  # None for a turn's first generation.
    fault: Hashable = None  # Tells apart the faults that have the same cause.
    keep: int  # How many characters of the turn's text stay.


@dataclass(frozen=True, kw_only=True)
class Continue(_Action):
    """Let the model write on at the end of the text. What it writes streams to the client."""

    add: str = ""  # What the proxy writes first. The constraint's own prefix follows it.
    constraint: Constraint = field(default_factory=Constraint)


@dataclass(frozen=True, kw_only=True)
class Retry(_Action):
    """Let the model write the rest of the turn into a copy, which replaces the text only if `accepts` says so."""

    accepts: Callable[[TurnText], bool]
    add: str = ""
    constraint: Constraint = field(default_factory=Constraint)
    is_futile: Callable[[TurnText], bool] | None = None  # Whether the unfinished copy can no longer be accepted.
    note: str = ""  # A user message that only the prompt gets, after `add`.
    overrides_sent: bool = False  # If the new text contradicts what a stream has sent, the stream is to fail.


@dataclass(frozen=True, kw_only=True)
class Stop(_Action):
    """End the turn without asking the model."""

    reason: FinishReason


Action = Continue | Retry | Stop
