"""What the debugging commands share: their input, and printing."""

import json
import re
import sys
from pathlib import Path

from proxy.errors import SetupError


def read_input(file: str) -> str:
    """Line ends stay as they are, since they may be part of an argument."""
    try:
        return (sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()).decode("utf-8-sig")
    except OSError as error:
        raise SetupError(f"{file}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{file}: byte {error.start} is not UTF-8; save the file as UTF-8") from error


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False))


def print_row(label: str, text: str, width: int = 12) -> None:
    """A model's text may hold control characters, which must not reach the terminal as commands."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)
    print(label.ljust(width) + text.replace("\n", "\n" + " " * width))
