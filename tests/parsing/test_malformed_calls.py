"""Whether the parser reports a malformed or ambiguous call, how soon it does, and at which position."""

import pytest

from tests.support.parsing import FORMATS, TOOLS, events_of, parse, records_of
from toolcall_proxy.core.events import Arguments, Repair
from toolcall_proxy.formats.writing import write_calls, write_value
from toolcall_proxy.parsing.parser import FormatParser


def formats_with(*bodies):
    chosen = [format for format in FORMATS if not bodies or format.call[0].body in bodies]
    return pytest.mark.parametrize("format", chosen, ids=lambda format: format.name)


def with_city(format, written):
    return write_calls(format, [("forecast", {"city": "Oslo"})]).replace("Oslo", written)


@formats_with("json", "python")
@pytest.mark.parametrize(
    "written", [r"C:\users\bob", r"C:\Users\new", r"C:\new\dir", r"\gamma + \frac{a}{b}", r"\d+\b"]
)
def test_a_single_backslash_never_becomes_a_control_character(format, written):
    answer = parse(format, with_city(format, written))
    assert not answer.calls
    assert written in answer.content


@pytest.mark.parametrize(
    ("written", "ambiguous"),
    [
        *((one, True) for one in (r"C:\temp\report.txt", r"C:\\temp\new.txt", r"\frac{a}{b}", r"x\d\n")),
        *((one, False) for one in (r"C:\\temp\\new", r"A:\n- one\n- two", r"page\f\n", r"\\frac{a}{b}", r"\d+")),
    ],
)
def test_valid_escapes_are_ambiguous_only_where_they_spell_a_path_or_a_command(written, ambiguous):
    answer = parse("hermes", f'<tool_call>{{"name": "forecast", "arguments": {{"city": "{written}"}}}}</tool_call>')
    assert answer.calls
    assert ("doubtful_value" in answer.repairs) == ambiguous


@formats_with("tagged", "elements", "bare_keys")
def test_a_marker_in_a_value_is_reported_as_ambiguous_before_it_is_sent(format):
    marker = write_calls(format, [("forecast", {})]).strip()
    events = events_of(format, with_city(format, f"Oslo and {marker} more"))
    if Repair("doubtful_value") in events:
        sent = "".join(one.text for one in events[: events.index(Repair("doubtful_value"))] if type(one) is Arguments)
        assert "more" not in sent
        assert "<" not in sent
    else:
        assert Repair("malformed_call") in events


@pytest.mark.parametrize("format", ["hermes", "qwen3_xml"])
@pytest.mark.parametrize(
    ("text", "malformed"),
    [
        ("模型用<tool_call>标签来调用工具。", False),
        ("The <tool_call> reader can save files.", False),
        ("Use <tool_call>, save it, and stop.", False),
        ("The opening tag is <tool_call>", False),
        ("<tool_call> is the tag.", False),
        ('<tool_call>\n{"name": <its name>}\n</tool_call> is the shape.', False),
        ("Saving.\n<tool_call>", True),
        ('Saving.\n<tool_call>\n{"name": "sa', True),
        ("Saving. <tool_call>{'name': 'save', ?}</tool_call>", True),
        ('<tool_call>\n{"arguments": {"path": "a"b"}, "name": "save"}\n</tool_call>', True),
    ],
)
def test_a_marker_that_is_only_mentioned_is_no_malformed_call(format, text, malformed):
    answer = parse(format, text)
    assert (answer.content, "malformed_call" in answer.repairs) == (text, malformed)


@formats_with()
def test_a_calls_record_says_where_each_value_stands(format):
    nested = {"lines": [1, {"deep": 25}]}
    tools = TOOLS | {"save": {"properties": {"path": {"type": "string"}, "extra": {"type": "object"}}}}
    calls = [("forecast", {"city": "Oslo", "days": 2}), ("save", {"path": "a.txt", "extra": nested})]
    text, parser = write_calls(format, calls), FormatParser(format, tools)
    for character in text:
        parser.feed(character)
    parser.finish("stop")
    first, second = parser.calls
    assert first.start <= first.body < first.end <= second.start <= second.body < second.end
    for record, (name, arguments) in zip(parser.calls, calls, strict=True):
        assert (record.name, [span.key for span in record.arguments]) == (name, [*arguments])
        for span in record.arguments:
            assert text[span.start : span.end].strip().startswith(write_value(format, arguments[span.key]))


@formats_with("json")
def test_broken_arguments_in_a_string_are_a_malformed_call_even_with_no_marker(format):
    text = write_calls(format, [("forecast", {"city": "Oslo"})]).replace('{"city": "Oslo"}', r'"{\"city\": Oslo}"')
    [record] = records_of(format, text)
    assert (record.name, record.status) == ("forecast", "malformed")
    assert text[record.body :].strip().startswith('"{')
