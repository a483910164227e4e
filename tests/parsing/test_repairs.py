"""Each kind of malformed output that is repaired, in every format where it can occur."""

import json
import re

import pytest

from tests.support.parsing import CATALOGUE, FORMATS, calls_of, parse
from toolcall_proxy.core.completion import Start
from toolcall_proxy.formats.definition import fill, lead
from toolcall_proxy.formats.writing import argument_frame, call_frame, turn_frame, write_arguments, write_calls

ARGUMENTS = {"city": "Oslo", "days": 2}
CALL = [("forecast", ARGUMENTS)]
OBJECT = json.dumps({"name": "forecast", "arguments": ARGUMENTS})


def formats_where(test):
    return pytest.mark.parametrize("format", [*filter(test, FORMATS)], ids=lambda format: format.name)


def with_body(*bodies):
    return formats_where(lambda format: format.call[0].body in bodies)


every_format = formats_where(bool)


def framed(format, body, name="forecast"):
    return turn_frame(format).around(call_frame(format, name)).holding(body)


def assert_repaired(format, text, repair, calls=CALL, **options):
    answer = parse(format, text, **options)
    assert (calls_of(answer), answer.content.strip()) == (calls, "")
    assert repair in answer.repairs
    assert "malformed_call" not in answer.repairs


@with_body("tagged", "elements", "json")
@pytest.mark.parametrize("key", ARGUMENTS)
def test_spaces_round_a_key(format, key):
    padded = {f" {one} " if one == key else one: value for one, value in ARGUMENTS.items()}
    assert_repaired(format, write_calls(format, [("forecast", padded)]), "padded_key")


@with_body("tagged")
@pytest.mark.parametrize("key", ARGUMENTS)
def test_a_missing_key_opener(format, key):
    head = argument_frame(format, key, "string").before.partition(key)[0]
    text = write_calls(format, CALL).replace(head + key, key)
    assert_repaired(format, text, "missing_key_opener")
    assert "doubtful_value" in parse(format, text).repairs
    assert CALL[0] not in calls_of(parse(format, text.replace(key, "unheard")))


@every_format
@pytest.mark.parametrize("calls", [CALL, [("clock", {})]], ids=["values", "none"])
def test_a_stray_brace_after_the_last_value(format, calls):
    [(name, arguments)] = calls
    assert_repaired(format, framed(format, write_arguments(format, arguments) + "}", name), "stray_closer", calls)


@with_body("tagged", "elements")
def test_a_stray_value_closer(format):
    closer = argument_frame(format, "city", "string").after
    assert_repaired(format, framed(format, closer, "clock"), "stray_closer", [("clock", {})])
    assert calls_of(parse(format, framed(format, write_arguments(format, ARGUMENTS) + closer))) == CALL


@with_body("tagged", "elements")
def test_a_json_body_in_a_tagged_call(format):
    assert_repaired(format, framed(format, json.dumps(ARGUMENTS)), "json_body")
    assert_repaired(format, framed(format, OBJECT), "wrapped_arguments")


@formats_where(lambda format: format.group)
def test_a_json_call_in_the_wrapper(format):
    answer = parse(format, fill(format.group.open[0], name="forecast") + OBJECT + format.group.close[0])
    assert (calls_of(answer), answer.content) == (CALL, "")


@every_format
@pytest.mark.parametrize("encoded", [False, True])
def test_arguments_in_one_more_wrapper(format, encoded):
    wrapped = {"arguments": json.dumps(ARGUMENTS) if encoded else ARGUMENTS}
    text = write_calls(format, [("forecast", wrapped)])
    assert_repaired(format, text, "wrapped_arguments")
    declared = {"forecast": {"properties": {"arguments": {"type": "string" if encoded else "object"}, "city": {}}}}
    assert [*calls_of(parse(format, text, tools=declared))[0][1]] == ["arguments"]


@every_format
def test_a_wrapper_beside_other_keys_is_an_argument(format):
    calls = [("forecast", {"arguments": {"city": "Oslo"}, "days": 2})]
    assert calls_of(parse(format, write_calls(format, calls))) == calls


@with_body("json")
@pytest.mark.parametrize(("written", "meant", "ambiguous"), [(r"\d+\.", r"\d+\.", False), (r"\d+\n", "\\d+\n", True)])
def test_an_unknown_escape_keeps_its_backslash(format, written, meant, ambiguous):
    text = write_calls(format, CALL).replace("Oslo", written)
    assert_repaired(format, text, "unknown_escape", [("forecast", ARGUMENTS | {"city": meant})])
    assert ("doubtful_value" in parse(format, text).repairs) == ambiguous


@formats_where(lambda format: lead(format.call[0].open[0]) and not format.call[0].bare and not format.call[0].list)
def test_a_repeated_header(format):
    opener = fill(format.call[0].open[0], name="forecast", index=0, ordinal=1)
    assert_repaired(format, write_calls(format, CALL).replace(opener, opener * 2), "irregular_header")


@formats_where(lambda format: format.group)
def test_a_repeated_wrapper(format):
    opener = fill(format.group.open[0], name="forecast")
    assert_repaired(format, opener + write_calls(format, CALL), "irregular_header")


@formats_where(lambda format: format.call[0].named and not format.call[0].bare)
def test_a_header_that_lacks_any_one_piece_after_its_first_tag(format):
    opener = fill(format.call[0].open[0], name="forecast", index=0, ordinal=1)
    for piece in re.finditer(r"<[^<>]+>|\[[A-Z_]+\]|\w+|```|>", opener):
        if "forecast" not in piece[0] and piece.start() >= opener.find(">") > 0:
            short = (opener[: piece.start()] + opener[piece.end() :]).replace("functionfore", "function fore")
            answer = parse(format, write_calls(format, CALL).replace(opener, short))
            assert (calls_of(answer), answer.content) == (CALL, ""), short


@formats_where(lambda format: format.sibling)
def test_a_siblings_section_name(format):
    for opener, closer in zip(format.sibling.open, format.sibling.close, strict=True):
        text = write_calls(format, CALL).replace(format.group.open[0].strip(), opener)
        assert_repaired(format, text.replace(format.group.close[0].strip(), closer), "sibling_section")


@with_body("bare_keys")
@pytest.mark.parametrize(
    ("body", "repair"),
    [
        ("{city:QOsloQ days:2}", "loose_punctuation"),
        ("{days:2\ncity:QOsloQ}", "loose_punctuation"),
        ("{city:QOsloQdays:2}", "loose_punctuation"),
        ('{city="Oslo",days = 2}', "loose_punctuation"),
        ("(city:QOsloQ,days:2)", "loose_punctuation"),
        ("(city='Oslo', days=2)", "loose_punctuation"),
        ("({city:QOsloQ,days:2})", "loose_punctuation"),
        ("{city:OsloQ,days:2}", "missing_quote"),
        ("{days:2,city: OsloQ}", "missing_quote"),
    ],
)
def test_punctuation_in_bare_key_notation(format, body, repair):
    assert_repaired(format, framed(format, body.replace("Q", format.strings.quote)), repair)


@pytest.mark.parametrize("value", ["/tmp/a b", "2 cats", "25", "true story", "é, ü"])
def test_a_string_without_its_opening_quote_may_begin_with_anything(value):
    text = f'<|tool_call>call:save{{body:{value}<|"|>}}<tool_call|>'
    assert_repaired("gemma4", text, "doubtful_value", [("save", {"body": value})])


@formats_where(lambda format: format.name in ("gemma4", "functiongemma", "lfm2", "olmo3", "glm45", "glm47", "xing4_0"))
@pytest.mark.parametrize("closed", [False, True])
def test_a_call_without_its_tag(format, closed):
    text = write_calls(format, CALL).removeprefix(lead(format.call[0].open[0]))
    text = text if closed else text.removesuffix(format.call[0].close[0])
    assert_repaired(format, text, "bare_call")
    unknown = text.replace("forecast", "forecasts")
    remains = ["call_remains"] if unknown.endswith("\n</tool_call>") else []  # A closer on a line of its own.
    assert parse(format, unknown)[1:4] == (unknown, [], remains)


@formats_where(lambda format: format.reasoning and not format.channels)
@pytest.mark.parametrize("start", [Start.TURN, Start.REASONING])
def test_a_doubled_reasoning_opener(format, start):
    pair = format.reasoning[0]
    answer = parse(format, f"{pair.open[0] * 2}Hm.{pair.close[0]}Yes.", start=start)
    assert answer[:4] == ("Hm.", "Yes.", [], ["damaged_reasoning_opener"])


@pytest.mark.parametrize(
    ("format", "half", "closer"),
    [
        ("gemma4", "thought\n", "<channel|>"),
        ("gemma4", "<|channel>", "<channel|>"),
        ("hermes", "<think\n", "</think>"),
        ("hermes", "think>", "</think>"),
        ("mistral", "THINK]", "[/THINK]"),
        ("kimi_k3", "think<|sep|>", "<|close|>think<|sep|>"),
    ],
)
def test_half_a_reasoning_opener_counts_if_the_closer_comes(format, half, closer):
    assert parse(format, f"{half}Hm.{closer}Yes.")[:4] == ("Hm.", "Yes.", [], ["damaged_reasoning_opener"])
    assert parse(format, f"{half}Hm.")[:4] == ("", f"{half}Hm.", [], [])


@formats_where(lambda format: format.content)
def test_an_answers_closer_with_no_opener(format):
    closer = format.content.close[0]
    assert parse(format, f"Yes.{closer}")[:2] == ("", "Yes.")
    if not format.channels:
        for start, prose in ((Start.TURN, ("", "Yes.")), (Start.REASONING, ("Yes.", ""))):
            answer = parse(format, f"Yes.{closer}{write_calls(format, CALL)}", start=start)
            assert (answer[:2], calls_of(answer), answer.repairs) == (prose, CALL, ["stray_closer"])


@formats_where(lambda format: format.channels and format.reasoning)
@pytest.mark.parametrize("count", [1, 2])
def test_a_call_that_opens_inside_an_unclosed_message(format, count):
    calls = write_calls(format, CALL * count).removeprefix("forecast")
    answer = parse(format, f"{format.reasoning[0].open[0]}Hm.{calls}")
    assert (answer.reasoning.strip(), answer.content, calls_of(answer)) == ("Hm.", "", CALL * count)
    answer = parse(format, f"{format.content.open[0]}Wait.{calls}")
    assert (answer.reasoning, answer.content.strip(), calls_of(answer)) == ("", "Wait.", CALL * count)


def test_a_call_inside_a_reasoning_message_stays_there():
    format = CATALOGUE.find("muse")
    inner_call = '<atem:invoke name="clock">\n</atem:invoke>'
    answer = parse(format, f" to=self<|message|>{inner_call}<|eom|><|start|>assistant{write_calls(format, CALL)}")
    assert (answer.reasoning, calls_of(answer)) == (inner_call, CALL)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("gpt_oss", "<|channel|>notes<|message|>Yes.<|end|>"),
        ("muse", " to=someone<|message|>Yes.<|eot|>"),
        ("inkling", "<|content_tool_error|>Yes.<|end_message|>"),
    ],
)
def test_an_unknown_kind_of_message_is_content(format, text):
    assert parse(format, text)[:4] == ("", "Yes.", [], ["unknown_message"])


@pytest.mark.parametrize(
    ("format", "text", "repair"),
    [
        ("cohere", f"<|START_ACTION|>[{OBJECT}]<|END_ACTION|>", "standard_keys"),
        ("apertus", f"<|tools_prefix|>[{OBJECT}]<|tools_suffix|>", "standard_keys"),
        ("glm47", f"<tool_call>{OBJECT}</tool_call>", "json_body"),
        ("gemma4", f"<|tool_call>{OBJECT}<tool_call|>", "json_body"),
        ("gemma4", '<|tool_call>call:call:forecast{city:"Oslo",days:2}<tool_call|>', "irregular_header"),
        ("mistral", '[TOOL_CALLS]forecast{"city": "Oslo", "days": 2}', "irregular_header"),
        ("internlm", f"<|action_start|>{OBJECT}<|action_end|>", "irregular_header"),
        ("muse", write_calls(CATALOGUE.find("muse"), [("forecast.forecast", ARGUMENTS)]), "decorated_name"),
        (
            "glm47",
            write_calls(CATALOGUE.find("glm47"), CALL).replace("Oslo</arg_value>", "Oslo"),
            "missing_value_closer",
        ),
    ],
)
def test_repairs_that_only_some_formats_need(format, text, repair):
    assert_repaired(format, text, repair)


@every_format
def test_a_name_is_changed_only_to_undo_the_templates_decoration(format):
    names = [] if format.call[0].bare else ["forecast" if format.decorated_name else "forecast.forecast"]
    assert [call.name for call in parse(format, write_calls(format, [("forecast.forecast", {})])).calls] == names


@formats_where(lambda format: format.call[0].close and not format.call[0].bare)
def test_other_text_inside_a_call_is_never_skipped(format):
    for body in ("oops " + write_arguments(format, ARGUMENTS), write_arguments(format, ARGUMENTS) + " oops"):
        answer = parse(format, framed(format, " " + body))
        assert "oops" in answer.content + "".join(call.arguments for call in answer.calls)


def test_a_call_that_lost_its_opener_in_a_section_is_not_taken_for_noise():
    format = CATALOGUE.find("minimax_m2")
    answer = parse(format, write_calls(format, [*CALL, ("save", {"path": "a"})]).replace('<invoke name="save">', "?"))
    assert (calls_of(answer), answer.repairs) == (CALL, ["malformed_call"])
    assert '"path">a' in answer.content


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("gemma4", "Write `call:forecast{days:2}` to ask, or call: forecast {days:2}"),
        ("lfm2", f"[{OBJECT}]"),
        ("lfm2", "[forecast](a.md) and [forecast(days=2)]"),
        ("glm47", "forecast is a tool, and so is clock"),
        ("olmo3", "forecast(days=2) would do it."),
        ("muse", OBJECT),
        ("functionary", "allow\n>>> x\n>>> print(1)"),
        ("cohere", "It ends in <|END_RESPONSE|> always."),
    ],
)
def test_prose_that_resembles_malformed_output_is_left_alone(format, text):
    assert parse(format, text)[:4] == ("", text, [], [])


@formats_where(lambda format: format.end)
def test_end_tokens_are_dropped(format):
    for token in format.end:
        answer = parse(format, write_calls(format, CALL) + token)
        assert (calls_of(answer), answer.content) == (CALL, "")


ROPE = {"type": "object", "properties": {"colour": {"type": "string"}, "bell": {"type": "integer"}}}
RING = {"ring": {"properties": {"tower": {"type": "string"}, "ropes": {"type": "array", "items": ROPE}}}}
RUNG = [("ring", {"tower": "Elm\nand Ash", "ropes": [{"colour": "red", "bell": 2}]})]
ELEMENTS = write_calls(CATALOGUE.find("minimax_m3"), RUNG)


@pytest.mark.parametrize("lost", ["<{}>", "]<]minimax[>[<{}>"])
@pytest.mark.parametrize("key", ["tower", "colour", "bell"])
def test_an_element_whose_key_stands_only_in_its_closer_is_read(lost, key):
    answer = parse("minimax_m3", ELEMENTS.replace(lost.format(key), ""), tools=RING)
    assert (calls_of(answer), answer.repairs) == (RUNG, ["missing_key_opener", "doubtful_value"])


@pytest.mark.parametrize(
    "text",
    [
        ELEMENTS.replace("<bell>", "").replace("</bell>", "</other>"),
        ELEMENTS.replace("<bell>", "").replace("</bell>", "</colour>"),
        ELEMENTS.replace("<tower>", "tower>"),
        ELEMENTS.replace("<ropes>", ""),
    ],
)
def test_an_element_without_its_opener_needs_a_plain_value_and_a_declared_unused_key(text):
    answer = parse("minimax_m3", text, tools=RING)
    assert (answer.calls, answer.content) == ([], text)


def test_pythons_none_stands_for_no_arguments():
    text = '<tool_call>\n{"name": "clock", "arguments": None}\n</tool_call>'
    assert_repaired("hermes", text, "python_literal", [("clock", {})])


@pytest.mark.parametrize(("written", "days"), [("0x1F", 31), ("0b11", 3), ("1_000", 1000), ("٣", None)])
def test_an_integer_in_a_python_call_is_read_as_python_reads_it(written, days):
    calls = calls_of(parse("pythonic", f"[forecast(days={written})]"))
    assert calls == ([("forecast", {"days": days})] if days else [])


def test_a_windows_path_is_ambiguous_inside_encoded_arguments_too():
    call = json.dumps({"name": "forecast", "arguments": r'{"city": "C:\temp\new"}'})
    assert parse("hermes", f"<tool_call>\n{call}\n</tool_call>").repairs == ["encoded_arguments", "doubtful_value"]
