"""The grammar of a turn accepts what the format writes, and the parser reads what the grammar accepts."""

import gc
import json
import random
import sys

import jsonschema
import pytest

from tests.support.grammars import Grammar, grammar_for, without_release
from tests.support.parsing import CATALOGUE, FORMATS, calls_of, parse
from tests.support.schemas import record
from toolcall_proxy.constraints.constraint import call_trigger
from toolcall_proxy.core import caches
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.formats.writing import withheld_closer, write_calls
from toolcall_proxy.schema.rewriting import rewritten

TREE = record(
    ["label"], label={"enum": ["a", "b"]}, children={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}
)
CASES = [
    (record(), {}),
    (
        record(["body"], title={"type": "string", "minLength": 2, "maxLength": 5}, body={"type": "string"}),
        {"body": 'if a < b:\n\t"</p>" \\'},
    ),
    (
        record(größe={"enum": ['"é\\', "中 文"]}, n={"type": "integer", "minimum": -12, "exclusiveMaximum": 105}),
        {"größe": '"é\\', "n": -7},
    ),
    (
        record([], a={"anyOf": [{"type": "number"}, {"type": "null"}]}, b={"type": "boolean"}, c={"const": 3}),
        {"a": 1.5, "c": 3},
    ),
    (
        record(tree={"$ref": "#/$defs/tree"}) | {"$defs": {"tree": TREE}},
        {"tree": {"label": "a", "children": [{"label": "b"}]}},
    ),
    (
        record(tags={"type": "array", "items": {"type": "string", "maxLength": 6}, "minItems": 1, "maxItems": 3}),
        {"tags": ["x", "it's"]},
    ),
]


def without_lengths(schema, _location):
    """The length of an unescaped string is partly left to validation."""
    return {keyword: value for keyword, value in schema.items() if keyword not in ("minLength", "maxLength")}


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_the_grammar_and_the_parser_agree(format):
    schemas = [schema for schema, _ in CASES]
    tools = {f"tool{at}": schema for at, schema in enumerate(schemas)}
    grammar = Grammar(without_release(grammar_for(format, schemas).grammar))
    calls = [(name, arguments) for name, (_, arguments) in zip(tools, CASES, strict=True)]
    last_closer = withheld_closer(format)
    for some in (*([call] for call in calls), calls):
        assert grammar.accepts(write_calls(format, some).removesuffix(last_closer))
    rng = random.Random(format.name)
    goals = [*filter(None, (marker.strip().partition("{")[0] for marker in format.markers())), '"', "'", "]", "}"]
    one_call = Grammar(without_release(grammar_for(format, schemas, parallel=False).grammar))
    for _ in range(8):
        answer = parse(format, grammar.sample(rng, goals), tools=tools)
        if "doubtful_value" in answer.repairs:  # Stray markers in one call may pair with those in the next.
            answer = parse(format, one_call.sample(rng, goals), tools=tools)
        assert answer.calls
        assert not answer.content
        for name, arguments in calls_of(answer):
            escapes = format.call[0].body in ("json", "python")
            jsonschema.validate(arguments, tools[name] if escapes else rewritten(tools[name], without_lengths))


@pytest.mark.parametrize(("schema", "value"), CASES)
def test_a_json_answer_follows_its_schema(schema, value):
    grammar = Grammar(grammar_for(CATALOGUE.find("hermes"), mode="auto", answer_schema=schema).grammar)
    rng = random.Random(1)
    assert grammar.accepts(json.dumps(value, ensure_ascii=False))
    assert grammar.accepts(json.dumps(value, indent=2, ensure_ascii=False))
    for _ in range(15):
        jsonschema.validate(json.loads(grammar.sample(rng, ['"'])), schema)


@pytest.mark.parametrize(("low", "high"), [(0, 0), (-3, 7), (9, 101), (-250, -99), (1, 1000)])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.slow
def test_an_integer_range_is_exact(low, high, exclusive):
    bounds = (
        {"exclusiveMinimum": low - 1, "exclusiveMaximum": high + 1} if exclusive else {"minimum": low, "maximum": high}
    )
    schema = {"type": "integer"} | bounds
    grammar = Grammar(grammar_for(CATALOGUE.find("hermes"), mode="auto", answer_schema=schema).grammar)
    assert [number for number in range(-300, 1100) if grammar.accepts(str(number))] == [*range(low, high + 1)]


CALL = '<tool_call>\n{"name": "tool0", "arguments": {}}\n</tool_call>'


def test_a_thinking_model_thinks_first():
    hermes, harmony = CATALOGUE.find("hermes"), CATALOGUE.find("gpt_oss")
    opened = Grammar(grammar_for(hermes, [record()], start=Start.REASONING).grammar)
    assert opened.accepts(f"a <tool_call>?\n</think>\n\n{CALL}")
    assert not opened.accepts("Hm.</think>No.")
    assert Grammar(grammar_for(hermes, [record()], thinks=True).grammar).accepts(f"<think>Hm.</think>{CALL}")
    assert not Grammar(grammar_for(hermes, [record()]).grammar).accepts(f"<think>Hm.</think>{CALL}")
    answer = Grammar(grammar_for(harmony, thinks=True, mode="auto", answer_schema={"type": "object"}).grammar)
    assert answer.accepts(
        '<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{"a": [1]}'
    )


def test_a_strict_tool_under_auto_constrains_only_calls():
    constraint = grammar_for(CATALOGUE.find("hermes"), [record()], mode="auto", parallel=False)
    grammar = Grammar(constraint.grammar)
    assert constraint.triggers == ("<tool_call>",)
    assert grammar.accepts("a <b> c")
    assert grammar.accepts(f"Sure.\n{CALL}")
    assert not grammar.accepts(CALL.replace("{}", '{"a": 1}'))
    assert not grammar.accepts(f"{CALL}\n{CALL}")


@pytest.mark.parametrize("format", [*filter(call_trigger, FORMATS)], ids=lambda format: format.name)
def test_under_auto_prose_may_mention_the_opener(format):
    grammar, opener = Grammar(grammar_for(format, [record()], mode="auto").grammar), call_trigger(format)
    good = write_calls(format, [("tool0", {})]).removesuffix(withheld_closer(format))
    bad = write_calls(format, [("tool0", {"a": 1})]).removesuffix(withheld_closer(format))
    for prose in ("", f"The {opener} tag.\n", f"Write `{opener}`, as here.\n", f"It is {opener}\n\nSo.\n"):
        assert grammar.accepts(prose + good)
        assert not grammar.accepts(prose + bad)
        assert grammar.accepts(prose + opener)


def test_beside_a_response_format_a_tool_may_be_called():
    grammar = Grammar(
        grammar_for(CATALOGUE.find("hermes"), [record()], mode="auto", answer_schema={"const": 1}).grammar
    )
    assert grammar.accepts("1")
    assert grammar.accepts(CALL)
    assert not grammar.accepts("one")


@pytest.mark.parametrize(
    "schema",
    [
        record(a=False),
        record(a={"enum": []}),
        record(a={"$ref": "#"}),
        record(a={"type": "integer", "minimum": 2, "maximum": 1}),
        record(a={"type": "array", "minItems": 2, "maxItems": 1}),
        record(a={"const": "\0"}),
        record(a={"allOf": [{"anyOf": [{"minimum": 1}, {"minimum": 2}]}] * 30}),
        record(**{f"key{at}": {"type": "array", "items": {"const": at}, "maxItems": 250} for at in range(900)}),
    ],
)
def test_an_impossible_schema_is_refused_if_forced_and_else_only_validated(schema):
    format = CATALOGUE.find("qwen3_xml")
    with pytest.raises(RequestError) as refusal:
        grammar_for(format, [schema])
    assert (refusal.value.status, refusal.value.code) == (400, "invalid_schema")
    assert "tool0" not in grammar_for(format, [schema], mode="auto").grammar


def test_a_cached_grammar_is_reused_and_erased_when_it_expires():
    hermes, schema = CATALOGUE.find("hermes"), record(account={"const": "a secret"})
    grammar = grammar_for(hermes, [schema]).grammar
    assert "a secret" in grammar
    caches.erase_expired(max_age=caches.LIFETIME_SECONDS)
    assert grammar_for(hermes, [schema]).grammar is grammar
    caches.erase_expired(max_age=0)
    gc.collect()
    references = sys.getrefcount(grammar)
    assert references <= 2  # Only the variable and the argument refer to it.
