"""Reads a capture as a case: the faults of one answer, what was done about each, and what the client got."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from os.path import commonprefix
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from toolcall_proxy.captures import capture_file
from toolcall_proxy.captures.capture_file import (
    Capture,
    PromptReading,
    RecordedFault,
    Rewind,
    Sent,
    SentCall,
    TurnAttempt,
)
from toolcall_proxy.captures.locating import Span, find_place, value_span
from toolcall_proxy.captures.recording import repairs_in, what_was_sent
from toolcall_proxy.captures.wording import UNREPAIRED
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.core.files import read_text
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.formats.writing import write_json
from toolcall_proxy.generation.prefix_breaks import BLOCK_CHARACTERS
from toolcall_proxy.generation.rules.runaways import RUNAWAY_CHARACTERS, find_run
from toolcall_proxy.parsing.emitter import ParsedCall
from toolcall_proxy.schema.validation import Uncheckable, find_violations
from toolcall_proxy.schema.violations import Path as ValuePath

SHORTEST_EXCERPT = 200  # The page never cuts a text of this many characters.
_RUNAWAYS = ("value_loop", "content_loop", "call_flood")

# An intervention `helped` or `failed`. Any other fault was `repaired` by the parser, or `left` as the model wrote it.
Outcome = Literal["helped", "failed", "repaired", "left", "unknown"]
Status = Literal["clean", "fixed", "unfixed", "unknown", "error"]


class Marked(NamedTuple):
    """A text, the part of it to point out, and the place within a long part that must not be cut from the page."""

    text: str
    span: Span | None = None
    place: Span | None = None


@dataclass
class Fault:
    cause: str
    tool: str
    outcome: Outcome
    before: Marked
    after: Marked | None = None  # The text after an accepted attempt.
    attempts: list[Rewind] = field(default_factory=list)
    argument: str = ""
    detail: str = ""  # The schema that the value had to match, or how the value violates it.
    count: int = 1  # Equal faults in one answer are shown once.
    runaway_tokens: int = 0  # What the model spent on repeating itself before it was stopped.

    @property
    def tokens(self) -> int:
        return self.runaway_tokens + sum(attempt.tokens for attempt in self.attempts)

    @property
    def status(self) -> Status:
        return "unknown" if self.outcome == "unknown" else "unfixed" if self.outcome in ("failed", "left") else "fixed"


@dataclass
class Case:
    file: Path
    time: datetime
    model: str
    version: int
    faults: list[Fault]
    raw: str
    tokens: int
    sent: Sent | None  # Version 1 lacks this, so the parse of its last attempt is used, if the format is known.
    ids: list[str]
    reading: PromptReading | None  # Only an answer's first choice has this, since the choices share one prompt.
    prompt_at_break: str

    @property
    def error(self) -> str:
        """The code of the error that the client got. It is empty if the client had disconnected."""
        code = self.sent.error.code if self.sent and self.sent.error else ""
        return "" if code == "client_gone" else code

    @property
    def status(self) -> Status:
        statuses = {fault.status for fault in self.faults}
        worst_first: tuple[Status, ...] = ("unknown", "unfixed", "fixed")
        return "error" if self.error else next((status for status in worst_first if status in statuses), "clean")


async def load(file: Path, catalogue: Catalogue) -> Case:
    """Raise SetupError, with the file's name, if the file is not a valid capture."""
    capture = capture_file.read(read_text(file), file)
    if not capture:
        raise SetupError(f"{file}: not a capture")
    try:
        time = (capture.time or datetime.fromtimestamp(file.stat().st_mtime, UTC)).astimezone(UTC)
    except (OSError, OverflowError, ValueError) as error:
        raise SetupError(f"{file}: cannot be dated: {error}") from error
    try:
        format = capture.find_format(catalogue)
    except SetupError:
        format = None
    final = capture.attempts()[-1]
    if capture.version == 1:
        faults, (recorded, sent) = [*_later_turns(capture, format)], _parsed(capture, final, format)
    else:
        faults, recorded, sent = [*_interventions(capture)], capture.faults, capture.sent
    if sent:
        recorded = recorded + [fault async for fault in _invalid_calls(capture, sent, format)]
    faults = _with_final_faults(faults, recorded, final.raw)
    if format:
        for fault in faults:
            await _locate(capture, format, fault)
    reading = None if capture.choice else capture.reading
    at = reading.prefix_break_at if reading else None
    at_break = "" if at is None else capture.prompt[at : at + BLOCK_CHARACTERS]
    tokens = capture.tokens or 0
    return Case(
        file, time, capture.model, capture.version, faults, capture.raw, tokens, sent, capture.ids, reading, at_break
    )


async def _invalid_calls(capture: Capture, sent: Sent, format: Format | None) -> AsyncIterator[RecordedFault]:
    """Check the calls that the client got against the captured tools, as the server does only in some requests."""
    known = {fault.tool for fault in capture.faults if fault.kind in ("invalid_arguments", "unknown_tool")}
    parsed: list[ParsedCall] | None = None
    for index, call in enumerate(sent.calls):
        if call.complete and call.name not in known and (found := await _check(call, capture.tools.get(call.name))):
            fault, path = found
            parsed = _complete_calls(capture, format) if parsed is None else parsed
            for written in parsed[index : index + 1]:
                fault.span = value_span(written, path) or (written.start, written.end or 0)
            yield fault


async def _check(call: SentCall, schema: Schema | None) -> tuple[RecordedFault, ValuePath] | None:
    """Return the call's first fault, and the path of the value that has it."""
    if schema is None:
        return RecordedFault("unknown_tool", call.name), ()
    try:
        violations = await find_violations(call.arguments, schema)
    except Uncheckable as error:
        violations = await find_violations(call.arguments, schema, partial=True)
        # A flaw in the schema says nothing about the call, but a check that failed must not pass for a clean one.
        if not violations and not error.schema_at_fault:
            return RecordedFault("unchecked_arguments", call.name, error.message), ()
    if not violations:
        return None
    return RecordedFault("invalid_arguments", call.name, violations[0].message), violations[0].path


def _complete_calls(capture: Capture, format: Format | None) -> list[ParsedCall]:
    if not format:
        return []
    final = capture.attempts()[-1]
    parser = capture.parser(format, final.start)
    parser.feed(final.raw)
    parser.finish(final.finish or "length")
    return [call for call in parser.calls if call.status == "complete"]


async def _locate(capture: Capture, format: Format, fault: Fault) -> None:
    """Give a long marked text the place of its fault, and the text that replaced it the place where the two part."""
    text, span, _ = fault.before
    if not span or span[1] - span[0] <= SHORTEST_EXCERPT or fault.cause in _RUNAWAYS:
        return
    fault.before = Marked(text, span, await find_place(capture, format, text, fault.cause, span))
    if (after := fault.after) and after.span:
        at = len(commonprefix([text, after.text]))  # noqa: RUF071
        if after.span[0] <= at < after.span[1]:
            fault.after = after._replace(place=(at, at + 1))


def _interventions(capture: Capture) -> Iterator[Fault]:
    """Yield one fault for each intervention, with the outcome of its last attempt."""
    text, faults = capture.raw, dict[int, Fault]()
    for rewind in capture.rewinds:
        before, text = text, rewind.apply(text)
        if not (fault := faults.get(rewind.fault)):
            marked = Marked(before, (rewind.keep, len(before) if rewind.resume is None else rewind.resume))
            fault = faults[rewind.fault] = Fault(rewind.cause, rewind.tool, rewind.outcome, marked)
            fault.argument = ".".join(map(str, rewind.argument))
            fault.detail = _expected(capture, rewind) if rewind.cause == "invalid_arguments" else ""
            if rewind.cause in _RUNAWAYS:
                _charge_runaway(capture, fault, rewind)
        fault.attempts.append(rewind)
        fault.tool, fault.outcome = rewind.tool, rewind.outcome
        if rewind.applied:
            fault.after = Marked(text, (rewind.keep, rewind.keep + len(rewind.written)))
    yield from faults.values()


def _charge_runaway(capture: Capture, fault: Fault, stop: Rewind) -> None:
    """Stopping costs nothing, but the repeats did. They get their share, by length, of the tokens of their text."""
    text = fault.before.text
    run = find_run(text, RUNAWAY_CHARACTERS)  # A stream keeps the repeats that it has sent, so `keep` may be later.
    start = min(stop.keep, run.start + len(run.unit)) if run else stop.keep
    tokens = (capture.tokens or 0) - sum(rewind.tokens for rewind in capture.rewinds if not rewind.applied)
    fault.before = Marked(text, (start, len(text)))
    fault.runaway_tokens = tokens * max(0, len(text) - start) // max(1, len(text))


def _expected(capture: Capture, rewind: Rewind) -> str:
    schema: Any = capture.tools.get(rewind.tool)
    try:
        for step in rewind.argument:
            schema = schema["items"] if isinstance(step, int) else schema["properties"][step]
        return "Expected " + write_json({key: value for key, value in schema.items() if key != "description"})
    except (LookupError, TypeError, AttributeError):  # The key is undeclared, or the schema uses `anyOf` or `$ref`.
        return ""


def _with_final_faults(faults: list[Fault], final: list[RecordedFault], text: str) -> list[Fault]:
    """Add the faults of the final text. A fault that remains because its intervention failed is not counted twice."""
    failed, added = [fault for fault in faults if fault.outcome == "failed"], dict[tuple[str, str], Fault]()
    for recorded in final:
        kind, tool = recorded.kind, recorded.tool
        if same := next((fault for fault in failed if fault.cause == kind and tool in ("", fault.tool)), None):
            failed.remove(same)
            same.detail = recorded.message or same.detail
        elif earlier := added.get((kind, tool)):
            earlier.count += 1
        else:
            outcome: Outcome = "left" if kind in UNREPAIRED else "repaired"
            added[kind, tool] = Fault(kind, tool, outcome, Marked(text, recorded.span), detail=recorded.message)
    return [*faults, *added.values()]


def _later_turns(capture: Capture, format: Format | None) -> Iterator[Fault]:
    """Version 1 holds only the texts and the cause of each further generation, so the texts are parsed again."""
    current = TurnAttempt(cause=None, start=capture.start, finish=capture.finish, raw=capture.raw)
    for later in capture.later or ():
        old, kept = current.raw, "" if later.start else current.raw
        span, tool = (len(old), len(old)), ""
        if later.start:  # This was a new turn. The faulty tool is known only if the old turn called one tool.
            recorded, sent = _parsed(capture, current, format)
            tools = {fault.tool for fault in recorded} | {call.name for call in (sent.calls if sent else ())}
            span, tool = (0, len(old)), "".join(tools) if len(tools - {""}) == 1 else ""
        current = replace(later, start=later.start or current.start, raw=kept + later.raw)
        after = Marked(current.raw, (len(kept), len(current.raw)))
        yield Fault(later.cause or "resume", tool, "unknown", Marked(old, span), after)


def _parsed(capture: Capture, turn: TurnAttempt, format: Format | None) -> tuple[list[RecordedFault], Sent | None]:
    if not format:
        return [], None
    parser = capture.parser(format, turn.start)
    events = parser.feed(turn.raw) + parser.finish(turn.finish or "length")
    return [*repairs_in(events, parser.calls, len(turn.raw))], what_was_sent(events)
