"""The loop that writes one choice's answer. It opens no socket itself, so tests drive it with scripted streams."""

from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Protocol, TypeVar

from toolcall_proxy.core.completion import CompletionRequest, Delta
from toolcall_proxy.core.cpu_budget import Compute
from toolcall_proxy.core.errors import OVERFLOW, Outage, RequestError, StreamBroken
from toolcall_proxy.core.events import Event, Finish, Repair
from toolcall_proxy.generation.actions import (
    Action,
    Continue,
    Generation,
    Limits,
    RequestStats,
    Retry,
    Stop,
    Transcript,
    TurnState,
)
from toolcall_proxy.generation.continuation import completion_for
from toolcall_proxy.generation.feeding import Feeder
from toolcall_proxy.generation.holdback import Holdback, PendingLogprobs
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.generation.rules import after_generation
from toolcall_proxy.generation.validation import Validator, report_calls
from toolcall_proxy.library.prompt import Prompt

# A choice's index, and the events from one read of the backend. The backend is not read again until they are taken.
ChoiceEvents = tuple[int, list[Event]]
EventSource = AsyncGenerator[ChoiceEvents]
T = TypeVar("T")

MAX_GENERATIONS = 32


class DeltaStream(Protocol):
    async def read(self) -> list[Delta]:
        """Return the deltas that have arrived. An empty list means the end of the stream."""

    async def aclose(self) -> None: ...


class Turn:
    """`build` makes each generation's request. The replay of a capture passes its own, since it has no template."""

    def __init__(
        self,
        prompt: Prompt,
        limits: Limits,
        stats: RequestStats,
        compute: Compute,
        choice: int = 0,
        build: Callable[[TurnState, Continue | Retry, Generation], CompletionRequest] = completion_for,
    ) -> None:
        chat, output = prompt.chat, TurnOutput(prompt, escaped=prompt.completion.escaped)
        self.state = TurnState(prompt, limits, output, Transcript(), Holdback(chat, output))
        self._stats, self._compute, self._choice, self._build = stats, compute, choice, build
        self._validator = Validator(chat, stats.request_id, stats.repairs)
        self._logprobs = PendingLogprobs(
            prompt.completion.top_logprobs, hide_reasoning=not chat.include_reasoning, hide_calls=chat.forbids_calls
        )
        self._repairs = Counter[str]()
        self._feeder: Feeder | None = None
        stats.turns.append(self.state.transcript)

    async def run(
        self,
        open_stream: Callable[[CompletionRequest], Awaitable[DeltaStream]],
        finish: Callable[[TurnState], Awaitable[Finish]],
    ) -> EventSource:
        """Yield the events that may be sent after each read, then those that were held, then the result of `finish`."""
        state, logprobs = self.state, self._logprobs
        action: Action | None = Continue(cause=None, keep=0, constraint=state.prompt.completion.constraint)
        try:
            while isinstance(action, Continue | Retry) and (feeder := await self._begin(action)):
                try:
                    async with aclosing(await open_stream(await self._completion_request(feeder))) as stream:
                        while feeder.feed(await stream.read()):
                            if len(state.output.calls) > state.output.calls_checked:
                                await self._validator.check(state.output)
                            events = state.holdback.release()
                            if events and logprobs.pending:
                                events = logprobs.take(state.output) + events
                            yield self._choice, events
                except RequestError as error:
                    feeder.generation.error = error
                await self._accept_or_discard(feeder)
                action = await self._next_action(feeder)
            if isinstance(action, Stop):
                await self._stop(action)
            events, failure = state.holdback.settle(state.output)
            if events := logprobs.take(state.output) + events:
                yield self._choice, events
            if failure:
                raise failure
            state.transcript.without_generation = report_calls(state.chat, state.output)
        finally:
            self._record_result()
        yield self._choice, [await finish(state)]

    async def _begin(self, action: Continue | Retry) -> Feeder | None:
        """An action that drops text writes into a new output, for which the kept text is parsed again."""
        output: TurnOutput | None = self.state.output
        if isinstance(action, Retry) or action.keep < self.state.output.length:
            output = await self._within_budget(partial(self.state.output.version, self.state.output.raw[: action.keep]))
            if output and isinstance(action, Continue):
                self._replace_output(output, action.keep)
                self.state.holdback.follow(output)
        self._feeder = Feeder(self.state, action, output, self._logprobs) if output else None
        return self._feeder

    async def _completion_request(self, feeder: Feeder) -> CompletionRequest:
        build = partial(self._build, self.state, feeder.action, feeder.generation)
        if not feeder.action.cause:
            return build()
        completion = await self._compute(build)
        if completion.escaped:
            self.state.output.restore_tokens()
            feeder.output.restore_tokens()
        return completion

    async def _accept_or_discard(self, feeder: Feeder) -> None:
        """A retry's output replaces the old output if the model finished it, and the retry's rule accepts it."""
        state, action, output = self.state, feeder.action, feeder.output
        feeder.record_written_text()
        await self._validator.check(output)
        if not isinstance(action, Retry):
            return
        finished = output.finish is not None and output.finish.reason != "length"
        can_be_sent = finished and (action.overrides_sent or state.holdback.unsent(output) is not None)
        feeder.generation.kept = can_be_sent and bool(await self._within_budget(partial(action.accepts, output)))
        state.rejected = output if finished and not feeder.generation.kept else None
        if feeder.generation.kept:
            self._replace_output(output, action.keep, feeder.logprobs)

    async def _next_action(self, feeder: Feeder) -> Action | None:
        """Ask the rules. If the text is unfinished and no rule lets it go on, raise the backend's error."""
        state, error = self.state, feeder.generation.error
        was_refused = error and not isinstance(error, StreamBroken)
        action: Action | None = feeder.interruption
        if not action and not was_refused:
            action = await self._within_budget(partial(after_generation, state))
        is_out_of_room = state.tokens_left <= 0 or len(state.transcript) >= MAX_GENERATIONS
        if isinstance(action, Continue | Retry) and is_out_of_room:
            action = error = None
        if not state.output.finish and not action:
            # On `/v1`, a continuation that no longer fits the context ends the answer as the length limit would.
            if error and (error.code != OVERFLOW or len(state.transcript) == 1 or state.chat.agent_mode):
                # If reconnecting failed, report the original stream error, which is more informative.
                breaks = (earlier.error for earlier in state.transcript if isinstance(earlier.error, StreamBroken))
                raise next(breaks, error) if isinstance(error, Outage) else error
            state.output.end("length")
            await self._validator.check(state.output)
        return action

    async def _stop(self, action: Stop) -> None:
        old = self.state.output
        shortened = await self._within_budget(partial(old.finished_version, old.raw[: action.keep], action.reason))
        self.state.transcript.append(Generation(action, max_tokens=0, kept=shortened is not None))
        if shortened:
            self._replace_output(shortened, action.keep)
        else:
            old.end("length")
        await self._validator.check(self.state.output)

    async def _within_budget(self, work: Callable[[], T]) -> T | None:
        """Parsing a text again may take long. If it exceeds the CPU budget, the answer stays as it was."""
        with suppress(RequestError):
            return await self._compute(work)
        return None

    def _replace_output(self, output: TurnOutput, keep: int, logprobs: PendingLogprobs | None = None) -> None:
        self._count_repairs()
        self._logprobs.rewind(keep, logprobs)
        self.state.output = output

    def _count_repairs(self) -> None:
        """A repair is counted once, however many versions of the text need it."""
        self._repairs |= Counter(event.kind for event in self.state.output.events if type(event) is Repair)

    def _record_result(self) -> None:
        """This also runs if the client leaves or the turn fails, so that the log and the capture are complete."""
        state = self.state
        if self._feeder:
            self._feeder.record_written_text()
        state.transcript.raw, state.transcript.reason = state.output.raw, state.output.reason
        self._count_repairs()
        self._stats.repairs.update(self._repairs)
        self._stats.calls += len(state.holdback.call_ids)
