"""Describing a finished request as captures, one for each choice."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from datetime import UTC, datetime

from msgspec import to_builtins

from proxy.core.answers import OpenCall, fold
from proxy.core.events import CallEnd, Cause, Event, Finish, Reasoning, Repair, Text
from proxy.formats.catalogue import Catalogue
from proxy.generation import captures
from proxy.generation.captures import Capture, Failure, Rewind, Sent, SentCall, Slip
from proxy.generation.job import Job
from proxy.generation.state import TurnState
from proxy.generation.text import TurnText
from proxy.parsing.spans import Spans

_BROKEN_CALLS = (Repair("malformed_call"), Repair("cut_call"))
_CALL_CAUSES: set[Cause] = {
    "malformed_call",
    "unknown_tool",
    "invalid_arguments",
    "doubtful_value",
    "value_loop",
    "call_flood",
    "repeated_call",
}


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


def repairs_in(events: Sequence[Event], spans: Spans, length: int) -> Iterator[Slip]:
    """The repairs in a text of this length, each with its call if it has one. It may come before that call's start."""
    kinds, index = dict[str, None](), 0
    for event in (*events, Text("")):
        if isinstance(event, Repair):
            kinds[event.kind] = None
        ends_call = isinstance(event, CallEnd) or event in _BROKEN_CALLS
        if ends_call and (call := spans.call(index)):
            following = spans.ended[index + 1 : index + 2]
            end = call.end or (following[0].start if following else length)
            yield from (Slip(kind, call.name, span=(call.start, end)) for kind in kinds)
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
        slips=[*repairs_in(state.text.events, state.text.spans, state.text.length), *_misfits(state.text)],
        tokens=transcript.tokens,
        sent=sent,
        prompt=plan.prompt,
    )


def _rewinds(state: TurnState) -> Iterator[Rewind]:
    text, faults = state.transcript[0].written, dict[Hashable, int]()
    offered = {tool.name for tool in state.chat.offered_tools}
    for generation in state.transcript:
        if not (step := generation.step).cause:
            continue
        rewind = Rewind(
            cause=step.cause,
            fault=faults.setdefault((step.cause, step.fault), len(faults)),
            argument=[*step.fault[1]] if isinstance(step.fault, tuple) else [],
            outcome="helped" if generation.helped else "failed",
            tokens=generation.tokens,
            keep=step.keep,
            written=generation.written,
            resume=step.resume,
            applied=generation.kept,
            note=step.note,
            error=generation.error.message if generation.error else "",
        )
        before, text = text, rewind.apply(text)
        if step.cause in _CALL_CAUSES:
            rewind.tool = _tool_at(state.text.finished_version(before), step.keep)
            if rewind.applied and rewind.tool not in offered:  # the name itself was the fault
                rewind.tool = _tool_at(state.text.finished_version(text), step.keep)
        yield rewind


def _tool_at(text: TurnText, position: int) -> str:
    return next((call.name for call in reversed(text.spans.ended) if call.opening <= position), "")


def _misfits(text: TurnText) -> Iterator[Slip]:
    for call, span in zip(text.calls, text.spans.ended, strict=False):
        for misfit in call.misfits[:1]:
            value = span.arguments and span.arguments.find(misfit.path)
            start, end = (value.value or value.start, value.end) if value else (span.start, span.end)
            yield Slip("invalid_arguments", call.name, misfit.message, (start, end or text.length))
    yield from (Slip("invalid_answer", "", misfit.message) for misfit in text.answer_misfits[:1])


@functools.cache
def _builtin_names() -> set[str]:
    return {format.name for format in Catalogue().formats}
