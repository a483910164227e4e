"""Loads and checks format files, both the built-in files and the user's, and prints a format as such a file."""

import functools
import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import NODEFAULT, Struct, to_builtins
from msgspec.structs import fields, replace

from toolcall_proxy.core.errors import SetupError, suggest
from toolcall_proxy.core.files import check_version, convert, read_text
from toolcall_proxy.formats.definition import HOLE, CallSyntax, Format, Pair, fill, lead

_BUILTIN = Path(__file__).with_name("builtin")
_NOT_INHERITED = ("names", "reasoning_names", "models", "checked", "examples")
THINK_TAGS = (Pair(("<think>",), ("</think>",)),)  # The reasoning markers of a format that defines none.

Tables = dict[str, Any]


class Catalogue:
    """All known formats, found by name.

    The user's formats come first, so a user's format replaces a built-in format of the same name.
    """

    def __init__(self, paths: Iterable[str] = ()) -> None:
        own = {file: _read(file) for path in paths for file in _files(Path(path).expanduser())}
        tables = own | _builtin_tables()
        self.formats = [_build(file, tables) for file in tables]
        self.own_formats = self.formats[: len(own)]

    @property
    def tool_formats(self) -> list[Format]:
        return [format for format in self.formats if format.call]

    def find(self, name: str) -> Format:
        return _find(name, [(alias, format) for format in self.formats for alias in format.names], "tool-call parser")

    def with_reasoning(self, format: Format, name: str) -> Format:
        """Returns `format` with the reasoning markers that `--reasoning-parser` names."""
        if _normalised(name) == "auto":
            return format
        if _normalised(name) == "none":
            return replace(format, reasoning=())
        named = [(alias, other) for other in self.formats for alias in other.reasoning_names]
        named += [(alias, other) for other in self.formats for alias in other.names]
        other_format = _find(name, named, "reasoning parser")
        content, message_start = (
            other_format.content or format.content,
            other_format.message_start or format.message_start,
        )
        return replace(format, reasoning=other_format.reasoning, content=content, message_start=message_start)


def mistakes(format: Format) -> Iterator[str]:
    """Yields a message for each error in a format that the types of its fields cannot catch."""
    if not format.names and not format.reasoning_names:
        yield "names: a format needs at least one name"
    if format.names and not format.call:
        yield "call: a format needs a [call] table"
    if format.section and format.wrapper:
        yield "wrapper: calls stand in a section or in wrappers, not in both"
    pairs = {key: getattr(format, key) for key in ("content", "hidden", "section", "wrapper", "sibling", "argument")}
    pairs |= {f"reasoning[{index}]": pair for index, pair in enumerate(format.reasoning)}
    for key, pair in pairs.items():
        if pair and not (pair.close and all(map(lead, pair.close))):
            yield f"{key}.close: needs a marker that begins with fixed text"
        if pair and not all(lead(marker) or (format.channels and marker.strip()) for marker in pair.open):
            yield f"{key}.open: needs a marker that begins with fixed text"
    if format.argument and not all("{key}" in spelling for spelling in format.argument.open):
        yield "argument.open: every spelling needs the hole {key}"
    for marker in format.markers():
        if unknown := re.search(r"\{\w+\}", HOLE.sub("", marker)):
            yield f"the marker {marker!r} has the unknown hole {unknown[0]}"
    if format.decorated_name and "{name}" not in format.decorated_name:
        yield "decorated_name: needs the hole {name}"
    if not all(map(lead, format.end)):
        yield "end: needs markers that begin with fixed text"
    for index, call in enumerate(format.call):
        yield from (f"call[{index}].{mistake}" for mistake in _call_mistakes(call, format))


def format_file(format: Format) -> str:
    """The text of a format file that defines this format."""
    keys, tables = [f"version = {format.version}"], []
    for key, value in _non_default_fields(format):
        items = value if isinstance(value, tuple) else (value,)
        if not isinstance(items[0], Struct):
            keys.append(f"{key} = {_toml(value)}")
            continue
        for table in items:
            title = f"[[{key}]]" if len(items) > 1 else f"[{key}]"
            tables.append("\n".join([title, *(f"{name} = {_toml(item)}" for name, item in _non_default_fields(table))]))
    if not format.reasoning:  # Without the key, the format would get the default markers.
        keys.append("reasoning = []")
    return "\n\n".join(["\n".join(keys), *tables]) + "\n"


def _normalised(name: str) -> str:
    return re.sub("[-_]", "", name).lower()


def _find(name: str, named: list[tuple[str, Format]], what: str) -> Format:
    for alias, format in named:
        if _normalised(alias) == _normalised(name):
            return format
    hint = suggest(name, (alias for alias, _ in named)) or "."
    raise SetupError(f"unknown {what} {name!r}{hint} `toolcall-proxy formats` lists the names")


def _files(path: Path) -> list[Path]:
    """The format files at a path.

    In a folder, hidden files are skipped, because macOS and editors leave files such as `._name.toml` there.
    """
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() == ".toml")
    if not files:
        raise SetupError(f"{path}: this folder holds no .toml format file")
    return files


@functools.cache
def _builtin_tables() -> dict[Path, Tables]:
    return {file: _read(file) for file in _files(_BUILTIN)}


def _read(file: Path) -> Tables:
    try:
        tables = tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{file}: not valid TOML: {error}") from error
    check_version(tables, file)
    _as_lists(tables, "names", "reasoning_names", "examples", "end", "reasoning", "call")
    for value in tables.values():
        for table in value if isinstance(value, list) else [value]:
            if isinstance(table, dict):
                _as_lists(table, "open", "close")
    return tables


def _as_lists(table: Tables, *keys: str) -> None:
    """Wraps single items in lists, since a file may give one item where a list is expected."""
    table.update({key: [table[key]] for key in keys if key in table and not isinstance(table[key], list)})


def _inherit(file: Path, files: dict[Path, Tables], children: tuple[Path, ...] = ()) -> Tables:
    """A file's keys, merged over those of the format that it extends. `children` are the files that extend it."""
    own = dict(files[file])
    parent_name = own.pop("extends", None)
    if parent_name is None:
        return {"reasoning": to_builtins(THINK_TAGS)} | own
    others = {other: tables for other, tables in files.items() if other not in (file, *children)}
    parents = {name: other for other in reversed(others) for name in map(str, others[other].get("names", ()))}
    if str(parent_name) not in parents:
        raise SetupError(
            f"{file}: extends: no other format is named {parent_name!r}{suggest(str(parent_name), parents)}"
        )
    inherited = _inherit(parents[str(parent_name)], files, (file, *children))
    return {key: value for key, value in inherited.items() if key not in _NOT_INHERITED} | own


def _build(file: Path, files: dict[Path, Tables]) -> Format:
    format = convert(_inherit(file, files), Format, file)
    if mistake := next(mistakes(format), None):
        raise SetupError(f"{file}: {mistake}")
    return format


def _call_mistakes(call: CallSyntax, format: Format) -> Iterator[str]:
    if call.has_tags and not format.argument:
        yield f"body: {call.body!r} needs an [argument] table"
    if call.body == "bare_keys" and not (format.strings and lead(format.strings.quote)):
        yield "body: 'bare_keys' needs a [strings] table with a quote"
    if (call.named or call.body not in ("json", "python")) and not all("{name}" in marker for marker in call.open):
        yield "open: every spelling needs the hole {name}"
    by_name = format.channels or (call.bare and all(marker.startswith("{name}") for marker in call.open))
    if not by_name and not all(lead(marker) or not marker.strip() for marker in call.open):
        yield "open: needs a marker that begins with fixed text"
    if call.unmarked and not (call.bare or format.group):
        yield "open: an empty opener needs bare = true"
    if not all(map(lead, call.close)):
        yield "close: needs a marker that begins with fixed text"
    if call.list and call.list.count("{calls}") != 1:
        yield "list: needs the hole {calls}"
    if call.object and not _is_call_object(call.object):
        yield 'object: must be a JSON object with "{name}" and, after it, {arguments}'


def _is_call_object(spelling: str) -> bool:
    try:
        sample = json.loads(fill(spelling, name="name", arguments="{}", index=0, ordinal=1))
    except ValueError:
        return False
    return isinstance(sample, dict) and re.search(r'"\{name\}".*: *\{arguments\}', spelling) is not None


def _non_default_fields(table: Struct) -> Iterator[tuple[str, object]]:
    for field in fields(table):
        value = getattr(table, field.name)
        if field.default is NODEFAULT or value != field.default:
            yield field.name, value


def _toml(value: object) -> str:
    """Writes a value as TOML, whose strings, numbers and arrays are like JSON's.

    A list of one item becomes that item.
    """
    single = value[0] if isinstance(value, tuple) and len(value) == 1 else value
    return json.dumps(single, ensure_ascii=False).replace("\x7f", "\\u007f")
