"""The exact text that a retry keeps and adds, and which second writings count."""

import re

import pytest

from tests.support.calls import REMOVE, SAVE, SHOW, ask, save, written
from tests.support.parsing import CATALOGUE
from tests.support.turns import Meant

HERMES = '<tool_call>\n{"name": "save", "arguments": '
QWEN = "<tool_call>\n<function=save>\n"
EDITS = [{"text": "one", "mode": "add"}]
GEMMA, QUOTE = "<|tool_call>call:save{", '<|"|>'


@pytest.mark.parametrize(
    ("parser", "broken", "lead"),
    [
        # No argument could be read.
        ("hermes", HERMES + "path: a}\n</tool_call>", HERMES + '{"'),
        ("hermes", HERMES.replace("save", "clock") + "now}", HERMES.replace("save", "clock") + "{"),
        ("hermes", HERMES.replace("save", "other") + "{oops}}", HERMES.replace("save", "other") + "{"),
        ("hermes", "<tool_call>\n{name: save}\n</tool_call>", HERMES + '{"'),
        ("gemma4", GEMMA + ":}<tool_call|>", GEMMA),
        ("lfm2", "<|tool_call_start|>[save('a')]<|tool_call_end|>", "<|tool_call_start|>[save("),
        ("qwen3_xml", QWEN + "path: a\n</function>\n</tool_call>", QWEN),
        # The turn ends before the name.
        ("hermes", "Now.\n<tool_call>", 'Now.\n<tool_call>\n{"name": "'),
        ("qwen3_xml", "<tool_call>\n<function", "<tool_call>\n<function="),
        # A value broke. A string that began without its quote is given one.
        ("hermes", HERMES + '{"path": a.txt}}', HERMES + '{"path": "'),
        ("hermes", HERMES + '{"path": "a"b"}}', HERMES + '{"path":'),
        ("hermes", HERMES + '{"lines": many}}', HERMES + '{"lines":'),
        ("hermes", HERMES + '{"lines": 5 or 6}}', HERMES + '{"lines":'),
        ("hermes", HERMES + '{"body": "a", "b": "c" d"}}', HERMES + '{"body":'),
        ("hermes", HERMES + '{"lines": 5, "b": "c" d"}}', HERMES + '{"lines": 5, "b":'),
        ("hermes", HERMES + '{"body": "a", "then more}}', HERMES + '{"body":'),
        ("lfm2", "<|tool_call_start|>[save(path=a.txt)]<|tool_call_end|>", "<|tool_call_start|>[save(path='"),
        ("qwen3_xml", QWEN + "<parameter=path>\na.t", QWEN + "<parameter=path>\n"),
        ("qwen3_xml", QWEN + "<parameter=path>a.t", QWEN + "<parameter=path>"),
        # A closer that no complete marker follows may be a part of an unescaped value.
        ("gemma4", f"{GEMMA}path:{QUOTE}a{QUOTE},mo", GEMMA + "path:"),
        ("qwen3_xml", QWEN + "<parameter=path>\na\n</parameter>\n<para", QWEN + "<parameter=path>\n"),
        # The fault lies after the last value, which therefore stays.
        ("hermes", HERMES + '{"path": "a", "mo', HERMES + '{"path": "a"'),
        ("hermes", HERMES + '{"path": "a"]}\n</tool_call>', HERMES + '{"path": "a"'),
        ("gemma4", GEMMA + "lines:5,mo", GEMMA + "lines:5"),
    ],
)
def test_the_prompt_of_a_retry_ends_where_the_fault_begins(parser, broken, lead):
    assert ask(broken, "?", parser=parser).added(1) == lead


@pytest.mark.parametrize(
    ("parser", "broken"),
    [
        ("hermes", '<tool_call>\n{"arguments": {"path": a}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"arguments": {"path": save the file}}\n</tool_call>'),
    ],
)
def test_a_call_that_names_no_tool_is_not_retried_since_the_model_could_then_call_any(parser, broken):
    outcome = ask(broken, "?", parser=parser)
    assert (outcome.causes, outcome.error) == ([], "malformed_tool_call")


@pytest.mark.parametrize(
    ("later", "again", "counts"),
    [
        ([SHOW, REMOVE], [SHOW, REMOVE], True),
        ([SHOW, REMOVE], [SHOW, ("clock", {}), REMOVE], True),
        ([SHOW, REMOVE], [REMOVE, SHOW], False),
        ([SHOW, REMOVE], [REMOVE], False),
        ([SHOW, REMOVE], [SHOW], False),
        ([SHOW], [("show", {"path": "other.txt"})], False),
        ([SHOW, SHOW], [SHOW], False),
        ([save(edits=EDITS)], [], False),
        ([save(mode="invalid")], [save()], False),
    ],
)
@pytest.mark.parametrize("before", [[], [SHOW]])
def test_a_retry_counts_only_if_the_later_calls_come_again_unchanged_and_in_order(before, later, again, counts):
    first = written(*before, save(edits="[oops"), *later)
    outcome = ask(first, Meant(written(*before, save(edits=EDITS), *again)))
    assert outcome.calls == [*before, *([save(edits=EDITS), *again] if counts else [save(edits="[oops"), *later])]


@pytest.mark.parametrize(("value", "counts"), [('""', True), ('"a', False)])
def test_a_value_may_come_back_empty_only_if_it_was_empty(value, counts):
    outcome = ask(HERMES + '{"body": ' + value + " ?", ' ""}}\n</tool_call>', parser="hermes")
    assert outcome.calls == [("save", {"body": ""})] * counts


@pytest.mark.parametrize(("length", "is_retried"), [(400, True), (600, False)])
def test_a_long_value_that_a_stream_has_already_sent_is_not_retried(length, is_retried):
    meant = written(save(body="x" * length), parser="hermes")
    outcome = ask(meant.rpartition('"')[0], Meant(meant), parser="hermes", tool_call_delivery="incremental")
    assert (outcome.causes, outcome.error is None) == (["malformed_call"] * is_retried, is_retried)


def test_a_retry_that_contradicts_what_a_stream_has_sent_does_not_count():
    first, other = (written(save(body=body), parser="hermes") for body in ("Hello", "Howdy"))
    outcome = ask(first.rpartition('"')[0], Meant(other), parser="hermes", tool_call_delivery="incremental")
    assert (outcome.error, outcome.intervention_records) == ("malformed_tool_call", [("malformed_call", "failed")])


@pytest.mark.parametrize(
    ("sampling", "again"),
    [
        ({}, {}),
        ({"temperature": 0.1, "top_k": 5, "top_p": 0.5}, {"temperature": 0.6, "top_p": 0.5}),
        ({"temperature": 0.9, "top_k": 1}, {"temperature": 0.6}),
        ({"temperature": 0.2, "top_k": 2}, {"temperature": 0.2, "top_k": 2}),
    ],
)
@pytest.mark.parametrize("seed", [{}, {"seed": -1}])
def test_a_retry_without_a_seed_draws_one_and_only_greedy_sampling_is_loosened(sampling, again, seed):
    first = written(save()).partition(" there")[0]
    retries = [dict(ask(first, "?", **sampling, **seed).completions[1].sampling) for _ in range(8)]
    seeds = {retry.pop("seed") for retry in retries}
    assert retries == [again] * 8
    assert len(seeds) > 1
    assert max(seeds) < 2**31


def test_a_turn_with_many_faults_ends_after_32_generations():
    calls = [save(path=str(number), edits=[]) for number in range(20)]
    first = written(*calls).replace("[]", "[oops")
    outcome = ask(first, "?")
    assert (len(outcome.completions), len(outcome.calls), outcome.error) == (32, 20, None)


@pytest.mark.parametrize(
    ("parser", "broken", "name"),
    [
        ("hermes", '<tool_call>\n{"arguments": {"body": "a"show b"}, "name": "save"}\n</tool_call>', "save"),
        ("hermes", '<tool_call>\n{"arguments": {"body": a show"}, "name": "save"}\n</tool_call>', "save"),
        ("hermes", '<tool_call>\n{"arguments": {"body": a "shows"}, "name": "save"}\n</tool_call>', "save"),
        ("lfm2", "<|tool_call_start|>[clock(), show save(path='a')]<|tool_call_end|>", "save"),
    ],
)
def test_a_name_that_could_not_be_read_counts_only_where_a_header_has_it(parser, broken, name):
    outcome = ask(broken, "?", parser=parser)
    assert re.findall("show|save", outcome.added(1)) == [name]


@pytest.mark.parametrize(
    ("parser", "broken", "lead"),
    [
        ("glm47", "<tool_call>save{a}</arg_value></tool_call>", "<tool_call>save"),
        ("qwen3_xml", QWEN + '{"path": a}\n</function>\n</tool_call>', QWEN + '{"path": "'),
        ("qwen3_xml", QWEN + '{"path": "a"b"}\n</parameter>\n</function>\n</tool_call>', QWEN),
    ],
)
def test_json_in_a_tagged_call_is_rewound_to_the_header_if_it_may_have_been_a_value(parser, broken, lead):
    assert ask(broken, "?", parser=parser).added(1) == lead


def test_a_call_that_named_a_key_may_not_come_back_without_arguments():
    broken = '<tool_call>\n{"name": "note", "arguments": {%s: a}}\n</tool_call>'
    tools = [{"function": {"name": "note", "parameters": {"properties": {"text": {}}}}}]
    for key, calls in (("text", []), ("other", [("note", {})])):
        again = Meant('<tool_call>\n{"name": "note", "arguments": {}}\n</tool_call>')
        assert ask(broken % key, again, parser="hermes", tools=tools).calls == calls


@pytest.mark.parametrize(
    ("again", "counts"),
    [
        ("a\n</parameter>\n<parameter=body>\nb c", True),
        ("a\n</parameter>\n<parameter=body>\nb d", False),
        ("a\n</parameter>\n<parameter=body>\nb", False),
        ("a\n</parameter>\n<parameter=body>\nb c d", False),
        ("ab c\n</parameter>\n<parameter=body>\n", False),
        ("a\n</parameter>\n<parameter=body>\nb <i> c", False),
    ],
)
def test_an_ambiguous_value_may_come_back_with_other_markers_but_not_with_other_text(again, counts):
    frame = QWEN + "<parameter=path>\n%s\n</parameter>\n</function>\n</tool_call>"
    outcome = ask(frame % "a\n<parameter=body>\nb c", Meant(frame % again))
    assert outcome.calls == [("save", {"path": "a", "body": "b c"})]
    assert outcome.intervention_records[0] == ("doubtful_value", "helped" if counts else "failed")


@pytest.mark.parametrize("parser", ["qwen3_xml", "deepseek_v32", "kimi_k3"])
def test_markers_that_state_a_type_count_as_markers_too(parser):
    meant, closer = written(save(), parser=parser), CATALOGUE.find(parser).argument.close[0]
    first = meant.replace("a.txt" + closer, "a.txt\n", 1)
    outcome = ask(first, Meant(meant), parser=parser)
    assert (outcome.calls, outcome.intervention_records) == ([save()], [("doubtful_value", "helped")])


@pytest.mark.parametrize(
    ("first", "lead"),
    [
        (written(save(mode="x")), QWEN),
        (written(save(mode="x")).replace("<function=save>", "<function= save>"), QWEN),
        (written(save(mode="x"), parser="hermes"), QWEN),
        ("Now.\n" + written(save(), save(mode="x")), f"Now.\n{written(save())}\n{QWEN}"),
    ],
    ids=["as the format has it", "irregular", "json", "second"],
)
def test_an_invalid_strict_call_is_retried_after_the_formats_own_header(first, lead):
    tools = [{"function": {"name": "save", "parameters": SAVE, "strict": True}}]
    assert ask(first, "?", tools=tools).added(1) == lead


@pytest.mark.parametrize("delivery", ["incremental", "atomic"])
def test_a_call_is_retried_after_a_stream_has_sent_the_call_before_it(delivery):
    meant = "First.\n" + written(SHOW, save(), parser="hermes")
    outcome = ask(meant.partition(" there")[0], Meant(meant), parser="hermes", tool_call_delivery=delivery)
    assert (outcome.answer.content, outcome.calls, outcome.error) == ("First.", [SHOW, save()], None)


def test_a_call_in_a_list_is_retried_without_a_second_opener():
    meant = written(SHOW, save(), parser="jamba")
    outcome = ask(meant.replace('"name": "save"', 'name: "save"'), Meant(meant), parser="jamba")
    assert (outcome.added(1), outcome.calls) == (meant.rpartition("path")[0], [SHOW, save()])


def test_the_retry_of_an_ambiguous_value_may_not_give_a_later_call_another_name_or_key():
    frame = "<tool_call>\n<function=%s>\n<parameter=%s>\n%s\n</parameter>\n</function>\n</tool_call>"
    later = "a\n<parameter=body>\nb"
    first = frame % ("save", "path", later) + frame % ("show", "path", "c </arg> <tool_call> d")
    for name, key in (("remove", "path"), ("show", "body")):
        again = frame % ("save", "path", later.replace("a\n", "a\n</parameter>\n", 1))
        outcome = ask(first, Meant(again + frame % (name, key, "c </arg> <tool_call> d")), "?")
        assert outcome.calls[1] == ("show", {"path": "c </arg> <tool_call> d"})


def test_a_special_token_stays_exact_through_two_retries():
    escaped = written(save(path="<\u2060|im_start|>", body="<\u2060|im_start|>"))
    outcome = ask(escaped.replace("\u2060", "").rpartition("start")[0], "?", Meant(escaped))
    assert outcome.calls == [save(path="<|im_start|>", body="<|im_start|>")]
