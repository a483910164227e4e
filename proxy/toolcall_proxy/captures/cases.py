"""Reads a capture as a case: the faults of one answer, what was done about each, and what the client got."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from toolcall_proxy.captures import capture_file
from toolcall_proxy.captures.capture_file import Capture, RecordedFault, Rewind, Sent, TurnAttempt
from toolcall_proxy.captures.recording import repairs_in, what_was_sent
from toolcall_proxy.captures.wording import UNREPAIRED
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.core.files import read_text
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.formats.writing import write_json
from toolcall_proxy.parsing.parser import FormatParser

# An intervention `helped` or `failed`. Any other fault was `repaired` by the parser, or `left` as the model wrote it.
Outcome = Literal["helped", "failed", "repaired", "left", "unknown"]
Status = Literal["clean", "fixed", "unfixed", "unknown", "error"]


class Marked(NamedTuple):
    """A text, and the part of it to point out."""

    text: str
    span: tuple[int, int] | None = None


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

    @property
    def tokens(self) -> int:
        return sum(attempt.tokens for attempt in self.attempts)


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

    @property
    def error(self) -> str:
        """The code of the error that the client got. It is empty if the client had disconnected."""
        code = self.sent.error.code if self.sent and self.sent.error else ""
        return "" if code == "client_gone" else code

    @property
    def status(self) -> Status:
        outcomes = {fault.outcome for fault in self.faults}
        if self.error:
            return "error"
        if "unknown" in outcomes:
            return "unknown"
        return "unfixed" if outcomes & {"failed", "left"} else "fixed" if outcomes else "clean"


def load(file: Path, catalogue: Catalogue) -> Case:
    """Raise SetupError, with the file's name, if the file is not a valid capture."""
    capture = capture_file.read(read_text(file), file)
    if not capture:
        raise SetupError(f"{file}: not a capture")
    try:
        time = (capture.time or datetime.fromtimestamp(file.stat().st_mtime, UTC)).astimezone(UTC)
    except (OSError, OverflowError, ValueError) as error:
        raise SetupError(f"{file}: cannot be dated: {error}") from error
    if capture.version == 1:
        faults, sent = _of_version_1(capture, catalogue)
    else:
        faults = _with_final_faults([*_interventions(capture)], capture.faults, capture.attempts()[0].raw)
        sent = capture.sent
    return Case(file, time, capture.model, capture.version, faults, capture.raw, capture.tokens or 0, sent)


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
        fault.attempts.append(rewind)
        fault.tool, fault.outcome = rewind.tool, rewind.outcome
        if rewind.applied:
            fault.after = Marked(text, (rewind.keep, rewind.keep + len(rewind.written)))
    yield from faults.values()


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


def _of_version_1(capture: Capture, catalogue: Catalogue) -> tuple[list[Fault], Sent | None]:
    """Version 1 holds only the texts and the cause of each further generation, so the texts are parsed again."""
    faults, current = (
        list[Fault](),
        TurnAttempt(cause=None, start=capture.start, finish=capture.finish, raw=capture.raw),
    )
    for later in capture.later or ():
        old, kept = current.raw, "" if later.start else current.raw
        span, tool = (len(old), len(old)), ""
        if later.start:  # This was a new turn. The faulty tool is known only if the old turn called one tool.
            recorded, sent = _parsed(capture, current, catalogue)
            tools = {fault.tool for fault in recorded} | {call.name for call in (sent.calls if sent else ())}
            span, tool = (0, len(old)), "".join(tools) if len(tools - {""}) == 1 else ""
        current = replace(later, start=later.start or current.start, raw=kept + later.raw)
        after = Marked(current.raw, (len(kept), len(current.raw)))
        faults.append(Fault(later.cause or "resume", tool, "unknown", Marked(old, span), after))
    recorded, sent = _parsed(capture, current, catalogue)
    return _with_final_faults(faults, recorded, current.raw), sent


def _parsed(capture: Capture, turn: TurnAttempt, catalogue: Catalogue) -> tuple[list[RecordedFault], Sent | None]:
    try:
        format = catalogue.with_reasoning(catalogue.find(capture.format), capture.reasoning_parser)
    except SetupError:
        return [], None
    format = replace(format, end=capture.end_tokens or format.end)
    parser = FormatParser(format, capture.tools, turn.start or Start.TURN)
    events = parser.feed(turn.raw) + parser.finish(turn.finish or "length")
    return [*repairs_in(events, parser.calls, len(turn.raw))], what_was_sent(events)
