"""Chat templates written for these tests. Each has habits that some real templates have."""

# Knows nothing of tools.
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Lists tools, writes JSON calls and past reasoning, and opens reasoning if asked to think.
TOOLS = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>
{% endif %}
{{ m.content }}{% for c in m.tool_calls %}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking %}<think>
{% endif %}{% endif %}"""

# Wants alternating roles, short ids, one call a turn, arguments as a string, and the system message first.
FUSSY = """\
{{ bos_token }}{% set turn = namespace(user=true) %}
{% if tools %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}
{% for m in messages %}
{% if m.role == 'system' %}{{ raise_exception('system comes first') if not loop.first }}[SYSTEM]{{ m.content }}[/SYSTEM]
{%- elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id }} {{ m.content }}[/RESULT]
{%- elif m.tool_calls %}
{{ raise_exception('one call only') if m.tool_calls | length > 1 }}
{{- raise_exception('bad id') if m.tool_calls[0].id | length != 9 }}
{{- m.content }}[TOOL_CALLS]{{ m.tool_calls[0].function.name + '[ARGS]' + m.tool_calls[0].function.arguments + eos_token }}
{%- else %}
{{ raise_exception('roles must alternate') if (m.role == 'user') != turn.user }}
{%- set turn.user = not turn.user %}
{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + eos_token }}
{%- endif %}
{% endfor %}"""


def writing(calls):
    """A template that lists tools, and writes this text for any past calls."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}{% raw %}" + calls + "{% endraw %}{% endif %}<|over|>{% endfor %}"
    )
