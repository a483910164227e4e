"""Either every keyword of a schema is checked, or the schema is reported as uncheckable."""

import asyncio
import json
import signal
import subprocess
import sys
from functools import partial

import pytest
from anyio.from_thread import start_blocking_portal

from tests.support.schemas import record
from toolcall_proxy.schema.alternatives import alternatives, types_of
from toolcall_proxy.schema.validation import Uncheckable, find_violations

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
REMOTE = {"$ref": "other.json"}
CAT, DOG = record(kind={"const": "cat"}, lives=INTEGER), record(kind={"enum": ["dog"]}, size={"enum": ["s", "l"]})
NULLABLE = [INTEGER, {"type": ["integer", "boolean"]}, {"enum": [1]}, {"const": 1}, {"$ref": "#/$defs/n"}]
NULLABLE += [{combiner: [INTEGER]} for combiner in ("allOf", "anyOf", "oneOf")]


@pytest.fixture(scope="module")
def violations():
    """One event loop for all tests, so that they share its validating process."""
    with start_blocking_portal() as portal:
        yield lambda value, schema, **options: [
            (*violation.path, violation.keyword)
            for violation in portal.call(partial(find_violations, json.dumps(value), schema, **options))
        ]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "violation"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.995, ("multipleOf",)),
        ({"multipleOf": 0.1}, 0.3, 0.31, ("multipleOf",)),
        ({"maximum": 10, "exclusiveMaximum": True}, 9, 10, ("exclusiveMaximum",)),
        ({"minimum": 0, "exclusiveMinimum": False}, 0, -1, ("minimum",)),
        ({"items": [STRING, INTEGER]}, ["a", 1, None], ["a", "b"], (1, "type")),
        ({"items": [STRING], "additionalItems": INTEGER}, ["a", 1], ["a", "b"], (1, "type")),
        ({"items": [STRING, {"$ref": "#/items/0"}]}, ["a", "b"], ["a", 1], (1, "type")),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}, ("b", "required")),
        ({"dependencies": {"a": {"maxProperties": 1}}}, {"a": 1}, {"a": 1, "b": 1}, ("maxProperties",)),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, 1, 2, ("const",)),
        ({"type": ["Dict", "object"], "description": 5, "required": None}, {}, [], ("type",)),
        ({"type": "any", "format": "email", "maxLength": 1}, "a", "ab", ("maxLength",)),
        (
            {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
            {"a": 1},
            {"b": 1},
            ("b", "additionalProperties"),
        ),
        ({"additionalProperties": False}, {}, {"b": 1}, ("b", "additionalProperties")),
        ({"properties": {"b": False}}, {}, {"b": 1}, ("b", "additionalProperties")),
        ({"propertyNames": {"pattern": "^a"}}, {"a": 1}, {"b": 1}, ("b", "additionalProperties")),
        (
            {"patternProperties": {r"^(?!_)\d$": {}}, "additionalProperties": False},
            {"1": 1},
            {"١": 1},
            ("١", "additionalProperties"),
        ),
        (
            {"patternProperties": {"a": INTEGER, "^a": {"minimum": 1}}},
            {"a.\n😀": 1, "b": ""},
            {"a.\n😀": 5.5},
            ("a.\n😀", "type"),
        ),
        (
            record(title=STRING, pattern=STRING),
            {"title": "", "pattern": ""},
            {"title": 1, "pattern": ""},
            ("title", "type"),
        ),
        ({"uniqueItems": True}, [{"a": n} for n in range(10_000)], [{"a": 1}, {"a": 1.0}], ("uniqueItems",)),
    ],
)
def test_keywords_of_every_draft_count(violations, schema, valid, invalid, violation):
    assert violations(valid, schema) == []
    assert violations(invalid, schema) == [violation]


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^\d{3}$", "123", "١٢٣"),
        (r"^(?!\.)\w+$", "naive", "naïve"),
        (r"^[\w.-]{1,255}$", "a.b", "a.b\n"),
        (r"^[\w-.]+$", "a-.", "a,"),
        ("^{.*}$", "{a}", "{\r}"),
        (r"^\p{L}\-.$", "é-😀", "1-a"),
        (r"^(a)\1\\d$", "aa\\d", "aa1"),
        (r"(?i)\A(?P<x>a)\Z", "A", "AZ"),
        (r"^(\d)\1$", "11", "١١"),
        (r"\bcaf\b", "café", "cafe"),
        # This case waits for the limit on CPU time, and is then decided by the linear-time engine.
        pytest.param("^(a+)+$", "a" * 200, "a" * 200 + "!", marks=pytest.mark.slow),
    ],
)
def test_patterns_mean_what_they_do_in_javascript(violations, pattern, valid, invalid):
    assert violations(valid, {"pattern": pattern}) == []
    assert violations(invalid, {"pattern": pattern}) == [("pattern",)]


@pytest.mark.parametrize("shape", NULLABLE)
def test_nullable_counts_beside_anything(violations, shape):
    for nullable in (True, False):
        schema = shape | {"nullable": nullable, "$defs": {"n": INTEGER}}
        assert (violations(None, schema) == []) == nullable
        assert any("null" in types_of(plain) for plain in alternatives(schema, schema)) == nullable
        assert violations(1, schema) == []
        assert violations("a", schema)


@pytest.mark.parametrize(
    ("value", "schema", "expected"),
    [
        (
            {"c": 1, "d": 1},
            record(a={}, b={}),
            {("a", "required"), ("b", "required"), ("c", "additionalProperties"), ("d", "additionalProperties")},
        ),
        ({"kind": "cat", "lives": "9"}, {"anyOf": [CAT, NULL]}, {("lives", "type")}),
        ({"kind": "cow", "lives": 9}, {"anyOf": [CAT, NULL]}, {("kind", "const")}),
        ([{"kind": "dog", "size": "m"}], {"items": {"anyOf": [{"oneOf": [CAT, DOG]}, NULL]}}, {(0, "size", "enum")}),
        ({"kind": "cow"}, {"oneOf": [CAT, DOG]}, {("oneOf",)}),
        (1, {"oneOf": [INTEGER, {}]}, {("oneOf",)}),
        (
            {"0": {"007": {"": {"a/~b": [1]}}}},
            {"additionalProperties": {"$ref": "#"}, "items": STRING},
            {("0", "007", "", "a/~b", 0, "type")},
        ),
    ],
)
def test_a_path_is_as_deep_as_the_violation(violations, value, schema, expected):
    assert set(violations(value, schema)) == expected


def test_violations_are_few_and_short():
    found = asyncio.run(find_violations(json.dumps(["x" * 1000] * 100), {"items": INTEGER}))
    assert len(found) == 32
    assert found[1].message.startswith("$[1]: ")
    assert len(found[1].message) < 400
    assert [violation.keyword for violation in asyncio.run(find_violations("{", {}))] == ["json"]


@pytest.mark.parametrize(
    "broken",
    [
        REMOTE,
        {"$ref": "#/$defs/missing"},
        {"pattern": "("},
        {"pattern": 5},
        {"type": "text"},
        {"required": True},
        {"minLength": "1"},
        {"patternProperties": {"(": {}}, "additionalProperties": False},
        {"not": REMOTE},
        {"oneOf": [REMOTE, {"type": "text"}]},
        {"if": REMOTE, "then": False},
        {"allOf": [REMOTE], "unevaluatedProperties": False},
    ],
)
def test_a_broken_keyword_is_reported_or_is_the_only_one_left_out(violations, broken):
    schema = record(to=broken, amount={"$ref": "#/$defs/small"}) | {"$defs": {"small": {"maximum": 100}}}
    with pytest.raises(Uncheckable) as raised:
        violations({"to": {"a": 1}, "amount": 1}, schema)
    assert raised.value.schema_at_fault
    assert violations({"to": {"a": 1}, "amount": 999}, schema, partial=True) == [("amount", "maximum")]


@pytest.mark.slow
def test_a_costly_keyword_is_reported_or_left_out(violations):
    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": NULL}
    schema = record(to={"$ref": "#/$defs/d0"}, amount={"maximum": 100}) | {"$defs": doubling}
    with pytest.raises(Uncheckable) as raised:
        violations({"to": 1, "amount": 1}, schema)
    assert not raised.value.schema_at_fault
    assert violations({"to": 1, "amount": 999}, schema, partial=True) == [("amount", "maximum")]


def test_nothing_is_fetched(violations, backend, tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    for address in (f"{backend.url}/schema", (tmp_path / "schema.json").as_uri()):
        with pytest.raises(Uncheckable):
            violations(1, {"$ref": address})
        assert violations(1, {"$schema": address}) == []
    assert "/schema" not in backend.paths


def test_a_validating_process_dies_at_its_limit_of_cpu_time():
    endless = (
        "from toolcall_proxy.schema import validator\n"
        "validator._CPU_SECONDS = 0.05\n"
        "with validator.limits():\n"
        "    while True: pass"
    )
    assert subprocess.run([sys.executable, "-c", endless], timeout=60).returncode == -signal.SIGPROF
