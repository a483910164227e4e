"""The rules of docs/internals/parser.md, one example or more each."""

import pytest

from tests.support.parsing import CATALOGUE, TOOLS, calls_of, events_of, parse
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.events import Arguments, CallAborted, CallStart, Finish, Repair, Text
from toolcall_proxy.parsing.parser import FormatParser, start_of

OSLO = [("forecast", {"city": "Oslo"})]
JSON = '{"name": "forecast", "arguments": {"city": "Oslo"}}'
HERMES = f"<tool_call>\n{JSON}\n</tool_call>"
INVOKE = '<｜DSML｜invoke name="forecast">\n<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
SECTION = "<｜DSML｜tool_calls>\n{}</｜DSML｜tool_calls>".format


def qwen(name="forecast", **arguments):
    body = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in (arguments or {"city": "Oslo"}).items()
    )
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", "A lone <tool_call> is text, and so is <tool_"),
        ("hermes", "<tool_call>\nno call\n</tool_call>"),
        ("hermes", '<tool_call>{"name": "forecast", "arguments": {"city": "Oslo"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "forecast", "city": "Oslo"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "forecast", "arguments": {"days": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "forecast", "arguments": {"city": "\\ud83c"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"extra": ' + "[" * 500 + "]" * 500 + "}}</tool_call>"),
        ("hermes", f"<tool_call>\n```json\n{JSON}\n</tool_call>"),
        ("hermes", JSON),
        ("hermes", f"Like so:\n```xml\n{HERMES}\n```\nSee?"),
        ("hermes", f"~~~\n```\n{HERMES}\n~~~"),
        ("hermes", "Later <think>tags</think> are text, as is <|im_end|> here."),
        ("hermes", "\n  \n"),
        ("qwen3_xml", "Wrap calls in <tool_call></tool_call> tags."),
        ("qwen3_xml", "<function=unknown>\n</function>"),
        ("qwen3_xml", "It is called with <function=clock>"),
        ("qwen3_xml", "<tool_call>\n<function=save>\n<parameter=body>\nsee <function=clock></function> and so"),
        ("glm47", "Use <tool_call> and </tool_call>, or <tool_call>...</tool_call>, or <tool_call>this"),
        ("deepseek_v4", "It opens with <｜DSML｜tool_calls>, and ends with </｜DSML｜tool_calls>."),
        ("llama3_json", '{"name": "Bob", "parameters": {}}'),
        ("pythonic", "[forecast](http://example.com) and [1, 2]"),
        ("xlam", '```json\n[{"name": "Bob"}]\n```'),
    ],
)
def test_what_is_not_a_call_comes_back_verbatim(format, text):
    answer = parse(format, text)
    assert (answer.content, answer.calls, answer.finish.reason) == (text, [], "stop")


@pytest.mark.parametrize(
    ("format", "text", "repair"),
    [
        ("hermes", f"<tool_call>{JSON}", "missing_call_closer"),
        ("hermes", HERMES + "\n</tool_call>", "repeated_closer"),
        ("hermes", f"<tool_call>\n```\n{JSON}\n```\n</tool_call>", "fenced_call"),
        ("hermes", '<tool_call>{"name": "forecast", "arguments": {"city": "Oslo",},}</tool_call>', "trailing_comma"),
        (
            "hermes",
            '<tool_call>{"name": "forecast", "arguments": "{\\"city\\": \\"Oslo\\"}"}</tool_call>',
            "encoded_arguments",
        ),
        (
            "hermes",
            '<tool_call>{"parameters": {"city": "X", "city": "Oslo"}, "name": "forecast"}</tool_call>',
            "repeated_key",
        ),
        ("qwen3_xml", qwen().removeprefix("<tool_call>\n"), "bare_call"),
        ("qwen3_xml", qwen().replace("</parameter>\n", ""), "missing_value_closer"),
        ("qwen3_xml", qwen().replace("\n</parameter>\n</function>\n", "</function>"), "missing_value_closer"),
        ("qwen3_xml", qwen().replace("</parameter>\n", "</parameter>\n" * 3), "repeated_closer"),
        ("qwen3_xml", qwen().replace("</function>\n", ""), "missing_call_closer"),
        ("deepseek_v4", SECTION(f"um\n{INVOKE}er\n"), "dropped_noise"),
        ("deepseek_v4", INVOKE, "bare_call"),
    ],
)
def test_malformed_output_with_one_reading_is_repaired_and_named(format, text, repair):
    answer = parse(format, text)
    assert (calls_of(answer), answer.content, set(answer.repairs) - {"doubtful_value"}) == (OSLO, "", {repair})


@pytest.mark.parametrize(
    ("format", "good", "bad", "frame"),
    [
        ("hermes", HERMES, '<tool_call>\n{"name": "save", "arguments": {"body": "no end}}\n</tool_call>', "{}".format),
        ("hermes", HERMES, '<tool_call>\n{"name": "copy", "arguments": oops}\n</tool_call>', "{}".format),
        ("deepseek_v4", INVOKE, '<｜DSML｜invoke name="save">\noops</｜DSML｜invoke>', SECTION),
        ("deepseek_v4", INVOKE, '<｜DSML｜invoke name="copy">\noops</｜DSML｜invoke>', SECTION),
    ],
)
def test_all_from_a_malformed_call_on_is_content_and_the_calls_before_it_stay(format, good, bad, frame):
    answer = parse(format, frame(bad + good))
    assert (answer.calls, answer.content, answer.repairs[-1]) == ([], frame(bad + good), "malformed_call")
    text = frame(good + bad + good)
    answer = parse(format, text)
    assert (calls_of(answer), answer.content.strip()) == (OSLO, text[text.index(bad) :])


def test_a_wrapper_that_holds_no_call_spares_its_siblings():
    no_call = "<tool_call>{oops}</tool_call>"
    for text in (no_call + HERMES, HERMES + no_call):
        answer = parse("hermes", text)
        assert (calls_of(answer), answer.content.strip(), answer.repairs) == (OSLO, no_call, [])


def test_whitespace_around_reasoning_and_calls_is_the_templates():
    answer = parse(
        "qwen3_xml", f"\n<think>\n Hm. \n</think>\n</think>\n\n One.\n\n{qwen()}\n \n{qwen()}\nTwo.\n<|im_end|>"
    )
    assert (answer.reasoning, answer.content, len(answer.calls)) == (" Hm. ", " One.\nTwo.\n", 2)


def test_text_after_a_section_that_never_closes_is_kept():
    answer = parse("deepseek_v4", f"<｜DSML｜tool_calls>\n{INVOKE}That is all.")
    assert (calls_of(answer), answer.content) == (OSLO, "That is all.")


def test_a_call_after_a_code_block_that_never_closes_is_real():
    answer = parse("qwen3_xml", "```py\nx = 1\n" + qwen("save", body="```\ncode\n```"))
    assert (answer.content, calls_of(answer)) == ("```py\nx = 1", [("save", {"body": "```\ncode\n```"})])


@pytest.mark.parametrize("ending", ["", "\n</think>\n"])
def test_a_call_that_ends_open_reasoning_is_real(ending):
    answer = parse("qwen3_xml", f"Hm.\n{qwen()}\n{qwen()}{ending}", start=Start.REASONING)
    assert (answer.reasoning, answer.content, calls_of(answer)) == ("Hm.", "", OSLO * 2)


@pytest.mark.parametrize(
    "inner_call", [qwen("clock"), qwen("clock") + "\nNo.", "<tool_call>\n<function=save>\n<parameter=body>\nNo."]
)
def test_a_call_inside_reasoning_stays_reasoning(inner_call):
    answer = parse("qwen3_xml", f"{inner_call}\n</think>\n{qwen()}", start=Start.REASONING)
    assert (answer.reasoning, answer.content, calls_of(answer)) == (inner_call, "", OSLO)


def test_with_no_tools_nothing_is_a_call():
    answer = parse("hermes", f"<think>Hm.</think>{HERMES}", tools={})
    assert (answer.reasoning, answer.content, answer.calls) == ("Hm.", HERMES, [])


def test_a_wrapped_call_keeps_a_name_that_was_not_offered():
    assert calls_of(parse("qwen3_xml", qwen("Fore_Cast"))) == [("Fore_Cast", {"city": "Oslo"})]


@pytest.mark.parametrize("tail", ["<tool_call>", "<tool_call>\n<func", qwen()[:-24], qwen()[:-35]])
def test_the_length_limit_cuts_only_the_unclosed_call(tail):
    answer = parse("qwen3_xml", f"{qwen()}\n{tail}", finish="length")
    assert (calls_of(answer), answer.content, answer.repairs, answer.finish.reason) == (
        OSLO,
        "",
        ["cut_call"],
        "length",
    )


def test_a_call_that_breaks_keeps_its_json_open_and_becomes_text():
    text = '<tool_call>{"name": "save", "arguments": {"body": "a"} oops'
    assert events_of(CATALOGUE.find("hermes"), [text]) == [
        CallStart("save"),
        Arguments('{"body": "a"'),
        CallAborted(cut=False),
        Repair("malformed_call"),
        Text(text),
        Finish("stop"),
    ]


@pytest.mark.parametrize(
    "body",
    [
        "",
        "\n\tindented\r\n\n",
        "a </parameter> b </function> c <parameter=path> d </tool_call>",
        "ends in </parameter>",
        "line\n</function>\nline\n</tool_call>\nline",
        "line\n<parameter=undeclared>\nline",
        "&amp; \\n </think>",
    ],
)
def test_tagged_strings_are_exact(body):
    assert calls_of(parse("qwen3_xml", qwen("save", body=body))) == [("save", {"body": body})]


def test_json_arguments_keep_their_bytes():
    arguments = '{ "a" :1.50,\n\t"b": "\\u00e9\\/", "c": [ 1e3 , 12345678901234567890123 ] }'
    assert (
        parse("hermes", f'<tool_call>{{"name": "save", "arguments": {arguments}}}</tool_call>').calls[0].arguments
        == arguments
    )


def test_python_escapes_are_decoded():
    answer = parse("pythonic", r"""[save(body='\x41\N{BULLET}\101\'\d', extra=(1_000, .5, None, {1: '''a'b'''}))]""")
    assert calls_of(answer) == [("save", {"body": "A•A'\\d", "extra": [1000, 0.5, None, {"1": "a'b"}]})]


LOOP = {"$ref": "#/properties/x"}


@pytest.mark.parametrize(
    ("schema", "text", "json"),
    [
        ({"type": "string"}, "007", '"007"'),
        ({"type": "str"}, '{"a": 1}', '"{\\"a\\": 1}"'),
        ({"type": "int"}, "25.0", "25"),
        ({"type": "integer"}, "9007199254740993", "9007199254740993"),
        ({"type": "integer"}, "2.5", '"2.5"'),
        ({"type": "integer"}, "1e999999999", '"1e999999999"'),
        ({"type": "number"}, "inf", '"inf"'),
        ({"type": "bool"}, "True", "true"),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": ["string", "null"]}, '"quoted"', '"\\"quoted\\""'),
        ({"enum": ["1", 2]}, "1", '"1"'),
        ({"enum": ["1", 2]}, "2", "2"),
        ({"const": True}, "true", "true"),
        ({"oneOf": [{"type": "array"}, {"type": "string"}]}, "['a']", '["a"]'),
        ({"allOf": [{"type": ["integer", "string"]}, {"type": "string"}]}, "5", '"5"'),
        ({"$ref": "#/$defs/count"}, "5", "5"),
        ({"anyOf": [LOOP]}, "5", '"5"'),
        ({}, "5", '"5"'),
        ({}, "[5]", "[5]"),
    ],
)
def test_untyped_values_take_their_type_from_the_schema(schema, text, json):
    tools = {"f": {"properties": {"x": schema}, "$defs": {"count": {"type": "integer"}}}}
    assert parse("qwen3_xml", qwen("f", x=text), tools=tools).calls[0].arguments == f'{{"x": {json}}}'


@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": ["string", "null", "integer"]}, {}])
@pytest.mark.parametrize(
    ("format", "opening"),
    [
        ("qwen3_xml", "<tool_call><function=f><parameter=x>"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": "'),
    ],
)
def test_a_string_streams_before_its_end(format, opening, schema):
    parser = FormatParser(CATALOGUE.find(format), {"f": {"properties": {"x": schema}}})
    parser.feed(opening + "nu")
    assert "".join(event.text for event in parser.feed("mber") + parser.feed(" one")).endswith("mber one")


def test_the_answers_wrapper_is_dropped_but_not_a_mention_of_it():
    answer = parse(
        "ernie_x1", "Hm.\n</think>\n\n<response>\nEnd with </response> always.\n</response>\n", start=Start.REASONING
    )
    assert (answer.reasoning, answer.content) == ("Hm.", "End with </response> always.")


def test_channels_may_reason_twice_and_hide_built_in_tools():
    messages = [
        "analysis<|message|>One.",
        "analysis to=python<|message|>1+1",
        "analysis<|message|> Two.",
        "final<|message|>2",
    ]
    answer = parse("gpt_oss", "<|end|><|start|>assistant".join(f"<|channel|>{text}" for text in messages))
    assert (answer.reasoning, answer.content, answer.repairs) == ("One. Two.", "2", ["hidden_message"])


@pytest.mark.parametrize(
    ("prompt", "continued", "start"),
    [
        ("user: <think> assistant\n", "", Start.TURN),
        ("assistant\n<think>\n", "", Start.REASONING),
        ("assistant\n<think>\n\n</think>\n\n", "", Start.AFTER_REASONING),
        ("assistant\n<think>\nLet me", "Let me", Start.REASONING),
        ("assistant\n<think>Hm</think>So", "<think>Hm</think>So", Start.MIDWAY),
        ("assistant\nThe tag is <think>", "The tag is <think>", Start.MIDWAY),
    ],
)
def test_the_first_state_is_read_from_the_prompts_end(prompt, continued, start):
    assert start_of(CATALOGUE.find("hermes"), prompt, continued) is start


def test_a_marker_with_a_hole_is_found_at_the_prompts_end():
    assert start_of(CATALOGUE.find("hy_v3"), "<think:x1>") is Start.REASONING
    assert start_of(CATALOGUE.find("hy_v3"), "<think:x1></think:x1>\n") is Start.AFTER_REASONING


def test_held_counts_whitespace_that_may_be_the_templates():
    parser = FormatParser(CATALOGUE.find("hermes"), TOOLS)
    parser.feed("Text" + "\n" * 5000)
    assert parser.held == 5000
    parser.feed("more")
    assert parser.held == 0


def test_a_wide_union_is_worked_out_once_and_still_types_its_values():
    class Counted(list):
        passes = 0

        def __iter__(self):
            Counted.passes += 1
            return super().__iter__()

    wide = {"anyOf": [{"$ref": "#/$defs/e"}] * 400}
    tools = {"f": {"properties": {"x": wide}, "$defs": {"e": {"enum": Counted([1] * 20000)}}}}
    answer = fold(events_of(CATALOGUE.find("qwen3_xml"), [qwen("f", x=1) * 50], tools=tools))
    assert calls_of(answer) == [("f", {"x": 1})] * 50
    assert Counted.passes <= 2


def test_past_the_budget_for_schemas_only_plain_types_are_known():
    costly = {f"key{at}": {"enum": [*range(10000)]} for at in range(10)}
    tools = {"f": {"properties": costly | {"plain": {"type": "integer"}}}}
    [(_, arguments)] = calls_of(parse("qwen3_xml", qwen("f", **dict.fromkeys([*costly, "plain"], 1)), tools=tools))
    assert (arguments["key0"], arguments["key9"], arguments["plain"]) == (1, "1", 1)


def test_held_counts_only_what_may_be_given_back():
    parser = FormatParser(CATALOGUE.find("hermes"), TOOLS)
    parser.feed("x" * 500)
    assert parser.held == 0
    parser.feed(opening := '<tool_call>{"name": "save", "arguments": {"body": "' + "y" * 500)
    assert parser.held == len(opening)


@pytest.mark.parametrize("format", ["kimi_k3", "minimax_m3"])
def test_an_arguments_opener_that_was_cut_is_not_taken_for_the_next_call(format):
    text = CATALOGUE.find(format).examples[0]
    assert parse(format, text[: text.index("days")], finish="length").calls == []


@pytest.mark.parametrize(
    ("format", "text", "finish", "name"),
    [
        ("qwen3_xml", "<tool_call>\n<function=unknown>\n</tool_call>", "stop", "unknown"),
        ("qwen3_xml", "<function=clock>\n</tool_call>", "stop", "clock"),
        ("llama3_json", '{"name": "clock", "parameters": {}};', "stop", "clock"),
        ("gpt_oss", "<|channel|>commentary to=functions.clock<|message|>{}<|call|>", "length", "clock"),
    ],
)
def test_any_of_its_closers_ends_a_call_with_no_arguments(format, text, finish, name):
    answer = parse(format, text, finish=finish)
    assert (calls_of(answer), answer.content) == ([(name, {})], "")
