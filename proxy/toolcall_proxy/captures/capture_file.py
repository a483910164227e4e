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
    """One try at mending a fault, as an edit of the text as it stood then."""

    cause: RecordedCause
    fault: int = 0  # the index of the fault's receipt, which all of its tries share
    tool: str = ""  # the tool of the faulty call
    argument: list[str | int] = []  # the path of the faulty value
    outcome: Literal["helped", "failed"]
    tokens: int
    keep: int
    written: str  # by the proxy and the model, in place of the old text after `keep`
    resume: int | None = None  # where the old text went on after that, in captures of releases that joined texts
    applied: bool  # false for a try that was not accepted
    note: str = ""  # what the model was told
    error: str = ""  # how the backend failed during this try

    def apply(self, text: str) -> str:
        rest = "" if self.resume is None else text[self.resume :]
        return text[: self.keep] + self.written + rest if self.applied else text


class RecordedFault(Struct):
    """A repair that the final text needed, or a place where it still breaks its schema."""

    kind: str
    tool: str = ""
    message: str = ""
    span: tuple[int, int] | None = None  # the faulty value in the final text, or else its call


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


class Later(Struct, kw_only=True):
    """A generation beyond the first, in version 1. Each retry there was a whole new turn."""

    cause: RecordedCause | None
    bridge: str = ""  # what the proxy wrote into the prompt to begin a new try
    start: Start | None = None  # None if the parser read on
    finish: FinishReason | None = None
    raw: str


class Capture(Struct, kw_only=True):
    capture: Literal["toolcall-proxy"] = "toolcall-proxy"
    version: Literal[1, 2] = 1
    time: datetime | None = None
    request_id: str = ""
    model: str = ""
    delivery: Delivery | None = None
    format: str
    definition: Json | None = None  # the format itself, unless it is built in
    reasoning_parser: str = "auto"
    end_tokens: tuple[str, ...] = ()
    start: Start = Start.TURN
    tools: dict[str, Schema] = {}
    finish: FinishReason | None = None  # None if the text was not read to its end
    raw: str  # of the first generation
    rewinds: list[Rewind] = []
    slips: list[RecordedFault] = []
    tokens: int | None = None  # of all generations
    sent: Sent | None = None
    later: list[Later] | UnsetType = UNSET
    prompt: str = ""

    def tries(self) -> list[Later]:
        """The turn's final text. In version 1, each try's text follows it."""
        text = functools.reduce(lambda text, rewind: rewind.apply(text), self.rewinds, self.raw)
        tries = [Later(cause=None, start=self.start, finish=self.finish, raw=text)]
        for one in self.later or ():
            if one.start:
                tries.append(one)
            else:
                tries[-1] = replace(tries[-1], finish=one.finish, raw=tries[-1].raw + one.raw)
        return tries


def prepare(folder: str) -> None:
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
    part = path.with_suffix(".part")  # so that no one reads half a capture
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
    """Keep the folder within its limit. It is listed only after each further hundredth of that has been written."""
    with contextlib.suppress(OSError):  # another worker may be deleting too
        _unlisted_bytes[path.parent] += path.stat().st_size
        if _unlisted_bytes[path.parent] >= max_bytes / 100:
            _unlisted_bytes[path.parent] = 0
            captures = [(file.stat(), file) for file in path.parent.glob("*.json") if _NAME.fullmatch(file.name)]
            for stat, file in sorted(captures, key=lambda one: -one[0].st_mtime_ns):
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
