"""What the parser tells the server besides events: the places of calls and faults, and how much text it holds."""

import pytest

from tests.support.parsing import CATALOGUE, FORMATS, TOOLS, calls_of, parse, records_of
from toolcall_proxy.core.events import Arguments, CallEnd, CallStart, Repair
from toolcall_proxy.formats.writing import write_calls
from toolcall_proxy.parsing.parser import FormatParser

CLOCK = '{"name": "clock", "arguments": {}}'
HERMES = '<tool_call>{"name": "save", "arguments": %s}</tool_call>'
QWEN = "<tool_call><function=save>%s</function></tool_call>"
GEMMA = "<|tool_call>call:save%s<tool_call|>"


def fed(format, text, **options):
    parser = FormatParser(CATALOGUE.find(format), TOOLS, **options)
    return parser, parser.feed(text)


@pytest.mark.parametrize(
    ("format", "marked"),
    [
        ("hermes", HERMES % r'{"path": "a", "body": "«a\n\\ »\d"}'),
        ("hermes", HERMES.replace(" %s", "«%s»") % r' "{\"body\": \"\\bword\"}"'),
        ("qwen3_xml", QWEN % "<parameter=body>«Use »</function> here</parameter>"),
        ("qwen3_xml", QWEN % "<parameter=body>«»</paramter>a</parameter>"),
        ("qwen3_xml", QWEN % f"<parameter=body>«{'a' * 50}»</paramter></parameter>"),
        ("qwen3_xml", QWEN % f"<parameter=body>«{'a' * 500}»</paramter></parameter>"),
        ("qwen3_xml", QWEN % "<parameter=body>«a»\n<parameter=path>b</parameter>"),
        ("qwen3_xml", QWEN % "<parameter=path>a</parameter>«»<parameter=body b</parameter>"),
        ("minicpm5", '<function name="save"><param name="body"><![CDATA[«a»<![CDATA[b]]></param></function>'),
        ("gemma4", GEMMA % '{body: «»text<|"|>}'),
        ("gemma4", GEMMA % "{extra:[{a:1}«»{a:2}]}"),
    ],
)
def test_an_ambiguity_has_the_start_of_its_value_and_its_own_place(format, marked):
    text = marked.replace("«", "").replace("»", "")
    (record,) = records_of(CATALOGUE.find(format), text)
    assert record.ambiguities == [(marked.index("«"), marked.index("»") - 1)]


def test_calls_in_one_list_share_their_opener_and_syntax():
    text = f"<tool_call>[{CLOCK}, {CLOCK}]</tool_call><tool_call>{CLOCK}</tool_call>"
    records = records_of(format := CATALOGUE.find("hermes"), text)
    assert [(record.continues_list, record.syntax) for record in records] == [
        (continues, format.call[0]) for continues in (False, True, False)
    ]
    assert [text[record.start : record.end] for record in records] == [
        f"<tool_call>[{CLOCK},",
        f" {CLOCK}]</tool_call>",
        f"<tool_call>{CLOCK}</tool_call>",
    ]


@pytest.mark.parametrize(("body", "kind"), [('{"body": "a"}', "json"), ("<parameter=body>a</parameter>", "tagged")])
def test_a_record_has_the_kind_of_body_that_was_written(body, kind):
    (record,) = records_of(CATALOGUE.find("qwen3_xml"), QWEN % body)
    assert (record.syntax.body, (QWEN % body)[record.body :].startswith(body)) == (kind, True)


@pytest.mark.parametrize(
    ("name", "respell_names", "given", "repairs"),
    [("Clock", True, "clock", [Repair("respelled_name")]), ("Clock", False, "Clock", []), ("clock", True, "clock", [])],
)
def test_a_name_is_respelled_only_on_request(name, respell_names, given, repairs):
    parser, events = fed("hermes", f'<tool_call>{{"name": "{name}"}}</tool_call>.', respell_names=respell_names)
    assert [event for event in events if type(event) in (CallStart, Repair)] == [CallStart(given), *repairs]
    assert parser.calls[0].respelled == bool(repairs)


def test_the_places_of_reasoning_and_of_the_first_call():
    text = f"<think>Hm.</think>One. <tool_call>{CLOCK}</tool_call> Two. <tool_call>{CLOCK}</tool_call>"
    parser, _ = fed("hermes", text[:9])
    assert (parser.reasoning, parser.reasoning_spans) == (True, [(7, None)])
    parser.feed(text[9:])
    assert (parser.reasoning, parser.reasoning_spans, parser.calls_start) == (False, [(7, 10)], text.index("<tool"))


@pytest.mark.parametrize(
    ("format", "decided", "undecided"),
    [
        ("hermes", "One <b> and `code` ", ""),
        ("hermes", "One ", "<tool_c"),
        ("hermes", "One", "<|im_e"),
        ("hermes", "One", "<|im_end|>\n"),
        ("hermes", "<think>Hm", "</thi"),
        ("glm47", "One.\nTwo", ""),
        ("glm47", "One.\n", "fore"),
        ("glm47", "One.\nforeign", ""),
        ("llama3_json", 'One.\n{"key": 1', ""),
        ("pythonic", "One [two", ""),
    ],
)
def test_only_what_may_become_markup_is_undecided(format, decided, undecided):
    parser, _ = fed(format, decided + undecided)
    assert parser.undecided == parser.held == len(undecided)


@pytest.mark.parametrize(("spaces", "held"), [(1000, 0), (1001, 1001)])
def test_held_whitespace_counts_only_if_it_is_unusually_long(spaces, held):
    parser, _ = fed("hermes", "One" + " " * (spaces - 1))
    parser.feed(" ")
    assert parser.held == held


@pytest.mark.parametrize("format", [one for one in FORMATS if not one.call[0].bare], ids=lambda format: format.name)
def test_a_well_formed_call_is_complete_before_the_next_one_is(format):
    extra = {"extra": {"a": ["x", {"b": "y"}], "c": "z"}}
    calls = [
        ("save", {"body": "a"} | extra | {"path": "b"}),
        ("save", extra),
        ("forecast", {"city": "Oslo", "days": 2}),
    ]
    text = write_calls(format, calls)
    _, events = fed(format.name, text[: text.index("Oslo")])
    assert [event for event in events if type(event) in (CallEnd, Repair)] == [CallEnd()] * 2


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", f"<tool_call>[{CLOCK}, {CLOCK}]</tool_call>"),
        ("hermes", f"<tool_call>\n```json\n{CLOCK}\n```\n</tool_call>"),
        ("hermes", f"<tool_call><tool_call>{CLOCK}</tool_call>"),
        ("hermes", HERMES % r'{"body": "\ud83c\udf89"}}'),
        ("lfm2", "<|tool_call_start|>[clock(), save(body='''\\N{BULLET}''')]<|tool_call_end|>"),
        ("qwen3_xml", "<tool_call><function=clock></parameter></function></tool_call>"),
        ("qwen3_xml", "<tool_call><function=<function=clock></function></tool_call>"),
        ("qwen3_xml", QWEN % "<parameter=body>Use </parameter> here</parameter><parameter=path>a</parameter>"),
        ("gemma4", GEMMA % '{extra:[1,{a:<|"|>b<|"|>}]}'),
    ],
)
def test_wherever_the_length_limit_falls_a_repairable_call_is_cut_and_not_malformed(format, text):
    calls = calls_of(parse(format, text))
    assert calls
    for end in range(text.index(">") + 1, len(text)):
        answer = parse(format, text[:end], finish="length")
        assert "malformed_call" not in answer.repairs, text[:end]
        assert calls_of(answer) == calls[: len(answer.calls)], text[:end]


@pytest.mark.parametrize(
    ("format", "opening", "escape"),
    [
        *(("hermes", HERMES.partition("%s")[0] + '{"body": "', escape) for escape in "bfd"),
        *(("pythonic", "[save(body='", escape) for escape in "abfvd"),
    ],
)
def test_a_string_streams_up_to_an_escape_that_may_have_been_meant_literally(format, opening, escape):
    _, events = fed(format, f"{opening}one\\n two\\{escape} three\\n four")
    assert "".join(event.text for event in events if type(event) is Arguments).endswith(r'"one\n two')


@pytest.mark.parametrize("format", [one for one in FORMATS if one.call[0].has_tags], ids=lambda format: format.name)
def test_the_body_of_a_call_without_arguments_begins_after_its_name(format):
    (record,) = records_of(format, text := write_calls(format, [("clock", {})]))
    assert text.rindex("clock") < record.body < record.end
