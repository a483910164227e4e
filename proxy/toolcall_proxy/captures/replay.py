"""Runs the server's turn loop again, over the deltas that a capture recorded. It needs no backend and no template."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from msgspec.structs import asdict

from toolcall_proxy.captures.capture_file import Capture, Failure, RecordedDelta, RecordedStream, Recording, Sent
from toolcall_proxy.captures.recording import what_was_sent
from toolcall_proxy.core.chat import Call, Chat, Message, Tool
from toolcall_proxy.core.completion import CompletionRequest, Delta
from toolcall_proxy.core.errors import Outage, RequestError, StreamBroken
from toolcall_proxy.core.events import Event, Finish, Repair, RepairKind
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.generation.actions import Continue, Generation, RequestStats, Retry, TurnState
from toolcall_proxy.generation.loop import Turn
from toolcall_proxy.library.prompt import Prompt
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.escaping import TokenEscaper

T = TypeVar("T")

_ERRORS = {"broken": StreamBroken, "outage": Outage, "refused": RequestError}
_NOT_RECORDED = Failure("not_recorded", "The replay needs text that the backend was not asked for at the time")


class Replayed(NamedTuple):
    sent: Sent
    repairs: list[RepairKind]  # Those of the final text.


class _RecordingEnds(Exception):
    """The client had left by now, or this release reads the text differently from the one that recorded it."""


async def replay(capture: Capture, recording: Recording, format: Format) -> Replayed:
    """Return what a client would get if the backend sent the recorded deltas again."""
    backend = _RecordedBackend(recording.streams)
    prompt = _prompt(capture, recording, format)
    turn = Turn(prompt, recording.limits, RequestStats(capture.request_id), _at_once, build=backend.request_for)
    events: list[Event] = []
    failure: Failure | None = _NOT_RECORDED
    try:
        with suppress(_RecordingEnds):
            async for _, released in turn.run(backend.open, _finish):
                events += released
            failure = None
    except RequestError as error:
        failure = Failure.of(error)
    sent = what_was_sent(events, recording.interruption or failure, stream=prompt.chat.stream)
    return Replayed(sent, [event.kind for event in turn.state.output.events if type(event) is Repair])


class _RecordedBackend:
    """Gives each generation its recorded stream, provided that the loop asks for the generation that it did then."""

    def __init__(self, streams: list[RecordedStream]) -> None:
        self._streams = iter(streams)

    def request_for(self, state: TurnState, action: Continue | Retry, generation: Generation) -> CompletionRequest:
        stream = next(self._streams, None)
        if not stream or (stream.cause, stream.keep) != (action.cause, action.keep):
            raise _RecordingEnds
        self._reads, self._error = iter(stream.reads), stream.error
        return CompletionRequest(prompt="", escaped=stream.escaped)

    async def open(self, completion: CompletionRequest) -> "_RecordedBackend":
        return self

    async def read(self) -> list[Delta]:
        if (deltas := next(self._reads, None)) is not None:
            return [Delta(**asdict(one)) if isinstance(one, RecordedDelta) else Delta(one) for one in deltas]
        if error := self._error:
            raise _ERRORS[error.kind](error.message, code=error.code)
        raise _RecordingEnds

    async def aclose(self) -> None:
        pass


class _RecordedCapabilities(TemplateCapabilities):
    """The part of a template's capabilities that reading an answer needs. The rest is for rendering prompts."""

    def __init__(self, format: Format, escaped_tokens: list[str]) -> None:
        self.format, self.escaper = format, TokenEscaper(escaped_tokens)


def _prompt(capture: Capture, recording: Recording, format: Format) -> Prompt:
    tools = [Tool(name, "", schema, name in recording.strict_tools) for name, schema in capture.tools.items()]
    # The captured tools are those that were offered. Under `tool_choice: "none"`, only a past call keeps them so.
    messages = [Message("assistant", calls=[Call("", "", "")]), Message("assistant")]
    chat = Chat(messages=messages, tools=tools, delivery=capture.delivery, **asdict(recording.options))
    completion = CompletionRequest(
        prompt=capture.prompt,
        start=capture.start,
        escaped=any(stream.escaped for stream in recording.streams[:1]),
        constraint=recording.constraint,
        sampling=capture.sampling,
    )
    return Prompt(chat, _RecordedCapabilities(format, recording.escaped_tokens), completion)


async def _at_once(work: Callable[[], T], /) -> T:
    return work()


async def _finish(state: TurnState) -> Finish:
    assert state.output.finish
    return state.output.finish
