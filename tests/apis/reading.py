"""Reads a request of any API and renders its prompt, without a server."""

from msgspec.structs import replace

from tests.support import templates
from tests.support.prompting import capabilities
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.apis.messages.reader import MESSAGES
from toolcall_proxy.apis.responses.reader import RESPONSES
from toolcall_proxy.prompting.prompt import build_completion_request

APIS = {api.name: api for api in (CHAT, MESSAGES, RESPONSES)}
_CAPABILITIES = capabilities(templates.TOOLS, eos_token="<|im_end|>")


def read(api, history, **body):
    return APIS[api].read({"input" if api == "responses" else "messages": history, **body})[0]


def prompt(api, history, *, agent_mode=False, model=_CAPABILITIES, **body):
    chat = read(api, history, **body)
    chat = replace(chat, agent_mode=agent_mode)
    return build_completion_request(chat, model, "grammar").prompt
