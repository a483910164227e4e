"""The capture file, which holds one choice of an answer for `toolcall-proxy parse` and `toolcall-proxy report`."""

import contextlib
import functools
import logging
import os
import re
import secrets
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from toolcall_proxy.core.chat import Delivery, InterventionName, ToolChoice
from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.core.completion import Constraint, Start
from toolcall_proxy.core.errors import RequestError, SetupError
from toolcall_proxy.core.events import Cause, FinishReason, Usage
from toolcall_proxy.core.files import convert, read_text
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.generation.actions import Limits
from toolcall_proxy.generation.prefix_breaks import BreakCause
from toolcall_proxy.parsing.parser import FormatParser

log = logging.getLogger(__name__)

_NAME = re.compile(r".+-[0-9a-f]{6}\.json")
_unlisted_bytes = Counter[Path]()

# Stored captures may name causes for which the proxy no longer intervenes.
RecordedCause = Cause | Literal["repeated_call", "announced_step"]


class Rewind(Struct, kw_only=True):
    """One generation that an intervention asked for, described as an edit of the text at that time."""

    cause: RecordedCause
    fault: int = 0  # The index of the intervention. All attempts at one fault share it.
    tool: str = ""  # The tool of the faulty call.
    argument: list[str | int] = []  # The path of the faulty value.
    outcome: Literal["helped", "failed"]
    tokens: int
    keep: int  # How many characters of the old text were kept.
    written: str  # What the proxy and the model wrote in place of the old text after `keep`.
    resume: int | None = None  # Where the old text continued after `written`. Only older captures have this.
    applied: bool  # False if the attempt was discarded.
    note: str = ""  # What the model was told.
    error: str = ""  # How the backend failed during this attempt.

    def apply(self, text: str) -> str:
        rest = "" if self.resume is None else text[self.resume :]
        return text[: self.keep] + self.written + rest if self.applied else text


class RecordedFault(Struct):
    """A repair that the final text needed, or a place where it still breaks its schema."""

    kind: str
    tool: str = ""
    message: str = ""
    span: tuple[int, int] | None = None  # The position of the faulty value in the final text, or else of its call.


class SentCall(Struct):
    name: str
    arguments: str
    complete: bool = True


class Failure(Struct):
    """The error that ended a request. The code `client_gone` means that the client left first."""

    code: str
    message: str = ""

    @classmethod
    def of(cls, error: RequestError) -> "Failure":
        return cls(error.code or "invalid_request", error.message)


class Sent(Struct):
    """What the client got."""

    reasoning: str = ""
    content: str = ""
    calls: list[SentCall] = []
    finish: FinishReason | None = None
    error: Failure | None = None


class TurnAttempt(Struct, kw_only=True):
    """The text of one attempt at a turn. Version 1 stored each generation after the first in this form."""

    cause: RecordedCause | None
    bridge: str = ""  # What the proxy appended to the prompt to begin a new attempt.
    start: Start | None = None  # None if the generation continued the previous text.
    finish: FinishReason | None = None
    raw: str


class RecordedDelta(Struct, omit_defaults=True):
    """A delta that holds more than text. Logprobs and token ids are not recorded."""

    text: str = ""
    finish: FinishReason | None = None
    usage: Usage | None = None


class StreamError(Struct):
    kind: Literal["broken", "outage", "refused"]
    code: str | None
    message: str


class RecordedStream(Struct, kw_only=True):
    """What the backend sent for one generation."""

    cause: RecordedCause | None = None
    keep: int = 0
    escaped: bool = False
    # The deltas that arrived together, since those decide what a stream had sent. An empty read is the stream's end.
    reads: list[list[str | RecordedDelta]] = []
    error: StreamError | None = None  # What came after the reads.


class Options(Struct, kw_only=True):
    """The fields of the resolved `Chat` that the turn loop reads, apart from the tools and the delivery."""

    stream: bool = False
    agent_mode: bool = False
    interventions: frozenset[InterventionName] | None = None
    choice: ToolChoice = ToolChoice()
    parallel: bool = True
    answer_schema: Schema | None = None
    stop: list[str] = []
    include_stop: bool = False
    include_reasoning: bool = True
    thinking_budget: int | None = None
    continue_final_message: bool = False


class Recording(Struct, kw_only=True):
    """The inputs of the turn loop, with which it can be run again."""

    options: Options
    strict_tools: list[str] = []
    limits: Limits
    constraint: Constraint = Constraint()
    escaped_tokens: list[str] = []  # The model's special tokens, if a prompt held one in its escaped form.
    streams: list[RecordedStream]
    interruption: Failure | None = None  # A failure from outside the loop, such as that of another choice.


class PromptReading(Struct, kw_only=True):
    """How much of the prompt the engine had cached, and why the prompt did not extend the previous one."""

    tokens: int = 0
    cached: int | None = None  # None if the engine did not say.
    prefix_break: BreakCause | None = None
    prefix_break_at: int | None = None


class Capture(Struct, kw_only=True):
    """The stored document. Its field names are a file format, which docs/internals/captures.md describes."""

    capture: Literal["toolcall-proxy"] = "toolcall-proxy"
    version: Literal[1, 2, 3] = 1
    proxy_version: str = ""
    time: datetime | None = None
    request_id: str = ""
    response_id: str = ""
    call_ids: list[str] = []
    choice: int = 0
    route: str = ""
    api: str = ""
    backend: str = ""  # The kind of engine.
    model: str = ""
    sampling: Json = {}  # As the first generation got them, with the defaults of the settings and the model.
    delivery: Delivery | None = None
    format: str
    definition: Json | None = None  # The format itself, unless it is a built-in format as it stands.
    reasoning_parser: str = "auto"
    end_tokens: tuple[str, ...] = ()
    start: Start = Start.TURN
    tools: dict[str, Schema] = {}
    finish: FinishReason | None = None  # None if the text was not read to its end.
    raw: str  # The text of the first generation.
    rewinds: list[Rewind] = []
    faults: list[RecordedFault] = msgspec.field(default=[], name="slips")
    tokens: int | None = None  # The tokens of all generations together.
    sent: Sent | None = None
    later: list[TurnAttempt] | UnsetType = UNSET  # Only version 1 has this.
    reading: PromptReading | None = None
    prompt: str = ""
    # Only version 3 has these two, and a capture that would be too large with them lacks them.
    request: Json | None = None
    recording: Recording | None = None

    @property
    def ids(self) -> list[str]:
        return [id for id in (self.request_id, self.response_id, *self.call_ids) if id]

    def find_format(self, catalogue: Catalogue) -> Format:
        """The format that the text was parsed with, unless the catalogue has a user's own file of that name."""
        if self.definition and not any(self.format in own.names for own in catalogue.own_formats):
            return convert(self.definition, Format, "the capture's definition")
        return self.adapted(catalogue.find(self.format), catalogue)

    def adapted(self, format: Format, catalogue: Catalogue) -> Format:
        """A format with the reasoning markers and the end tokens of the capture's model."""
        return replace(catalogue.with_reasoning(format, self.reasoning_parser), end=self.end_tokens or format.end)

    def parser(self, format: Format, start: Start | None = None) -> FormatParser:
        """A parser for one of the capture's texts."""
        respelled = any(fault.kind == "respelled_name" for fault in self.faults)
        return FormatParser(format, self.tools, start or self.start, respell_names=respelled)

    def attempts(self) -> list[TurnAttempt]:
        """Return the turn's final text. In version 1 each retry was a new turn, so the retries' texts follow."""
        text = functools.reduce(lambda text, rewind: rewind.apply(text), self.rewinds, self.raw)
        attempts = [TurnAttempt(cause=None, start=self.start, finish=self.finish, raw=text)]
        for generation in self.later or ():
            if generation.start:
                attempts.append(generation)
            else:
                attempts[-1] = replace(attempts[-1], finish=generation.finish, raw=attempts[-1].raw + generation.raw)
        return attempts


def prepare(folder: str) -> None:
    """Create the folder at start, so that a wrong path is reported before the first request."""
    try:
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"capture_dir: cannot make {folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise SetupError(f"capture_dir: {folder} is not writable")


def save(folder: str, capture: Capture, max_bytes: int) -> None:
    """Write a file that only its owner can read, since it holds users' text."""
    # Clients choose request ids, and may repeat one.
    path = Path(folder, f"{capture.request_id}-{secrets.token_hex(3)}.json")
    part = path.with_suffix(".part")  # The file is renamed when it is complete, so no reader sees a part of it.
    versions = capture, replace(capture, request=None), replace(capture, request=None, recording=None)
    if not (data := next((data for data in map(_encoded, versions) if len(data) <= max_bytes), None)):
        log.warning("cannot save the capture %s: it is larger than max_capture_bytes", path)
        return
    try:
        part.touch(mode=0o600, exist_ok=False)
        part.write_bytes(data)
        part.rename(path)
    except OSError as error:
        log.warning("cannot save the capture %s: %s", path, error.strerror)
        with contextlib.suppress(OSError):
            part.unlink()
    else:
        _delete_oldest(path, max_bytes)


def _encoded(capture: Capture) -> bytes:
    """Each key gets one line. Full indentation would take several lines for each recorded token."""
    fields = msgspec.json.decode(msgspec.json.encode(capture), type=dict[str, msgspec.Raw])
    return b"{\n%b\n}\n" % b",\n".join(b'  "%b": %b' % (key.encode(), value) for key, value in fields.items())


def _delete_oldest(path: Path, max_bytes: int) -> None:
    """Keep the folder within its limit. Listing it is slow, so that happens once per hundredth of the limit."""
    with contextlib.suppress(OSError):  # Another worker may be deleting the same files.
        _unlisted_bytes[path.parent] += path.stat().st_size
        if _unlisted_bytes[path.parent] >= max_bytes / 100:
            _unlisted_bytes[path.parent] = 0
            captures = [(file.stat(), file) for file in path.parent.glob("*.json") if _NAME.fullmatch(file.name)]
            for stat, file in sorted(captures, key=lambda entry: -entry[0].st_mtime_ns):
                max_bytes -= stat.st_size
                if max_bytes < 0 and file != path and _is_capture(file):
                    file.unlink(missing_ok=True)


def _is_capture(file: Path) -> bool:
    with file.open("rb") as opened:
        return b'"capture": "toolcall-proxy"' in opened.read(100)


def read(text: str, source: object) -> Capture | None:
    """The capture in this text, or None if the text is something else, such as a model's raw output."""
    if '"capture"' not in text[:200]:
        return None
    try:
        data = msgspec.json.decode(text, type=dict)
    except (ValueError, RecursionError) as error:
        if "toolcall-proxy" in text[:200]:
            raise SetupError(f"{source}: a damaged capture: {error}") from error
        return None
    if data.get("capture") != "toolcall-proxy":
        return None
    if data.get("version", 1) not in (1, 2, 3):
        raise SetupError(f"{source}: version {data['version']!r} is unknown to this release, which reads 1 to 3")
    return convert(data, Capture, source)


def files_at(path: Path) -> list[Path]:
    """List the captures at a path. Hidden files are skipped, since macOS and editors create such files."""
    try:
        files = sorted(path.iterdir())
    except NotADirectoryError:
        return [path]
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}; give the folder that --capture-dir names") from error
    return [file for file in files if file.suffix == ".json" and not file.name.startswith(".")]


def find(folder: Path, id: str) -> Path:
    """Find the capture of the request, response or call with this id. Later requests quote a call's id too."""
    found = []
    for file in files_at(folder):
        with contextlib.suppress(SetupError):  # The file is damaged, or a running proxy has just deleted it.
            if id in (text := read_text(file)) and (capture := read(text, file)) and id in capture.ids:
                found.append(file)
    if not found:
        raise SetupError(f"{folder}: no capture has the id {id!r}")
    if found[1:]:
        raise SetupError(f"{len(found)} captures have the id {id!r}; name one: {', '.join(map(str, found))}")
    return found[0]
