"""Detecting a template's tool call format, reasoning markers and end tokens."""

import pytest
from msgspec.structs import replace

from tests.support import templates
from tests.support.parsing import CATALOGUE, FORMATS, calls_of, parse
from tests.support.prompting import capabilities, render, say
from tests.support.proxy import TOOLS
from toolcall_proxy.formats.writing import write_calls
from toolcall_proxy.models.loading import check_settings, probe_offline
from toolcall_proxy.prompting.rendering import tool_instructions
from toolcall_proxy.settings import ModelSettings
from toolcall_proxy.templates.capabilities import TemplateCapabilities

OBJECT = '{"name": "forecast", "arguments": {"days": 2}}'


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_the_detected_format_reads_what_the_template_writes(format):
    found = TemplateCapabilities(templates.Imitation(format), CATALOGUE, "auto", "auto").format
    assert calls_of(parse(found, format.examples[0])) == [("forecast", {"city": "Oslo", "days": 2})]
    assert found.name == format.name


def test_a_template_that_knows_no_tools_gets_hermes_and_the_proxys_prompt():
    found = capabilities(templates.PLAIN)
    assert (found.format.name, found.describes_tools, found.thinks) == ("hermes", True, False)


def test_a_template_that_only_explains_calls_is_known_by_its_markers():
    found = capabilities("{{ tools }} Use <TOOLCALL>[...]</TOOLCALL>. ◁think▷" + templates.PLAIN)
    assert (found.format.name, found.reasoning_parser, found.describes_tools) == ("nemotron_json", "kimi", False)


@pytest.mark.parametrize(
    ("example", "raw"),
    [
        ('Answer so:\n```\n[\n  {"name": "f", "arguments": {"a": 1}},\n  ...\n]\n```', f"```\n[{OBJECT}]\n```"),
        ('Respond as {"name": function name, "parameters": dictionary}.', OBJECT),
        ("Respond as [func_name(param=value, ...)]", "[forecast(days=2)]"),
        ('Write <act>\n{"name": NAME, "arguments": ARGUMENTS}\n</act>', f"<act>\n{OBJECT}\n</act>"),
        ('Write {"calls": [{"name": "f", "arguments": {}}]}', f'{{"calls": [{OBJECT}]}}'),
        ("<tool_call><function=f>\n<parameter=a>\n1\n</parameter>\n</function></tool_call>", "qwen3_xml"),
        ("<tool_call><function=f>\n<parameter=a>1</parameter>\n</function></tool_call>", "mimo"),
    ],
)
def test_the_example_in_a_templates_instructions_gives_the_format(example, raw):
    found = capabilities(f"{{{{ tools | tojson }}}}{{% raw %}}{example}{{% endraw %}}" + templates.PLAIN)
    assert tool_instructions(found, TOOLS) == []
    if found.format.name != raw:
        answer = parse(found.format, raw)
        assert (calls_of(answer), answer.content) == ([("forecast", {"days": 2})], "")


def test_a_templates_own_list_of_tools_is_kept_and_only_the_syntax_is_added():
    found = capabilities("Tools: {{ tools | tojson }}" + templates.PLAIN)
    [instruction] = tool_instructions(found, TOOLS)
    assert "<tool_call>" in instruction
    assert "weather" not in instruction
    assert "Tools: [{" in render(found, say("user", "Q"), tools=TOOLS)


def test_instructions_win_over_past_calls_that_lack_their_marker():
    calls = '{"name": "{{ c.name }}", "arguments": {{ c.arguments }}}'
    assert (
        capabilities("Begin with functools[" + templates.looping(calls, separator=",")).format.name == "phi4_mini_json"
    )


@pytest.mark.parametrize("keyword", ["{{ k }}={{ v }}, ", '{{ k }}="{{ v }}"'])
def test_past_calls_that_are_no_valid_python_are_judged_by_their_shape(keyword):
    call = f"{{{{ c.name }}}}({{% for k, v in c.arguments.items() %}}{keyword}{{% endfor %}})"
    assert capabilities(templates.looping(call, "[", ", ", "]")).format.name == "pythonic"


def test_a_format_that_would_change_a_value_is_not_chosen():
    unpadded = replace(CATALOGUE.find("zyphra_xml"), argument=CATALOGUE.find("mimo").argument)
    found = TemplateCapabilities(templates.Imitation(unpadded), CATALOGUE, "auto", "auto").format
    calls = [("save", {"body": "\nx\n"})]
    assert calls_of(parse(found, write_calls(unpadded, calls))) == calls


def test_reasoning_markers_that_no_format_has_are_taken_from_the_template():
    found = capabilities(templates.TOOLS.replace("think>", "muse>"))
    assert (found.format.name, found.thinks) == ("hermes", True)
    assert parse(found.format, "<muse>\nHm.\n</muse>\nYes.")[:2] == ("Hm.", "Yes.")


def test_text_between_the_question_and_the_turn_does_not_affect_detection():
    note = "{% if m.role == 'user' %}<|im_start|>menu\n{{ tools | map(attribute='function.name') | list if tools }}{% endif %}"
    assert (
        capabilities(templates.TOOLS.replace("{% endfor %}<|im_end|>", "{% endfor %}<|im_end|>" + note)).format.name
        == "hermes"
    )


@pytest.mark.parametrize("end", ["[|endofturn|]", "[e~[", "<|close|>message<|sep|>"])
def test_an_end_token_need_not_be_a_plain_tag(end):
    found = capabilities(templates.PLAIN.replace("<|im_end|>", end))
    assert found.stops == (end,)
    assert parse(found.format, f"Yes.{end}").content == "Yes."


def test_a_named_parser_that_disagrees_gets_a_warning():
    assert "hermes does" in capabilities(templates.TOOLS, "qwen3_xml").choice.warning
    assert not capabilities(templates.TOOLS, "hermes").choice.warning


def test_forced_calls_use_the_spelling_that_the_template_uses():
    array = '[TOOL_CALLS][{"name": "probe_tool", "arguments": {"first": "ProbeValue", "second": "ProbeOther"}}]'
    assert write_calls(capabilities(templates.writing(array), "mistral").format, [("f", {})]).startswith(
        "[TOOL_CALLS][{"
    )


def test_the_backend_is_told_only_the_end_tokens_that_it_would_not_stop_at_by_itself():
    assert capabilities(templates.PLAIN, eos_token="<|endoftext|>").stops == ("<|im_end|>",)
    assert capabilities(templates.PLAIN, eos_token="<|im_end|>").stops == ()


def test_auto_may_be_written_in_any_case(tmp_path):
    (tmp_path / "t.jinja").write_text(templates.TOOLS)
    settings = ModelSettings(chat_template=str(tmp_path / "t.jinja"), tool_call_parser="Auto", reasoning_parser="AUTO")
    probed, _ = probe_offline(settings, CATALOGUE, check_settings(settings, CATALOGUE))
    assert probed.format.name == "hermes"


def test_tags_with_a_checkpoints_own_suffix_are_preserved_and_not_escaped():
    call = (
        "<tool_call:v7>{{ c.name }}<tool_sep:v7>{% for key, value in c.arguments.items() %}"
        "<arg_key:v7>{{ key }}</arg_key:v7><arg_value:v7>{{ value }}</arg_value:v7>{% endfor %}</tool_call:v7>"
    )
    tags = {"<tool_calls:v7>", "<tool_call:v7>", "<tool_sep:v7>", "</arg_value:v7>"}
    model = capabilities(templates.looping(call, before="<tool_calls:v7>", after="</tool_calls:v7>"), special=tags)
    assert tags <= {*model.preserved}
    assert not tags & model.escaper.tokens
