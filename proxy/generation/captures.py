"""A request's prompt and raw output, saved so that `toolcall-proxy parse` can replay it."""

import contextlib
import logging
import os
import re
import secrets
from collections import Counter
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from proxy.core.errors import SetupError
from proxy.core.events import FinishReason
from proxy.core.files import check_version, convert
from proxy.core.plan import Start
from proxy.core.schemas import Schema
from proxy.generation.job import Job
from proxy.generation.segments import Cause

log = logging.getLogger(__name__)

_NAME = re.compile(r".+-[0-9a-f]{6}\.json")
_unlisted_bytes = Counter[Path]()


class Later(Struct, kw_only=True):
    """A generation beyond the first."""

    cause: Cause | None
    bridge: str = ""  # what the proxy wrote into the prompt to begin a new try
    start: Start | None = None  # None if the parser read on
    finish: FinishReason | None = None
    raw: str


class Capture(Struct, kw_only=True):
    capture: Literal["toolcall-proxy"] = "toolcall-proxy"
    version: int = 1
    format: str
    reasoning_parser: str = "auto"
    end_tokens: tuple[str, ...] = ()
    start: Start = Start.TURN
    tools: dict[str, Schema] = {}
    finish: FinishReason | None = None  # None if the stream was not read to its end
    raw: str
    later: list[Later] = []
    prompt: str = ""

    def tries(self) -> list[Later]:
        """Each with the generations that read on in it."""
        tries = [Later(cause=None, start=self.start, finish=self.finish, raw=self.raw)]
        for one in self.later:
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


def save(folder: str, job: Job, max_bytes: int) -> None:
    """One file a choice, which only its owner can read: it holds users' text."""
    profile = job.loaded.profile
    for first, *later in job.stats.turns:
        capture = Capture(
            format=profile.format.name,
            reasoning_parser=profile.reasoning_parser,
            end_tokens=profile.format.end,
            start=job.plan.start,
            tools={tool.name: tool.parameters for tool in job.chat.offered_tools},
            finish=first.finish,
            raw=first.raw,
            later=[
                Later(
                    cause=one.segment.cause,
                    bridge=one.segment.bridge,
                    start=one.segment.start,
                    finish=one.finish,
                    raw=one.raw,
                )
                for one in later
            ],
            prompt=job.plan.prompt,
        )
        # Clients choose request ids, and may repeat one.
        path = Path(folder, f"{job.stats.request_id}-{secrets.token_hex(3)}.json")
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
            _account(path, max_bytes)


def _account(path: Path, max_bytes: int) -> None:
    """The folder is listed only once in a while: each time that a further hundredth of its limit has been written."""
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
    """None if the text is not a capture, and so is a model's output itself."""
    if '"capture"' not in text[:200]:
        return None
    try:
        data = msgspec.json.decode(text, type=dict)
    except ValueError as error:
        if "toolcall-proxy" in text[:200]:
            raise SetupError(f"{source}: a damaged capture: {error}") from error
        return None
    if data.get("capture") != "toolcall-proxy":
        return None
    check_version(data, source)
    return convert(data, Capture, source)
