"""A grammar allows every value that its schema allows. If one were masked, the model would write another value."""

import json
import random

import jsonschema
import pytest

from tests.support.grammars import Grammar, grammar_for
from tests.support.parsing import CATALOGUE
from tests.support.schemas import record
from toolcall_proxy.formats.writing import argument_frame, withheld_closer, write_calls

# Every kind of body, and for tags each way in which they differ: padding, stated types and closers of several tokens.
BODIES = ["hermes", "pythonic", "qwen3_xml", "dots", "deepseek_v32", "kimi_k3", "glm47", "minimax_m3", "gemma4"]
KEYS = ["a", "ab", "path", "größe", "site.id", "item"]
OTHER_KEYS = ["X-Trace", "x9", "9lives", "ключ", "k" * 70]
TEXTS = [
    "",
    "a",
    "12",
    "12 monkeys",
    "null",
    "nullable",
    "[1,",
    "<",
    "a < b",
    "</p>",
    "]",
    "\n",
    " ",
    "it's",
    '"',
    "\\",
]
TEXTS += ["é中", "😀", "\t\x08\x1b\x7f", "\u2028\U000e0001", "\ue000"]
INTEGERS = [0, 7, -12, 1_767_225_600_123_456_789, -(2**63), 2**64, 10**20, 10**30 + 1, -(10**25)]
NUMBERS = [1.5, -0.00012345678901234567, 1e-300, 2.5e-7, 3, 10**22]


def with_markers(format):
    """Texts that show the format's own markers, as a file about tool calls does."""
    closer = argument_frame(format, "a", "string").after.strip() if format.argument else ""
    closer = format.strings.quote if format.strings else closer
    example = write_calls(format, [("tool0", {"a": "x", "path": "y"})])
    return [f"Like this:\n{example}\nOr twice:\n{example}\n", f"The tag {closer} ends it.", f"({format.call[0].close})"]


class Cases:
    """Makes a schema together with a valid value, whose keys are in the schema's order."""

    def __init__(self, seed, texts):
        self.rng, self.texts, self.definitions = random.Random(seed), texts, {}

    def root(self, make):
        schema, value = make(2)
        return schema | {"$defs": self.definitions}, value

    def some(self, **keywords):
        return {keyword: value for keyword, value in keywords.items() if self.rng.random() < 0.5}

    def any(self, depth):
        makers = [self.string, self.string, self.integer, self.number, self.word]
        makers += [self.array, self.object, self.objects, self.listed, self.union, self.reference] if depth > 0 else []
        schema, value = self.rng.choice(makers)(depth - 1)
        return self.rng.choice([schema] * 8 + [{}, True]), value

    def string(self, _):
        value = "".join(self.rng.choices(self.texts, k=self.rng.randint(1, 3)))
        bounds = self.some(minLength=len(value), maxLength=len(value) + self.rng.choice([0, 0, 1, 30]))
        return {"type": "string"} | bounds, value

    def integer(self, _):
        value, gap = self.rng.choice(INTEGERS), self.rng.choice([0, 1, 95, 10**19])
        bounds = self.some(minimum=value - gap, exclusiveMaximum=value + gap + 1)
        return {"type": "integer"} | bounds, value

    def number(self, _):
        return {"type": "number"}, self.rng.choice(NUMBERS)

    def word(self, _):
        value = self.rng.choice([True, False, None])
        type = "null" if value is None else "boolean"
        # Without `type`, a keyword for objects or arrays says nothing about other values.
        return self.rng.choice([{"type": type}, {"type": ["string", type]}, {"properties": {}}, {"items": {}}]), value

    def array(self, depth):
        (schema, item), (first_schema, first) = self.any(depth), self.any(depth)
        value, prefix = [item] * self.rng.randint(0, 3), {}
        if self.rng.random() < 0.2:
            value, prefix = [first, *value], {"prefixItems": [first_schema]}
        return {"type": "array", "items": schema} | prefix | self.some(minItems=len(value), maxItems=len(value)), value

    def object(self, depth, keys=KEYS):
        members = {key: self.any(depth) for key in self.rng.sample(keys, self.rng.randint(0, 3))}
        value = {key: item for key, (_, item) in members.items() if self.rng.random() < 0.7}
        schema = {"type": "object", "properties": {key: field for key, (field, _) in members.items()}}
        schema["required"] = [key for key in value if self.rng.random() < 0.5]
        key, (other_schema, other) = self.rng.choice(OTHER_KEYS), self.any(depth)
        mentions = [
            {"additionalProperties": other_schema},
            {"unevaluatedProperties": other_schema},
            {"patternProperties": {f"^{key[0]}": other_schema}} | self.some(additionalProperties=False),
            {"required": [*schema["required"], key]} | self.some(additionalProperties=other_schema),
            {"minProperties": len(value) + 1},
            {"if": {}, "then": {"properties": {key: other_schema}}},
            {"allOf": [{"properties": {key: other_schema}}, {"properties": {}}]},
        ]
        if self.rng.random() < 0.5:
            return schema | self.rng.choice(mentions), value | {key: other}
        return schema | self.some(additionalProperties=False), value

    def objects(self, depth):
        """A union of objects. Where a branch is not closed, a value may also have a key of the other branch."""
        (schema, value), (other, _) = self.object(depth), self.object(depth)
        if schema.keys() <= {"type", "properties", "required"} and schema["properties"].keys() >= {*value}:
            value |= {key: 1 for key in other["properties"] if key not in schema["properties"]}
        return {"anyOf": self.rng.sample([schema, other], 2)}, value

    def listed(self, depth):
        value, other = self.any(depth)[1], self.any(depth)[1]
        return self.rng.choice([{"const": value}, {"enum": [other, value]}]), value

    def union(self, depth):
        (schema, value), (other, _) = self.any(depth), self.any(depth)
        return {"anyOf": self.rng.sample([schema, other], 2)}, value

    def reference(self, depth):
        schema, value = self.any(depth)
        self.definitions[name := f"d{len(self.definitions)}"] = schema
        return {"$ref": f"#/$defs/{name}"}, value


def accepts_call(format, schema, arguments, **options):
    text = write_calls(format, [("tool0", arguments)]).removesuffix(withheld_closer(format))
    return Grammar(grammar_for(format, [schema], **options).grammar).accepts(text)


def answer_grammar(schema):
    return Grammar(grammar_for(CATALOGUE.find("hermes"), mode="auto", answer_schema=schema).grammar)


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 60), marks=pytest.mark.slow)], ids=["few", "many"])
def test_a_call_may_have_any_valid_arguments(name, seeds):
    format = CATALOGUE.find(name)
    for seed in seeds:
        cases = Cases(f"{name} {seed}", TEXTS + with_markers(format))
        schema, arguments = cases.root(cases.objects if seed % 4 == 0 else cases.object)
        jsonschema.Draft202012Validator(schema).validate(arguments)
        assert accepts_call(format, schema, arguments), (seed, schema, arguments)
        assert accepts_call(format, record(), arguments, strict=False), (seed, arguments)


def test_a_json_answer_may_be_any_valid_value():
    for seed in range(150):
        cases = Cases(seed, TEXTS)
        schema, value = cases.root(cases.object if seed % 2 else cases.union)
        jsonschema.Draft202012Validator(schema).validate(value)
        text = json.dumps(value, ensure_ascii=False, indent=2 if seed % 3 else None)
        assert answer_grammar(schema).accepts(text), (seed, schema, value)


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
TREE = {"properties": {}, "patternProperties": {"": {"$ref": "#"}}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (STRING | {"maxLength": 1}, r'"\ud83d\ude00"'),
        ({"type": "number"}, "3.14159265358979323846264338327950288e+100"),
        (INTEGER | {"maximum": 1e23}, "100000000000000000000000"),
        (INTEGER | {"minimum": 10**40}, str(10**40)),
        ({"type": ["string", "any"]}, "1"),
        ({"type": "object", "properties": None}, '{"a": 1}'),
        ({"enum": [{"a": [1, 2]}]}, '{\n  "a": [1,2]\n}'),
        (TREE, '{"a": {"b": {}}}'),
        (INTEGER | {"allOf": [{"minimum": 1, "exclusiveMinimum": True}, {"minimum": 5}]}, "5"),
        (
            {
                "allOf": [
                    {"patternProperties": {"^n": INTEGER}, "additionalProperties": False},
                    {"patternProperties": {"^s": STRING}},
                ]
            },
            '{"n": 1}',
        ),
        ({"properties": {}, "$ref": "#more", "$defs": {"m": {"$anchor": "more", "required": ["a"]}}}, '{"a": 1}'),
        ({"items": {"$id": "inner", "$ref": "#/$defs/x", "$defs": {"x": INTEGER}}, "$defs": {"x": STRING}}, "[1]"),
    ],
)
def test_a_rare_schema_or_spelling_is_not_narrowed(schema, text):
    assert answer_grammar(schema).accepts(text)


@pytest.mark.parametrize("name", BODIES)
def test_what_the_grammar_can_express_is_still_enforced(name):
    format = CATALOGUE.find(name)
    schema = record(a=STRING | {"maxLength": 4}, b=STRING, n=INTEGER | {"minimum": 3})
    valid = {"a": "abcd", "b": "if a < b: x[0] = '</p>'", "n": 10**25}
    assert accepts_call(format, schema, valid)
    for change in ({"a": "abcde"}, {"n": 2}, {"n": "x"}, {"other": 1}):
        assert not accepts_call(format, schema, valid | change), change
    assert not accepts_call(format, schema, {"a": "a", "b": "b"})
    assert not accepts_call(format, schema | {"additionalProperties": INTEGER}, valid | {"other": "x"})


def test_a_marker_in_a_string_releases_the_grammar_and_a_real_closer_does_not():
    grammar = Grammar(grammar_for(CATALOGUE.find("qwen3_xml"), [record(a=STRING, n=INTEGER)]).grammar)
    opening = "<tool_call>\n<function=tool0>\n<parameter=a>\nx"
    for marker in ("<parameter=", "</function>", "</parameter> x"):
        assert grammar.accepts(f"{opening}{marker} and anything")
    assert not grammar.accepts(f"{opening}<b> and anything")
    # The model wants to close the call too early. It is stopped where it can still begin the missing argument.
    assert grammar.begins(f"{opening}\n</parameter>\n<")
    assert not grammar.begins(f"{opening}\n</parameter>\n</")


def test_the_grammar_is_released_only_after_a_valid_prefix():
    format = CATALOGUE.find("minimax_m3")
    schema, marked = record(n=INTEGER, list={"type": "array", "items": STRING, "maxItems": 2}), with_markers(format)[0]
    assert accepts_call(format, schema, {"n": 1, "list": ["a", marked]})
    assert not accepts_call(format, schema, {"n": 1, "list": ["a", "b", marked]})
    assert not accepts_call(format, schema, {"n": "x", "list": [marked]})
