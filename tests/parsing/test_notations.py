"""Each notation's spellings, with the exact JSON and the exact repairs that they give."""

import pytest

from tests.support.parsing import TOOLS, calls_of, parse

FRAMES = {
    "hermes": '<tool_call>{"name": "save", "arguments": %s}</tool_call>',
    "lfm2": "<|tool_call_start|>[save(%s)]<|tool_call_end|>",
    "gemma4": "<|tool_call>call:save%s<tool_call|>",
    "qwen3_xml": "<tool_call><function=save>%s</function></tool_call>",
    "glm47": "<tool_call>save%s</tool_call>",
    "minicpm5": '<function name="save">%s</function>',
    "minimax_m3": '^<tool_call>^<invoke name="save">%s^</invoke>^</tool_call>',
}


def parsed(format, body):
    """In a body, `~` stands for Gemma's quote, and `^` for the token that MiniMax writes before each tag."""
    return parse(format, (FRAMES[format] % body).replace("~", '<|"|>').replace("^", "]<]minimax[>["))


READABLE = {
    "hermes": [
        ("null", "{}", ""),
        ("None", "{}", "python_literal"),
        ('""', "{}", "encoded_arguments"),
        ('" {} "', "{}", "encoded_arguments"),
        (r'''"{'body': True,}"''', '{"body": true}', "encoded_arguments python_literal trailing_comma"),
        (r'''"{\"body\": \"\\bword\"}"''', r'{"body": "\bword"}', "encoded_arguments doubtful_value"),
        (r'''"{\"arguments\": {\"body\": 1}}"''', '{"body": 1}', "encoded_arguments wrapped_arguments"),
        ('{"body": "a\tb"}', r'{"body": "a\tb"}', "raw_control_character"),
        (r'{"body": "a\f \ud83c\udf89 \u0008"}', r'{"body": "a\f \ud83c\udf89 \u0008"}', ""),
        (r'{"body": "a\f\n b"}', r'{"body": "a\f\n b"}', ""),
        (r'{"body": "\d \w"}', r'{"body": "\\d \\w"}', "unknown_escape"),
        (r'{"body": "\d\\"}', r'{"body": "\\d\\"}', "unknown_escape doubtful_value"),
        (r"""{"body": "it\'s"}""", r"""{"body": "it\\'s"}""", "unknown_escape doubtful_value"),
        ("""{'body': 'say "hi"'}""", r'{"body": "say \"hi\""}', "python_literal"),
        (r"""{'path': 'a', "body": "it\'s"}""", """{"path": "a", "body": "it's"}""", "python_literal"),
        ('{"body": """a "b"\n"""}', r'{"body": "a \"b\"\n"}', "python_literal"),
        ("""{"body": '''it's'''}""", """{"body": "it's"}""", "python_literal"),
        ('{"body": "", "path": ""}', '{"body": "", "path": ""}', ""),
        ('{"extra": (1, (), (2,), True)}', '{"extra": [1, [], [2], true]}', "python_literal trailing_comma"),
        ('{"extra": [1, ]}', '{"extra": [1 ]}', "trailing_comma"),
        ('{"extra": {"a": 1, "a": 2}}', '{"extra": {"a": 1, "a": 2}}', ""),
        ('{"extra": ' + "[" * 99 + "]" * 99 + "}", '{"extra": ' + "[" * 99 + "]" * 99 + "}", ""),
        ('{"b\\u006fdy": 1}', '{"b\\u006fdy": 1}', ""),
        ('{" body ": 1, " other ": 2}', '{"body": 1, " other ": 2}', "padded_key"),
        ('{"name": "save", "arguments": {"body": 1}}', '{"body": 1}', "wrapped_arguments"),
        ('{"name": "other", "arguments": {"body": 1}}', '{"name": "other", "arguments": {"body": 1}}', ""),
        (r'{"arguments": " {\"body\": 1} "}', '{"body": 1}', "wrapped_arguments"),
        ('{"arguments": {}}', "{}", "wrapped_arguments"),
        ('{"arguments": {"other": 1}}', '{"arguments": {"other": 1}}', ""),
        ('{"arguments": [1]}', '{"arguments": [1]}', ""),
    ],
    "lfm2": [
        ("", "{}", ""),
        ("body = 'a' , extra=[1,],", '{"body": "a" , "extra":[1]}', ""),
        ("extra={1: (True, None), 'b': -0x10}", '{"extra":{"1": [true, null], "b": -16}}', ""),
        ("extra=[1., +2, 1_0.5e1, 0b11]", '{"extra":[1.0, 2, 105.0, 3]}', ""),
        (r"body='\U0001F389\u00e9\t\0 \"\\'", '{"body":"🎉\\u00e9\\t\\u0000 \\"\\\\"}', ""),
        ("body='a\\\nb'", '{"body":"ab"}', ""),
        (r"body='\d'", r'{"body":"\\d"}', ""),
        (r"body='\d\1'", r'{"body":"\\d\u0001"}', "doubtful_value"),
        (r"body='\a.\v.'", r'{"body":"\u0007.\u000b."}', ""),
        (r"body='\alpha'", r'{"body":"\u0007lpha"}', "doubtful_value"),
        ('body="""a"b"""', r'{"body":"a\"b"}', ""),
    ],
    "gemma4": [
        ("{}", "{}", ""),
        ('{body:~a\\n"~}', r'{"body":"a\\n\""}', ""),
        ("{body:'a',path:\"b\"}", '{"body":"a","path":"b"}', ""),
        ('{~body~:~a~,"path":~b~}', '{"body":"a","path":"b"}', ""),
        (
            "{body:~a~,extra:{a b:[~c~,1,{d:~e~}],f:null},path:~g~}",
            '{"body":"a","extra":{"a b":["c",1,{"d":"e"}],"f":null},"path":"g"}',
            "",
        ),
        ("{body=~a~}", '{"body":"a"}', "loose_punctuation"),
        ("(body:~a~)", '{"body":"a"}', "loose_punctuation"),
        ("({body:~a~})", '{"body":"a"}', "loose_punctuation"),
        ("{extra:1 body:~a~}", '{"extra":1, "body":"a"}', "loose_punctuation"),
        ("{body:~a~path:~b~}", '{"body":"a","path":"b"}', "loose_punctuation"),
        ("{extra:[{a:1}{a:2}]}", '{"extra":[{"a":1},{"a":2}]}', "loose_punctuation doubtful_value"),
        ("{body: some text~}", '{"body": "some text"}', "missing_quote doubtful_value"),
        ("{body:5~}", '{"body":"5"}', "missing_quote doubtful_value"),
        ("{path:~a~,body:text~}", '{"path":"a","body":"text"}', "missing_quote doubtful_value"),
        ("{body:~a ~b~ c~,path:~d~}", '{"body":"a <|\\"|>b<|\\"|> c","path":"d"}', "doubtful_value"),
        (
            "{extra:[{a:~x ~y~ z~},{a:~w~}],path:~d~}",
            '{"extra":[{"a":"x <|\\"|>y<|\\"|> z"},{"a":"w"}],"path":"d"}',
            "doubtful_value",
        ),
        ("{body:~a~,other:~b~}", '{"body":"a","other":"b"}', ""),
        ("{body:~a~,body:~b~}", '{"body":"b"}', "repeated_key"),
    ],
    "qwen3_xml": [
        ("", "{}", ""),
        ("<parameter=body>\n\na\n\n</parameter>", r'{"body": "\na\n"}', ""),
        ("<parameter= body >a</parameter>", '{"body": "a"}', "padded_key"),
        ("<parameter=body>a</parameter><parameter=other>b</parameter>", '{"body": "a", "other": "b"}', ""),
        ("<parameter=body\na</parameter>", '{"body": "a"}', "missing_key_opener doubtful_value"),
        ("<parameter=body a</parameter>", '{"body": "a"}', "missing_key_opener doubtful_value"),
        (
            "<parameter=path>\na\n</parameter>\nbody>\nb\n</parameter>",
            '{"path": "a", "body": "b"}',
            "missing_key_opener doubtful_value",
        ),
        ("<parameter=body a>b</parameter>", '{"body a": "b"}', "doubtful_value"),
        ("<parameter=bodya b>c</parameter>", '{"bodya b": "c"}', "doubtful_value"),
        ("<parameter=other a>b</parameter>", '{"other a": "b"}', ""),
        ("<parameter=body>a</paramter></parameter>", '{"body": "a</paramter>"}', "doubtful_value"),
        ("<parameter=body>a</paramter> b</parameter>", '{"body": "a</paramter> b"}', ""),
        (
            "<parameter=body>" + "a" * 200 + "</parametre></parameter>",
            '{"body": "' + "a" * 200 + '</parametre>"}',
            "doubtful_value",
        ),
        (
            "<parameter=body><parameter id=1>a</parameter></parameter>",
            '{"body": "<parameter id=1>a</parameter>"}',
            "doubtful_value",
        ),
        (
            "<parameter=body>\na\n<parameter=path>\nb\n</parameter>",
            '{"body": "a", "path": "b"}',
            "doubtful_value missing_value_closer",
        ),
        ("<parameter=body>a</parameter>}", '{"body": "a"}', "stray_closer"),
        ('<parameter=arguments>{"body": "a"}</parameter>', '{"body": "a"}', "wrapped_arguments"),
        ('{"body": "a"}', '{"body": "a"}', "json_body"),
        ('```json\n{"body": "a"}\n```', '{"body": "a"}', "fenced_call json_body"),
    ],
    "glm47": [
        ("", "{}", ""),
        ("<arg_key>body</arg_key><arg_value>\na\n</arg_value>", r'{"body": "\na\n"}', ""),
        (
            "<arg_key>body</arg_key><arg_value>a<arg_key>path</arg_key><arg_value>b</arg_value>",
            '{"body": "a", "path": "b"}',
            "doubtful_value missing_value_closer",
        ),
        (
            "<arg_key>body</arg_key><arg_value>a\nb<arg_key>path</arg_key><arg_value>c</arg_value>",
            r'{"body": "a\nb", "path": "c"}',
            "doubtful_value missing_value_closer",
        ),
        ("<arg_key>body</arg_key><arg_value><arg_valu>a</arg_value>", '{"body": "<arg_valu>a"}', "doubtful_value"),
        (
            "<arg_key>extra</arg_key><arg_value>[1]</arg_value><arg_key>body</arg_key>a</arg_value>",
            '{"extra": [1], "body": "a"}',
            "doubtful_value",
        ),
    ],
    "minicpm5": [
        ('<param name="body"><![CDATA[a</param>]]>\n]]></param>', r'{"body": "a</param>]]>\n"}', ""),
        ('<param name="body"><![CDATA[a<![CDATA[b]]></param>', '{"body": "a<![CDATA[b"}', "doubtful_value"),
        ('<param name="body"><![CDATA[<![CDATA[b]]></param>', '{"body": "<![CDATA[b"}', "doubtful_value"),
        ('<param name="extra"><![CDATA[[1]]]></param><param name="body">a</param>', '{"extra": [1], "body": "a"}', ""),
    ],
    "minimax_m3": [
        ("", "{}", ""),
        ("^<body>\na\n^</body>^<path>b^</path>", r'{"body": "\na\n", "path": "b"}', ""),
        ("^<body><b>a</b>^</body>", '{"body": "<b>a</b>"}', ""),
        ("^<body><body>a^</body>", '{"body": "<body>a"}', "doubtful_value"),
        ("^<body><body>a</body>^</body>", '{"body": "<body>a</body>"}', ""),
        ("^<extra>^<a>1^</a>^<a>2^</a>^</extra>", '{"extra":{"a": "1", "a": "2"}}', "repeated_key"),
        (
            "^<extra>^<a>^<b>1^</b>^</a>^<c>2^</c>^</extra>^<path>d^</path>",
            '{"extra": {"a": {"b": "1"}, "c": "2"}, "path": "d"}',
            "",
        ),
        (
            "^<body>a^</other>b^</body>^<extra>^<a>^<b>1^</b>^</a>^</extra>^<path>d^</path>",
            '{"body": "a]<]minimax[>[</other>b", "extra": {"a": {"b": "1"}}, "path": "d"}',
            "doubtful_value",
        ),
        ("^<path>a^</path>^b\n^</body>", r'{"path": "a", "body": "b\n"}', "missing_key_opener doubtful_value"),
    ],
}
UNREADABLE = {
    "hermes": [
        "[]",
        "5",
        '"[1]"',
        '"text"',
        '({"body": 1})',
        '{"extra": (1)}',
        '{"extra": [1}}',
        '{"extra": [,]}',
        '{"body" "a"}',
        '{"body" = "a"}',
        '{"body": }',
        '{"body": 1 "path": 2}',
        '{"body": 1e999.}',
        '{"extra": ' + "[" * 100 + "]" * 100 + "}",
        '{"extra": ' + '{"a":' * 100 + "1" + "}" * 101,
        r'{"body": "\d\b"}',
        r'{"body": "C:\dir\new"}',
        '{}, "arguments": {}',
        '{}, "name": "save"',
        '{}, "body": 1',
    ],
    "lfm2": [
        "'a'",
        "body=name",
        "body=1.e999",
        "body=٣",
        r"body='\N{NO SUCH NAME}'",
        r"body='\UFFFFFFFF'",
        r"body='\U0000D800'",
        r"body='\d\a'",
        "body='a' 'b'",
    ],
    "gemma4": [
        "({body:~a~}",
        "{body:text}",
        "{other:text~}",
        "{body:text path:~b~}",
        "{body:~~a~}",
        "{body:~a~~}",
        "{body:~a~,~b~}",
    ],
    "qwen3_xml": ["text", "<parameter=body>a</paramter>", '{"body": 1}<parameter=path>a</parameter>'],
    "minicpm5": ['<param name="body"><![CDATA[a</param>'],
    "minimax_m3": [
        "^<extra>^<a>1^</a>^</other>",
        "^<body>a^</path>",
        "^<path>a^</path>^body>b^</body>",
        "^<extra>" + "^<a>" * 100 + "1" + "^</a>" * 100 + "^</extra>",
    ],
}


@pytest.mark.parametrize(
    ("format", "body", "json", "repairs"),
    [(format, *case) for format, cases in READABLE.items() for case in cases],
    ids=lambda text: text[:60],
)
def test_a_body_gives_this_json_and_only_these_repairs(format, body, json, repairs):
    answer = parsed(format, body)
    assert ([(call.name, call.arguments) for call in answer.calls], answer.content) == ([("save", json)], "")
    assert sorted(answer.repairs) == sorted(repairs.split())


@pytest.mark.parametrize(
    ("format", "body"),
    [(format, body) for format, bodies in UNREADABLE.items() for body in bodies],
    ids=lambda text: text[:60],
)
def test_a_body_with_no_certain_reading_is_a_malformed_call(format, body):
    answer = parsed(format, body)
    assert (answer.calls, answer.repairs[-1:]) == ([], ["malformed_call"])


CLOCK = '{"name": "clock", "arguments": {}}'


@pytest.mark.parametrize(
    ("format", "text", "count", "repairs"),
    [
        ("hermes", '<tool_call>{"name": "clock"}</tool_call>', 1, ""),
        ("hermes", '<tool_call>{"id": "1", "type": "function", "index": 0, "name": "clock"}</tool_call>', 1, ""),
        ("hermes", '<tool_call>{"id": [1,], "name": "cl\\u006fck", "parameters": {}}</tool_call>', 1, ""),
        ("hermes", "<tool_call>{'arguments': {}, 'name': 'clock'}</tool_call>", 1, "python_literal"),
        ("hermes", f"<tool_call>{CLOCK}{CLOCK}; {CLOCK}</tool_call>", 3, ""),
        ("hermes", f"<tool_call>[{CLOCK}, {CLOCK},]</tool_call>", 2, "trailing_comma"),
        ("hermes", f"<tool_call>[{CLOCK}}}, {CLOCK}]</tool_call>", 2, "stray_closer"),
        ("hermes", f"<tool_call>[{CLOCK}</tool_call>", 1, ""),
        ("hermes", f"<tool_call>{CLOCK}<tool_call>{CLOCK}</tool_call>", 2, "missing_call_closer"),
        ("llama3_json", f"<|python_tag|>{CLOCK}", 1, ""),
        ("llama3_json", f"{CLOCK};\n{CLOCK}\n", 2, ""),
        ("apertus", '<|tools_prefix|>[{"clock": {}}, {"clock": null}]<|tools_suffix|>', 2, ""),
        ("apertus", f"<|tools_prefix|>[{CLOCK}]<|tools_suffix|>", 1, "standard_keys"),
        ("cohere_command3", f"<|START_ACTION|>[{CLOCK}]<|END_ACTION|>", 1, "standard_keys"),
        ("lfm2", f"<|tool_call_start|>[{CLOCK}]<|tool_call_end|>", 1, ""),
        ("lfm2", "<|tool_call_start|>[clock()), clock()]<|tool_call_end|>", 2, "stray_closer"),
        ("pythonic", "[clock(), clock(), clock()]", 3, ""),
        ("pythonic", f"[{CLOCK}]", 1, ""),
        ("mistral", "[TOOL_CALLS]clock[ARGS]null", 1, ""),
        ("mistral", "[TOOL_CALLS]clock[ARGS]", 1, ""),
        ("gemma4", "call:clock{}\ncall:clock{}", 2, "bare_call bare_call"),
    ],
)
def test_the_spellings_of_call_objects_and_of_lists_of_calls(format, text, count, repairs):
    answer = parse(format, text)
    assert (calls_of(answer), answer.content.strip(), answer.repairs) == ([("clock", {})] * count, "", repairs.split())


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", '<tool_call>{"name": 5, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "clock"]</tool_call>'),
        ("hermes", f"<tool_call>[{CLOCK} and more]</tool_call>"),
        ("apertus", '<|tools_prefix|>[{"clock": {}, "save": {}}]<|tools_suffix|>'),
        ("apertus", '<|tools_prefix|>[{"clock": {}, "name": "save"}]<|tools_suffix|>'),
        ("apertus", '<|tools_prefix|>[{"clock": {}, "arguments": {}}]<|tools_suffix|>'),
        ("apertus", '<|tools_prefix|>[{"name": "clock", "save": {}}]<|tools_suffix|>'),
        ("pythonic", "[clock(), clock() and more]"),
        ("pythonic", "[clock(), 5]"),
    ],
)
def test_an_object_or_list_that_would_lose_something_is_no_call(format, text):
    answer = parse(format, text)
    assert (answer.calls, answer.content) == ([], text)


def test_a_tool_that_is_called_name_is_a_key_where_names_are_keys():
    answer = parse("apertus", '<|tools_prefix|>[{"name": {"a": 1}}]<|tools_suffix|>', tools=TOOLS | {"name": {}})
    assert calls_of(answer) == [("name", {"a": 1})]
