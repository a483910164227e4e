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

from toolcall_proxy.core.chat import Delivery
from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.core.events import Cause, FinishReason
from toolcall_proxy.core.files import convert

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


class Capture(Struct, kw_only=True):
    """The stored document. Its field names are a file format, which docs/report.md describes."""

    capture: Literal["toolcall-proxy"] = "toolcall-proxy"
    version: Literal[1, 2] = 1
    time: datetime | None = None
    request_id: str = ""
    model: str = ""
    delivery: Delivery | None = None
    format: str
    definition: Json | None = None  # The format itself, unless it is built in.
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
    prompt: str = ""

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
    try:
        part.touch(mode=0o600, exist_ok=False)
        part.write_bytes(msgspec.json.format(msgspec.json.encode(capture)))
        part.rename(path)
    except OSError as error:
        log.warning("cannot save the capture %s: %s", path, error.strerror)
        with contextlib.suppress(OSError):
            part.unlink()
    else:
        _delete_oldest(path, max_bytes)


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
    if data.get("version", 1) not in (1, 2):
        raise SetupError(f"{source}: version {data['version']!r} is unknown to this release, which reads 1 and 2")
    return convert(data, Capture, source)
