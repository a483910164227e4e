"""Every effort is accepted by every kind of template, and gives the nearest setting that the template has."""

from typing import get_args

import pytest

from tests.support import templates
from tests.support.prompting import capabilities, render, say
from toolcall_proxy.core.chat import Effort


def only(variable, *values):
    """A template that prints the variable, and raises an error on any other value. The first value is its default."""
    return (
        f"{{% set value = {variable} | default({values[0]!r}) %}}"
        f"{{% if value not in {[*values]!r} %}}{{{{ raise_exception('Unknown value') }}}}{{% endif %}}{{{{ value }}}}"
    )


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        (only("thinking_mode", "thinking", "chat"), "chat" + " thinking" * 6),
        (only("thinking", "off", "on"), "off" + " on" * 6),
        (only("thinking_mode", True, False), "False" + " True" * 6),
        (only("thinking_mode", "adaptive", "enabled", "disabled"), "disabled" + " enabled" * 6),
        (only("thinking_mode", "deep", "fast"), "deep " * 7),
        (only("enable_thinking", True), "True " * 7),
        ("{{ 'on' if thinking_mode == 'think' else 'off' }}", "off" + " on" * 6),
        ("{{ 'on' if reasoning else 'off' }}", "off" + " on" * 6),
        ("{{ 'on' if enable_thinking and thinking else 'off' }}", "off" + " on" * 6),
        (only("reasoning_effort", "none", "high"), "none" + " high" * 6),
        (only("reasoning_effort", "no_think", "low", "high"), "no_think low low high high high high"),
        (only("thinking_effort", "max", "low", "high"), "low low low high high max max"),
        (only("reasoning_effort", 50, 100), "50 " * 7),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high high max max"),
        (
            "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'no_think' }}",
            "no_think low low" + " high" * 4,
        ),
        ("{{ reasoning_strength }}{{ '' if tool_choice == 'none' }}", "low low low medium high high high"),
        (
            "{% if enable_thinking is false %}{{ raise_exception('No level') if reasoning_effort else 'off' }}"
            "{% else %}{{ reasoning_effort }}{% endif %}",
            "off low low medium high high high",
        ),
    ],
)
def test_each_effort_gives_a_value_that_the_template_accepts(heading, expected):
    model = capabilities(heading + "|" + templates.PLAIN)
    prompts = (render(model, say("user", "Hi"), reasoning_effort=effort) for effort in get_args(Effort))
    assert [prompt.partition("|")[0] for prompt in prompts] == expected.split()


def test_a_switch_that_affects_only_the_system_message_is_set():
    model = capabilities("{{ '/off' if enable_thinking is false and messages[0].role == 'system' }}" + templates.PLAIN)
    assert render(model, say("system", "Be brief."), say("user", "Hi"), reasoning_effort="none").startswith("/off")


def test_a_templates_own_variable_is_left_alone():
    model = capabilities("{% set reasoning = messages[-1].reasoning %}{{ reasoning or '' }}" + templates.PLAIN)
    assert not any(model.efforts.values())
