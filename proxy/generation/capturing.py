"""Describing a finished request as captures, one for each choice."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from datetime import UTC, datetime
from math import inf

from msgspec import to_builtins

from proxy.core.answers import OpenCall, fold
from proxy.core.events import CallEnd, Cause, Event, Finish, Reasoning, Repair, Text
from proxy.formats.catalogue import Catalogue
from proxy.generation import captures
from proxy.generation.actions import Retry
from proxy.generation.captures import Capture, Failure, Rewind, Sent, SentCall, Slip
from proxy.generation.job import Job
from proxy.generation.state import TurnState
from proxy.parsing.parsed_call import ParsedCall

_BROKEN_CALLS = (Repair("malformed_call"), Repair("cut_call"))
_CALL_CAUSES: set[Cause] = {"malformed_call", "invalid_arguments", "doubtful_value", "value_loop", "call_flood"}


def save(folder: str, job: Job, failure: Failure | None, max_bytes: int) -> None:
    for state, events in job.recorded:
        if state.transcript:
            # Unless it is streamed, an answer goes out whole or not at all.
            sent = what_was_sent(events if job.chat.stream or not failure else [], failure)
            captures.save(folder, _capture(job, state, sent), max_bytes)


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


def repairs_in(events: Sequence[Event], calls: Sequence[ParsedCall], length: int) -> Iterator[Slip]:
    """The repairs in a text of this length, each with its call if it has one. It may come before that call's start."""
    kinds, index = dict[str, None](), 0
    for event in (*events, Text("")):
        if isinstance(event, Repair):
            kinds[event.kind] = None
        ends_call = isinstance(event, CallEnd) or event in _BROKEN_CALLS
        if ends_call:
            call = calls[index]
            yield from (Slip(kind, call.name, span=(call.start, call.end or length)) for kind in kinds)
            kinds, index = {}, index + 1
        elif isinstance(event, Text | Reasoning):
            yield from map(Slip, kinds)
            kinds = {}


def _capture(job: Job, state: TurnState, sent: Sent) -> Capture:
    format, plan, transcript = state.format, state.prompt.plan, state.transcript
    return Capture(
        version=2,
        time=datetime.now(UTC),
        request_id=job.stats.request_id,
        model=job.loaded.backend.card.id,
        delivery=state.chat.delivery,
        format=format.name,
        definition=None if format.name in _builtin_names() else to_builtins(format),
        reasoning_parser=state.prompt.profile.reasoning_parser,
        end_tokens=format.end,
        start=plan.start,
        tools={tool.name: tool.parameters for tool in state.chat.offered_tools},
        finish=transcript.reason,
        raw=transcript[0].written,
        rewinds=[*_rewinds(state)],
        slips=[*repairs_in(state.text.events, state.text.parser.calls, state.text.length), *_misfits(state)],
        tokens=transcript.tokens,
        sent=sent,
        prompt=plan.prompt,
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
            calls = state.text.finished_version(text, "stop").calls
            if call := next((call.parsed for call in reversed(calls) if call.parsed.start <= action.keep), None):
                rewind.tool = call.name
                rewind.argument = [one.key for one in call.arguments if one.start <= action.keep < (one.end or inf)]
        text = rewind.apply(text)
        yield rewind


def _misfits(state: TurnState) -> Iterator[Slip]:
    text, offered = state.text, {tool.name for tool in state.chat.offered_tools}
    for call in text.calls:
        whole = call.parsed.start, call.parsed.end or text.length
        if call.complete and state.verified and call.name not in offered:
            yield Slip("unknown_tool", call.name, span=whole)
        for misfit in call.misfits[:1]:
            values = ((one.start, one.end) for one in reversed(call.parsed.arguments) if (one.key,) == misfit.path[:1])
            span = next(((start, end) for start, end in values if end), whole)
            yield Slip("invalid_arguments", call.name, misfit.message, span)
    yield from (Slip("invalid_answer", "", misfit.message) for misfit in text.answer_misfits[:1])


@functools.cache
def _builtin_names() -> set[str]:
    return {format.name for format in Catalogue().formats}
