"""Printing to the terminal, shared by the commands."""

import json
import re
import sys
import time
from typing import Self

from toolcall_proxy.core.errors import RequestError, SetupError

_LOG_SECONDS = 10.0


def explain(error: SetupError | RequestError) -> str:
    """Return the error's message. An unreachable backend gets a remedy, unless one already follows a semicolon."""
    unreachable = isinstance(error, RequestError) and error.code == "backend_unreachable" and ";" not in error.message
    return f"{error}; start it, or correct --backend-url" if unreachable else str(error)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False))


def print_row(label: str, text: str, width: int = 12) -> None:
    """Print a labelled row. Control characters are escaped, so that a model's text cannot control the terminal."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)
    print(label.ljust(width) + text.replace("\n", "\n" + " " * width), flush=True)


class Progress:
    """Says on standard error what a command is waiting for.

    A terminal gets one line, which is rewritten, and erased when the `with` block ends. A file or a pipe gets a line
    for each step, and a further line every few seconds while the model writes.
    """

    def __init__(self) -> None:
        self._in_place = sys.stderr.isatty()
        self._step, self._shown_at = "", 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._in_place:
            self._rewrite("")

    def show(self, step: str, tokens: int = 0) -> None:
        line, now = f"{step} (tokens so far: {tokens})" if tokens else step, time.monotonic()
        if self._in_place:
            self._rewrite(line)
        elif step != self._step or now - self._shown_at > _LOG_SECONDS:
            self._step, self._shown_at = step, now
            print(line, file=sys.stderr, flush=True)

    def _rewrite(self, line: str) -> None:
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
