import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcall_proxy.constraints.regex import schema_regex

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": [*required]}


def matches(schema, value, **options):
    return bool(re.fullmatch(schema_regex(schema), json.dumps(value, **{"ensure_ascii": False} | options)))


@given(st.text(), st.booleans())
def test_every_string_is_allowed_with_or_without_escapes(text, ensure_ascii):
    assert matches(TEXT, text, ensure_ascii=ensure_ascii)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (INTEGER, [0, -5, 10**30], [1.5, "1"]),
        ({"type": "number"}, [1, -0.25, 1e300], [True]),
        ({"type": ["boolean", "null"]}, [True, False, None], [0]),
        ({"enum": ['a.b"(\n', [1, {"k": None}]]}, ['a.b"(\n', [1, {"k": None}]], ['axb"(\n', [1, {}], [1]]),
        ({"type": "array", "items": INTEGER}, [[], [1], [1, 2]], [["1"]]),
        ({"type": "array", "items": False}, [[]], [[1]]),
        (object_of(), [{}], [{"a": 1}]),
        (object_of(a=INTEGER, b=False, c=TEXT), [{}, {"a": 1}, {"c": ""}, {"a": 1, "c": ""}], [{"b": 1}, {"a": ""}]),
        (object_of("b", a=INTEGER, b=INTEGER, c=INTEGER), [{"b": 1}, {"a": 1, "b": 1, "c": 1}], [{}, {"a": 1, "c": 1}]),
        (object_of(**{'a"|': INTEGER}), [{'a"|': 1}], [{"a": 1}]),
        (object_of(a=TEXT) | {"additionalProperties": INTEGER}, [{"x\n": 1}, {"a": "", "x": 1, "y": 2}], [{"x": ""}]),
        (object_of(a=INTEGER, b=INTEGER) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{}]),
        ({"allOf": [object_of("a", a=INTEGER), object_of("b", b=TEXT)]}, [{"a": 1, "b": ""}], [{"a": 1}]),
        (object_of("a", a={"$ref": "#/$defs/n"}) | {"$defs": {"n": INTEGER}}, [{"a": 1}], [{"a": ""}]),
    ],
)
def test_the_expression_allows_valid_values_and_keeps_their_shape(schema, valid, invalid):
    assert all(matches(schema, value) and matches(schema, value, separators=(",", ":")) for value in valid)
    assert not any(matches(schema, value) for value in invalid)


def test_no_character_of_several_bytes_is_named_beside_a_free_string():
    """With `龘` in the expression, outlines-core 0.1.26 keeps `龙` out of the string."""
    names = {"enum": ["Tromsø", "龘", "🦜"]}
    schema = object_of(größe=names, note=TEXT)
    assert schema_regex(schema).isascii()
    assert all(matches(schema, {"größe": name, "note": "龙"}) for name in names["enum"])
    assert not matches(schema, {"größe": "Tromso"})
    assert not matches(names, "龙")


def doubling(levels):
    definitions = {f"d{at}": object_of(**{key: {"$ref": f"#/$defs/d{at + 1}"} for key in "ab"}) for at in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{levels}": TEXT}}


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": "object"},
        {"type": "array"},
        object_of(a={"$ref": "#"}),
        object_of(a={"$ref": "other.json"}),
        doubling(14),
        object_of(**{f"key{at}": TEXT for at in range(20)}),
    ],
)
def test_there_is_no_expression_for_unlimited_nesting_or_a_large_schema(schema):
    assert schema_regex(schema) == ""
