"""Calls whose markers are damaged or belong to another format, in every format where that can occur."""

import re

import pytest
from msgspec.structs import replace

from tests.support.parsing import CATALOGUE, FORMATS, calls_of, events_of, parse, records_of
from toolcall_proxy.core.completion import Start
from toolcall_proxy.formats.definition import fill, lead
from toolcall_proxy.formats.writing import argument_frame, write_calls
from toolcall_proxy.parsing.lexer.scanner import Scanner

CALL = [("forecast", {"city": "Oslo", "days": 2})]
FAMILIES = ["hermes", "qwen3_xml", "glm47", "minimax_m2", "deepseek_v32", "kimi_k2", "gemma4", "mistral"]


def formats_where(test):
    return pytest.mark.parametrize("format", [*filter(test, FORMATS)], ids=lambda format: format.name)


def assert_repaired(format, text, repair=None, calls=CALL, content=""):
    answer = parse(format, text)
    assert (calls_of(answer), answer.content.strip()) == (calls, content)
    assert repair in answer.repairs if repair else answer.repairs
    assert "malformed_call" not in answer.repairs
    for record, (_, arguments) in zip(records_of(format, text), calls, strict=True):
        assert [argument.key for argument in record.arguments] == [*arguments]


def assert_no_call(format, text):
    answer = parse(format, text)
    assert (answer.content, answer.calls) == (text, [])


def written_by(family, format, calls):
    """A format with the family's own call markers reads them by its own rules, such as for newlines."""
    family = CATALOGUE.find(family)
    return write_calls(replace(family, argument=format.argument) if family.call == format.call else family, calls)


def with_damaged_bars(text):
    """Gemma's quote is left alone, since it must match itself."""
    return [re.sub(r'(?<!")[|｜](?!")', bar, text) for bar in (r"\g<0>\g<0>", *(["|", "||"] if "｜" in text else []))]


with_bars = formats_where(lambda format: re.search("[|｜]", write_calls(format, CALL)) and not format.channels)


@with_bars
def test_damaged_bars_in_all_markers_or_in_one(format):
    text = write_calls(format, CALL)
    for damaged in with_damaged_bars(text):
        assert_repaired(format, damaged, "damaged_bars")
    for tag in re.finditer(r'<[^<>"]*[|｜](?!")[^<>]*>', text):
        assert_repaired(format, text[: tag.start()] + with_damaged_bars(tag[0])[0] + text[tag.end() :], "damaged_bars")


@formats_where(lambda format: format.argument and re.search("[|｜]", format.argument.close[0]))
def test_a_well_formed_value_may_hold_a_complete_call_with_damaged_bars(format):
    calls = [("save", {"body": with_damaged_bars(write_calls(format, CALL))[0], "path": "a"})]
    assert_repaired(format, write_calls(format, calls), "doubtful_value", calls)


@formats_where(lambda format: format.group and not format.channels)
@pytest.mark.parametrize("renamed_closer", [False, True])
def test_any_name_for_the_section(format, renamed_closer):
    opener, closer = format.group.open[0], format.group.close[0]
    text = write_calls(format, CALL).replace(opener, re.sub("tool|call", "deed", opener), 1)
    head, _, tail = text.rpartition(closer)
    text = head + re.sub("tool|call", "deed", closer) + tail if renamed_closer else text
    assert_repaired(format, f"Wait.\n{text}", "sibling_section", content="Wait.")


@formats_where(lambda format: format.group and format.group.close[0].strip().startswith("</"))
def test_a_stray_or_misspelt_closer_of_the_section(format):
    head, closer, _ = write_calls(format, CALL).rpartition(format.group.close[0])
    assert_repaired(format, f"{head}</other>{closer}")
    assert_repaired(format, f"{head}</other>", "stray_closer")


@formats_where(
    lambda format: format.call[0].close and lead(format.call[0].open[0]).startswith("<") and not format.channels
)
def test_a_garbled_opener(format):
    opener = fill(format.call[0].open[0], name="forecast", index=0, ordinal=1)
    garbled = re.sub(r"(?<=[a-zA-Z]{2})[a-zA-Z]", "", opener, count=1)
    text = write_calls(format, CALL).replace(opener, garbled)
    assert_repaired(format, f"Wait.\n{text}", "garbled_opener", content="Wait.")
    assert_no_call(format, text.replace("forecast", "get_forecast"))


@formats_where(
    lambda format: format.call[0].close and not format.group and not format.channels and not format.call[0].bare
)
def test_a_missing_opener_counts_only_with_the_closer(format):
    text = write_calls(format, CALL).removeprefix(format.call[0].open[0].partition("{name}")[0])
    assert_repaired(format, text)
    assert_repaired(format, f"Wait.\n{text}", content="Wait.")
    assert_no_call(format, f"Wait.\n{text.removesuffix(format.call[0].close[0])} would do it.")
    if "bare_call" not in parse(format, f"Wait.\n{text}").repairs:
        assert_no_call(format, f"{lead(format.call[0].open[0])}oops oops\n{text}")


def test_a_tag_before_a_well_formed_call_is_text():
    format = CATALOGUE.find("hermes")
    answer = parse(format, "<b>" + write_calls(format, CALL))
    assert (answer.content, calls_of(answer), answer.repairs) == ("<b>", CALL, [])


@formats_where(lambda format: format.call[0].body == "tagged")
@pytest.mark.parametrize(("key", "type"), [("city", "string"), ("days", "integer")])
def test_a_key_whose_opener_lacks_its_bracket(format, key, type):
    opener = argument_frame(format, key, type).before
    damaged = opener[: opener.index(key)] + opener[opener.index(key) :].replace(">", "", 1)
    damaged += " " if damaged.endswith(key) else ""
    assert_repaired(format, write_calls(format, CALL).replace(opener, damaged), "doubtful_value")


@formats_where(lambda format: format.call[0].body == "tagged")
def test_a_missing_closer_in_a_call_on_one_line(format):
    text = write_calls(format, CALL).replace("\n", "").replace("Oslo" + format.argument.close[0].strip(), "Oslo")
    assert_repaired(format, text, "missing_value_closer")


@formats_where(bool)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_in_another_format_that_starts_a_line_and_ends_the_turn(format, family):
    answer = parse(format, "Wait.\n" + written_by(family, format, CALL * 2))
    assert (answer.content.strip(), calls_of(answer)) == ("Wait.", CALL * 2)


@pytest.mark.parametrize("format", ["hermes", "qwen3_xml", "llama3_json", "gemma4"])
@pytest.mark.parametrize("family", ["minimax_m2", "kimi_k2", "mistral"])
def test_a_call_in_another_format_is_text_anywhere_else(format, family):
    text = write_calls(CATALOGUE.find(family), CALL)
    assert_repaired(CATALOGUE.find(format), text, "foreign_call")
    assert records_of(CATALOGUE.find(format), text)[0].format.name == family
    for other in (
        f"{text}\nis how they do it.",
        "They write " + text.replace("\n", ""),
        text.replace("forecast", "other"),
        f"```\n{text}\n```",
    ):
        assert_no_call(format, other)


@formats_where(
    lambda format: not format.channels and not format.call[0].bare and (format.group or format.call[0].close)
)
@pytest.mark.parametrize("family", ["qwen3_xml", "deepseek_v32"])
def test_a_call_in_another_format_in_the_formats_own_tags(format, family):
    inner = "\n".join(written_by(family, format, CALL).splitlines()[1:-1])
    pair = format.group or format.call[0]
    if (opener := pair.open[0] if format.group else lead(pair.open[0])).strip().endswith(">"):
        answer = parse(format, f"Wait. {opener}{inner}{pair.close[0]}\nDone.")
        assert (answer.content.split(), calls_of(answer)) == (["Wait.", "Done."], CALL)


def test_a_call_in_another_format_may_have_any_wrapper_or_end_open_reasoning():
    invoke = '<invoke name="clock">\n</invoke>'
    assert_repaired(
        CATALOGUE.find("qwen3_xml"), f"<function_calls>\n{invoke}\n</function_calls>", calls=[("clock", {})]
    )
    answer = parse("qwen3_xml", f"Hm.\n{invoke}", start=Start.REASONING)
    assert (answer.reasoning, calls_of(answer)) == ("Hm.", [("clock", {})])


@formats_where(lambda format: format.call[0].body == "json")
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("'it\\'s \"so\", True'", 'it\'s "so", True'),
        ('"""two\nlines"""', "two\nlines"),
        ("[True, None, (1, 2,), 1_000]", [True, None, [1, 2], 1000]),
        ("{'a': \"it's \\x41\"}", {"a": "it's A"}),
    ],
)
def test_pythons_literals_in_a_json_body(format, written, meant):
    text = write_calls(format, [("save", {"extra": "VALUE"})]).replace('"VALUE"', written)
    assert_repaired(format, text, "python_literal", [("save", {"extra": meant})])


@pytest.mark.parametrize("written", ["'it's'", "(1)", "'C:\\users\\new'"])
def test_what_is_no_python_literal_is_malformed(written):
    assert_no_call("hermes", f"<tool_call>{{'name': 'save', 'arguments': {{'extra': {written}}}}}</tool_call>")


@formats_where(bool)
def test_the_branch_whose_constant_matches_types_the_rest(format):
    def branch(action, type):
        return {"properties": {"action": {"const": action}, "to": {"type": type}}}

    tools = {
        "edit": {
            "oneOf": [{"$ref": "#/$defs/rename"}, branch("move", "integer")],
            "$defs": {"rename": branch("rename", "string")},
        }
    }
    calls = [("edit", {"to": "42", "action": "rename"}), ("edit", {"action": "move", "to": 42})]
    answer = parse(format, write_calls(format, calls), tools=tools)
    assert (calls_of(answer), answer.repairs) == (calls, [])


@formats_where(bool)
def test_the_limit_on_names_and_keys(format):
    for length, read in ((256, True), (257, False)):
        for calls in ([("save", {"k" * length: "a"})], [("n" * length, {"k": "a"})]):
            answer = parse(format, write_calls(format, calls), tools={calls[0][0]: {}})
            assert (calls_of(answer) == calls) == read


@pytest.mark.parametrize(
    ("format", "header", "is_reasoning"),
    [
        ("gpt_oss", "<|channel|>final to=user<|message|>", False),
        ("gpt_oss", " to=user<|channel|>final<|message|>", False),
        ("gpt_oss", "<|channel|>commentary to=assistant<|message|>", False),
        ("gpt_oss", "<|channel|>analysis<|channel|>commentary<|channel|>final<|message|>", False),
        ("gpt_oss", "final<|message|>", False),
        ("gpt_oss", "<|channel|>analysis to=assistant<|message|>", True),
        ("beam", "<|channel|>final to=user<|channel|>analysis<|message|>", True),
        ("muse", " to=self to=user<|message|>", False),
        ("muse", " to=user to=self<|message|>", True),
    ],
)
def test_the_last_channel_of_a_header_counts(format, header, is_reasoning):
    assert parse(format, header + "Yes.")[:2] == (("Yes.", "") if is_reasoning else ("", "Yes."))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "unfinished"),
    [
        ("qwen3_xml", '\n<invoke name="save"><parameter name="body">x'),
        ("qwen3_xml", "\n<tool_calls>\nx"),
        ("qwen3_xml", "`<tool_call><function=save><parameter=body>x y` "),
        ("qwen3_xml", "```\n<tool_call><function=save><parameter=body>x\n```\n"),
        ("qwen3_xml", "</function>\n<tool_call></tool_call>\n"),
        ("qwen3_xml", "</parameter>\n<function=other><parameter=body>x\n"),
        ("llama3_json", '{"name": "clock"}; '),
        ("llama3_json", '{"name": "clock"} | sort\n'),
        ("llama3_json", 'Or:\n [{"id": [\n'),
    ],
)
def test_lookaheads_that_fail_at_the_end_do_not_make_parsing_quadratic(monkeypatch, format, unfinished):
    def characters_reread(count):
        distances.clear()
        events_of(CATALOGUE.find(format), [unfinished * count])
        return sum(distances)

    def counted(scan, position):
        distances.append(max(0, scan.position - position))
        rewind(scan, position)

    distances, rewind = [], Scanner.rewind
    monkeypatch.setattr(Scanner, "rewind", counted)
    assert characters_reread(1200) < 6 * characters_reread(300)


@pytest.mark.parametrize("format", ["hermes", "qwen3_xml", "gemma4", "glm47", "deepseek_v32", "kimi_k2"])
def test_an_outer_opener_that_lacks_its_beginning_or_its_bracket(format):
    format = CATALOGUE.find(format)
    text = write_calls(format, CALL)
    for damaged in (text[1:], text[text.index(">") :], "|" + text[text.index(">") :], text.replace(">", "", 1)):
        assert_repaired(format, damaged)
