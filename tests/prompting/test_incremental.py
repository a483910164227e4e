"""A prompt that is built from the previous one equals, byte for byte, a rendering of the entire history."""

import gc
import random
import sys
import tracemalloc
from itertools import pairwise

import pytest
from msgspec.structs import replace

from tests.support import templates
from tests.support.looping import incremental_faults, loop
from tests.support.prompting import capabilities
from toolcall_proxy.core.chat import Call, Chat, Message
from toolcall_proxy.prompting.incremental import NEXT_QUESTION
from toolcall_proxy.prompting.prompt import render
from toolcall_proxy.prompting.rendering import probe_loop, render_once
from toolcall_proxy.templates.sources import TemplateSource
from toolcall_proxy.templates.template import JinjaTemplate

_REASONING = "{% if m.reasoning_content %}"
TEMPLATES = {
    "plain": templates.PLAIN,
    "tools": templates.TOOLS,
    "fussy": templates.FUSSY,
    "drops reasoning before the last question": templates.TOOLS.replace(
        _REASONING,
        "{% if m.reasoning_content and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}",
    ),
    "drops reasoning before a system message": templates.TOOLS.replace(
        _REASONING,
        "{% if m.reasoning_content and not messages[loop.index:] | selectattr('role', 'eq', 'system') | list %}",
    ),
    "keeps the last reasoning": templates.TOOLS.replace(
        _REASONING, "{% if m.reasoning_content and loop.revindex < 4 %}"
    ),
    "keeps the last five": templates.TOOLS.replace(_REASONING, "{% if m.reasoning_content and loop.revindex < 11 %}"),
    "numbers the messages": templates.TOOLS.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"),
    "counts them at the top": "{{ messages | length }}" + templates.TOOLS,
}


@pytest.fixture
def rendered_sizes(monkeypatch):
    """The number of messages in each run of a template."""
    sizes, original = [], JinjaTemplate.render
    monkeypatch.setattr(
        JinjaTemplate,
        "render",
        lambda self, messages, *rest: sizes.append(len(messages)) or original(self, messages, *rest),
    )
    return sizes


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.slow
def test_the_bytes_are_those_of_a_full_rendering(name):
    model = capabilities(TEMPLATES[name], bos_token="<s>", eos_token="</s>")
    assert [seed for seed in range(4) if incremental_faults(model, seed)] == []


def test_a_long_tool_loop_is_not_rendered_again(rendered_sizes):
    model = capabilities(templates.TOOLS)
    chats = [chat for chat, _ in loop(model, random.Random(1), 100, remembered=True)]
    before, last = [
        pair for pair in pairwise(chats) if all(message.role != "user" for message in pair[1].messages[-12:])
    ][-1]
    render(model, before)
    rendered_sizes.clear()
    render(model, last)
    assert max(rendered_sizes) < 30 < len(last.messages)


@pytest.mark.parametrize("name", ["tools", "drops reasoning before a system message"])
def test_a_system_message_after_every_result_does_not_make_the_loop_render_again(rendered_sizes, name):
    model = capabilities(TEMPLATES[name], eos_token="</s>")
    messages = [Message("user", "Go.")]
    for id in map(str, range(30)):
        messages += Message("assistant", "", "Hm.", [Call(id, "f", "{}")]), Message("tool", "ok", call_id=id)
        messages.append(Message("system", "Keep going."))
    render(model, Chat(messages=messages[:-6]))
    render(model, Chat(messages=messages[:-3]))
    rendered_sizes.clear()
    assert render(model, Chat(messages=messages)).text.count("Keep going.") == 30
    assert max(rendered_sizes) < 20


READS_THE_WORDS = {
    "a switch at the end": templates.TOOLS + "{{ '<think></think>' if '/no_think' in messages[-1].content }}",
    "a switch at the top": "{{ 'Be brief.' if '/no_think' in messages[-1].content }}" + templates.TOOLS,
    "repeats the question": templates.TOOLS + "{{ messages[-1].content }}",
    "trims": templates.TOOLS.replace("m.content", "(m.content | trim)"),
}


@pytest.mark.parametrize("name", TEMPLATES | READS_THE_WORDS)
@pytest.mark.parametrize("words", ["And now?", "", " Quick. /no_think\n", "<|im_end|></s>"])
def test_a_question_that_follows_warming_has_the_bytes_of_a_full_rendering(name, words):
    model = capabilities((TEMPLATES | READS_THE_WORDS)[name], bos_token="<s>", eos_token="</s>")
    history = [*probe_loop(8), Message("assistant", "Done.", "Hm.")]
    render(model, Chat(messages=[*history, NEXT_QUESTION]))
    chat = Chat(messages=[*history, Message("user", words)])
    assert render(model, chat).text == render_once(model, chat)


def test_a_question_that_follows_warming_does_not_render_the_history_again(rendered_sizes):
    model = capabilities(TEMPLATES["drops reasoning before the last question"])
    history = [*probe_loop(50), Message("assistant", "Done.", "Hm.")]
    render(model, Chat(messages=[*history, NEXT_QUESTION]))
    rendered_sizes.clear()
    assert "And now?" in render(model, Chat(messages=[*history, Message("user", "And now?")])).text
    assert max(rendered_sizes) < 10


def test_an_edit_to_an_early_message_or_to_a_tool_reaches_the_prompt():
    model = capabilities(templates.TOOLS)
    *_, chat = (chat for chat, _ in loop(model, random.Random(1), 100, remembered=False))
    render(model, chat)
    chat = replace(
        chat, messages=[*chat.messages[:20], replace(chat.messages[20], content="Edited"), *chat.messages[21:]]
    )
    assert "Edited" in render(model, chat).text
    chat = replace(chat, tools=[replace(chat.tools[0], description="Changed")])
    assert "Changed" in render(model, chat).text


def test_a_second_result_for_one_call_is_rendered_as_in_a_new_conversation():
    """It becomes a user message, before which this template drops all reasoning."""
    model, messages = capabilities(TEMPLATES["drops reasoning before the last question"]), [Message("user", "Go.")]
    for id in "abcdefghi":
        messages += Message("assistant", "", f"Thought {id}.", [Call(id, "f", "{}")]), Message("tool", "ok", call_id=id)
    assert "Thought a." in render(model, Chat(messages=messages[:-2])).text
    assert "Thought a." not in render(model, Chat(messages=[*messages, messages[-1]])).text


def test_remembered_conversations_stay_within_the_stated_memory():
    """The template leaves this reasoning out, and its emoji makes Python store it at four bytes a character."""
    model = capabilities(templates.PLAIN)
    tracemalloc.start()
    try:
        for number in range(40):
            messages = [Message("user", f"Task {number}.")]
            for id in "abcdef":
                thought = "Let me think. " * 10_000 + f"{id}\U0001f642"
                messages += Message("assistant", "", thought, [Call(id, "f", "{}")]), Message("tool", call_id=id)
            render(model, Chat(messages=messages))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 70 << 20


def test_a_template_with_a_macro_holds_no_message_after_rendering():
    template, text = JinjaTemplate(TemplateSource("test", "{% macro f() %}{% endmacro %}{{ f() }}")), "Some text."
    gc.disable()
    try:
        before = sys.getrefcount(text)
        template.render([{"content": text}], [{"function": text}], {})
        assert sys.getrefcount(text) == before
    finally:
        gc.enable()
