from proxy.dialects.chat_request import CHAT
from proxy.prompting.prompter import Prompter
from proxy.prompting.sources import Source
from proxy.prompting.template import JinjaTemplate
from tests.support.parsing import CATALOGUE


def prompter(text, parser="auto", special=(), **tokens):
    source = Source("test", text, tokens=tokens, special=frozenset(special))
    return Prompter(JinjaTemplate(source), CATALOGUE, parser, "auto")


def render(prompter, *messages, **body):
    return prompter.render(CHAT.read({"messages": [*messages], **body})[0]).text


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(**arguments_by_id):
    calls = [{"id": id, "function": {"name": "weather", "arguments": text}} for id, text in arguments_by_id.items()]
    return say("assistant", None, tool_calls=calls)


def result(id, content):
    return say("tool", content, tool_call_id=id)
