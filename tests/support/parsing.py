"""Runs the parser, and checks the properties that the tests and the fuzzer share."""

import functools
import json
import os

from toolcall_proxy.core.answers import fold, joined
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.events import Arguments, CallAborted, CallEnd, CallStart, Reasoning, Repair, Text
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.formats.definition import fill, lead
from toolcall_proxy.parsing.parser import FormatParser

CATALOGUE = Catalogue()
# One format for each kind of body and of framing keeps the tests quick. `make test-all` sets FORMATS=all.
_REPRESENTATIVE = "hermes llama3_json mistral kimi_k2 gpt_oss pythonic qwen3_xml glm47 deepseek_v32 minimax_m3 gemma4"
FORMATS = [
    format
    for format in CATALOGUE.tool_formats
    if os.environ.get("FORMATS") == "all" or format.name in _REPRESENTATIVE.split()
]
TOOLS = {
    "forecast": {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    "save": {"type": "object", "properties": {"path": {"type": "string"}, "body": {"type": "string"}, "extra": {}}},
    "clock": {"type": "object", "properties": {}},
}


def events_of(format, pieces, *, tools=TOOLS, start=Start.TURN, finish="stop"):
    parser = FormatParser(format, tools, start)
    return joined([event for piece in pieces for event in parser.feed(piece)] + parser.finish(finish))


def records_of(format, text, *, tools=TOOLS, start=Start.TURN, finish="stop"):
    """Returns the calls' records, after checking that there is one for each complete, cut or malformed call."""
    parser = FormatParser(format, tools, start)
    events = parser.feed(text) + parser.finish(finish)
    endings = [event for event in events if event in (CallEnd(), Repair("malformed_call"), Repair("cut_call"))]
    assert [call.status == "complete" for call in parser.calls] == [event == CallEnd() for event in endings]
    assert all(call.status == "complete" for call in parser.calls[:-1])
    return parser.calls


def parse(format, text, **options):
    """Returns the folded answer, after checking that feeding one character at a time gives the same events."""
    format = CATALOGUE.find(format) if isinstance(format, str) else format
    events = events_of(format, [text], **options)
    assert events_of(format, text, **options) == events
    assert_well_formed(events)
    records_of(format, text, **options)
    return fold(events)


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.calls]


def assert_well_formed(events):
    """Calls do not nest or hold prose; a complete one is a strict JSON object, and an aborted one is not."""
    arguments = None
    for event in events:
        match event:
            case CallStart():
                assert arguments is None
                assert event.name
                arguments = ""
            case Arguments():
                arguments += event.text
            case CallEnd():
                assert isinstance(json.loads(arguments.encode(), parse_constant=int), dict)
                arguments = None
            case CallAborted():
                assert not _is_json(arguments)
                arguments = None
            case Text() | Reasoning():
                assert arguments is None
                assert event.text
    assert arguments is None


def remains_of(format):
    """Each closing tag of a call, and the empty wrapper. A channel format's closers end messages instead."""
    pairs = [pair for pair in (format.argument, format.call[0], format.group) if pair and pair.close]
    closers = [fill(pair.close[0], key="city").strip() for pair in pairs]
    if format.channels or not pairs:
        return []
    opener = pairs[-1].open[0]
    empty = [(lead(opener) if "{name}" in opener else opener) + closers[-1]] if lead(opener).endswith(">") else []
    return [text for text in (*closers, *empty) if not text.startswith("`")]


@functools.cache
def fragments(format):
    """Pieces of text which, joined at random, come close to being calls."""
    holes = {"index": 0, "ordinal": 1, "id": "a1b2c3d4e", "type": "string", "is_string": "true"}
    markers = [
        fill(marker, name=name, key=key, **holes)
        for marker in format.markers()
        for name, key in (("forecast", "city"), ("other", "days"))
    ]
    markers += [marker.replace("|", "||").replace("｜", "|") for marker in markers]
    markers += remains_of(format)
    syntax = [
        '{"name": "forecast"',
        ', "arguments": ',
        '{"city": "',
        '"days": 2',
        "forecast(",
        "city=",
        "city:",
        "null",
        "forecast",
        "clock",
        "arguments",
        "days",
        "thought\n",
        "<think",
        "\\d",
        "True",
        "<other>",
        "</other>",
        '\n<invoke name="clock">\n</invoke>',
        "<function=forecast>\n<parameter=city",
        '{"name": "clock"}',
        " | sort",
        "]<]minimax[>[Oslo",
    ]
    punctuation = [
        *"{}[]()\"',;\\ \n`",
        "\n ",
        "\n    ",
        "``",
        "Hm.",
        "\\u00e9",
        "\\ud83c",
        "\n```",
        "```json\n",
        "\n```\n",
        "25.0",
        "<![CDATA[",
        "]]>",
    ]
    return [*dict.fromkeys(filter(None, markers)), *format.examples, *syntax, *punctuation]


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
