"""Shows the model a tool's whole schema, even if its template would hide a part or fail on it.

Such a template gets an equal schema in plainer notation. What it still hides goes into the nearest description that it
does show, as JSON. Only the prompt changes: calls are typed and validated by the client's own schema.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from toolcall_proxy.core.chat import Tool
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.schema.alternatives import properties_of, required_of, rewritten
from toolcall_proxy.schema.simplifying import DEFINITIONS, in_plain_notation, with_references_inlined, without
from toolcall_proxy.templates.schema_probes import (
    Place,
    RenderTools,
    Step,
    hidden_places,
    hidden_words,
    inlines_references,
    with_subschemas,
)


def shown_whole(tool: Tool, render: RenderTools) -> Tool:
    """The tool to hand to the template. It is the same object if the template hides no field name or enum value."""
    inlined = with_references_inlined(tool.parameters)
    # A template that inlines references by itself must not see those that multiply.
    explodes = inlined is None and inlines_references(render)
    if not explodes and hidden_words(tool, render) == set():
        return tool
    whole = in_plain_notation(tool.parameters if inlined is None else inlined)
    given = replace(tool, parameters=rewritten(whole, lambda one: without(one, "$ref")) if explodes else whole)
    if (lost := hidden_words(given, render)) is None:
        given = _accepted(given, render)
        if (lost := hidden_words(given, render)) is None:  # then the schema is not what the template refuses
            return tool
        lost.update(_left_out(whole, given.parameters))
    if lost or explodes:  # a reference that stayed is of no use without its definition, nor the definition without it
        lost.update(_references(whole))
    holders = {place: place[:-1] for place in lost if not _is_within(place, lost)}
    while True:
        noted = _with_notes(given, whole, holders)
        hidden = hidden_places(noted, render) if any(holders.values()) else set()
        moved = {
            place: holder[:-1]
            for place, holder in holders.items()
            if holder and (hidden is None or (*holder, ("description",)) in hidden)
        }
        if not moved:
            return noted
        holders |= moved


def _is_within(place: Place, others: set[Place]) -> bool:
    """Whether the place lies inside another, or under a keyword that is among the others as a whole."""
    return any(
        outer != place and outer in others
        for at, step in enumerate(place)
        for outer in ((*place[:at], step), (*place[:at], (step[0],)))
    )


def _accepted(tool: Tool, render: RenderTools) -> Tool:
    """The tool with as much of its schema as the template renders without failing."""

    def with_fields(fields: Schema, base: Schema) -> Tool:
        required = [name for name in required_of(tool.parameters) if name in fields]
        return replace(tool, parameters=base | {"properties": fields, "required": required})

    bare, fields = {"type": "object"}, {}
    for name, field in properties_of(tool.parameters).items():
        for option in _reductions(field):
            if render([with_fields({name: option}, bare)]) is not None:
                fields[name] = option
                break
    options = with_fields(fields, tool.parameters), with_fields(fields, bare)
    return next((option for option in options if render([option]) is not None), with_fields({}, bare))


def _reductions(field: object) -> Iterator[Schema]:
    """A field's schema with less and less in it."""
    if isinstance(field, dict):
        yield field
        field = {"description": ""} | field
        yield field
        yield without(field, "default")
        yield {keyword: value for keyword, value in field.items() if keyword in ("type", "description")}
        yield {"description": field["description"]}


def _left_out(whole: Schema, given: Schema) -> Iterator[Place]:
    """What `_accepted` took out."""
    yield from (((keyword,),) for keyword in whole.keys() - given.keys())
    for name, field in whole["properties"].items():
        if name in given["properties"]:
            yield from ((("properties", name), (key,)) for key in field.keys() - given["properties"][name].keys())
        else:
            yield (("properties", name),)


def _references(schema: Any, place: Place = ()) -> list[Place]:
    if not isinstance(schema, dict):
        return []
    found: list[Place] = [(*place, (keyword,)) for keyword in ("$ref", *DEFINITIONS) if keyword in schema]
    inner = {keyword: value for keyword, value in schema.items() if keyword not in DEFINITIONS}
    with_subschemas(inner, lambda one, step: found.extend(_references(one, (*place, step))))
    return found


def _with_notes(tool: Tool, whole: Schema, holders: dict[Place, Place]) -> Tool:
    """`holders` gives, for each lost place, the schema whose description is to tell of it. The top's is the tool's."""
    steps: dict[Place, set[Step]] = defaultdict(set)
    for place, holder in holders.items():
        steps[holder].add(place[len(holder)])

    def description(old: object, place: Place) -> str:
        note = msgspec.json.encode(_excerpt(_at(whole, place), steps[place])).decode()
        return f"{old or ''} JSON Schema: {note}".lstrip()

    def noted(schema: Any, place: Place) -> Any:
        if not isinstance(schema, dict):
            return schema
        copy = with_subschemas(schema, lambda inner, step: noted(inner, (*place, step)))
        return copy | {"description": description(copy.get("description"), place)} if place and place in steps else copy

    text = description(tool.description, ()) if () in steps else tool.description
    return replace(tool, description=text, parameters=noted(tool.parameters, ()))


def _excerpt(schema: Schema, steps: set[Step]) -> Schema:
    """The type and the keywords that these steps name. Of the fields, only the named ones are kept."""
    keywords = {step[0] for step in steps} | {"type", "nullable"}
    excerpt = {keyword: value for keyword, value in schema.items() if keyword in keywords}
    if "properties" in excerpt and ("properties",) not in steps:
        fields = {name: field for name, field in properties_of(schema).items() if ("properties", name) in steps}
        required = [name for name in required_of(schema) if name in fields]
        excerpt |= {"properties": fields} | ({"required": required} if required else {})
    return excerpt


def _at(schema: Any, place: Place) -> Any:
    for key in (key for step in place for key in step):
        schema = schema[key]
    return schema
