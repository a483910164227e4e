"""Turns a finished request into captures, one for each choice."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from datetime import UTC, datetime
from math import inf

from msgspec import to_builtins

from toolcall_proxy.captures import capture_file
from toolcall_proxy.captures.capture_file import Capture, Failure, RecordedFault, Rewind, Sent, SentCall
from toolcall_proxy.core.answers import OpenCall, fold
from toolcall_proxy.core.events import CallEnd, Cause, Event, Finish, Reasoning, Repair, Text
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.generation.actions import Retry
from toolcall_proxy.generation.request import RequestRunner
from toolcall_proxy.generation.state import TurnState
from toolcall_proxy.parsing.parsed_call import ParsedCall

_BROKEN_CALLS = (Repair("malformed_call"), Repair("cut_call"))
_CALL_CAUSES: set[Cause] = {"malformed_call", "invalid_arguments", "doubtful_value", "value_loop", "call_flood"}


def save(folder: str, runner: RequestRunner, failure: Failure | None, max_bytes: int) -> None:
    for state, events in runner.recorded:
        if state.transcript:
            # If a non-streaming request failed, its client received none of the events.
            sent = what_was_sent(events if runner.chat.stream or not failure else [], failure)
            capture_file.save(folder, _capture(runner, state, sent), max_bytes)


def what_was_sent(events: Sequence[Event], failure: Failure | None = None) -> Sent:
    answer, last = fold(events), OpenCall()
    calls = [SentCall(call.name, call.arguments) for call in answer.calls]
    for event in events:
        if last.add(event):
            last = OpenCall()
    if failure and last.start.name:
        calls.append(SentCall(last.start.name, "".join(last.pieces), complete=False))
    finish = answer.finish.reason if events and isinstance(events[-1], Finish) else None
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


def _capture(runner: RequestRunner, state: TurnState, sent: Sent) -> Capture:
    format, completion, transcript = state.format, state.prompt.completion, state.transcript
    return Capture(
        version=2,
        time=datetime.now(UTC),
        request_id=runner.stats.request_id,
        model=runner.loaded.backend.card.id,
        delivery=state.chat.delivery,
        format=format.name,
        definition=None if format.name in _builtin_names() else to_builtins(format),
        reasoning_parser=state.prompt.capabilities.reasoning_parser,
        end_tokens=format.end,
        start=completion.start,
        tools={tool.name: tool.parameters for tool in state.chat.offered_tools},
        finish=transcript.reason,
        raw=transcript[0].written,
        rewinds=[*_rewinds(state)],
        faults=[*repairs_in(state.output.events, state.output.parser.calls, state.output.length), *_violations(state)],
        tokens=transcript.tokens,
        sent=sent,
        prompt=completion.prompt,
    )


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
    """List the unknown tools and the first schema violation of each call and of the answer in the final text."""
    output, offered = state.output, {tool.name for tool in state.chat.offered_tools}
    for call in output.calls:
        call_span = call.parsed.start, call.parsed.end or output.length
        if call.complete and state.verified and call.name not in offered:
            yield RecordedFault("unknown_tool", call.name, span=call_span)
        for violation in call.violations[:1]:
            values = (
                (arg.start, arg.end) for arg in reversed(call.parsed.arguments) if (arg.key,) == violation.path[:1]
            )
            span = next(((start, end) for start, end in values if end), call_span)
            yield RecordedFault("invalid_arguments", call.name, violation.message, span)
    yield from (RecordedFault("invalid_answer", "", violation.message) for violation in output.answer_violations[:1])


@functools.cache
def _builtin_names() -> set[str]:
    return {format.name for format in Catalogue().formats}
