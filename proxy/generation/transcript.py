"""The generations of one turn: why each was made, what it wrote, and what it cost."""

from collections.abc import Hashable
from dataclasses import dataclass

from proxy.core.errors import RequestError
from proxy.core.events import Cause, FinishReason, Receipt, Usage
from proxy.generation.intervention import Intervention


@dataclass(slots=True)
class Generation:
    """One stream from the backend. An intervention that ends the turn has one too, with no stream."""

    step: Intervention
    room: int  # the tokens that it may write
    capped: bool = False  # the room is only what the backend can keep to a schema, so the turn goes on after it
    events: int = 0  # those of the stream that had text
    reasoning_events: int = 0
    finish: FinishReason | None = None  # None if the stream was not read to its end
    usage: Usage | None = None
    error: RequestError | None = None
    written: str = ""  # what takes the place of the old text between the step's `keep` and `resume`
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
            if cause := one.step.cause:
                earlier = receipts.get((cause, one.step.fault))
                tokens = one.tokens + (earlier.tokens if earlier else 0)
                receipts[cause, one.step.fault] = Receipt(cause, "helped" if one.helped else "failed", tokens)
        return tuple(receipts.values())
