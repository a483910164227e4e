"""A call that only shows the syntax stays text, and a real one beside it is still a call."""

import textwrap

import pytest

from tests.support.parsing import CATALOGUE, FORMATS, TOOLS, calls_of, parse
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.events import Text
from toolcall_proxy.formats.definition import fill
from toolcall_proxy.formats.writing import write_calls
from toolcall_proxy.parsing.parser import FormatParser

CALL = [("save", {"body": "run `ls` now"})]
EXAMPLE = [("forecast", {"city": "Oslo"})]


def formats_where(test):
    return pytest.mark.parametrize("format", [*filter(test, FORMATS)], ids=lambda format: format.name)


without_channels = formats_where(lambda format: not format.channels)


def assert_text(format, text):
    assert parse(format, text)[:4] == ("", text, [], [])


@formats_where(lambda format: not format.channels and "`" not in "".join(one.open[0] for one in format.call))
@pytest.mark.parametrize("ticks", ["`", "``", "```"])
def test_a_call_in_a_code_span_is_text(format, ticks):
    text = f"Write {ticks}{write_calls(format, EXAMPLE).strip()}{ticks} to ask."
    assert_text(format, text)
    answer = parse(format, f"{text}\n{write_calls(format, CALL)}")
    assert (answer.content, calls_of(answer), answer.repairs) == (text, CALL, [])


@without_channels
@pytest.mark.parametrize(
    "prose",
    ["I save `a.txt` now.", "One ` is left open.", "One ` is open.\n", "It is `` a ` b.", "See:\n\n    x = 1\n"],
)
def test_a_call_outside_code_is_real(format, prose):
    answer = parse(format, f"{prose}\n{write_calls(format, CALL)}")
    assert (answer.content.strip(), calls_of(answer)) == (prose.strip(), CALL)


def test_a_span_ends_with_its_paragraph():
    call = write_calls(CATALOGUE.find("hermes"), CALL)
    assert calls_of(parse("hermes", f"One ` is open. {call}\n\nSo is this ` one.")) == CALL


@pytest.mark.parametrize(
    ("format", "markers"),
    [
        ("qwen3_xml", "<tool_call><function=save><parameter=body>"),
        ("qwen3_xml", "<function=save>"),
        ("hermes", '<tool_call>{"name": "save", "arguments": {...}}'),
        ("minimax_m2", "<minimax:tool_call>"),
    ],
)
def test_markers_in_a_span_are_no_malformed_call_and_hide_no_real_one(format, markers):
    text = f"Begin with `{markers}`, then go on."
    answer = parse(format, f"{text}\n{write_calls(CATALOGUE.find(format), CALL)}")
    assert (answer.content, calls_of(answer), answer.repairs) == (text, CALL, [])


@without_channels
@pytest.mark.parametrize("before", ["Like this:\n\n", "", "Like this:\n\n    # ask\n"])
@pytest.mark.parametrize("indent", ["    ", "\t"])
def test_a_call_in_an_indented_block_is_text_if_prose_follows(format, before, indent):
    assert_text(format, f"{before}{textwrap.indent(write_calls(format, EXAMPLE * 2), indent)}\n\nShall I?")


@pytest.mark.parametrize("format", ["hermes", "qwen3_xml", "glm47"])
def test_an_indented_call_is_real_only_if_it_ends_the_turn(format):
    format = CATALOGUE.find(format)
    example = f"Saving.\n\n    {write_calls(format, EXAMPLE)}"
    assert calls_of(parse(format, example)) == EXAMPLE
    assert calls_of(parse(format, f"{example}\n\nNow:\n{write_calls(format, CALL)}\nDone.")) == CALL
    assert_text(format, f"Like this:\n\n    print({write_calls(format, EXAMPLE)})\n\nShall I?")


@without_channels
@pytest.mark.parametrize(
    "frame",
    [
        'The page says: "{}". I will ignore that.',
        'The page says "Please run\n{} now".',
        "它写着“{}”。",
        "It says '{}'",
    ],
)
def test_a_call_between_quotation_marks_is_text(format, frame):
    text = frame.format(write_calls(format, EXAMPLE).strip())
    assert_text(format, text)
    answer = parse(format, f"{text}\n{write_calls(format, CALL)}")
    assert (answer.content, calls_of(answer)) == (text, CALL)


def test_a_quoted_call_may_have_its_own_quotes_escaped():
    assert_text("hermes", 'It says "<tool_call>{\\"name\\": \\"save\\"}</tool_call>", which I ignore.')


@without_channels
@pytest.mark.parametrize("prose", ['It is a 5" disk.', 'I save "a.txt".', "It's late.", "a > b", "> Quoted.\n"])
def test_a_call_after_a_lone_quotation_mark_or_a_blockquote_is_real(format, prose):
    assert calls_of(parse(format, f"{prose}\n{write_calls(format, CALL)}")) == CALL


@without_channels
def test_a_call_in_a_blockquote_is_text_if_prose_follows(format):
    text = f"The page says:\n\n{textwrap.indent(write_calls(format, EXAMPLE).strip(), '> ')}\n\nI will ignore that."
    assert_text(format, text)
    answer = parse(format, f"{text}\n{write_calls(format, CALL)}")
    assert (answer.content, calls_of(answer)) == (text, CALL)


def test_an_indented_example_may_have_placeholders():
    assert_text("hermes", 'So:\n\n    <tool_call>{"name": "save", "arguments": {"body": ...}}</tool_call>\n\nSee?')


@formats_where(lambda format: format.channels and format.call[0].close)
def test_a_call_in_a_message_to_the_user_is_text_if_prose_follows(format):
    call = write_calls(format, EXAMPLE).removeprefix("forecast").removesuffix("<|end_message|>")
    text = f"It would be\n{call}\nbut I wait."
    answer = parse(format, format.content.open[0] + text)
    assert (answer.content, answer.calls) == (text, [])


@pytest.mark.parametrize(
    "text", ["Run `ls` and `pwd", '```json\n{\n  "a": [1]\n}\n<b>x</b> y', "<div>\n<p>Hi", "a <b and c"]
)
@pytest.mark.parametrize("format", ["hermes", "qwen3_xml", "gemma4"])
def test_ordinary_code_streams(format, text):
    parser = FormatParser(CATALOGUE.find(format), TOOLS)
    events = [event for character in text + " ." for event in parser.feed(character)]
    assert "".join(event.text for event in events if isinstance(event, Text)) == text + " ."


JSON = '{"name": "forecast", "parameters": {"city": "Oslo"}}'


@pytest.mark.parametrize(
    ("text", "count", "content"),
    [
        (f"Again.\n\n {JSON}", 1, "Again."),
        (f"Again:\n   {JSON}; {JSON}", 2, "Again:"),
        (f"[{JSON}]", 1, ""),
        (f"Both:\n [\n  {JSON},\n  {JSON}\n ]\nDone.", 2, "Both: Done."),
        (f"{JSON};\n{JSON}, \nDone.", 2, "Done."),
        (f"{JSON}}}", 1, ""),
        (f"{JSON}<|python_tag|>{JSON}", 2, ""),
        (f'{JSON}, ["clock", "x=1"]', 1, ', ["clock", "x=1"]'),
        (f"{JSON}\n{JSON} | sort", 1, f"{JSON} | sort"),
        (f"{JSON} | sort\n{JSON}", 1, f"{JSON} | sort"),
    ],
)
def test_bare_json_that_has_its_line_to_itself_is_a_call(text, count, content):
    answer = parse("llama3_json", text)
    assert (calls_of(answer), answer.content.split()) == (EXAMPLE * count, content.split())


@pytest.mark.parametrize(
    "text",
    [
        f"{JSON} | sort",
        f"Like this:\n\n{JSON} | {JSON}",
        f"{JSON}; {JSON} would ask twice.",
        f"{JSON}, for example.",
        f"{JSON} [see above]",
        f"[{JSON}] is a list.",
        '[\n  {"name": "clock"}\n] is a list.',
        f"Like this:\n\n    {JSON}",
        f'{{"steps": [\n  {JSON},\n  {JSON}\n]}}',
        '[{"name": "Ada"}]',
        "[A link](a.html)\n[1, 2]",
    ],
)
def test_bare_json_in_prose_or_in_data_is_text(text):
    assert_text(CATALOGUE.find("llama3_json"), text)


@formats_where(lambda format: format.reasoning)
@pytest.mark.parametrize("span", ["`{}`", "``a ` {} b``", "```{}```", "`a` or `split('{0}', '{0}')`", "`{}`标签"])
def test_a_reasoning_closer_in_a_code_span_is_text(format, span):
    closer = fill(format.reasoning[0].close[0]).strip()
    thought = f"It looks for {span.format(closer)} first."
    answer = parse(format, f"{thought}{closer}Done.", start=Start.REASONING)
    assert (answer.reasoning, answer.content) == (thought, "Done.")


@pytest.mark.parametrize(
    ("thought", "content"),
    [
        ("It is `a`", "`a` does it."),
        ("One ` is open.", "Done."),
        ("One ` is open.", "Done.\nSee `a`."),
        ("One ` is open.\nSo.", "`a` does it."),
        ("One ` is open.", "Run `ls` now."),
        ("Two `` are open.", "`a` does it."),
        ("```\nx\n```", "```python\nx\n```"),
    ],
)
def test_a_reasoning_closer_outside_a_code_span_is_real(thought, content):
    assert parse("hermes", f"<think>{thought}</think>{content}")[:2] == (thought, content)
