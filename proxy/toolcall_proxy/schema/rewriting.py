"""The schema walker, and the transforms that rewrite a schema as an equivalent one in another notation.

`rewritten` is the only walker, and each use gives it a transform. The validator needs a schema `in_draft_2020_12`.
A chat template that shows only simple schemas gets one `with_references_inlined` and `in_plain_notation`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from toolcall_proxy.core.client_json import Schema, decode_json
from toolcall_proxy.core.cpu_budget import checkpoint
from toolcall_proxy.schema.alternatives import (
    MAX_DEPTH,
    Budget,
    TooComplex,
    implied_type,
    is_nullable,
    properties_of,
    required_of,
    resolve,
    type_name,
    type_names,
)

# A step is a keyword, with a name or an index if the keyword holds several schemas: ("properties", "city"), ("items",).
Step = tuple[str | int, ...]
# The steps from the root schema to one of its subschemas or keywords.
Location = tuple[Step, ...]
Transform = Callable[[Schema, Location], Schema]

DEFINITIONS = ("$defs", "definitions")
# The walker's keyword table. Data is never entered, and the keys of a map of schemas are names, not keywords. Every
# other keyword, even an unknown one, is taken to hold a schema or a list of schemas, because a `$ref` may point there.
_HOLDS_DATA = frozenset({"const", "enum", "default", "examples", "required", "dependentRequired"})
_HOLDS_MAP = frozenset({"properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS})

_DOCUMENTATION = frozenset({"title", "description", "default", "examples"})
# These keywords demand nothing of a value, so a malformed annotation must not make the schema uncheckable.
_ANNOTATIONS = _DOCUMENTATION | {
    *("$schema", "$vocabulary", "$comment", "format", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema"),
}
_IDENTIFIERS = ("$id", "$anchor", "$dynamicAnchor", *DEFINITIONS)
# What these keywords allow depends on the properties that are declared beside them.
_CLOSING = frozenset({"additionalProperties", "unevaluatedProperties"})
_NULL = {"type": "null"}
# Inlining nested references can grow a schema exponentially. It may add this multiple of the schema's size, plus the
# spare bytes.
_MAX_GROWTH, _SPARE_BYTES = 3, 4000


def rewritten(schema: Any, transform: Transform, location: Location = ()) -> Any:
    """Return a copy of the schema in which the transform has replaced every subschema, innermost first, and the root.

    The transform gets a copy that it may change, and that copy's location. It is not called for a boolean schema, nor
    for property names and data that merely look like keywords.
    """
    if not isinstance(schema, dict):
        return schema
    copy = _with_children(schema, lambda child, step: rewritten(child, transform, (*location, step)))
    return transform(copy, location)


def without(schema: Schema, *keywords: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keywords}


def in_draft_2020_12(root: Schema, adapt: Callable[[Schema], Schema]) -> Schema:
    """Return an equivalent schema in JSON Schema 2020-12. `adapt` may change each subschema after its conversion.

    Clients mix the drafts and OpenAPI, whatever their `$schema` says, so a keyword from any of them counts.
    """
    referrers: list[Schema] = []
    anchor = "recursive" if b'"$recursiveAnchor":true' in msgspec.json.encode(root) else ""

    def convert(schema: Schema, _: Location) -> Schema:
        schema = adapt(_with_modern_keywords(schema, anchor))
        if str(schema.get("$ref")).startswith("#/"):
            referrers.append(schema)
        return _with_nullable_as_condition(schema)

    # The conversion moves some keywords. A reference that pointed into a moved keyword gets a copy of its target.
    result: Schema = rewritten(root, convert)
    copy_indexes: dict[str, int] = {}
    copies: list[object] = []
    for referrer in referrers:  # The list grows as targets are copied.
        pointer = referrer["$ref"]
        if resolve(pointer, result) is None and (target := resolve(pointer, root)) is not None:
            if pointer not in copy_indexes:
                copy_indexes[pointer] = len(copies)
                copies.append(rewritten(target, convert))
            referrer["$ref"] = f"#/x-copies/{copy_indexes[pointer]}"
    return result | {"x-copies": copies}


def with_references_inlined(root: Schema) -> Schema | None:
    """Replace each local `$ref` by an `allOf` of its target. Return None if the result is too large or too deep.

    A reference that is recursive or cannot be resolved stays, and then so do the definitions.
    """
    budget = Budget(_MAX_GROWTH * len(msgspec.json.encode(root)) + _SPARE_BYTES)
    kept_a_reference = False

    def inline(open_references: tuple[str, ...], schema: Schema, _: Location) -> Schema:
        nonlocal kept_a_reference
        if "$ref" not in schema:
            return schema
        reference, others = schema["$ref"], schema.get("allOf", [])
        target = resolve(reference, root)
        if reference in open_references or not isinstance(target, dict) or not isinstance(others, list):
            kept_a_reference = True
            return schema
        if len(open_references) > MAX_DEPTH:
            raise TooComplex
        budget.spend(len(msgspec.json.encode(target)))
        target = rewritten(target, partial(inline, (*open_references, reference)))
        return without(schema, "$ref") | {"allOf": [target, *others]}

    try:
        body = rewritten(without(root, *DEFINITIONS), partial(inline, ("#",)))
        # Decoding the result again enforces the limit on nesting that later stages rely on.
        inlined: Schema = decode_json(msgspec.json.encode(body))
    except (TooComplex, RecursionError, ValueError):
        return None
    return inlined | {key: root[key] for key in DEFINITIONS if key in root and kept_a_reference}


def in_plain_notation(root: Schema) -> Schema:
    """Return an equivalent parameters schema in the notation that most chat templates can show.

    `allOf` is merged, a union with null becomes `nullable`, `const` becomes `enum`, and implied types are stated.
    """
    plain: Schema = {"type": "object"} | rewritten(root, _simplified)
    return plain | {"properties": properties_of(plain), "required": required_of(plain)}


def _with_children(schema: Schema, replace: Callable[[Any, Step], Any]) -> Schema:
    """Do one level of the walk: return a copy in which each direct subschema has been passed through `replace`."""

    def member(value: Any, step: Step) -> Any:
        if isinstance(value, list):
            return [member(item, (*step, index)) for index, item in enumerate(value)]
        return replace(value, step)

    checkpoint()
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLDS_MAP and isinstance(value, dict):
            copy[keyword] = {name: member(child, (keyword, name)) for name, child in value.items()}
        elif keyword not in _HOLDS_DATA and isinstance(value, dict | list):
            copy[keyword] = member(value, (keyword,))
    return copy


def _with_modern_keywords(old: Schema, recursive_anchor: str) -> Schema:
    """Convert one subschema's own keywords to 2020-12, except for `nullable`, and drop its annotations."""
    # Some serialisers write null for each keyword that is not set.
    new = {
        key: value for key, value in old.items() if key not in _ANNOTATIONS and (value is not None or key == "const")
    }
    if "type" in new:
        new["type"] = _distinct(type_names(new))
        if "any" in new["type"]:
            del new["type"]
    if isinstance(new.get("required"), list):
        new["required"] = _distinct(new["required"])
    # In OpenAPI 3.0 and draft 4, an exclusive bound is a boolean beside the inclusive bound.
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(new.get(exclusive), bool) and new.pop(exclusive) and bound in new:
            new[exclusive] = new.pop(bound)
    if isinstance(new.get("items"), list):
        new["prefixItems"] = new.pop("items") or [True]
        if "additionalItems" in new:
            new["items"] = new["additionalItems"]
    new.pop("additionalItems", None)
    if new.pop("$recursiveAnchor", None) is True:
        new["$dynamicAnchor"] = "recursive"
    if str(new.get("$id")).startswith("#") and (name := new.pop("$id")[1:]) and "/" not in name:
        new["$anchor"] = name
    if "$recursiveRef" in new:
        new["$dynamicRef"] = f"{new.pop('$recursiveRef')}{recursive_anchor}"
    return new


def _distinct(names: list[Any]) -> list[Any]:
    """Drop repeated names. A list that holds anything but strings is left for the validator to refuse."""
    return list(dict.fromkeys(names)) if all(isinstance(name, str) for name in names) else names


def _with_nullable_as_condition(schema: Schema) -> Schema:
    """Apply a nullable schema only to values other than null. Its identifiers stay where references expect them."""
    if not is_nullable(schema):
        return schema
    identifiers = {key: schema.pop(key) for key in _IDENTIFIERS if key in schema}
    return identifiers | {"if": {"type": "null"}, "else": schema}


def _simplified(schema: Schema, _: Location) -> Schema:
    """Rewrite one subschema's own keywords in plain notation."""
    plain = _with_children(schema, lambda child, _: {} if child is True else child)
    if isinstance(parts := plain.get("allOf"), list):
        plain = _merged(without(plain, "allOf"), parts) or plain
    for keyword in ("anyOf", "oneOf"):
        members = plain.get(keyword)
        # A `type` beside the union may forbid the union's null, which `nullable` would then wrongly allow.
        if isinstance(members, list) and len(members) == 2 and _NULL in members and "type" not in plain:
            merged = _merged(without(plain, keyword), [member for member in members if member != _NULL])
            plain = plain if merged is None else merged | {"nullable": True}
    if "const" in plain and "enum" not in plain:
        plain = without(plain, "const") | {"enum": [plain["const"]]}
    if isinstance(names := plain.get("type"), list) and len(others := [name for name in names if name != "null"]) == 1:
        allows_null = "null" in names and (not isinstance(values := plain.get("enum"), list) or None in values)
        plain |= {"type": others[0]} | ({"nullable": True} if allows_null else {})
    if "type" not in plain and (implied := _type_to_state(plain)):
        plain["type"] = implied
    return plain


def _merged(outer: Schema, parts: list[Any]) -> Schema | None:
    """Return one schema that demands exactly what all of these schemas do, or None if their keywords conflict."""
    merged = dict(outer)
    for part in parts:
        if not isinstance(part, dict) or _conflicts(merged, part):
            return None
        both = part | merged
        if "properties" in both:
            both["properties"] = properties_of(merged) | properties_of(part)
        if "required" in both:
            both["required"] = _distinct(required_of(merged) + required_of(part))
        descriptions = _distinct([str(schema["description"]) for schema in (merged, part) if "description" in schema])
        if len(descriptions) > 1:
            both["description"] = " ".join(descriptions)
        merged = both
    return merged


def _conflicts(first: Schema, second: Schema) -> bool:
    """Return whether putting both schemas' keywords into one object would change what they allow."""
    shared = (first.keys() & second.keys()) - _DOCUMENTATION - {"properties", "required"}
    first_fields, second_fields = properties_of(first), properties_of(second)
    return (
        any(first[keyword] != second[keyword] for keyword in shared)
        or any(first_fields[name] != second_fields[name] for name in first_fields.keys() & second_fields.keys())
        or bool(_CLOSING & first.keys() and second_fields.keys() - first_fields.keys())
        or bool(_CLOSING & second.keys() and first_fields.keys() - second_fields.keys())
        or ("type" in shared and first.get("nullable") != second.get("nullable"))
    )


def _type_to_state(schema: Schema) -> str | None:
    """Return the single type that a schema without `type` implies, if there is one."""
    if isinstance(values := schema.get("enum"), list):
        types = set(map(type_name, values))
        return types.pop() if len(types) == 1 else None
    return implied_type(schema)
