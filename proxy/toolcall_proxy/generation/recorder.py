"""Records all that goes into one choice's loop and all that comes out, so that a capture can run the loop again."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from toolcall_proxy.core.completion import CompletionRequest, Delta
from toolcall_proxy.core.events import Event, Finish
from toolcall_proxy.generation.actions import TurnState
from toolcall_proxy.generation.loop import DeltaStream, EventSource, Turn


@dataclass
class StreamRecord:
    escaped: bool = False  # The generation's prompt held an escaped special token.
    reads: list[list[Delta]] = field(default_factory=list)


class Recorder:
    """Runs a turn as `Turn.run` does."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self.state = turn, turn.state
        self.streams = defaultdict[int, StreamRecord](StreamRecord)  # By the generation's index in the transcript.
        self.events: list[Event] = []
        self.error: Exception | None = None  # What the loop itself raised. An error of `finish` is not the loop's.

    async def run(
        self,
        open_stream: Callable[[CompletionRequest], Awaitable[DeltaStream]],
        finish: Callable[[TurnState], Awaitable[Finish]],
    ) -> EventSource:
        loop_has_ended = False

        async def open_recorded(completion: CompletionRequest) -> DeltaStream:
            record = self.streams[len(self.state.transcript) - 1] = StreamRecord(completion.escaped)
            return _RecordedStream(await open_stream(completion), record.reads)

        async def finish_recorded(state: TurnState) -> Finish:
            nonlocal loop_has_ended
            loop_has_ended = True
            return await finish(state)

        try:
            async with aclosing(self._turn.run(open_recorded, finish_recorded)) as source:
                async for choice, events in source:
                    self.events += events
                    yield choice, events
        except Exception as error:
            self.error = None if loop_has_ended else error
            raise


class _RecordedStream:
    def __init__(self, stream: DeltaStream, reads: list[list[Delta]]) -> None:
        self._stream, self._reads = stream, reads

    async def read(self) -> list[Delta]:
        self._reads.append(deltas := await self._stream.read())
        return deltas

    async def aclose(self) -> None:
        await self._stream.aclose()
