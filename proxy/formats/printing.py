"""Prints a format as the text of a format file."""

import json
from collections.abc import Iterator

from msgspec import NODEFAULT, Struct
from msgspec.structs import fields

from proxy.formats.schema import Format


def format_file(format: Format) -> str:
    keys, tables = [f"version = {format.version}"], []
    for key, value in _given(format):
        items = value if isinstance(value, tuple) else (value,)
        if not isinstance(items[0], Struct):
            keys.append(f"{key} = {_toml(value)}")
            continue
        for table in items:
            title = f"[[{key}]]" if len(items) > 1 else f"[{key}]"
            tables.append("\n".join([title, *(f"{name} = {_toml(item)}" for name, item in _given(table))]))
    if not format.reasoning:  # Without the key, the format would get the default markers.
        keys.append("reasoning = []")
    return "\n\n".join(["\n".join(keys), *tables]) + "\n"


def _given(table: Struct) -> Iterator[tuple[str, object]]:
    for field in fields(table):
        value = getattr(table, field.name)
        if field.default is NODEFAULT or value != field.default:
            yield field.name, value


def _toml(value: object) -> str:
    """JSON's strings, numbers and arrays are TOML's too. A list of one item is written as that item."""
    single = value[0] if isinstance(value, tuple) and len(value) == 1 else value
    return json.dumps(single, ensure_ascii=False).replace("\x7f", "\\u007f")
