"""Flattens JSON Schema into plain alternatives. The parser types values by them, and grammars are made from them."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from toolcall_proxy.core.client_json import Schema

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
LOOSE_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
# The limit on one flattening. Clients write the schemas, and unions of unions multiply.
MAX_WORK = 120_000
_STEP = 60
MAX_DEPTH = 32
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
# Within each group one keyword changes the meaning of the other, so both must come from the same schema.
_READ_TOGETHER = (
    ("minimum", "exclusiveMinimum"),
    ("maximum", "exclusiveMaximum"),
    ("patternProperties", "additionalProperties"),
)
_HOLD_DATA = {"const", "enum", "default", "examples"}
_HOLD_NAMES = {
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependencies", "dependentSchemas", "dependentRequired"),
}


class TooComplex(Exception):
    pass


class Budget:
    """Work that may be done on schemas, in units of about one entry copied."""

    def __init__(self, units: int) -> None:
        self._left = units

    def spend(self, units: int) -> None:
        """Refused work costs nothing, so one huge list leaves the budget to the other schemas."""
        if units > self._left:
            raise TooComplex
        self._left -= units

    def spend_on(self, *values: object, each: int = 1) -> None:
        """Charges for one step, and for each entry of the values that are containers."""
        self.spend(_STEP + each * sum(len(value) for value in values if isinstance(value, list | dict | str)))


def alternatives(schema: object, root: Schema, budget: Budget | None = None) -> list[Schema]:
    """Plain schemas, with no `$ref` or combiner at their top, of which a valid value fits at least one.

    An empty list means that nothing fits. What cannot be read, a remote `$ref` included, allows anything.
    """
    if isinstance(schema, dict) and schema.keys().isdisjoint(_COMBINERS):
        return [schema]
    return _flatten(schema, root, (), budget or Budget(MAX_WORK))


def types_of(plain: Schema) -> set[str] | None:
    """The types that a plain schema states or implies, or None if it does neither."""
    if (values := constants_of(plain)) is not None:
        return set(map(type_name, values))
    implied = {"object"} if "properties" in plain else {"array"} if "items" in plain else None
    return stated_types(plain) or (implied and _with_null(implied, plain))


def stated_types(plain: Schema) -> set[str]:
    """The types that the `type` keyword allows. The set is empty if that keyword restricts nothing."""
    stated = plain.get("type")
    names = (name.lower() for name in (stated if isinstance(stated, list) else [stated]) if isinstance(name, str))
    types = {LOOSE_TYPES.get(name, name) for name in names}
    known = set() if "any" in types else types.intersection(TYPES)
    return known and _with_null(known, plain)


def constants_of(plain: Schema) -> list[Any] | None:
    values = [plain["const"]] if "const" in plain else plain.get("enum")
    if not isinstance(values, list):
        return None
    if _is_nullable(plain) and None not in values:
        values = [*values, None]
    allowed = _with_integers(stated_types(plain))
    return [value for value in values if type_name(value) in allowed] if allowed else values


def type_name(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPE_NAMES.get(type(value), "null")


def properties_of(plain: Schema) -> dict[str, Any]:
    properties = plain.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(plain: Schema) -> list[str]:
    required = plain.get("required")
    return [key for key in required if isinstance(key, str)] if isinstance(required, list) else []


def rewritten(schema: Any, rule: Callable[[Schema], Schema]) -> Any:
    """A copy with the rule applied to each schema in it. Names and data that look like keywords stay as they are."""
    if not isinstance(schema, dict):
        return [rewritten(item, rule) for item in schema] if isinstance(schema, list) else schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_NAMES and isinstance(value, dict):
            copy[key] = {name: rewritten(one, rule) for name, one in value.items()}
        elif key not in _HOLD_DATA:
            copy[key] = rewritten(value, rule)
    return rule(copy)


def resolve(reference: object, root: Schema) -> object:
    """What a local reference such as `#/$defs/name` points to, or None if it is not local or points to nothing."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        try:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def _is_nullable(schema: Schema) -> bool:
    """OpenAPI's `nullable` allows null, whatever else the schema says."""
    return schema.get("nullable") is True


def _with_null(types: set[str], plain: Schema) -> set[str]:
    return types | {"null"} if _is_nullable(plain) else types


def _with_integers(types: set[str]) -> set[str]:
    return types | {"integer"} if "number" in types else types


def _flatten(schema: object, root: Schema, path: tuple[int, ...], budget: Budget) -> list[Schema]:
    if not isinstance(schema, dict):
        return [] if schema is False else [{}]
    if id(schema) in path:  # A reference back to the same schema allows no further value.
        return []
    if len(path) > MAX_DEPTH:
        raise TooComplex
    budget.spend_on(schema, *map(schema.get, _COMBINERS), each=5)
    path = (*path, id(schema))
    unions = [[part] for part in _members(schema, "allOf")]
    unions += filter(None, (_members(schema, "anyOf"), _members(schema, "oneOf")))
    if "$ref" in schema:
        # A reference that cannot be followed stays visible, since its target may declare further keys.
        target = resolve(schema["$ref"], root)
        unions.append([{"$dynamicRef": schema["$ref"]} if target is None else target])
    found = [{key: value for key, value in schema.items() if key not in (*_COMBINERS, "nullable")}]
    for union in unions:
        options = [plain for member in union for plain in _flatten(member, root, path, budget)]
        found = [both for a in found for b in options if (both := _intersect(a, b, budget)) is not None]
    return [*found, {"type": "null"}] if _is_nullable(schema) else found


def _members(schema: Schema, combiner: str) -> list[Any]:
    members = schema.get(combiner)
    return members if isinstance(members, list) else []


def _intersect(a: Schema, b: Schema, budget: Budget) -> Schema | None:
    """A plain schema that allows every value which both allow, and perhaps more. None means that there is none."""
    budget.spend_on(a, b, *(one.get(key) for one in (a, b) for key in ("type", "properties", "required")))
    b = {key: value for key, value in b.items() if value is not None or key == "const"}
    replaced = {key for group in _READ_TOGETHER if not b.keys().isdisjoint(group) for key in group}
    both = {key: value for key, value in a.items() if key not in replaced} | b
    if (ours := stated_types(a)) and (theirs := stated_types(b)):
        both["type"] = sorted(_with_integers(ours) & _with_integers(theirs))
        if not both["type"]:
            return None
    if first := properties_of(a):
        second = properties_of(b)
        shared = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
        both["properties"] = first | second | shared if second else first
    if required_of(a):
        both["required"] = required_of(a) + required_of(b)
    return both
