"""The generations of one turn: why each was made, what it wrote, and what it cost."""

from collections.abc import Hashable
from dataclasses import dataclass

from proxy.core.errors import RequestError
from proxy.core.events import Cause, FinishReason, Receipt, Usage
from proxy.generation.actions import Action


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
    without_generation: tuple[Receipt, ...] = ()  # for names that were respelled, and invalid calls that went out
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
    def receipts(self) -> tuple[Receipt, ...]:
        """One for each fault, with the outcome of its last try and the tokens of them all."""
        receipts: dict[tuple[Cause, Hashable], Receipt] = {}
        for one in self:
            if cause := one.action.cause:
                earlier = receipts.get((cause, one.action.fault))
                tokens = one.tokens + (earlier.tokens if earlier else 0)
                receipts[cause, one.action.fault] = Receipt(cause, "helped" if one.helped else "failed", tokens)
        return *receipts.values(), *self.without_generation
