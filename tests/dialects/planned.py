"""A request of any API, read and planned with no server."""

from proxy.dialects.chat.reader import CHAT
from proxy.dialects.messages.reader import MESSAGES
from proxy.dialects.responses.reader import RESPONSES
from proxy.prompting.planning import make_plan
from tests.support import templates
from tests.support.prompting import profile

DIALECTS = {dialect.name: dialect for dialect in (CHAT, MESSAGES, RESPONSES)}
_PROFILE = profile(templates.TOOLS, eos_token="<|im_end|>")


def read(api, history, **body):
    return DIALECTS[api].read({"input" if api == "responses" else "messages": history, **body})[0]


def prompt(api, history, *, agent_mode=False, model=_PROFILE, **body):
    chat = read(api, history, **body)
    chat.agent_mode = agent_mode
    return make_plan(chat, model, "grammar").prompt
