"""Chat templates written for these tests. Each imitates a behaviour of some real templates."""

import json

from toolcall_proxy.formats.writing import answer_header, write_calls
from toolcall_proxy.templates.sources import TemplateSource
from toolcall_proxy.templates.template import TemplateError

# This template has no support for tools.
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# This template lists tools, renders JSON calls and past reasoning, and opens reasoning if asked to think.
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

# Like most thinking models' templates, this one leaves out all reasoning before the user's last message.
DROPS_REASONING = (
    "{% set last = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}"
) + TOOLS.replace("{% if m.reasoning_content %}", "{% if m.reasoning_content and loop.index > last.question %}")

# This template requires alternating roles, short ids, one call a turn, arguments as a string, and the system message
# first.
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


def looping(call, before="", separator="", after=""):
    """A template that lists tools, and writes each past call `c` by this piece of Jinja."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{{{{ {before!r} }}}}{{% for t in m.tool_calls %}}{{% set c = t.function %}}{call}"
        f"{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}{{{{ {after!r} }}}}{{% endif %}}<|over|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


class Imitation:
    """A mock template for a model that writes exactly in this format."""

    remote = False

    def __init__(self, format):
        self._format = format
        self._start = format.message_start or "<|turn|>model\n"
        pairs = [*format.reasoning[:1], *filter(None, [format.content])]
        self.source = TemplateSource("test", "".join(pair.open[0] for pair in pairs), tokens={"eos_token": "<|over|>"})

    def render(self, messages, tools, variables):
        turns = "".join(f"{self._turn(message)}<|over|>" for message in messages)
        return json.dumps(tools) + turns + self._start * variables["add_generation_prompt"]

    def _turn(self, message):
        format, text = self._format, message["content"]
        if not isinstance(text, str | None):
            raise TemplateError("the content must be a string")
        if message["role"] != "assistant":
            return f"<|turn|>{message['role']}\n{text}"
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        parts = [write_calls(format, calls)] if calls else []
        if text:
            parts.insert(0, (answer_header(format) + text + format.content.close[0]) if format.channels else text)
        if format.reasoning and (thought := message.get("reasoning_content")):
            parts.insert(0, format.reasoning[0].open[0] + thought + format.reasoning[0].close[0])
        return self._start + format.message_start.join(parts)
