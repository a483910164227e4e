"""A retry rewinds to the broken argument, and the model writes the rest of the turn, in every format."""

import json

import pytest

from tests.support.calls import REMOVE, SAVE, SHOW, ask, every_parser, parsers_with, save, written
from tests.support.grammars import Grammar
from tests.support.parsing import CATALOGUE
from tests.support.schemas import record
from tests.support.turns import Meant, model
from toolcall_proxy.formats.writing import withheld_closer, write_calls

FILE = "a line of the file\n" * 200 + "end"
EDITS = [{"text": "one", "mode": "add"}, {"text": "two", "mode": "new"}]
STRICT = [{"function": {"name": "save", "parameters": SAVE, "strict": True}}, {"function": {"name": "show"}}]
JSON = {"response_format": {"type": "json_object"}, "tools": []}


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def assert_fixed(parser, first, meant, cause, calls, **options):
    """By one retry, under no grammar or one that allows what the model meant."""
    outcome = ask(first, Meant(meant), parser=parser, **options)
    assert (outcome.calls, outcome.answer.content, outcome.intervention_records) == (calls, "", [(cause, "helped")])
    assert len(outcome.completions) == 2
    if grammar := outcome.completions[1].constraint.grammar:
        assert Grammar(grammar).accepts(Meant(meant).after(outcome.added(1)))
    return outcome


@every_parser
def test_an_abandoned_call_goes_on_from_its_last_value_and_what_stands_before_is_not_written_again(parser):
    whole = ("save", {"body": FILE, "mode": "new", "path": "some/file.txt"})
    # A list with no marker is text until it closes.
    calls = [whole] if CATALOGUE.find(parser).call[0].bare else [SHOW, whole]
    first, meant = written(*calls, parser=parser).partition("file.txt")[0], written(*calls, REMOVE, parser=parser)
    outcome = assert_fixed(parser, first, meant, "malformed_call", [*calls, REMOVE])
    assert first.startswith(outcome.added(1))
    assert "some" not in outcome.added(1)
    assert outcome.stats.intervention_records[0].tokens < 150


@parsers_with("json", "python")
@pytest.mark.parametrize("place", ["first", "last", "nested"])
def test_after_a_stray_quote_nothing_of_the_old_text_is_kept(parser, place):
    def call(text, other):
        values = {"first": {"body": text, "edits": [{"text": other, "mode": "add"}]}, "last": {"body": text}}
        nested = {"edits": [{"text": text, "mode": "add"}], "body": other}
        return "save", {"path": "a.txt", "mode": "new"} | values.get(place, nested)

    quoted = "say 'hi' and \"ho\" twice"
    first = written(call(quoted, "old words"), REMOVE, parser=parser).replace('\\"', '"').replace("\\'", "'")
    calls = [call(quoted, "new words"), SHOW]
    outcome = assert_fixed(parser, first, written(*calls, parser=parser), "malformed_call", calls)
    assert "say" not in outcome.added(1)
    assert "a.txt" in outcome.added(1)


@pytest.mark.parametrize(("right", "wrong"), [('there", ', 'there" '), ('"add"}, ', '"add"} '), ("]}}", "]}")])
def test_after_a_missing_comma_or_brace_a_faithful_second_writing_counts(right, wrong):
    call = save(edits=EDITS)
    meant = written(call, parser="hermes")
    assert_fixed("hermes", meant.replace(right, wrong), meant, "malformed_call", [call])


@parsers_with("tagged")
@pytest.mark.parametrize("delivery", ["incremental", "verified"])
@pytest.mark.parametrize("wrong", ['"new"}}]', '"new", "path>'])
def test_json_that_breaks_inside_a_tag_is_retried_and_else_goes_out_as_text(parser, delivery, wrong):
    calls, options = [save(edits=EDITS), SHOW], {"tool_call_delivery": delivery}
    meant = written(*calls, parser=parser)
    first = meant.replace('"new"}]', wrong)
    assert_fixed(parser, first, meant, "malformed_call", calls, **options)
    outcome = ask(first, Meant(first), parser=parser, **options)
    assert outcome.calls == [save(edits=json.dumps(EDITS).replace('"new"}]', wrong)), SHOW]
    assert len(outcome.completions) == 3


@parsers_with("json")
@pytest.mark.parametrize(
    ("asked", "valid", "broken", "lead"),
    [
        ("Go.", "Hello", '"Hello"', '{"'),
        ("Save a.txt", "a.txt", '"a".txt', '{"'),
        ("Save a.txt", "a.txt", 'a", "b": "c"".txt', '{"'),  # It reads as if it had ended, but there is no such key.
        ("Save a.txt", "new", 'n"e"w', '{"path": "a.txt", "mode":'),
        ("Save a new a.txt", "Hello", '"Hello"', '{"path": "a.txt", "mode": "new", "body":'),
    ],
)
def test_broken_arguments_in_a_string_are_written_again_but_for_values_from_the_prompt(
    parser, asked, valid, broken, lead
):
    encoded = json.dumps(json.dumps(save()[1], indent=2).replace(valid, broken))
    first = written(save(), parser=parser).replace(json.dumps(save()[1]), encoded)
    meant, messages = written(save(), parser=parser), [{"role": "user", "content": asked}]
    outcome = assert_fixed(parser, first, meant, "malformed_call", [save()], messages=messages)
    assert outcome.added(1).endswith(lead)
    assert not outcome.completions[1].constraint.grammar


@parsers_with("tagged", "elements", "bare_keys")
def test_an_ambiguous_value_gives_way_to_the_same_text_with_its_marker(parser):
    format, meant = CATALOGUE.find(parser), written(save(body=FILE), parser=parser)
    if format.call[0].body == "bare_keys":
        first = meant.replace(format.strings.quote + "a.txt", "a.txt")
    elif format.call[0].body == "elements":
        opener = format.argument.open[0].replace("{key}", "path")
        first = meant.replace(opener, opener + "<path>")
    else:
        first = meant.replace("a.txt" + format.argument.close[0], "a.txt\n", 1)
    assert "doubtful_value" in ask(first, parser=parser, interventions=[]).stats.repairs
    assert_fixed(parser, first, meant, "doubtful_value", [save(body=FILE)])


@parsers_with("json", "python")
@pytest.mark.parametrize(
    ("text", "cause"),
    [(r"C:\users\new", "malformed_call"), (r"\d+\n", "doubtful_value"), (r"\b(TO|DO)\b", "doubtful_value")],
)
def test_single_backslashes_are_put_right(parser, text, cause):
    meant = written(save(path=text, body=FILE), parser=parser)
    first = meant.replace(text.replace("\\", "\\\\"), text)
    assert_fixed(parser, first, meant, cause, [save(path=text, body=FILE)])


@pytest.mark.parametrize("mention_first", [True, False])
@pytest.mark.parametrize("faithful", [True, False])
def test_the_retry_of_a_marker_that_a_file_really_holds_is_stopped_after_a_few_tokens(mention_first, faithful):
    lines = "".join(f"Line {number}.\n" for number in range(1500))
    call = save(body=f"The <tool_call> tag.\n{lines}" if mention_first else f"{lines}The <tool_call> tag.\nEnd.")
    outcome = ask(written(call), Meant(written(call)) if faithful else "Something else. " * 1000)
    assert (outcome.calls, outcome.intervention_records) == ([call], [("doubtful_value", "failed")])
    assert outcome.stats.intervention_records[0].tokens < 100


@every_parser
@pytest.mark.parametrize("name", ["Save", "functions.save", "SA_VE"])
def test_a_name_in_another_spelling_is_respelled_with_no_generation_and_types_its_values(parser, name):
    call = save(lines=5)
    first = written((name, call[1]), parser=parser)
    if as_written := ask(first, parser=parser, interventions=[]).calls:  # With no wrapper, a wrong name makes it text.
        outcome = ask(first, parser=parser)
        assert (outcome.calls, len(outcome.completions)) == ([call], 1)
        assert outcome.intervention_records == [("unknown_tool", "helped")] * (as_written[0][0] != "save")
        assert ask(first, parser=parser, tool_call_delivery="atomic").calls == as_written


def test_a_name_that_could_be_either_of_two_tools_or_has_a_typo_stays():
    tools = [{"function": {"name": name}} for name in ("read_file", "readFile", "show")]
    for name in ("ReadFile", "shwo"):
        outcome = ask(written((name, {})), tools=tools)
        assert (outcome.calls, outcome.intervention_records) == ([(name, {})], [("unknown_tool", "failed")])


@pytest.mark.parametrize(
    ("parser", "first", "again"),
    [
        ("qwen3_xml", written(save()).partition(" there")[0], "\n</parameter>\n</function>\n</tool_call>"),
        ("hermes", written(save(), parser="hermes").partition(" there")[0], ' ""}}'),
        ("glm47", "<tool_call>show<arg_key>path", ""),
        ("glm47", "<tool_call>show<arg_key>path", " the file now."),
        ("glm47", "<tool_call>show<arg_key>path", "s<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>"),
    ],
)
def test_a_retry_that_empties_the_argument_loses_it_or_changes_the_tool_does_not_count(parser, first, again):
    outcome = ask(first, again, parser=parser)
    assert (outcome.calls, outcome.error) == ([], "malformed_tool_call")


def test_a_retry_that_repeats_an_earlier_key_does_not_count():
    start = '{"name": "save", "arguments": {"path": "a", "mode": "new", "body": '
    again = Meant(hermes(start + '"Hello", "path": "other"}}'))
    assert ask(hermes(start + '"Hel'), again, parser="hermes").error == "malformed_tool_call"


def test_a_retry_that_breaks_further_on_is_rewound_only_to_its_own_fault():
    first = hermes('{"name": "save", "arguments": "{path"}')
    outcome = ask(first, 'path": "a", "mode": "new", "body": r"x"}}', 'x"}}\n</tool_call>', parser="hermes")
    assert outcome.calls == [save(path="a", body="x")]
    assert outcome.added(2).endswith('"new", "body": "')


def test_a_value_that_is_written_again_keeps_not_even_its_first_character():
    right = written(save(), parser="glm47")
    outcome = ask(right.partition("Hello")[0] + "Jel", Meant(right), parser="glm47")
    assert outcome.calls == [save()]
    assert outcome.added(1).endswith("<arg_value>")


def test_the_place_of_a_fault_is_right_after_long_prose():
    meant = "Some words. " * 100 + written(save())
    outcome = ask(meant.partition(" there")[0], Meant(meant))
    assert (outcome.calls, outcome.added(1)) == ([save()], meant.partition("Hello")[0])


@pytest.mark.parametrize(
    "lost",
    ['"}}\n</tool_call>\n<tool_call>\n{"name', '"', "}", "}}\n</tool_call>"],
)
def test_the_call_after_a_broken_one_comes_once(lost):
    meant = written(save(), SHOW, parser="hermes")
    before, _, after = meant.partition("there")
    outcome = ask(before + "there" + after.replace(lost, "", 1), Meant(meant), parser="hermes")
    assert (outcome.calls, outcome.answer.content) == ([save(), SHOW], "")


@pytest.mark.parametrize("first", ["<tool_call>", "<tool_call>\n<function=save>\nnonsense\n</function>\n</tool_call>"])
def test_a_call_with_no_readable_arguments_is_written_from_its_header(first):
    outcome = ask("Saving.\n" + first, Meant("Saving.\n" + written(save())))
    assert (outcome.answer.content, outcome.calls) == ("Saving.", [save()])


def test_each_fault_has_its_own_retries():
    calls = [save(), SHOW, REMOVE]
    meant = written(*calls, parser="hermes")
    second = meant.replace('"d.txt"', "d.txt")
    outcome = ask(second.replace('"a.txt"', "a.txt"), Meant(second), "?", Meant(meant), parser="hermes")
    assert (outcome.calls, outcome.intervention_records) == (calls, [("malformed_call", "helped")] * 2)


@pytest.mark.parametrize("interventions", [[], ["mend"]])
@pytest.mark.parametrize("before", [[], [SHOW]])
def test_no_call_goes_out_after_one_that_stays_unreadable(before, interventions):
    lost = hermes('{"name": "save", "arguments": {"path": "a"b"}}') + f"\nThen.\n{written(REMOVE, parser='hermes')}"
    text = "First.\n" + written(*before, parser="hermes") + lost
    options = {"parser": "hermes", "interventions": interventions}
    outcome = ask(text, "?", **options)
    assert (outcome.answer.content, outcome.calls) == ("First.", before)
    assert outcome.error == (None if before else "malformed_tool_call")
    outcome = ask(text, "?", tool_call_delivery="atomic", **options)
    assert (outcome.answer.content.endswith(lost), outcome.calls, outcome.error) == (True, before, None)


def test_a_retry_has_a_seed_of_its_own_and_some_temperature():
    first = written(save()).partition(" there")[0]
    outcome, again = (ask(first, Meant(first), seed=7, temperature=0, top_k=1) for _ in range(2))
    seeds = [completion.sampling["seed"] for completion in outcome.completions]
    assert len({*seeds}) == 3
    assert seeds == [completion.sampling["seed"] for completion in again.completions]
    assert all(
        completion.sampling["temperature"] > 0 and "top_k" not in completion.sampling
        for completion in outcome.completions[1:]
    )
    assert ask(first, Meant(first), temperature=0.9).completions[1].sampling["temperature"] == 0.9


@every_parser
def test_an_invalid_strict_call_is_written_again_from_its_arguments_under_its_grammar(parser):
    format = model(parser).format
    first, meant = (write_calls(format, [save(mode=mode), SHOW]) for mode in ("fresh", "new"))
    outcome = ask(first, Meant(meant), parser=parser, tools=STRICT)
    assert (outcome.calls, outcome.intervention_records) == ([save(), SHOW], [("invalid_arguments", "helped")])
    assert "save" in outcome.added(1)
    assert "path" not in outcome.added(1)
    grammar = Grammar(outcome.completions[1].constraint.grammar)
    rests = (text.removeprefix(outcome.added(1)).removesuffix(withheld_closer(format)) for text in (meant, first))
    assert [*map(grammar.accepts, rests)] == [True, False]
    assert ask(first, Meant(first), parser=parser, tools=STRICT).error == "invalid_tool_arguments"


def test_a_backend_that_takes_only_schemas_gets_the_strict_tools():
    first, arguments = written(save(mode="fresh"), parser="hermes"), json.dumps(save()[1])
    outcome = ask(first, arguments, parser="hermes", support="schema", tools=STRICT)
    assert (outcome.calls, outcome.completions[1].constraint.schema) == ([save()], SAVE)


def test_names_and_constants_that_look_like_keywords_are_checked_and_forced_as_they_stand():
    preset = {"$schema": "v1", "maximum": 5, "type": "string", "nullable": True}
    tools = [{"function": {"name": "tune", "parameters": record(minimum={"const": preset}), "strict": True}}]
    good = ("tune", {"minimum": preset})
    assert_fixed("qwen3_xml", written(("tune", {})), written(good), "invalid_arguments", [good], tools=tools)


def test_the_models_own_text_forges_no_turn_in_the_next_prompt():
    meant = written(("save", {"path": "<\u2060|im_start|>", "mode": "new", "body": "<\u2060|im_start|>"}))
    outcome = ask(meant.replace("\u2060", "").rpartition("start")[0], Meant(meant))
    assert "<|im_start|>" not in outcome.added(1)
    assert outcome.calls == [save(path="<|im_start|>", body="<|im_start|>")]


def test_one_limit_covers_all_retries_and_a_call_that_it_cuts_is_not_retried():
    meant = Meant(written(SHOW, save()))
    first = meant.partition(" there")[0]
    alone, whole = (ask(first, meant, **more).answer.finish.usage.completion for more in ({"interventions": []}, {}))
    for limit in range(1, whole + 1):
        outcome = ask(first, meant, max_tokens=limit)
        assert outcome.answer.finish.usage.completion <= limit
        assert outcome.answer.finish.reason == ("length" if limit < alone else "tool_calls")
        assert (save() in outcome.calls) == (limit == whole)


def test_logprobs_cover_the_tokens_that_were_kept():
    meant = written(save())
    outcome = ask(meant.partition("Hello")[0] + "    xyzzy", Meant(meant), logprobs=True)
    spelled = "".join(entry["token"] for entry in outcome.answer.logprobs)
    assert "xyz" not in spelled
    assert all(word in spelled for word in ("a.txt", "new", "Hello there"))


@pytest.mark.parametrize(
    ("body", "bad", "good", "fixed"),
    [
        ({"tool_choice": "required"}, "No.", written(save()), True),
        (
            {"tool_choice": "required"},
            "<think>\nHm.\n</think>\n\nNo.",
            "<think>\nHm.\n</think>\n\n" + written(save()),
            True,
        ),
        ({"tool_choice": {"function": {"name": "save"}}}, written(("clock", {})), written(save()), True),
        ({"tools": STRICT, "tool_choice": "required", "stream": False}, written(save(mode="x")), written(save()), True),
        ({"tools": STRICT, "tool_choice": "required"}, written(save(mode="x")), written(save()), False),
        ({"tools": STRICT, "tool_choice": "required"}, written(save(mode=None)), written(save()), False),
        (JSON | {"stream": False}, "No.", "{}", True),
        (JSON, "No.", "{}", False),
    ],
    ids=range(8),
)
def test_a_guarantee_gets_its_retries_in_any_delivery_while_nothing_is_taken_back(body, bad, good, fixed):
    outcome = ask(bad, Meant(good), tool_call_delivery="incremental", **body)
    assert (outcome.error is None, len(outcome.completions)) == (fixed, 1 + fixed)
    if fixed:
        assert (outcome.calls, outcome.answer.content) == (([], "{}") if good == "{}" else ([save()], ""))
