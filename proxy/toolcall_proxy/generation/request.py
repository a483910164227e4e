"""Runs one request: it waits for the model, renders the prompt, and runs a turn for each of the `n` choices.

Apart from cache warming, this is the only module in the package that does I/O.
"""

import asyncio
import dataclasses
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import anyio
from msgspec.structs import replace

from toolcall_proxy.backends.base import Backend
from toolcall_proxy.core.chat import Chat, RawTurn
from toolcall_proxy.core.completion import CompletionRequest
from toolcall_proxy.core.errors import OVERFLOW, Outage, RequestError
from toolcall_proxy.core.events import Event, Finish
from toolcall_proxy.generation.actions import Generation, Limits, RequestStats, Stop, Transcript, TurnState
from toolcall_proxy.generation.loop import DeltaStream, EventSource, Turn
from toolcall_proxy.generation.recorder import Recorder
from toolcall_proxy.library.prompt import Prompt
from toolcall_proxy.memory.turns import Turns
from toolcall_proxy.models.loading import ReadyModel
from toolcall_proxy.models.served import ServedModel

T = TypeVar("T")

_PAUSE_SECONDS = 0.25  # The first pause in an outage. It doubles with each attempt.
_LONGEST_PAUSE_SECONDS = 2.0
_CHARACTERS_PER_TOKEN = 4
_CONTEXT_MARGIN = 32  # Engines reserve a few tokens of the context, and differ in how they count.


class Span(Protocol):
    """The tracing span of a request."""

    async def open(
        self, generation: Generation, backend: Backend, completion: CompletionRequest, headers: Mapping[str, str]
    ) -> DeltaStream:
        """Open the generation's stream inside a child span."""


class Caller(NamedTuple):
    """Who sent a request: what is needed to route it, trace it, and remember its turns."""

    owner: str  # Identifies the API key.
    session: str
    turns: Turns
    trace_headers: Mapping[str, str]
    span: Span | None  # The request's span, if spans are exported.


class RequestRunner:
    """Runs one request against a served model. Call `prepare`, and then `run`, `collect` or `count`.

    `wait` is the number of seconds for which each outage of the backend is waited out. `max_held` limits the
    characters that the parser holds back. `large` says that the request is too large to render on the event loop.
    `record` keeps each choice's deltas and events for a capture.
    """

    # `prepare` sets these two, and replaces `chat` with the resolved request.
    loaded: ReadyModel
    prompt: Prompt

    def __init__(
        self,
        model: ServedModel,
        chat: Chat,
        stats: RequestStats,
        caller: Caller | None = None,
        *,
        wait: float,
        max_held: int,
        large: bool,
        record: bool = False,
    ) -> None:
        self.model, self.chat, self.stats = model, chat, stats
        self._caller = caller
        self.headers = {"X-Request-Id": stats.request_id}
        if caller:
            self.headers |= {"X-Session-Id": caller.session, **caller.trace_headers}
        self._wait, self._max_held, self._large = wait, max_held, large
        self._record = record
        self.recorded: list[Recorder] = []  # One for each choice, if `record` is set.
        self.slot: int | None = None  # The llama.cpp slot on which this conversation is being warmed.
        self.final_answer: TurnState | None = None  # The finished turn, if it made no call and so awaits the user.

    async def prepare(self) -> None:
        """Wait for the model, resolve the request, and render the prompt."""

        async def render() -> None:
            self.model = await self.model.host.route(self.chat.model)  # Its backend may only now have listed it.
            self.loaded, chat = await self.model.resolve(self.chat)
            if caller := self._caller:
                chat = await caller.turns.recall(caller.owner, self.loaded.backend.card.id, chat)
            self._compute = self.model.compute(self.loaded, large=self._large)
            self.prompt = await self._compute(partial(self.loaded.render, chat))
            self.chat = chat

        await self._wait_out_outage(render)

    async def count(self) -> int:
        """Count the prompt's tokens."""
        completion = self.prompt.completion
        return await self._wait_out_outage(partial(self.loaded.backend.count, completion.prompt, completion.images))

    def estimate_prompt_tokens(self) -> int:
        """Estimate the prompt's tokens without asking the backend. It is 0 until the prompt has been rendered."""
        return math.ceil(len(self.prompt.completion.prompt) / _CHARACTERS_PER_TOKEN) if hasattr(self, "prompt") else 0

    def run(self) -> EventSource:
        """Yield the events of all choices. Each choice ends in a Finish. Closing the generator stops the backend."""
        return self._choice(0) if self.chat.n == 1 else _merged([*map(self._choice, range(self.chat.n))])

    async def collect(self) -> list[list[Event]]:
        """Run the request to its end, and return the events of each choice."""
        choices: list[list[Event]] = [[] for _ in range(self.chat.n)]
        async with aclosing(self.run()) as source:
            async for index, events in source:
                choices[index] += events
        return choices

    def _choice(self, index: int) -> EventSource:
        backend = self.loaded.backend
        limits = Limits(backend.support, self._max_held, backend.info.constrained_tokens)
        turn = Turn(self._prompt_for(index), limits, self.stats, self._compute, index)
        run = turn.run
        if self._record:
            self.recorded.append(recorder := Recorder(turn))
            run = recorder.run
        return run(lambda completion: self._wait_out_outage(partial(self._open, turn, completion)), self._finish)

    async def _finish(self, state: TurnState) -> Finish:
        """Build a turn's last event. Its calls are stored first, since the client may send them back at once."""
        backend, output, transcript, call_ids = (
            self.loaded.backend,
            state.output,
            state.transcript,
            state.holdback.call_ids,
        )
        assert output.finish
        transcript.prompt_tokens = await self._prompt_tokens(transcript)
        context_full = output.finish.reason == "length" and self._filled_context(transcript)
        if context_full and self.chat.agent_mode:
            raise backend.overflow("The prompt leaves too little room for the answer")
        if self._caller and call_ids:
            truncated = output.reason != "stop" or isinstance(transcript[-1].action, Stop)
            unedited = not truncated and len(call_ids) == len(output.calls)
            remembered = RawTurn(output.raw, self.prompt.completion.start, tuple(call_ids), unedited)
            await self._caller.turns.remember(self._caller.owner, backend.card.id, remembered)
        self.stats.finish = output.finish.reason
        self.final_answer = None if call_ids else state
        records = transcript.intervention_records
        return replace(output.finish, usage=transcript.usage, interventions=records, context_full=context_full)

    async def _open(self, turn: Turn, completion: CompletionRequest) -> DeltaStream:
        """Start a generation, unless the backend has changed its model since the prompt was rendered."""
        loaded = await self.model.ready()
        if loaded.capabilities is not self.loaded.capabilities or loaded.backend.card.id != self.loaded.backend.card.id:
            raise RequestError("The backend now serves another model; ask again", status=503, code="model_not_ready")
        completion = replace(completion, slot=self.slot)
        if self._caller and (span := self._caller.span):
            stream = await span.open(turn.state.transcript[-1], loaded.backend, completion, self.headers)
        else:
            stream = await loaded.backend.open(completion, self.headers)
        self.stats.first_token_at = self.stats.first_token_at or time.monotonic()
        return stream

    async def _wait_out_outage(self, step: Callable[[], Awaitable[T]]) -> T:
        """Run `step`, and repeat it for up to `wait` seconds while the backend is down or loading."""
        deadline, pause = time.monotonic() + self._wait, _PAUSE_SECONDS
        while True:
            try:
                return await step()
            except Outage:
                if (left := deadline - time.monotonic()) <= 0:
                    raise
            await asyncio.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _prompt_for(self, index: int) -> Prompt:
        """Give each choice its own seed, since the choices would otherwise be identical."""
        completion = self.prompt.completion
        if not index or "seed" not in completion.sampling:
            return self.prompt
        sampling = completion.sampling | {"seed": (completion.sampling["seed"] + index) % 2**63}
        return dataclasses.replace(self.prompt, completion=replace(completion, sampling=sampling))

    async def _prompt_tokens(self, transcript: Transcript) -> int:
        """Count the prompt's tokens if the first generation did not report them. Otherwise return 0.

        If that generation finished and still gave no usage, generating again to read the usage would not help.
        """
        if transcript[0].usage or not self.chat.wants_usage:
            return 0
        completion = self.prompt.completion
        try:
            return await self.loaded.backend.count(
                completion.prompt, completion.images, by_usage=not transcript[0].finish
            )
        except RequestError:  # A failed count must not fail an answer that is already complete.
            return 0

    def _filled_context(self, transcript: Transcript) -> bool:
        """Whether the context length truncated the answer, rather than a token limit of the client or the engine."""
        if (error := transcript[-1].error) and error.code == OVERFLOW:  # A continuation no longer fitted.
            return True
        usage, context = transcript[-1].usage, self.loaded.backend.info.context
        if not usage or not context or transcript.tokens >= self.prompt.completion.sampling.get("max_tokens", context):
            return False
        return usage.prompt + usage.completion >= context - _CONTEXT_MARGIN


async def _merged(choices: list[EventSource]) -> EventSource:
    """Yield the events of all choices as they arrive. If one choice fails, the others are stopped."""
    reading = {asyncio.ensure_future(anext(choice, None)): choice for choice in choices}
    try:
        while reading:
            done, _ = await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                choice = reading.pop(task)
                if indexed_events := task.result():
                    yield indexed_events
                    reading[asyncio.ensure_future(anext(choice, None))] = choice
    finally:
        with anyio.CancelScope(shield=True):
            for task in reading:
                task.cancel()
            await asyncio.gather(*reading, return_exceptions=True)
            for choice in choices:
                await choice.aclose()
