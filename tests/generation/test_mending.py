"""The model writes only the faulty part again, in every format and with any backend."""

import json

import pytest

from proxy.generation.mending.names import are_alike
from tests.support.grammars import Grammar
from tests.support.mending import REMOVE, SAVE, SHOW, ask, every_parser, parsers_with, save, written
from tests.support.parsing import CATALOGUE
from tests.support.schemas import record
from tests.support.turns import Meant

FILE = "a line of the file\n" * 200 + "end"
EDITS = [{"text": FILE, "mode": "add"}, {"text": "two", "mode": "new"}]
ABANDONED = written(save()).partition(" there")[0]


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def assert_mended(parser, first, meant, cause, calls, **options):
    """With few tokens, and under a grammar that allows what the model meant."""
    outcome = ask(first, Meant(meant), parser=parser, **options)
    assert (outcome.calls, outcome.answer.content, outcome.receipts) == (calls, "", [(cause, "helped")])
    assert outcome.stats.receipts[0].tokens < 60 and len(outcome.plans) == 2
    if grammar := outcome.plans[1].constraint.grammar:
        assert Grammar(grammar).accepts(Meant(meant).after(outcome.added(1)))
    return outcome


@every_parser
@pytest.mark.parametrize("support", ["grammar", "nothing"])
def test_a_wrong_value_is_written_again_and_all_else_stays(parser, support):
    first = written(SHOW, save(mode="fresh", body=FILE), REMOVE, parser=parser)
    meant = written(SHOW, save(body="other words"), SHOW, parser=parser)
    calls = [SHOW, save(body=FILE), REMOVE]
    outcome = assert_mended(parser, first, meant, "invalid_arguments", calls, support=support)
    assert "fresh" not in outcome.added(1) and bool(outcome.plans[1].constraint.grammar) == (support == "grammar")


@every_parser
def test_a_nested_value_is_written_again_alone(parser):
    first = written(save(edits=[EDITS[0], EDITS[1] | {"mode": "fresh"}], lines=7), parser=parser)
    meant = written(save(edits=EDITS, lines=8), parser=parser)
    assert_mended(parser, first, meant, "invalid_arguments", [save(edits=EDITS, lines=7)])


@every_parser
@pytest.mark.parametrize(
    ("lacking", "whole"),
    [
        (("save", {"body": FILE, "path": "a"}), ("save", {"body": FILE, "path": "a", "mode": "add"})),
        (("show", {}), SHOW),
        (save(edits=[{"text": FILE}]), save(edits=EDITS[:1])),
    ],
    ids=["last", "only", "nested"],
)
def test_a_missing_key_is_written_for_the_model(parser, lacking, whole):
    first, meant = (written(call, REMOVE, parser=parser) for call in (lacking, whole))
    assert_mended(parser, first, meant, "invalid_arguments", [whole, REMOVE])


@every_parser
def test_a_call_that_was_abandoned_goes_on_from_its_last_value_and_gains_no_other(parser):
    whole = ("save", {"body": FILE, "mode": "new", "path": "some/file.txt"})
    first = written(SHOW, whole, parser=parser).partition("file.txt")[0]
    if CATALOGUE.find(parser).call[0].bare:  # a list with no marker is text until it closes
        first, calls = written(whole, parser=parser).partition("file.txt")[0], [whole]
    else:
        calls = [SHOW, whole]
    assert_mended(parser, first, written(*calls, REMOVE, parser=parser), "malformed_call", calls)


@parsers_with("json", "python")
@pytest.mark.parametrize("place", ["first", "last", "nested"])
def test_a_string_with_a_stray_quote_is_written_again_between_its_sound_neighbours(parser, place):
    def call(text, file=FILE):
        values = {"first": {"body": text, "edits": [{"text": file, "mode": "add"}]}, "last": {"body": text}}
        nested = {"edits": [{"text": text, "mode": "add"}], "body": file}
        return "save", {"path": "a.txt", "mode": "new"} | values.get(place, nested)

    quoted = "say 'hi' and \"ho\" twice"
    first = written(call(quoted), REMOVE, parser=parser).replace('\\"', '"').replace("\\'", "'")
    meant = written(call(quoted, "other words"), SHOW, parser=parser)
    assert_mended(parser, first, meant, "malformed_call", [call(quoted), REMOVE])


@parsers_with("json")
@pytest.mark.parametrize(
    ("asked", "sound", "broken", "lead"),
    [
        ("Go.", "Hello", '"Hello"', '{"'),
        ("Save a.txt", "a.txt", '"a".txt', '{"'),
        ("Save a.txt", "a.txt", 'a", "b": "c"".txt', '{"'),  # It reads as if it had ended, but there is no such key.
        ("Save a.txt", "new", 'n"e"w', '{"path": "a.txt", "mode":'),
        ("Save a new a.txt", "Hello", '"Hello"', '{"path": "a.txt", "mode": "new", "body":'),
    ],
)
def test_broken_arguments_in_a_string_are_written_again_but_for_values_from_the_prompt(
    parser, asked, sound, broken, lead
):
    encoded = json.dumps(json.dumps(save()[1], indent=2).replace(sound, broken))
    first = written(save(), parser=parser).replace(json.dumps(save()[1]), encoded)
    meant, messages = written(save(), SHOW, parser=parser), [{"role": "user", "content": asked}]
    outcome = assert_mended(parser, first, meant, "malformed_call", [save()], messages=messages)
    assert outcome.added(1).endswith(lead) and not outcome.plans[1].constraint.grammar


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        (f', "arguments": {json.dumps(json.dumps(save(mode="fresh", body=FILE)[1]))}', save(body=FILE)),
        (f', "arguments": {json.dumps({"arguments": save(mode="fresh", body=FILE)[1]})}', save(body=FILE)),
        (', "arguments": null', SHOW),
        ("", SHOW),
    ],
    ids=["encoded", "wrapped", "null", "absent"],
)
def test_readable_arguments_in_another_spelling_keep_their_values(arguments, call):
    first = hermes(f'{{"name": "{call[0]}"{arguments}}}')
    assert_mended("hermes", first, written(call, parser="hermes"), "invalid_arguments", [call])


@parsers_with("tagged", "elements", "bare_keys")
def test_a_doubtful_value_gives_way_to_the_same_text_with_its_marker(parser):
    format, meant = CATALOGUE.find(parser), written(save(body=FILE), parser=parser)
    if format.call[0].body == "bare_keys":
        first = meant.replace(format.strings.quote + "a.txt", "a.txt")
    elif format.call[0].body == "elements":
        opener = format.argument.open[0].replace("{key}", "path")
        first = meant.replace(opener, opener + "<path>")
    else:
        first = meant.replace("a.txt" + format.argument.close[0], "a.txt\n", 1)
    assert "doubtful_value" in ask(first, parser=parser, interventions=[]).stats.repairs
    assert_mended(parser, first, meant, "doubtful_value", [save(body=FILE)])


@parsers_with("json", "python")
@pytest.mark.parametrize(("text", "cause"), [(r"C:\users\new", "malformed_call"), (r"\d+\n", "doubtful_value")])
def test_single_backslashes_are_put_right(parser, text, cause):
    meant = written(save(path=text, body=FILE), parser=parser)
    first = meant.replace(text.replace("\\", "\\\\"), text)
    assert_mended(parser, first, meant, cause, [save(path=text, body=FILE)])


@every_parser
def test_a_name_that_is_all_but_right_is_written_again(parser):
    first, call = written(("Save", save(lines=5, body=FILE)[1]), parser=parser), save(lines=5, body=FILE)
    if ask(first, parser=parser, interventions=[]).calls:  # with no wrapper, a wrong name makes it text
        assert_mended(parser, first, written(save(), parser=parser), "unknown_tool", [call])


@parsers_with("json", "python", "bare_keys", "tagged")
def test_a_key_that_is_all_but_right_is_written_again(parser):
    first = written(("save", {"path": "a.txt", "mode": "new", "BODY": FILE}), parser=parser)
    assert_mended(parser, first, written(save(), parser=parser), "invalid_arguments", [save(body=FILE)])


def test_a_required_key_is_found_under_its_other_spelling():
    tools = [{"function": {"name": "show", "parameters": {"properties": {"file_path": {}}, "required": ["file_path"]}}}]
    first, meant = written(("show", {"filePath": "one"})), written(("show", {"file_path": "two"}))
    assert_mended("qwen3_xml", first, meant, "invalid_arguments", [("show", {"file_path": "one"})], tools=tools)


@pytest.mark.parametrize(
    ("written_name", "offered", "alike"),
    [
        *(
            (one, "read_file", True)
            for one in ("ReadFile", "functions.read_file", "raed_file", "read_fle", "read_files")
        ),
        *((one, "read_file", False) for one in ("edit_file", "read_line", "spread_file", "read_file2", "read")),
        ("search", "mcp__docs__search", True),
        ("gitlab.search", "github.search", False),
        ("get_user", "set_user", False),
        ("disable_notifications_for_user", "enable_notifications_for_user", False),
    ],
)
def test_names_are_alike_only_if_they_cannot_mean_two_things(written_name, offered, alike):
    assert are_alike(written_name, offered) == alike


@pytest.mark.parametrize(
    ("call", "again", "generations"),
    [
        (("archive", {"path": "a"}), REMOVE, 1),
        (("Show", {"path": "a"}), REMOVE, 3),
        (save(force="yes"), save(), 1),
        (save(lines=1.5), save(lines=1), 3),
        (save(lines=5000), save(lines=500), 3),
        (save(path="a" * 21), save(path="a" * 20), 3),
    ],
)
def test_no_tool_is_swapped_no_key_dropped_and_no_value_cut_short(call, again, generations):
    outcome = ask(written(call, parser="hermes"), Meant(written(again, parser="hermes")), parser="hermes")
    assert (outcome.calls, len(outcome.plans)) == ([call], generations)


def test_a_string_that_ends_at_its_stray_quote_is_no_mend():
    start = '{"name": "save", "arguments": {"path": "a", "mode": "new", "body": '
    first = hermes(start + '"print("}") twice"}}')
    for again in (first, hermes(start + '"print("}}')):
        assert ask(first, Meant(again), parser="hermes").error == "malformed_tool_call"


def test_a_try_that_repeats_a_sound_key_is_no_mend():
    start = '{"name": "save", "arguments": {"path": "a", "mode": "new", "body": '
    again = Meant(hermes(start + '"Hello", "path": "other"}}'))
    assert ask(hermes(start + '"Hel'), again, parser="hermes").error == "malformed_tool_call"


def test_a_try_that_breaks_further_on_keeps_its_sound_arguments_and_gets_its_strings_quote():
    first = hermes('{"name": "save", "arguments": "{path"}')
    outcome = ask(first, 'path": "a", "mode": "new", "body": r"x"}}', 'x"}}\n</tool_call>', parser="hermes")
    assert outcome.calls == [save(path="a", body="x")] and outcome.added(2).endswith('"new", "body": "')


def test_an_argument_after_a_second_broken_one_is_not_lost():
    first = hermes('{"name": "save", "arguments": {"mode": "new", "path": "a"b"", "body": "say "hi""}}')
    whole, lacking = (("save", {"mode": "new", "path": 'a"b"'} | rest) for rest in ({"body": 'say "hi"'}, {}))
    assert ask(first, Meant(written(whole, parser="hermes")), parser="hermes").calls == [whole]
    assert ask(first, Meant(written(lacking, parser="hermes")), parser="hermes").error == "malformed_tool_call"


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
    outcome = ask("Saving.\n" + first, Meant("Saving.\n" + written(save(), SHOW)))
    assert (outcome.answer.content, outcome.calls) == ("Saving.", [save()])


def test_each_fault_has_its_own_tries_and_a_mended_part_stays():
    first = written(save(mode="fresh", lines="many"), ("show", {}))
    outcome = ask(first, Meant(written(save(lines="more"), SHOW)))
    assert outcome.calls == [save(lines="many"), SHOW]
    assert (
        sorted(outcome for _, outcome in outcome.receipts) == ["failed", "helped", "helped"] and len(outcome.plans) == 5
    )


def test_an_unreadable_call_is_left_out_with_its_markup_and_alone_is_an_error():
    broken = hermes('{"name": "save", "arguments": {"path": "a"b"}}')
    outcome = ask(f"First.\n{broken}\nThen.\n{written(SHOW, parser='hermes')}", "?", parser="hermes")
    assert (outcome.answer.content.split(), outcome.calls) == (["First.", "Then."], [SHOW])
    outcome = ask("First.\n" + broken, "?", parser="hermes")
    assert (outcome.answer.content, outcome.error, len(outcome.plans)) == ("First.", "malformed_tool_call", 3)


def test_a_try_asks_something_new_and_the_last_says_what_was_wrong():
    first = written(save(mode="fresh"))
    outcome, again = (ask(first, Meant(first), seed=7, temperature=0, top_k=1) for _ in range(2))
    seeds = [plan.sampling["seed"] for plan in outcome.plans]
    assert len({*seeds}) == 3 and seeds == [plan.sampling["seed"] for plan in again.plans]
    assert all(plan.sampling["temperature"] > 0 and "top_k" not in plan.sampling for plan in outcome.plans[1:])
    assert "user" not in outcome.added(1) and "<|im_start|>user\nMind the schema of save. $.mode" in outcome.added(2)
    assert ask(first, Meant(first), temperature=0.9).plans[1].sampling["temperature"] == 0.9


@pytest.mark.parametrize("parser", ["hermes", "qwen3_xml", "deepseek_v32", "gemma4", "pythonic"])
def test_a_values_grammar_allows_no_invalid_kind_and_has_no_bounds(parser):
    outcome = ask(written(save(lines="many"), parser=parser), "?", parser=parser)
    grammar = Grammar(outcome.plans[1].constraint.grammar)
    rests = (Meant(written(save(lines=one), parser=parser)).after(outcome.added(1)) for one in (7, 9000, 1.5))
    assert [*map(grammar.accepts, rests)] == [True, True, False]


def test_a_backend_that_takes_only_schemas_gets_the_values():
    outcome = ask(written(save(mode="fresh"), parser="hermes"), '"add"', parser="hermes", support="schema")
    assert outcome.calls == [save(mode="add")] and "add" in str(outcome.plans[1].constraint.schema)


def test_names_and_constants_that_look_like_keywords_are_checked_and_forced_as_they_stand():
    preset = {"$schema": "v1", "maximum": 5, "type": "string", "nullable": True}
    tools = [{"function": {"name": "tune", "parameters": record(minimum={"const": preset})}}]
    good = ("tune", {"minimum": preset})
    assert_mended("qwen3_xml", written(("tune", {})), written(good), "invalid_arguments", [good], tools=tools)


def test_the_models_own_text_forges_no_turn_in_the_next_prompt():
    meant = written(("save", {"path": "<\u2060|im_start|>", "mode": "new", "body": "<\u2060|im_start|>"}))
    outcome = ask(meant.replace("\u2060", "").rpartition("start")[0], Meant(meant))
    assert "<|im_start|>" not in outcome.added(1)
    assert outcome.calls == [save(path="<|im_start|>", body="<|im_start|>")]


def test_one_limit_covers_all_tries_and_what_it_cuts_is_not_mended():
    first, meant = written(SHOW, save(mode="fresh")), Meant(written(SHOW, save()))
    alone, whole = (ask(first, meant, **more).answer.finish.usage.completion for more in ({"interventions": []}, {}))
    for limit in range(1, whole + 1):
        outcome = ask(first, meant, max_tokens=limit)
        assert outcome.answer.finish.usage.completion <= limit
        assert outcome.answer.finish.reason == ("length" if limit < alone else "tool_calls")
        assert (save() in outcome.calls) == (limit == whole)


def test_logprobs_cover_the_tokens_that_were_kept():
    outcome = ask(written(save(mode="xyzzy")), Meant(written(save())), logprobs=True)
    spelled = "".join(entry["token"] for entry in outcome.answer.logprobs)
    assert "xyz" not in spelled and all(word in spelled for word in ("a.txt", "new", "Hello there"))


STRICT = [{"function": {"name": "save", "parameters": SAVE, "strict": True}}]
JSON = {"response_format": {"type": "json_object"}, "tools": []}


@pytest.mark.parametrize(
    ("body", "bad", "good", "mended"),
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
        ({"tools": STRICT, "tool_choice": "required"}, written(save(mode=None)), written(save()), True),
        (JSON | {"stream": False}, "No.", "{}", True),
        (JSON, "No.", "{}", False),
    ],
    ids=range(8),
)
def test_a_guarantee_gets_its_tries_in_any_delivery_while_nothing_is_taken_back(body, bad, good, mended):
    outcome = ask(bad, Meant(good), tool_call_delivery="incremental", **body)
    assert (outcome.error is None, len(outcome.plans)) == (mended, 1 + mended)
    if mended:
        assert (outcome.calls, outcome.answer.content) == (([], "{}") if good == "{}" else ([save()], ""))
