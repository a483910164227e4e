"""The loop that writes one answer: open a stream, feed the text, decide what comes next."""

from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Protocol, TypeVar

from toolcall_proxy.core.completion import CompletionRequest, Delta
from toolcall_proxy.core.cpu_budget import Compute
from toolcall_proxy.core.errors import OVERFLOW, Outage, RequestError, StreamBroken
from toolcall_proxy.core.events import Event, Finish, Repair
from toolcall_proxy.generation.actions import Action, Continue, Generation, RequestStats, Retry, Stop, Transcript
from toolcall_proxy.generation.continuation import completion_for
from toolcall_proxy.generation.feeding import Feeder
from toolcall_proxy.generation.holdback import Delivery
from toolcall_proxy.generation.logprobs import PendingLogprobs
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.generation.rules import after_generation
from toolcall_proxy.generation.state import Limits, TurnState
from toolcall_proxy.generation.validation import Validator, reports_of
from toolcall_proxy.library.prompt import Prompt
from toolcall_proxy.templates.escaping import JOINER

# A choice's index and the events of one read from the backend, which is not read on until they are taken.
ChoiceEvents = tuple[int, list[Event]]
EventSource = AsyncGenerator[ChoiceEvents]
T = TypeVar("T")

MAX_GENERATIONS = 32


class DeltaStream(Protocol):
    async def read(self) -> list[Delta]:
        """The deltas that have come. An empty list is the end."""

    async def aclose(self) -> None: ...


class Turn:
    def __init__(self, prompt: Prompt, limits: Limits, stats: RequestStats, compute: Compute, choice: int = 0) -> None:
        text = TurnOutput(prompt, escaped=prompt.completion.escaped)
        self.state = TurnState(prompt, limits, text, Transcript(), Delivery(prompt.chat, text))
        self._stats, self._compute, self._choice = stats, compute, choice
        self._validator = Validator(prompt.chat, stats.request_id, stats.repairs)
        self._logprobs = PendingLogprobs(
            prompt.completion.top_logprobs, hide_reasoning=not prompt.chat.include_reasoning
        )
        self._repairs = Counter[str]()
        stats.turns.append(self.state.transcript)

    async def run(
        self,
        open_stream: Callable[[CompletionRequest], Awaitable[DeltaStream]],
        finish: Callable[[TurnState], Awaitable[Finish]],
    ) -> EventSource:
        """Yields what the client gets of each read from the backend, then all that was held, then `finish`'s result."""
        state = self.state
        action: Action | None = Continue(cause=None, keep=0, constraint=state.prompt.completion.constraint)
        feeder = None
        try:
            while isinstance(action, Continue | Retry) and (text := await self._text_for(action)):
                feeder = Feeder(state, action, text, self._logprobs)
                try:
                    async with aclosing(await open_stream(await self._completion(feeder))) as stream:
                        while feeder.feed(await stream.read()):
                            if len(state.text.calls) > state.text.calls_checked:
                                await self._validator.check(state.text)
                            events = state.delivery.release()
                            yield self._choice, self._logprobs.take(state.text) + events if events else events
                except RequestError as error:
                    feeder.generation.error = error
                await self._conclude(feeder)
                action = await self._decide(feeder)
            if isinstance(action, Stop):
                await self._stop(action)
            events, failure = state.delivery.settle(state.text)
            if events := self._logprobs.take(state.text) + events:
                yield self._choice, events
            if failure:
                raise failure
            state.transcript.without_generation = reports_of(state.chat, state.text)
        finally:
            if feeder:
                feeder.note_written()
            state.transcript.raw, state.transcript.reason = state.text.raw, state.text.reason
            self._count_repairs()
            self._stats.repairs.update(self._repairs)
            self._stats.calls += len(state.delivery.call_ids)
        yield self._choice, [await finish(state)]

    async def _text_for(self, action: Continue | Retry) -> TurnOutput | None:
        text = self.state.text
        if isinstance(action, Continue):
            return text
        return await self._attempt(partial(text.version, text.raw[: action.keep]))

    async def _attempt(self, work: Callable[[], T]) -> T | None:
        """Parsing a text again may take long. If it takes too long, the answer stays as it was."""
        with suppress(RequestError):
            return await self._compute(work)
        return None

    async def _completion(self, feeder: Feeder) -> CompletionRequest:
        completion = partial(completion_for, self.state, feeder.action, feeder.generation)
        if not feeder.action.cause:
            return completion()
        planned = await self._compute(completion)
        if JOINER in planned.prompt:
            self.state.text.restore_tokens()
            feeder.text.restore_tokens()
        return planned

    async def _conclude(self, feeder: Feeder) -> None:
        """Validates what was written. A retry's text replaces the old one if it ended by itself and is accepted."""
        state, action, text = self.state, feeder.action, feeder.text
        feeder.note_written()
        await self._validator.check(text)
        if not isinstance(action, Retry):
            return
        ended = text.finish is not None and text.finish.reason != "length"
        fits = ended and (action.overrides_sent or state.delivery.unsent(text) is not None)
        feeder.generation.kept = fits and bool(await self._attempt(partial(action.accepts, text)))
        state.rejected = text if ended and not feeder.generation.kept else None
        if feeder.generation.kept:
            self._replace_text(text, action.keep, feeder.logprobs)

    async def _decide(self, feeder: Feeder) -> Action | None:
        """The next action. Raises the backend's error if the text is unfinished and nothing lets it go on."""
        state, error = self.state, feeder.generation.error
        refused = error and not isinstance(error, StreamBroken)
        action: Action | None = feeder.interruption
        if not action and not refused:
            action = await self._attempt(partial(after_generation, state))
        is_spent = state.tokens_left <= 0 or len(state.transcript) >= MAX_GENERATIONS
        if isinstance(action, Continue | Retry) and is_spent:
            action = error = None
        if not state.text.finish and not action:
            if error and (error.code != OVERFLOW or len(state.transcript) == 1 or state.chat.agent_mode):
                # If reconnecting failed, report the original stream error, which is more informative.
                breaks = (one.error for one in state.transcript if isinstance(one.error, StreamBroken))
                raise next(breaks, error) if isinstance(error, Outage) else error
            state.text.end("length")
            await self._validator.check(state.text)
        return action

    async def _stop(self, action: Stop) -> None:
        old = self.state.text
        text = await self._attempt(partial(old.finished_version, old.raw[: action.keep], action.reason))
        self.state.transcript.append(Generation(action, room=0, kept=text is not None))
        if text:
            self._replace_text(text, action.keep)
        else:
            old.end("length")
        await self._validator.check(self.state.text)

    def _replace_text(self, text: TurnOutput, keep: int, logprobs: PendingLogprobs | None = None) -> None:
        self._count_repairs()
        self._logprobs.rewind(keep, logprobs)
        self.state.text = text

    def _count_repairs(self) -> None:
        """A slip counts once, however many versions of the text hold it."""
        self._repairs |= Counter(event.kind for event in self.state.text.events if type(event) is Repair)
