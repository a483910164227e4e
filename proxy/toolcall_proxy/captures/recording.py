"""Turns a finished request into captures, one for each choice."""

import functools
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from math import inf
from typing import Any, Literal, NamedTuple

from msgspec import to_builtins

from toolcall_proxy import __version__
from toolcall_proxy.apis.base import Api
from toolcall_proxy.captures import capture_file
from toolcall_proxy.captures.capture_file import (
    Capture,
    Failure,
    Options,
    PromptReading,
    RecordedDelta,
    RecordedFault,
    RecordedStream,
    Recording,
    Rewind,
    Sent,
    SentCall,
    StreamError,
)
from toolcall_proxy.captures.locating import value_span
from toolcall_proxy.core.answers import OpenCall, fold
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import Delta
from toolcall_proxy.core.errors import Outage, RequestError, SetupError, StreamBroken
from toolcall_proxy.core.events import CallEnd, CallStart, Cause, Event, Finish, Reasoning, Repair, Text
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.generation.actions import Retry, Stop, TurnState
from toolcall_proxy.generation.recorder import Recorder
from toolcall_proxy.generation.request import RequestRunner
from toolcall_proxy.parsing.emitter import ParsedCall

_BROKEN_CALLS = (Repair("malformed_call"), Repair("cut_call"))
_CALL_CAUSES: set[Cause] = {"malformed_call", "invalid_arguments", "doubtful_value", "value_loop", "call_flood"}
# A body may hold credentials too: for a hosted MCP server, whose URL is often one, or for a gateway on the way.
_SECRET = re.compile(r"(?i)authorization|(api|access).?key|secret|password|credential|salt|headers|server_url|token$")
# Under these keys stand schemas and text for the model, in which such a word is only a name.
_FOR_THE_MODEL = {"parameters", "input_schema", "schema", "json_schema", "content", "output", "arguments", "documents"}
_FOR_THE_MODEL |= {"chat_template_kwargs", "structured_outputs", "guided_json"}


class Exchange(NamedTuple):
    """What only the server knows about a request."""

    route: str
    api: Api
    body: Json
    response_id: str
    failure: Failure | None


def save(folder: str, runner: RequestRunner, exchange: Exchange, max_bytes: int) -> None:
    for choice, recorder in enumerate(runner.recorded):
        if recorder.state.transcript:
            capture_file.save(folder, _capture(runner, choice, exchange), max_bytes)


def what_was_sent(events: Sequence[Event], failure: Failure | None = None, *, stream: bool = True) -> Sent:
    if failure and not stream:
        return Sent(error=failure)
    answer, last = fold(events), OpenCall()
    calls = [SentCall(call.name, call.arguments) for call in answer.calls]
    for event in events:
        if last.add(event):
            last = OpenCall()
    if failure and last.start.name:
        calls.append(SentCall(last.start.name, "".join(last.pieces), complete=False))
    finish = answer.finish.reason if events and isinstance(events[-1], Finish) and not failure else None
    return Sent(answer.reasoning, answer.content, calls, finish, failure)


def repairs_in(events: Sequence[Event], calls: Sequence[ParsedCall], length: int) -> Iterator[RecordedFault]:
    """List the repairs in a text of this length, each with the call that it belongs to, if any.

    A repair may be emitted before its call starts, so repairs are collected until a call ends or other text follows.
    """
    kinds, index = dict[str, None](), 0
    for event in (*events, Text("")):
        if isinstance(event, Repair):
            kinds[event.kind] = None
        ends_call = isinstance(event, CallEnd) or event in _BROKEN_CALLS
        if ends_call:
            call = calls[index]
            yield from (RecordedFault(kind, call.name, span=(call.start, call.end or length)) for kind in kinds)
            kinds, index = {}, index + 1
        elif isinstance(event, Text | Reasoning):
            yield from map(RecordedFault, kinds)
            kinds = {}


def _capture(runner: RequestRunner, choice: int, exchange: Exchange) -> Capture:
    recorder, backend = runner.recorded[choice], runner.loaded.backend
    state, events = recorder.state, recorder.events
    format, completion, transcript = state.format, state.prompt.completion, state.transcript
    usage, prefix_break = transcript.usage, runner.stats.prefix_break
    capture = Capture(
        version=3,
        proxy_version=__version__,
        time=datetime.now(UTC),
        request_id=runner.stats.request_id,
        response_id=exchange.response_id,
        call_ids=[exchange.api.call_prefix + event.id for event in events if type(event) is CallStart],
        choice=choice,
        route=exchange.route,
        api=exchange.api.name,
        backend=backend.name,
        model=backend.card.id,
        sampling=_without_secrets(completion.sampling),
        delivery=state.chat.delivery,
        format=format.name,
        reasoning_parser=state.prompt.capabilities.reasoning_parser,
        end_tokens=format.end,
        start=completion.start,
        tools={tool.name: tool.parameters for tool in state.chat.offered_tools},
        finish=transcript.reason,
        raw=transcript[0].written,
        rewinds=[*_rewinds(state)],
        faults=[*repairs_in(state.output.events, state.output.parser.calls, state.output.length), *_violations(state)],
        tokens=transcript.tokens,
        sent=what_was_sent(events, exchange.failure, stream=state.chat.stream),
        reading=PromptReading(
            tokens=usage.prompt,
            cached=usage.cached,
            prefix_break=prefix_break.cause if prefix_break else None,
            prefix_break_at=prefix_break.position if prefix_break else None,
        ),
        prompt=completion.prompt,
        request=_without_secrets(exchange.body),
        recording=_recording(recorder, exchange.failure),
    )
    capture.definition = None if format == _builtin_format(capture) else to_builtins(format)
    return capture


def _without_secrets(value: Any) -> Any:
    """A copy of a JSON value, without the fields that may hold a credential."""
    if isinstance(value, list):
        return [*map(_without_secrets, value)]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in _FOR_THE_MODEL else _without_secrets(item)
        for key, item in value.items()
        if not (isinstance(item, str | dict) and _SECRET.search(key))
    }


def _recording(recorder: Recorder, failure: Failure | None) -> Recording:
    state, error = recorder.state, recorder.error
    streams = [
        RecordedStream(
            cause=generation.action.cause,
            keep=generation.action.keep,
            escaped=recorder.streams[index].escaped,
            reads=[[*map(_recorded_delta, deltas)] for deltas in recorder.streams[index].reads],
            error=_stream_error(generation.error) if generation.error else None,
        )
        for index, generation in enumerate(state.transcript)
        if not isinstance(generation.action, Stop)
    ]
    special_tokens = state.prompt.capabilities.result_escaper.tokens  # These are all the tokens that are restored.
    return Recording(
        options=Options(**{name: getattr(state.chat, name) for name in Options.__struct_fields__}),
        strict_tools=[tool.name for tool in state.chat.tools if tool.strict],
        limits=state.limits,
        constraint=state.prompt.completion.constraint,
        escaped_tokens=sorted(special_tokens) if any(stream.escaped for stream in streams) else [],
        streams=streams,
        interruption=None if isinstance(error, RequestError) and Failure.of(error) == failure else failure,
    )


def _recorded_delta(delta: Delta) -> str | RecordedDelta:
    return RecordedDelta(delta.text, delta.finish, delta.usage) if delta.finish or delta.usage else delta.text


def _stream_error(error: RequestError) -> StreamError:
    kind: Literal["broken", "outage", "refused"]
    kind = "broken" if isinstance(error, StreamBroken) else "outage" if isinstance(error, Outage) else "refused"
    return StreamError(kind, error.code, error.message)


def _rewinds(state: TurnState) -> Iterator[Rewind]:
    text, faults = state.transcript[0].written, dict[Hashable, int]()
    for generation in state.transcript:
        if not (action := generation.action).cause:
            continue
        rewind = Rewind(
            cause=action.cause,
            fault=faults.setdefault((action.cause, action.fault), len(faults)),
            outcome="helped" if generation.helped else "failed",
            tokens=generation.tokens,
            keep=action.keep,
            written=generation.written,
            applied=generation.kept,
            note=action.note if isinstance(action, Retry) else "",
            error=generation.error.message if generation.error else "",
        )
        if action.cause in _CALL_CAUSES:
            calls = state.output.finished_version(text, "stop").calls
            if call := next((call.parsed for call in reversed(calls) if call.parsed.start <= action.keep), None):
                rewind.tool = call.name
                rewind.argument = [arg.key for arg in call.arguments if arg.start <= action.keep < (arg.end or inf)]
        text = rewind.apply(text)
        yield rewind


def _violations(state: TurnState) -> Iterator[RecordedFault]:
    """List what the server's validation found in the final text. The report checks the calls that it did not."""
    output = state.output
    for call in output.calls:
        for violation in call.violations[:1]:
            span = value_span(call.parsed, violation.path) or (call.parsed.start, call.parsed.end or output.length)
            yield RecordedFault("invalid_arguments", call.name, violation.message, span)
    for violation in output.answer_violations[:1]:
        yield RecordedFault("invalid_answer", "", violation.message, (0, output.length))


def _builtin_format(capture: Capture) -> Format | None:
    with suppress(SetupError):
        return capture.find_format(_builtin_catalogue())
    return None


@functools.cache
def _builtin_catalogue() -> Catalogue:
    return Catalogue()
