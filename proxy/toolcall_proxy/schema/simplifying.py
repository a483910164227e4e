"""Rewrites a schema as an equal one in the plain notation that most templates can show."""

from typing import Any

import msgspec

from toolcall_proxy.core.client_json import Schema, decode_json
from toolcall_proxy.schema.alternatives import (
    MAX_DEPTH,
    Budget,
    TooComplex,
    properties_of,
    required_of,
    resolve,
    type_name,
)
from toolcall_proxy.templates.schema_probes import with_subschemas

DEFINITIONS = ("$defs", "definitions")
# References that refer to others multiply. Inlining may add this many times the schema's size, and these bytes more.
_GROWTH, _SPARE_BYTES = 3, 4000
_NULL = {"type": "null"}
_ANNOTATIONS = frozenset({"title", "description", "default", "examples"})
# What these allow depends on the fields that are declared beside them.
_CLOSING = frozenset({"additionalProperties", "unevaluatedProperties"})


def with_references_inlined(root: Schema) -> Schema | None:
    """None if that would make the schema too large. A recursive reference stays, and with it the definitions."""
    inliner = _Inliner(root)
    try:
        body = inliner.inlined({key: value for key, value in root.items() if key not in DEFINITIONS}, ("#",))
        # Decoding it again holds the result to the limit on nesting that later stages rely on.
        inlined: Schema = decode_json(msgspec.json.encode(body))
    except (TooComplex, RecursionError, ValueError):
        return None
    return inlined | {key: root[key] for key in DEFINITIONS if key in root and inliner.kept_a_reference}


def in_plain_notation(root: Schema) -> Schema:
    """With `allOf` merged, a union with null written as `nullable`, and implied types stated."""
    plain: Schema = {"type": "object"} | _plain(root)
    return plain | {"properties": properties_of(plain), "required": required_of(plain)}


def without(schema: Schema, keyword: str) -> Schema:
    return {key: value for key, value in schema.items() if key != keyword}


class _Inliner:
    def __init__(self, root: Schema) -> None:
        self._root, self._budget = root, Budget(_GROWTH * len(msgspec.json.encode(root)) + _SPARE_BYTES)
        self.kept_a_reference = False

    def inlined(self, schema: Any, open_references: tuple[str, ...]) -> Any:
        if not isinstance(schema, dict):
            return schema
        copy = with_subschemas(schema, lambda inner, _: self.inlined(inner, open_references))
        if "$ref" not in copy:
            return copy
        reference, others = copy["$ref"], copy.get("allOf", [])
        target = resolve(reference, self._root)
        if reference in open_references or not isinstance(target, dict) or not isinstance(others, list):
            self.kept_a_reference = True
            return copy
        if len(open_references) > MAX_DEPTH:
            raise TooComplex
        self._budget.spend(len(msgspec.json.encode(target)))
        return without(copy, "$ref") | {"allOf": [self.inlined(target, (*open_references, reference)), *others]}


def _plain(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    plain = with_subschemas(schema, lambda inner, _: _plain(inner))
    if isinstance(parts := plain.get("allOf"), list):
        plain = _merged(without(plain, "allOf"), parts) or plain
    for keyword in ("anyOf", "oneOf"):
        members = plain.get(keyword)
        # Beside a type of its own, the union's null would not be allowed.
        if isinstance(members, list) and len(members) == 2 and _NULL in members and "type" not in plain:
            merged = _merged(without(plain, keyword), [one for one in members if one != _NULL], nullable=True)
            plain = merged or plain
    if "const" in plain and "enum" not in plain:
        plain = without(plain, "const") | {"enum": [plain["const"]]}
    if isinstance(names := plain.get("type"), list) and len(others := [one for one in names if one != "null"]) == 1:
        allows_null = "null" in names and (not isinstance(values := plain.get("enum"), list) or None in values)
        plain |= {"type": others[0]} | ({"nullable": True} if allows_null else {})
    if "type" not in plain and (implied := _implied_type(plain)):
        plain["type"] = implied
    return plain


def _merged(outer: Schema, parts: list[Any], *, nullable: bool = False) -> Schema | None:
    """One schema that demands what all of these do, or None if that cannot be written simply."""
    merged = dict(outer)
    for part in parts:
        if not isinstance(part, dict) or _clashes(merged, part):
            return None
        both = part | merged
        if "properties" in both:
            both["properties"] = properties_of(merged) | properties_of(part)
        if "required" in both:
            both["required"] = [*dict.fromkeys(required_of(merged) + required_of(part))]
        if len(texts := dict.fromkeys(str(one["description"]) for one in (merged, part) if "description" in one)) > 1:
            both["description"] = " ".join(texts)
        merged = both
    return merged | {"nullable": True} if nullable else merged


def _clashes(one: Schema, other: Schema) -> bool:
    shared = (one.keys() & other.keys()) - _ANNOTATIONS - {"properties", "required"}
    fields, other_fields = properties_of(one), properties_of(other)
    return (
        any(one[keyword] != other[keyword] for keyword in shared)
        or any(fields[name] != other_fields[name] for name in fields.keys() & other_fields.keys())
        or bool(_CLOSING & one.keys() and other_fields.keys() - fields.keys())
        or bool(_CLOSING & other.keys() and fields.keys() - other_fields.keys())
        or ("type" in shared and one.get("nullable") != other.get("nullable"))
    )


def _implied_type(schema: Schema) -> str | None:
    if isinstance(values := schema.get("enum"), list):
        types = set(map(type_name, values))
        return types.pop() if len(types) == 1 else None
    return "object" if "properties" in schema else "array" if "items" in schema else None
