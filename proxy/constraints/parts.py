"""Constraints for one part of a call that the model writes again. What follows that part is left free."""

import os
from collections.abc import Collection
from typing import NamedTuple

from proxy.constraints.gbnf import GrammarTooLarge, Rules, Unsatisfiable, literal
from proxy.constraints.values import PLAIN_JSON, ValueRules
from proxy.core.plan import Constraint, Support
from proxy.core.schemas import TYPES, Schema, TooComplex, alternatives, constants_of, properties_of, rewritten, types_of
from proxy.formats.schema import Format
from proxy.formats.writing import argument_frame, write_value
from proxy.parsing.spans import Path

# A grammar meets these by ending a value early, or by drawing it out. They are only validated.
_BOUNDS = {
    *("minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
# A grammar that ended with the part would mask the token that holds both the part's end and what follows it.
_ANYTHING = r"[^\x00]*"


class Lead(NamedTuple):
    text: str  # what the proxy writes of the value: its tag, or a string's opening quote
    constraint: Constraint


def choice_constraint(names: Collection[str], support: Support) -> Constraint:
    if support != "grammar":
        return Constraint()
    rules = Rules()
    try:
        return Constraint(rules.print([rules.either(*([literal(name)] for name in names)), "[^a-zA-Z0-9_]", _ANYTHING]))
    except (Unsatisfiable, GrammarTooLarge):
        return Constraint()


def opening_quote(format: Format) -> str:
    """What stands between a key's colon and a string's text."""
    quotes = write_value(format, "")
    return " " * (format.call[0].body == "json") + quotes[: len(quotes) // 2]


def value_lead(format: Format, parameters: Schema, path: Path, support: Support) -> Lead:
    """For the value at `path` in a tool's arguments, allowing every value that is valid there.

    A free string gets no grammar: forced past a stray quote, a model would end it early.
    """
    root = rewritten(parameters, lambda schema: {key: one for key, one in schema.items() if key not in _BOUNDS})
    if format.call[0].body == "tagged" and len(path) > 1:
        format = PLAIN_JSON
    try:
        plains = _schemas_at(root, path)
    except TooComplex:
        plains = [{}]
    types = {type for plain in plains for type in types_of(plain) or TYPES}
    free = any("string" in (types_of(plain) or TYPES) and constants_of(plain) is None for plain in plains)
    key, tags = path[-1] if isinstance(path[-1], str) else "item", format.call[0].has_tags
    if tags:  # where the tag states the value's type, the model writes it from there on
        text = os.path.commonprefix([argument_frame(format, key, type).before for type in types or TYPES])  # noqa: RUF071
    else:
        text = opening_quote(format) if free and len(types) == 1 else ""
    if free or support != "grammar":
        scalar = support == "schema" and format.call[0].body == "json" and types.isdisjoint({"array", "object"})
        return Lead(text, Constraint(schema={"anyOf": plains}, suffix=",") if scalar and not free else Constraint())
    rules, schema = Rules(), {"anyOf": plains}
    try:
        values = ValueRules(rules, format, root)
        if tags:
            symbols = [rules.either(*values.tags_for(key, schema, written=text))]
        else:
            symbols = ['" "?', values.value(schema), r"[ \n]{0,8}", r"[,}\x5D)]"]
        return Lead(text, Constraint(rules.print([*symbols, _ANYTHING])))
    except (Unsatisfiable, GrammarTooLarge, TooComplex, RecursionError):
        return Lead(text, Constraint())


def _schemas_at(root: Schema, path: Path) -> list[Schema]:
    """Plain schemas of which a valid value at this path fits at least one."""
    plains = alternatives(root, root)
    for step in path:
        if isinstance(step, int):
            inner = [_item(plain, step) for plain in plains if "array" in (types_of(plain) or TYPES)]
        else:
            inner = [properties_of(plain)[step] for plain in plains if step in properties_of(plain)]
            inner = inner or [plain.get("additionalProperties", True) for plain in plains]
        plains = [plain for schema in inner for plain in alternatives(schema, root)]
    return plains


def _item(plain: Schema, index: int) -> object:
    listed = plain.get("prefixItems", plain.get("items"))
    if not isinstance(listed, list):
        return plain.get("items", True)
    return listed[index] if index < len(listed) else True
