"""When each part of an answer is sent, and where stop strings and limits end it."""

import pytest

from tests.support.calls import REMOVE, SHOW, ask, save, written
from tests.support.turns import Breaks, Meant, play
from toolcall_proxy.core.errors import Outage, RequestError
from toolcall_proxy.core.events import Arguments, CallEnd, CallStart, Finish, Reasoning, Text
from toolcall_proxy.generation.rules.runaways import Run, find_run

START, END = '<tool_call>\n{"name": "show", "arguments": {"path": "c', '"}}\n</tool_call>'
TURN = ["<think>Hm", ".</think>", "Wait", START, ".t", "xt", END, "Done", "."]


def kinds_sent(outcome):
    """For each read of the backend, and then for the end of the turn, the initials of the kinds of event sent."""
    initials = {Reasoning: "r", Text: "t", CallStart: "(", Arguments: "a", CallEnd: ")", Finish: "."}
    return ["".join(initials[type(event)] for event in batch) for batch in outcome.batches]


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({"tool_call_delivery": "incremental"}, "r|r|t|(a|a|a|a)|t|t||."),
        ({"tool_call_delivery": "atomic"}, "r|r|t||||(a)|t|t||."),
        ({"tool_call_delivery": "verified"}, "r|r|t||||||||(a)t|."),
        ({"tool_call_delivery": "incremental", "stream": False}, "||||||||||rt(a)t|."),
        ({"tool_call_delivery": "incremental", "include_reasoning": False}, "||t|(a|a|a|a)|t|t||."),
        ({"tool_call_delivery": "incremental", "tool_choice": "required"}, "r|r|||||||||t(a)t|."),
    ],
    ids=str,
)
def test_each_delivery_sends_all_that_it_can_after_each_read(options, sent):
    assert "|".join(kinds_sent(ask(TURN, parser="hermes", **options))) == sent


def test_a_required_call_streams_if_no_prose_comes_before_it():
    outcome = ask(TURN[3:], parser="hermes", tool_call_delivery="incremental", tool_choice="required")
    assert "|".join(kinds_sent(outcome)) == "(a|a|a|a)|t|t||."


@pytest.mark.parametrize("delivery", ["incremental", "atomic"])
def test_the_calls_after_a_valid_strict_call_are_not_held_back(delivery):
    tools = [{"function": {"name": "show", "parameters": {"properties": {"path": {}}}, "strict": True}}]
    outcome = ask([START + END, START + END, "Done"], parser="hermes", tools=tools, tool_call_delivery=delivery)
    assert "".join(kinds_sent(outcome)[:3]).replace("a", "") == "()()t"


@pytest.mark.parametrize(
    ("text", "stop", "content", "found"),
    [
        ("one two three", ["three", "two"], "one ", "two"),
        ("one two three", ["two", "e two th"], "on", "e two th"),
        ("one two three", ["two", "e two x"], "one ", "two"),
        ("one two three", ["one"], "", "one"),
        ("one two three", ["three!"], "one two three", None),
        ("aaab", ["aab"], "a", "aab"),
        ("<think>two</think>one", ["two"], "one", None),
    ],
)
@pytest.mark.parametrize("cut", [list, lambda text: [text]], ids=["characters", "whole"])
@pytest.mark.parametrize("keep", [False, True])
def test_the_earliest_stop_string_in_the_content_ends_the_answer(text, stop, content, found, cut, keep):
    answer = play(cut(text), stop=stop, include_stop_str_in_output=keep).answer
    assert answer.content == content + (found or "") * keep
    assert (answer.finish.reason, answer.finish.stop_string) == ("stop", found)


def test_only_what_may_begin_a_stop_string_is_held_back():
    batches = play(["one", " t", "w", "ice"], stop=["two", "zero"]).batches
    assert batches[:4] == [[Text("one")], [Text(" ")], [], [Text("twice")]]


def test_a_stop_string_never_cuts_a_call_and_does_not_span_one():
    outcome = ask("A c" + written(SHOW) + ".txt is next. STOP" + written(REMOVE), stop=["c.txt", "STOP"])
    assert (outcome.answer.content, outcome.calls) == ("A c.txt is next. ", [SHOW])
    assert (outcome.answer.finish.reason, outcome.answer.finish.stop_string) == ("tool_calls", "STOP")


def test_without_parallel_calls_the_answer_ends_where_the_second_call_begins():
    outcome = ask(written(SHOW) + "Then." + written(REMOVE) + "Done.", parallel_tool_calls=False)
    assert (outcome.calls, outcome.answer.content, outcome.answer.finish.reason) == ([SHOW], "Then.", "tool_calls")


def test_a_continuation_gets_only_the_tokens_that_are_left_and_the_usage_adds_up():
    outcome = play(Breaks("abcdef"), ["g", "h", "i"], max_tokens=4)
    assert [completion.sampling["max_tokens"] for completion in outcome.completions] == [4, 2]
    assert (outcome.answer.content, outcome.answer.finish.reason) == ("abcdefgh", "length")
    assert outcome.answer.finish.usage.completion == 4


def test_a_stream_that_breaks_at_the_token_limit_is_a_cut_answer():
    outcome = play(Breaks("abcdef"), max_tokens=2)
    assert (outcome.answer.finish.reason, outcome.error, len(outcome.completions)) == ("length", None, 1)


@pytest.mark.parametrize(("kind", "reported"), [(Outage, "backend_stream_broken"), (RequestError, "second")])
def test_if_the_backend_stays_down_the_client_learns_that_the_stream_broke(kind, reported):
    assert play(Breaks("a"), kind("", code="second")).error == reported


def test_a_repair_is_counted_once_however_often_its_text_is_parsed():
    meant = written(SHOW, save(), parser="hermes").replace('"c.txt"', '"c.txt",')
    outcome = ask(meant.partition(" there")[0], Meant(meant), parser="hermes")
    assert outcome.stats.repairs == {"trailing_comma": 1, "malformed_call": 1}


@pytest.mark.parametrize(
    ("text", "run"),
    [
        ("start" + "ab" * 10, Run(5, "ab")),
        ("ab" * 6, Run(0, "ab")),
        ("start" + "abcde" * 4, Run(5, "abcde")),
        ("a long start " + "abcde" * 3, None),
        ("a long start " + "ab" * 5, None),
        ("ab" * 10 + "c", None),
        ("a" * 11, None),
    ],
)
def test_a_run_fills_the_end_of_a_text_with_at_least_four_copies(text, run):
    assert find_run(text, 12) == run


def test_the_closing_brace_of_an_invalid_strict_call_is_never_streamed():
    tools = [{"function": {"name": "show", "parameters": {"required": ["other"]}, "strict": True}}]
    outcome = ask(TURN[3:], parser="hermes", tools=tools, tool_call_delivery="incremental")
    arguments = "".join(event.text for event in outcome.events if type(event) is Arguments)
    assert (arguments, outcome.error) == ('{"path": "c.txt"', "invalid_tool_arguments")


@pytest.mark.parametrize(
    ("interventions", "sent"), [([], "(a|a|a)|t||."), (["mend"], "(a|||||||a)t|.")], ids=["as written", "retried"]
)
def test_an_ambiguous_value_is_held_only_if_it_may_be_retried(interventions, sent):
    turn = [START, '\\bword"', END[1:], "Done"]
    outcome = ask(turn, [""], parser="hermes", interventions=interventions, tool_call_delivery="incremental")
    assert "|".join(kinds_sent(outcome)) == sent


@pytest.mark.parametrize("delivery", ["atomic", "verified"])
def test_a_malformed_call_that_nobody_retries_streams_as_text_unless_calls_are_verified(delivery):
    outcome = ask([START, '"?', " more"], parser="hermes", interventions=[], tool_call_delivery=delivery)
    assert kinds_sent(outcome)[:3] == (["", "t", "t"] if delivery == "atomic" else ["", "", ""])
