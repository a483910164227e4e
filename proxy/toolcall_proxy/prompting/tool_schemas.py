"""Shows the model all of a tool's schema, even if the chat template would drop a part of it or fail on it.

Such a template is given an equivalent schema in plainer notation. Any part that it still drops is appended as a JSON
note to the nearest description that it does print. Only the prompt changes: calls are still typed and validated by the
client's own schema.
"""

from collections import defaultdict
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from toolcall_proxy.core.chat import Tool
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.schema.alternatives import look_up, properties_of, required_of
from toolcall_proxy.schema.rewriting import (
    DEFINITIONS,
    Location,
    Step,
    in_plain_notation,
    rewritten,
    with_references_inlined,
    without,
)
from toolcall_proxy.templates.schema_probes import (
    RenderTools,
    hidden_locations,
    hidden_names_and_values,
    inlines_references,
)


def with_complete_schema(tool: Tool, render: RenderTools) -> Tool:
    """Return the tool to give to the template: the same object, if the template drops no field name or enum value."""
    inlined = with_references_inlined(tool.parameters)
    # If inlining makes the schema too large, a template that inlines references by itself must not be given them.
    explodes = inlined is None and inlines_references(render)
    if not explodes and hidden_names_and_values(tool, render) == set():
        return tool
    complete = in_plain_notation(tool.parameters if inlined is None else inlined)
    given = replace(
        tool, parameters=rewritten(complete, lambda schema, _: without(schema, "$ref")) if explodes else complete
    )
    if (lost := hidden_names_and_values(given, render)) is None:
        given = _renderable(given, render)
        if (lost := hidden_names_and_values(given, render)) is None:  # The template fails for another reason.
            return tool
        lost.update(_left_out(complete, given.parameters))
    if lost or explodes:  # A remaining reference and its definition are only useful together, so both are noted.
        lost.update(_references(complete))
    return _with_visible_notes(given, complete, lost, render)


def _with_visible_notes(given: Tool, complete: Schema, lost: set[Location], render: RenderTools) -> Tool:
    """Add a note for each lost part, moving it outwards until it is in a description that the template prints."""
    holders = {location: location[:-1] for location in lost if not _is_within(location, lost)}
    while True:
        noted = _with_notes(given, complete, holders)
        hidden = hidden_locations(noted, render) if any(holders.values()) else set()
        moved = {
            location: holder[:-1]
            for location, holder in holders.items()
            if holder and (hidden is None or (*holder, ("description",)) in hidden)
        }
        if not moved:
            return noted
        holders |= moved


def _is_within(location: Location, others: set[Location]) -> bool:
    """Return whether one of the other locations is a subschema or a keyword that contains this location."""
    return any(
        outer != location and outer in others
        for depth, step in enumerate(location)
        for outer in ((*location[:depth], step), (*location[:depth], (step[0],)))
    )


def _renderable(tool: Tool, render: RenderTools) -> Tool:
    """Return the tool with as much of its schema as the template renders without failing."""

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
    """Yield ever simpler versions of a field's schema, for a template that fails on the original."""
    if isinstance(field, dict):
        yield field
        field = {"description": ""} | field
        yield field
        yield without(field, "default")
        yield {keyword: value for keyword, value in field.items() if keyword in ("type", "description")}
        yield {"description": field["description"]}


def _left_out(complete: Schema, given: Schema) -> Iterator[Location]:
    """Yield the locations of the parts that `_renderable` removed."""
    yield from (((keyword,),) for keyword in complete.keys() - given.keys())
    for name, field in complete["properties"].items():
        if name in given["properties"]:
            yield from ((("properties", name), (key,)) for key in field.keys() - given["properties"][name].keys())
        else:
            yield (("properties", name),)


def _references(root: Schema) -> list[Location]:
    """Return the locations of all references and blocks of definitions, except those inside definitions."""
    found: list[Location] = []

    def collect(schema: Schema, location: Location) -> Schema:
        if not any(step[0] in DEFINITIONS for step in location):
            found.extend((*location, (keyword,)) for keyword in ("$ref", *DEFINITIONS) if keyword in schema)
        return schema

    rewritten(root, collect)
    return found


def _with_notes(tool: Tool, complete: Schema, holders: dict[Location, Location]) -> Tool:
    """Append the lost parts of the schema to descriptions, as JSON.

    `holders` maps each lost location to the subschema whose description gets the note. A note for the root schema goes
    into the tool's own description.
    """
    steps: dict[Location, set[Step]] = defaultdict(set)
    for location, holder in holders.items():
        steps[holder].add(location[len(holder)])

    def description(old: object, location: Location) -> str:
        holder = look_up((key for step in location for key in step), complete)
        note = msgspec.json.encode(_excerpt(holder, steps[location])).decode()
        return f"{old or ''} JSON Schema: {note}".lstrip()

    def add_note(schema: Schema, location: Location) -> Schema:
        if location and location in steps:
            schema["description"] = description(schema.get("description"), location)
        return schema

    text = description(tool.description, ()) if () in steps else tool.description
    return replace(tool, description=text, parameters=rewritten(tool.parameters, add_note))


def _excerpt(schema: Schema, steps: set[Step]) -> Schema:
    """Return the schema's type and the keywords that these steps name. Of `properties`, keep only the named fields."""
    keywords = {step[0] for step in steps} | {"type", "nullable"}
    excerpt = {keyword: value for keyword, value in schema.items() if keyword in keywords}
    if "properties" in excerpt and ("properties",) not in steps:
        fields = {name: field for name, field in properties_of(schema).items() if ("properties", name) in steps}
        required = [name for name in required_of(schema) if name in fields]
        excerpt |= {"properties": fields} | ({"required": required} if required else {})
    return excerpt
