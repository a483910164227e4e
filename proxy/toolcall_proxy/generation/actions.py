"""The three actions by which a rule changes the course of a turn. Old text is only ever kept as a prefix."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from msgspec.structs import replace

from toolcall_proxy.core.completion import Constraint
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.core.events import Cause, FinishReason, InterventionRecord, Usage
from toolcall_proxy.generation.output import TurnOutput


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

    accepts: Callable[[TurnOutput], bool]
    add: str = ""
    constraint: Constraint = field(default_factory=Constraint)
    is_futile: Callable[[TurnOutput], bool] | None = None  # Whether the unfinished copy can no longer be accepted.
    note: str = ""  # A user message that only the prompt gets, after `add`.
    overrides_sent: bool = False  # If the new text contradicts what a stream has sent, the stream is to fail.


@dataclass(frozen=True, kw_only=True)
class Stop(_Action):
    """End the turn without asking the model."""

    reason: FinishReason


Action = Continue | Retry | Stop


# MERGED generation.transcript: The generations of one turn: why each was made, what it wrote, and what it cost.


@dataclass(slots=True)
class Generation:
    """One stream from the backend. An intervention that ends the turn has one too, with no stream."""

    action: Action
    room: int  # the tokens that it may write
    capped: bool = False  # the room is only what the backend can keep to a schema, so the turn goes on after it
    events: int = 0  # those of the stream that had text
    reasoning_events: int = 0
    finish: FinishReason | None = None  # None if the stream was not read to its end
    usage: Usage | None = None
    error: RequestError | None = None
    written: str = ""  # what takes the place of the old text after the action's `keep`
    kept: bool = True  # a try is kept only once it is accepted

    @property
    def tokens(self) -> int:
        return self.usage.completion if self.usage else self.events

    @property
    def helped(self) -> bool:
        return self.kept and not self.error


class Transcript(list[Generation]):
    raw = ""  # the turn's text, once its loop is over
    reason: FinishReason | None = None  # how that text ended; None if it was not read to its end
    without_generation: tuple[
        InterventionRecord, ...
    ] = ()  # for names that were respelled, and invalid calls that went out
    prompt_tokens = 0  # stands in for a count that the first generation did not bring

    @property
    def tokens(self) -> int:
        return sum(one.tokens for one in self)

    @property
    def usage(self) -> Usage:
        first = self[0].usage or Usage(self.prompt_tokens)
        # An event may hold several tokens, so reasoning gets its share of the backend's own count.
        reasoning = sum(one.tokens * one.reasoning_events // one.events for one in self if one.events)
        return Usage(first.prompt, self.tokens, first.cached, reasoning)

    @property
    def intervention_records(self) -> tuple[InterventionRecord, ...]:
        """One for each fault, with the outcome of its last try and the tokens of them all."""
        intervention_records: dict[tuple[Cause, Hashable], InterventionRecord] = {}
        for one in self:
            if cause := one.action.cause:
                earlier = intervention_records.get((cause, one.action.fault))
                tokens = one.tokens + (earlier.tokens if earlier else 0)
                intervention_records[cause, one.action.fault] = InterventionRecord(
                    cause, "helped" if one.helped else "failed", tokens
                )
        return *intervention_records.values(), *self.without_generation


# MERGED generation.stats: What a request came to, for its log line, the metrics and a capture.


@dataclass(slots=True)
class RequestStats:
    request_id: str
    first_token_at: float | None = None
    finish: FinishReason | None = None
    calls: int = 0
    repairs: Counter[str] = field(default_factory=Counter)
    turns: list[Transcript] = field(default_factory=list)  # one for each choice

    @property
    def usage(self) -> Usage:
        """Of all choices, also of one that failed. The prompt counts once."""
        usages = [turn.usage for turn in self.turns if turn]
        most = max(usages, key=lambda usage: usage.prompt, default=Usage())
        return replace(most, completion=sum(usage.completion for usage in usages))

    @property
    def intervention_records(self) -> list[InterventionRecord]:
        return [intervention for turn in self.turns for intervention in turn.intervention_records]

    @property
    def causes(self) -> list[str]:
        """Of the generations beyond each choice's first."""
        actions = (generation.action for turn in self.turns for generation in turn)
        return [action.cause for action in actions if action.cause and not isinstance(action, Stop)]

    @property
    def cached_share(self) -> float | None:
        """Of the prompt's tokens, where the backend tells."""
        usage = self.usage
        return usage.cached / usage.prompt if usage.cached is not None and usage.prompt else None
