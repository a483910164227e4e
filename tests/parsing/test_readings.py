"""Which reading wins where an unescaped value holds the format's own markers, rule by rule."""

import pytest

from tests.support.calls import written
from tests.support.parsing import CATALOGUE, TOOLS, calls_of, events_of, parse
from toolcall_proxy.core.answers import fold

CLOCK, OSLO = ("clock", {}), ("forecast", {"city": "Oslo"})
NESTED = {"a": [{"b": "x", "path": "y"}, "z"], "body": {"c": "w"}}
# For each format: a value's closer, and a complete argument, as they may stand in a value.
MARKUP = {
    "qwen3_xml": ("</parameter>", "<parameter=path>\nx\n</parameter>"),
    "deepseek_v32": ("</｜DSML｜parameter>", '<｜DSML｜parameter name="path" string="true">x</｜DSML｜parameter>'),
    "glm47": ("</arg_value>", "<arg_key>path</arg_key><arg_value>x</arg_value>"),
    "gemma4": ('<|"|>', 'path:<|"|>x<|"|>'),
    "minimax_m3": ("]<]minimax[>[</other>", "]<]minimax[>[<path>x]<]minimax[>[</path>"),
}


@pytest.mark.parametrize("format", MARKUP)
@pytest.mark.parametrize("markup", [0, 1], ids=["closer", "argument"])
@pytest.mark.parametrize(
    "calls",
    [
        lambda text: [("save", {"body": text, "extra": NESTED, "path": "p"})],
        lambda text: [("save", {"path": "p", "extra": {"a": [{"b": text}, {"b": "x"}]}, "body": "q"}), OSLO],
        lambda text: [
            ("save", {"path": "p", "body": text}),
            CLOCK,
            ("save", {"extra": NESTED, "path": "p", "body": text}),
        ],
        lambda text: [OSLO, ("save", {"body": text, "undeclared": "u", "path": "p"}), ("other", {"a": "b"})],
    ],
    ids=["before nested values", "nested", "in two calls", "beside undeclared names"],
)
@pytest.mark.parametrize("prose", ["", "\nDone."])
def test_a_marker_in_one_value_changes_nothing_else_in_the_turn(format, markup, calls, prose):
    meant = calls(f"Write {MARKUP[format][markup]} like so")
    answer = parse(format, written(*meant, parser=format) + prose)
    assert (calls_of(answer), answer.content.strip()) == (meant, prose.strip())
    assert set(answer.repairs) <= {"doubtful_value"}


@pytest.mark.parametrize("format", MARKUP)
def test_the_length_limit_in_a_file_of_examples_gives_none_of_them(format):
    text = written(
        ("save", {"body": f"One:\n{written(OSLO, parser=format)}\nTwo:\n{written(OSLO, parser=format)}\nEnd."}),
        parser=format,
    )
    for end in range(text.index("One"), text.index("End")):
        answer = fold(events_of(CATALOGUE.find(format), [text[:end]], finish="length"))
        assert (answer.calls, answer.content, answer.repairs[-1]) == ([], "", "cut_call"), text[:end]


@pytest.mark.parametrize("format", ["qwen3_xml", "glm47", "deepseek_v32"])
def test_a_repeated_closer_is_markup_after_a_number_and_text_in_a_string(format):
    closer = MARKUP[format][0]
    text = written(("forecast", {"city": "Oslo", "days": 2}), parser=format).replace("\n" + closer, closer)
    for value, city in (("2", "Oslo"), ("Oslo", "Oslo" + closer)):
        answer = parse(format, text.replace(value + closer, value + closer * 2))
        assert calls_of(answer) == [("forecast", {"city": city, "days": 2})]


@pytest.mark.parametrize("format", ["qwen3_xml", "glm47", "gemma4"])
def test_a_repair_is_refused_in_a_call_whose_markers_do_not_pair_up(format):
    closer = MARKUP[format][0]
    text = written(("save", {"body": f"a {closer} b", "path": "p"}), parser=format)
    before, _, after = text.rpartition(closer)
    assert parse(format, before + after).calls == []


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("city:~5~,days:~2~", '{"city":"5","days":2}'),
        ("city:~a\n~,days:~many~", r'{"city":"a\n","days":"many"}'),
        ("city:'5',days:'2'", '{"city":"5","days":2}'),
        ("days:2", '{"days":2}'),
    ],
)
def test_where_quotes_stand_around_every_type_the_schema_decides(body, arguments):
    text = f"<start_function_call>call:forecast{{{body}}}<end_function_call>".replace("~", "<escape>")
    answer = parse("functiongemma", text, tools=TOOLS)
    assert (answer.calls[0].arguments, answer.repairs) == (arguments, [])
