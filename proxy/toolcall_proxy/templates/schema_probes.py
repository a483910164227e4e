"""Finds the parts of a tool's schema that a chat template leaves out of the prompt.

The tool is rendered with a unique mark in each field name, enum value, constant and description. A mark that is missing
from the prompt shows which part the template dropped.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from toolcall_proxy.core.chat import Tool
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.schema.alternatives import properties_of, required_of
from toolcall_proxy.schema.rewriting import Location, rewritten

# Renders a prompt that offers these tools, and returns None if the template fails on them.
RenderTools = Callable[[list[Tool]], str | None]

# A template may take a field with one of these names for a keyword, and skip it.
_KEYWORDS = {
    *("const", "enum", "default", "examples", "required", "type", "description"),
    *("properties", "items", "nullable", "name", "title", "format"),
}
# A string is marked with a private-use character, which a template may print raw, or as a JSON or Python escape.
# A number is marked by replacing it with a distinctive large number.
_FIRST_CHARACTER, _MAX_MARKS = 0xF0000, 0x20000
_FIRST_NUMBER = 987_000_000
_MARK = re.compile(r"[\U000f0000-\U0010ffff]|\\U00\w{6}|\\udb\w\w\\ud\w{3}|987\d{6}")


def _object(**fields: object) -> Schema:
    return {"type": "object", "properties": fields, "required": [*fields][:1]}


_TEXT: Schema = {"type": "string", "description": "Some text."}
_CHOICE: Schema = {"type": "string", "enum": ["left", "right"], "description": "A side."}
_ADDRESS = _object(street_and_number=_TEXT, town_or_village=_TEXT, side=_CHOICE) | {"description": "An address."}
SAMPLE_SCHEMAS: dict[str, Schema] = {
    "enums": _object(side=_CHOICE),
    "enums of numbers": _object(count={"type": "integer", "enum": [1, 2], "default": 1, "description": "A count."}),
    "constants": _object(kind={"const": "only", "description": "A kind."}),
    "nested objects": _object(outer=_object(inner=_ADDRESS) | {"description": "A holder."}),
    "lists of objects": _object(all={"type": "array", "items": _ADDRESS, "description": "A list."}),
    "maps of objects": _object(all={"type": "object", "additionalProperties": _ADDRESS, "description": "A map."}),
    "references": _object(home={"$ref": "#/$defs/Address"}) | {"$defs": {"Address": _ADDRESS}},
    "unions": _object(home={"anyOf": [_ADDRESS, {"type": "null"}], "default": None}),
    "unions at the top": {"type": "object", "oneOf": [_ADDRESS, _object(note=_TEXT)]},
    "allOf": _object(home={"allOf": [_ADDRESS, _object(note=_TEXT)]}),
    "lists of types": _object(home=_ADDRESS | {"type": ["object", "null"]}, note=_TEXT | {"type": ["string", "null"]}),
    "fields named like keywords": _object(type=_TEXT, description=_TEXT, properties=_TEXT, items=_TEXT),
    "fields with no type": {"type": "object", "properties": {"any": True, "bare": {}, "list": {"type": "array"}}},
}


def prints_json(render: RenderTools) -> bool:
    """Return whether the template prints schemas verbatim as JSON, in which case no tool needs to be probed."""
    tools = [Tool(f"probe_{index}", "A tool.", schema) for index, schema in enumerate(SAMPLE_SCHEMAS.values())]
    prompt = "".join((render(tools) or "").split())
    return all("".join(json.dumps(tool.parameters).split()) in prompt for tool in tools)


def inlines_references(render: RenderTools) -> bool:
    """Return whether the template writes a definition once for each reference to it."""
    fields = {name: {"$ref": "#/$defs/Address"} for name in "abcd"}
    prompt = render([Tool("probe", "A tool.", _object(**fields) | {"$defs": {"Address": _ADDRESS}})])
    return (prompt or "").count("town_or_village") >= len(fields)


def hidden_samples(render: RenderTools) -> list[str]:
    """Return the names of the sample schemas that the template shows only in part, or fails on."""
    tools = {kind: Tool("probe", "A tool.", schema) for kind, schema in SAMPLE_SCHEMAS.items()}
    return [kind for kind, tool in tools.items() if hidden_names_and_values(tool, render) != set()]


def hidden_names_and_values(tool: Tool, render: RenderTools) -> set[Location] | None:
    """Return where the prompt lacks a field name, enum value or constant, or None if the template fails."""
    hidden = hidden_locations(tool, render)
    return hidden and {location for location in hidden if location[-1] != ("description",)}


def hidden_locations(tool: Tool, render: RenderTools) -> set[Location] | None:
    """Like `hidden_names_and_values`, but also report the descriptions that the prompt lacks."""
    marker = _Marker()
    prompt = render([replace(tool, parameters=rewritten(tool.parameters, marker.mark))])
    if prompt is None:
        return None
    shown = set(_MARK.findall(prompt))
    hidden = {location for mark, location in marker.marks if shown.isdisjoint(_spellings(mark))}
    # A mark changes a field's name, so it would conceal that the template skips fields named like keywords. Each such
    # name is therefore rendered again without its mark. If the prompt gets shorter, the template skipped the field.
    for name in _KEYWORDS.intersection(marker.fields):
        other = render([replace(tool, parameters=rewritten(tool.parameters, _Marker(unmarked=name).mark))])
        if other is None:
            return None
        if len(_MARK.sub(".", other)) < len(_MARK.sub(".", prompt)):
            hidden.update(marker.fields[name])
    return hidden | marker.unmarked_locations


class _Marker:
    """Puts marks into a schema, and records the location of each. Fields named `unmarked` keep their names.

    A mark replaces a string's last character. The length must stay the same, because some templates drop long text.
    """

    def __init__(self, unmarked: str = "") -> None:
        self._unmarked = unmarked
        self.marks: list[tuple[str, Location]] = []
        self.fields: dict[str, list[Location]] = {}
        self.unmarked_locations: set[Location] = set()  # These came after the marks had run out.

    def mark(self, schema: Schema, location: Location) -> Schema:
        """Mark one subschema. This is a transform for `rewritten`."""
        if fields := properties_of(schema):
            names = {name: self._name(name, (*location, ("properties", name))) for name in fields}
            schema["properties"] = {names[name]: field for name, field in fields.items()}
            if required := required_of(schema):
                schema["required"] = [names.get(name, name) for name in required]
        if isinstance(values := schema.get("enum"), list):
            schema["enum"] = [self._value(value, (*location, ("enum",))) for value in values]
        for keyword in ("const", "description"):
            if keyword in schema:
                schema[keyword] = self._value(schema[keyword], (*location, (keyword,)))
        return schema

    def _name(self, name: str, location: Location) -> Any:
        self.fields.setdefault(name, []).append(location)
        marked = self._value(name, location)
        return name if name == self._unmarked else marked

    def _value(self, value: Any, location: Location) -> Any:
        if len(self.marks) == _MAX_MARKS:
            self.unmarked_locations.add(location)
        elif isinstance(value, str) and value:
            self.marks.append((mark := chr(_FIRST_CHARACTER + len(self.marks)), location))
            return value[:-1] + mark
        elif type(value) in (int, float):
            self.marks.append((str(number := _FIRST_NUMBER + len(self.marks)), location))
            return type(value)(number)
        return value


def _spellings(mark: str) -> tuple[str, ...]:
    return mark, json.dumps(mark)[1:-1], ascii(mark)[1:-1]
