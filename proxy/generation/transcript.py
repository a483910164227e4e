"""The generations of one turn: what they wrote, and what they cost."""

from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from proxy.core.chat import RawTurn
from proxy.core.events import FinishReason, Usage
from proxy.generation.segments import Segment
from proxy.prompting.replay import own_markers
from proxy.templates.profile import Profile


@dataclass(slots=True)
class Generation:
    """One stream from the backend."""

    segment: Segment
    pieces: list[str] = field(default_factory=list)  # the model's text
    reasoning: int = 0  # how many of them
    finish: FinishReason | None = None  # None if it was not read to its end
    usage: Usage | None = None

    @property
    def tokens(self) -> int:
        return self.usage.completion if self.usage else len(self.pieces)

    @property
    def suffix(self) -> str:
        return self.segment.constraint.suffix if self.finish == "stop" else ""

    @property
    def raw(self) -> str:
        """What the parser read."""
        return self.segment.constraint.prefill + "".join(self.pieces) + self.suffix


class Transcript(list[Generation]):
    @property
    def tokens(self) -> int:
        return sum(one.tokens for one in self)

    @property
    def last_try(self) -> str:
        return self._try_from(max(at for at, one in enumerate(self) if one.segment.start))

    def written(self, call_ids: list[str]) -> RawTurn:
        """The try whose reasoning and text the client saw."""
        starts = {at: one.segment.start for at, one in enumerate(self) if one.segment.start}
        shown = max(at for at in starts if not self[at].segment.quiet)
        whole = len(starts) == 1 and self[-1].finish == "stop"
        return RawTurn(self._try_from(shown), starts[shown], tuple(call_ids), whole)

    def _try_from(self, at: int) -> str:
        reading_on = takewhile(lambda one: not one.segment.start, self[at + 1 :])
        return "".join(one.raw for one in (self[at], *reading_on))

    def usage(self, prompt: int) -> Usage:
        """`prompt` stands in for a count that the first generation did not bring."""
        first = self[0].usage or Usage(prompt)
        # An event may hold several tokens, so reasoning gets its share of the backend's own count.
        reasoning = sum(one.tokens * one.reasoning // len(one.pieces) for one in self if one.pieces)
        return Usage(first.prompt, self.tokens, first.cached, reasoning)

    def continuation(self, profile: Profile) -> str:
        """What the last generation's prompt adds to the first one's. The model's text must not forge a turn either."""
        markers, text, said = own_markers(profile.format), "", ""
        for before, generation in pairwise(self):
            said += "".join(before.pieces) + before.suffix
            if bridge := generation.segment.bridge:  # it writes the end-of-turn token, which some engines have sent
                said = next((said.removesuffix(end) for end in profile.format.end if said.endswith(end)), said)
                text, said = text + profile.guard.quote(said, markers) + bridge, ""
            said += generation.segment.constraint.prefill
        return text + profile.guard.quote(said, markers)
