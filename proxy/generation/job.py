"""A request's turns, fed from the backend: the one place where generation does I/O."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import NamedTuple, TypeVar

import anyio
from msgspec.structs import replace

from proxy.backends.stream import Stream
from proxy.core.chat import Chat
from proxy.core.errors import OVERFLOW, Outage, RequestError, StreamBroken
from proxy.core.events import Event
from proxy.core.plan import Plan
from proxy.generation.stats import RequestStats
from proxy.generation.turn import Bounds, Turn
from proxy.memory.turns import Turns
from proxy.models.ready import ReadyModel, Served

# A choice's index and the events of one read from the backend, which is not read on until they are taken.
Batch = tuple[int, list[Event]]
Batches = AsyncGenerator[Batch]
T = TypeVar("T")

_PAUSE_SECONDS = 0.25  # at first; it doubles up to the next
_LONGEST_PAUSE_SECONDS = 2.0
_CONTEXT_MARGIN = 32  # tokens; engines keep back a few, and count in their own ways


class Caller(NamedTuple):
    owner: str  # stands for the API key
    session: str
    turns: Turns


class Job:
    """`wait` is the seconds for which each outage of the backend is waited out."""

    loaded: ReadyModel
    plan: Plan

    def __init__(
        self,
        model: Served,
        chat: Chat,
        stats: RequestStats,
        caller: Caller | None = None,
        *,
        wait: float,
        max_held: int,
        large: bool,
    ) -> None:
        self._model, self.chat, self.stats = model, chat, stats
        self._caller = caller
        self._headers = {"X-Request-Id": stats.request_id} | ({"X-Session-Id": caller.session} if caller else {})
        self._wait, self._max_held, self._large = wait, max_held, large

    async def prepare(self) -> None:
        """Comes before all else."""

        async def plan() -> None:
            self.loaded = await self._model.ready()
            self.loaded.adapt(self.chat)
            if caller := self._caller:
                await caller.turns.recall(caller.owner, self.loaded.backend.card.id, self.chat)
            self._compute = self._model.compute(self.loaded, large=self._large)
            self.plan = (await self._compute(partial(self.loaded.render, self.chat))).plan

        await self._patiently(plan)

    async def count(self) -> int:
        return await self._patiently(partial(self.loaded.backend.count, self.plan.prompt, self.plan.images))

    def run(self) -> Batches:
        """Each choice's last event is a Finish. Closing the generator stops the backend."""
        return self._choice(0) if self.chat.n == 1 else _merged([*map(self._choice, range(self.chat.n))])

    async def collect(self) -> list[list[Event]]:
        """All the events of each choice."""
        choices: list[list[Event]] = [[] for _ in range(self.chat.n)]
        async with aclosing(self.run()) as batches:
            async for index, events in batches:
                choices[index] += events
        return choices

    async def _choice(self, index: int) -> Batches:
        backend, stats = self.loaded.backend, self.stats
        bounds = Bounds(backend.support, self._max_held, backend.facts.constrained_tokens)
        turn = Turn(self.chat, self._plan_for(index), self.loaded.profile, bounds, stats)
        broken: StreamBroken | None = None
        while not turn.finish:
            events: list[Event] = []
            try:
                async with aclosing(await self._patiently(partial(self._open, turn.plan))) as stream:
                    stats.first_token_at, broken = stats.first_token_at or time.monotonic(), None
                    while True:
                        events = await turn.feed(await stream.read())
                        if turn.over:
                            break
                        yield index, events
                        events = []
            except StreamBroken as error:
                if not turn.resumes():
                    raise
                broken = error
            except Outage as error:
                raise broken or error from None
            except RequestError as error:
                if error.code != OVERFLOW or len(turn.transcript) == 1 or self.chat.agent_mode:
                    raise
                events = await turn.cut()
            if not turn.finish:
                events += await turn.advance(self._compute)
            if events and not turn.finish:
                yield index, events
        usage = turn.transcript.usage(await self._prompt_tokens(turn))
        stats.usage = replace(usage, completion=stats.usage.completion + usage.completion)
        if self.chat.agent_mode and turn.finish.reason == "length" and self._filled_context(turn):
            raise backend.overflow("The prompt leaves too little room for the answer")
        if (
            caller := self._caller
        ) and turn.call_ids:  # before the client has the end, and may come back with the calls
            await caller.turns.remember(caller.owner, backend.card.id, turn.transcript.written(turn.call_ids))
        stats.finish = turn.finish.reason
        yield index, [*events, replace(turn.finish, usage=usage)]

    async def _open(self, plan: Plan) -> Stream:
        loaded = await self._model.ready()
        if loaded.profile is not self.loaded.profile or loaded.backend.card.id != self.loaded.backend.card.id:
            raise RequestError("The backend now serves another model; ask again", status=503, code="model_not_ready")
        return await loaded.backend.open(plan, self._headers)

    async def _patiently(self, step: Callable[[], Awaitable[T]]) -> T:
        deadline, pause = time.monotonic() + self._wait, _PAUSE_SECONDS
        while True:
            try:
                return await step()
            except Outage:
                if (left := deadline - time.monotonic()) <= 0:
                    raise
            await asyncio.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _plan_for(self, index: int) -> Plan:
        """With one seed for all, the choices would be the same."""
        sampling = self.plan.sampling
        if not index or "seed" not in sampling:
            return self.plan
        return replace(self.plan, sampling=sampling | {"seed": (sampling["seed"] + index) % 2**63})

    async def _prompt_tokens(self, turn: Turn) -> int:
        """Where the first generation ended before the backend could report them."""
        first = turn.transcript[0]
        if first.usage or first.finish or not self.chat.wants_usage:
            return 0
        try:
            return await self.loaded.backend.count(self.plan.prompt, self.plan.images)
        except RequestError:  # the answer is complete, and worth more than its count
            return 0

    def _filled_context(self, turn: Turn) -> bool:
        """Whether it was the context that cut the answer, and no limit of the client's or the engine's."""
        usage, context = turn.transcript[-1].usage, self.loaded.backend.facts.context
        if not usage or not context or turn.transcript.tokens >= self.plan.sampling.get("max_tokens", context):
            return False
        return usage.prompt + usage.completion >= context - _CONTEXT_MARGIN


async def _merged(choices: list[Batches]) -> Batches:
    """Their batches as they come. One's failure stops the others."""
    reading = {asyncio.ensure_future(anext(choice, None)): choice for choice in choices}
    try:
        while reading:
            done, _ = await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                choice = reading.pop(task)
                if batch := task.result():
                    yield batch
                    reading[asyncio.ensure_future(anext(choice, None))] = choice
    finally:
        with anyio.CancelScope(shield=True):
            for task in reading:
                task.cancel()
            await asyncio.gather(*reading, return_exceptions=True)
            for choice in choices:
                await choice.aclose()
