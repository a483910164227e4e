"""Rewrites a client's schema as plain JSON Schema 2020-12.

Clients mix the drafts and OpenAPI, whatever their `$schema` says, so a keyword of any of them counts.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.schema.alternatives import LOOSE_TYPES, resolve, rewritten

# These demand nothing of a value, so a malformed one must not make the schema uncheckable.
_ANNOTATIONS = {
    *("$schema", "$vocabulary", "$comment", "title", "description", "default", "examples", "format"),
    *("deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema"),
}
_IDENTIFIERS = ("$id", "$anchor", "$dynamicAnchor", "$defs", "definitions")


def modernised(root: Schema, adapt: Callable[[Schema], Schema]) -> Schema:
    """An equal schema in the 2020-12 draft. `adapt` may then change each schema in it, from the inside out."""
    referrers: list[Schema] = []
    anchor = "recursive" if b'"$recursiveAnchor":true' in msgspec.json.encode(root) else ""

    def rewrite(schema: Schema) -> Schema:
        schema = adapt(_modern(schema, anchor))
        if str(schema.get("$ref")).startswith("#/"):
            referrers.append(schema)
        return _with_null(schema)

    # Rewriting moves some keywords. A reference that pointed into one gets a copy of its target.
    result: Schema = rewritten(root, rewrite)
    numbers: dict[str, int] = {}
    copies: list[object] = []
    for referrer in referrers:  # The list grows as targets are copied.
        pointer = referrer["$ref"]
        if resolve(pointer, result) is None and (target := resolve(pointer, root)) is not None:
            if pointer not in numbers:
                numbers[pointer] = len(copies)
                copies.append(rewritten(target, rewrite))
            referrer["$ref"] = f"#/x-copies/{numbers[pointer]}"
    return result | {"x-copies": copies}


def _modern(old: Schema, anchor: str) -> Schema:
    # Some serialisers write null for each keyword that is not set.
    new = {
        key: value for key, value in old.items() if key not in _ANNOTATIONS and (value is not None or key == "const")
    }
    if "type" in new:
        names = [_type(name) for name in (new["type"] if isinstance(new["type"], list) else [new["type"]])]
        new["type"] = _distinct(names)
        if "any" in names:
            del new["type"]
    if isinstance(new.get("required"), list):
        new["required"] = _distinct(new["required"])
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
        new["$dynamicRef"] = f"{new.pop('$recursiveRef')}{anchor}"
    return new


def _type(name: object) -> object:
    return LOOSE_TYPES.get(name.lower(), name.lower()) if isinstance(name, str) else name


def _distinct(names: list[Any]) -> list[Any]:
    return list(dict.fromkeys(names)) if all(isinstance(name, str) for name in names) else names


def _with_null(schema: Schema) -> Schema:
    """OpenAPI's `nullable` allows null, whatever else the schema says."""
    if schema.get("nullable") is not True:
        return schema
    identifiers = {key: schema.pop(key) for key in _IDENTIFIERS if key in schema}
    return identifiers | {"if": {"type": "null"}, "else": schema}
