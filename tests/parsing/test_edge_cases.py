"""Names, keys and markers at the edges of the parsing rules."""

import pytest

from tests.support.parsing import CATALOGUE, TOOLS, calls_of, events_of, parse
from toolcall_proxy.core.events import Arguments, Repair
from toolcall_proxy.formats.writing import write_calls
from toolcall_proxy.parsing.parser import FormatParser

CALL = [("forecast", {"city": "Oslo"})]


def written(format, calls=CALL):
    return write_calls(CATALOGUE.find(format), calls)


def test_an_entity_in_a_key_stays_where_the_template_escapes_none():
    calls = [("save", {"R&amp;D": "x"})]
    assert calls_of(parse("qwen3_xml", written("qwen3_xml", calls))) == calls


def test_spaces_in_a_quoted_key_stay_unless_they_pad_a_declared_one():
    text = "<|tool_call>call:forecast{%s:2}<tool_call|>"
    assert calls_of(parse("gemma4", text % '<|"|> other <|"|>')) == [("forecast", {" other ": 2})]
    assert calls_of(parse("gemma4", text % '<|"|> days <|"|>')) == [("forecast", {"days": 2})]


def test_whitespace_may_stand_between_a_name_and_the_tag_after_it():
    text = written("deepseek_v31").replace("forecast", "forecast\n")
    assert calls_of(parse("deepseek_v31", text)) == CALL


@pytest.mark.parametrize(("after", "calls"), [("</tool_call>", CALL), ("", CALL), ("It is an example.", [])])
def test_a_call_in_another_format_in_our_tag_needs_the_closer_or_the_end(after, calls):
    text = f'<tool_call>\n<invoke name="forecast">\n<parameter name="city">Oslo</parameter>\n</invoke>\n{after}'
    assert calls_of(parse("hermes", text)) == calls


def test_noise_before_a_sections_closer_leaves_the_prose_after_it():
    text = written("kimi_k2").replace("<|tool_calls_section_end|>", "noise<|tool_calls_section_end|>Done.")
    answer = parse("kimi_k2", text)
    assert (calls_of(answer), answer.content) == (CALL, "Done.")


def test_a_channel_header_that_repeats_a_piece_is_read_and_reported():
    text = "<|channel|>analysis<|channel|>final<|message|>Cold."
    assert parse("openai", text).content == "Cold."
    assert Repair("irregular_header") in events_of(CATALOGUE.find("openai"), [text])


def test_the_entities_that_a_template_writes_in_a_key_are_decoded():
    text = written("kimi_k3", [("save", {"key": "x"})]).replace('"key"', '"&quot;R&amp;D&quot;"')
    assert calls_of(parse("kimi_k3", text)) == [("save", {'"R&D"': "x"})]


@pytest.mark.parametrize(("tool", "streams"), [("save", False), ("unknown", True)])
def test_an_undeclared_key_holds_the_turn_back_only_if_the_tool_lists_its_keys(tool, streams):
    text = written("qwen3_xml", [(tool, {"body": "a", "other": "Some words here"})]).partition(" here")[0]
    events = FormatParser(CATALOGUE.find("qwen3_xml"), TOOLS).feed(text)
    assert any("Some words" in event.text for event in events if type(event) is Arguments) == streams
