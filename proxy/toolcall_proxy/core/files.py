"""Reads the files that users write, and reports a mistake with the name of the file and of the key."""

import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from toolcall_proxy.core.errors import SetupError, problem_and_place, suggest

T = TypeVar("T")


def read_text(path: Path, *, newline: str | None = None) -> str:
    """Read a UTF-8 file, or standard input for `-`. `newline` is passed to `open`."""
    try:
        piped = str(path) == "-"
        with open(0 if piped else path, encoding="utf-8-sig", newline=newline, closefd=not piped) as file:
            return file.read()
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from error


def check_version(data: dict[str, Any], source: object) -> None:
    if str(data.get("version", 1)) != "1":
        raise SetupError(f"{source}: version {data['version']!r} is unknown to this release, which reads version 1")


def convert(data: object, kind: type[T], source: object) -> T:
    """Convert `data` to `kind`. Text is accepted for numbers and booleans, since flags and variables are text."""
    try:
        return msgspec.convert(data, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, place = problem_and_place(error)
        expected = _type_at(kind, place)
        if unknown := re.search("unknown field '(.*)'", problem):
            problem = f"unknown key {unknown[1]!r}{suggest(unknown[1], _fields(expected))}"
        elif (word := re.search("Invalid enum value '(.*)'", problem)) and isinstance(expected, inspect.LiteralType):
            words = [*map(str, expected.values)]
            problem += suggest(word[1], words) or f"; expected one of {', '.join(words)}"
        raise SetupError(f"{source}: {place + ': ' if place else ''}{problem}") from error


def _type_at(kind: type, place: str) -> inspect.Type:
    info = inspect.type_info(kind)
    for key in re.findall(r"[A-Za-z_]\w*", place):
        info = _fields(info).get(key, info)
    info = info.type if isinstance(info, inspect.Metadata) else info
    return info.item_type if isinstance(info, inspect.CollectionType) else info


def _fields(info: inspect.Type) -> dict[str, inspect.Type]:
    match info:
        case inspect.StructType(fields=fields):
            return {field.encode_name: field.type for field in fields}
        case inspect.Metadata(type=inner) | inspect.CollectionType(item_type=inner):
            return _fields(inner)
        case inspect.UnionType(types=types):
            return {key: value for member in types for key, value in _fields(member).items()}
    return {}
