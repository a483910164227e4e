"""One answer, which may outlive a generation.

A Turn opens no socket. Feed it the stream of its `plan` until that generation is `over`. Then it has its `finish`, or
`advance` makes the next plan.
"""

import secrets
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from proxy.constraints.constraint import constrain
from proxy.core.answers import joined
from proxy.core.chat import Chat
from proxy.core.delta import Delta
from proxy.core.errors import RequestError, half_call_error
from proxy.core.events import (
    Arguments,
    CallAborted,
    CallEnd,
    CallStart,
    Event,
    Finish,
    FinishReason,
    Logprobs,
    Reasoning,
    Repair,
    Text,
)
from proxy.core.pacing import Compute
from proxy.core.plan import Plan, Start, Support
from proxy.generation.asking import ask_again
from proxy.generation.attempt import Attempt
from proxy.generation.checks import Checks
from proxy.generation.drafts import Fault
from proxy.generation.segments import Cause, Segment, reasoning_closer
from proxy.generation.stats import RequestStats
from proxy.generation.thinking import ThinkingLimit
from proxy.generation.transcript import Generation, Transcript
from proxy.generation.verifying import Again, Done, Verdict, Verifier
from proxy.templates.guard import JOINER
from proxy.templates.profile import Profile

MAX_RESUMES = 2
_PIECES = (Text, Reasoning, Arguments)
_NO_LIMIT = 2**63


class Bounds(Struct, frozen=True):
    support: Support
    max_held: int  # characters in the parser
    constrained_tokens: int | None = None  # for which the backend keeps to a schema


class Turn:
    plan: Plan  # of the present generation
    over: bool
    _attempt: Attempt
    _reason: FinishReason
    _reasoning: bool

    def __init__(self, chat: Chat, plan: Plan, profile: Profile, bounds: Bounds, stats: RequestStats) -> None:
        self._chat, self._first, self._profile, self._bounds, self._stats = chat, plan, profile, bounds, stats
        self._checks = Checks(chat, stats) if Checks.needed(chat) else None
        self._verifier = Verifier(chat, self._checks) if self._checks else None
        self._thinking, self._resumes = ThinkingLimit(chat.thinking_budget), 0
        self._next: Again | Cause = "resume"  # what follows a generation that is over
        self._unsent: list[Event] = []  # those of a prefill, which wait until the backend has taken the request
        self._unheld = 0  # so much more text cannot take the parser past its limit, which spares asking it
        self.transcript = Transcript()
        self.finish: Finish | None = None
        self.call_ids: list[str] = []  # of the complete ones
        self._open_id = ""
        stats.turns.append(self.transcript)
        self._begin(Segment(None, plan.constraint, start=plan.start))

    async def feed(self, deltas: list[Delta]) -> list[Event]:
        """No deltas means the end of the stream. Raises RequestError for a guarantee that is broken for good."""
        if not deltas:
            return await self._stream_ended()
        generation, parser = self._generation, self._attempt.parser
        events, self._unsent = self._unsent, []
        for delta in deltas:
            text = delta.text
            if text and len(generation.pieces) >= self._room:  # some engines overshoot
                return await self._passed(events + parser.finish("length"))
            if delta.logprobs and (wanted := self.plan.top_logprobs) is not None:
                events.append(Logprobs([one.entry(wanted) for one in delta.logprobs]))
            if delta.finish or delta.usage:
                self._reason, generation.usage = delta.finish or self._reason, delta.usage or generation.usage
            if text:
                generation.pieces.append(text)
                self._unheld -= len(text)
                events += parser.feed(text)
                if (self._reasoning or parser.reasoning) and self._thought_enough(delta):
                    break
        if self._unheld < 0:
            self._unheld = self._bounds.max_held - parser.held
        if self._unheld < 0:
            events += parser.finish("length")
        elif self._attempt.plain and len(events) == 1 and type(events[0]) in _PIECES:  # the usual token
            return events
        return await self._passed(events)

    async def cut(self) -> list[Event]:
        """End the answer as the length limit would."""
        return await self._passed(self._unsent + self._attempt.parser.finish("length"))

    def resumes(self) -> bool:
        """The stream has broken. Whether to go on."""
        self._resumes += 1
        self._next = "resume"
        return self._resumes <= MAX_RESUMES

    async def advance(self, compute: Compute) -> list[Event]:
        """Make the next plan. With no room left for one, give the answer's last events."""
        if self._left <= 0:
            return await self.cut()
        if isinstance(step := self._next, Again):
            segment = await compute(partial(ask_again, step, self._chat, self._profile, self._bounds.support))
        elif step != "resume":
            segment = await compute(partial(self._past_reasoning, step))
        elif self._generation.pieces:  # a grammar would begin at its root, knowing nothing of the text so far
            segment = Segment(step)
        else:
            segment = Segment(step, replace(self.plan.constraint, prefill=""))
        self._begin(segment)
        return []

    @property
    def _left(self) -> int:
        return int(self._first.sampling.get("max_tokens", _NO_LIMIT)) - self.transcript.tokens

    def _begin(self, segment: Segment) -> None:
        first, later = self._first, bool(self.transcript)
        self._generation, self._room, self.over = Generation(segment), self._left, False
        self._reason = "length"
        self.transcript.append(self._generation)
        added = self.transcript.continuation(self._profile) if later else ""
        self.plan = replace(
            first, prompt=first.prompt + added, constraint=segment.constraint, sampling=self._sampling()
        )
        if segment.start:
            self._attempt = Attempt(
                self._chat, self._profile, segment.start, self._checks, retry=later, quiet=segment.quiet
            )
        if first.guarded or JOINER in added:
            self._attempt.restore_tokens()
        self._unsent += self._attempt.parser.feed(segment.constraint.prefill)
        self._reasoning = self._attempt.parser.reasoning

    def _sampling(self) -> dict[str, object]:
        sampling, cap = dict(self._first.sampling), self._cap
        if cap or "max_tokens" in sampling:
            sampling["max_tokens"] = max(1, cap or self._room)  # with 0, the prompt is still read and cached
        if len(self.transcript) > 1:
            sampling.pop("min_tokens", None)
        return sampling

    @property
    def _cap(self) -> int | None:
        """Where the backend would lose its place in the schema, the answer is resumed without one."""
        cap = self._bounds.constrained_tokens
        return cap if cap and self._generation.segment.constraint.schema and cap < self._room else None

    async def _stream_ended(self) -> list[Event]:
        generation, parser = self._generation, self._attempt.parser
        generation.finish = self._reason
        if generation.finish == "length" and (cap := self._cap) and generation.tokens >= cap:
            self.over, self._next = True, "resume"
            return []
        return await self._passed(parser.feed(generation.suffix) + parser.finish(generation.finish))

    def _thought_enough(self, delta: Delta) -> bool:
        """Counts a token of reasoning. What may be a call is first let finish."""
        parser = self._attempt.parser
        self._generation.reasoning += 1
        self._thinking.add(delta.text)
        self._reasoning = parser.reasoning
        if self._reasoning and not parser.held and (cause := self._thinking.verdict()):
            self.over, self._next = True, cause
        return self.over

    def _past_reasoning(self, cause: Cause) -> Segment:
        format = self._profile.format
        closer = reasoning_closer(format, self.plan.prompt + "".join(self._generation.pieces))
        constraint = constrain(self._chat, format, Start.AFTER_REASONING, False, self._bounds.support)
        return Segment(cause, replace(constraint, prefill=closer + constraint.prefill))

    async def _passed(self, events: list[Event]) -> list[Event]:
        """From the parser's events to the client's."""
        events, gate = await self._attempt.filtered(events), self._attempt.gate
        if gate and gate.broken:
            raise _error(gate.broken)
        if len(events) == 1 and type(events[0]) in _PIECES:
            return events
        if events and type(finish := events[-1]) is Finish:
            events = events[:-1] + await self._judged(finish)
        for at, event in enumerate(events):
            if type(event) is CallStart:
                self._open_id = secrets.token_hex(12)
                events[at] = CallStart(event.name, self._open_id)
            elif type(event) is CallAborted:
                raise half_call_error(cut=event.cut, after_a_call=bool(self.call_ids))
            elif type(event) is CallEnd:
                self.call_ids.append(self._open_id)
                self._stats.calls += 1
        self._stats.repairs.update(event.kind for event in events if type(event) is Repair)
        return joined(event for event in events if type(event) is not Repair)

    async def _judged(self, finish: Finish) -> list[Event]:
        """The try has ended. Gives what was held until now."""
        self.over, gate = True, self._attempt.gate
        verdict: Verdict = Done([], finish)
        if self._verifier and gate:
            verdict = await self._verifier.judge(gate, finish, self.transcript.last_try, has_room=self._left > 0)
        if isinstance(verdict, Fault):
            raise _error(verdict)
        if isinstance(verdict, Again):
            self._next = verdict
            return []
        self.finish = verdict.finish
        return verdict.events


def _error(fault: Fault) -> RequestError:
    """A 502, since the fault lies behind the proxy and another request may succeed."""
    return RequestError(f"The model failed: {fault.message}", status=502, code=fault.code)
