"""A damaged call never passes for a well-formed call, which is what verified delivery rests on."""

import random
import re

import pytest

from tests.support.parsing import CATALOGUE, FORMATS, calls_of, events_of, parse
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.events import CallEnd, CallStart, Repair
from toolcall_proxy.formats.writing import write_calls

every_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)

STRING = {"type": "string"}
ROW = {"type": "object", "properties": {"tag": STRING, "size": {"type": "integer"}}}
TOOLS = {
    "save": {"properties": {"path": STRING, "body": STRING, "mode": {"type": "integer"}}},
    "plot": {"properties": {"rows": {"type": "array", "items": ROW}, "title": STRING, "main": ROW}},
    "clock": {"properties": {}},
}
ORDINARY = [
    "notes.txt",
    "25",
    "",
    "two words, then: more",
    "if a > b:\n    return {'k': [1]}\n",
    '<div class="a">\n  <p>Hi<br/></p>\n</div>',
    '<section><table><caption>x</caption></table><input value="1"></section>',
    "/// <summary>Adds.</summary>\nfunction add(a, b) { return a<=b || a|b; }",
    "<project><parameters><value>1</value></parameters></project>",
    "```sh\nls | wc -l\n```",
]
MARKER = re.compile(r"\]<\]minimax\[>\[|<[^<>=\n][^<>\n]{0,70}>|\[[A-Z_]+\]")
NAMES = re.compile(r"\b(?:path|body|mode|rows|title|main|tag|size)\b")


def well_formed_turns(rng):
    def text():
        return rng.choice(ORDINARY)

    def row():
        return {"tag": text(), "size": 3}

    yield [("save", {"path": text(), "body": text(), "mode": 7})]
    yield [("save", {"mode": 7, "body": text()}), ("clock", {}), ("save", {"path": text()})]
    yield [("plot", {"rows": [row(), row()], "main": row(), "title": text()})]


def damaged(text, rng):
    for marker in MARKER.finditer(text):
        if marker[0].replace("\\", "") in "".join(ORDINARY):
            continue
        tag, before, after = marker[0], text[: marker.start()], text[marker.end() :]
        yield from (before + after, before + after.removeprefix("\n"))
        yield from (before + tag * 2 + after, f"{before}{tag}\n{tag}{after}")
        names = {at for name in NAMES.finditer(tag) for at in range(*name.span())}
        places = [at for at in range(len(tag)) if at not in names]  # A misspelt key goes out as it was written.
        for at in {0, len(tag) - 1, *rng.choices(places, k=2)}:
            yield before + tag[:at] + tag[at + 1 :] + after
        at = rng.choice(places)
        yield before + tag[:at] + "x" + tag[at + 1 :] + after


def trusted(events):
    """The complete calls that are not ambiguous and have an offered name."""
    ambiguities = []
    for event in events:
        if isinstance(event, CallStart):
            ambiguous = False
        elif event == Repair("doubtful_value"):
            ambiguous = True
        elif isinstance(event, CallEnd):
            ambiguities.append(ambiguous)
    return [
        call
        for call, is_ambiguous in zip(calls_of(fold(events)), ambiguities, strict=True)
        if not is_ambiguous and call[0] in TOOLS
    ]


@every_format
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_one_damaged_marker_never_gives_a_wrong_call_that_is_trusted(format, seed):
    rng = random.Random(f"{format.name}{seed}")
    for calls in well_formed_turns(rng):
        for text in damaged(write_calls(format, calls), rng):
            assert [call for call in trusted(events_of(format, [text], tools=TOOLS)) if call not in calls] == [], repr(
                text
            )


@every_format
def test_ordinary_values_are_not_ambiguous(format):
    calls = [("save", {"body": value, "path": value}) for value in ORDINARY]
    answer = parse(format, write_calls(format, calls), tools=TOOLS)
    assert (calls_of(answer), answer.repairs) == (calls, [])


@pytest.mark.parametrize(
    ("format", "value"),
    [
        ("glm47", "a lone </arg_key> here"),
        ("qwen3_xml", "text\n</paramter>"),
        ("qwen3_xml", "a <tool_call> b"),
        ("gemma4", "a}<tool_call|>"),
        ("minimax_m3", "a]<]minimax[>[b"),
        ("kimi_k3", "a<|sep|>"),
    ],
)
def test_a_value_with_a_marker_is_exact_and_ambiguous(format, value):
    calls = [("save", {"body": value})]
    answer = parse(format, write_calls(CATALOGUE.find(format), calls), tools=TOOLS)
    assert (calls_of(answer), answer.repairs) == (calls, ["doubtful_value"])
