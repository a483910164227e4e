"""Whole turns, with the exact reasoning, content, calls and repairs that each gives.

In the expected content, `...` stands for the entire text.
"""

import pytest

from tests.support.parsing import calls_of, parse

OSLO = ("forecast", {"city": "Oslo"})
ARGUMENTS = '{"city": "Oslo"}'
OBJECT = f'{{"name": "forecast", "arguments": {ARGUMENTS}}}'
HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
FUNCTION = "<function=forecast>\n<parameter=city>\nOslo\n</parameter>\n</function>"
QWEN = f"<tool_call>\n{FUNCTION}\n</tool_call>"
GLM_BODY = "forecast<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
GEMMA_BODY = 'call:forecast{city:<|"|>Oslo<|"|>}'
KIMI_CALL = f"<|tool_call_begin|>functions.forecast:0<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>"
KIMI_OPEN, KIMI_CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
INVOKE = '<invoke name="forecast">\n<parameter name="city">Oslo</parameter>\n</invoke>'
ELEMENTS = '<invoke name="forecast"><city>Oslo</city>'
NEXT = "<|end|><|start|>assistant"
THINK, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
HARMONY = f"<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{ARGUMENTS}"


def minimax(text):
    return text.replace("<", "]<]minimax[>[<")


TURNS = {
    "whitespace and end tokens": [
        ("hermes", f"One. \n{HERMES} Two.", "", "One. Two.", 1, ""),
        ("qwen3_xml", f"One. \n{QWEN} Two.", "", "One.  Two.", 1, ""),
        ("hermes", f"{HERMES}\n\n Two.", "", " Two.", 1, ""),
        ("hermes", f"{HERMES}\n\n", "", "", 1, ""),
        ("hermes", "\n\nOne.\n", "", ..., 0, ""),
        ("hermes", "<think>Hm.</think>\n\n", "Hm.", "", 0, ""),
        ("hermes", "<think>\nHm. \n", "Hm. ", "", 0, ""),
        ("hermes", "</think>\n\nOne.", "", "One.", 0, ""),
        ("hermes", "One.<|im_end|>\n<|im_end|>\n", "", "One.", 0, ""),
    ],
    "markdown and quotations": [
        ("hermes", f"````\n```\n{HERMES}\n````", "", ..., 0, ""),
        ("hermes", f"```\n``` x\n{HERMES}\n```", "", ..., 0, ""),
        ("hermes", f"```\na ```\n{HERMES}\n```", "", ..., 0, ""),
        ("hermes", f"```\n\n{HERMES}\n\n````", "", ..., 0, ""),
        ("hermes", f"```a```\n{HERMES}\n```b```", "", "```a```\n```b```", 1, ""),
        ("hermes", f"a ~~~ {HERMES} ~~~", "", "a ~~~ ~~~", 1, ""),
        ("hermes", f"``a ` {HERMES}``", "", ..., 0, ""),
        ("hermes", f"> <tool_call>\n> {OBJECT}\n> </tool_call>", "", ..., 0, ""),
        ("hermes", f"   > <tool_call>{OBJECT}</tool_call>\n   > More.", "", ..., 0, ""),
        ("hermes", f"> <tool_call>{OBJECT}</tool_call>\n", "", ">", 1, ""),
        ("hermes", f"Like:\n\t{HERMES}\n{HERMES}\nSee?", "", f"Like:\n\t{HERMES}\nSee?", 1, ""),
        ("hermes", f"Like:\n   {HERMES}\nSee?", "", "Like:\nSee?", 1, ""),
        ("hermes", f"Like:\n    {HERMES}\n    {HERMES}\nSee?", "", ..., 0, ""),
        ("hermes", f'Say "a" {HERMES} and "b"', "", 'Say "a" and "b"', 1, ""),
        ("hermes", f'Say "a\n\n{HERMES} b"', "", 'Say "a b"', 1, ""),
        ("hermes", f'Say "a {HERMES}\n\nb"', "", 'Say "a\n\nb"', 1, ""),
        ("hermes", f'Say "a {HERMES} {HERMES}"', "", ..., 0, ""),
        ("hermes", f"Say «a “b” {HERMES}»", "", ..., 0, ""),
        ("hermes", f"Say '{HERMES}'", "", ..., 0, ""),
        ("hermes", f"It's {HERMES} that's it", "", "It's that's it", 1, ""),
        ("qwen3_xml", f'Say "{FUNCTION}"', "", ..., 0, ""),
        ("llama3_json", f"Now:\n {OBJECT}", "", "Now:\n ", 1, ""),
        ("llama3_json", f"Now:\n  {OBJECT}", "", "Now:\n  ", 1, ""),
        ("llama3_json", f"Now:\n   {OBJECT}", "", "Now:\n   ", 1, ""),
        ("llama3_json", f"Now:\n    {OBJECT}", "", ..., 0, ""),
        *(("llama3_json", f"Data {before}\n  {OBJECT}\n", "", ..., 0, "") for before in "[{,"),
        ("llama3_json", f"{OBJECT} [see above]", "", ..., 0, ""),
        ("llama3_json", f"{OBJECT}\n{OBJECT} is another.", "", f"{OBJECT} is another.", 1, ""),
        ("llama3_json", f"{OBJECT} {OBJECT}", "", "", 2, ""),
        ("llama3_json", f"{OBJECT}</b>", "", "", 1, "stray_closer"),
    ],
    "reasoning": [
        (
            "hermes",
            "<think><think>Hm.</think></think>One.",
            "Hm.",
            "One.",
            0,
            "damaged_reasoning_opener repeated_closer",
        ),
        ("hermes", "think>Hm.</think>One.", "Hm.", "One.", 0, "damaged_reasoning_opener"),
        ("hermes", "<think Hm.</think>One.", " Hm.", "One.", 0, "damaged_reasoning_opener"),
        ("hermes", "think of </think>", "", ..., 0, ""),
        ("hermes", "<thinking>Hm.</think>", "", ..., 0, ""),
        ("hermes", "<think about it", "", ..., 0, ""),
        ("hermes", f"<think>Hm.\n{HERMES}\n{HERMES}</think>", "Hm.", "", 2, "call_in_reasoning"),
        ("hermes", f"<think>Hm.\n{HERMES}</think>One.", f"Hm.\n{HERMES}", "One.", 0, ""),
        (
            "hermes",
            f"<think>Hm.\n{OBJECT}\n</tool_call>",
            "Hm.",
            "",
            1,
            "call_in_reasoning garbled_opener irregular_header",
        ),
        ("llama3_json", f"{OBJECT}\n<think>", "", "<think>", 1, ""),
        ("ernie_x1", "<think>Hm.</response>", "Hm.", "", 0, "stray_closer"),
        ("ernie_x1", f"<think>Hm.</response>\n{HERMES}", "Hm.", "", 1, "stray_closer"),
        ("ernie_x1", "<think>Hm.</response> More.</think>One.", "Hm.</response> More.", "One.", 0, ""),
        ("ernie_x1", "<think>Use <response>a</response>", "Use <response>a</response>", "", 0, ""),
    ],
    "the answer's wrapper": [
        ("ernie_x1", "One.</response>", "", "One.", 0, "stray_closer"),
        ("ernie_x1", "One.</response>\nTwo.", "", ..., 0, ""),
        ("ernie_x1", "<response>One.</response>\nTwo.", "", "One.\nTwo.", 0, ""),
        ("ernie_x1", "<response>One.</response></response>", "", "One.", 0, "repeated_closer"),
        ("ernie_x1", "<response>```\n</response>\n```</response>", "", "```\n</response>\n```", 0, ""),
        ("ernie_x1", f"<response>One.</response>{HERMES}", "", "One.", 1, ""),
        ("ernie_x1", f"One.</response>{HERMES}", "", "One.", 1, "stray_closer"),
        ("ernie_x1", "<response><response>One.", "", "<response>One.", 0, ""),
        ("llama4_json", f"<|python_start|>{OBJECT}<|python_end|>", "", "", 1, ""),
    ],
    "channels": [
        ("gpt_oss", "One.", "", ..., 0, ""),
        ("gpt_oss", f"{FINAL}One.<|end|>Two.", "", "One.Two.", 0, ""),
        ("gpt_oss", f"{FINAL}One.{NEXT}{HARMONY}<|call|><|start|>assistant{HARMONY}", "", "One.", 2, ""),
        ("gpt_oss", f"{THINK}Hm.<|start|>assistant{FINAL}One.", "Hm.", "One.", 0, ""),
        ("gpt_oss", f"{THINK}Hm.{HARMONY}", "Hm.", "", 1, "call_in_reasoning"),
        ("gpt_oss", f"{THINK}Hm.{HARMONY}{NEXT}{HARMONY}", "Hm.", "", 2, "call_in_reasoning"),
        ("gpt_oss", "<|channel|>other<|message|>One.", "", "One.", 0, "unknown_message"),
        ("gpt_oss", "analysis<|message|>Hm.", "Hm.", "", 0, "irregular_header"),
        ("gpt_oss", "final<|message|>One.", "", "One.", 0, "irregular_header"),
        ("gpt_oss", f"<|channel|>?!{NEXT}{FINAL}One.", "", "<|channel|>?!<|end|>One.", 0, ""),
        (
            "gpt_oss",
            f"<|channel|>analysis to=python<|message|>1<|start|>assistant{FINAL}One.",
            "",
            "One.",
            0,
            "hidden_message",
        ),
        ("gpt_oss", f"{HARMONY[:-1]}<|call|>", "", ..., 0, "malformed_call"),
        ("functionary_v32", f"all\nUse >>> to quote.>>>forecast\n{ARGUMENTS}", "", "Use >>> to quote.", 1, ""),
        ("functionary_v32", "all\nIn Python:\n>>>print\n{}", "", "In Python:\n>>>print\n{}", 0, ""),
        ("functionary_v32", "allow me", "", ..., 0, ""),
    ],
    "sections and wrappers": [
        ("kimi_k2", KIMI_OPEN + KIMI_CLOSE, "", "", 0, "call_remains"),
        ("kimi_k2", f"{KIMI_OPEN}noise{KIMI_CLOSE}", "", ..., 0, ""),
        ("kimi_k2", f"{KIMI_OPEN}{KIMI_CALL} noise {KIMI_CALL}{KIMI_CLOSE}", "", "", 2, "dropped_noise"),
        ("kimi_k2", f"{KIMI_OPEN}a {{brace}} {KIMI_CALL}{KIMI_CLOSE}", "", "", 1, "dropped_noise"),
        ("kimi_k2", f"{KIMI_OPEN}{KIMI_CALL}One.{KIMI_OPEN}{KIMI_CALL}{KIMI_CLOSE}", "", "One.", 2, ""),
        ("kimi_k2", f"{KIMI_OPEN}{KIMI_CALL}{KIMI_CLOSE * 2}", "", "", 1, "repeated_closer"),
        ("kimi_k2", KIMI_OPEN + KIMI_CALL.replace("functions.", "") + KIMI_CLOSE, "", "", 1, ""),
        ("kimi_k2", KIMI_OPEN + KIMI_CALL.replace(":0", ":0:0") + KIMI_CLOSE, "", "", 1, "irregular_header"),
        (
            "kimi_k2",
            f"{KIMI_OPEN}{KIMI_CALL.partition('>')[2]}{KIMI_CLOSE}",
            "",
            "",
            1,
            "garbled_opener irregular_header",
        ),
        ("kimi_k2", f"{KIMI_OPEN}{ARGUMENTS}<|tool_call_end|>{KIMI_CLOSE}", "", ..., 0, "malformed_call"),
        ("minimax_m2", f"<calls>\n{INVOKE}\n{INVOKE}\n</calls>", "", "", 2, "sibling_section"),
        ("minimax_m2", f"<calls>\n{INVOKE}\nOne.", "", "<calls>\nOne.", 1, "bare_call"),
        ("minimax_m3", minimax(f"<tool_call>{ELEMENTS}{ELEMENTS}</invoke></tool_call>"), "", ..., 0, "malformed_call"),
        ("minimax_m3", minimax(f"<tool_call>{ELEMENTS}</tool_call>"), "", "", 1, "missing_call_closer"),
        ("qwen3_xml", f"<tool_call>\n{FUNCTION}\n{FUNCTION}\n</tool_call>", "", "", 2, ""),
        ("qwen3_xml", f"<tool_call>\n{FUNCTION}\n{QWEN}", "", "", 2, ""),
        ("qwen3_xml", QWEN.removesuffix("</function>\n</tool_call>") + QWEN, "", "", 2, "missing_call_closer"),
        (
            "qwen3_xml",
            QWEN.removesuffix("</function>\n</tool_call>") + HERMES,
            "",
            "",
            2,
            "missing_call_closer json_body",
        ),
        ("qwen3_xml", f"<tool_call>\n{FUNCTION}\n</tool_cal>", "", "", 1, "stray_closer"),
        ("qwen3_xml", f"<tool_call>\n{FUNCTION}\n</b> One.", "", "</b> One.", 1, ""),
    ],
    "missing and garbled openers": [
        ("glm47", f"<tool_call>{OBJECT}</tool_call>", "", "", 1, "json_body"),
        ("glm47", f"One.\n{GLM_BODY}</tool_call>", "", "One.", 1, "garbled_opener irregular_header"),
        ("glm47", f"One.\n{GLM_BODY}\nTwo.", "", ..., 0, ""),
        ("glm47", f"One: {GLM_BODY}", "", ..., 0, ""),
        ("glm47", "forecasts are hard.\nforecast is a tool.", "", ..., 0, ""),
        ("glm47", f"<tool_call>{GLM_BODY}<tool_call>{GLM_BODY}</tool_call>", "", "", 2, "missing_call_closer"),
        ("gemma4", f"{GEMMA_BODY}\nOne.", "", "One.", 1, "bare_call"),
        ("gemma4", f"{GEMMA_BODY} is an example.", "", ..., 0, ""),
        ("gemma4", GEMMA_BODY.replace("forecast", "other"), "", ..., 0, ""),
        ("gemma4", f"<|tool_call>{OBJECT}<tool_call|>", "", "", 1, "json_body"),
        ("lfm2", "[forecast(city='Oslo')]", "", "", 1, "bare_call"),
        ("lfm2", "<|tool_call_start|>forecast(city='Oslo')<|tool_call_end|>", "", "", 1, ""),
        ("olmo3", "forecast(city='Oslo')\nforecast(city='Oslo')", "", "", 2, "bare_call"),
        ("olmo3", OBJECT, "", ..., 0, ""),
        ("hermes", f"One. <tool_cal>{OBJECT}</tool_call>", "", "One.", 1, "garbled_opener irregular_header"),
        ("hermes", f"One. <b>{OBJECT}</tool_call>", "", ..., 0, ""),
        ("hermes", f"tool_call>{OBJECT}</tool_call>", "", "", 1, "garbled_opener irregular_header"),
        ("hermes", f">{OBJECT}</tool_call>", "", "", 1, "garbled_opener irregular_header"),
        ("hermes", f"One.\n[TOOL_CALLS]forecast[ARGS]{ARGUMENTS}", "", "One.", 1, "foreign_call"),
        ("hermes", f"One.\n{QWEN}", "", "One.", 1, "foreign_call"),
        *(
            ("qwen3_xml", QWEN.replace("<function=", f"<{word}="), "", "", 1, "garbled_opener irregular_header")
            for word in ("functio", "funtcion", "tool")
        ),
        *(
            ("gemma4", f"<|tool_call>{word}{GEMMA_BODY[4:]}<tool_call|>", "", "", 1, "garbled_opener irregular_header")
            for word in ("cal", "all", "calls", "cell", "clal", "acll", "caall")
        ),
        *(
            ("gemma4", f"<|tool_call>{word}{GEMMA_BODY[4:]}<tool_call|>", "", ..., 0, "")
            for word in ("bell", "callme", "lacl", "cal cal")
        ),
        ("qwen3_xml", QWEN.replace("<function=forecast>", "<forecast_2>"), "", ..., 0, ""),
    ],
}


@pytest.mark.parametrize(
    ("format", "text", "reasoning", "content", "count", "repairs"),
    [pytest.param(*case, id=f"{topic}-{number}") for topic in TURNS for number, case in enumerate(TURNS[topic])],
)
def test_a_turn_gives_exactly_this(format, text, reasoning, content, count, repairs):
    answer = parse(format, text)
    assert (answer.reasoning, answer.content) == (reasoning, text if content is ... else content)
    assert (calls_of(answer), sorted(answer.repairs)) == ([OSLO] * count, sorted(repairs.split()))
