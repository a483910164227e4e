"""Reads a client's JSON Schema: its types, its local references, and the alternatives that its unions allow.

A *plain* schema has no `$ref`, `allOf`, `anyOf` or `oneOf` at its top level. `alternatives` flattens any schema into
plain schemas, from which the parser takes the types of arguments and the grammar compiler builds its rules. A malformed
keyword never raises here: it is read as if it restricted nothing.
"""

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from toolcall_proxy.core.client_json import Schema

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
# Schemas that were generated from Python code often use Python's type names.
LOOSE_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
# The work that one flattening may take. Clients write the schemas, and nested unions multiply the alternatives.
MAX_WORK = 120_000
MAX_DEPTH = 32  # The number of references and combiners that may be followed inside each other.
_STEP_COST = 60
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
# Within each group one keyword changes the meaning of the other, so both must come from the same schema.
_READ_TOGETHER = (
    ("minimum", "exclusiveMinimum"),
    ("maximum", "exclusiveMaximum"),
    ("patternProperties", "additionalProperties"),
)


class TooComplex(Exception):
    """Processing a schema would exceed its `Budget` or `MAX_DEPTH`."""


class Budget:
    """A limit on the work done on schemas. One unit is about the cost of copying one entry of a dict."""

    def __init__(self, units: int) -> None:
        self._left = units

    def spend(self, units: int) -> None:
        """Charge the units or raise `TooComplex`. A refused charge leaves the budget intact for other schemas."""
        if units > self._left:
            raise TooComplex
        self._left -= units

    def spend_on(self, *values: object, each: int = 1) -> None:
        """Charge for one step, plus `each` units for every entry or character of the given values."""
        self.spend(_STEP_COST + each * sum(len(value) for value in values if isinstance(value, list | dict | str)))


def alternatives(schema: object, root: Schema, budget: Budget | None = None) -> list[Schema]:
    """Flatten the schema into plain schemas, such that every valid value matches at least one of them.

    An empty list means that no value is valid. A part that cannot be read, such as a remote `$ref`, allows any value.
    """
    if isinstance(schema, dict) and schema.keys().isdisjoint(_COMBINERS):
        return [schema]
    return _flatten(schema, root, (), budget or Budget(MAX_WORK))


def types_of(plain: Schema) -> set[str] | None:
    """Return the types that a plain schema states or implies, or None if it does neither."""
    if (values := constants_of(plain)) is not None:
        return set(map(type_name, values))
    if stated := stated_types(plain):
        return stated
    implied = implied_type(plain)
    return _with_null({implied}, plain) if implied else None


def stated_types(plain: Schema) -> set[str]:
    """Return the types that `type` and `nullable` allow. The set is empty if `type` restricts nothing."""
    names = type_names(plain)
    known = set() if "any" in names else {name for name in TYPES if name in names}
    return known and _with_null(known, plain)


def type_names(schema: Schema) -> list[Any]:
    """Return the `type` keyword as a list, with names such as `int` and `STRING` in their standard spelling.

    Entries that name no type are kept, so that the validator can refuse them.
    """
    stated = schema.get("type", [])
    entries = stated if isinstance(stated, list) else [stated]
    return [LOOSE_TYPES.get(entry.lower(), entry.lower()) if isinstance(entry, str) else entry for entry in entries]


def implied_type(schema: Schema) -> str | None:
    """Return the type that `properties` or `items` suggests, for a schema that states no type."""
    return "object" if "properties" in schema else "array" if "items" in schema else None


def is_nullable(schema: Schema) -> bool:
    """Return whether OpenAPI's `nullable` is set. It allows null, whatever else the schema says."""
    return schema.get("nullable") is True


def constants_of(plain: Schema) -> list[Any] | None:
    """Return the values of `const` or `enum` that have an allowed type, or None if the schema lists no values."""
    values = [plain["const"]] if "const" in plain else plain.get("enum")
    if not isinstance(values, list):
        return None
    if is_nullable(plain) and None not in values:
        values = [*values, None]
    allowed = _with_integers(stated_types(plain))
    return [value for value in values if type_name(value) in allowed] if allowed else values


def type_name(value: object) -> str:
    """Return the JSON Schema type of a decoded JSON value. As in the standard, 1.0 is an integer."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPE_NAMES.get(type(value), "null")


def properties_of(plain: Schema) -> dict[str, Any]:
    properties = plain.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(plain: Schema) -> list[str]:
    required = plain.get("required")
    return [key for key in required if isinstance(key, str)] if isinstance(required, list) else []


def resolve(reference: object, root: Schema) -> object:
    """Return the target of a reference such as `#/$defs/name`, or None if it is not local or points to nothing."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    keys = unquote(reference).split("/")[1:]
    return look_up((key.replace("~1", "/").replace("~0", "~") for key in keys), root)


def look_up(keys: Iterable[str | int], root: Schema) -> Any:
    """Return the part of the schema that these keys and list indexes lead to, or None if there is no such part."""
    target: Any = root
    for key in keys:
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def _with_null(types: set[str], plain: Schema) -> set[str]:
    return types | {"null"} if is_nullable(plain) else types


def _with_integers(types: set[str]) -> set[str]:
    return types | {"integer"} if "number" in types else types


def _flatten(schema: object, root: Schema, path: tuple[int, ...], budget: Budget) -> list[Schema]:
    """Return the schema's alternatives. `path` holds the ids of the enclosing schemas, to detect cycles."""
    if not isinstance(schema, dict):
        return [] if schema is False else [{}]
    if id(schema) in path:  # A reference back to an enclosing schema adds no alternative.
        return []
    if len(path) > MAX_DEPTH:
        raise TooComplex
    budget.spend_on(schema, *map(schema.get, _COMBINERS), each=5)
    path = (*path, id(schema))
    # A valid value matches one member of every union. `$ref` and each part of `allOf` are unions with one member.
    unions = [[part] for part in _members(schema, "allOf")]
    unions += filter(None, (_members(schema, "anyOf"), _members(schema, "oneOf")))
    if "$ref" in schema:
        # An unresolved reference is kept as `$dynamicRef`, which tells the grammar that other keys may be declared.
        target = resolve(schema["$ref"], root)
        unions.append([{"$dynamicRef": schema["$ref"]} if target is None else target])
    found = [{key: value for key, value in schema.items() if key not in (*_COMBINERS, "nullable")}]
    for union in unions:
        options = [plain for member in union for plain in _flatten(member, root, path, budget)]
        found = [both for a in found for b in options if (both := _intersect(a, b, budget)) is not None]
    return [*found, {"type": "null"}] if is_nullable(schema) else found


def _members(schema: Schema, combiner: str) -> list[Any]:
    members = schema.get(combiner)
    return members if isinstance(members, list) else []


def _intersect(a: Schema, b: Schema, budget: Budget) -> Schema | None:
    """Return a plain schema that allows at least the values that both allow, or None if they share no type."""
    budget.spend_on(a, b, *(schema.get(key) for schema in (a, b) for key in ("type", "properties", "required")))
    b = {key: value for key, value in b.items() if value is not None or key == "const"}
    replaced = {key for group in _READ_TOGETHER if not b.keys().isdisjoint(group) for key in group}
    both = {key: value for key, value in a.items() if key not in replaced} | b
    if (a_types := stated_types(a)) and (b_types := stated_types(b)):
        both["type"] = sorted(_with_integers(a_types) & _with_integers(b_types))
        if not both["type"]:
            return None
    if first := properties_of(a):
        second = properties_of(b)
        shared = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
        both["properties"] = first | second | shared if second else first
    if required_of(a):
        both["required"] = required_of(a) + required_of(b)
    return both
