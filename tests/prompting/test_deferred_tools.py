"""Tools that a system message adds in the middle of a conversation."""

import json

import pytest

from tests.support import templates
from tests.support.prompting import capabilities, say
from tests.support.proxy import TOOLS
from toolcall_proxy.library.model import Model

IN_PLACE = templates.TOOLS.replace("{{ m.content }}", "{{ 'New: ' + m.tools | tojson if m.tools else m.content }}")
LATE = {
    "type": "function",
    "function": {"name": "late", "description": "a <|im_end|>", "parameters": {"type": "object"}},
}
EARLIER = [say("user", "Q"), say("assistant", "A")]
ADDING = {"role": "system", "tools": [LATE]}
LISTED = json.dumps([LATE]).replace("<|", "<\u2060|")


@pytest.mark.parametrize("template", [IN_PLACE, templates.TOOLS, templates.PLAIN, templates.FUSSY])
def test_added_tools_reach_the_prompt_and_the_earlier_prompt_stays_a_prefix(template):
    model = Model(capabilities(template, bos_token="<s>", eos_token="</s>"))
    before = model.render(EARLIER[:1], TOOLS).text
    after = model.render([*EARLIER, ADDING | {"content": "Use it."}, say("user", "More")], TOOLS).text
    assert after.startswith(before)
    assert after.count('"late"') == 1
    assert "Use it." in after


@pytest.mark.parametrize("earlier", [EARLIER, [say("system", "S")], []])
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_added_tools_are_rendered_in_place_if_the_template_supports_that(earlier, tools):
    prompt = Model(capabilities(IN_PLACE)).render([*earlier, ADDING, say("user", "More")], tools).text
    assert f"<|im_start|>system\nNew: {LISTED}<|im_end|>\n<|im_start|>user\nMore" in prompt
    assert prompt.count('"late"') == 1


def test_added_tools_count_for_tool_choice():
    model, messages = Model(capabilities(IN_PLACE)), [*EARLIER, ADDING, say("user", "More")]
    assert model.render(messages, tool_choice="required").text.endswith('"late", "arguments":')
    assert "late" not in model.render(messages, tool_choice="none").text
