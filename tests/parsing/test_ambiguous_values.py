"""A value that the format does not escape may show the format's own markers, and still arrives as it was written."""

import functools
import random
import subprocess
from pathlib import Path

import pytest

from tests.support.parsing import CATALOGUE, FORMATS, calls_of, events_of, parse
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.events import Arguments, CallEnd
from toolcall_proxy.formats.writing import argument_frame, call_frame, turn_frame, write_calls
from toolcall_proxy.parsing.parser import FormatParser
from toolcall_proxy.parsing.recovery import ambiguity

ROOT = Path(__file__).parents[2]
TEXT = {"type": "string"}
TOOLS = {
    "write": {"properties": {"path": TEXT, "content": TEXT, "mode": TEXT}, "required": ["path", "content"]},
    "bash": {"properties": {"command": TEXT}},
    "plot": {"properties": {"size": {"type": "integer"}, "style": {"type": "object"}}},
}
REMOVAL, LISTING = ("bash", {"command": "rm -rf build"}), ("bash", {"command": "ls"})
UNESCAPED = [format for format in FORMATS if format.call[0].body not in ("json", "python")]
every_unescaped = pytest.mark.parametrize("format", UNESCAPED, ids=lambda format: format.name)
every_tagged = pytest.mark.parametrize(
    "format", [format for format in UNESCAPED if format.call[0].body == "tagged"], ids=lambda format: format.name
)


def write(content):
    return "write", {"path": "notes", "content": content}


def turns_with(content):
    """The file comes last, or before another argument and another call."""
    return [write(content)], [("write", {"content": content, "path": "notes"}), LISTING]


def assert_exact(format, content):
    for calls in turns_with(content):
        answer = parse(format, write_calls(format, calls), tools=TOOLS)
        assert (calls_of(answer), answer.content) == (calls, "")


@functools.cache
def own_files():
    listed = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=False).stdout.split()
    paths = [ROOT / name for name in listed] or [path for one in ("proxy", "docs") for path in (ROOT / one).rglob("*")]
    return {
        path: path.read_bytes().decode() for path in paths if path.is_file() and path.suffix not in (".png", ".pyc")
    }


@every_unescaped
@pytest.mark.slow
def test_this_repositorys_files_arrive_exact_or_are_rarely_refused(format):
    files, refused = own_files(), set()
    assert len(files) > 200
    for path, content in files.items():
        for calls in turns_with(content):
            answer = fold(events_of(format, [write_calls(format, calls)], tools=TOOLS))
            if answer.calls or "malformed_call" not in answer.repairs:
                assert (calls_of(answer), answer.content) == (calls, ""), path
            else:
                refused.add(path)
    assert len(refused) <= len(files) / 100, refused


@every_unescaped
def test_a_file_that_shows_calls_arrives_unchanged(format):
    json_call = write_calls(CATALOGUE.find("hermes"), [REMOVAL])
    for example in (write_calls(format, [REMOVAL]), write_calls(format, [write("x"), REMOVAL]), json_call):
        assert_exact(format, f"# Syntax\n\n```\n{example}\n```\n\nNever allow this:\n\n```\n{example}\n```\n")
        assert_exact(format, f"Like so: {example}")


@every_unescaped
def test_a_file_that_shows_only_how_a_call_ends_arrives_unchanged(format):
    ending = write_calls(format, [REMOVAL]).partition("build")[2]
    assert_exact(format, f"A call ends in {ending}\nand then the turn ends too.")


@every_tagged
@pytest.mark.parametrize(
    "content",
    [
        '<config>\n  <parameter name="deploy">true</parameter>\n  <parameter name="mode">a</parameter>\n</config>\n',
        '<function name="f">\n<parameter name="a">x</parameter>\n</function>\n',
        '<function id="1">\n<parameter>x</parameter>\n<param kind="b">y</param>\n</function>\n<end/>',
    ],
)
def test_an_xml_file_arrives_unchanged(format, content):
    assert_exact(format, content)


@every_unescaped
@pytest.mark.parametrize("finish", ["stop", "length"])
def test_a_file_that_breaks_off_after_its_examples_gives_no_call(format, finish):
    example = write_calls(format, [REMOVAL])
    text = write_calls(format, [write(f"One:\n{example}\nTwo:\n{example}\nAnd so on. END")]).partition("END")[0]
    answer = parse(format, text, tools=TOOLS, finish=finish)
    assert (answer.calls, answer.repairs[-1]) == ([], "cut_call" if finish == "length" else "malformed_call")


@every_unescaped
def test_many_calls_after_an_ambiguous_value_all_arrive(format):
    mention = turn_frame(format).around(call_frame(format, "bash")).before
    calls = [write(f"It begins with {mention} always"), *[("bash", {"command": "ls", "extra": "1"})] * 40]
    separators = ["\nAnd then:\n"] * (not format.channels)
    for text in (
        write_calls(format, calls),
        *(one.join(write_calls(format, [c]) for c in calls) for one in separators),
    ):
        assert calls_of(fold(events_of(format, [text], tools=TOOLS))) == calls


@every_tagged
def test_an_opener_in_one_value_does_not_pair_with_a_closer_in_a_required_one(format):
    opener, closer = map(str.strip, argument_frame(format, "other", "string"))
    calls = [("write", {"path": f"a {opener} b", "content": f"c {closer} d"})]
    assert calls_of(parse(format, write_calls(format, calls), tools=TOOLS)) == calls


@pytest.mark.parametrize(
    ("format", "call", "right", "wrong"),
    [
        ("deepseek_v4", write("x"), 'string="true">x</｜DSML｜parameter>', 'string="x" />'),
        ("minimax_m3", ("plot", {"style": {"line": "red", "dot": "blue"}}), "[<line>", "["),
        ("minimax_m3", write("x"), "[</path>", "[</path>]<]minimax[>[</path>"),
        ("gemma4", ("write", {"path": "Old Mill", "mode": "13:30"}), 'Mill<|"|>', "Mill"),
        ("gemma4", write("x"), "content:", 'content:<|"|>'),
        ("kimi_k3", ("plot", {"style": {"line": "red"}}), "<|sep|>{", "{"),
        ("qwen3_xml", ("plot", {"size": 2, "style": {}}), "<parameter=style>\n", ""),
        ("qwen3_xml", write("x"), "\n</parameter>\n<parameter=content>", " <parameter=content>"),
    ],
)
def test_markup_is_not_delivered_as_a_value(format, call, right, wrong):
    text = write_calls(CATALOGUE.find(format), [call]).replace(right, wrong)
    answer = parse(format, text, tools=TOOLS)
    assert (answer.calls, answer.content, answer.repairs[-1]) == ([], text, "malformed_call")


@every_unescaped
def test_ordinary_strings_stream_in_every_call(format):
    parser, text = FormatParser(format, TOOLS), write_calls(format, [LISTING, write("one two END")])
    events = [event for character in text.partition("END")[0] for event in parser.feed(character)]
    assert CallEnd() in events
    assert "".join(event.text for event in events if type(event) is Arguments).endswith("one two ")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["qwen3_xml", "glm47", "gemma4", "minimax_m3", "deepseek_v32"])
def test_the_work_of_choosing_a_reading_grows_linearly(monkeypatch, format):
    def steps_for(count):
        steps.clear()
        rng, call = random.Random(1), write_calls(format, [write("x")])
        pieces = (call[rng.randrange(len(call)) :] + call[: rng.randrange(len(call))] for _ in range(count))
        events_of(format, [write_calls(format, [write("a " + " b ".join(pieces))])], tools=TOOLS)
        return sum(steps)

    def counted(chooser, alive, marker):
        steps.append(len(alive))
        return advance(chooser, alive, marker)

    format, steps, advance = CATALOGUE.find(format), [], ambiguity._Chooser.advance
    monkeypatch.setattr(ambiguity._Chooser, "advance", counted)
    assert 0 < steps_for(400) < 6 * steps_for(100)
