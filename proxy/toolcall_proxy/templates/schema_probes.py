"""Finds what a template hides of a tool's schema, by rendering the tool with a mark in each of its words."""

import json
import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from toolcall_proxy.core.chat import Tool
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.cpu_budget import checkpoint
from toolcall_proxy.schema.alternatives import properties_of, required_of

# A step is a keyword, with a name or an index if the keyword holds several schemas: ("properties", "city"), ("enum",).
Step = tuple[str] | tuple[str, str | int]
Place = tuple[Step, ...]
RenderTools = Callable[[list[Tool]], str | None]  # None if the template refuses

_DATA = frozenset({"const", "enum", "default", "examples", "required"})
_NAMED = frozenset({"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"})
# A template may take a field with one of these names for a keyword, and skip it.
_KEYWORDS = _DATA | {"type", "description", "properties", "items", "nullable", "name", "title", "format"}
# A text is marked by a private-use character, which a template may print as it is, as JSON or as Python does.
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
    """Whether the template prints every schema as the JSON that it is, so that no tool needs a closer look."""
    tools = [Tool(f"probe_{at}", "A tool.", schema) for at, schema in enumerate(SAMPLE_SCHEMAS.values())]
    prompt = "".join((render(tools) or "").split())
    return all("".join(json.dumps(tool.parameters).split()) in prompt for tool in tools)


def inlines_references(render: RenderTools) -> bool:
    """Whether the template writes a definition once for each reference to it."""
    fields = {name: {"$ref": "#/$defs/Address"} for name in "abcd"}
    prompt = render([Tool("probe", "A tool.", _object(**fields) | {"$defs": {"Address": _ADDRESS}})])
    return (prompt or "").count("town_or_village") >= len(fields)


def hidden_samples(render: RenderTools) -> list[str]:
    """The kinds of schema of which the template hides a part, or on which it fails."""
    tools = {kind: Tool("probe", "A tool.", schema) for kind, schema in SAMPLE_SCHEMAS.items()}
    return [kind for kind, tool in tools.items() if hidden_words(tool, render) != set()]


def hidden_words(tool: Tool, render: RenderTools) -> set[Place] | None:
    """The places of the field names and enum values that the prompt lacks. None if the template refuses the tool."""
    hidden = hidden_places(tool, render)
    return hidden and {place for place in hidden if place[-1] != ("description",)}


def hidden_places(tool: Tool, render: RenderTools) -> set[Place] | None:
    """Like `hidden_words`, with the descriptions that the prompt lacks as well."""
    marker = _Marker()
    prompt = render([replace(tool, parameters=marker.marked(tool.parameters))])
    if prompt is None:
        return None
    shown = set(_MARK.findall(prompt))
    hidden = {place for mark, place in marker.marks if shown.isdisjoint(_spellings(mark))}
    # A mark also changes a field's name. So each name that is a keyword is tried as it is, and must take no less room.
    for name in _KEYWORDS.intersection(marker.fields):
        other = render([replace(tool, parameters=_Marker(unmarked=name).marked(tool.parameters))])
        if other is None:
            return None
        if len(_MARK.sub(".", other)) < len(_MARK.sub(".", prompt)):
            hidden.update(marker.fields[name])
    return hidden | marker.unmarked_places


def with_subschemas(schema: Schema, change: Callable[[Any, Step], Any]) -> Schema:
    """A copy in which `change` has replaced each schema that stands directly in this one."""
    checkpoint()
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMED and isinstance(value, dict):
            copy[keyword] = {name: change(one, (keyword, name)) for name, one in value.items()}
        elif keyword not in _DATA and isinstance(value, list):
            copy[keyword] = [change(one, (keyword, at)) for at, one in enumerate(value)]
        elif keyword not in _DATA and isinstance(value, dict):
            copy[keyword] = change(value, (keyword,))
    return copy


class _Marker:
    """A mark replaces a text's last character, and keeps its length, since some templates drop what is too long."""

    def __init__(self, unmarked: str = "") -> None:
        self._unmarked = unmarked
        self.marks: list[tuple[str, Place]] = []
        self.fields: dict[str, list[Place]] = {}
        self.unmarked_places: set[Place] = set()  # those for which no mark was left

    def marked(self, schema: Any, place: Place = ()) -> Any:
        if not isinstance(schema, dict):
            return schema
        copy = with_subschemas(schema, lambda inner, step: self.marked(inner, (*place, step)))
        if fields := properties_of(copy):
            names = {name: self._name(name, (*place, ("properties", name))) for name in fields}
            copy["properties"] = {names[name]: field for name, field in fields.items()}
            if required := required_of(copy):
                copy["required"] = [names.get(name, name) for name in required]
        if isinstance(values := copy.get("enum"), list):
            copy["enum"] = [self._value(value, (*place, ("enum",))) for value in values]
        for keyword in ("const", "description"):
            if keyword in copy:
                copy[keyword] = self._value(copy[keyword], (*place, (keyword,)))
        return copy

    def _name(self, name: str, place: Place) -> Any:
        self.fields.setdefault(name, []).append(place)
        marked = self._value(name, place)
        return name if name == self._unmarked else marked

    def _value(self, value: Any, place: Place) -> Any:
        if len(self.marks) == _MAX_MARKS:
            self.unmarked_places.add(place)
        elif isinstance(value, str) and value:
            self.marks.append((mark := chr(_FIRST_CHARACTER + len(self.marks)), place))
            return value[:-1] + mark
        elif type(value) in (int, float):
            self.marks.append((str(number := _FIRST_NUMBER + len(self.marks)), place))
            return type(value)(number)
        return value


def _spellings(mark: str) -> tuple[str, ...]:
    return mark, json.dumps(mark)[1:-1], ascii(mark)[1:-1]
