from proxy.dialects.chat.reader import CHAT
from proxy.prompting import prompt
from proxy.templates.profile import Profile
from proxy.templates.sources import TemplateSource
from proxy.templates.template import JinjaTemplate
from tests.support.parsing import CATALOGUE


def profile(text, parser="auto", special=(), **tokens):
    source = TemplateSource("test", text, tokens=tokens, special=frozenset(special))
    return Profile(JinjaTemplate(source), CATALOGUE, parser, "auto")


def render(profile, *messages, **body):
    return prompt.render(profile, CHAT.read({"messages": [*messages], **body})[0]).text


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(**arguments_by_id):
    calls = [{"id": id, "function": {"name": "weather", "arguments": text}} for id, text in arguments_by_id.items()]
    return say("assistant", None, tool_calls=calls)


def result(id, content):
    return say("tool", content, tool_call_id=id)
