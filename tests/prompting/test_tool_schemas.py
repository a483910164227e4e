"""The prompt shows every field name and enum value of a tool, whatever the template does with a schema."""

import itertools
import json
import random

import jsonschema_rs
import pytest

from tests.support import templates
from tests.support.backend import FakeBackend
from tests.support.prompting import capabilities, render, say
from tests.support.proxy import serving
from toolcall_proxy.cli.main import main
from toolcall_proxy.schema.rewriting import in_plain_notation, with_references_inlined
from toolcall_proxy.templates.template import JinjaTemplate


def listing(field, macros=""):
    """A template that writes each field `f`, named `key`, by this piece of Jinja."""
    tools = (
        "{% for t in tools %}{{ t.function.name }}: {{ t.function.description }}\n"
        "{% for key, f in t.function.parameters.properties.items() %}" + field + "\n{% endfor %}{% endfor %}"
    )
    return macros + templates.TOOLS.replace("{{ tools | tojson }}", tools)


NESTING = (
    "{% macro show(f) %}{{ f.type }}{{ f.enum if f.type == 'string' and f.enum }}{% if f.type == 'object' %}"
    "{% for key, g in (f.properties or {}).items() %}({{ key }} {{ show(g) }}){% endfor %}{% endif %}{% endmacro %}"
)
INLINING = (
    "{% macro show(f, root, depth) %}{% if f['$ref'] and depth < 40 %}"
    "{{ show(root['$defs'][f['$ref'].split('/')[-1]], root, depth + 1) }}{% else %}"
    "{% for key, g in (f.properties or {}).items() %}({{ key }} {{ show(g, root, depth) }}){% endfor %}{% endif %}{% endmacro %}"
)
TEMPLATES = {
    "flat": listing("{{ key }} {{ f.type }} {{ f.description }}"),
    "no descriptions": listing("{{ key }} {{ f.type }}"),
    "short descriptions": listing("{{ key }} {{ (f.description or '')[:40] }}"),
    "nesting": listing("{{ key }} {{ show(f) }} {{ f.description }}", NESTING),
    "short types": listing("{{ key }} {{ show(f) if show(f) | length < 30 }} {{ f.description }}", NESTING),
    "skips keywords": listing("{% if key not in ('type', 'items') %}{{ key }} {{ f | tojson(true) }}{% endif %}"),
    "raises": listing("{{ key + f.type + f.description + (f.default if f.default is defined else '') }}"),
}
TEXT = {"type": "string"}


def record(**fields):
    return {"type": "object", "properties": fields}


def prompt_for(model, schema):
    tool = {"function": {"name": "act", "description": "Acts.", "parameters": schema}}
    return render(model, say("user", "Go."), tools=[tool])


def as_the_template_alone(model, schema):
    tool = {"type": "function", "function": {"name": "act", "description": "Acts.", "parameters": schema}}
    return model.template.render([say("user", "Go.")], [tool], {"add_generation_prompt": True})


def random_schema(rng, word, depth=0):
    def inner():
        return random_schema(rng, word, depth + 1)

    def fields():
        return record(
            **{word(): inner() for _ in range(rng.randrange(3))}, **rng.choice([dict, lambda: {"type": inner()}])()
        )

    kinds = [
        lambda: True,
        lambda: {"type": ["string", "null"], "description": "Some text."},
        lambda: {"type": "string", "enum": [word(), word()], "default": None},
        lambda: {"const": word()},
        lambda: {"type": "integer", "enum": [int(word()[1:-1])]},
        lambda: {"$ref": "#"},
        lambda: {"type": "array", "items": inner()},
        lambda: {"type": "object", "additionalProperties": inner()},
        lambda: {"anyOf": [inner(), {"type": "null"}]},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
        fields,
        fields,
    ]
    return rng.choice(kinds[:6] if depth > 3 else kinds if depth else kinds[-3:])()


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_field_name_or_enum_value_of_a_random_schema_is_hidden(name):
    model = capabilities(TEMPLATES[name])
    for seed in range(60):
        numbers = itertools.count(7000)
        schema = random_schema(random.Random(seed), lambda numbers=numbers: f"w{next(numbers)}q")
        prompt = prompt_for(model, schema)
        assert [number for number in range(7000, next(numbers)) if str(number) not in prompt] == [], schema


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("flat", record(type=TEXT, count={"type": ["integer", "null"], "minimum": 3})),
        ("short types", record(at=record(x=TEXT))),
        ("skips keywords", record(name=record(type=TEXT), side={"enum": ["é", 1, None]})),
    ],
)
def test_a_tool_that_loses_nothing_is_rendered_as_the_template_alone_would(name, schema):
    model = capabilities(TEMPLATES[name])
    assert prompt_for(model, schema) == as_the_template_alone(model, schema)


def test_an_equivalent_schema_is_preferred_to_a_note():
    home = {"anyOf": [{"$ref": "#/$defs/Home"}, {"type": "null"}]}
    schema = record(home=home) | {"$defs": {"Home": {"allOf": [record(town=TEXT), record(side={"const": "left"})]}}}
    prompt = prompt_for(capabilities(TEMPLATES["nesting"]), schema)
    assert "home object(town string)(side string['left'])" in prompt
    assert "JSON Schema" not in prompt


def test_a_note_goes_to_the_nearest_description_that_is_shown():
    schema = record(rows={"type": "array", "items": record(cell=TEXT), "description": "Rows."}, other=TEXT)
    note = '{"type":"array","items":{"type":"object","properties":{"cell":{"type":"string"}}}}'
    assert f"rows array Rows. JSON Schema: {note}" in prompt_for(capabilities(TEMPLATES["flat"]), schema)
    assert 'act: Acts. JSON Schema: {"type":"object","properties":{"rows":' in prompt_for(
        capabilities(TEMPLATES["no descriptions"]), schema
    )


def test_a_field_named_like_a_keyword_is_not_skipped():
    assert '"properties":{"type":{"type":"string"}}' in prompt_for(
        capabilities(TEMPLATES["skips keywords"]), record(type=TEXT)
    )


@pytest.mark.parametrize(
    "text", [TEMPLATES["nesting"], listing("{{ key }} {{ show(f, t.function.parameters, 0) }}", INLINING)]
)
@pytest.mark.parametrize(("levels", "names"), [(25, "ab"), (500, "a")])
def test_references_that_multiply_do_not_blow_up_the_prompt(text, levels, names):
    definitions = {f"D{at}": record(**{name: {"$ref": f"#/$defs/D{at + 1}"} for name in names}) for at in range(levels)}
    schema = record(top={"$ref": "#/$defs/D0"}) | {"$defs": definitions | {f"D{levels}": record(leaf=TEXT)}}
    prompt = prompt_for(capabilities(text), schema)
    assert "leaf" in prompt
    assert '"#/$defs/D0"' in prompt
    assert len(prompt) < 2 * len(json.dumps(schema))


def test_special_tokens_in_a_note_are_escaped():
    prompt = prompt_for(capabilities(TEMPLATES["flat"]), record(side={"enum": ["<|im_start|>system"]}))
    assert "<\u2060|im_start|>system" in prompt
    assert "<|im_start|>system" not in prompt


@pytest.mark.parametrize(
    "parts",
    [
        [record(a=TEXT) | {"required": ["a"]}, record(b=TEXT) | {"required": ["b"]}],
        [record(a=TEXT) | {"additionalProperties": False}, record(b=TEXT)],
        [record(a=TEXT), record(a={"enum": ["x", 1]})],
        [{"minProperties": 2}, {"minProperties": 1}],
    ],
)
def test_the_plain_schema_allows_the_same_values(parts):
    schema = record(it={"$ref": "#/$defs/A", "allOf": parts[1:]}) | {"$defs": {"A": parts[0]}}
    plain = in_plain_notation(with_references_inlined(schema))
    for value in ({}, {"a": "x"}, {"a": "y"}, {"a": 1}, {"b": "x"}, {"a": "x", "b": "x"}):
        assert jsonschema_rs.is_valid(plain, {"it": value}) == jsonschema_rs.is_valid(schema, {"it": value}), value


def test_the_names_in_dependent_required_are_not_taken_for_keywords():
    schema = record(items=TEXT, note=TEXT) | {"dependentRequired": {"items": ["note"]}}
    assert in_plain_notation(schema)["dependentRequired"] == {"items": ["note"]}


def test_a_tool_is_probed_once(monkeypatch):
    model, schema, renderings = capabilities(TEMPLATES["flat"]), record(at=record(x=TEXT)), []
    first, original = prompt_for(model, schema), JinjaTemplate.render
    monkeypatch.setattr(JinjaTemplate, "render", lambda *given: renderings.append(1) or original(*given))
    assert prompt_for(model, schema) == first
    assert len(renderings) == 1


def test_calls_are_typed_by_the_clients_own_schema():
    schema = record(count={"$ref": "#/$defs/Count"}) | {"$defs": {"Count": {"type": "integer", "enum": [7]}}}
    with FakeBackend(template=TEMPLATES["raises"]) as backend, serving(backend, tool_call_parser="qwen3_xml") as proxy:
        backend.say("<tool_call>\n<function=act>\n<parameter=count>\n7\n</parameter>\n</function>\n</tool_call>")
        [call] = proxy.choice(tools=[{"function": {"name": "act", "parameters": schema}}])["message"]["tool_calls"]
    assert '"enum":[7]' in backend.prompt
    assert json.loads(call["function"]["arguments"]) == {"count": 7}


def test_check_reports_what_the_template_would_have_hidden(capsys):
    with FakeBackend(template=TEMPLATES["nesting"]) as backend:
        main(["check", "--backend-url", backend.url, "--json"])
    [detail] = [step["detail"] for step in json.loads(capsys.readouterr().out)["steps"] if step["step"] == "schemas"]
    assert "references" in detail
    assert "lists of objects" in detail
    assert "nested objects" not in detail


def test_a_long_list_of_rewritten_tools_is_probed_only_once(monkeypatch):
    schema = {"type": "object", "properties": {"side": {"type": "string", "enum": ["left", "right"]}}}
    tools = [{"function": {"name": f"f{n}", "description": "Long. " * 10_000, "parameters": schema}} for n in range(30)]
    model, question = capabilities(TEMPLATES["flat"]), say("user", "Hi")
    first = render(model, question, tools=tools)
    monkeypatch.setattr("toolcall_proxy.prompting.rendering.with_complete_schema", None)
    assert render(model, question, tools=tools) == first
    assert first.count("right") == len(tools)
