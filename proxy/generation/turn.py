"""The loop that writes one answer: open a stream, feed the text, decide what comes next."""

from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Protocol, TypeVar

from proxy.core.delta import Delta
from proxy.core.errors import OVERFLOW, Outage, RequestError, StreamBroken
from proxy.core.events import Event, Finish, Repair
from proxy.core.pacing import Compute
from proxy.core.plan import Plan
from proxy.generation.delivery import Delivery
from proxy.generation.feeding import Feeder
from proxy.generation.guarantees import Validator
from proxy.generation.intervention import Intervention
from proxy.generation.logprobs import PendingLogprobs
from proxy.generation.planning import plan_for
from proxy.generation.rules import after_generation
from proxy.generation.state import Limits, TurnState
from proxy.generation.stats import RequestStats
from proxy.generation.text import TurnText
from proxy.generation.transcript import Transcript
from proxy.library.prompt import Prompt
from proxy.templates.guard import JOINER

# A choice's index and the events of one read from the backend, which is not read on until they are taken.
Batch = tuple[int, list[Event]]
Batches = AsyncGenerator[Batch]
T = TypeVar("T")

MAX_GENERATIONS = 32


class DeltaStream(Protocol):
    async def read(self) -> list[Delta]:
        """The deltas that have come. An empty list is the end."""

    async def aclose(self) -> None: ...


class Turn:
    def __init__(self, prompt: Prompt, limits: Limits, stats: RequestStats, compute: Compute, choice: int = 0) -> None:
        text = TurnText(prompt, guarded=prompt.plan.guarded)
        self.state = TurnState(prompt, limits, text, Transcript(), Delivery(prompt.chat, text))
        self._stats, self._compute, self._choice = stats, compute, choice
        self._validator = Validator(prompt.chat, stats.request_id, stats.repairs)
        self._logprobs = PendingLogprobs(prompt.plan.top_logprobs)
        self._repairs = Counter[str]()
        stats.turns.append(self.state.transcript)

    async def run(
        self, open_stream: Callable[[Plan], Awaitable[DeltaStream]], finish: Callable[[TurnState], Awaitable[Finish]]
    ) -> Batches:
        """Yields what the client gets of each read from the backend, then all that was held, then `finish`'s result."""
        state = self.state
        step: Intervention | None = Intervention(cause=None, keep=0, constraint=state.prompt.plan.constraint)
        try:
            while step:
                feeder = Feeder(state, step, await self._text_for(step), self._logprobs)
                try:
                    if not step.finish:
                        async with aclosing(await open_stream(await self._plan(feeder))) as stream:
                            while feeder.feed(await stream.read()):
                                if len(state.text.calls) > state.text.calls_checked:
                                    await self._validator.check(state.text)
                                events = state.delivery.release()
                                yield self._choice, self._logprobs.take() + events if events else events
                except RequestError as error:
                    feeder.generation.error = error
                await self._conclude(feeder)
                step = await self._decide(feeder)
            events, failure = state.delivery.settle(state.text)
            if events := self._logprobs.take() + events:
                yield self._choice, events
            if failure:
                raise failure
        finally:
            feeder.note_written()
            state.transcript.raw, state.transcript.reason = state.text.raw, state.text.reason
            self._count_repairs()
            self._stats.repairs.update(self._repairs)
            self._stats.calls += len(state.delivery.call_ids)
        yield self._choice, [await finish(state)]

    async def _text_for(self, step: Intervention) -> TurnText:
        text = self.state.text
        return text if step.live else await self._compute(partial(text.version, text.raw[: step.keep], locate=True))

    async def _attempt(self, work: Callable[[], T]) -> T | None:
        """Parsing a text again may take long. If it takes too long, the answer stays as it was."""
        with suppress(RequestError):
            return await self._compute(work)
        return None

    async def _plan(self, feeder: Feeder) -> Plan:
        plan = partial(plan_for, self.state, feeder.generation)
        if not feeder.generation.step.cause:
            return plan()
        planned = await self._compute(plan)
        if JOINER in planned.prompt:
            self.state.text.restore_tokens()
            feeder.text.restore_tokens()
        return planned

    async def _conclude(self, feeder: Feeder) -> None:
        """Take the new version of the text, if there is one and its rule accepts it."""
        state, generation, step = self.state, feeder.generation, feeder.generation.step
        feeder.note_written()
        text = state.text if step.live else await self._attempt(feeder.result)
        if text:
            await self._validator.check(text)
        if text is state.text:
            return
        fits = text and (step.overrides_sent or state.delivery.unsent(text) is not None)
        generation.kept = bool(text and fits and (not step.accepts or step.accepts(text)))
        if text and generation.kept:
            self._count_repairs()
            resume = state.text.length if step.resume is None else step.resume
            self._logprobs.splice(step.keep, resume, len(generation.written), feeder.logprobs)
            state.text = text

    async def _decide(self, feeder: Feeder) -> Intervention | None:
        """The next step. Raises the backend's error if the text is unfinished and nothing lets it go on."""
        state, error = self.state, feeder.generation.error
        refused = error and not isinstance(error, StreamBroken)
        step = feeder.interruption or (None if refused else await self._attempt(partial(after_generation, state)))
        if step and not step.finish and (state.tokens_left <= 0 or len(state.transcript) >= MAX_GENERATIONS):
            step = error = None
        if not state.text.finish and (not step or step.accepts):
            if error and (error.code != OVERFLOW or len(state.transcript) == 1 or state.chat.agent_mode):
                # A backend that has not come back says less than the break that it caused.
                breaks = (one.error for one in state.transcript if isinstance(one.error, StreamBroken))
                raise next(breaks, error) if isinstance(error, Outage) else error
            state.text.end("length")
            await self._validator.check(state.text)
        return step

    def _count_repairs(self) -> None:
        """A slip counts once, however many versions of the text hold it."""
        self._repairs |= Counter(event.kind for event in self.state.text.events if type(event) is Repair)
