"""Shorthands for building messages, and for rendering them through a template."""

from tests.support.parsing import CATALOGUE
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.prompting import prompt
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.sources import TemplateSource
from toolcall_proxy.templates.template import JinjaTemplate


def capabilities(text, parser="auto", special=(), **tokens):
    source = TemplateSource("test", text, tokens=tokens, special=frozenset(special))
    return TemplateCapabilities(JinjaTemplate(source), CATALOGUE, parser, "auto")


def render(capabilities, *messages, **body):
    return prompt.render(capabilities, CHAT.read({"messages": [*messages], **body})[0]).text


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(**arguments_by_id):
    calls = [{"id": id, "function": {"name": "weather", "arguments": text}} for id, text in arguments_by_id.items()]
    return say("assistant", None, tool_calls=calls)


def result(id, content):
    return say("tool", content, tool_call_id=id)
