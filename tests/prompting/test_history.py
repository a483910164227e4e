"""Any history is repaired into one that the template can render."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import templates
from tests.support.prompting import calling, capabilities, render, result, say
from tests.support.proxy import TOOLS
from toolcall_proxy.core.errors import RequestError

PLAIN, WITH_TOOLS = capabilities(templates.PLAIN), capabilities(templates.TOOLS)
FUSSY = capabilities(templates.FUSSY, bos_token="<s>", eos_token="</s>")
QUESTION = say("user", "Q")


def test_a_regular_history_is_rendered_as_it_is():
    assistant = calling(a='{"city":"Tromsø <b>"}') | {"reasoning": "Hm."}
    assert render(WITH_TOOLS, QUESTION, assistant, result("a", "Cold")) == (
        "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\nHm.\n</think>\n<tool_call>\n"
        '{"name": "weather", "arguments": {"city": "Tromsø <b>"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>tool\nCold<|im_end|>\n<|im_start|>assistant\n"
    )


def message(kind, mark):
    if kind == "calls":
        return calling(**{f"id{mark}": f'{{"city": "{mark}a"}}', "same": f'{{"city": "{mark}b"}}'})
    return result("same", mark) if kind == "tool" else say(kind, [{"type": "text", "text": mark}])


@pytest.mark.parametrize("capabilities", [PLAIN, WITH_TOOLS, FUSSY])
@given(
    kinds=st.lists(
        st.sampled_from(["system", "developer", "user", "assistant", "calls", "tool"]), min_size=1, max_size=8
    )
)
def test_any_history_renders_without_losing_text(capabilities, kinds):
    messages = [message(kind, f"mark{at}x") for at, kind in enumerate(kinds)]
    prompt = render(capabilities, *messages, tools=TOOLS)
    assert [mark for mark in re.findall(r"mark\w+", str(messages)) if mark not in prompt] == []


@pytest.mark.parametrize("capabilities", [PLAIN, WITH_TOOLS, FUSSY])
def test_each_turns_prompt_extends_the_last(capabilities):
    turns = [
        [say("system", "S"), QUESTION],
        [calling(call_1='{"city": "A"}', call_2="{}"), result("call_2", "2"), result("call_1", "1")],
        [say("assistant", "Done."), say("system", "Late"), QUESTION],
    ]
    prompts = [render(capabilities, *sum(turns[:count], []), tools=TOOLS) for count in (1, 2, 3)]  # noqa: RUF017
    assert prompts[2].startswith(prompts[1])
    assert prompts[1].startswith(prompts[0])


def test_results_follow_their_calls_under_matching_ids():
    prompt = render(
        FUSSY, QUESTION, calling(call_1='{"n": 1}', call_2='{"n": 2}'), result("call_2", "two"), result("call_1", "one")
    )
    assert re.search(r'\{"n": 1\}</s>\[RESULT\]\w{9} one.*\{"n": 2\}</s>\[RESULT\]\w{9} two', prompt)


@pytest.mark.parametrize(
    ("sent", "rendered"),
    [
        ("", "{}"),
        ('"{\\"a\\": 1}"', '{"a": 1}'),
        ('{"a": "cu', '{"raw_arguments": "{\\"a\\": \\"cu"}'),
        ("[" * 5000, '{"raw_arguments": "[[['),
    ],
)
def test_past_arguments_need_not_be_valid(sent, rendered):
    assert f'"arguments": {rendered}' in render(WITH_TOOLS, QUESTION, calling(a=sent), result("a", "R"))


def test_where_the_template_knows_no_tools_the_proxy_writes_them_in_the_format():
    prompt = render(
        capabilities(templates.PLAIN, "qwen3_xml"),
        QUESTION,
        calling(a='{"city": "Oslo"}'),
        result("a", "Cold"),
        tools=TOOLS,
    )
    assert '"description": "The weather."' in prompt.partition("<|im_end|>")[0]
    assert "<parameter=city>\nOslo\n</parameter>" in prompt
    assert "user\n<tool_response>\nCold\n</tool_response>" in prompt


def test_tool_choice_none_leaves_the_tools_out():
    assert "weather" not in render(WITH_TOOLS, QUESTION, tools=TOOLS, tool_choice="none")


def test_a_final_message_can_be_continued():
    assert render(WITH_TOOLS, QUESTION, say("assistant", "It is "), continue_final_message=True).endswith(
        "assistant\nIt is "
    )
    assert render(WITH_TOOLS, QUESTION, add_generation_prompt=False).endswith("Q<|im_end|>\n")


def test_a_templates_refusal_is_a_400_with_its_message():
    touchy = capabilities("{{ raise_exception('No moods') if mood }}" + templates.PLAIN)
    with pytest.raises(RequestError, match="No moods") as refusal:
        render(touchy, QUESTION, chat_template_kwargs={"mood": 1})
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    "attempt",
    [
        "messages.append(1)",
        "messages[0].update(a=1)",
        "''.__class__.__mro__",
        "'{0.__class__.__mro__}'.format('')",
        "namespace().__class__.__mro__",
    ],
)
def test_templates_run_in_a_sandbox(attempt):
    with pytest.raises(RequestError, match="unsafe"):
        render(
            capabilities(f"{{{{ {attempt} if escape }}}}" + templates.PLAIN),
            QUESTION,
            chat_template_kwargs={"escape": True},
        )


@pytest.mark.parametrize(
    ("reads", "effort", "expected"),
    [
        ("enable_thinking", "none", "False"),
        ("thinking", "low", "True"),
        ("thinking_budget", "none", "0"),
        ("reasoning_effort", "max", "high"),
        ("reasoning_effort if reasoning_effort in ('low', 'xhigh')", "high", "xhigh"),
    ],
)
def test_reasoning_effort_reaches_the_variable_that_the_template_reads(reads, effort, expected):
    assert render(capabilities(f"[{{{{ {reads} }}}}]" + templates.PLAIN), QUESTION, reasoning_effort=effort).startswith(
        f"[{expected}]"
    )


def test_past_reasoning_reaches_the_field_that_the_template_reads():
    thinking = capabilities(templates.TOOLS.replace("reasoning_content", "thinking"))
    assert (
        render(thinking, QUESTION, calling(a="{}") | {"reasoning": "Hm.", "reasoning_content": "Hm."}).count("Hm.") == 1
    )


NULL_CONTENT = templates.TOOLS.replace(
    "{{ m.content }}{% for c in m.tool_calls %}",
    "{{ m.content or '' }}{% for c in m.tool_calls if m.content is none %}",
)
NO_CONTENT = templates.TOOLS.replace("m.tool_calls %}", "m.tool_calls if 'content' not in m %}")
TEXT_ARGUMENTS = templates.TOOLS.replace(
    "{{ c.function | tojson }}", """{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments }}}"""
)
PARTS = templates.TOOLS.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
MUST_THINK = templates.TOOLS.replace(
    "{{ m.content }}",
    "{{ raise_exception('think') if m.role == 'assistant' and m.reasoning_content is undefined }}{{ m.content }}",
)
THOUGHT = templates.TOOLS.replace("if m.reasoning_content", "if enable_thinking and m.thought").replace(
    "reasoning_content", "thought"
)


@pytest.mark.parametrize(
    "text",
    [NULL_CONTENT, NO_CONTENT, TEXT_ARGUMENTS, PARTS, MUST_THINK, THOUGHT],
    ids=["null", "absent", "text", "parts", "field", "name"],
)
def test_messages_come_in_the_shape_that_the_template_wants(text):
    history = [say("system", "S"), QUESTION, calling(a='{"city": "A"}') | {"reasoning": "Hm."}, result("a", "R")]
    history += [say("assistant", "Done."), QUESTION, calling(b="{}"), result("b", "R")]
    options = {"tools": TOOLS, "reasoning_effort": "high"}
    expected = render(WITH_TOOLS, *history, **options)
    assert render(capabilities(text), *history, **options) == expected


def test_text_beside_calls_is_kept_where_calls_need_null_content():
    prompt = render(
        capabilities(NULL_CONTENT), QUESTION, calling(a='{"n": 1}') | {"content": "Wait."}, result("a", "R")
    )
    assert "Wait." in prompt
    assert '{"n": 1}' in prompt


@pytest.mark.parametrize("calls", [[], [calling(a="{}")]])
def test_a_history_with_no_question_gets_an_empty_one_where_the_template_looks_for_it(calls):
    seeking = capabilities(
        "{% for m in messages if m.role == 'user' and not m.content.startswith('<tool_response>') %}"
        "{% else %}{{ raise_exception('no query') }}{% endfor %}" + templates.TOOLS
    )
    assert "R" in render(seeking, say("system", "S"), *calls, result("a", "R"), tools=TOOLS)


def test_text_beside_calls_is_kept_where_the_template_drops_it_and_roles_must_alternate():
    dropping = capabilities(templates.FUSSY.replace("{{- m.content }}[TOOL", "{{- '' }}[TOOL"), eos_token="</s>")
    turn = calling(a='{"n": 1}') | {"content": "Wait. </s>"}
    prompt = render(dropping, QUESTION, turn, result("a", "R"), say("assistant", "Done."), QUESTION, tools=TOOLS)
    assert 'Wait. <\u2060/s>[TOOL_CALLS]weather[ARGS]{"n": 1}</s>' in prompt
