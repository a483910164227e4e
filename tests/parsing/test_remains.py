"""Closers that close nothing and empty wrappers are dropped beside a call, and are text anywhere else."""

import pytest

from tests.support.parsing import CATALOGUE, FORMATS, calls_of, parse, remains_of
from toolcall_proxy.formats.writing import write_calls

CALL = [("forecast", {"city": "Oslo"})]
WRITTEN = write_calls(CATALOGUE.find("qwen3_xml"), CALL)


@pytest.mark.parametrize("format", [*filter(remains_of, FORMATS)], ids=lambda format: format.name)
def test_remains_that_end_a_turn_are_counted_and_stay_text(format):
    text = "Now.\n" + remains_of(format)[0]
    assert parse(format, text)[:4] == ("", text, [], ["call_remains"])
    assert parse(format, text, tools={})[:4] == ("", text, [], [])


@pytest.mark.parametrize(
    "remains", ["<tool_call></tool_call>", "\n<tool_call>\n</function>\n</tool_call>\n", " </parameter>\n</function>\n"]
)
def test_remains_before_a_call_are_dropped_and_counted(remains):
    answer = parse("qwen3_xml", f"Now.{remains}{WRITTEN}")
    assert (answer.content.strip(), calls_of(answer), answer.repairs) == ("Now.", CALL, ["stray_closer"])


@pytest.mark.parametrize(
    "text",
    [
        "A call ends with </function></tool_call>",
        "An empty one is <tool_call></tool_call>",
        "</tool_call> ends a call.",
        "It ends with\n</tool_call>\nas you see.",
        "Like this:\n```\n</tool_call>\n```",
        "<function>\n  main\n</function>",
        "<function=other>\n<parameter=a>\n1\n</parameter>\n</function>",
        "</div>",
    ],
)
def test_a_closer_that_is_mentioned_or_closes_something_is_text(text):
    assert parse("qwen3_xml", text)[:4] == ("", text, [], [])
    answer = parse("qwen3_xml", f"{text}\n{WRITTEN}")
    assert (answer.content, calls_of(answer)) == (text, CALL)


def test_a_closer_after_a_call_is_text_if_its_line_goes_on():
    answer = parse("hermes", write_calls(CATALOGUE.find("hermes"), CALL) + "\nDone.\n</tool_call> ends it.")
    assert (answer.content, calls_of(answer)) == ("Done.\n</tool_call> ends it.", CALL)


def test_the_answers_closer_may_stand_between_remains_and_the_call():
    text = "<response>\nNow.\n</tool_call>\n</response>\n" + write_calls(CATALOGUE.find("ernie_x1"), CALL)
    answer = parse("ernie_x1", text)
    assert (answer.content, calls_of(answer)) == ("Now.", CALL)
