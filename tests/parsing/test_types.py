"""How a schema, or the opener of a value, decides the type of a value that the format writes as plain text."""

import pytest

from tests.support.parsing import CATALOGUE, calls_of, parse
from toolcall_proxy.formats.writing import write_calls
from toolcall_proxy.parsing.arguments.coercion import Shapes
from toolcall_proxy.parsing.parser import FormatParser

TEXT, INTEGER, NUMBER, BOOLEAN, ARRAY, OBJECT = (
    {"type": name} for name in ("string", "integer", "number", "boolean", "array", "object")
)
TAG = "]<]minimax[>["


def parsed(parameters, format="qwen3_xml", **texts):
    schema = parameters | {"$defs": {"count": INTEGER, "text": TEXT}}
    return parse(format, write_calls(CATALOGUE.find(format), [("f", texts)]), tools={"f": schema})


def union(*properties, keyword="anyOf"):
    return {keyword: [{"type": "object", "properties": one} for one in properties]}


@pytest.mark.parametrize(
    ("schema", "text", "json"),
    [
        (NUMBER, "2.50", "2.50"),
        (NUMBER, " -1e3\t", "-1e3"),
        (NUMBER, "7", "7"),
        (NUMBER, ".5", "0.5"),
        (NUMBER, "1" * 1000, "1" * 1000),
        (NUMBER, "1" * 1001, f'"{"1" * 1001}"'),
        (NUMBER, "\u00a05", '"\u00a05"'),
        (INTEGER, "-0", "-0"),
        (INTEGER, "-2e3", "-2000"),
        (INTEGER, "1e999", "1" + "0" * 999),
        (INTEGER, "1e1000", '"1e1000"'),
        (INTEGER, "1e" + "9" * 30, f'"1e{"9" * 30}"'),
        (INTEGER, "true", '"true"'),
        (INTEGER, '"5"', '"\\"5\\""'),
        (INTEGER, "", '""'),
        (BOOLEAN, "false", "false"),
        (BOOLEAN, "1", '"1"'),
        (OBJECT, "{'a': None}", '{"a": null}'),
        (OBJECT, "[1]", '"[1]"'),
        (ARRAY, "(1, 2)", "[1, 2]"),
        (TEXT | {"nullable": True}, "null", "null"),
        (INTEGER | {"nullable": True}, "null", "null"),
        (TEXT | {"enum": ["null"], "nullable": True}, "null", '"null"'),
        ({"type": ["string", "number"]}, "1.5", "1.5"),
        ({"type": ["string", "number"]}, "1.5 m", '"1.5 m"'),
        ({"type": ["string", "boolean"]}, " False ", "false"),
        ({"type": ["string", "object"]}, "{" + " " * 100 + "}", "{" + " " * 100 + "}"),
        ({"type": ["string", "array"]}, "[a link](here)", '"[a link](here)"'),
        ({"anyOf": [{"enum": ["a"]}, {"enum": [1]}]}, "1", "1"),
        ({"anyOf": [{"enum": [1]}, {"enum": ["a"]}]}, "1", "1"),
        ({"anyOf": [{"const": 1}, {"const": "a"}]}, "1", "1"),
        ({"anyOf": [{"const": "a"}, {"const": "2"}, INTEGER]}, "2", '"2"'),
        ({"anyOf": [INTEGER | {"nullable": True}, INTEGER]}, "null", "null"),
        ({"anyOf": [INTEGER, TEXT]}, "1", "1"),
        ({"anyOf": [{"items": {}}, {"properties": {}}, {}]}, "{}", "{}"),
        *((NUMBER | {keyword: [INTEGER]}, "2.0", "2") for keyword in ("allOf", "anyOf", "oneOf")),
        (NUMBER | {"$ref": "#/$defs/count"}, "2.0", "2"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_value_takes_a_type_that_its_schema_allows_or_else_stays_a_string(schema, text, json):
    answer = parsed({"properties": {"x": schema}}, x=text)
    assert (answer.calls[0].arguments, answer.repairs) == (f'{{"x": {json}}}', [])


@pytest.mark.parametrize(
    ("schema", "text", "is_broken"),
    [
        (ARRAY, " [1, oops", True),
        (OBJECT, '{"a": ', True),
        (OBJECT, "[1, oops", False),
        (ARRAY, "one, two", False),
        (BOOLEAN, "truly", False),
        ({"type": ["array", "string"]}, "[1, oops", False),
    ],
)
def test_json_is_broken_only_if_it_began_as_the_container_that_the_schema_demands(schema, text, is_broken):
    answer = parsed({"properties": {"x": schema}}, x=text)
    assert (calls_of(answer), answer.repairs) == ([("f", {"x": text})], ["broken_json"] * is_broken)


@pytest.mark.parametrize(
    ("parameters", "texts", "values"),
    [
        ({"additionalProperties": INTEGER}, {"x": "1"}, {"x": 1}),
        (
            {"properties": {"x": TEXT}, "additionalProperties": {"$ref": "#/$defs/count"}},
            {"x": "1", "y": "1"},
            {"x": "1", "y": 1},
        ),
        (union({"x": INTEGER}, {"x": BOOLEAN}), {"x": "1"}, {"x": 1}),
        (union({"x": INTEGER}, {"x": BOOLEAN}), {"x": "true"}, {"x": True}),
        (union({"x": INTEGER}, {"y": BOOLEAN}), {"x": "1", "y": "true"}, {"x": 1, "y": True}),
    ],
)
def test_a_key_has_the_types_of_every_schema_that_describes_it(parameters, texts, values):
    assert calls_of(parsed(parameters, **texts)) == [("f", values)]


@pytest.mark.parametrize(
    ("first", "second", "kind", "x"),
    [
        ({"const": "a"}, {"const": "b"}, "a", "1"),
        ({"const": "a"}, {"const": "b"}, "b", 1),
        ({"enum": ["a", "c"]}, {"anyOf": [{"const": "b"}, {"const": "d"}]}, "c", "1"),
        ({"enum": ["a", "c"]}, {"anyOf": [{"const": "b"}, {"const": "d"}]}, "d", 1),
        ({"const": True}, {"const": 1}, True, "1"),
        ({"const": True}, {"const": 1}, 1, 1),
        ({"const": [1]}, {"const": "b"}, [1], "1"),
        ({"const": "a"}, {"const": "b"}, "neither", 1),
        ({"const": "a"}, TEXT, "a", 1),
    ],
)
@pytest.mark.parametrize("format", ["qwen3_xml", "glm47"])
def test_a_constant_that_comes_last_selects_the_branch_of_a_union(first, second, kind, x, format):
    parameters = union({"kind": first, "x": {"$ref": "#/$defs/text"}}, {"kind": second, "x": {"$ref": "#/$defs/count"}})
    answer = parsed(parameters, format, x="1", kind=kind)
    assert (calls_of(answer), answer.repairs) == ([("f", {"x": x, "kind": kind})], [])


@pytest.mark.parametrize(
    ("parameters", "streams"),
    [
        (union({"kind": {"const": "a"}, "x": TEXT}, {"kind": {"const": "b"}, "x": TEXT}), True),
        (union({"y": INTEGER, "x": TEXT}, {"y": TEXT, "x": TEXT}), True),
        (union({"kind": {"const": "a"}, "x": TEXT}, {"kind": {"const": "b"}, "x": INTEGER}), False),
    ],
)
def test_a_call_is_held_back_only_if_a_constant_may_change_a_type(parameters, streams):
    parser = FormatParser(CATALOGUE.find("qwen3_xml"), {"f": parameters})
    assert bool(parser.feed("<tool_call>\n<function=f>\n<parameter=x>\nSome words")) == streams


def test_a_key_is_required_only_if_every_branch_requires_it():
    shapes = Shapes({"f": {"anyOf": [{"required": ["a", "b"]}, {"required": ["b", "c"]}]}, "g": {"required": ["a"]}})
    assert [shapes[name].required for name in "fgh"] == [{"b"}, {"a"}, set()]


@pytest.mark.parametrize(
    ("stated", "text", "value"), [("true", "5", "5"), ("false", "5", 5), ("false", '"5"', "5"), ("false", "a b", "a b")]
)
@pytest.mark.parametrize("schema", [TEXT, INTEGER])
def test_the_type_that_an_opener_states_comes_before_the_schema(stated, text, value, schema):
    call = f'<｜DSML｜invoke name="f"><｜DSML｜parameter name="x" string="{stated}">{text}</｜DSML｜parameter></｜DSML｜invoke>'
    answer = parse("deepseek_v4", call, tools={"f": {"properties": {"x": schema}}})
    assert calls_of(answer) == [("f", {"x": value})]


@pytest.mark.parametrize(
    ("schema", "children", "json"),
    [
        (ARRAY | {"items": INTEGER}, "<item>1</item><item>2</item>", "[1, 2]"),
        (ARRAY | {"items": INTEGER}, "<n>1</n><n>2</n>", "[1, 2]"),
        (ARRAY, "", "[]"),
        (OBJECT, "", "{}"),
        ({"type": ["array", "object"]}, "", "[]"),
        ({"type": ["array", "string"]}, "", '""'),
        (INTEGER, "", '""'),
        (OBJECT, "<item>1</item>", '{"item": "1"}'),
        (OBJECT | {"properties": {"a": INTEGER}}, "<a>1</a><b>2</b>", '{"a": 1, "b": "2"}'),
        ({}, "<item>1</item>", '["1"]'),
        ({}, "<a><item><b>1</b></item></a>", '{"a": [{"b": "1"}]}'),
    ],
)
def test_an_element_with_children_is_an_array_or_an_object(schema, children, json):
    text = f'<tool_call><invoke name="f"><x>{children}</x></invoke></tool_call>'.replace("<", TAG + "<")
    answer = parse("minimax_m3", text, tools={"f": {"properties": {"x": schema}}})
    assert (answer.calls[0].arguments, answer.repairs) == (f'{{"x": {json}}}', [])
